"""What a step costs the host: the main thread's time, on a GPT so narrow that its arithmetic is free.

python -m bench.host [--only ddp] [--profile]

On a GPU a step is often limited by the Python that launches it. This measures that without a card.
"""

import argparse
import cProfile
import functools
import pstats
import time
from collections import Counter

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from bench import data_parallel, harness
from bench.harness import loss_fn
from train_ddp import AllReduceOptimizer
from train_dgc import DGCOptimizer
from train_oss import ShardedOptimizer
from train_pipeline import Pipeline

WIDTH, TOKENS, BLOCKS, MICRO_BATCHES = 32, 8, 24, 4
ADAMW = {"lr": 1e-4, "fused": True}
CLIP = 0.01  # which always bites


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.mix(self.norm(x)).unflatten(2, (3, 2, -1)).transpose(1, 3).unbind(2)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.feed(x)


def gpt():
    """It has 292 tensors."""
    torch.manual_seed(0)
    blocks = [Block() for _ in range(BLOCKS)]
    return nn.Sequential(
        nn.Embedding(256, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
    )


def stock(model, backward):
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, **ADAMW)

    def step():
        optimizer.zero_grad()
        backward()
        nn.utils.clip_grad_norm_(params, CLIP)
        optimizer.step()

    return step


def plain(tokens, wrap=lambda model: model):
    model = wrap(gpt().to(tokens.device))
    return stock(model, lambda: loss_fn(model(tokens[:1]), tokens[:1]).backward())


def ours(tokens, cls, **options):
    optimizer = cls(model := gpt().to(tokens.device), torch.optim.AdamW, **ADAMW, **options)
    return harness.stepper(model, optimizer, tokens[:1], tokens[:1])


def balance():
    counts = [len(part) for part in torch.arange(BLOCKS).tensor_split(dist.get_world_size())]
    counts[0] += 1
    counts[-1] += 2
    return counts


def share(tokens):
    """This rank's layers of the pipeline, with the same micro-batches and no messages."""
    rank, last = dist.get_rank(), dist.get_rank() == dist.get_world_size() - 1
    layers = gpt()[sum(balance()[:rank]) :][: balance()[rank]].to(tokens.device)
    hidden = torch.randn(1, TOKENS, WIDTH, device=tokens.device)

    def backward():
        for row in tokens.split(1):
            outputs = layers(hidden.detach().requires_grad_() if rank else row)
            loss_fn(outputs, row).backward() if last else outputs.backward(hidden)

    return stock(layers, backward)


def pipeline(tokens):
    options = {"micro_batches": MICRO_BATCHES, "balance": balance(), "max_grad_norm": CLIP}
    pipe = Pipeline(gpt(), tokens, device=tokens.device, **options)
    optimizer = torch.optim.AdamW(pipe.parameters(), **ADAMW)
    return lambda: pipe.train_step(tokens, tokens, loss_fn, optimizer)


# Each contender, and what it is held against.
CONTENDERS = {
    "torch's DDP": (
        functools.partial(plain, wrap=lambda model: data_parallel.wrap(model, 25, batched_grad_copy=True)),
        plain,
    ),
    "ddp": (functools.partial(ours, cls=AllReduceOptimizer, max_grad_norm=CLIP), plain),
    "oss": (functools.partial(ours, cls=ShardedOptimizer, max_grad_norm=CLIP), plain),
    "dgc": (functools.partial(ours, cls=DGCOptimizer, local_grad_norm=CLIP, compress_ratio=0.01), plain),
    "pipeline": (pipeline, share),
}


class Operations(TorchDispatchMode):
    """Counts the operations that are dispatched, views aside."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[str(func)] += not func.is_view
        return func(*args, **(kwargs or {}))


def count(step):
    """Of the third step, as the first ones set things up."""
    for _ in range(3):
        with Operations() as operations:
            step()
    return operations.counts


def race(names, tokens, args):
    """The contenders and their plain step take turns."""
    steps = {"plain": CONTENDERS[names[0]][1](tokens)} | {name: CONTENDERS[name][0](tokens) for name in names}
    counts = {name: count(step).total() for name, step in steps.items()}
    remarks = {name: f"{counts[name] - counts['plain']:+} operations" for name in names}
    times = harness.race(steps, args.rounds, tokens.device, clock=time.thread_time)
    harness.show(times, "plain", "plain", remarks)
    for name in names if args.profile else []:
        profile = cProfile.Profile(time.thread_time)
        for _ in range(20):
            profile.runcall(steps[name])
        if dist.get_rank() == 0:
            pstats.Stats(profile).sort_stats("cumtime").print_stats("train_", 25)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--profile", action="store_true")
    args, device = harness.start("bench.host", parser, rounds=60)
    tokens = torch.randint(256, (MICRO_BATCHES, TOKENS), device=device)
    for base in plain, share:
        if names := [name for name in args.only if CONTENDERS[name][1] is base]:
            race(names, tokens, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
