"""Train one job in one process, and then under each strategy on each link."""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from fourways import scripts
from fourways.compare import shaping
from fourways.compare.job import ChosenJob, choose_job
from fourways.compare.options import Options
from fourways.compare.rows import ALONE, SLOW_LINK, TIMED, Row, first_result, require_same_job
from fourways.errors import UserError
from fourways.files import mark_as_output, write_text, writing
from fourways.job.launch import accelerator
from fourways.machine import count_cores

MOST_RANKS = 16  # or one for each core or card, if that is more; each rank is a process of over 500 MB
TIMED_STEPS = 10  # of the default job on the slow link
# A failed run's log has our own message after "error: ", or else a line that starts with an exception's name.
CAUSE = re.compile(r"^(?:error: |(?=[\w.]*(?:Error|Exception)\b))(.+)", re.MULTILINE)


class Run(NamedTuple):
    name: str  # a strategy, or ALONE
    link: str
    folder: Path
    extra_flags: tuple[str, ...] = ()


def run_all(options: Options, flags: list[str], baseline: list[Row]) -> None:
    """Train every run of the comparison into `options.out`. A run that fails does not stop the others."""
    baseline_args = first_result(baseline)["args"] if baseline else None
    job = choose_job(flags, baseline_args)
    most_ranks = max(MOST_RANKS, count_cores(), count_cards())
    if options.ranks > most_ranks:
        raise UserError(f"--nproc: this machine takes {most_ranks} ranks at most; use --plan for more")
    if baseline_args:
        lr = job.args.lr or baseline_args["lr"]  # only a script knows the default rate
        require_same_job(baseline_args, vars(job.args) | {"lr": lr}, "--baseline")
    is_shaped = options.links != ["none"]
    if is_shaped and (problem := shaping.link_problem()):
        raise UserError(problem)

    mark_as_output(options.out)
    for run in main_runs(options):
        train(run, job, options.ranks)
    if job.is_default and not is_shaped:
        (options.out / TIMED).mkdir()  # if it stays empty, the report estimates the slow link
        if shaping.link_problem() is None:
            for run in slow_link_runs(options):
                train(run, job, options.ranks)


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


def train(run: Run, job: ChosenJob, ranks: int) -> None:
    """Train one run. If it gives no result, absent.json in its folder says why."""
    run.folder.mkdir(parents=True)
    print(run.folder, flush=True)
    if run.name == "dgc" and job.args.optimizer == "rmsprop":
        write_absence(run, "DGC has no rule for rmsprop", failed=False)
        return
    threads = job.args.threads or max(1, count_cores() // ranks)
    flags = [*job.flags.shared, "--threads", str(threads), *device_flags(job.args, ranks)]
    last_flags = [*run.extra_flags, f"--out={run.folder}"]
    if run.name == ALONE:
        command = [sys.executable, script_path("ddp"), *flags, *last_flags]
    else:
        program = [script_path(run.name), *flags, *job.flags.own[run.name], *last_flags]
        command = shaping.torchrun(ranks, run.link, program)
    if why := launch(command, run.folder / "log.txt", threads):
        write_absence(run, why, failed=True)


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


def launch(command: list[str], log: Path, threads: int) -> str | None:
    """Run a command with its output on the screen and in `log`. Returns why it failed, if it did."""
    with (
        writing(log),
        log.open("wb") as file,
        subprocess.Popen(
            command,
            env=os.environ | {"OMP_NUM_THREADS": str(threads)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that a Ctrl-C reaches it only once, from us
        ) as process,
    ):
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
    cause = CAUSE.search(log.read_text(errors="replace"))
    return cause[1] if cause else f"see {log}"
