"""The launcher behind run_all.sh: one job under each strategy and link, then the report."""

import argparse
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from fourways import scripts
from fourways.compare import report
from fourways.compare.rows import (
    ALONE,
    SLOW_LINK,
    TIMED,
    Row,
    bits_per_second,
    first_result,
    read,
    require_same_job,
)
from fourways.compare.shaping import link, link_problem, torchrun
from fourways.errors import UserError, exit_on_mistake
from fourways.files import mark_as_output, require_free, write_text, writing
from fourways.flags import Help, Parser, listing, number, parse
from fourways.flags import make_parser as make_script_parser
from fourways.job.launch import accelerator
from fourways.plan import advice
from fourways.scripts import STRATEGIES
from fourways.world import count_cores

MOST_RANKS = 16  # or one for each core or card; each is a process of over 500 MB
MOST_PLANNED_RANKS = 4096
# The job that runs if no flag chooses another. Its weights outweigh its activations, as a large model's do.
DEFAULT_JOB = (
    "--dataset manual --dataset-size 1440 --seq-length 64 --model gpt:2,256 --epochs 1 --batch-size 16 "
    "--optimizer adamw --lr 5e-4 --schedule zero-bubble"
)
CHOOSES_A_JOB = (
    r"--(model|dataset|data-dir|image-size|num-classes|init-from|balance|loss|collate|optimizer)\b(?!-)"
)
FAIR_MODEL = "plainnet"  # for --dataset synthetic; the scripts' convnet has no even cut


def strategy(text: str) -> str:
    if text.lower() not in STRATEGIES:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(STRATEGIES)}")
    return text.lower()


def memory(text: str) -> float:
    """Bytes, from 24GB, 24 GiB, 80g, 11,264 MiB and the like."""
    amount = re.fullmatch(r"(\d+(?:,\d{3})*(?:\.\d+)?) ?([mgt])(i?)b?", text.strip().lower())
    if not (amount and (count := float(amount[1].replace(",", "")))):
        raise UserError("--memory: give one number and its unit, as 24GB or 1.5GiB")
    return count * (1024 if amount[3] else 1000) ** (2 + "mgt".index(amount[2]))


def make_parser() -> Parser:
    parser = Parser(
        "run_all.sh",
        description="Run the four strategies on one job, and compare them. The default job is a small GPT. "
        "Every other flag goes to the scripts that know it: see `python train_ddp.py --help`.",
        formatter_class=Help,
        allow_abbrev=False,
    )
    count = number(int, least=1, most=MOST_PLANNED_RANKS)
    parser.add_argument("--nproc", type=count, default=2, help="ranks")
    parser.add_argument(
        "--link", nargs="+", action=listing(link), default=["none"], help="rates, as 100mbit,1gbit,none"
    )
    parser.add_argument("--only", nargs="+", action=listing(strategy), default=STRATEGIES, help="strategies")
    parser.add_argument("--repeat", type=count, default=1, help="runs of each, for the spread")
    parser.add_argument("--plan", action="store_true", help="train nothing: say what each strategy needs")
    parser.add_argument("--memory", nargs="+", metavar="SIZE", help="one size, for a device: 24GB or 24 GB")
    parser.add_argument(
        "--nnodes", type=count, default=1, help="for --plan: machines, with --link between them"
    )
    parser.add_argument(
        "--tflops", type=number(float, above=0), default=50, help="for --plan: what a card sustains"
    )
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="fail if worse than this comparison")
    parser.add_argument("--out", type=Path, metavar="DIR", help="(default: a new folder under runs/)")
    parser.add_argument(
        "--report", type=Path, nargs="+", metavar="DIR", help="train nothing: compare these runs"
    )
    return parser


