"""Tensors inside tuples, lists, mappings and a model's outputs."""

import copy
import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor


def each_tensor(function: Callable[[Any], Any], value: Any, kind: type = Tensor, lists: type = tuple) -> Any:
    """Apply `function` to each tensor, or each `kind`, in a nested value. Lists come back as `lists`."""
    if isinstance(value, kind):
        return function(value)
    walk = functools.partial(each_tensor, function, kind=kind, lists=lists)
    if isinstance(value, Mapping):
        items = {key: walk(item) for key, item in value.items()}
        with suppress(TypeError):  # not every mapping can be made from a dict
            return type(value)(items)  # type: ignore[call-arg]
        return items
    if isinstance(value, tuple | list):
        return getattr(value, "_make", lists if isinstance(value, list) else type(value))(map(walk, value))
    if hasattr(value, "logits") and hasattr(value, "__dict__"):  # a model's output, such as a dataclass
        value = copy.copy(value)
        vars(value).update(walk(vars(value)))
    return value


def tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    each_tensor(found.append, value)
    return found


def fingerprint(tensor: Tensor) -> float:
    """A number that changes with the values, their order and their scale, but hardly with their rounding."""
    values = tensor.detach().to_dense().cpu().real.double().flatten().nan_to_num(0, 0, 0)
    scale = 1e-30 + values.norm()
    return float(values @ torch.arange(len(values)).double().cos() / scale + scale.log())
