"""DGC's result against dense training's, on any job of the scripts.

python -m bench.accuracy [--seeds 0 1 2] [--only dgc] [flags for the scripts]

Without flags it is the scripts' default job. To tune the dense run, try `--only ddp` with other rates.
"""

import argparse
import contextlib
import io
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

from bench import harness
from fourways import scripts


def train(strategy, seed, flags):
    """The run's result, on rank 0."""
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        scripts.load(strategy).main([*flags, "--seed", str(seed), "--save-every", "0", "--out", out])
        return json.loads(Path(out, "result.json").read_text()) if dist.get_rank() == 0 else None


def describe(results):
    key = "loss" if results[0]["validation"]["top1"] is None else "top1"
    scores = [result["validation"][key] for result in results]
    fewer = results[0]["weight_bytes"] / results[0]["bytes_sent_per_step"]  # which is DDP's on two ranks
    each = ", ".join(f"{score:.3f}" for score in scores)
    return f"{key} {statistics.fmean(scores):.3f} ({each}), {fewer:.1f} times fewer bytes"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", default=["ddp", "dgc"])
    args, flags = parser.parse_known_args()
    if "RANK" not in os.environ:
        return harness.launch("bench.accuracy", 2, "none", sys.argv[1:])
    harness.join()
    for strategy in args.only:
        results = [train(strategy, seed, flags) for seed in args.seeds]
        if dist.get_rank() == 0:
            print(f"{strategy}: {describe(results)}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
