"""What a loss divides by, so that slices and micro-batches can be weighted by that count.

train_pipeline.py has a copy of this, as it must stand alone.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fourways.nested import (
    columns_in,
    count_rows,
    join_rows,
    length_of,
    map_nested,
    split_rows,
    split_sizes,
    tensors_in,
    widen,
)
from fourways.seeds import fork_rng

# A loss's count is what it divides by. There is one rule for it:
#
# 1. A loss that returns `(mean, count)` is taken at its word.
# 2. One of torch's own means has a known count, also when it is multiplied or divided by a constant. So has a
#    sum of such terms, if their counts keep one proportion.
# 3. Any other loss is a mean over samples. Any of torch's means that it uses must then count samples too.
#
# Whether a factor is constant, or a proportion is kept, shows only when micro-batches are compared. So each
# gives `Evidence`, which is added up over the whole batch.


class Evidence(NamedTuple):
    """The sums from which we can tell whether two numbers were each the same in all micro-batches."""

    micro_batches: Any = 0
    per_row: Any = 0  # a number that stays the same if the loss follows rule 3
    per_row_squared: Any = 0
    per_count: Any = 0  # a number that stays the same if it follows rule 1 or 2
    per_count_squared: Any = 0
    failed_tests: Any = 0  # of the loss on a micro-batch's halves, which see what torch's means cannot

    def plus(self, other: Evidence) -> Evidence:
        return Evidence(*[own + theirs for own, theirs in zip(self, other, strict=True)])

    def is_sound(self) -> bool:
        def has_no_variance(total: float, squares: float) -> bool:
            return self.micro_batches * squares - total**2 <= 1e-12 * total**2

        follows_rows = has_no_variance(self.per_row, self.per_row_squared)
        follows_count = has_no_variance(self.per_count, self.per_count_squared)
        return (follows_rows or follows_count) and not self.failed_tests


class Counted(NamedTuple):
    mean: Tensor
    divisor: Any  # the count, or None under rule 3
    evidence: Evidence
    is_certain: bool  # whether the count was given, or the loss is just one of torch's means


def given_count(mean: Tensor, count: Any) -> Counted:
    return Counted(mean, count, Evidence(1, per_count=1, per_count_squared=1), is_certain=True)


class Term(NamedTuple):
    """A call of one of torch's own mean losses, and what its result has been multiplied by."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    factor: Any = None

    def times(self, factor: Any) -> Term:
        if isinstance(factor, Tensor):
            factor = factor.detach().reshape(()).double()
        return self._replace(factor=factor if self.factor is None else self.factor * factor)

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


class Derived(NamedTuple):
    """A tensor that was computed from torch's means."""

    tensor: Tensor  # it is kept, so that its id is not used again
    terms: list[Term]
    is_sum: bool  # whether it is just the sum of the terms


