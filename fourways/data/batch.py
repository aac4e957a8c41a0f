"""A micro-batch of inputs and targets. A rank's slice of a batch is a list of these."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

PADDING = -100  # a target that does not count, as in torch's losses


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    samples: int  # that count; a stand-in for a replica that has no sample of its own has 0
    last: bool = True  # whether it is the step's last micro-batch

    def without_inputs(self) -> Batch:
        """All that the loss needs."""
        return self._replace(inputs=None)


class Keywords(dict[str, Any]):
    """A batch that is a dict. The model gets its entries as keywords, the labels too."""


def call(model: Callable[..., Any], inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, Keywords) else model(inputs)


def are_labels(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not targets.is_floating_point()


def is_pair(sample: Any) -> bool:
    return isinstance(sample, tuple | list) and len(sample) == 2
