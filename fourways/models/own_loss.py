"""What a model adds to the loss by itself, and what its own loss divides by."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fourways.cut.layers import twin
from fourways.data.batch import Batch, are_labels, call, micro_batches
from fourways.data.loader import Loader
from fourways.models.counts import WatchLoss, count_labels
from fourways.models.outputs import own_loss
from fourways.nested import count_rows, map_nested


class Labels(NamedTuple):
    """A way to count labels, as torch's cross-entropy does."""

    weight: Tensor | None = None  # of each class
    ignore_index: int | None = None
    shift: int = 0  # 1 leaves out each row's first label, as a causal language model does

    def total(self, labels: Tensor) -> Tensor:
        return count_labels(labels[..., self.shift :], self.weight, self.ignore_index)


class OwnLoss(NamedTuple):
    router_weight: float = 0.0  # of a mixture of experts' balancing loss
    labels: Labels | None = None  # what the model's own loss counts, if not the samples
    confirmed: bool = True  # whether that loss was seen to divide by that


@torch.no_grad()
def examine(model: nn.Module, loader: Loader) -> OwnLoss:
    """Try the model on a few real samples."""
    config = getattr(model, "config", None)
    found = OwnLoss(router_weight=getattr(config, "router_aux_loss_coef", 0))
    if not loader.keywords:
        return found
    device = next(model.parameters()).device
    batch = map_nested(lambda tensor: tensor.to(device), loader.short(model, 4))
    trial = twin(model).eval()

    def loss_fn(inputs: Any, targets: Any) -> Tensor | None:
        return own_loss(call(trial, inputs))

    with WatchLoss() as watch:
        if loss_fn(batch.inputs, batch.targets) is None:
            return found
    for mean in [
        term for derived in watch.derived.values() for term in derived.terms
    ]:  # a cross-entropy within the loss shows how it counts
        if "ignore_index" in mean.kwargs and are_labels(mean.args[-1]):
            for shift in 0, 1:
                labels = Labels(mean.kwargs["weight"], mean.kwargs["ignore_index"], shift)
                if labels.total(batch.targets) == mean.divisor():
                    return found._replace(labels=labels)

    candidates = [Labels(), Labels(shift=1), None] if are_labels(batch.targets) else [None]
    for candidate in candidates:
        if loader.rows.unsplittable or divides_by(candidate, loss_fn, batch):
            return found._replace(labels=candidate)
    return found._replace(confirmed=False)


def divides_by(labels: Labels | None, loss_fn: Any, batch: Batch) -> bool:
    """Whether the loss is a mean over these labels, or over the samples for None."""
    parts = [(part.inputs, part.targets) for part in micro_batches(batch, 3)]
    counts = [int(labels.total(targets)) if labels else count_rows(targets) for _, targets in parts]
    total = sum(count * float(loss_fn(*part)) for part, count in zip(parts, counts, strict=True) if count)
    return math.isclose(
        float(loss_fn(batch.inputs, batch.targets)) * sum(counts), total, rel_tol=1e-5, abs_tol=1e-6
    )
