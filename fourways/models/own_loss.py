"""What a model adds to the loss by itself, and what its own loss divides by."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fourways.cut.layers import twin
from fourways.data.batch import Batch, are_labels, call
from fourways.data.loader import Loader
from fourways.models.counts import Counted, Evidence, WatchLoss, count_labels, given_count
from fourways.models.outputs import entry, own_loss
from fourways.nested import map_nested


class Labels(NamedTuple):
    """A way to count labels, as torch's cross-entropy does."""

    weight: Tensor | None = None  # of each class
    ignore_index: int | None = None
    shift: int = 0  # 1 leaves out each row's first label, as a causal language model does


def count_by(labels: Labels | None, batch: Batch) -> Tensor:
    """None counts the samples."""
    if labels is None:
        return torch.tensor(max(1, batch.samples))
    return count_labels(batch.targets[..., labels.shift :], labels.weight, labels.ignore_index)


class OwnLoss(NamedTuple):
    """What a trial has shown of a model's own loss."""

    router_weight: float = 0.0  # of a mixture of experts' balancing loss
    shift: int = 0  # as in `Labels`
    fits: tuple[Labels | None, ...] = ()  # the counts that it was seen to divide by


# The real step.


class WatchForward(WatchLoss):
    """A forward has thousands of operations before its first mean, which this passes over quickly."""

    def note(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if self.derived or "reduction" in kwargs:
            super().note(func, args, kwargs, result)


class Watcher:
    """Watches each forward of a model, or of the last stage, for torch's own means."""

    def __init__(self) -> None:
        self.watch = WatchForward()

    def attach(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self.begin)
        model.register_forward_hook(self.end, always_call=True)

    @torch.compiler.disable
    def begin(self, *_: object) -> None:
        self.watch = WatchForward()
        self.watch.__enter__()

    @torch.compiler.disable
    def end(self, *_: object) -> None:
        self.watch.__exit__(None, None, None)

    def counted(self, outputs: Any, batch: Batch, own: OwnLoss) -> Counted:
        """Apply the rule for the count to the loss of the last forward."""
        watch = self.watch
        self.watch = WatchForward()  # as it holds the logits
        loss = own_loss(outputs)
        terms = watch.terms_of(loss)
        if terms and entry(outputs, "aux_loss") is not None:  # a balancing loss has no count of its own
            return given_count(loss, terms[0].divisor())
        counted = watch.counted(loss, max(1, batch.samples))
        if counted.divisor is not None:
            return counted
        if not own.fits:
            return counted._replace(evidence=Evidence(failed_tests=1))

        # Torch saw no count, so the trial decides. If several counts fitted it, they must stay in proportion.
        counts = [count_by(labels, batch).double() for labels in own.fits]
        number = counted.evidence.per_row + math.e * (counts[0] / counts[-1]).nan_to_num(1)
        return Counted(loss, counts[0], Evidence(1, number, number**2, number, number**2), is_certain=False)


# The trial. It stands in for the test on halves, which cannot call a model's own loss apart from the model.


@torch.no_grad()
def examine(model: nn.Module, loader: Loader) -> OwnLoss:
    config = getattr(model, "config", None)
    found = OwnLoss(router_weight=getattr(config, "router_aux_loss_coef", 0))
    if not loader.keywords:
        return found
    device = next(model.parameters()).device
    trial = twin(model)

    def on_device(batch: Batch) -> Batch:
        return map_nested(lambda tensor: tensor.to(device), batch)

    batch = on_device(loader.short(model, 4))
    for training in False, True:  # a detector has a loss only in train mode
        with WatchForward() as watch:
            outputs = call(trial.train(training), batch.inputs)
        if own_loss(outputs) is not None:
            break
    else:
        return found

    loss = own_loss(outputs)
    candidates: list[Labels | None] = [None]
    if are_labels(batch.targets):
        candidates = [Labels(), Labels(shift=1), None] if batch.targets.dim() > 1 else [Labels(), None]
    if seen := labels_of_cross_entropy(watch, batch):
        candidates = [seen, None]
        found = found._replace(shift=seen.shift)
    if watch.counted(loss, 4).is_certain or entry(outputs, "aux_loss") is not None:
        return found._replace(fits=(seen,))

    whole, *parts = [on_device(loader.first(*span)) for span in [(6, 0), (2, 0), (4, 2)]]
    means = [float(own_loss(call(trial, each.inputs))) for each in (whole, *parts)]
    fits = [labels for labels in candidates if divides_by(labels, means, parts)]
    shift = fits[0].shift if fits and fits[0] else found.shift
    return found._replace(shift=shift, fits=tuple(fits))


def labels_of_cross_entropy(watch: WatchLoss, batch: Batch) -> Labels | None:
    """How a cross-entropy within the loss counts the batch's labels, if one does."""
    for term in [term for derived in watch.derived.values() for term in derived.terms]:
        if "ignore_index" in term.kwargs and are_labels(term.args[-1]):
            for shift in 0, 1:
                labels = Labels(term.kwargs["weight"], term.kwargs["ignore_index"], shift)
                if count_by(labels, batch) == term.divisor():
                    return labels
    return None


def divides_by(labels: Labels | None, means: list[float], parts: list[Batch]) -> bool:
    """Whether the first of the means, which is the whole batch's, is that of the parts under this count."""
    counts = [float(count_by(labels, part)) for part in parts]
    total = sum(mean * count for mean, count in zip(means[1:], counts, strict=True) if count)
    return math.isclose(means[0] * sum(counts), total, rel_tol=1e-5, abs_tol=1e-6)
