"""The loss of a micro-batch, and the count that it divides by."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fourways.data.batch import PADDING, are_labels
from fourways.data.loader import Loader
from fourways.flags import ELEMENT_WISE_LOSSES, model_kind
from fourways.models.counts import (
    Counted,
    Evidence,
    HalvesTest,
    count_labels,
    given_count,
    watch_loss,
    zero_if_empty,
)
from fourways.models.outputs import by_label, entry, own_loss, scores_classes
from fourways.models.own_loss import OwnLoss
from fourways.models.scores import Tally, count_hits, likelihood
from fourways.nested import count_rows, tensors_in, widen
from fourways.user_code import load_function

AUXILIARY_WEIGHT = 0.3  # of each auxiliary output's loss, as of GoogLeNet and Inception


def load_loss(name: str) -> Any:
    """The user's function that --loss names, or None for a built-in loss."""
    if name == "cross-entropy" or name in ELEMENT_WISE_LOSSES:
        return None
    return load_function("--loss", name)


class Loss:
    def __init__(self, loader: Loader, function: Any, own: OwnLoss, is_split: bool) -> None:
        """`function` is the user's, or None. `is_split` says if a batch comes in several pieces."""
        self.name = loader.args.loss
        self.loader = loader
        self.function = function
        self.own = own
        self.is_split = is_split
        self.of_tokens = loader.text or model_kind(loader.args.model) == "gpt"
        self.halves = HalvesTest()

    def __call__(
        self, outputs: Any, targets: Any, slice_size: int, test: bool
    ) -> tuple[Tensor, Tensor, Tally]:
        """The mean loss, its count, and the terms for the log. With `test`, an uncertain count is tested."""
        unsplittable = self.loader.rows.unsplittable
        samples = slice_size if unsplittable else count_rows(targets)
        (mean, count, evidence, is_certain), unfit = self.counted(outputs, targets, samples)
        is_weighted = self.is_split and torch.is_grad_enabled()
        if self.function and is_weighted and test and not is_certain and not unsplittable:
            evidence = evidence._replace(failed_tests=not self.halves.passes(self.function, outputs, targets))
        count = torch.as_tensor(samples * self.loader.labels_a_sample if count is None else count).detach()
        mean = zero_if_empty(mean, count, outputs)
        tally = self.scores(outputs, targets)._replace(
            loss=mean.detach().double() * count,
            counts=count,
            samples=samples,
            unfit=unfit,
            evidence=evidence if is_weighted else Evidence(),
        )
        return mean, count, tally

    def counted(self, outputs: Any, targets: Any, samples: int) -> tuple[Counted, Any]:
        """The loss, and whether a built-in one is unfit for these outputs and targets."""
        if self.function:
            result, watch = watch_loss(
                self.function, widen(outputs) if isinstance(outputs, Tensor) else outputs, targets
            )
            return watch.counted(result, samples), False
        if self.loader.keywords and self.name == "cross-entropy" and own_loss(outputs) is not None:
            count = self.own.labels.total(targets) if self.own.labels else None
            return Counted(
                own_loss(outputs), count, Evidence(failed_tests=not self.own.confirmed), True
            ), False
        return self.built_in(outputs, targets)

    def built_in(self, outputs: Any, targets: Any) -> tuple[Counted, Any]:
        logits, targets = by_label(outputs, targets, self.loader.keywords, self.of_tokens)
        main = logits[0] if isinstance(logits, tuple) else logits
        if isinstance(main, Tensor) and isinstance(targets, Tensor):
            if self.name == "cross-entropy" and scores_classes(main, targets):
                return self.classification(outputs, logits, targets)
            if self.name in ELEMENT_WISE_LOSSES and main.squeeze().shape == targets.squeeze().shape:
                main = widen(main)
                mean = ELEMENT_WISE_LOSSES[self.name](main, targets.to(main).view_as(main))
                return given_count(mean, targets.numel()), False
        # Backward must still run on every rank, so that all can refuse the loss together afterwards.
        zero = 0 * torch.stack([tensor.float().sum() for tensor in tensors_in(outputs)]).sum()
        return given_count(zero, 1), True

    def classification(self, outputs: Any, logits: Any, targets: Tensor) -> tuple[Counted, Any]:
        mean = cross_entropy(logits, targets)
        # Given no labels, a mixture of experts leaves its balancing loss for us to add.
        if self.own.router_weight and entry(outputs, "aux_loss") is not None:
            mean = mean + self.own.router_weight * entry(outputs, "aux_loss")
        if are_labels(targets):
            return given_count(mean, count_labels(targets)), False
        are_not_shares = ((targets.sum(1) - 1).abs() > 0.01).any()
        return given_count(mean, targets.numel()), are_not_shares

    def scores(self, outputs: Any, targets: Any) -> Tally:
        """A classifier's hits, or a language model's tokens and, in validation, their likelihood."""
        shift = self.own.labels.shift if self.own.labels else 0
        if not (self.loader.text or shift):
            return count_hits(*by_label(outputs, targets, self.loader.keywords, self.of_tokens))
        tokens = count_labels(targets[..., shift:])
        if torch.is_grad_enabled():
            return Tally(tokens=tokens)
        following = functional.pad(targets[..., shift:], (0, shift), value=PADDING)
        logits, labels = by_label(outputs, following, self.loader.keywords, self.of_tokens)
        return Tally(tokens=tokens, nll_sum=likelihood(logits, labels))


def cross_entropy(logits: Any, targets: Tensor) -> Tensor:
    """Of one tensor of logits, or of a tuple in which auxiliary ones follow the first."""
    heads = logits if isinstance(logits, tuple) else [logits]
    # We widen the logits ourselves, as CUDA's autocast would not widen the softmax.
    losses = [functional.cross_entropy(widen(head), targets) for head in heads if head is not None]
    return losses[0] + AUXILIARY_WEIGHT * sum(losses[1:])
