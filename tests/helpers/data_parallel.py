"""A small net, the one-process loop and the checks that the three optimizers share."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import train_ddp
import train_oss
from train_ddp import AllReduceOptimizer
from train_dgc import DGCOptimizer
from train_oss import ShardedOptimizer

BOTH = pytest.mark.parametrize("cls", [AllReduceOptimizer, ShardedOptimizer])
ALL = pytest.mark.parametrize("cls", [AllReduceOptimizer, ShardedOptimizer, DGCOptimizer])
EXACT = {DGCOptimizer: {"compress_ratio": 1}}  # the keywords that make a class equal one process
PAPER = {
    DGCOptimizer: {"compress_ratio": 0.001, "dense_below": 0, "momentum_masking": True, "value_bits": 32}
}
SGD = optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}
RULES = {
    "sgd": SGD,
    "fused-sgd": (optim.SGD, SGD[1] | {"nesterov": True, "fused": True}),
    "adam": (optim.Adam, {"lr": 0.01, "weight_decay": 0.05}),
    "fused-adamw": (optim.AdamW, {"lr": 0.01, "weight_decay": 0.05, "fused": True}),
    "rmsprop": (optim.RMSprop, {"lr": 0.01, "momentum": 0.9}),
}


class Net(nn.Module):
    """With a channels-last kernel, a scalar, a frozen layer, an idle one and a rare branch."""

    def __init__(self, seed=0, device="cpu"):
        super().__init__()
        torch.manual_seed(seed)
        self.conv, self.gain = nn.Conv2d(2, 3, 2), nn.Parameter(torch.rand(()) + 1)
        self.frozen = nn.Linear(12, 12).requires_grad_(False)
        self.idle, self.rare, self.head = nn.Linear(5, 5), nn.Linear(12, 12), nn.Linear(12, 4)
        self.to(device, torch.float64, memory_format=torch.channels_last)

    def forward(self, x, rare=False):
        x = self.frozen(self.conv(x).flatten(1).tanh()) * self.gain
        x = x + self.rare(x) if rare else x
        return nn.functional.linear(x, self.head.weight, self.head.bias)  # no module hook sees this


def loss_of(model, step, rank, piece=0):
    generator = torch.Generator().manual_seed(1000 * step + 10 * rank + piece)
    x = torch.randn(4, 2, 3, 3, generator=generator, dtype=torch.float64).to(model.gain.device)
    labels = torch.randint(4, (4,), generator=generator).to(x.device)
    return nn.functional.cross_entropy(model(x, rare=rank == 0 and step % 2 == 0), labels)


def groups(model):
    small = [p for p in model.parameters() if p.dim() < 2]
    return [
        {"params": [p for p in model.parameters() if p.dim() >= 2]},
        {"params": small, "lr": 0.03, "weight_decay": 0},
    ]


def plain_step(model, optimizer, step, pieces=1, clip=None):
    size = dist.get_world_size()
    optimizer.zero_grad()
    (sum(loss_of(model, step, r, i) for r in range(size) for i in range(pieces)) / size).backward()
    norm = clip and nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    return norm


def our_step(model, optimizer, step, pieces=1):
    optimizer.zero_grad(set_to_none=True)
    for i in range(pieces):
        with optimizer.no_sync() if i < pieces - 1 else nullcontext():
            (loss_of(model, step, dist.get_rank(), i) * optimizer.loss_scale).backward()
    optimizer.step()


def pair(cls, rule=SGD, device="cpu", **options):
    """Our model and optimizer, from this rank's own seed, and the reference's, from rank 0's."""
    for module in train_ddp, train_oss:  # many buckets
        mock.patch.object(module, "BUCKET_BYTES", {"cpu": 400, "cuda": 400}).start()
    mock.patch.object(train_oss, "BYTES_IN_FLIGHT", 800).start()
    model, reference = Net(dist.get_rank(), device), Net(0, device)
    return (
        model,
        cls(groups(model), rule[0], **rule[1], **PAPER.get(cls, {}) | options),
        reference,
        rule[0](groups(reference), **rule[1]),
    )


def assert_equal(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-9, rtol=0)
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, {key: value.cpu() for key, value in model.state_dict().items()})
    torch.testing.assert_close(everyone[0], everyone[-1], atol=0, rtol=0)


def equivalence(cls, rule, clip=None, pieces=1, scale=1.0, native=False, device="cpu"):
    model, optimizer, reference, plain = pair(cls, RULES[rule], device, max_grad_norm=clip)
    optimizer.loss_scale = scale
    if native:
        optimizer._use_sends = False
    schedulers = [optim.lr_scheduler.StepLR(o, 2, 0.5) for o in (optimizer, plain)]
    for step in range(5):
        our_step(model, optimizer, step, pieces)
        norm = plain_step(reference, plain, step, pieces, clip)
        if clip:
            assert norm > clip and optimizer.grad_norm == pytest.approx(norm.item(), rel=1e-9)
        for scheduler in schedulers:
            scheduler.step()
    assert_equal(model, reference)
    assert torch.equal(model.idle.weight, Net(0, device).idle.weight)
    state = optimizer.state_dict()
    if cls is ShardedOptimizer and dist.get_rank():
        assert state == {}
    else:
        torch.testing.assert_close(state["state"], plain.state_dict()["state"], check_device=False)
        assert state["param_groups"] == plain.state_dict()["param_groups"]


def overflow(cls, device="cpu"):
    model, optimizer, _, _ = pair(cls, device=device)
    twin, undisturbed, _, _ = pair(cls, device=device)
    for step in range(3):
        if step == 1:
            optimizer.zero_grad()
            poison = model.head.weight[-1, -1] * (
                float("inf") if dist.get_rank() == 1 % dist.get_world_size() else 0
            )
            (loss_of(model, 7, dist.get_rank()) + poison).backward()
            optimizer.step()
            assert optimizer.step_skipped
        our_step(model, optimizer, step)
        our_step(twin, undisturbed, step)
        assert not optimizer.step_skipped
    assert_equal(model, twin)
    torch.testing.assert_close(optimizer.state_dict().get("state"), undisturbed.state_dict().get("state"))
