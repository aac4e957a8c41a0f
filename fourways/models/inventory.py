"""What the job must remember of the whole model, as a rank may keep only a stage of it."""

import math
from typing import Any

from torch import Tensor, nn

from fourways.cut.layers import twin
from fourways.data.description import fingerprint

SAMPLED_VALUES = 251  # of each frozen weight, at most


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        trainable = [param for param in model.parameters() if param.requires_grad]
        self.parameters = sum(param.numel() for param in model.parameters())
        self.trainable = sum(param.numel() for param in trainable)
        self.weight_bytes = sum(param.numel() * max(4, param.itemsize) for param in trainable)
        self.frozen = {
            name: sampled_fingerprint(param)
            for name, param in model.named_parameters(remove_duplicate=False)
            if not param.requires_grad
        }
        # A copy without weights, for the export.
        self.skeleton = twin(model).to("meta") if hasattr(model, "save_pretrained") else None

        state = model.state_dict(keep_vars=True)
        self.ties = find_ties(state)
        self.buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        # The shapes replace the tensors in place, as some models load only with this dict's version marks.
        for key, value in state.items():
            state[key] = getattr(value, "shape", None)
        self.shapes = state

    def untied(self, state: dict[str, Any]) -> dict[str, Any]:
        """With each tied tensor once, under its first name. A file or a stage may know it by another."""
        return {self.ties.get(key, key): value for key, value in state.items()}


def sampled_fingerprint(param: Tensor) -> float:
    if param.is_meta:  # it is not built yet
        return math.nan
    return fingerprint(param.flatten()[:: 1 + param.numel() // SAMPLED_VALUES])


def find_ties(state: dict[str, Any]) -> dict[str, str]:
    """From each further name of a tied tensor to its first."""
    first_names: dict[Tensor, str] = {}
    ties = {}
    for name, value in state.items():
        if not isinstance(value, Tensor):
            continue
        if value in first_names:
            ties[name] = first_names[value]
        else:
            first_names[value] = name
    return ties
