"""run_all.sh across machines: two network namespaces, with a slow link and no shared folder."""

import shlex
import socket
import sys
import time
from types import SimpleNamespace

import pytest
from jobs import ROOT, TABLE, USER, assert_same, read_run
from machines import needs_links

from fourways import compare
from fourways.compare import rows
from fourways.compare.machines import Address, Machines

FAIL_EARLY = """
import os, sys
if "RANK" in os.environ and any("train_pipeline" in word for word in sys.orig_argv):
    print("error: a fault of this machine", flush=True)
    os._exit(3)
"""


@needs_links
def test_two_machines_compare_and_go_on_after_a_failure_on_one(cluster, tmp_path):
    cluster.link = "2mbit"
    words = [*TABLE, "--model", f"{USER}:double_mlp", "--dataset", f"{USER}:doubles", "--dataset-size", 220]
    words += ["--only", "ddp,pipeline,dgc", "--nnodes", 2, "--master-addr", "10.77.0.2", "--out", "compared"]
    start = [sys.executable, "-m", "fourways", "compare", *map(str, words)]
    start += ["--timeout", "100"]
    # Machine 1's pipeline fails before the ranks meet, so machine 0 would wait for it in vain.
    (tmp_path / "sitecustomize.py").write_text(FAIL_EARLY)
    faulty = ["env", f"PYTHONPATH={tmp_path}:{ROOT}", *start]
    jobs = [cluster.run_on(0, [*start, "--node-rank=0"]), cluster.run_on(1, [*faulty, "--node-rank=1"])]
    outputs = [job.communicate(timeout=150)[0] for job in jobs]
    assert [job.returncode for job in jobs] == [1, 1], outputs

    out = tmp_path / "machine-0" / "compared"
    alone, ddp, pipeline, dgc = rows.read([out])
    assert (alone.name, alone.median("world_size"), ddp.median("world_size")) == ("one-machine", 1, 2)
    assert pipeline.failed and pipeline.why == "machine 1: a fault of this machine"
    assert_same(read_run(out / "ddp").weights, read_run(out / "one-machine").weights, 1e-6)
    assert ddp.median("step_seconds") > 8 * ddp.median("weight_bytes") / 2e6 / 2 and dgc.speed > ddp.speed
    assert "On this network, run one-machine" in (out / "report.md").read_text()
    assert not list((tmp_path / "machine-1").rglob("report.md"))

    compare.main(["--report", str(out / "ddp"), "--out", str(tmp_path / "again")])
    command = (tmp_path / "again" / "report.md").read_text().partition("run ddp.**")[2].split("\n")[2]
    expected = ["torchrun", "--nproc_per_node=1", "--nnodes=2", "--node-rank=0", "--master-addr=10.77.0.2"]
    assert shlex.split(command)[:5] == expected and (ROOT / shlex.split(command)[5]).name == "train_ddp.py"


@pytest.mark.parametrize(
    ("node_rank", "reason"), [(0, "machine 1 did not come"), (1, "machine 0 cannot be met")]
)
def test_a_machine_that_never_comes_is_named(tmp_path, node_rank, reason):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = f"--nnodes 2 --node-rank {node_rank} --master-addr 127.0.0.1 --master-port {port} --timeout 1"
    with pytest.raises(SystemExit, match=f"^error: {reason}"):
        compare.main([*words.split(), "--out", str(tmp_path)])
    assert not list(tmp_path.iterdir())


def test_a_store_that_falls_silent_ends_the_wait():
    silent = SimpleNamespace(set=lambda *_: None, check=lambda _: time.sleep(5))
    with pytest.raises(RuntimeError, match="no answer"):
        Machines(Address(2, 1, "127.0.0.1", 1), silent, timeout=0.2).gather("", patient_with=0)


@pytest.mark.parametrize(("words", "reason"), [
    ("--nnodes 2", "--master-addr"), ("--nnodes 2 --node-rank 2 --master-addr 127.0.0.1", "from 0 to 1"),
    ("--node-rank 0", "need --nnodes"), ("--nnodes 2 --nproc 3", "must divide"),
    ("--nnodes 2 --node-rank 0 --master-addr 127.0.0.1 --link 1gbit", "real network"),
    ("--plan --node-rank 0", "--node-rank has no use"),
])  # fmt: skip
def test_flags_that_name_no_cluster_are_refused(tmp_path, words, reason):
    with pytest.raises(SystemExit, match=f"^error: .*{reason}"):
        compare.main([*words.split(), "--out", str(tmp_path)])
