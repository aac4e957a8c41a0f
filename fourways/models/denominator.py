"""What a loss that returns a bare mean divides by, so that slices can be weighted by that count.

The pipeline's class has to find this out with no other file, so the method is its `_probe_loss`.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fourways import scripts
from fourways.cut.layers import twin
from fourways.data.batch import are_labels, call
from fourways.data.loader import Loader
from fourways.nested import each_tensor
from fourways.world import World

WARNING = (
    "warning: {} is a mean neither over samples nor over targets other than -100, so the result "
    "depends on the number of ranks and micro-batches. Let --loss return (mean, count), where count is what "
    "it divides by: with class weights, weight[targets].sum()"
)


def entry(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def own_loss(outputs: Any) -> Tensor | None:
    """The `loss` of a model's output, or the output itself or its first member, if that is one number."""
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    loss = entry(outputs, "loss")
    return first if loss is None and isinstance(first, Tensor) and not first.dim() else loss


class Denominator:
    def __init__(self) -> None:
        self.examined = False
        self.shift: int | None = None  # None counts samples; 0, labels; 1, those after each row's first
        self.warning = ""
        self.warned = False

    @torch.no_grad()
    def examine(self, name: str, loss_fn: Callable[[Any, Any], Any], outputs: Any, targets: Any) -> None:
        probe = functools.partial(scripts.load("pipeline")._probe_loss, loss_fn, map_fn=each_tensor)
        can_pad = are_labels(targets) and targets.dtype == torch.long
        self.examined, self.shift, fits = True, 0 if can_pad else None, False
        # Made-up padding stays on the CPU, where a loss that cannot take it raises and does no harm.
        for padded in [True, False] if can_pad else [False]:
            with suppress(Exception):
                self.shift, fits = probe(*each_tensor(Tensor.cpu, (outputs, targets)), padded)
                break
        else:  # the loss has tensors of its own on the device
            with suppress(Exception):
                _, fits = probe(outputs, targets, False)
        self.warning = "" if fits else WARNING.format(name)

    @torch.no_grad()
    def examine_model(self, model: nn.Module, loader: Loader) -> None:
        """For a model that takes its batch as keywords, and may compute its own loss."""
        inputs, targets, *_ = loader.short(model)
        device = next(model.parameters()).device
        trial = twin(model).eval()

        def loss(inputs: Any, labels: Tensor) -> Tensor | None:
            batch = type(inputs)(inputs, labels=labels)
            return own_loss(call(trial, each_tensor(lambda tensor: tensor.to(device), batch)))

        if loss(inputs, targets) is None:  # then the loss is our cross-entropy
            self.examined = True
            self.shift = 0 if are_labels(targets) else None
        else:
            self.examine("the model's own loss", loss, inputs, targets)

    def warn_once(self, world: World) -> None:
        """Every rank calls this once the loss has been used, as only the last stage has seen it."""
        if not self.warned:
            for warning in set(world.everyone(self.warning)) - {""}:
                world.say(warning)
            self.warned = True
