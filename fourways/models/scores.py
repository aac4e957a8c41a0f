"""The scores that are logged beside the loss, as sums that add up over micro-batches, ranks and steps."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fourways.data.batch import are_labels
from fourways.errors import UserError
from fourways.models.counts import Evidence, count_labels
from fourways.models.outputs import scores_classes

UNFIT = (
    "--loss does not fit the model's outputs and the targets. cross-entropy needs scores for two or more "
    "classes, and a label or probabilities that add up to 1. mse and binary-cross-entropy need one output "
    "for each target. Pass one of these, or --loss FILE.py:function"
)
AMBIGUOUS = (
    "the model's scores have as many positions as classes, so either dimension could be the classes: "
    "pass a --loss FILE.py:function that moves them to the second dimension, and takes the cross_entropy"
)
UNKNOWN_COUNT = (
    "the loss is neither one of torch's means nor a mean over samples, so the batch's slices cannot be "
    "weighted: let --loss or the model's own loss return (mean, count), with the number that it divides by. "
    "A loss that is random, or that couples samples on purpose, returns (mean, len(targets))"
)


class Tally(NamedTuple):
    """One micro-batch's terms, which may be tensors, or the floats that they add up to."""

    loss: Any = 0  # each mean, times its count
    counts: Any = 0
    samples: Any = 0
    top1: Any = 0
    top5: Any = 0
    labels: Any = 0
    tokens: Any = 0  # that a language model predicts
    nll_sum: Any = 0  # their negative log-likelihood, in validation
    # Only the last stage sees the loss. These travel with the scores, so that all ranks refuse it together.
    unfit: Any = 0  # the micro-batches that a built-in loss could not take
    ambiguous: Any = 0  # those whose classes could be in either of two dimensions
    evidence: Evidence = Evidence()

    @staticmethod
    def zeros(device: torch.device) -> Tensor:
        return torch.zeros(len(Tally().numbers()), dtype=torch.float64, device=device)

    @staticmethod
    def of(numbers: list[float]) -> Tally:
        scores = len(Tally._fields) - 1
        return Tally._make([*numbers[:scores], Evidence(*numbers[scores:])])

    def numbers(self) -> list[Any]:
        return [*self[:-1], *self.evidence]

    def add_to(self, sums: Tensor) -> None:
        for total, term in zip(sums, self.numbers(), strict=True):
            if isinstance(term, Tensor) or term != 0:
                total += term

    def means(self) -> dict[str, Any]:
        if self.unfit:
            raise UserError(UNFIT)
        if self.ambiguous:
            raise UserError(AMBIGUOUS)
        if not self.evidence.is_sound():
            raise UserError(UNKNOWN_COUNT)
        means: dict[str, Any] = {}
        if self.tokens:
            means["perplexity"] = math.exp(min(700, self.nll_sum / self.tokens))
        means["top1"] = 100 * self.top1 / self.labels if self.labels else math.nan
        means["top5"] = 100 * self.top5 / self.labels if self.labels else math.nan
        means["loss"] = self.loss / self.counts if self.counts else math.nan
        means["samples"] = int(self.samples)
        return means


def means_over_batches(sums: Tensor) -> dict[str, Any]:
    """`sums` has a row for each batch. As in training, the loss's count must be sound within each."""
    if not all(Tally.of(row).evidence.is_sound() for row in sums.tolist()):
        raise UserError(UNKNOWN_COUNT)
    return Tally.of(sums.sum(0).tolist())._replace(evidence=Evidence()).means()


def count_hits(outputs: Any, targets: Any) -> Tally:
    """Top-1 hits, top-5 hits and labels. There are none unless the outputs score classes."""
    logits = outputs[0] if isinstance(outputs, tuple | list) else outputs
    if not (are_labels(targets) and scores_classes(logits, targets)):
        return Tally()
    classes = logits.shape[1]
    hits = logits.topk(min(5, classes), 1).indices == targets.unsqueeze(1)
    top5 = hits.sum() if classes > 5 else math.nan
    return Tally(top1=hits[:, 0].sum(), top5=top5, labels=count_labels(targets))


def likelihood(logits: Any, labels: Tensor) -> Tensor | float:
    """The sum of the labels' negative log-likelihoods."""
    if not scores_classes(logits, labels):
        return math.nan
    return functional.cross_entropy(logits.float(), labels, reduction="sum")


def merit(scores: dict[str, Any]) -> tuple[float, float]:
    """Higher is better: top-1 if there is one, and then the lower loss. A file has None for NaN."""
    top1, loss = (math.nan if scores[key] is None else scores[key] for key in ("top1", "loss"))
    by_loss = -math.inf if math.isnan(loss) else -loss
    return by_loss if math.isnan(top1) else top1, by_loss
