"""The four scripts on links of several rates, taking turns inside one job, and the usual report.

python -m bench.links --out DIR [--rates 200mbit 1gbit none] [flags for the scripts]
"""

import argparse
import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist

import common
from bench import harness
from support import compare
from support.compare import estimate
from support.compare.rows import bits_per_second

JOB = "--model resnet18 --dataset fake --batch-size 64 --max-steps 9 --skip-steps 3 --threads 1"


def shape(rate):
    """The same queue as support/compare/link.sh makes."""
    os.environ["FOURWAYS_LINK"] = rate
    subprocess.run(["tc", "qdisc", "del", "dev", "uplink", "root"], stderr=subprocess.DEVNULL)
    if rate != "none":
        burst = str(int(max(20000, compare.report.bits_per_second(rate) / 8000)))
        limits = ["rate", rate, "burst", burst, "limit", "16mb"]
        subprocess.run(["tc", "qdisc", "add", "dev", "uplink", "root", "tbf", *limits], check=True)


def check_estimates(rows):
    """Each shaped run's step, against the estimate from the run with no limit."""
    free = {
        row.name: row.results[0] | {"step_seconds": row["step_seconds"]} for row in rows if row.link == "none"
    }
    for row in (row for row in rows if row.link != "none" and row.name in free):
        guess = estimate.step_seconds(free[row.name], 2, bits_per_second(row.link))
        print(f"{row.name} at {row.link}: the estimate is off by {guess / row['step_seconds'] - 1:+.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True)
    parser.add_argument("--rates", nargs="+", type=compare.link, default=["200mbit", "1gbit", "none"])
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    if "RANK" not in os.environ:
        harness.launch("bench.links", 2, "1gbit", sys.argv[1:])
        compare.main(["--report", args.out, "--out", args.out])
        return check_estimates(compare.report.read([Path(args.out)]))
    harness.join()
    shared, own = compare.sort_flags([*JOB.split(), "--compress-warmup-epochs", "0", *flags])
    for unwanted in "support.job.Job.save_weights", "support.checkpoints.Checkpoints.save":
        mock.patch(unwanted).start()
    for number in range(args.rounds):
        if dist.get_rank() == 0:
            alone = [
                sys.executable,
                common.HERE / "train_ddp.py",
                *shared,
                "--out",
                f"{args.out}/{number}/alone",
            ]
            subprocess.run(alone, env={"PATH": os.environ["PATH"]}, stdout=subprocess.DEVNULL, check=True)
        for strategy in own:
            for rate in args.rates:
                dist.barrier()
                shape(rate)
                with contextlib.redirect_stdout(io.StringIO()):
                    out = f"{args.out}/{number}/{rate}/{strategy}"
                    compare.script(strategy).main([*shared, *own[strategy], "--out", out])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
