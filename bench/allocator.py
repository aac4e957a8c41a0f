"""What `keep_freed_pages` buys: pairs of runs of train_ddp.py, without it and with it.

python -m bench.allocator [PAIRS]

A process cannot go back to glibc's defaults, so the contenders cannot share a job.
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import train_ddp
from bench import harness
from support.job import launch

JOB = "--dataset fake --model resnet18 --image-size 64 --batch-size 64 --max-steps 20 --device cpu"


def step_seconds(setting: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        harness.launch("bench.allocator", 2, "none", [setting, out])
        return json.loads(Path(out, "result.json").read_text())["step_seconds"]


def train(setting: str, out: str) -> None:
    if setting == "default":
        mock.patch.object(launch, "keep_freed_pages").start()
    train_ddp.main([*JOB.split(), "--out", out])


def main(pairs: str = "3") -> None:
    ratios = [step_seconds("default") / step_seconds("kept") for _ in range(int(pairs))]
    print(f"without / with: {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")


if __name__ == "__main__":
    (train if "RANK" in os.environ else main)(*sys.argv[1:])
