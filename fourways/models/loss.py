"""The loss of a micro-batch, and the count that it divides by."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fourways.data.batch import PADDING, are_labels, is_pair
from fourways.data.loader import Loader
from fourways.flags import ELEMENT_WISE_LOSSES, model_kind
from fourways.models.counts import HalvesCheck, WatchLoss, count_labels, zero_if_empty
from fourways.models.outputs import by_label, entry, own_loss, scores_classes
from fourways.models.own_loss import OwnLoss
from fourways.models.scores import Tally, count_hits, likelihood
from fourways.nested import count_rows, tensors_in, widen
from fourways.user_code import load_function

AUXILIARY_WEIGHT = 0.3  # of each auxiliary output's loss, as of GoogLeNet and Inception


class Mean(NamedTuple):
    value: Tensor
    divisor: Any  # or None, if it is taken to be the samples
    confirmed: bool = True  # false if it was seen not to be a mean over those
    unfit: Any = False  # whether a built-in loss could not take these outputs and targets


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
        self.halves = HalvesCheck()

    def __call__(
        self, outputs: Any, targets: Any, slice_size: int, check: bool
    ) -> tuple[Tensor, Tensor, Tally]:
        """The mean loss, its count, and the terms for the log. With `check`, a guessed count is tested."""
        unsplittable = self.loader.rows.unsplittable
        samples = slice_size if unsplittable else count_rows(targets)
        mean = self.mean(outputs, targets, check=check and self.is_split and not unsplittable)
        is_counted = mean.divisor is not None
        count = torch.as_tensor(
            mean.divisor if is_counted else samples * self.loader.labels_a_sample
        ).detach()
        value = zero_if_empty(mean.value, count, outputs)
        tally = self.scores(outputs, targets)._replace(
            loss=value.detach().double() * count,
            counts=count,
            samples=samples,
            by_rows=self.is_split and not is_counted,
            not_by_rows=is_counted or not mean.confirmed,
            unfit=mean.unfit,
        )
        return value, count, tally

    def mean(self, outputs: Any, targets: Any, check: bool = False) -> Mean:
        if self.function:
            return self.users_loss(outputs, targets, check)
        if self.loader.keywords and self.name == "cross-entropy" and own_loss(outputs) is not None:
            divisor = self.own.labels.total(targets) if self.own.labels else None
            return Mean(own_loss(outputs), divisor, self.own.confirmed)
        return self.built_in(outputs, targets)

    def users_loss(self, outputs: Any, targets: Any, check: bool) -> Mean:
        with torch.compiler.set_stance("force_eager"), WatchLoss() as watch:  # compiled code hides its means
            loss = self.function(widen(outputs) if isinstance(outputs, Tensor) else outputs, targets)
        mean = Mean(*loss) if is_pair(loss) else Mean(loss, watch.count_of(loss))
        if mean.divisor is None and check:
            return mean._replace(confirmed=self.halves.passes(self.function, outputs, targets))
        self.halves.earlier = []
        return mean

    def built_in(self, outputs: Any, targets: Any) -> Mean:
        logits, targets = by_label(outputs, targets, self.loader.keywords, self.of_tokens)
        main = logits[0] if isinstance(logits, tuple) else logits
        if isinstance(main, Tensor) and isinstance(targets, Tensor):
            if self.name == "cross-entropy" and scores_classes(main, targets):
                return self.classification(outputs, logits, targets)
            if self.name in ELEMENT_WISE_LOSSES and main.squeeze().shape == targets.squeeze().shape:
                main = widen(main)
                return Mean(
                    ELEMENT_WISE_LOSSES[self.name](main, targets.to(main).view_as(main)), targets.numel()
                )
        # Backward must still run on every rank, so that all can refuse the loss together afterwards.
        zero = 0 * torch.stack([tensor.float().sum() for tensor in tensors_in(outputs)]).sum()
        return Mean(zero, 1, unfit=True)

    def classification(self, outputs: Any, logits: Any, targets: Tensor) -> Mean:
        mean = cross_entropy(logits, targets)
        # Given no labels, a mixture of experts leaves its balancing loss for us to add.
        if self.own.router_weight and entry(outputs, "aux_loss") is not None:
            mean = mean + self.own.router_weight * entry(outputs, "aux_loss")
        if are_labels(targets):
            return Mean(mean, count_labels(targets))
        are_not_shares = ((targets.sum(1) - 1).abs() > 0.01).any()
        return Mean(mean, targets.numel(), unfit=are_not_shares)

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
