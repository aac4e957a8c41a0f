"""Jobs that span machines, and the traffic between them."""

import os
import re
import signal

import pytest
from jobs import HELPERS, ROOT, SLOW, STRATEGIES, TABLE, USER, assert_same, family, read_run, run, wait_until
from machines import Cluster, needs_links

from fourways.compare import shaping


@pytest.fixture
def cluster(tmp_path):
    made = Cluster(tmp_path)
    yield made
    for process in *made.jobs, made.hub:
        process.terminate()
        process.communicate()


@needs_links
def test_two_machines_resume_when_only_the_second_has_the_checkpoint(cluster, train, tmp_path):
    flags = [*SLOW, "--out", "run"]
    codes, outputs = cluster.run(*flags, "--max-steps", 4)
    assert codes == [0, 0], outputs
    (tmp_path / "machine-0" / "run").rename(tmp_path / "machine-1" / "run")
    codes, outputs = cluster.run(*flags, "--resume")
    assert codes == [0, 0] and "at step 4" in outputs[0], outputs
    resumed = read_run(tmp_path / "machine-0" / "run")
    assert_same(resumed.weights, train("oss", 2, "whole", *SLOW).weights)
    assert len(resumed.steps) == 10


@needs_links
def test_machines_with_different_flags_are_refused(cluster):
    codes, outputs = cluster.run(*TABLE, extra=["--lr", "0.5"])
    assert all(codes) and all("--lr is 0.05 on rank 0 but 0.5 on rank 1" in output for output in outputs)


@needs_links
def test_an_elastic_job_finishes_on_the_machine_that_is_left(cluster, train, tmp_path):
    flags = [*TABLE, "--dataset", f"{USER}:slow_data", "--epochs", 8]
    kept, lost = (
        cluster.start(machine, *flags, "--out", "run", nodes="1:2", restarts=3) for machine in (0, 1)
    )
    wait_until(lambda: list(tmp_path.glob("machine-1/run/checkpoints/*.pt")))  # its own copy
    for pid in lost.pid, *family(lost.pid):
        os.kill(pid, signal.SIGKILL)
    output = kept.communicate(timeout=120)[0]
    assert kept.returncode == 0 and "resuming" in output, output
    finished = read_run(tmp_path / "machine-0" / "run")
    assert finished.result["world_size"] == 1 and len(finished.steps) == 40
    assert_same(
        finished.weights, train("ddp", 1, "whole", *flags, "--dataset", f"{USER}:jittered").weights, 1e-5
    )


@needs_links
def test_reported_traffic_agrees_with_the_kernel(tmp_path):
    size = 3
    program = [str(HELPERS / "count_bytes.py"), str(tmp_path)]
    code, output = run(shaping.torchrun(size, "1gbit", program), env=os.environ | {"PYTHONPATH": str(ROOT)})
    found = re.findall(r"^(\w+) reported (\S+) counted (\S+)", output, re.M)
    assert code == 0 and [name for name, _, _ in found] == STRATEGIES, output
    for name, reported, counted in found:
        assert float(reported) <= float(counted) <= 1.03 * float(reported) + 4000 * size, name