def sort_flags(flags: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The shared flags, and each script's own. Flags that no script knows count as shared."""
    args, unshared = make_script_parser("", "")[0].parse_known_args(flags)
    if args.resume or args.evaluate:
        raise UserError("--resume and --evaluate are for one script: a plan or a comparison starts anew")
    own = {}
    for strategy in STRATEGIES:
        _, unknown = scripts.load(strategy).make_parser().parse_known_args(unshared)
        own[strategy] = without(unshared, unknown)
        flags = without(flags, own[strategy])
    return flags, own


def without(words: list[str], unwanted: list[str]) -> list[str]:
    """`unwanted` are some of the words, in their order."""
    words, place = list(words), 0
    for word in unwanted:
        del words[place := words.index(word, place)]
    return words


def launch(command: list[str], log: Path) -> str | None:
    """Run one job with its output on screen and in `log`. Returns why it failed, if it did."""
    job: Any  # in a session of its own, so that a Ctrl-C reaches it once, from us
    with (
        writing(log),
        log.open("wb") as file,
        subprocess.Popen(
            command, start_new_session=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as job,
    ):
        try:
            for line in job.stdout:
                file.write(line)
                print("  " + line.decode(errors="replace"), end="", flush=True)
        except BaseException:
            job.terminate()
            file.write(job.communicate()[0])
            raise
    if not job.returncode:
        return None
    cause = re.search(
        r"^(?:error: |(?=[\w.]*(?:Error|Exception)\b))(.+)", log.read_text(errors="replace"), re.M
    )
    return cause[1] if cause else f"see {log}"


def run_all(options: argparse.Namespace, flags: list[str], earlier: list[Row]) -> None:
    before = first_result(earlier)["args"] if earlier else {}
    is_default = not re.search(CHOOSES_A_JOB, str(flags)) and before.get("dataset", "manual") == "manual"
    shared, own = sort_flags(DEFAULT_JOB.split() * is_default + flags)
    args = parse(make_script_parser("", "")[0], shared)
    is_plain = args.dataset == "synthetic" and not re.search("--init-from|--balance", str(flags))
    if "--model" not in str(shared) and (before["model"] == FAIR_MODEL if before else is_plain):
        args.model = FAIR_MODEL
        shared += ["--model", FAIR_MODEL]
    cards = torch.accelerator.device_count() if accelerator() else 0
    if options.nproc > (most := max(MOST_RANKS, count_cores(), cards)):
        raise UserError(f"--nproc: this machine takes {most} ranks at most; use --plan for more")
    if before:
        require_same_job(before, vars(args) | {"lr": args.lr or before["lr"]}, "--baseline")
    is_shaped = options.link != ["none"]
    problem = (is_shaped or is_default) and link_problem()
    if is_shaped and problem:
        raise UserError(problem)
    threads = os.environ["OMP_NUM_THREADS"] = str(args.threads or max(1, count_cores() // options.nproc))
    shared += ["--threads", threads]
    if args.device == "auto" and args.backend != "nccl":  # the same for one process as for all
        shared += ["--device", str(accelerator()) if cards >= options.nproc else "cpu"]

    def run(name: str, rate: str, folder: Path, *more: str) -> None:
        folder.mkdir(parents=True)
        file = str(scripts.FOLDER / f"train_{name if name in own else 'ddp'}.py")
        program = [file, *shared, *own.get(name, []), *more, f"--out={folder}"]
        command = torchrun(options.nproc, rate, program) if name in own else [sys.executable, *program]
        print(folder, flush=True)
        applies = name != "dgc" or args.optimizer != "rmsprop"
        if why := launch(command, folder / "log.txt") if applies else "DGC has no rule for rmsprop":
            write_text(
                folder / "absent.json",
                json.dumps({"name": name, "link": rate, "failed": applies, "why": why}),
            )

    mark_as_output(options.out)
    # One process goes first, on the real network, so that it fetches the data for the rest.
    jobs = [("none", ALONE), *dict.fromkeys(itertools.product(options.link, options.only))]
    for repeat, (rate, name) in itertools.product(range(options.repeat), jobs):
        folder = options.out / (f"repeat-{repeat + 1}" if options.repeat > 1 else "")
        run(
            name,
            rate,
            folder / (f"link-{rate}/{name}" if len(set(options.link)) > 1 and name in own else name),
        )
    if is_default and not is_shaped:
        (options.out / TIMED).mkdir()  # if it stays empty, the report estimates
        for name in [] if problem else dict.fromkeys(options.only):
            run(name, SLOW_LINK, options.out / TIMED / name, "--max-steps", "10")


def plan(options: argparse.Namespace, flags: list[str]) -> None:
    if options.nproc % options.nnodes:
        raise UserError("--nproc counts the ranks of all machines, so --nnodes must divide it")
    if len(options.link) > 1 or (options.link == ["none"]) != (options.nnodes == 1):
        raise UserError("--plan takes --nnodes together with one --link, the rate between the machines")
    shared, own = sort_flags(flags)
    for name in own.keys() - options.only:
        if own[name]:
            raise UserError(f"{own[name][0]} is for {name}, which --only leaves out")
    options.bits_per_second = bits_per_second(options.link[0])
    advice.write({name: shared + own[name] for name in options.only}, options)


def compare(argv: list[str] | None) -> None:
    options, flags = (parser := make_parser()).parse_known_args(argv)
    name = time.strftime(f"runs/{'plan' if options.plan else 'compare'}-%Y%m%d-%H%M%S-{os.getpid()}")
    options.out = (options.out or Path(name)).expanduser()
    options.memory = options.memory and memory(" ".join(options.memory))
    for key in ("report", "baseline", "repeat") if options.plan else ("nnodes", "tflops"):
        if getattr(options, key) != parser.get_default(key):
            raise UserError(
                f"--{key} has no use {'with' if options.plan else 'without'} --plan: leave it out"
            )
    if options.plan:
        require_free(options.out, ["plan.json", "plan.md"])
        return plan(options, flags)
    require_free(options.out, ["report.md", "step.png"] if options.report else ["*"])
    earlier = read([options.baseline]) if options.baseline else []
    if not options.report:
        run_all(options, flags, earlier)
    elif flags:
        raise UserError(f"--report trains nothing, so leave out {flags[0]}")
    rows = read(options.report or [options.out])
    mark_as_output(options.out)
    if not report.write(rows, earlier, options.out, options.memory):
        sys.exit(1)


def main(argv: list[str] | None = None) -> None:
    for stop in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if stop != signal.SIGHUP or signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, signal.default_int_handler)
    try:
        with exit_on_mistake():
            compare(argv)
    except KeyboardInterrupt:
        sys.exit(130)
