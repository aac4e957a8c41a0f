"""A batch of inputs and targets, and cutting it into micro-batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fourways.nested import count_rows, split_rows, split_sizes

PADDING = -100  # a target that does not count, as in torch's losses


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    samples: int  # that count; a stand-in for a replica that has no sample of its own has 0
    last: bool = True  # whether it is the step's last micro-batch


class Keywords(dict[str, Any]):
    """A batch that is a dict. The model gets its entries as keywords, the labels too."""


def call(model: Callable[..., Any], inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, Keywords) else model(inputs)


def micro_batches(batch: Batch, count: int) -> list[Batch]:
    """Tensors without a row for each sample, such as a table of positions, go whole into each piece."""
    sizes = split_sizes(count_rows(batch.targets), count)
    pieces = split_rows((batch.inputs, batch.targets), sizes)
    return [
        Batch(inputs, targets, samples=sizes[number], last=number == len(sizes) - 1)
        for number, (inputs, targets) in enumerate(pieces)
    ]


def are_labels(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not targets.is_floating_point()


def is_pair(sample: Any) -> bool:
    return isinstance(sample, tuple | list) and len(sample) == 2
