"""From the user's samples to a batch of inputs and targets: dicts, and `--collate`."""

import argparse
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import default_collate

from fourways.data.batch import Keywords, is_pair
from fourways.errors import UserError
from fourways.user_code import load_function


def stack(samples: list[Any]) -> Any:
    if isinstance(samples[0], Mapping):  # torch would turn a list of tokens into a tensor for each position
        samples = [{key: as_tensor(value) for key, value in sample.items()} for sample in samples]
    return default_collate(samples)


def as_tensor(value: Any) -> Any:
    """Lists of numbers, at any depth, become a tensor."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    is_numbers = isinstance(value, list) and isinstance(first, int | float | list)
    return torch.tensor(value) if is_numbers else value


class Collate:
    def __init__(self, args: argparse.Namespace) -> None:
        self.function = load_function("--collate", args.collate) if args.collate else stack

    def __call__(self, samples: list[Any]) -> Any:
        batch = self.function(samples)
        if isinstance(batch, Mapping) and "labels" not in batch:  # the `datasets` library says `label`
            batch = {"labels" if key == "label" else key: value for key, value in batch.items()}
        if isinstance(batch, Mapping) and isinstance(batch.get("labels"), torch.Tensor):
            return Keywords(batch), batch["labels"]
        if is_pair(batch):
            return batch
        raise UserError(
            "a batch must be (inputs, targets), or a dict with a tensor called labels: "
            "let --collate FILE.py:function make one"
        )
