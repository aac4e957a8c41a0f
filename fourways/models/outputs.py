"""Reading a model's outputs: its logits, and any loss of its own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fourways.data.batch import are_labels


def entry(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def own_loss(outputs: Any) -> Any:
    """The `loss` of a model's output, or the output itself or its first member, if that is one number."""
    loss = entry(outputs, "loss")
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    if loss is None and isinstance(first, Tensor) and first.dim() == 0:
        return first
    return loss


def by_label(outputs: Any, targets: Any, keywords: bool, of_tokens: bool) -> tuple[Any, Any]:
    """Logits and targets as torch's losses take them. A sequence model has its classes last."""
    logits = outputs
    # The tuple of an image model, such as GoogLeNet's, has auxiliary logits too, so it stays whole.
    if (keywords or not isinstance(outputs, tuple)) and entry(outputs, "logits") is not None:
        logits = entry(outputs, "logits")
        of_tokens = True
    if isinstance(logits, Tensor) and are_labels(targets) and logits.shape[:-1] == targets.shape:
        classes_may_come_second = logits.shape[2:] == targets.shape[1:]
        if of_tokens or not classes_may_come_second:
            return logits.flatten(0, -2), targets.flatten()
    return logits, targets


def scores_classes(logits: Any, targets: Any) -> bool:
    """Whether the second dimension has two or more classes, and the targets are their labels or shares."""
    if not (isinstance(logits, Tensor) and logits.dim() > 1 and logits.shape[1] > 1):
        return False
    if are_labels(targets):
        return targets.shape == logits.shape[:1] + logits.shape[2:]
    return targets.shape == logits.shape
