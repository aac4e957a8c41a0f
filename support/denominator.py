"""Find out what a loss that returns a bare mean divides by, so that slices can be weighted by it.

A mean over the whole equals the means over its parts, weighted by the right counts. So the loss is
tried once on a small made-up batch of three parts: real targets, random labels, and half padding.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .core import PADDING, Loader, World, are_labels, each_tensor, length, take_rows, tensors

MOST_ROWS = 16  # of a part
MOST_NUMBERS = 1 << 20  # in a part's outputs, unless one row has more
TOLERANCE = 2e-5
WARNING = (
    "warning: --loss {} is a mean neither over samples nor over targets other than -100, so the result "
    "depends on the number of ranks and micro-batches. Let it return (mean, count), where count is what "
    "it divides by: with class weights, weight[targets].sum()"
)


class Denominator:
    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.over_labels: bool | None = None
        self.doubt = ""
        self.warned = False

    def is_labels(self, loss_fn: Callable[[Any, Any], Any], outputs: Any, targets: Any) -> bool:
        """Whether the count is that of the targets other than padding, and not that of the samples."""
        if self.over_labels is None:
            device = self.loader.device
            forked = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
            with forked, torch.no_grad(), torch.autocast(device.type, enabled=False):
                self.over_labels, fits = self.examine(loss_fn, outputs, targets)
            self.doubt = "" if fits else WARNING.format(self.loader.args.loss)
        return self.over_labels

    def examine(self, loss_fn: Callable[[Any, Any], Any], outputs: Any, targets: Any) -> tuple[bool, bool]:
        """Whether the labels are the better count, and whether that count fits."""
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
        trials = [real]
        if are_labels(real) and real.dtype == torch.long:
            mixed = real.clone()
            mixed[size:].random_(max(1, self.loader.classes), generator=generator)
            padded = mixed.clone()
            padded[2 * size :].reshape(-1)[1::2] = PADDING
            trials = [padded, mixed, real]
        # Made-up targets stay on the host, where a loss that cannot take them raises and no more.
        for trial in trials:
            with suppress(Exception):
                return compare(loss_fn, outputs, trial, size)
        with suppress(Exception):
            outputs, real = each_tensor(lambda tensor: tensor.to(self.loader.device), (outputs, real))
            return are_labels(real), compare(loss_fn, outputs, real, size)[1]
        return False, False

    def warn_once(self, world: World) -> None:
        """Every rank calls it, once the loss has been used: only the last stage has seen it."""
        if not self.warned:
            self.warned = True
            for doubt in set(world.everyone(self.doubt)) - {""}:
                world.say(doubt)


def compare(loss_fn: Callable[[Any, Any], Any], outputs: Any, targets: Any, size: int) -> tuple[bool, bool]:
    whole = float(loss_fn(outputs, targets))
    parts = [take_rows((outputs, targets), 3 * size, slice(i * size, (i + 1) * size)) for i in range(3)]
    means = [float(loss_fn(*part)) for part in parts]
    by_rows = by_labels = sum(means) / 3
    if are_labels(targets):
        counts = [int((labels != PADDING).sum()) for _, labels in parts]
        by_labels = sum(mean * count for mean, count in zip(means, counts, strict=True) if count) / sum(
            counts
        )
    if not math.isfinite(whole):
        raise ArithmeticError("the loss cannot take these values")
    over_labels = math.isnan(by_rows) or abs(by_labels - whole) < abs(by_rows - whole) - 1e-9
    return over_labels, math.isclose(by_labels if over_labels else by_rows, whole, rel_tol=TOLERANCE)
