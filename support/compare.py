"""The launcher behind run_all.sh: one job under each strategy and link, then the report."""

from __future__ import annotations

import argparse
import importlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from . import core, plan, report
from .core import UserError

MOST_RANKS = 16  # or one for each core or card; each is a process of over 500 MB
MOST_PLANNED_RANKS = 4096
FAIR_MODEL = "plainnet"  # for the default job; the scripts' convnet has no even cut
LINK = ["bash", str(Path(__file__).with_name("link.sh"))]


def script(strategy: str) -> ModuleType:
    package = __package__.removesuffix("support")  # "fourways." once installed
    return importlib.import_module(f"{package}train_{strategy}")


def own_flags(strategy: str) -> str:
    """What a script's parser has beyond the shared flags. A flag that ends in = takes a value."""
    parser = script(strategy).make_parser()
    (group,) = (group for group in parser._action_groups if group.title == strategy)
    return " ".join(flag.option_strings[0] + "=" * (flag.nargs != 0) for flag in group._group_actions)


OWN_FLAGS = {strategy: own_flags(strategy) for strategy in ("ddp", "oss", "pipeline", "dgc")}


def torchrun(ranks: int, link: str, program: list[str]) -> list[str]:
    """The command that runs a Python program on `ranks` ranks, each behind `link`."""
    start = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    if link == "none":
        return [*start, "--standalone", *program]
    on_hosts = ["--master-addr=10.77.0.1", "--master-port=29500", "--no-python", *LINK, "host"]
    return [*LINK, "hub", link, *start, *on_hosts, sys.executable, "-u", *program]


def link_problem() -> str | None:
    child = ["sh", "-c", '"$@" || exit', "-"]  # a host is a child of the hub
    probe = [*LINK, "hub", "1gbit", *child, *LINK, "host", "true"]
    done = subprocess.run(probe, env=os.environ | {"RANK": "0"}, capture_output=True, text=True)
    if not done.returncode:
        return None
    return (
        "--link needs Linux with ip and tc (install iproute2), unshare and nsenter (util-linux), and "
        f"unprivileged user namespaces allowed: {done.stderr.strip().rpartition(chr(10))[2]}"
    )


def link(text: str) -> str:
    """A rate as tc spells it, from 1g, 100Mbps, 1 Gbit/s and the like."""
    if text.lower() == "none":
        return "none"
    rate = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg])(bits?|be?)?(ps|/s|/sec)?", text.lower())
    if not rate or not float(rate[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not none or a rate like 100mbit or 1gbit")
    if re.search(r"B(ps|/s|/sec)?$", text):
        raise argparse.ArgumentTypeError(f"{text!r} may mean bytes: give bits, as 100mbit or 1gbit")
    return f"{rate[1]}{rate[2]}bit"


def strategy(text: str) -> str:
    if text.lower() not in OWN_FLAGS:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(OWN_FLAGS)}")
    return text.lower()


def memory(text: str) -> float:
    """Bytes, from 24GB, 24 GiB, 80g, 11,264 MiB and the like."""
    amount = re.fullmatch(r"(\d+(?:,\d{3})*(?:\.\d+)?) ?([mgt])(i?)b?", text.strip().lower())
    if not amount or not 0 < float(amount[1].replace(",", "")) < 1e9:
        raise UserError(f"--memory {text}: give a number and its unit, as 24GB or 1.5GiB")
    return float(amount[1].replace(",", "")) * (1024 if amount[3] else 1000) ** (2 + "mgt".index(amount[2]))


def links(text: str) -> list[str]:
    return list(dict.fromkeys(link(item.strip()) for item in text.split(",")))


def strategies(text: str) -> list[str]:
    return list(dict.fromkeys(strategy(item.strip()) for item in text.split(",")))


def make_parser() -> core.Parser:
    about = "Run the four strategies on one job, and compare them."
    rest = "Every other flag goes to the scripts that know it: see `python train_ddp.py --help`."
    parser = core.Parser(
        "run_all.sh", description=about, epilog=rest, formatter_class=core.Help, allow_abbrev=False
    )
    count = core.number(int, least=1, most=MOST_PLANNED_RANKS)
    parser.add_argument("--nproc", type=count, default=2, help="ranks")
    parser.add_argument(
        "--link", nargs="+", action=core.listing(link), default=["none"], help="rates, as 100mbit,1gbit,none"
    )
    parser.add_argument(
        "--only", nargs="+", action=core.listing(strategy), default=list(OWN_FLAGS), help="strategies"
    )
    parser.add_argument(
        "--repeat", type=core.number(int, least=1, most=1000), default=1, help="runs of each, for the spread"
    )
    parser.add_argument("--plan", action="store_true", help="train nothing: say what each strategy needs")
    parser.add_argument("--memory", nargs="+", metavar="SIZE", help="of one device, as 24GB")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="fail if worse than this comparison")
    parser.add_argument("--out", type=Path, metavar="DIR", help="(default: a new folder under runs/)")
    parser.add_argument(
        "--report", type=Path, nargs="+", metavar="DIR", help="train nothing: compare these runs"
    )
    return parser


