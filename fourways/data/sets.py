"""What loading a --dataset gives."""

import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Which samples a run trains on and which it holds out, as plain values and tensors. The run saves it, and a
# later run that starts from its checkpoint or weights follows it. Each kind of data has its own keys.
Split = dict[str, Any]


class Sets(NamedTuple):
    train: Any
    validation: Any  # or None
    description: dict[str, Any]  # for model.json: how the samples are prepared
    split: Split
    notices: list[str]  # for the header
    processor: Any = None  # the model's own, if that prepares the pictures


class Copies(NamedTuple):
    """The held-out samples whose content is in the training data. They are not scored."""

    numbers: list[int]
    example: str = ""  # the files that the first of them is in; a resumed run does not know them

    def notices(self) -> list[str]:
        if not self.numbers:
            return []
        notice = f"left out of validation, as they are trained on: {len(self.numbers):,} samples"
        return [f"{notice}, such as {self.example}" if self.example else notice]


def choose_samples(count: int, size: int | None, earlier: Split, continues: bool) -> Tensor | None:
    """The samples that --dataset-size takes, or None for all. Not the first ones, as data may be sorted."""
    if continues and "chosen" in earlier:
        return earlier["chosen"]
    if size and size < count:
        return torch.tensor(random.Random(0).sample(range(count), size))
    return None
