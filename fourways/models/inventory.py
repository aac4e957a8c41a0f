"""What the job must remember of the whole model, as a rank may keep only a stage of it."""

import math
from typing import Any

from torch import Tensor, nn

from fourways.cut.layers import twin
from fourways.nested import fingerprint


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        trainable = [param for param in model.parameters() if param.requires_grad]
        self.parameters = sum(map(Tensor.numel, model.parameters()))
        self.trainable = sum(map(Tensor.numel, trainable))
        self.weight_bytes = sum(param.numel() * max(4, param.itemsize) for param in trainable)
        # By name, a fingerprint of some hundred values of each frozen weight, or NaN if it is not built yet.
        self.frozen = {
            name: math.nan if param.is_meta else fingerprint(param.flatten()[:: 1 + param.numel() // 251])
            for name, param in model.named_parameters(remove_duplicate=False)
            if not param.requires_grad
        }
        # A copy without weights, for the export.
        self.skeleton = twin(model).to("meta") if hasattr(model, "save_pretrained") else None

        state = model.state_dict(keep_vars=True)
        names = {value: key for key, value in reversed(state.items()) if isinstance(value, Tensor)}
        # From each further name of a tied tensor to its first.
        self.ties = {k: names[v] for k, v in state.items() if isinstance(v, Tensor) and names[v] != k}
        # The shapes replace the tensors in place, as some models load only with this dict's version marks.
        state.update({key: getattr(value, "shape", None) for key, value in state.items()})
        self.shapes = state

    def untied(self, state: dict[str, Any]) -> dict[str, Any]:
        """With each tied tensor once, under its first name. A file or a stage may know it by another."""
        return {self.ties.get(key, key): value for key, value in state.items()}
