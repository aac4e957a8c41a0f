"""DGC's result against dense training's, over three seeds.

python -m bench.accuracy images [flags for the scripts]    top-1; the scripts' default job unless told
python -m bench.accuracy language                          a byte-level GPT's validation loss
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
from pydoc_data.topics import topics

import torch
import torch.distributed as dist

import train_dgc
from bench import harness
from fourways import scripts
from fourways.models import gpt
from train_ddp import AllReduceOptimizer
from train_dgc import DGCOptimizer

LENGTH, BATCH_SIZE, STEPS = 64, 16, 1000
ADAMW = {"lr": 2e-3, "weight_decay": 0.01, "fused": True}
RATIO = train_dgc.SENDS / STEPS  # the script's default


def top1(way, seed, flags, device):
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        scripts.load(way).main([*flags, "--seed", str(seed), "--save-every", "0", "--out", out])
        return (
            0 if dist.get_rank() else json.loads(Path(out, "result.json").read_text())["validation"]["top1"]
        )


def optimizer_for(way, model):
    if way == "ddp":
        return AllReduceOptimizer(model, torch.optim.AdamW, **ADAMW)
    return DGCOptimizer(model, torch.optim.AdamW, compress_ratio=RATIO, **ADAMW)


def validation_loss(way, seed, flags, device):
    """On the text of Python's `help()` topics."""
    torch.manual_seed(seed)
    model = gpt.gpt(2, 128, 256, LENGTH).to(device)
    optimizer = optimizer_for(way, model)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, ADAMW["lr"], STEPS, pct_start=0.25, cycle_momentum=False
    )
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=device)
    training, held_out = text.tensor_split([len(text) * 9 // 10])
    runs, order = training.unfold(0, LENGTH + 1, 1), torch.Generator().manual_seed(seed)
    for _ in range(STEPS):
        rows = runs[torch.randint(len(runs), (BATCH_SIZE,), generator=order).chunk(2)[dist.get_rank()]]
        harness.stepper(model, optimizer, rows[:, :-1], rows[:, 1:])()
        schedule.step()
    rows = held_out.unfold(0, LENGTH + 1, LENGTH)
    with torch.no_grad():
        return harness.loss_fn(model(rows[:, :-1]), rows[:, 1:]).item()


def main():
    jobs = {"images": top1, "language": validation_loss}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    args, flags = parser.parse_known_args()
    if "RANK" not in os.environ:
        return harness.launch("bench.accuracy", 2, "none", sys.argv[1:])
    device = harness.join()
    for way in "ddp", "dgc":
        scores = [jobs[args.job](way, seed, flags, device) for seed in range(3)]
        if dist.get_rank() == 0:
            print(f"{way}: {statistics.fmean(scores):.3f} ({', '.join(f'{one:.3f}' for one in scores)})")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
