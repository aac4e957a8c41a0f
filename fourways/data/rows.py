"""Which tensors of the user's batches have a row for each sample, so that micro-batches can slice them."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from fourways.data.batch import Batch, length
from fourways.errors import UserError


def lengths(value: Any, name: str) -> Iterator[tuple[str, int]]:
    """The name and the length of each tensor and each sequence within. A sequence's name ends in []."""
    if isinstance(value, Mapping | tuple | list):
        if not isinstance(value, Mapping):
            yield f"{name}[]", len(value)
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from lengths(item, f"{name}[{key!r}]")
    elif isinstance(value, Tensor) and value.dim():
        yield name, len(value)


def measure(batch: Batch) -> dict[str, int]:
    return dict([*lengths(batch.inputs, "inputs"), *lengths(batch.targets, "targets")])


class Rows:
    """Compares batches of two and four samples, to find which tensors grow with the batch."""

    def __init__(self, two: Batch, four: Batch) -> None:
        small, large = measure(two), measure(four)
        by_sample = [name for name in small if (small[name], large.get(name)) == (2, 4)]
        # Such as samples packed into one row, two rows for each sample, or a list of the samples' texts.
        odd = [name for name in small if name.endswith("[]") and name in by_sample]
        odd += [
            part for part in ("inputs", "targets") if not any(name.startswith(part) for name in by_sample)
        ]
        self.unbatched = [name for name in small if not (odd or name in by_sample or name.endswith("[]"))]
        self.unsplittable = (
            odd and f"micro-batches cannot split {odd[0]}, which is not a tensor with a batch dimension"
        )

    def check(self, batch: Batch) -> None:
        rows = length(batch.targets)
        for name, size in measure(batch).items():
            if name in self.unbatched and size == rows > 1:
                raise UserError(
                    f"{name} has no batch dimension, but its length equals the batch size, {rows}, so "
                    "micro-batches would slice it: give it a first dimension of 1"
                )
