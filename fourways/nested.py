"""Tensors inside tuples, lists, mappings and dataclasses. train_pipeline.py has a copy of this."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def map_nested(function: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """A copy of `value` in which each tensor is replaced by what `function` gives for it.

    `kind` may name another class than tensors, or be a function that says which values to replace.
    """
    matches = isinstance(value, kind) if isinstance(kind, type) else kind(value)
    if matches:
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_nested(function, item, kind) for item in value]
        if hasattr(value, "_make"):  # a named tuple
            return value._make(items)
        return type(value)(items)
    if isinstance(value, Mapping):
        entries = {key: map_nested(function, item, kind) for key, item in value.items()}
        make: Callable[..., Any] = type(value)
        try:
            return make(entries)
        except TypeError:  # not every mapping can be made from a dict
            return entries
    if names := field_names(value):
        value = copy.copy(value)
        for name in names:  # `object` can set the fields of a frozen dataclass too
            object.__setattr__(value, name, map_nested(function, getattr(value, name), kind))
    return value


def field_names(value: Any) -> list[str]:
    """The fields of a dataclass, or of an object that holds a model's `logits`. Other values have none."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    attributes = getattr(value, "__dict__", {})
    return list(attributes) if "logits" in attributes else []


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_nested(found.append, value)
    return found


def fill_in(like: Any, values: Iterable[Any], kind: Any = Tensor) -> Any:
    """A copy of `like` that has these values in place of its tensors, or of its values of that `kind`."""
    source = iter(values)
    return map_nested(lambda _: next(source), like, kind)


def count_rows(batch: Any) -> int:
    """The length of the first tensor that has one."""
    for tensor in tensors_in(batch):
        if tensor.dim():
            return len(tensor)
    return 0


def split_sizes(rows: int, count: int) -> list[int]:
    """The sizes of `count` nearly equal pieces, or of fewer if there are fewer rows."""
    return [math.ceil((rows - i) / count) for i in range(min(rows, count))]


def columns_in(batch: Any, rows: int) -> list[Any]:
    """What might have an item for each of `rows` samples: the batch's tensors, its arrays and some lists."""
    found: list[Any] = []
    map_nested(found.append, batch, column_test(batch, rows))
    return found


def column_test(batch: Any, rows: int) -> Callable[[Any], bool]:
    """A list or a tuple may have an item for each sample, or else hold several parts of the batch."""
    first = tensors_in(batch)[:1]

    def is_column(value: Any) -> bool:
        if isinstance(value, Tensor) or hasattr(value, "__array_interface__"):
            return True
        if type(value) not in (list, tuple):
            return False
        if len(value) != rows:
            return all(isinstance(item, str | int | float) for item in value)
        tensors = [tensor for tensor in tensors_in(value) if tensor.dim()]
        with_rows = [tensor for tensor in tensors if len(tensor) == rows]
        if not with_rows:
            return True
        is_ragged = isinstance(value, list) and len(with_rows) < len(tensors)
        return is_ragged and tensors[0] is not first[0]  # the batch's first tensor always has its rows

    return is_column


def length_of(column: Any) -> int | None:
    is_number = getattr(column, "ndim", None) == 0
    return None if is_number else len(column)


def split_rows(batch: Any, sizes: list[int], unbatched: Collection[int] = ()) -> list[Any]:
    """Cut a batch into pieces of these sizes. A column of another length goes whole into each piece.

    So do those whose numbers, in the order of `columns_in`, are in `unbatched`.
    """
    rows = sum(sizes)
    columns = columns_in(batch, rows)
    is_column = column_test(batch, rows)
    pieces = []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        parts = []
        for number, column in enumerate(columns):
            has_rows = length_of(column) == rows and number not in unbatched
            parts.append(column[start:stop] if has_rows else column)
        pieces.append(fill_in(batch, parts, is_column))
    return pieces


def join_rows(pieces: Sequence[Any]) -> Any:
    """Join the pieces' tensors. A single number, such as a loss, becomes one for each piece."""
    joined = []
    for parts in zip(*[tensors_in(piece) for piece in pieces], strict=True):
        joined.append(torch.cat([torch.atleast_1d(part) for part in parts]))
    return fill_in(pieces[0], joined)


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
