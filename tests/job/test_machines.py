"""Jobs that span machines, and the traffic between them."""

import os
import re
import signal

import torch.distributed as dist
from jobs import HELPERS, ROOT, SLOW, STRATEGIES, TABLE, USER, assert_same, family, read_run, run, wait_until
from machines import needs_links
from ranks import refusal

from fourways.compare import shaping


@needs_links
def test_two_machines_resume_when_only_the_second_has_the_checkpoint(cluster, train, tmp_path):
    flags = [*SLOW, "--out", "run"]
    train("oss", 2, "machine-1/run", *SLOW, "--max-steps", 4)
    codes, outputs = cluster.run(*flags, "--resume")
    assert codes == [0, 0] and "at step 4" in outputs[0], outputs
    resumed = read_run(tmp_path / "machine-0" / "run")
    assert_same(resumed.weights, train("oss", 2, "whole", *SLOW).weights)
    assert len(resumed.steps) == 10


def with_a_rate_of_its_own(out):
    return refusal("oss", *TABLE, "--lr", 0.5 * dist.get_rank(), "--out", out)


def test_ranks_with_different_flags_are_refused(ranks, tmp_path):
    for why in ranks(2)(with_a_rate_of_its_own, tmp_path):
        assert "--lr is 0.0 on rank 0 but 0.5 on rank 1" in why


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
