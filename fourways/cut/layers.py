"""What the two ways to cut a model share: layers that keep the model's own names, and trial copies."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


class Named(nn.Module):
    """A layer that holds parts of a model under the model's own names."""

    def adopt(self, name: str, value: object, persistent: bool = True) -> None:
        """Hold a module, a tensor or a constant under a dotted name. Empty modules fill the path to it."""
        *path, leaf = name.split(".")
        owner: nn.Module = self
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, nn.Module())
            owner = getattr(owner, step)
        if getattr(owner, leaf, None) is value:  # it came with a module that was adopted before
            return
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            owner.register_buffer(leaf, value, persistent)  # as a buffer, a constant follows the device too
        else:
            setattr(owner, leaf, value)


class Layers(nn.Sequential):
    """A Sequential whose names leave out the layers' numbers, so that they are the model's own."""

    # For train mode and for eval mode: the modules that the model's own `train` puts into the other one.
    contrary: Mapping[bool, Collection[str]] = {True: (), False: ()}

    def train(self, mode: bool = True) -> "Layers":
        super().train(mode)
        for name, module in self.named_modules(remove_duplicate=False):
            if name in self.contrary[mode]:
                module.training = not mode
        return self

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        if memo is None:
            memo = set()
        yield prefix, self
        for layer in self:
            yield from layer.named_modules(memo, prefix, remove_duplicate)

    def state_dict(self, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        state: dict[str, Any] = {}
        for layer in self:
            state.update(layer.state_dict(**options))
        return state


def in_modes_of(model: nn.Module, layers: Iterable[nn.Module]) -> Layers:
    """The layers as one model. They have the model's modes now, and after each `train()` or `eval()`."""
    joined = Layers(*layers)
    joined.contrary = {mode: modules_not_in(mode, model) for mode in (True, False)}
    now = {name: module.training for name, module in model.named_modules(remove_duplicate=False)}
    for name, module in joined.named_modules(remove_duplicate=False):
        module.training = now.get(name, model.training)
    return joined


def modules_not_in(mode: bool, model: nn.Module) -> set[str]:
    with modes_restored(model):
        model.train(mode)
        return {
            name for name, module in model.named_modules(remove_duplicate=False) if module.training != mode
        }


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    with modes_restored(model):
        model.eval()
        yield
        model.train(was_training)  # as a layer's own `train` may do more than set its mode


@contextmanager
def modes_restored(model: nn.Module) -> Iterator[None]:
    """Afterwards, each module has the mode that it had before."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def run(model: nn.Module, inputs: Any, keywords: bool) -> Any:
    return model(**inputs) if keywords else model(inputs)


def computed_tensors(model: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`, which refuses what `weight_norm` and pruning compute from the parameters."""
    values = [value for module in model.modules() for value in vars(module).values()]
    return {id(value): value.detach() for value in values if isinstance(value, Tensor) and value.grad_fn}


def twin(model: nn.Module, trainable: Collection[Tensor] = ()) -> nn.Module:
    """A copy to try out, which leaves the model as it is. Its weights share the model's memory.

    Only the copies of the parameters in `trainable` get gradients.
    """
    memo = computed_tensors(model)
    for param in model.parameters():
        memo[id(param)] = nn.Parameter(param.detach(), requires_grad=param in trainable)
    return copy.deepcopy(model, memo)
