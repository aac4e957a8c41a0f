"""The loss, the count that it divides by, and the scores that are logged beside it."""

import argparse
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fourways.data.batch import PADDING, are_labels, is_pair, length
from fourways.data.loader import Loader
from fourways.flags import model_kind
from fourways.models.builder import HALF
from fourways.models.denominator import Denominator, entry, own_loss
from fourways.nested import tensors
from fourways.user_code import load_function


class Tally(NamedTuple):
    """The sums that `Loss` adds to, in their order. They add up over micro-batches, ranks and steps."""

    loss: float  # each mean, times its count
    counts: float
    top1: float
    top5: float
    labels: float
    samples: float
    tokens: float  # that a language model predicts
    nll_sum: float  # their negative log-likelihood, in validation

    def means(self) -> dict[str, Any]:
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
        self.own = None if args.loss == "cross-entropy" else load_function("--loss", args.loss)
        self.denominator = Denominator()
        self.router_weight = 0.0  # of a mixture of experts' balancing loss

    def examine(self, model: nn.Module) -> None:
        """Learn what the model itself adds to the loss."""
        self.router_weight = getattr(getattr(model, "config", None), "router_aux_loss_coef", 0)
        if self.loader.keywords and not self.own:
            self.denominator.examine_model(model, self.loader)

    def __call__(self, outputs: Any, targets: Any, sums: Tensor | None) -> tuple[Tensor, Any]:
        """The mean loss, and the count that it divides by. It adds to `sums`, which is a `Tally`."""
        mean, count = loss if is_pair(loss := self.mean(outputs, targets)) else (loss, None)
        count = torch.as_tensor(self.count(outputs, targets) if count is None else count).detach()
        # A batch of padding alone has the mean 0 / 0, so zero its loss and gradients. On a GPU we always
        # mask, because reading the count would wait for the device.
        if not count.is_cpu or not count:
            counts = (count != 0).to(mean.device)
            mean = mean.where(counts, 0)
            for tensor in tensors(outputs):
                if tensor.requires_grad:
                    tensor.register_hook(lambda grad: grad if grad is None else grad.where(counts, 0))
        if sums is not None:
            terms = [mean.detach().double() * count, count, *self.scores(outputs, targets)]
            for total, term in zip(sums, terms, strict=True):
                total += term
        return mean, count

    def mean(self, outputs: Any, targets: Any) -> Any:
        if self.own:
            return self.own(outputs.float() if getattr(outputs, "dtype", None) in HALF else outputs, targets)
        loss = own_loss(outputs) if self.loader.keywords else None
        if loss is None:
            loss = cross_entropy(*self.by_label(outputs, targets))
            # Given no labels, a mixture of experts leaves its balancing loss for us to add.
            if self.router_weight and (balancing := entry(outputs, "aux_loss")) is not None:
                loss = loss + self.router_weight * balancing
        return loss

    def count(self, outputs: Any, targets: Any) -> Tensor | int:
        """What a bare mean divides by: the labels other than padding, or else the samples."""
        denominator = self.denominator
        if self.own and not denominator.examined:
            denominator.examine(f"--loss {self.args.loss}", self.own, outputs, targets)
        if not denominator.examined and are_labels(targets):
            return (targets != PADDING).sum()
        if denominator.shift is None:
            return length(targets) * self.loader.labels_a_sample
        return (targets[..., denominator.shift :] != PADDING).sum()

    def scores(self, outputs: Any, targets: Any) -> list[Any]:
        """The rest of a `Tally`. A language model has tokens and their likelihood in place of hits."""
        shift = self.denominator.shift or 0
        if not (self.loader.text or shift):
            return [*count_hits(*self.by_label(outputs, targets)), length(targets), 0, 0]
        nll_sum: Any = 0
        if not torch.is_grad_enabled():
            following = nn.functional.pad(targets[..., shift:], (0, shift), value=PADDING)
            logits, labels = self.by_label(outputs, following)
            scored = isinstance(logits, Tensor) and logits.dim() > 1
            nll_sum = (
                nn.functional.cross_entropy(logits.float(), labels, reduction="sum") if scored else math.nan
            )
        return [0, 0, 0, length(targets), (targets[..., shift:] != PADDING).sum(), nll_sum]

    def by_label(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        """Logits and targets as torch's losses take them. A sequence model has its classes last."""
        found = None if isinstance(outputs, tuple) and not self.loader.keywords else entry(outputs, "logits")
        logits = outputs if found is None else found
        if isinstance(logits, Tensor) and are_labels(targets) and logits.shape[:-1] == targets.shape:
            of_tokens = found is not None or self.loader.text or model_kind(self.args.model) == "gpt"
            if of_tokens or logits.shape[2:] != targets.shape[1:]:  # or else the classes may come second
                return logits.flatten(0, -2), targets.flatten()
        return logits, targets


def cross_entropy(outputs: Any, targets: Tensor) -> Tensor:
    """Auxiliary outputs, as of GoogLeNet and Inception, count 0.3 each."""
    main, *auxiliary = (  # CUDA's autocast would leave the softmax in half precision
        nn.functional.cross_entropy(logits.float() if logits.itemsize < 4 else logits, targets)
        for logits in (outputs if isinstance(outputs, tuple) else [outputs])
        if logits is not None
    )
    return main + 0.3 * sum(auxiliary)


def count_hits(outputs: Any, targets: Any) -> list[Any]:
    """Top-1 hits, top-5 hits and labels. There are none unless the outputs score classes."""
    logits = outputs[0] if isinstance(outputs, tuple | list) else outputs
    scored = isinstance(logits, Tensor) and logits.dim() > 1 and are_labels(targets)
    if not scored or targets.shape != logits.shape[:1] + logits.shape[2:]:
        return [0, 0, 0]
    hits = logits.topk(min(5, logits.shape[1]), 1).indices == targets.unsqueeze(1)
    return [hits[:, 0].sum(), hits.sum() if logits.shape[1] > 5 else math.nan, (targets != PADDING).sum()]
