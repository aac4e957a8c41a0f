"""Under real torchrun: signals, dead workers and restarts."""

import os
import re
import shlex
import signal
import time

import pytest
import torch.distributed as dist
from jobs import (
    SLOW,
    STRATEGIES,
    TABLE,
    USER,
    Forked,
    Torchrun,
    assert_same,
    children,
    family,
    is_running,
    read_run,
    steps_logged,
    wait_until,
)

from fourways.job import failures

FAULTY = [*TABLE, "--model", f"{USER}:stateful", "--loss", f"{USER}:faulty", "--micro-batches", 1]
FAULTY += ["--threads", 1]


@pytest.mark.parametrize(("strategy", "number"), [("oss", signal.SIGHUP), ("pipeline", signal.SIGTERM)])
def test_a_signal_saves_and_the_printed_command_continues(train, tmp_path, strategy, number):
    flags = [*SLOW, "--epochs", 6, *(["--balance", "3,4"] if strategy == "pipeline" else [])]
    out = tmp_path / "my run"
    job = Torchrun(
        tmp_path,
        2,
        strategy,
        *flags,
        "--num-workers",
        int(strategy == "oss"),
        "--save-every",
        0,
        "--out",
        out,
    )
    wait_until(lambda: steps_logged(out) >= 2)
    processes = family(job.process.pid)
    os.kill(job.process.pid, number)
    _, output = job.wait()
    step, command = re.search(r"Saved at step (\d+). To continue:\n(.*)", output).groups()
    assert 2 < int(step) < 30 and shlex.split(command)[:2] == ["torchrun", "--nproc_per_node=2"]
    assert shlex.split(command).count("--out") == 1
    wait_until(lambda: not any(map(is_running, processes)), 15)
    train(strategy, 2, out.name, *shlex.split(command)[3:])
    assert_same(read_run(out).weights, train(strategy, 2, "whole", *flags).weights)


def test_a_second_ctrl_c_ends_at_once(tmp_path):
    flags = [*FAULTY, "--dataset", f"{USER}:table_alone"]
    job = Torchrun(tmp_path, 2, "ddp", *flags, "--out", "run", environment={"FAULT": "stall"})
    wait_until(lambda: steps_logged(tmp_path / "run") >= 6)
    time.sleep(0.5)
    workers = children(job.process.pid)
    for _ in range(2):
        os.kill(job.process.pid, signal.SIGINT)
        time.sleep(0.5)
    assert job.wait(timeout=20)[0] and not any(map(is_running, workers))  # torchrun would take 30 s


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_killed_worker_restarts_to_the_same_weights(train, tmp_path, strategy):
    flags = [*FAULTY, "--save-every", 3, *(["--balance", "3,4"] if strategy == "pipeline" else [])]
    flags += ["--dataset", f"{USER}:table_alone"]
    launcher = ["--standalone", "--max-restarts=1"]
    code, output = Torchrun(
        tmp_path, 2, strategy, *flags, launcher=launcher, environment={"FAULT": "kill"}
    ).wait()
    assert code == 0 and "at step 6" in output, output
    (out,) = (tmp_path / "runs").iterdir()  # it found its default folder again
    whole = train(strategy, 2, "whole", *flags, "--loss", "cross-entropy")
    assert_same(read_run(out).weights, whole.weights)
    assert [line["step"] for line in read_run(out).steps] == [*range(1, 11)]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "KeyError: 'the real cause'"),
        ("kill", "rank 1 died"),
        ("stall", "rank 1 died (out of memory?) or stalled"),
    ],
)
def test_the_real_cause_comes_first_and_nothing_is_left(tmp_path, fault, cause):
    flags = [*FAULTY, "--dataset", f"{USER}:table_alone", "--timeout", 5, "--num-workers", 1, "--out", "run"]
    job = Torchrun(tmp_path, 3, "oss", *flags, environment={"FAULT": fault})
    processes = set()
    wait_until(lambda: processes.update(family(job.process.pid)) or not job.process.is_alive(), 28)
    code, output = job.wait()
    ours = output.partition("ChildFailedError")[0]
    assert code and ours.count(cause) == 1 and "gloo/" not in ours, output
    wait_until(lambda: not any(map(is_running, processes)), 15)


def test_a_restart_forgets_the_last_attempts_nccl_error():
    store = dist.HashStore()
    store.set("exception_dump", "1")
    failures.fresh_store(store, rank=0, world_size=1, timeout=1)
    assert not store.check(["exception_dump"])


def test_a_closed_terminal_saves(tmp_path):
    """After a hang-up, every write to the terminal fails."""
    flags = [*map(str, SLOW), "--epochs", "50", "--save-every", "0", "--out", "run"]
    (tmp_path / "run.py").write_text(
        "import os, pty, signal, threading, time, train_ddp\n"
        "terminal, line = pty.openpty()\n"
        "os.dup2(line, 1)\n"
        "def hang_up():\n"
        "    while b'epoch 1/' not in os.read(terminal, 9999):\n"
        "        pass\n"
        "    os.close(terminal)\n"
        "    os.kill(os.getpid(), signal.SIGHUP)\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        "threading.Thread(target=hang_up).start()\n"
        f"train_ddp.main({flags})\n"
    )
    Forked(tmp_path, "run.py").wait()
    (saved,) = tmp_path.glob("run/checkpoints/*.pt")
    assert 5 <= int(saved.stem[5:]) < 250


def test_nccls_own_message_is_shown(monkeypatch):
    for name, value in {"get_rank": 0, "get_world_size": 2}.items():
        monkeypatch.setattr(dist, name, lambda value=value: value)
    failures.blame(store := dist.HashStore(), dist.DistBackendError("NCCL error:\n/dev/shm is too small"))
    assert "/dev/shm is too small" in store.get("error").decode()
