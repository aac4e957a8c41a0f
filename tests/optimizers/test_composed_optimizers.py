"""Seeded random models and loops under the three optimizers, against one process.

FOURWAYS_SEEDS=2000 runs it long.
"""

import copy
import os
import random
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from data_parallel import ALL, RULES, assert_equal
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import train_ddp
import train_oss
from train_dgc import DGCOptimizer

SEEDS = int(os.environ.get("FOURWAYS_SEEDS", 15))
KINDS = ["plain", "frozen", "tied", "unused", "rare", "checkpoint", "reentrant", "buffer", "tuple", "norm"]
WIDTH, STEPS = 6, 5


class Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.inner = nn.LayerNorm(WIDTH) if kind == "norm" else nn.Linear(WIDTH, WIDTH)
        self.inner.requires_grad_(kind != "frozen")
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, values, skip, rare):
        if self.kind == "unused" or (self.kind == "rare" and not rare):
            return values, skip
        if self.kind in ("checkpoint", "reentrant"):
            return checkpoint(self.inner, values, use_reentrant=self.kind == "reentrant").tanh(), skip
        outputs = self.inner(values + self.shift if self.kind == "buffer" else values).tanh()
        return (outputs + skip, values) if self.kind == "tuple" else (outputs, skip)


class Composed(nn.Module):
    def __init__(self, kinds, frozen_head, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(WIDTH, WIDTH)
        self.layers = nn.ModuleList(map(Layer, kinds))
        self.head = nn.Linear(WIDTH, WIDTH).requires_grad_(not frozen_head)
        for layer in self.layers:
            if layer.kind == "tied":
                layer.inner.weight = self.embedding.weight
        self.double()

    def forward(self, tokens, rare):
        values = skip = self.embedding(tokens)
        for layer in self.layers:
            values, skip = layer(values, skip, rare)
        return self.head(values + skip)


@dataclass
class Plan:
    kinds: list
    frozen_head: bool
    rule: str
    pieces: int
    clip: float | None
    scale: float
    overflow_at: int  # beyond STEPS: never
    reload_at: int
    no_sync: bool
    bucket_bytes: int


def draw(cls, seed):
    pick = random.Random(seed).choice
    return Plan(
        kinds=[pick(KINDS) for _ in range(pick([1, 3, 5]))],
        frozen_head=pick([False, False, True]),
        rule=pick(["sgd", "fused-sgd"] if cls is DGCOptimizer else ["sgd", "adam", "fused-adamw", "rmsprop"]),
        pieces=pick([1, 2, 3]),
        clip=None if cls is DGCOptimizer else pick([None, 0.05]),
        scale=pick([1.0, 128.0]),
        overflow_at=pick(range(2 * STEPS)),
        reload_at=pick(range(2 * STEPS)),
        no_sync=pick([False, True]),
        bucket_bytes=pick([50, 400, 1 << 20]),
    )


def slice_of(seed, step, rank, piece):
    """Tokens, targets of which any number are padding, and whether the rare layers run."""
    generator = torch.Generator().manual_seed(hash((seed, step, rank, piece)) % 2**32)
    tokens, targets = torch.randint(WIDTH, (2, 4), generator=generator)
    targets[1 + int(torch.randint(4, (), generator=generator)) :] = -100
    return tokens, targets, bool(torch.rand((), generator=generator) < 0.3)


def backward(model, tokens, targets, rare, factor):
    (cross_entropy(model(tokens, rare), targets, reduction="sum") * factor).backward()


def build(cls, plan, model):
    rule, options = RULES[plan.rule]
    own = {"compress_ratio": 1} if cls is DGCOptimizer else {"max_grad_norm": plan.clip}
    optimizer = cls(model, rule, **options, **own)
    optimizer.loss_scale = plan.scale
    return optimizer


def play(cls, seed, plan):
    rank, size = dist.get_rank(), dist.get_world_size()
    for module in train_ddp, train_oss:
        mock.patch.object(module, "BUCKET_BYTES", {"cpu": plan.bucket_bytes}).start()
    model, reference = Composed(plan.kinds, plan.frozen_head, rank), Composed(plan.kinds, plan.frozen_head, 0)
    optimizer = build(cls, plan, model)
    rule, options = RULES[plan.rule]
    plain = rule(reference.parameters(), **options | {"fused": None} if "fused" in options else options)
    for step in range(STEPS):
        if step == plan.reload_at:
            weights, state = copy.deepcopy(model.state_dict()), copy.deepcopy(optimizer.state_dict())
            optimizer.close()
            model = Composed(plan.kinds, plan.frozen_head, seed=99)
            optimizer = build(cls, plan, model)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        everyone = [[slice_of(seed, step, r, piece) for piece in range(plan.pieces)] for r in range(size)]
        count = sum(int((targets != -100).sum()) for own in everyone for _, targets, _ in own)
        optimizer.zero_grad()
        for piece, batch in enumerate(everyone[rank]):
            poisoned = step == plan.overflow_at and rank == size - 1 and piece == 0
            with optimizer.no_sync() if plan.no_sync and piece < plan.pieces - 1 else nullcontext():
                backward(model, *batch, float("inf") if poisoned else plan.scale * size / count)
        optimizer.step()
        assert optimizer.step_skipped == (step == plan.overflow_at)
        if step != plan.overflow_at:
            plain.zero_grad()
            for batch in sum(everyone, []):
                backward(reference, *batch, 1 / count)
            if plan.clip:
                nn.utils.clip_grad_norm_(reference.parameters(), plan.clip)
            plain.step()
    optimizer.close()
    assert_equal(model, reference)


def play_all(cls, seeds):
    for seed in seeds:
        plan = draw(cls, seed)
        try:
            play(cls, seed, plan)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {plan}") from error


@ALL
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_composed_run_equals_one_process(ranks, cls, size):
    seeds = range(size * SEEDS, (size + 1) * SEEDS)
    for start in range(0, SEEDS, 100):
        ranks(size)(play_all, cls, seeds[start : start + 100])
