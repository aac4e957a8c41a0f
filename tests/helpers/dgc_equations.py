"""DGC's equations, transcribed, and the check that holds DGCOptimizer to them."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from data_parallel import SGD, assert_equal, loss_of, our_step, pair
from torch import nn

from train_dgc import DGCOptimizer

EPSILON = 1e-8  # Adam's default


def two_groups(weight, step):
    """The rate and weight decay that `data_parallel.groups` gives."""
    return (0.1, 0.05) if weight.dim() >= 2 else (0.03, 0.0)


def in_four_bits(values):
    """Each 32 values share a scale, and become its multiples from -7 to 7."""
    rounded = []
    for group in values.split(32):
        scale = (group.abs().max() / 7).bfloat16().item()
        rounded += [
            scale * max(-7, min(7, round(value / scale))) if scale else 0.0 for value in group.tolist()
        ]
    return torch.tensor(rounded, dtype=values.dtype)


@dataclass
class Transcription:
    """All ranks in one process, a tensor at a time."""

    model: nn.Module
    size: int
    ratio: float
    warmup: int = 0
    nesterov: bool = False
    masking: bool = True
    half: bool = False
    clip: float | None = None
    momentum: float = 0.9
    loss: Callable = loss_of  # of the model, the step and the rank
    rate_and_decay: Callable = two_groups
    dense_below: int | None = 0
    four_bits: bool = False  # under SGD, for a model that has one compressed tensor

    def __post_init__(self):
        self.u, self.v, self.b = (defaultdict(float) for _ in range(3))

    def gradients(self, step, rank):
        self.model.zero_grad()
        self.loss(self.model, step, rank).backward()
        if self.clip:
            assert nn.utils.clip_grad_norm_(self.model.parameters(), self.clip) > self.clip
        return {p: p.grad for p in self.model.parameters() if p.grad is not None}

    def step(self, step):
        everyone, mu = [self.gradients(step, rank) for rank in range(self.size)], self.momentum
        rho = self.ratio ** ((step * 4 // self.warmup + 1) / 5) if step < self.warmup else self.ratio
        for w in set().union(*everyone):
            eta, decay = self.rate_and_decay(w, step)
            grads = [found.get(w, torch.zeros_like(w)).flatten() for found in everyone]
            if w.dim() < 2 or w.numel() < self.dense_below:
                mean = sum(grads) / self.size
                self.u[w] = mu * self.u[w] + mean
                update = mean + mu * self.u[w] if self.nesterov else self.u[w]
            else:
                update = torch.zeros_like(grads[0])
                for rank, g in enumerate(grads):
                    u = self.u[w, rank] = mu * self.u[w, rank] + g
                    v = self.v[w, rank] = self.v[w, rank] + (g + mu * u if self.nesterov else u)
                    top = v.abs().argsort(descending=True)[: math.ceil(len(v) * rho)]
                    top = top[v[top] != 0].sort().values
                    sent = v[top].half().double() if self.half else v[top]
                    sent = in_four_bits(sent) if self.four_bits else sent
                    update[top] += sent / self.size
                    v[top] -= sent
                    if self.masking:
                        u[top] = 0
            d = decay * w.detach()
            self.b[w] = mu * self.b[w] + d
            w.data -= eta * (update.view(w.shape) + (d + mu * self.b[w] if self.nesterov else self.b[w]))


class AdamTranscription(Transcription):
    """The rule of docs/dgc.md. Tensors that travel whole get torch's own optimizer."""

    rule = torch.optim.AdamW
    forgotten = 0.0

    def step(self, step):
        everyone = [self.gradients(step, rank) for rank in range(self.size)]
        for key in self.v:
            self.v[key] = (1 - self.forgotten) * self.v[key]
        chosen = [[] for _ in everyone]  # in the order of the one message, which has the largest tensor first
        for w in sorted(self.model.parameters(), key=torch.numel, reverse=True):
            if not any(w in found for found in everyone):
                continue
            eta, decay = self.rate_and_decay(w, step)
            grads = [found.get(w, torch.zeros_like(w)) for found in everyone]
            if self.dense_below is not None and (w.dim() < 2 or w.numel() < self.dense_below):
                w.grad = sum(grads) / self.size
                self.b.setdefault(w, self.rule([w], eta, weight_decay=decay)).step()
                continue
            self.b[w] += 1
            for rank, g in enumerate(grads):
                g = (g + decay * w.detach() if self.rule is torch.optim.Adam else g).flatten()
                s = self.u[w, rank] = 0.999 * self.u[w, rank] + 0.001 * g**2 / self.size
                update = g / ((s / (1 - 0.999 ** self.b[w])).sqrt() + EPSILON)
                v = self.v[w, rank] = self.v[w, rank] + update
                top = v.abs().argsort(descending=True)[: math.ceil(len(v) * self.ratio)]
                chosen[rank].append((w, v, top.sort().values, eta))
            if self.rule is torch.optim.AdamW:
                w.data *= 1 - eta * decay
        for message in chosen:
            values = torch.cat([v[top] for _, v, top, _ in message])
            values = in_four_bits(values) if self.four_bits else values
            parts = values.split([len(top) for _, _, top, _ in message])
            for (w, v, top, eta), sent in zip(message, parts, strict=True):
                v[top] -= sent
                w.data -= eta * torch.zeros_like(v).index_put((top,), sent / self.size).view(w.shape)


def adam_transcription(rule, clip=None, dense_below=None, residual_decay=None, device="cpu"):
    settings = {"lr": 0.1, "weight_decay": 0.05}
    options = {"compress_ratio": 0.05, "local_grad_norm": clip, "dense_below": dense_below}
    options |= {"residual_decay": residual_decay, "value_bits": 32}
    model, optimizer, reference, _ = pair(DGCOptimizer, (rule, settings), device, **options)
    optimizer.loss_scale = 64.0 if clip else 1.0
    direct = AdamTranscription(reference, dist.get_world_size(), 0.05, clip=clip, dense_below=dense_below)
    direct.rule = rule
    direct.forgotten = 0.1 if residual_decay is None else residual_decay
    for step in range(10):
        our_step(model, optimizer, step)
        direct.step(step)
    assert_equal(model, reference)


def transcription(
    ratio=0.05, warmup=0, nesterov=False, masking=True, half=False, clip=None, dense_below=0, device="cpu"
):
    model, optimizer, reference, _ = pair(
        DGCOptimizer,
        (SGD[0], SGD[1] | {"nesterov": nesterov}),
        device,
        compress_ratio=ratio,
        warmup_steps=warmup,
        momentum_masking=masking,
        value_bits=32,
        half_values=half,
        local_grad_norm=clip,
        dense_below=dense_below,
    )
    optimizer.loss_scale = 64.0 if clip else 1.0
    direct = Transcription(reference, dist.get_world_size(), ratio, warmup, nesterov, masking, half, clip)
    direct.dense_below = dense_below
    for step in range(10):
        our_step(model, optimizer, step)
        direct.step(step)
    assert_equal(model, reference)
