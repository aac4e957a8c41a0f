"""Refuse an input that only happens to be as long as the batch, before micro-batches would slice it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ..core import Batch, UserError, _Loader, length


def lengths(value: Any, name: str = "inputs") -> Iterator[tuple[str, int, bool]]:
    """Of each tensor and sequence within: its name, its length, and whether it is a tensor."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from lengths(item, f"{name}[{key!r}]")
    elif isinstance(value, tuple | list):
        yield name, len(value), False
        for place, item in enumerate(value):
            yield from lengths(item, f"{name}[{place}]")
    elif isinstance(value, Tensor) and value.dim():
        yield name, len(value), True


def row_checker(loader: _Loader) -> Callable[[Batch], None]:
    """Batches of two and of three samples show what has an entry for each sample."""
    if loader.args.micro_batches == 1:
        return lambda _: None
    two, three = (
        {
            name: (size, is_tensor)
            for part in ("inputs", "targets")
            for name, size, is_tensor in lengths(getattr(batch, part), part)
        }
        for batch in (loader.first(2), loader.first(3))
    )
    tables = set()
    for name in (name for name in two if name in three):
        (small, is_tensor), (large, _) = two[name], three[name]
        if (small, large) == (2, 3) and not is_tensor:
            raise UserError(f"--micro-batches cannot split {name}, a list: make it a tensor, or use 1")
        if is_tensor and (small, large) != (2, 3):
            tables.add(name)
    split = [name for name, (_, is_tensor) in two.items() if is_tensor and name not in tables]
    for part in "inputs", "targets":
        if not any(name.startswith(part) for name in split):
            raise UserError(f"--micro-batches cannot split the {part}, which have no row a sample: use 1")

    def check(batch: Batch) -> None:
        rows = length(batch.targets)
        for name, size, _ in *lengths(batch.inputs), *lengths(batch.targets, "targets"):
            if name in tables and size == rows > 1:
                raise UserError(
                    f"{name} has no batch dimension, but its length equals the batch size, {rows}, so "
                    "micro-batches would slice it: give it a first dimension of 1"
                )

    return check
