"""Tensors inside tuples, lists, mappings and dataclasses. train_pipeline.py has a copy of this."""

import copy
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def map_nested(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """A copy of `value` in which each tensor, or each `kind`, is replaced by what `function` gives for it."""
    if isinstance(value, kind):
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


def with_tensors(like: Any, tensors: Iterable[Tensor]) -> Any:
    """A copy of `like` that has these tensors in place of its own."""
    source = iter(tensors)
    return map_nested(lambda _: next(source), like)


def count_rows(batch: Any) -> int:
    """The length of the first tensor that has one."""
    for tensor in tensors_in(batch):
        if tensor.dim():
            return len(tensor)
    return 0


def split_sizes(rows: int, count: int) -> list[int]:
    """The sizes of `count` nearly equal pieces, or of fewer if there are fewer rows."""
    return [math.ceil((rows - i) / count) for i in range(min(rows, count))]


def split_rows(batch: Any, sizes: list[int], unbatched: Collection[int] = ()) -> list[Any]:
    """Cut a batch into pieces of these sizes. A tensor of another length goes whole into each piece.

    So do those whose numbers, in the order of `tensors_in`, are in `unbatched`.
    """
    pieces: list[list[Tensor]] = [[] for _ in sizes]
    for number, tensor in enumerate(tensors_in(batch)):
        has_rows = tensor.shape[:1] == (sum(sizes),) and number not in unbatched
        parts = tensor.split(sizes) if has_rows else [tensor] * len(sizes)
        for piece, part in zip(pieces, parts, strict=True):
            piece.append(part)
    return [with_tensors(batch, piece) for piece in pieces]


def join_rows(pieces: Sequence[Any]) -> Any:
    """Undo `split_rows`. What has no rows is repeated, so a single number becomes one for each piece."""
    joined = []
    for parts in zip(*[tensors_in(piece) for piece in pieces], strict=True):
        joined.append(torch.cat([torch.atleast_1d(part) for part in parts]))
    return with_tensors(pieces[0], joined)


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
