"""Real torchrun: signals, dead workers, restarts and several machines."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time

import pytest
from jobs import (
    ROOT,
    STRATEGIES,
    TABLE,
    USER,
    Torchrun,
    assert_same,
    children,
    is_running,
    read_run,
    run,
    steps_logged,
    torchrun_command,
    wait_until,
)

from support import compare

NOISY = [*TABLE, "--dataset", f"{USER}:slow_data", "--model", f"{USER}:stateful", "--threads", 1]
FAULTY = [*TABLE, "--model", f"{USER}:stateful", "--loss", f"{USER}:faulty", "--micro-batches", 1]
FAULTY += ["--threads", 1]
needs_links = pytest.mark.skipif(compare.link_problem() is not None, reason="no network namespaces")


def family(pid):
    return [member for child in children(pid) for member in (child, *family(child))]


@pytest.mark.parametrize(("strategy", "number"), [("oss", signal.SIGTERM), ("pipeline", signal.SIGINT)])
def test_a_signal_saves_and_the_printed_command_continues(train, tmp_path, strategy, number):
    flags = [*NOISY, "--epochs", 6, *(["--balance", "3,4"] if strategy == "pipeline" else [])]
    out = tmp_path / "my run"
    job = Torchrun(tmp_path, 2, strategy, *flags, "--num-workers", 1, "--save-every", 0, "--out", out)
    wait_until(lambda: steps_logged(out) >= 2)
    processes = family(job.process.pid)
    os.kill(job.process.pid, number)
    _, output = job.wait()
    step, command = re.search(r"Saved at step (\d+). To continue:\n(.*)", output).groups()
    assert 2 < int(step) < 30 and shlex.split(command)[:2] == ["torchrun", "--nproc_per_node=2"]
    wait_until(lambda: not any(map(is_running, processes)), 15)
    assert Torchrun(tmp_path, 2, strategy, *shlex.split(command)[3:]).wait()[0] == 0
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


def test_a_bad_flag_is_reported_once(tmp_path):
    for flags in ["--batch-size", "many"], ["--model", "resnet19"]:
        code, output = Torchrun(tmp_path, 3, "ddp", *flags).wait()
        assert code and len(re.findall(f"^error: .*{flags[0]}", output, re.M)) == 1, output
        assert "common.py" not in output


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_torchrun_takes_no_flag_for_its_own(strategy, capsys):
    from torch.distributed.run import parse_args

    with pytest.raises(SystemExit):
        __import__(f"train_{strategy}").main(["--help"])
    flags = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.M)
    assert parse_args(["--nproc_per_node=2", "script.py", *flags]).training_script_args == flags
    shared = re.findall(r"^  (--[\w-]+)", compare.common.make_parser("", "")[0].format_help(), re.M)
    assert set(flags) - set(shared) == set(compare.OWN_FLAGS[strategy].replace("=", "").split())
    assert all(f"`{flag}" in (ROOT / "docs" / "reference.md").read_text() for flag in flags)


def test_two_jobs_at_once_without_warnings(tmp_path):
    command = torchrun_command(2, "oss", "--max-steps", 20, launcher=[])
    other = Torchrun(tmp_path, 2, "oss", *NOISY, "--epochs", 20)
    code, output = run(command, cwd=tmp_path, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert code == 0 == other.wait()[0] and not re.search("warn|error|^\\[?[WE]\\d", output, re.I | re.M), (
        output
    )
    assert len(list(tmp_path.glob("runs/*/result.json"))) == 2


class Cluster:
    """Machines in network namespaces, each with a folder of its own."""

    def __init__(self, folder):
        self.folder, self.jobs = folder, []
        self.hub = subprocess.Popen(
            [*compare.LINK, "hub", "1gbit", "sh", "-c", "echo; exec sleep 170"], stdout=subprocess.PIPE
        )
        self.hub.stdout.readline()

    def start(self, machine, *flags, nodes="2", restarts=0):
        home = self.folder / f"machine-{machine}"
        home.mkdir(exist_ok=True)
        meet = [f"--nnodes={nodes}", f"--max-restarts={restarts}", "--rdzv-backend=c10d", "--rdzv-id=job"]
        meet += ["--rdzv-endpoint=10.77.0.2:29400", f"--local-addr=10.77.0.{machine + 2}"]
        meet += [f"--rdzv-conf=is_host={int(machine == 0)},last_call_timeout=3,keep_alive_interval=1"]
        meet += ["--start-method=fork", "--run-path"]
        enter = ["nsenter", "-t", str(self.hub.pid), "-U", "-n", "-m"]
        enter += ["--preserve-credentials", f"--wd={home}"]
        command = [*enter, *compare.LINK, "host", *torchrun_command(1, "oss", *flags, launcher=meet)]
        environment = {
            "RANK": str(machine),
            "FOURWAYS_HUB": str(self.hub.pid),
            "FOURWAYS_LINK": "1gbit",
            "PYTHONPATH": str(ROOT),
        }
        self.jobs.append(
            subprocess.Popen(
                command,
                env=os.environ | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return self.jobs[-1]

    def run(self, *flags, extra=()):
        jobs = [self.start(0, *flags), self.start(1, *flags, *extra)]
        outputs = [job.communicate(timeout=90)[0] for job in jobs]
        return [job.returncode for job in jobs], outputs


@pytest.fixture
def cluster(tmp_path):
    made = Cluster(tmp_path)
    yield made
    for process in *made.jobs, made.hub:
        process.terminate()
        process.communicate()


@needs_links
def test_two_machines_resume_when_only_the_second_has_the_checkpoint(cluster, train, tmp_path):
    flags = [*NOISY, "--out", "run"]
    codes, outputs = cluster.run(*flags, "--max-steps", 4)
    assert codes == [0, 0], outputs
    (tmp_path / "machine-0" / "run").rename(tmp_path / "machine-1" / "run")
    codes, outputs = cluster.run(*flags, "--resume")
    assert codes == [0, 0] and "at step 4" in outputs[0], outputs
    resumed = read_run(tmp_path / "machine-0" / "run")
    assert_same(resumed.weights, train("oss", 2, "whole", *NOISY).weights)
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
@pytest.mark.parametrize("size", [2, 3])
def test_reported_traffic_agrees_with_the_kernel(tmp_path, size):
    program = [str(ROOT / "tests" / "count_bytes.py"), str(tmp_path)]
    code, output = run(compare.torchrun(size, "1gbit", program), env=os.environ | {"PYTHONPATH": str(ROOT)})
    found = re.findall(r"^(\w+) reported (\S+) counted (\S+)", output, re.M)
    assert code == 0 and [name for name, _, _ in found] == STRATEGIES, output
    for name, reported, counted in found:
        assert float(reported) <= float(counted) <= 1.03 * float(reported) + 4000 * size, name


def test_the_checkout_is_all_that_plain_python_needs(tmp_path):
    code, output = run([sys.executable, ROOT / "train_pipeline.py", "--max-steps", 2], cwd=tmp_path)
    assert code == 0 and read_run(next(tmp_path.glob("runs/*"))).result["world_size"] == 1, output
