"""The loss, the count that it divides by, and the scores that are logged beside it."""

import argparse
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fourways.cut.layers import twin
from fourways.data.batch import PADDING, Batch, are_labels, call, is_pair, join, length, split_rows
from fourways.data.loader import Loader
from fourways.errors import UserError
from fourways.flags import ELEMENT_WISE_LOSSES, model_kind
from fourways.models.counts import Labels, TorchMeans, is_weighted_mean, labels_of
from fourways.nested import each_tensor, tensors
from fourways.user_code import load_function

UNFIT = (
    "--loss does not fit the model's outputs and the targets. cross-entropy needs scores for two or more "
    "classes, and a label or probabilities that add up to 1. mse and binary-cross-entropy need one output "
    "for each target. Pass one of these, or --loss FILE.py:function"
)
UNKNOWN_COUNT = (
    "the loss is neither one of torch's means nor a mean over samples, so the batch's slices cannot be "
    "weighted: let --loss return (mean, count), with the number that it divides by. A loss that is random, "
    "or that couples samples on purpose, returns (mean, len(targets))"
)


class Tally(NamedTuple):
    """The sums that `Loss` adds to, in their order. They add up over micro-batches, ranks and steps."""

    loss: float  # each mean, times its count
    counts: float
    samples: float
    top1: float
    top5: float
    labels: float
    tokens: float  # that a language model predicts
    nll_sum: float  # their negative log-likelihood, in validation
    # Only the last stage sees the loss. These travel with the scores, so that all ranks refuse it together.
    by_rows: float  # the micro-batches that were weighted by their rows, for lack of a count
    not_by_rows: float  # those whose loss divides by something else: it has a count, or it failed the check
    unfit: float  # those that a built-in loss could not take

    def means(self) -> dict[str, Any]:
        if self.unfit or (self.by_rows and self.not_by_rows):
            raise UserError(UNFIT if self.unfit else UNKNOWN_COUNT)
        language = {"perplexity": math.exp(min(700, self.nll_sum / self.tokens))} if self.tokens else {}
        return language | {
            "top1": 100 * self.top1 / (self.labels or math.nan),
            "top5": 100 * self.top5 / (self.labels or math.nan),
            "loss": self.loss / (self.counts or math.nan),
            "samples": int(self.samples),
        }


