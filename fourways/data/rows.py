"""Which tensors of the user's batches have a row for each sample, so that micro-batches can slice them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fourways.data.batch import Batch
from fourways.errors import UserError
from fourways.nested import count_rows


def lengths(value: Any, name: str) -> dict[str, int]:
    """The length of each tensor and each sequence within, by its name. A sequence's name ends in []."""
    found = {}
    if isinstance(value, Tensor) and value.dim():
        found[name] = len(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            found |= lengths(item, f"{name}[{key!r}]")
    elif isinstance(value, tuple | list):
        found[f"{name}[]"] = len(value)
        for number, item in enumerate(value):
            found |= lengths(item, f"{name}[{number}]")
    return found


def measure(batch: Batch) -> dict[str, int]:
    return lengths(batch.inputs, "inputs") | lengths(batch.targets, "targets")


class Rows:
    """Compares batches of two and four samples, to find which tensors grow with the batch."""

    def __init__(self, two: Batch, four: Batch) -> None:
        small = measure(two)
        large = measure(four)
        by_sample = [name for name in small if small[name] == 2 and large.get(name) == 4]
        # Such as a list of the samples' texts, samples packed into one row, or two rows for each sample.
        odd = [name for name in by_sample if name.endswith("[]")]
        for part in "inputs", "targets":
            if not any(name.startswith(part) for name in by_sample):
                odd.append(part)

        self.unsplittable = ""  # why, if that is so
        self.unbatched = []
        if odd:
            self.unsplittable = (
                f"micro-batches cannot split {odd[0]}, which is not a tensor with a batch dimension"
            )
        else:
            self.unbatched = [name for name in small if name not in by_sample and not name.endswith("[]")]

    def mistaken_for_rows(self, batch: Batch) -> list[str]:
        """The tensors that have no batch dimension, but are just as long as this batch."""
        rows = count_rows(batch.targets)
        return [
            name for name, length in measure(batch).items() if name in self.unbatched and length == rows > 1
        ]

    def check(self, batch: Batch) -> None:
        if names := self.mistaken_for_rows(batch):
            raise UserError(
                f"{names[0]} has no batch dimension, but its length equals the batch size, "
                f"{count_rows(batch.targets)}, so micro-batches would slice it: "
                "give it a first dimension of 1"
            )
