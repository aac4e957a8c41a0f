"""Models, data and losses, as a user would pass them with FILE.py:function."""

import os
import random
import signal
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset


def table():
    generator = torch.Generator().manual_seed(5)
    inputs = torch.randn(211, 6, generator=generator)
    labels = (inputs @ torch.randn(6, 7, generator=generator)).argmax(1)
    return TensorDataset(inputs[:110], labels[:110]), TensorDataset(inputs[110:], labels[110:])


def table_alone():
    return table()[0]


def pictures():
    return TensorDataset(torch.rand(4, 3, 32, 32), torch.arange(4))


def doubles():
    """In float64, and enough for any recipe's batch."""
    generator = torch.Generator().manual_seed(6)
    inputs = torch.randn(1024, 6, generator=generator, dtype=torch.float64)
    data = Batched(inputs, torch.randint(7, (1024,), generator=generator))
    data.classes = range(7)
    return data


class Batched(TensorDataset):
    def load_batch(self, indices, draws):
        return self[indices]


def regression():
    inputs = table()[0].tensors[0]
    return TensorDataset(inputs, inputs[:, :2] * 2), TensorDataset(inputs, inputs[:, :2] * 2)


def squared(outputs, targets):
    return (outputs - targets).square().mean()


def buggy(*_, **__):
    return int("one")


def never_finite(outputs, targets):
    return outputs.mean() * float("nan")


def overflowing(outputs, targets):
    return 8 * nn.functional.cross_entropy(outputs, targets)


class Mlp(nn.Module):
    """Not a Sequential, so the pipeline has to cut it."""

    def __init__(self, classes, width=13):
        super().__init__()
        self.first, self.norm = nn.Linear(6, width), nn.LayerNorm(width)
        self.middle, self.head = nn.Linear(width, width), nn.Linear(width, classes)

    def forward(self, x):
        x = self.norm(self.first(x))
        return self.head(x + self.middle(x).tanh())


def mlp(num_classes):
    return Mlp(num_classes)


def many_buffers(num_classes):
    """It has 304 parameters and 300 buffers."""
    middle = [layer for _ in range(100) for layer in (nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8))]
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Linear(8, num_classes))


def double_mlp(num_classes):
    """Its middle matrix is large enough for DGC's script to compress by default. The others travel whole."""
    return Mlp(num_classes, width=72).double()


def stateful(num_classes):
    """Its middle matrix too is one that DGC's script compresses by default."""
    hidden = [nn.Linear(6, 72), nn.BatchNorm1d(72), nn.Dropout(0.3)]
    hidden += [nn.Linear(72, 72), nn.BatchNorm1d(72), nn.Dropout(0.3)]
    return nn.Sequential(*hidden, nn.Linear(72, num_classes))


class Jittered:
    """Augments with all three generators. DELAY seconds are spent on each sample."""

    classes = range(7)

    def __init__(self, data, delay=0.0):
        self.data, self.delay = data, delay

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        time.sleep(self.delay)
        inputs, label = self.data[index]
        return inputs + 0.1 * (torch.randn(6) + random.random() + np.random.rand()), label


def jittered():
    train, validation = table()
    return Jittered(train), validation


def slow_data():
    train, validation = table()
    return Jittered(train, delay=0.005), validation


def slow_on_rank_1(outputs, targets):
    time.sleep(0.1 * (dist.get_rank() == 1))
    return nn.functional.cross_entropy(outputs, targets)


calls = 0


def faulty(outputs, targets):
    """On rank 1, the eighth call of the first attempt does what FAULT says."""
    global calls
    calls += torch.is_grad_enabled()
    if calls == 8 and dist.get_rank() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        if os.environ["FAULT"] == "raise":
            raise KeyError("the real cause")
        if os.environ["FAULT"] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
    return nn.functional.cross_entropy(outputs, targets)


class Painted:
    """Each image is filled with its label."""

    classes = range(5)

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return torch.full((1, 4, 4), float(index % 5)), index % 5


def painted():
    return Painted(), Painted()


class Read(nn.Module):
    def __init__(self):
        super().__init__()
        self.sharpness = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return -self.sharpness * (x.mean(1, keepdim=True) - torch.arange(5)).abs()


def reader(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Identity(), Read())


class Late(nn.Module):
    """One layer is first used at the third step."""

    def __init__(self, classes):
        super().__init__()
        self.early, self.late, self.calls = nn.Linear(6, classes), nn.Linear(6, classes), 0

    def forward(self, x):
        self.calls += 1
        return self.early(x) + (self.late(x) if self.calls > 2 and x.sum() != 0 else 0)


def late(num_classes):
    return Late(num_classes)


draws = []


def drawing(outputs, targets):
    """Notes what dropout would draw at each step."""
    if torch.is_grad_enabled():
        draws.append(torch.rand(()).item())
    return nn.functional.cross_entropy(outputs, targets)


def take_draws():
    return draws


def by_hand(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, reduction="none").mean()


def small(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets) / 64


class Buggy(nn.Linear):
    def forward(self, x):
        return int("one")


def buggy_forward(num_classes):
    return nn.Sequential(nn.Linear(6, 6), Buggy(6, num_classes))


def missing_file():
    return open("no such file")


def zero(outputs, targets):
    return 0 * outputs.sum()


def small_convnet(num_classes):
    features = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(16, num_classes))


def greedy(*_):
    return torch.empty(2**58)
