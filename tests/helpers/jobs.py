"""Running the scripts, in the tests' own ranks or under a real torchrun."""

import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from ranks import CONTEXT, run_main
from torch.distributed import run as torchrun

HELPERS = Path(__file__).resolve().parent
ROOT = HELPERS.parent.parent
USER = HELPERS / "user_job.py"
ODD = HELPERS / "odd_jobs.py"
STORED = ROOT / "tests" / "stored"
STARTED = []  # launchers, which a failed test must not leave behind
STRATEGIES = ["ddp", "oss", "pipeline", "dgc"]
TINY = ["--dataset-size", 96, "--batch-size", 16, "--image-size", 8, "--epochs", 2, "--device", "cpu"]
TABLE = ["--dataset", f"{USER}:table", "--model", f"{USER}:mlp", "--batch-size", 22, "--epochs", 2]
TABLE += ["--device", "cpu"]
NOISY = [*TABLE, "--dataset", f"{USER}:jittered", "--model", f"{USER}:stateful", "--micro-batches", 2]
SLOW = [*TABLE, "--dataset", f"{USER}:slow_data", "--model", f"{USER}:stateful", "--threads", 1]
FORK_WORKERS = ["--start-method=fork", "--run-path"]
EVERY = pytest.mark.parametrize("strategy", STRATEGIES)


def read_run(out, printed="", weights=True):
    metrics = out / "metrics.jsonl"
    lines = [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []
    return SimpleNamespace(
        out=out,
        printed=printed,
        result=json.loads((out / "result.json").read_text()),
        weights=torch.load(out / "model.pt", weights_only=True) if lines and weights else None,
        steps=[line for line in lines if "loss" in line],
        validations=[line for line in lines if "validation" in line],
    )


def run_despite_skipped_steps(*flags):
    """For a test of the skipped steps themselves, in a run that is too short to afford them."""
    with mock.patch("fourways.job.progress.Progress.require_mostly_trained"):
        return run_main(*flags)


def train(ranks, folder, strategy, size, name, *flags, backend="gloo", may_skip=False):
    run = run_despite_skipped_steps if may_skip else run_main
    printed = ranks(size, backend)(run, strategy, *flags, "--threads", 1, "--out", folder / name)
    assert not any(printed[1:]), "only rank 0 prints"
    return read_run(folder / name, printed[0])


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(dict(actual), dict(expected), atol=tolerance, rtol=0)


def torchrun_command(size, strategy, *flags, launcher=("--standalone",)):
    start = [sys.executable, "-m", "torch.distributed.run", *launcher, f"--nproc_per_node={size}"]
    return [*start, str(ROOT / f"train_{strategy}.py"), *map(str, flags)]


def run(command, timeout=150, **options):
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            process.terminate()
    return process.returncode, output


def _python(arguments, log, folder, environment, path):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.chdir(folder)
    os.environ.update(environment, OMP_NUM_THREADS="1")
    if path is not None:
        ours = (ROOT, *(ROOT / "tests").glob("**"))
        foreign = [entry for entry in sys.path if Path(entry).resolve() not in ours]
        sys.path[:] = [*map(str, path), *foreign]
    sys.argv[:] = map(str, arguments)
    if sys.argv[0] == "torchrun":
        torchrun.main(sys.argv[1:])
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


class Forked:
    """`python FILE ...` or `torchrun ...`, forked from the server, which spares it the import of torch.

    With `path`, it can import from those folders and not from the checkout.
    """

    def __init__(self, folder, *arguments, environment=(), path=None):
        self.log = Path(folder) / f"log-{time.monotonic_ns()}"
        self.log.touch()
        work = arguments, self.log, folder, dict(environment), path
        self.process = CONTEXT.Process(target=_python, args=work)
        self.process.start()
        STARTED.append(self.process)

    def wait(self, timeout=90):
        self.process.join(timeout)
        if self.process.is_alive():
            self.process.terminate()
            raise AssertionError("the job hangs:\n" + self.log.read_text())
        return self.process.exitcode, self.log.read_text()


class Torchrun(Forked):
    """One of the scripts under real torchrun, with its workers forked too."""

    def __init__(self, folder, size, strategy, *flags, launcher=("--standalone",), environment=()):
        arguments = torchrun_command(size, strategy, *flags, launcher=launcher)[3:]
        super().__init__(folder, "torchrun", *FORK_WORKERS, *arguments, environment=environment)


def children(pid):
    found = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True)
    return [int(word) for word in found.stdout.split()]


def family(pid):
    return [member for child in children(pid) for member in (child, *family(child))]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def steps_logged(out):
    return (out / "metrics.jsonl").read_text().count("\n") if (out / "metrics.jsonl").exists() else 0
