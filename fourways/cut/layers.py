"""What the two ways to cut a model share: layers that keep the model's own names, and trial copies."""

import copy
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn


class Named(nn.Module):
    """Holds parts of a model under the model's own names."""

    def adopt(self, name: str, value: Any, persistent: bool = True) -> None:
        owner: nn.Module = self
        *path, leaf = name.split(".")
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, nn.Module())
            owner = getattr(owner, step)
        if getattr(owner, leaf, None) is value:
            return
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            owner.register_buffer(leaf, value, persistent)  # constants too must follow the device
        else:
            setattr(owner, leaf, value)


class Layers(nn.Sequential):
    """A Sequential whose names leave out the layers' numbers."""

    def named_modules(
        self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[Any]:
        memo = set() if memo is None else memo
        yield prefix, self
        for layer in self:
            yield from layer.named_modules(memo, prefix, remove_duplicate)

    def state_dict(self, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        return {key: value for layer in self for key, value in layer.state_dict(**options).items()}


def run(model: nn.Module, inputs: Any, keywords: bool) -> Any:
    return model(**inputs) if keywords else model(inputs)


def computed(model: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`, which refuses what `weight_norm` and pruning compute from the parameters."""
    values = [value for module in model.modules() for value in vars(module).values()]
    return {id(value): value.detach() for value in values if getattr(value, "grad_fn", None)}


def twin(model: nn.Module, trainable: Collection[Tensor] = ()) -> nn.Module:
    """A copy to try out, which leaves the model as it is. Its weights take no memory of their own."""
    weights = {id(param): nn.Parameter(param.detach(), param in trainable) for param in model.parameters()}
    return copy.deepcopy(model, weights | computed(model))


def forked(tensors: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Leaving this restores the random state of the CPU, and of the first tensor's device."""
    device = next(iter(tensors), torch.empty(0)).device
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