def sort_flags(flags: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The shared flags, and each script's own."""
    own = {}
    for strategy, names in OWN_FLAGS.items():
        parser = core.Parser(add_help=False, allow_abbrev=False)
        for name in names.split():
            action = "store" if name.endswith("=") else "store_true"
            parser.add_argument(name.rstrip("="), dest=name, action=action)
        found, flags = parser.parse_known_args(flags)
        own[strategy] = [
            name if value is True else name + value for name, value in vars(found).items() if value
        ]
    return flags, own


def launch(command: list[str], log: Path, threads: int) -> str | None:
    """Run one job with its output on screen and in `log`. Returns why it failed, if it did."""
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    pipe: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    job: Any  # in a session of its own, so that a Ctrl-C reaches it once, from us
    with (
        core.writing(log),
        log.open("wb") as file,
        subprocess.Popen(command, env=environment, start_new_session=True, **pipe) as job,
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
    return cause[1] if cause else f"exit status {job.returncode}; see {log}"


def run_all(options: argparse.Namespace, flags: list[str], earlier: list[report.Row]) -> None:
    shared, own = sort_flags(flags)
    parser, _ = core.make_parser("", "")
    parser.set_defaults(model="")
    args = core.parse(parser, shared)
    if not args.model:
        ours = args.dataset == "synthetic" and not args.init_from and "--balance" not in str(own)
        if earlier:
            ours = report.first_result(earlier)["args"]["model"] == FAIR_MODEL
        args.model = FAIR_MODEL if ours else "convnet"
        shared += ["--model", args.model]
    if args.resume or args.evaluate:
        raise UserError("--resume and --evaluate are for one script: a comparison trains anew")
    cards = torch.accelerator.device_count() if core.accelerator() else 0
    most = max(MOST_RANKS, core.count_cores(), cards)
    if options.nproc > most:
        raise UserError(
            f"--nproc {options.nproc}: this machine takes {most} ranks at most; see the estimates"
        )
    if earlier:
        report.require_same_job(report.first_result(earlier)["args"], vars(args), "--baseline")
    if options.link != ["none"] and (problem := link_problem()):
        raise UserError(problem)
    threads = args.threads or max(1, core.count_cores() // options.nproc)
    shared += ["--threads", str(threads)]
    if args.device == "auto" and args.backend != "nccl":  # the same for one process as for all
        shared += ["--device", str(core.accelerator()) if cards >= options.nproc else "cpu"]

    # One process goes first, on the real network, so that it fetches the data for the rest.
    jobs = [("none", report.ALONE)] + list(dict.fromkeys(itertools.product(options.link, options.only)))
    for repeat in range(1, options.repeat + 1):
        for link, name in jobs:
            folder = options.out / (f"repeat-{repeat}" if options.repeat > 1 else "")
            folder /= f"link-{link}/{name}" if len(set(options.link)) > 1 and name in own else name
            folder.mkdir(parents=True)
            file = str(core.HERE / f"train_{name if name in own else 'ddp'}.py")
            program = [file, *shared, *own.get(name, []), f"--out={folder}"]
            command = torchrun(options.nproc, link, program) if name in own else [sys.executable, *program]
            print(f"{name}, link {link}, run {repeat} of {options.repeat}", flush=True)
            applies = name != "dgc" or args.optimizer != "rmsprop"
            why = launch(command, folder / "log.txt", threads) if applies else "DGC has no rule for rmsprop"
            if why:
                absence = json.dumps({"name": name, "link": link, "failed": applies, "why": why})
                with core.writing(folder / "absent.json"):
                    (folder / "absent.json").write_text(absence)


def main(argv: list[str] | None = None) -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        options, flags = make_parser().parse_known_args(argv)
        name = time.strftime(f"runs/{'plan' if options.plan else 'compare'}-%Y%m%d-%H%M%S-{os.getpid()}")
        options.out = (options.out or Path(name)).expanduser()
        room = options.memory and memory(" ".join(options.memory))
        if options.plan:
            if options.report or options.baseline:
                raise UserError("--plan runs nothing, so leave out --report and --baseline")
            shared, own = sort_flags(flags)
            scripts = {name: script(name) for name in options.only}
            plan.write(scripts, {name: shared + own[name] for name in own}, options.nproc, room, options.out)
            return
        earlier = report.read([options.baseline]) if options.baseline else []
        if earlier:
            report.first_result(earlier)
        if options.report and flags:
            raise UserError(f"--report trains nothing, so leave out {flags[0]}")
        if not options.report:
            if options.out.exists() and any(options.out.iterdir()):
                raise UserError(f"--out {options.out} is not empty: give a new folder")
            run_all(options, flags, earlier)
        rows = report.read(options.report or [options.out])
        passed = report.write(rows, earlier, options.out, room)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    if not passed:
        sys.exit(1)
