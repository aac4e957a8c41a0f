"""The data and the model of two of the runs beside this file."""

import torch
from torch import nn
from torch.utils.data import TensorDataset, random_split


def split_at_random():
    """The split comes from the global generator, so the script's seeding decides it."""
    generator = torch.Generator().manual_seed(5)
    inputs = torch.randn(211, 6, generator=generator)
    labels = (inputs @ torch.randn(6, 7, generator=generator)).argmax(1)
    return random_split(TensorDataset(inputs, labels), [170, 41])


def wide_mlp(num_classes):
    """DGC compresses the middle matrix by default. In float64, every CPU selects the same entries."""
    hidden = [nn.Linear(6, 45), nn.Tanh(), nn.Linear(45, 45), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(45, num_classes)).double()