class WatchLoss(torch.overrides.TorchFunctionMode):
    """Within this, it follows torch's own mean losses through all that is computed from them."""

    def __init__(self) -> None:
        super().__init__()
        self.derived: dict[int, Derived] = {}  # by the tensor's id
        self.params: dict[nn.Parameter, None] = {}  # that were used, in their order

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.l1_loss and "weight" not in kwargs:
            # torch leaves this argument out when it calls a mode, so we read it from the frame of `l1_loss`.
            kwargs["weight"] = sys._getframe(2).f_locals.get("weight")
        result = func(*args, **kwargs)
        self.note(func, args, kwargs, result)
        return result

    def note(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        tensors = tensors_in((args, kwargs))
        self.params |= {tensor: None for tensor in tensors if isinstance(tensor, nn.Parameter)}
        sources = [self.derived[id(tensor)] for tensor in tensors if id(tensor) in self.derived]
        if is_torch_mean(kwargs):
            self.derived[id(result)] = Derived(result, [Term(func, args, kwargs)], is_sum=True)
        elif sources:
            terms = self.sum_of_terms(func.__name__.strip("_"), args, kwargs)
            is_sum = terms is not None and all(source.is_sum for source in sources)
            if terms is None:
                terms = [term for source in sources for term in source.terms]
            for tensor in tensors_in(args[0] if func is Tensor.__setitem__ else result):
                self.derived[id(tensor)] = Derived(tensor, terms, is_sum and tensor.numel() == 1)

    def sum_of_terms(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Term] | None:
        """The terms of an operation's result, if that is a sum of means times factors."""
        if not args or "alpha" in kwargs or kwargs.get("rounding_mode"):
            return None
        left = self.terms_of(args[0])
        if left and name in ("to", "float", "double", "clone", "squeeze", "view", "reshape", "mean", "sum"):
            return left
        if left and name == "neg":
            return [term.times(-1) for term in left]
        if len(args) != 2 or any(tensor.numel() != 1 for tensor in tensors_in(args)):
            return None
        right = self.terms_of(args[1])
        if name in ("mul", "rmul", "imul") and not (left and right):
            factor = args[1] if left else args[0]
            return [term.times(factor) for term in left + right]
        if name in ("div", "truediv", "itruediv") and not right:
            return [term.times(torch.as_tensor(args[1], dtype=torch.float64).reciprocal()) for term in left]
        adds_only_means = bool(left and right) or isinstance(args[1], int | float)
        if name in ("add", "radd", "iadd") and adds_only_means:
            return left + right
        if name in ("sub", "isub") and adds_only_means:
            return left + [term.times(-1) for term in right]
        return None

    def terms_of(self, value: Any) -> list[Term]:
        return self.derived[id(value)].terms if id(value) in self.derived else []

    def counted(self, result: Any, rows: int) -> Counted:
        """Apply the rule to what a loss function has returned for this many samples."""
        if isinstance(result, tuple | list):
            return given_count(*result)
        _, terms, is_sum = self.derived.get(id(result), Derived(result, [], is_sum=False))
        counts = [torch.as_tensor(term.divisor(), dtype=torch.float64) for term in terms]
        if is_sum and len(terms) == 1 and terms[0].factor is None:
            return given_count(result, counts[0])

        # Each number mixes what must stay the same, with irrational weights, so that changes do not cancel.
        weights = [math.pi ** (1 / (number + 1)) for number in range(len(terms))]
        per_row = 1 + sum(weight * count / rows for weight, count in zip(weights, counts, strict=True))
        if not is_sum:
            evidence = Evidence(1, -per_row, per_row**2, -per_row, per_row**2)
            return Counted(result, None, evidence, is_certain=False)
        per_count: Any = 1
        for weight, term, count in zip(weights, terms, counts, strict=True):
            proportion = torch.where(count == counts[0], 1, count / counts[0])  # both may be 0
            factor = 1 if term.factor is None else term.factor
            per_count = per_count + weight * (proportion + math.e * factor)
        return Counted(result, counts[0], Evidence(1, per_row, per_row**2, per_count, per_count**2), False)


def is_torch_mean(kwargs: dict[str, Any]) -> bool:
    """`size_average` and `reduce` are older spellings, which override `reduction`."""
    is_overridden = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
    return kwargs.get("reduction") in ("mean", "batchmean") and not is_overridden


def watch_loss(loss_fn: Callable[..., Any], outputs: Any, targets: Any) -> tuple[Any, WatchLoss]:
    """The function's result, and what was seen of it. Compiled code would hide that, so it runs eagerly."""
    with torch.compiler.set_stance("force_eager"), WatchLoss() as watch:
        return loss_fn(outputs, targets), watch


class HalvesTest:
    """Tests a count that is not certain, by calling the loss again on the halves of a micro-batch."""

    def __init__(self) -> None:
        self.earlier: Any = None  # half of the micro-batch before, so that even single rows are tested

    @torch.no_grad()
    def passes(self, loss_fn: Callable[..., Any], outputs: Any, targets: Any) -> bool:
        """Whether the whole's loss is the mean of its parts' losses, each weighted by its count."""
        whole = map_nested(lambda tensor: widen(tensor.detach()), (outputs, targets))
        parts = split_rows(whole, split_sizes(count_rows(targets), 2))
        earlier = self.earlier
        self.earlier = parts[0]
        if earlier is not None and can_join(whole, earlier):
            whole = join_rows([whole, earlier])
            parts.append(earlier)

        def loss_and_count(pair: Any) -> tuple[float, float]:
            result, watch = watch_loss(loss_fn, *map_nested(Tensor.clone, pair))  # it may work in place
            rows = count_rows(pair[1])
            mean, count, _, _ = watch.counted(result, rows)
            return float(mean), float(rows if count is None else count)

        device = tensors_in(whole)[0].device
        try:
            with fork_rng(device), torch.autocast(device.type, enabled=False):
                expected, _ = loss_and_count(whole)
                found = [loss_and_count(part) for part in parts]
        except Exception:  # a mean over samples would have taken any number of rows
            return False
        if not math.isfinite(expected):
            return True
        total = sum(loss * count for loss, count in found if count)
        return math.isclose(expected * sum(count for _, count in found), total, rel_tol=1e-5, abs_tol=1e-6)


def can_join(one: Any, other: Any) -> bool:
    """Whether two batches differ only in the rows of their tensors."""
    rows = count_rows(one)
    if not all(isinstance(column, Tensor) and length_of(column) == rows for column in columns_in(one, rows)):
        return False
    forms = [repr(map_nested(lambda tensor: tensor.shape[1:], batch)) for batch in (one, other)]
    return forms[0] == forms[1]


def zero_if_empty(mean: Tensor, count: Tensor, outputs: Any) -> Tensor:
    """A micro-batch of nothing but padding has the mean 0 / 0. Make its loss and its gradients 0."""
    if count.is_cpu and count != 0:  # to read a count on a GPU, we would have to wait for it
        return mean
    is_empty = (count == 0).to(mean.device)
    for tensor in tensors_in(outputs):
        if tensor.grad_fn:
            tensor.register_hook(lambda grad: None if grad is None else torch.where(is_empty, 0, grad))
    return torch.where(is_empty, 0, mean)
