"""Find out what a loss that returns a bare mean divides by, so that slices can be weighted by it.

A mean over the whole equals the means over its parts, weighted by the right counts. So the loss is
tried once on a small made-up batch of three parts, whose labels differ and are padded differently.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from .core import (
    PADDING,
    Loader,
    UserError,
    World,
    are_labels,
    call,
    each_tensor,
    length,
    own_loss,
    take_rows,
    tensors,
)
from .layers import twin

MOST_ROWS = 16  # of a part
MOST_NUMBERS = 1 << 20  # in a part's outputs, unless one row has more
TOLERANCE = 2e-5
WARNING = (
    "warning: {} is a mean neither over samples nor over targets other than -100, so the result "
    "depends on the number of ranks and micro-batches. Let --loss return (mean, count), where count is what "
    "it divides by: with class weights, weight[targets].sum()"
)


COUNTED: dict[str, Callable[[Tensor], Tensor | None]] = {
    "rows": lambda labels: None,
    "labels": lambda labels: labels,
    "shifted": lambda labels: labels[..., 1:],  # a causal model does not predict its first token
}


class Denominator:
    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.kind: str | None = None
        self.doubt = ""
        self.warned = False

    @property
    def shifted(self) -> bool:
        return self.kind == "shifted"

    def labels(self, loss_fn: Callable[[Any, Any], Any], outputs: Any, targets: Any) -> Tensor | None:
        """The labels whose count, without padding, the loss divides by. None means the samples."""
        if self.kind is None:
            device = self.loader.device
            forked = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
            with forked, torch.no_grad(), torch.autocast(device.type, enabled=False):
                self.kind, fits = self.examine_loss(loss_fn, outputs, targets)
            self.doubt = "" if fits else WARNING.format(f"--loss {self.loader.args.loss}")
        return COUNTED[self.kind](targets)

    def examine_loss(
        self, loss_fn: Callable[[Any, Any], Any], outputs: Any, targets: Any
    ) -> tuple[str, bool]:
        generator = torch.Generator().manual_seed(0)
        rows = length(targets)
        size = MOST_NUMBERS * rows // max(1, sum(tensor.numel() for tensor in tensors(outputs)))
        size = min(MOST_ROWS, max(1, size))
        picks = torch.arange(3 * size) % rows

        def noise(tensor: Tensor) -> Tensor:
            """Between 0 and 1, which suits logits and probabilities. Early outputs are too much alike."""
            if not tensor.is_floating_point():
                return tensor.cpu()
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            return 0.01 + 0.98 * torch.rand(tensor.shape, generator=generator, dtype=dtype) ** 3

        outputs = each_tensor(noise, take_rows(outputs, rows, picks))
        real = each_tensor(Tensor.cpu, take_rows(targets, rows, picks))
        # Made-up targets stay on the host, where a loss that cannot take them raises and no more.
        for trial in made_up(real, size, self.loader.classes):
            with suppress(Exception):
                return compare(loss_fn, outputs, trial, size)
        with suppress(Exception):
            outputs, real = each_tensor(lambda tensor: tensor.to(self.loader.device), (outputs, real))
            return "labels" if are_labels(real) else "rows", compare(loss_fn, outputs, real, size)[1]
        return "rows", False

    @torch.no_grad()
    def examine_model(self, model: nn.Module) -> None:
        """The same for a model that takes its batch as keywords, and may compute its own loss."""
        loader, first = self.loader, self.loader.first(1)
        try:
            inspect.signature(model.forward).bind(**first.inputs)
        except TypeError as error:
            keys = ", ".join(first.inputs)
            raise UserError(
                f"--model gets a dict's entries ({keys}) as keywords, and cannot take them: {error}"
            ) from None
        if loader.args.loss != "cross-entropy":
            return
        size = 1 if first.targets.dim() > 1 else MOST_ROWS // 4
        inputs, targets, *_ = loader.first(3 * size)
        device, trial = next(model.parameters()).device, twin(model).eval()

        def loss(inputs: Any, labels: Tensor) -> Tensor | None:
            batch = type(inputs)(inputs, labels=labels)
            return own_loss(call(trial, each_tensor(lambda tensor: tensor.to(device), batch)))

        self.kind = "labels" if are_labels(targets) else "rows"
        if loss(inputs, targets) is None:  # then it is our cross-entropy
            return
        self.doubt = WARNING.format("the model's own loss")
        for labels in made_up(targets, size, 1 + int(targets.max())):
            with suppress(Exception):
                self.kind, fits = compare(loss, inputs, labels, size)
                self.doubt = "" if fits else self.doubt
                return

    def warn_once(self, world: World) -> None:
        """Every rank calls it, once the loss has been used: only the last stage has seen it."""
        if not self.warned:
            self.warned = True
            for doubt in set(world.everyone(self.doubt)) - {""}:
                world.say(doubt)


def made_up(real: Any, size: int, classes: int) -> list[Any]:
    """Targets to try, the most telling first."""
    if not are_labels(real) or real.dtype != torch.long:
        return [real]
    mixed = real.clamp(min=0)
    mixed[size:].random_(max(1, classes), generator=torch.Generator().manual_seed(0))
    padded = mixed.clone(memory_format=torch.contiguous_format)
    if real[0].numel() < 3:
        padded[2 * size :].view(-1)[1::2] = PADDING
    else:  # so few labels are left that a shift by one shows, however long a row is
        first, second, third = padded.view(3, size, -1)
        first[:, 8:] = second[:, 3:] = third[:, 2:] = third[:, :1] = PADDING
    return [padded, mixed, real]


def compare(loss_fn: Callable[[Any, Any], Any], outputs: Any, targets: Any, size: int) -> tuple[str, bool]:
    """The count that best joins the parts' means into the whole's, and whether it fits."""
    whole = float(loss_fn(outputs, targets))
    if not math.isfinite(whole):
        raise ArithmeticError("the loss cannot take these values")
    parts = [take_rows((outputs, targets), 3 * size, slice(i * size, (i + 1) * size)) for i in range(3)]
    means = [float(loss_fn(*part)) for part in parts]
    errors = {}
    for kind in list(COUNTED)[: 1 + min(2, targets.dim()) if are_labels(targets) else 1]:
        counted = [COUNTED[kind](labels) for _, labels in parts]
        counts = [1 if labels is None else int((labels != PADDING).sum()) for labels in counted]
        total = sum(mean * count for mean, count in zip(means, counts, strict=True) if count)
        errors[kind] = math.inf if math.isnan(total) or not any(counts) else abs(total / sum(counts) - whole)
    best = min(errors, key=lambda kind: round(errors[kind], 9))
    fits = errors[best] <= TOLERANCE * abs(whole)
    return best, fits
