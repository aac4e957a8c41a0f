"""Validation loss of a byte-level GPT after 1,000 steps of AdamW, on the text of Python's `help()` topics.

python -m bench.language dense dgc powersgd [--ranks 4]
python -m bench.language fp32 masters --blocks 5 --width 512 --batch-size 4 --lr 5e-4 --seeds 1
"""

import argparse
import statistics
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from bench import data_parallel, harness
from bench.masters import loss_of
from support.models import gpt
from train_ddp import AllReduceOptimizer
from train_dgc import DGCOptimizer
from train_oss import ShardedOptimizer

LENGTH = 64
RATIO = 0.01
POWERSGD_RANK = 2  # which sends as much as DGC at that ratio, on two ranks; DGC's traffic grows with them


def powersgd(model, options):
    wrapped, rank = data_parallel.wrap(model, 100), POWERSGD_RANK * dist.get_world_size() // 2
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=rank, start_powerSGD_iter=2)
    wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return wrapped, torch.optim.AdamW(model.parameters(), **options)


WAYS = {
    "dense": lambda model, options: (model, AllReduceOptimizer(model, torch.optim.AdamW, **options)),
    "dgc": lambda model, options: (
        model,
        DGCOptimizer(model, torch.optim.AdamW, compress_ratio=RATIO, **options),
    ),
    "powersgd": powersgd,
    "fp32": lambda model, options: (model, ShardedOptimizer(model, torch.optim.AdamW, **options)),
    "masters": lambda model, options: (
        model.bfloat16(),
        ShardedOptimizer(model, torch.optim.AdamW, master_weights=True, **options),
    ),
}


def train(way, seed, args, text):
    torch.manual_seed(seed)
    model = gpt.gpt(args.blocks, args.width, 256, LENGTH).to(text.device)
    forward, optimizer = WAYS[way](model, {"lr": args.lr, "weight_decay": 0.01, "fused": True})
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, args.lr, args.steps, pct_start=0.25, cycle_momentum=False
    )
    training, held_out = text.tensor_split([len(text) * 9 // 10])
    runs, order = training.unfold(0, LENGTH + 1, 1), torch.Generator().manual_seed(seed)
    for _ in range(args.steps):
        starts = torch.randint(len(runs), (args.batch_size,), generator=order)
        optimizer.zero_grad()
        loss_of(forward, runs[starts.chunk(args.ranks)[dist.get_rank()]]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return loss_of(model, held_out.unfold(0, LENGTH + 1, LENGTH)).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="+", choices=WAYS)
    for flag, default in {
        "blocks": 2,
        "width": 128,
        "batch-size": 16,
        "lr": 2e-3,
        "steps": 1000,
        "seeds": 3,
    }.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    args, device = harness.start("bench.language", parser)
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=device)
    for way in args.ways:
        losses = [train(way, seed, args, text) for seed in range(args.seeds)]
        if dist.get_rank() == 0:
            each = ", ".join(f"{loss:.3f}" for loss in losses)
            print(f"{way} at {args.ranks} ranks: {statistics.fmean(losses):.3f} ({each})", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
