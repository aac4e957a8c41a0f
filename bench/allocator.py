"""What `keep_freed_pages` buys. A process cannot go back to glibc's defaults, so each run has its own job.

python -m bench.allocator
"""

import contextlib
import io
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import train_ddp
from bench import harness
from fourways.checkpoints.checkpoints import Checkpoints
from fourways.job import launch

JOB = "--model resnet18 --dataset fake --batch-size 64 --image-size 64 --max-steps 12 --threads 1"
ROUNDS = 9


def train(kind, out):
    if kind == "default":
        mock.patch.object(launch, "keep_freed_pages").start()
    mock.patch.multiple(Checkpoints, save=mock.DEFAULT, save_weights=mock.DEFAULT).start()
    with contextlib.redirect_stdout(io.StringIO()):
        train_ddp.main([*JOB.split(), "--out", out])


def step_seconds(kind):
    with tempfile.TemporaryDirectory() as out:
        harness.launch("bench.allocator", 2, "none", [kind, out])
        return json.loads(Path(out, "result.json").read_text())["step_seconds"]


def main():
    ratios = [step_seconds("default") / step_seconds("kept") for _ in range(ROUNDS)]
    print(f"without / with: {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")


if __name__ == "__main__":
    train(*sys.argv[1:]) if "RANK" in os.environ else main()
