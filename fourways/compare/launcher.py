"""Train one job alone, and then under each strategy: on each link, or across the machines."""

import argparse
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from fourways import scripts
from fourways.compare import shaping
from fourways.compare.job import ChosenJob, choose_job
from fourways.compare.machines import Machines, meet
from fourways.compare.options import Options
from fourways.compare.rows import (
    ALONE,
    NETWORK,
    ONE_MACHINE,
    SLOW_LINK,
    TIMED,
    Row,
    first_result,
    require_same_job,
)
from fourways.errors import UserError
from fourways.files import mark_as_output, write_text, writing
from fourways.job.launch import accelerator
from fourways.machine import count_cores

MOST_RANKS = 16  # or one for each core or card, if that is more; each rank is a process of over 500 MB
TIMED_STEPS = 10  # of the default job on the slow link
GRACE = 5  # seconds in which a run may end by itself, once it has failed on another machine
STOPPED = "it failed on another machine"
# A failed run's log has our own message after "error: ", or else a line that starts with an exception's name.
CAUSE = re.compile(r"^(?:error: |(?=[\w.]*(?:Error|Exception)\b))(.+)", re.MULTILINE)


class Run(NamedTuple):
    name: str  # a strategy, ALONE or ONE_MACHINE
    link: str
    folder: Path
    extra_flags: tuple[str, ...] = ()


def run_all(options: Options, flags: list[str], baseline: list[Row]) -> bool:
    """Train every run into `options.out`, and return whether any failed. That does not stop the others."""
    baseline_args = first_result(baseline)["args"] if baseline else None
    job = choose_job(flags, baseline_args)
    local_ranks = options.ranks // options.machines
    most_ranks = max(MOST_RANKS, count_cores(), count_cards())
    if local_ranks > most_ranks:
        raise UserError(f"--nproc: this machine takes {most_ranks} ranks at most; use --plan for more")
    if baseline_args:
        lr = job.args.lr or baseline_args["lr"]  # only a script knows the default rate
        require_same_job(baseline_args, vars(job.args) | {"lr": lr}, "--baseline")
    is_shaped = options.links != ["none"]
    if is_shaped and (problem := shaping.link_problem()):
        raise UserError(problem)

    if options.address:
        settings = {
            "--nnodes": options.machines,
            "--nproc": options.ranks,
            "--only": options.strategies,
            "--repeat": options.repeats,
            "--optimizer": job.args.optimizer,
        }
        with meet(options.address, job.args.timeout, settings) as machines:
            mark_as_output(options.out)
            outcomes = [train_on_machines(run, job, local_ranks, machines) for run in cluster_runs(options)]
        return any(outcomes)

    mark_as_output(options.out)
    runs = main_runs(options)
    if job.is_default and not is_shaped:
        (options.out / TIMED).mkdir()  # if it stays empty, the report estimates the slow link
        if shaping.link_problem() is None:
            runs += slow_link_runs(options)
    outcomes = [train(run, job, local_ranks) for run in runs]
    return any(outcomes)


def main_runs(options: Options) -> list[Run]:
    runs = []
    for repeat in range(1, options.repeats + 1):
        repeat_folder = options.out / f"repeat-{repeat}" if options.repeats > 1 else options.out
        # One process goes first, on the real network, so that it fetches the data for the rest.
        runs.append(Run(ALONE, "none", repeat_folder / ALONE))
        for link in options.links:
            link_folder = repeat_folder / f"link-{link}" if len(options.links) > 1 else repeat_folder
            for strategy in options.strategies:
                runs.append(Run(strategy, link, link_folder / strategy))
    return runs


def slow_link_runs(options: Options) -> list[Run]:
    few_steps = ("--max-steps", str(TIMED_STEPS))
    return [Run(name, SLOW_LINK, options.out / TIMED / name, few_steps) for name in options.strategies]


def cluster_runs(options: Options) -> list[Run]:
    """The machines need no shared folder. In case they have one, the others keep their logs apart."""
    assert options.address is not None
    if options.address.node_rank > 0:
        options = options._replace(out=options.out / f"machine-{options.address.node_rank}")
    runs = []
    for run in main_runs(options):
        if run.name == ALONE:
            runs.append(Run(ONE_MACHINE, "none", run.folder.with_name(ONE_MACHINE)))
        else:
            runs.append(run._replace(link=NETWORK))
    return runs


def train(run: Run, job: ChosenJob, ranks: int) -> bool:
    """Train on this machine, and return whether that failed. Without a result, absent.json says why."""
    if not begin(run, job):
        return False
    program = program_of(run, job, ranks)
    command = [sys.executable, *program] if run.name == ALONE else shaping.torchrun(ranks, run.link, program)
    if why := launch(command, run.folder / "log.txt", environment_of(run, job, ranks)):
        write_absence(run, why, failed=True)
    return bool(why)


