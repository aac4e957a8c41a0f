"""One-process training on whole batches. Of the product, only its seeds are used."""

import random

import torch
from dgc_equations import Transcription
from torch import nn
from torch.nn.functional import cross_entropy

from fourways.seeds import derive_seed


def small_net(seed=0):
    """Cut into two or three equal runs, each has weights."""
    torch.manual_seed(seed)
    layers = [nn.Linear(6, 70), nn.Tanh(), nn.Linear(70, 30), nn.LayerNorm(30), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(30, 9), nn.Linear(9, 4)).double()


def whole_batches(size=18, steps=8):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(steps, size, 6, generator=generator, dtype=torch.float64)
    targets = torch.randint(4, (steps, size), generator=generator)
    return list(zip(inputs, targets, strict=True))


def one_batch_epochs(data, size, epochs):
    """A script's batches at seed 0, if `--dataset-size` and `--batch-size` are `size`."""
    generators = [torch.Generator().manual_seed(derive_seed(0, "order", epoch)) for epoch in range(epochs)]
    chosen = torch.tensor(
        random.Random(0).sample(range(len(data)), size) if size < len(data) else range(size)
    )
    return [data[chosen[torch.randperm(size, generator=generator)]] for generator in generators]


def slices(batches, rank, size):
    return [tuple(tensor.tensor_split(size)[rank] for tensor in batch) for batch in batches]


def dense_weights(model, batches, optimizer, rates=None):
    """Train with a stock optimizer. `rates` has one for each step."""
    for step, (inputs, targets) in enumerate(batches):
        for group in optimizer.param_groups if rates else []:
            group["lr"] = rates[step]
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    return model.state_dict()


def dgc_weights(model, batches, size, rates, decay=0.0, **options):
    """Train by DGC's equations, as `size` ranks would."""
    shares = [slices(batches, rank, size) for rank in range(size)]

    def loss(model, step, rank):
        inputs, targets = shares[rank][step]
        return cross_entropy(model(inputs), targets)

    direct = Transcription(
        model, size, loss=loss, rate_and_decay=lambda _, step: (rates[step], decay), **options
    )
    for step in range(len(batches)):
        direct.step(step)
    return model.state_dict()
