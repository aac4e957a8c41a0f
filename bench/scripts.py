"""Whole runs of the scripts.

python -m bench.scripts --out DIR [--rates 200mbit 1gbit none] [flags for the scripts]
    The four on links of several rates, taking turns inside one job, and the usual report.
python -m bench.scripts --out DIR --allocator
    What `keep_freed_pages` buys. A process cannot go back to glibc's defaults, so each run has its own job.
"""

import argparse
import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from bench import harness
from fourways import compare, scripts
from fourways.checkpoints.checkpoints import Checkpoints
from fourways.compare import runs, shaping
from fourways.compare.rows import bits_per_second
from fourways.job import launch

JOB = "--model resnet18 --dataset fake --batch-size 64 --max-steps 9 --skip-steps 3 --threads 1"


def shape(rate):
    """The same queue as fourways/compare/link.sh makes."""
    os.environ["FOURWAYS_LINK"] = rate
    subprocess.run(["tc", "qdisc", "del", "dev", "uplink", "root"], stderr=subprocess.DEVNULL)
    if rate != "none":
        burst = str(int(max(20000, bits_per_second(rate) / 8000)))
        limits = ["rate", rate, "burst", burst, "limit", "16mb"]
        subprocess.run(["tc", "qdisc", "add", "dev", "uplink", "root", "tbf", *limits], check=True)


def race_links(args, flags):
    if "RANK" not in os.environ:
        harness.launch("bench.scripts", 2, "1gbit", sys.argv[1:])
        return compare.main(["--report", args.out, "--out", args.out])
    harness.join()
    shared, own = runs.sort_flags([*JOB.split(), "--compress-warmup-epochs", "0", *flags])
    for number in range(args.rounds):
        if dist.get_rank() == 0:
            alone = [
                sys.executable,
                scripts.FOLDER / "train_ddp.py",
                *shared,
                f"--out={args.out}/{number}/alone",
            ]
            subprocess.run(alone, env={"PATH": os.environ["PATH"]}, stdout=subprocess.DEVNULL, check=True)
        for strategy in own:
            for rate in args.rates:
                dist.barrier()
                shape(rate)
                train(strategy, [*shared, *own[strategy], f"--out={args.out}/{number}/{rate}/{strategy}"])
    dist.destroy_process_group()


def race_allocator(args, flags):
    if "RANK" in os.environ:
        if Path(args.out).name == "default":
            mock.patch.object(launch, "keep_freed_pages").start()
        return train(
            "ddp", [*JOB.split(), "--image-size", "64", "--max-steps", "20", *flags, "--out", args.out]
        )

    def step_seconds(out):
        harness.launch("bench.scripts", 2, "none", [*sys.argv[1:], "--out", out])
        return json.loads(Path(out, "result.json").read_text())["step_seconds"]

    pairs = [f"{args.out}/{number}" for number in range(args.rounds)]
    ratios = [step_seconds(f"{pair}/default") / step_seconds(f"{pair}/kept") for pair in pairs]
    print(f"without / with: {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")


def train(strategy, flags):
    unsaved = mock.patch.multiple(Checkpoints, save=mock.DEFAULT, save_weights=mock.DEFAULT)
    with unsaved, contextlib.redirect_stdout(io.StringIO()):
        scripts.load(strategy).main(flags)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", required=True)
    parser.add_argument("--rates", nargs="+", type=shaping.link, default=["200mbit", "1gbit", "none"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--allocator", action="store_true")
    args, flags = parser.parse_known_args()
    (race_allocator if args.allocator else race_links)(args, flags)


if __name__ == "__main__":
    main()
