"""What `keep_freed_pages` buys, on a model with many activations and little arithmetic.

python -m bench.allocator

A process cannot go back to glibc's defaults, so two jobs of one rank run side by side.
"""

import contextlib
import io
import json
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import train_ddp
from bench import harness
from fourways.checkpoints.checkpoints import Checkpoints
from fourways.job import launch

JOB = "--model mobilenet_v2 --dataset fake --batch-size 16 --image-size 96 --max-steps 20 --threads 1"
ROUNDS = 7


def train(kind, out):
    if kind == "default":
        mock.patch.object(launch, "keep_freed_pages").start()
    mock.patch.multiple(Checkpoints, save=mock.DEFAULT, save_weights=mock.DEFAULT).start()
    with contextlib.redirect_stdout(io.StringIO()):
        train_ddp.main([*JOB.split(), "--out", out])


def step_seconds(kind):
    with tempfile.TemporaryDirectory() as out:
        harness.launch("bench.allocator", 1, "none", [kind, out])
        return json.loads(Path(out, "result.json").read_text())["step_seconds"]


def main():
    with ThreadPoolExecutor(2) as pool:
        pairs = [list(pool.map(step_seconds, ["default", "kept"])) for _ in range(ROUNDS)]
    ratios = [default / kept for default, kept in pairs]
    print(f"without / with: {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")


if __name__ == "__main__":
    train(*sys.argv[1:]) if "RANK" in os.environ else main()
