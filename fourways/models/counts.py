"""What a loss divides by, so that slices and micro-batches can be weighted by that count.

The count is given, as `(mean, count)`; or known, for one of torch's own means; or else it is taken to be
the samples, and that is checked on real data. `train_pipeline.py` has the same rule, as it must stand alone.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fourways.cut.layers import forked
from fourways.data.batch import PADDING, Batch, are_labels
from fourways.nested import each_tensor, tensors


class Labels(NamedTuple):
    """Counts labels as torch's cross-entropy does."""

    weight: Tensor | None = None  # of each class
    ignore_index: int = PADDING
    shift: int = 0  # 1 leaves out each row's first label, as a causal language model does

    def total(self, labels: Tensor) -> Tensor:
        labels = labels[..., self.shift :]
        kept = labels != self.ignore_index
        if self.weight is None:
            return kept.sum()
        return (self.weight.to(labels.device, non_blocking=True)[labels.long() * kept] * kept).sum()


class TorchMeans(torch.overrides.TorchFunctionMode):
    """Within this, it notes each call of one of torch's own mean losses."""

    def __init__(self) -> None:
        self.calls: list[tuple[Tensor, int, Any]] = []  # the mean, its version, and the call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.l1_loss:  # torch forgets to pass its `weight` on to a mode
            kwargs.setdefault("weight", sys._getframe(2).f_locals.get("weight"))
        result = func(*args, **kwargs)
        # `size_average` and `reduce` are older spellings, which override `reduction`.
        is_plain = kwargs.get("size_average") is kwargs.get("reduce") is None
        if kwargs.get("reduction") in ("mean", "batchmean") and is_plain:
            self.calls.append((result, result._version, (func, args, kwargs)))
        return result

    def count_of(self, loss: Tensor) -> Tensor | int | None:
        """What `loss` divides by, if it is one of those means and has not been edited."""
        for result, version, call in self.calls:
            if loss is result and loss._version == version:
                return divisor(*call)
        return None


def labels_of(args: Any, kwargs: dict[str, Any]) -> Labels | None:
    """How the call counts, if it is of cross-entropy or its kin."""
    if "ignore_index" in kwargs and are_labels(args[-1]):
        return Labels(kwargs["weight"], PADDING if kwargs["ignore_index"] is None else kwargs["ignore_index"])
    return None


@torch.no_grad()
def divisor(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | int:
    if labels := labels_of(args, kwargs):
        return labels.total(args[-1])
    if func in (functional.l1_loss, functional.mse_loss) and kwargs["weight"] is not None:
        return kwargs["weight"].sum()
    if kwargs["reduction"] == "batchmean":
        return len(args[0])
    return func(*args, **kwargs | {"reduction": "none"}).numel()


@torch.no_grad()
def is_weighted_mean(
    loss_fn: Callable[[Any, Any], Any], whole: Batch, parts: Sequence[Batch], count: Callable[[Any], Any]
) -> bool:
    """Whether the whole's loss is the mean of its parts' losses, each weighted by its targets' count."""

    def loss_of(batch: Batch) -> float:  # on a copy, as a loss may work in place
        return float(loss_fn(*each_tensor(Tensor.clone, batch[:2])))

    try:
        with forked(tensors(whole)), torch.autocast(tensors(whole)[0].device.type, enabled=False):
            expected = loss_of(whole)
            mean = sum(n * loss_of(part) for part in parts if (n := int(count(part.targets))))
            mean /= int(count(whole.targets))
    except Exception:  # a mean over samples would take any of them
        return False
    return math.isclose(expected, mean, rel_tol=1e-5, abs_tol=1e-6) or not math.isfinite(expected)
