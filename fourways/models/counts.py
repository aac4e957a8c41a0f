"""What a loss divides by, so that slices and micro-batches can be weighted by that count.

The count is given, as `(mean, count)`; or known, for one of torch's own means; or else it is taken to be
the samples, and that is checked on real data. train_pipeline.py has a copy of this, as it must stand alone.
"""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fourways.nested import count_rows, join_rows, map_nested, split_rows, split_sizes, tensors_in, widen
from fourways.seeds import fork_rng


class TorchMean(NamedTuple):
    """A call of one of torch's own mean losses."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor
    version: int  # of the result, which an edit in place would change

    @torch.no_grad()
    def divisor(self) -> Tensor | int:
        """The number that the mean divides by."""
        weight = self.kwargs.get("weight")
        targets = self.args[-1]
        if "ignore_index" in self.kwargs and not targets.is_floating_point():  # cross-entropy and its kin
            return count_labels(targets, weight, self.kwargs["ignore_index"])
        if weight is not None and self.function in (nn.functional.l1_loss, nn.functional.mse_loss):
            return weight.sum()
        if self.kwargs["reduction"] == "batchmean":
            return len(self.args[0])
        return self.function(*self.args, **self.kwargs | {"reduction": "none"}).numel()


def count_labels(labels: Tensor, weight: Tensor | None = None, ignore_index: int | None = None) -> Tensor:
    """What cross-entropy divides by: the labels that are not padding, each with its class's `weight`."""
    kept = labels != (-100 if ignore_index is None else ignore_index)
    if weight is None:
        return kept.sum()
    weights = weight.to(labels.device, non_blocking=True)[labels.long().where(kept, 0)]
    return weights.where(kept, 0).sum()


class WatchLoss(torch.overrides.TorchFunctionMode):
    """Within this, it notes each call of one of torch's own mean losses, and each parameter that is used."""

    def __init__(self) -> None:
        super().__init__()
        self.means: list[TorchMean] = []
        self.params: list[nn.Parameter] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.params += [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, nn.Parameter)]
        if func is nn.functional.l1_loss and "weight" not in kwargs:
            # torch leaves this argument out when it calls a mode, so we read it from the frame of `l1_loss`.
            kwargs["weight"] = sys._getframe(2).f_locals.get("weight")
        result = func(*args, **kwargs)
        # `size_average` and `reduce` are older spellings, which override `reduction`.
        is_overridden = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
        if kwargs.get("reduction") in ("mean", "batchmean") and not is_overridden:
            self.means.append(TorchMean(func, args, kwargs, result, result._version))
        return result

    def count_of(self, loss: Tensor) -> Tensor | int | None:
        """What `loss` divides by, if it is one of those means and has not been edited."""
        for mean in self.means:
            if loss is mean.result and loss._version == mean.version:
                return mean.divisor()
        return None


class HalvesCheck:
    """Tests whether a loss is a mean over samples, by calling it again on the halves of a micro-batch."""

    def __init__(self) -> None:
        self.earlier: list[Any] = []  # half of the micro-batch before, so that even single rows are tested

    def passes(self, loss_fn: Callable[[Any, Any], Any], outputs: Any, targets: Any) -> bool:
        pair = map_nested(lambda tensor: widen(tensor.detach()), (outputs, targets))
        halves = split_rows(pair, split_sizes(count_rows(targets), 2))
        parts = halves + [part for part in self.earlier if row_shapes(part) == row_shapes(pair)]
        self.earlier = halves[:1]
        counts = [count_rows(part_targets) for _, part_targets in parts]
        return is_weighted_mean(loss_fn, join_rows(parts), parts, counts)


def row_shapes(batch: Any) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in tensors_in(batch)]


@torch.no_grad()
def is_weighted_mean(loss_fn: Callable[..., Any], whole: Any, parts: list[Any], counts: list[int]) -> bool:
    """Whether the whole's loss is the mean of its parts' losses, with these counts as their weights."""

    def loss_of(pair: Any) -> float:
        return float(loss_fn(*map_nested(Tensor.clone, pair)))  # on a copy, as a loss may work in place

    device = tensors_in(whole)[0].device
    try:
        with fork_rng(device), torch.autocast(device.type, enabled=False):
            expected = loss_of(whole)
            total = sum(count * loss_of(part) for part, count in zip(parts, counts, strict=True) if count)
            mean = total / sum(counts)
    except Exception:  # a mean over samples would have taken any number of rows
        return False
    return math.isclose(expected, mean, rel_tol=1e-5, abs_tol=1e-6) or not math.isfinite(expected)


def zero_if_empty(mean: Tensor, count: Tensor, outputs: Any) -> Tensor:
    """A micro-batch of nothing but padding has the mean 0 / 0. Make its loss and its gradients 0."""
    if count.is_cpu and count != 0:  # to read a count on a GPU, we would have to wait for it
        return mean
    is_empty = (count == 0).to(mean.device)
    for tensor in tensors_in(outputs):
        if tensor.grad_fn:
            tensor.register_hook(lambda grad: None if grad is None else torch.where(is_empty, 0, grad))
    return torch.where(is_empty, 0, mean)
