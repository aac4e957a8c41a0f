"""A batch of inputs and targets, and cutting it into micro-batches."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fourways.nested import each_tensor, tensors

PADDING = -100  # a target that does not count, as in torch's losses


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    last: bool = True  # whether it is the step's last micro-batch


class Keywords(dict[str, Any]):
    """A batch that is a dict. The model gets its entries as keywords, the labels too."""


def call(model: Callable[..., Any], inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, Keywords) else model(inputs)


def length(value: Any) -> int:
    return next(len(tensor) for tensor in tensors(value) if tensor.dim())


def split_rows(batch: Batch, count: int) -> Iterator[Batch]:
    """Tensors without a row for each sample, such as a table of positions, go whole into each piece."""
    rows = length(batch.targets)
    start = 0

    def take(tensor: Tensor) -> Tensor:
        return tensor[start:stop] if tensor.shape[:1] == (rows,) else tensor

    for piece in torch.arange(rows).tensor_split(min(count, rows)):
        stop = start + len(piece)
        yield each_tensor(take, batch)._replace(last=stop == rows)
        start = stop


def join(pieces: list[Batch]) -> Batch:
    """Undo `split_rows`. What has no rows is repeated, so a single number becomes one for each piece."""
    columns = zip(*map(tensors, pieces), strict=True)
    return each_tensor(lambda _: torch.cat(torch.atleast_1d(next(columns))), pieces[0])


def are_labels(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not targets.is_floating_point()


def is_pair(sample: Any) -> bool:
    return isinstance(sample, tuple | list) and len(sample) == 2
