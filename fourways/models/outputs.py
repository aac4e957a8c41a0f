"""Reading a model's outputs: its logits, and any loss of its own."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fourways.cut.layers import twin
from fourways.data.batch import are_labels, call
from fourways.data.loader import SHORT, Loader
from fourways.flags import model_kind
from fourways.nested import map_nested
from fourways.seeds import fork_rng


def entry(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def own_loss(outputs: Any) -> Any:
    """The `loss` of a model's output, or the output itself or its first member, if that is one number."""
    loss = entry(outputs, "loss")
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    if loss is None and isinstance(first, Tensor) and first.dim() == 0:
        return first
    return loss


def logits_in(outputs: Any, keywords: bool) -> Any:
    """The tuple of an image model, such as GoogLeNet's, has auxiliary logits too, so it stays whole."""
    if (keywords or not isinstance(outputs, tuple)) and entry(outputs, "logits") is not None:
        return entry(outputs, "logits")
    return outputs


def class_dimensions(logits: Any, targets: Any) -> list[int]:
    """Where the classes could be, by the shapes: second as torch has them, or last as sequence models do."""
    if not (isinstance(logits, Tensor) and are_labels(targets) and logits.dim() > 2):
        return []
    return [dim for dim in (1, -1) if logits.movedim(dim, -1).shape[:-1] == targets.shape]


def by_label(logits: Any, targets: Any, class_dimension: int | None) -> tuple[Any, Any]:
    """Logits and targets as torch's losses take them. The logits are None if they have two readings."""
    dimensions = class_dimensions(logits, targets)
    if len(dimensions) == 2:
        if class_dimension is None:
            return None, targets
        dimensions = [class_dimension]
    if dimensions == [-1]:
        return logits.flatten(0, -2), targets.flatten()
    return logits, targets


@torch.no_grad()
def find_class_dimension(model: nn.Module, loader: Loader) -> int | None:
    """Where a sequence model has its classes. It is tried only if its sequences can be as long as that."""
    batch = loader.first(2)
    if not (are_labels(batch.targets) and batch.targets.dim() == 2):
        return None
    if hasattr(model, "save_pretrained") or model_kind(loader.args.model) == "gpt":
        return -1
    length = batch.targets.shape[1]
    widths = [param.shape[0] for param in model.parameters() if not is_lazy(param) and param.dim()]
    if not (loader.args.collate or length in widths):
        return None

    def shorten(tensor: Tensor) -> Tensor:
        return tensor[:, : min(SHORT, length - 1)] if tensor.shape[1:2] == (length,) else tensor

    device = next(model.parameters()).device
    for trial in map_nested(shorten, batch), batch:
        with suppress(Exception), fork_rng(device):  # the model may take only one length
            inputs = map_nested(lambda tensor: tensor.to(device).contiguous(), trial.inputs)
            logits = logits_in(call(twin(model).eval(), inputs), loader.keywords)
            if len(dimensions := class_dimensions(logits, trial.targets)) == 1:
                return dimensions[0]
    return None


def scores_classes(logits: Any, targets: Any) -> bool:
    """Whether the second dimension has two or more classes, and the targets are their labels or shares."""
    if not (isinstance(logits, Tensor) and logits.dim() > 1 and logits.shape[1] > 1):
        return False
    if are_labels(targets):
        return targets.shape == logits.shape[:1] + logits.shape[2:]
    return targets.shape == logits.shape
