"""The loss of a micro-batch, and the count that it divides by."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fourways.data.batch import PADDING, Batch, are_labels
from fourways.data.loader import Loader
from fourways.flags import ELEMENT_WISE_LOSSES
from fourways.models.counts import (
    Counted,
    Evidence,
    HalvesTest,
    count_labels,
    given_count,
    watch_loss,
    zero_if_empty,
)
from fourways.models.outputs import by_label, entry, logits_in, own_loss, scores_classes
from fourways.models.own_loss import OwnLoss, Watcher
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
    def __init__(
        self, loader: Loader, function: Any, own: OwnLoss, class_dimension: int | None, is_split: bool
    ) -> None:
        """`function` is the user's, or None. `is_split` says if a batch comes in several pieces."""
        self.name = loader.args.loss
        self.loader = loader
        self.function = function
        self.own = own
        self.may_be_own = loader.keywords and self.name == "cross-entropy"
        self.watcher = Watcher()  # of the forward that computes the model's own loss
        self.class_dimension = class_dimension
        self.is_split = is_split
        self.halves = HalvesTest()
        self.earlier_targets: tuple[Any, ...] = ()  # of the last test, if they are listed

    def __call__(self, outputs: Any, batch: Batch, test: bool) -> tuple[Tensor, Tensor, Tally]:
        """The mean loss, its count, and the terms for the log. With `test`, an uncertain count is tested."""
        (mean, count, evidence, is_certain), faults = self.counted(outputs, batch)
        if self.function and self.is_split and test and not is_certain:
            evidence = evidence._replace(failed_tests=not self.passes_test(outputs, batch, count))
        if count is None:
            count = batch.samples * self.loader.labels_a_sample
        count = torch.as_tensor(count).detach()
        mean = zero_if_empty(mean, count, outputs)
        tally = self.scores(outputs, batch.targets)._replace(
            loss=mean.detach().double() * count,
            counts=count,
            samples=batch.samples,
            unfit=faults.unfit,
            ambiguous=faults.ambiguous,
            evidence=evidence if self.is_split else Evidence(),
        )
        return mean, count, tally

    def passes_test(self, outputs: Any, batch: Batch, count: Any) -> bool:
        """Only rows can be halved. A loss on packed targets could be a mean over samples or over tokens."""
        if self.loader.targets_are_listed:
            return self.passes_with_listed_targets(outputs, batch.targets)
        rows = count_rows(batch.targets)
        if rows == 0:  # the loss has no targets to count
            return True
        if rows != batch.samples:
            return count is not None
        return self.halves.passes(self.function, outputs, batch.targets)

    def passes_with_listed_targets(self, outputs: Any, targets: tuple[Any, ...]) -> bool:
        """The test needs rows, so it gets each target's id in the target's place."""
        by_id = {id(target): target for target in self.earlier_targets + targets}
        self.earlier_targets = targets

        def loss_by_ids(outputs: Any, ids: Tensor) -> Any:
            return self.function(outputs, tuple(by_id[key] for key in ids.tolist()))

        return self.halves.passes(loss_by_ids, outputs, torch.tensor([id(target) for target in targets]))

    def counted(self, outputs: Any, batch: Batch) -> tuple[Counted, Tally]:
        """The loss, and any reason why a built-in one cannot take these outputs and targets."""
        if self.function:
            outputs = widen(outputs) if isinstance(outputs, Tensor) else outputs
            result, watch = watch_loss(self.function, outputs, batch.targets)
            return watch.counted(result, max(1, batch.samples)), Tally()
        if self.may_be_own and own_loss(outputs) is not None:
            return self.watcher.counted(outputs, batch, self.own), Tally()
        return self.built_in(outputs, batch.targets)

    def by_label(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        return by_label(logits_in(outputs, self.loader.keywords), targets, self.class_dimension)

    def built_in(self, outputs: Any, targets: Any) -> tuple[Counted, Tally]:
        logits, targets = self.by_label(outputs, targets)
        main = logits[0] if isinstance(logits, tuple) else logits
        if isinstance(main, Tensor) and isinstance(targets, Tensor):
            if self.name == "cross-entropy" and scores_classes(main, targets):
                return self.classification(outputs, logits, targets)
            if self.name in ELEMENT_WISE_LOSSES and main.squeeze().shape == targets.squeeze().shape:
                main = widen(main)
                mean = ELEMENT_WISE_LOSSES[self.name](main, targets.to(main).view_as(main))
                return given_count(mean, targets.numel()), Tally()
        # Backward must still run on every rank, so that all can refuse the loss together afterwards.
        zero = 0 * torch.stack([tensor.float().sum() for tensor in tensors_in(outputs)]).sum()
        return given_count(zero, 1), Tally(ambiguous=1) if logits is None else Tally(unfit=1)

    def classification(self, outputs: Any, logits: Any, targets: Tensor) -> tuple[Counted, Tally]:
        mean = cross_entropy(logits, targets)
        # Given no labels, a mixture of experts leaves its balancing loss for us to add.
        if self.own.router_weight and entry(outputs, "aux_loss") is not None:
            mean = mean + self.own.router_weight * entry(outputs, "aux_loss")
        if are_labels(targets):
            return given_count(mean, count_labels(targets)), Tally()
        are_not_shares = ((targets.sum(1) - 1).abs() > 0.01).any()
        return given_count(mean, targets.numel()), Tally(unfit=are_not_shares)

    def scores(self, outputs: Any, targets: Any) -> Tally:
        """A classifier's hits, or a language model's tokens and, in validation, their likelihood."""
        shift = self.own.shift
        if not (self.loader.text or shift):
            return count_hits(*self.by_label(outputs, targets))
        tokens = count_labels(targets[..., shift:])
        if torch.is_grad_enabled():
            return Tally(tokens=tokens)
        following = functional.pad(targets[..., shift:], (0, shift), value=PADDING)
        logits, labels = self.by_label(outputs, following)
        return Tally(tokens=tokens, nll_sum=likelihood(logits, labels))


def cross_entropy(logits: Any, targets: Tensor) -> Tensor:
    """Of one tensor of logits, or of a tuple in which auxiliary ones follow the first."""
    heads = logits if isinstance(logits, tuple) else [logits]
    # We widen the logits ourselves, as CUDA's autocast would not widen the softmax.
    losses = [functional.cross_entropy(widen(head), targets) for head in heads if head is not None]
    return losses[0] + AUXILIARY_WEIGHT * sum(losses[1:])
