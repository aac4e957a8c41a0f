"""Users' jobs with padding, other losses, odd inputs, bad samples and models that are not plain."""

from collections import UserDict, namedtuple

import torch
import user_job
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

WEIGHTS = torch.tensor([0.2, 1, 3, 1, 0.5, 2, 1], dtype=torch.float64)


def padded():
    """Of 0 to 6 labels a sample, so that some slices have none."""
    generator = torch.Generator().manual_seed(2)
    tokens, labels = torch.randint(7, (2, 49, 6), generator=generator)
    labels[torch.arange(6) >= torch.randint(-3, 7, (49, 1), generator=generator)] = -100
    return TensorDataset(tokens[:24], labels[:24]), TensorDataset(tokens[24:], labels[24:])


class ClassesSecond(nn.Linear):
    def forward(self, x):
        return super().forward(x).transpose(1, 2)


def tagger():
    return nn.Sequential(nn.Embedding(7, 8), nn.Linear(8, 8), nn.Tanh(), ClassesSecond(8, 7)).double()


def over_labels(outputs, targets):
    """Written so that padding alone gives 0 / 0 in the gradient too."""
    return (cross_entropy(outputs, targets, reduction="none") * (targets != -100)).sum() / (
        targets != -100
    ).sum()


def over_samples(outputs, targets):
    return cross_entropy(outputs, targets, reduction="none").sum(1).mean()


def weighted(outputs, targets):
    return cross_entropy(outputs, targets, weight=WEIGHTS.to(outputs))


def half_weighted(outputs, targets):
    return weighted(outputs, targets) / 2


def counted(outputs, targets):
    return over_labels(outputs, targets), (targets != -100).sum()


def summed(outputs, targets):
    return cross_entropy(outputs, targets, reduction="sum")


Pair = namedtuple("Pair", "rows table")


class Fields(UserDict):
    def scaled(self):
        return self["pair"].rows * self["pair"].table.sum(0)


class WithTable(TensorDataset):
    classes = range(7)

    def load_batch(self, indices, draws):
        rows, labels = self[indices]
        return Fields(pair=Pair(rows, torch.linspace(0, 1, 30).view(5, 6))), labels


def with_table():
    return tuple(WithTable(*data.tensors) for data in user_job.table())


class Mix(nn.Module):
    def forward(self, fields):
        return fields.scaled()


def mixer(num_classes):
    return nn.Sequential(Mix(), nn.Linear(6, 9), nn.Linear(9, num_classes))


def one_nan():
    train, validation = user_job.table()
    train.tensors[0][17, 0] = torch.nan
    return train, validation


def sorted_by_class():
    data = TensorDataset(torch.zeros(700, 6), torch.arange(700) // 100)
    data.classes = range(7)
    return data


class Annealed(nn.Linear):
    """Its forward depends on a history that only get_extra_state saves."""

    calls = [0]

    def forward(self, x):
        self.calls = self.calls + [len(self.calls)] * self.training
        return super().forward(x) / len(self.calls)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def annealed(num_classes):
    return nn.Sequential(nn.Linear(6, 9), Annealed(9, num_classes))


class Residual(nn.Sequential):
    def __init__(self, classes):
        super().__init__(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, classes))

    def forward(self, x):
        return self[2](x + self[1](self[0](x).tanh()))


def residual(num_classes):
    return Residual(num_classes)


def tied(num_classes):
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, num_classes))
    model[1].weight = model[0].weight
    return model


def mostly_frozen(num_classes):
    return nn.Sequential(nn.Linear(6, 40).requires_grad_(False), nn.Linear(40, 2), nn.Linear(2, num_classes))


nan_validations = 0


def nan_at_first(outputs, targets):
    """For regression. The first validation, of five batches, is NaN."""
    global nan_validations
    nan_validations += not torch.is_grad_enabled()
    loss = user_job.squared(outputs, targets)
    return loss * (torch.nan if 1 <= nan_validations <= 5 and not torch.is_grad_enabled() else 1), len(
        targets
    )
