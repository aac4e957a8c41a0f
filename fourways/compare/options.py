"""The flags that run_all.sh takes for itself. All others go to the scripts."""

import argparse
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fourways.compare import shaping
from fourways.errors import UserError
from fourways.flags import Help, Parser, listing, number
from fourways.scripts import STRATEGIES

MOST_PLANNED_RANKS = 4096
ONLY_WITH_PLAN = ("nnodes", "tflops")
ONLY_WITHOUT_PLAN = ("report", "baseline", "repeat")
MEMORY = re.compile(r"(?P<number>\d+(?:,\d{3})*(?:\.\d+)?) ?(?P<prefix>[mgt])(?P<binary>i?)b?")
POWERS = {"m": 2, "g": 3, "t": 4}  # of 1000, or of 1024


class Options(NamedTuple):
    ranks: int
    links: list[str]
    strategies: list[str]
    repeats: int
    plan: bool
    memory: float | None  # of a device, in bytes
    machines: int
    tflops: float
    baseline: Path | None
    out: Path
    report: list[Path] | None


def make_parser() -> Parser:
    parser = Parser(
        "run_all.sh",
        description="Run the four strategies on one job, and compare them. The default job is a small GPT. "
        "Every other flag goes to the scripts that know it: see `python train_ddp.py --help`.",
        formatter_class=Help,
        allow_abbrev=False,
    )
    count = number(int, least=1, most=MOST_PLANNED_RANKS)
    add = parser.add_argument
    add("--nproc", type=count, default=2, help="ranks")
    add(
        "--link",
        nargs="+",
        action=listing(shaping.link),
        default=["none"],
        help="rates, as 100mbit,1gbit,none",
    )
    add("--only", nargs="+", action=listing(strategy), default=STRATEGIES, help="strategies")
    add("--repeat", type=count, default=1, help="runs of each, for the spread")
    add("--plan", action="store_true", help="train nothing: say what each strategy needs")
    add("--memory", nargs="+", metavar="SIZE", help="one size, for a device: 24GB or 24 GB")
    add("--nnodes", type=count, default=1, help="for --plan: machines, with --link between them")
    add("--tflops", type=number(float, above=0), default=50, help="for --plan: what a card sustains")
    add("--baseline", type=Path, metavar="DIR", help="fail if worse than this comparison")
    add("--out", type=Path, metavar="DIR", help="(default: a new folder under runs/)")
    add("--report", type=Path, nargs="+", metavar="DIR", help="train nothing: compare these runs")
    return parser


def resolve(parser: Parser, args: argparse.Namespace) -> Options:
    """The options that the parsed flags stand for. A flag that would have no effect is refused."""
    memory_bytes = memory(" ".join(args.memory)) if args.memory else None
    useless = ONLY_WITHOUT_PLAN if args.plan else ONLY_WITH_PLAN
    for name in useless:
        if vars(args)[name] != parser.get_default(name):
            preposition = "with" if args.plan else "without"
            raise UserError(f"--{name} has no use {preposition} --plan: leave it out")
    out = args.out or new_folder("plan" if args.plan else "compare")
    return Options(
        ranks=args.nproc,
        links=without_repeats(args.link),
        strategies=without_repeats(args.only),
        repeats=args.repeat,
        plan=args.plan,
        memory=memory_bytes,
        machines=args.nnodes,
        tflops=args.tflops,
        baseline=args.baseline,
        out=out.expanduser(),
        report=args.report,
    )


def new_folder(purpose: str) -> Path:
    return Path("runs", f"{purpose}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")


def without_repeats(words: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(words))


def strategy(text: str) -> str:
    if text.lower() not in STRATEGIES:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(STRATEGIES)}")
    return text.lower()


def memory(text: str) -> float:
    """The bytes in a size such as 24GB, 24 GiB, 80g or 11,264 MiB."""
    match = MEMORY.fullmatch(text.strip().lower())
    if match:
        amount = float(match["number"].replace(",", ""))
        base = 1024 if match["binary"] else 1000
        if amount > 0:
            return amount * base ** POWERS[match["prefix"]]
    raise UserError("--memory: give one number and its unit, as 24GB or 1.5GiB")
