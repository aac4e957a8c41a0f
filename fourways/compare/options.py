"""The flags that run_all.sh takes for itself. All others go to the scripts."""

import argparse
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fourways.compare import shaping
from fourways.compare.machines import Address
from fourways.errors import UserError
from fourways.flags import Help, Parser, listing, number, spelling
from fourways.scripts import STRATEGIES

MOST_PLANNED_RANKS = 4096
ONLY_WITH_PLAN = ("tflops",)
OF_A_MACHINE = ("node_rank", "master_addr", "master_port")
ONLY_WITHOUT_PLAN = ("report", "baseline", "repeat", *OF_A_MACHINE)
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
    address: Address | None  # if the comparison runs on several machines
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
    add("--nproc", type=count, help="ranks, on all machines together (default: 2, or one a machine)")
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
    add("--nnodes", type=count, default=1, help="machines: start the command on each, or --plan for them")
    add("--node-rank", type=number(int, least=0), help="this machine's number; machine 0 writes the report")
    add("--master-addr", metavar="HOST", help="machine 0's address")
    add(
        "--master-port", type=number(int, least=1, most=65535), default=29500, help="a free port of machine 0"
    )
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
            raise UserError(f"{spelling(name)} has no use {preposition} --plan: leave it out")
    ranks = args.nproc or max(2, args.nnodes)
    if ranks % args.nnodes != 0:
        raise UserError("--nproc counts the ranks of all machines, so --nnodes must divide it")
    out = args.out or new_folder("plan" if args.plan else "compare")
    return Options(
        ranks=ranks,
        links=without_repeats(args.link),
        strategies=without_repeats(args.only),
        repeats=args.repeat,
        plan=args.plan,
        memory=memory_bytes,
        machines=args.nnodes,
        address=None if args.plan else address_of(parser, args),
        tflops=args.tflops,
        baseline=args.baseline,
        out=out.expanduser(),
        report=args.report,
    )


def address_of(parser: Parser, args: argparse.Namespace) -> Address | None:
    if args.nnodes == 1:
        if any(vars(args)[name] != parser.get_default(name) for name in OF_A_MACHINE):
            raise UserError("--node-rank, --master-addr and --master-port need --nnodes of 2 or more")
        return None
    if args.node_rank not in range(args.nnodes) or not args.master_addr:
        raise UserError(
            f"--nnodes needs --master-addr and a --node-rank from 0 to {args.nnodes - 1}, or --plan"
        )
    if args.link != ["none"] or args.report:
        raise UserError("--nnodes compares on the machines' real network: leave out --link and --report")
    return Address(args.nnodes, args.node_rank, args.master_addr, args.master_port)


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