class Loss:
    def __init__(self, args: argparse.Namespace, loader: Loader) -> None:
        self.args = args
        self.loader = loader
        is_built_in = args.loss in ("cross-entropy", *ELEMENT_WISE_LOSSES)
        self.own = None if is_built_in else load_function("--loss", args.loss)
        self.router_weight = 0.0  # of a mixture of experts' balancing loss
        self.labels: Labels | None = None  # what the model's own loss counts, if not the samples
        self.confirmed = True  # whether that loss was seen to divide by that
        self.is_split = False  # whether a batch has several slices or micro-batches; the job sets it
        self.checking = True  # whether --loss is checked in this step; the job sets it
        self.earlier: list[Batch] = []  # for that check: some rows of the micro-batch before

    def __call__(self, outputs: Any, targets: Any, sums: Tensor | None) -> tuple[Tensor, Any]:
        """The mean loss, and the count that it divides by. It adds to `sums`, which is a `Tally`."""
        samples = self.loader.slice_size if self.loader.unsplittable else length(targets)
        confirmed, unfit = True, False
        if self.own:
            mean, count = self.users_loss(outputs, targets)
            confirmed = count is not None or self.is_mean_over_rows(outputs, targets)
        elif self.loader.keywords and self.args.loss == "cross-entropy" and own_loss(outputs) is not None:
            mean, count = own_loss(outputs), self.labels and self.labels.total(targets)
            confirmed = self.confirmed
        else:
            mean, count, unfit = self.built_in(outputs, targets)
        kinds = count is None and self.is_split, count is not None or not confirmed
        count = torch.as_tensor(samples * self.loader.labels_a_sample if count is None else count).detach()
        # A batch of padding alone has the mean 0 / 0, so zero its loss and gradients. On a GPU we always
        # mask, because reading the count would wait for the device.
        if not count.is_cpu or not count:
            counts = (count != 0).to(mean.device)
            mean = mean.where(counts, 0)
            for tensor in tensors(outputs):
                if tensor.requires_grad:
                    tensor.register_hook(lambda grad: grad if grad is None else grad.where(counts, 0))
        if sums is not None:
            terms = [
                mean.detach().double() * count,
                count,
                samples,
                *self.scores(outputs, targets),
                *kinds,
                unfit,
            ]
            for total, term in zip(sums, terms, strict=True):
                total += term
        return mean, count

    def built_in(self, outputs: Any, targets: Any) -> tuple[Tensor, Any, Any]:
        """The mean, its count, and whether the loss is unfit for these outputs and targets."""
        logits, targets = self.by_label(outputs, targets)
        main = logits[0] if isinstance(logits, tuple) else logits
        if not (isinstance(main, Tensor) and isinstance(targets, Tensor)):
            pass
        elif function := ELEMENT_WISE_LOSSES.get(self.args.loss):
            if main.squeeze().shape == targets.squeeze().shape:
                main = widen(main)
                return function(main, targets.to(main).view_as(main)), targets.numel(), False
        elif scores_classes(main, targets):
            mean = cross_entropy(logits, targets)
            # Given no labels, a mixture of experts leaves its balancing loss for us to add.
            if self.router_weight and (balancing := entry(outputs, "aux_loss")) is not None:
                mean = mean + self.router_weight * balancing
            if are_labels(targets):
                return mean, Labels().total(targets), False
            return mean, targets.numel(), ((targets.sum(1) - 1).abs() > 0.01).any()
        return 0 * sum(tensor.sum() for tensor in tensors(outputs)), 1, True  # type: ignore[return-value]

    def users_loss(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        """The count is None if it is neither given nor known."""
        with TorchMeans() as means:
            loss = self.own(widen(outputs), targets)  # type: ignore[misc]
        return loss if is_pair(loss) else (loss, means.count_of(loss))

    def is_mean_over_rows(self, outputs: Any, targets: Any) -> bool:
        """Check --loss on this micro-batch's halves. Half of the one before is a third part, if it fits."""
        earlier, self.earlier = self.earlier, []
        if not (self.checking and self.is_split) or self.loader.unsplittable:
            return True
        halves = list(split_rows(each_tensor(lambda t: widen(t.detach()), Batch(outputs, targets)), 2))
        self.earlier = halves[:1]
        parts = halves + [part for part in earlier if row_shapes(part) == row_shapes(halves[0])]
        return is_weighted_mean(self.own, join(parts), parts, length)  # type: ignore[arg-type]

    @torch.no_grad()
    def examine(self, model: nn.Module) -> None:
        """Learn what the model itself adds to the loss, and what that divides by, from a few real samples."""
        self.router_weight = getattr(getattr(model, "config", None), "router_aux_loss_coef", 0)
        if not self.loader.keywords:
            return
        batch = each_tensor(lambda t: t.to(next(model.parameters()).device), self.loader.short(model, 4))
        trial = twin(model).eval()

        def loss_fn(inputs: Any, _: Any = None) -> Tensor | None:
            return own_loss(call(trial, inputs))

        with TorchMeans() as means:
            if loss_fn(batch.inputs) is None:
                return
        for _, _, (_, args, kwargs) in means.calls:  # a cross-entropy within it shows how it counts
            if seen := labels_of(args, kwargs):
                for self.labels in seen, seen._replace(shift=1):
                    if self.labels.total(batch.targets) == seen.total(args[-1]):
                        return
        parts = list(split_rows(batch, 3))
        for self.labels in [Labels(), Labels(shift=1), None] if are_labels(batch.targets) else [None]:
            count = self.labels.total if self.labels else length
            if self.loader.unsplittable or is_weighted_mean(loss_fn, batch, parts, count):
                return
        self.confirmed = False

    def scores(self, outputs: Any, targets: Any) -> list[Any]:
        """The hits and labels of a `Tally`. A language model has tokens and their likelihood instead."""
        shift = self.labels.shift if self.labels else 0
        if not (self.loader.text or shift):
            return [*count_hits(*self.by_label(outputs, targets)), 0, 0]
        nll_sum: Any = 0
        if not torch.is_grad_enabled():
            following = functional.pad(targets[..., shift:], (0, shift), value=PADDING)
            logits, labels = self.by_label(outputs, following)
            scored = scores_classes(logits, labels)
            nll_sum = (
                functional.cross_entropy(logits.float(), labels, reduction="sum") if scored else math.nan
            )
        return [0, 0, 0, Labels(shift=shift).total(targets), nll_sum]

    def by_label(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        """Logits and targets as torch's losses take them. A sequence model has its classes last."""
        found = None if isinstance(outputs, tuple) and not self.loader.keywords else entry(outputs, "logits")
        logits = outputs if found is None else found
        if isinstance(logits, Tensor) and are_labels(targets) and logits.shape[:-1] == targets.shape:
            of_tokens = found is not None or self.loader.text or model_kind(self.args.model) == "gpt"
            if of_tokens or logits.shape[2:] != targets.shape[1:]:  # or else the classes may come second
                return logits.flatten(0, -2), targets.flatten()
        return logits, targets


def entry(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def own_loss(outputs: Any) -> Any:
    """The `loss` of a model's output, or the output itself or its first member, if that is one number."""
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    loss = entry(outputs, "loss")
    return first if loss is None and isinstance(first, Tensor) and not first.dim() else loss


def widen(value: Any) -> Any:
    return value.float() if getattr(value, "dtype", None) in (torch.bfloat16, torch.float16) else value


def row_shapes(batch: Batch) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in tensors(batch)]


def scores_classes(logits: Any, targets: Any) -> bool:
    """Whether the second dimension has two or more classes, and the targets are their labels or shares."""
    if not (isinstance(logits, Tensor) and logits.dim() > 1 and logits.shape[1] > 1):
        return False
    return targets.shape == (logits.shape[:1] + logits.shape[2:] if are_labels(targets) else logits.shape)


def cross_entropy(outputs: Any, targets: Tensor) -> Tensor:
    """Auxiliary outputs, as of GoogLeNet and Inception, count 0.3 each."""
    main, *auxiliary = (
        functional.cross_entropy(widen(logits), targets)  # CUDA's autocast would not widen the softmax
        for logits in (outputs if isinstance(outputs, tuple) else [outputs])
        if logits is not None
    )
    return main + 0.3 * sum(auxiliary)


def count_hits(outputs: Any, targets: Any) -> list[Any]:
    """Top-1 hits, top-5 hits and labels. There are none unless the outputs score classes."""
    logits = outputs[0] if isinstance(outputs, tuple | list) else outputs
    if not (are_labels(targets) and scores_classes(logits, targets)):
        return [0, 0, 0]
    hits = logits.topk(min(5, logits.shape[1]), 1).indices == targets.unsqueeze(1)
    return [hits[:, 0].sum(), hits.sum() if logits.shape[1] > 5 else math.nan, Labels().total(targets)]