def train_on_machines(run: Run, job: ChosenJob, local_ranks: int, machines: Machines) -> bool:
    """Every machine calls this, and all learn whether the run failed on any."""
    is_first = machines.address.node_rank == 0
    if run.name == ONE_MACHINE:
        if not is_first:
            print("waiting while machine 0 trains alone", flush=True)
        return machines.gather(is_first and train(run, job, local_ranks), patient_with=0)[0]
    if not begin(run, job):
        return False

    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={local_ranks}"]
    command = [*torchrun, *machines.torchrun_flags(), *program_of(run, job, local_ranks)]
    why = launch(
        command, run.folder / "log.txt", environment_of(run, job, local_ranks), machines.any_has_failed
    )
    if why:
        machines.report_failure()
    # Machine 0 may still be writing the weights.
    whys = machines.gather(why, patient_with=0)
    causes = [f"machine {number}: {why}" for number, why in enumerate(whys) if why and why != STOPPED]
    if any(whys):
        write_absence(run, "; ".join(causes) or STOPPED, failed=True)
    return any(whys)


def begin(run: Run, job: ChosenJob) -> bool:
    """Make the run's folder, and return whether its strategy applies to the job."""
    run.folder.mkdir(parents=True)
    print(run.folder, flush=True)
    if run.name == "dgc" and job.args.optimizer == "rmsprop":
        write_absence(run, "DGC has no rule for rmsprop", failed=False)
        return False
    return True


def program_of(run: Run, job: ChosenJob, ranks: int) -> list[str]:
    """The script and its flags. `ranks` are those of this machine."""
    is_baseline = run.name in (ALONE, ONE_MACHINE)
    flags = [*job.flags.shared, "--threads", str(count_threads(job, ranks)), *device_flags(job.args, ranks)]
    if not is_baseline:
        flags += job.flags.own[run.name]
    return [script_path("ddp" if is_baseline else run.name), *flags, *run.extra_flags, f"--out={run.folder}"]


def count_threads(job: ChosenJob, ranks: int) -> int:
    return job.args.threads or max(1, count_cores() // ranks)


def environment_of(run: Run, job: ChosenJob, ranks: int) -> dict[str, str]:
    """A script records the link in its result."""
    return os.environ | {"OMP_NUM_THREADS": str(count_threads(job, ranks)), "FOURWAYS_LINK": run.link}


def script_path(strategy: str) -> str:
    return str(scripts.FOLDER / f"train_{strategy}.py")


def count_cards() -> int:
    return torch.accelerator.device_count() if accelerator() else 0


def device_flags(args: argparse.Namespace, ranks: int) -> list[str]:
    """Settle --device auto here, so that the run in one process gets the same device as the others."""
    if args.device != "auto" or args.backend == "nccl":
        return []
    if count_cards() >= ranks:
        return ["--device", str(accelerator())]
    return ["--device", "cpu"]


def write_absence(run: Run, why: str, failed: bool) -> None:
    absence = {"name": run.name, "link": run.link, "failed": failed, "why": why}
    write_text(run.folder / "absent.json", json.dumps(absence))


def launch(
    command: list[str], log: Path, environment: dict[str, str], should_stop: Callable[[], bool] | None = None
) -> str | None:
    """Run a command with its output on the screen and in `log`. Returns why it failed, if it did."""
    stopped = threading.Event()
    with (
        writing(log),
        log.open("wb") as file,
        subprocess.Popen(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that a Ctrl-C reaches it only once, from us
        ) as process,
    ):
        if should_stop:
            threading.Thread(target=stop_when, args=(should_stop, process, stopped), daemon=True).start()
        assert process.stdout is not None
        try:
            for line in process.stdout:
                file.write(line)
                print("  " + line.decode(errors="replace"), end="", flush=True)
        except BaseException:
            process.terminate()
            last_output, _ = process.communicate()
            file.write(last_output)
            raise
    if process.returncode == 0:
        return None
    if stopped.is_set():
        return STOPPED
    cause = CAUSE.search(log.read_text(errors="replace"))
    return cause[1] if cause else f"see {log}"


def stop_when(should_stop: Callable[[], bool], process: subprocess.Popen, stopped: threading.Event) -> None:
    """Ranks whose peers failed before they met would wait for those until the timeout."""
    with suppress(dist.DistError):  # machine 0 is gone, which ends the run too
        while process.poll() is None and not should_stop():
            time.sleep(1)
    try:
        process.wait(GRACE)
    except subprocess.TimeoutExpired:
        stopped.set()
        process.terminate()
