"""Cut a model at its list of blocks, without tracing it. Most transformers have such a list.

    Front   the model's own forward, with stubs that note what each block is given: masks, positions
    Block   one real block, called with those
    Back    the forward again, where the last stub returns the last block's output

What a stub or a skipped module returns is NaN. So a model that passes more from block to block than
one tensor cannot come out nearly right.
"""

import copy
import functools
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fourways.cut.layers import Named, computed, forked, run, twin
from fourways.nested import each_tensor, tensors


@dataclass(frozen=True)
class Slot:
    """Stands for one of the relay's tensors; without a number, for the one that the blocks hand on."""

    number: int | None = None


@dataclass(frozen=True)
class Blank:
    """Stands for a tensor of which only the form matters."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Relay(NamedTuple):
    """What passes from layer to layer. A tensor that many calls share travels once."""

    hidden: Tensor
    tensors: list[Tensor]
    calls: list[Any]  # the arguments of each block
    inputs: Any  # the model's
    early: list[Any]  # what the modules before the blocks returned

    def fill(self, value: Any) -> Any:
        return replace(value, Slot, lambda s: self.hidden if s.number is None else self.tensors[s.number])


def replace(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    return each_tensor(function, value, kind, lists=list)


def poison(like: Tensor | Blank, device: torch.device) -> Tensor:
    return torch.full((), math.nan, dtype=like.dtype, device=device).expand(like.shape)


class Outline(NamedTuple):
    """What a trial run shows of a model."""

    name: str  # of the list
    blocks: int
    extras: int | None  # how many values a block returns after its first, if it returns a tuple
    early: list[str]  # modules with weights that are done before the blocks begin
    keywords: bool


class Stub(nn.Module):
    def __init__(self, block: nn.Module, answer: Callable[..., Any]) -> None:
        super().__init__()
        for name, value in vars(block).items():  # a model may ask a block what kind it is
            if isinstance(value, str | int | float) and not name.startswith("_"):
                setattr(self, name, value)
        self.forward = answer  # type: ignore[method-assign]


class Shell(nn.Module):
    """A copy of the model with stubs for blocks. It shares the weights, and has them under their names."""

    at_block: Callable[[Any], Tensor]  # a subclass's method: what a stub returns for these arguments

    def __init__(self, model: nn.Module, outline: Outline) -> None:
        super().__init__()
        shared: dict[int, Any] = {id(tensor): tensor for tensor in holdings(model).values()}
        shared |= {
            id(block): Stub(block, self.answer) for block in model.get_submodule(outline.name).children()
        }
        copied = copy.deepcopy(model, shared | computed(model))
        vars(self)["_copied"] = copied  # not as a child, and under a name that no child has
        for table in "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set":
            vars(self)[table] = vars(copied)[table]
        for module in copied.modules():
            if hasattr(getattr(module, "config", None), "use_cache"):
                module.config.use_cache = False  # type: ignore[union-attr]
        self.outline = outline

    def call_model(self, inputs: Any) -> Any:
        model = vars(self)["_copied"]
        model.training = self.training
        return run(model, inputs, self.outline.keywords)

    def answer(self, *args: Any, **kwargs: Any) -> Any:
        hidden = self.at_block((args, kwargs))
        return hidden if self.outline.extras is None else (hidden, *[None] * self.outline.extras)

    def keep_only(self, wanted: set[Tensor], model: nn.Module) -> None:
        """Drop the other tensors. Then take the model's own modules wherever ours are still the same.

        So a switch in one of those, as peft has for its adapters, reaches the pipeline.
        """
        changed = {module for module in self.modules() if "forward" in vars(module)}
        for module in self.modules():
            for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
                if tensor is not None and tensor not in wanted:
                    changed.add(module)
                    delattr(module, name)  # an empty tensor can still be asked for its dtype and device
                    module.register_buffer(name, tensor.new_empty(0), persistent=False)
        # The copies stay alive, as the model may keep handles of their hooks.
        self.copies = list(self.named_modules(remove_duplicate=False))[1:]
        for path, module in self.copies:
            if changed.isdisjoint(module.modules()):
                self.set_submodule(path, model.get_submodule(path))


class Done(Exception):
    pass


class Front(Shell):
    def __init__(self, model: nn.Module, outline: Outline) -> None:
        super().__init__(model, outline)
        self.calls: list[Any] = []
        self.early: list[Any] = []
        self.handed: list[Tensor] = []  # to each block, as its first tensor

    @torch.compiler.disable
    def forward(self, inputs: Any) -> Relay:
        try:
            with suppress(Done), ExitStack() as hooks:
                for name in self.outline.early:
                    hooks.enter_context(self.get_submodule(name).register_forward_hook(self.note_early))
                self.call_model(inputs)
                raise ValueError("the model skipped a block, so it cannot be cut: turn its layer drop off")
            numbers: dict[Tensor, int] = {}
            notes = [self.calls, inputs, self.early]
            notes = replace(notes, Tensor, lambda tensor: Slot(numbers.setdefault(tensor, len(numbers))))
            return Relay(self.handed[0], list(numbers), *notes)
        finally:
            self.calls, self.early, self.handed = [], [], []

    def note_early(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        def form(tensor: Tensor) -> Tensor | Blank:
            return Blank(tuple(tensor.shape), tensor.dtype) if tensor.is_floating_point() else tensor

        self.early.append(replace(outputs, Tensor, form))

    def at_block(self, call: Any) -> Tensor:
        def mark_first(tensor: Tensor) -> Tensor | Slot:
            if len(self.handed) > len(self.calls):
                return tensor
            self.handed.append(tensor)
            return Slot()

        self.calls.append(replace(call, Tensor, mark_first))
        if len(self.calls) > 1 and any(self.handed[-1].stride()):  # the poison has no strides
            raise ValueError("the model computes between its blocks")
        if len(self.calls) == self.outline.blocks:
            raise Done
        return poison(self.handed[0], self.handed[0].device)


class Block(Named):
    def __init__(self, model: nn.Module, outline: Outline, number: int) -> None:
        super().__init__()
        name, block = list(model.get_submodule(outline.name).named_children())[number]
        self.path = f"{outline.name}.{name}"
        self.number = number
        self.adopt(self.path, block)

    def forward(self, relay: Relay) -> Relay:
        args, kwargs = relay.fill(relay.calls[self.number])
        outputs = self.get_submodule(self.path)(*args, **kwargs)
        return relay._replace(hidden=tensors(outputs)[0])


class Back(Shell):
    def __init__(self, model: nn.Module, outline: Outline) -> None:
        super().__init__(model, outline)
        self.hidden: list[Tensor] = []  # what the stubs and the early modules are still to return
        self.early: list[Any] = []
        self.replay = ExitStack()
        for name in outline.early:
            self.get_submodule(name).forward = self.skip_early  # type: ignore[method-assign]

    @torch.compiler.disable
    def forward(self, relay: Relay) -> Any:
        device = relay.hidden.device
        self.early = replace(relay.fill(relay.early), Blank, functools.partial(poison, device=device))
        self.hidden = [poison(relay.hidden, device)] * (self.outline.blocks - 1) + [relay.hidden]
        with self.replay:  # what ran before the blocks has had its random numbers
            self.replay.enter_context(forked([relay.hidden]))
            return self.call_model(relay.fill(relay.inputs))

    def skip_early(self, *args: Any, **kwargs: Any) -> Any:
        return self.early.pop(0)

    def at_block(self, call: Any) -> Tensor:
        if len(self.hidden) == 1:
            self.replay.close()
        return self.hidden.pop(0)


class Uses(torch.overrides.TorchFunctionMode):
    """Notes each tensor that is asked for more than its dtype or device."""

    def __init__(self) -> None:
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(getattr(func, "__self__", None), "__name__", "") not in ("dtype", "device"):
            replace((args, kwargs), Tensor, lambda tensor: self.seen.add(id(tensor)))
        return func(*args, **(kwargs or {}))


def find_outline(model: nn.Module, sample: Any, keywords: bool) -> tuple[Outline, Any]:
    """The outline, and what the last block returned."""
    lists = [
        (name, module)
        for name, module in model.named_modules()
        if name and isinstance(module, nn.ModuleList | nn.Sequential) and len(set(map(type, module))) == 1
    ]
    if not lists:
        raise ValueError("it has no list of blocks")
    name, blocks = max(lists, key=lambda pair: sum(param.numel() for param in pair[1].parameters()))
    names = [f"{name}.{child}" for child, _ in blocks.named_children()]
    order = []
    returned = {}

    def note(path: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        order.append(path)
        returned[path] = outputs

    trial = twin(model).eval()
    for path, module in trial.named_modules():
        if path in names or (not path.startswith(f"{name}.") and list(module.parameters())):
            module.register_forward_hook(functools.partial(note, path))
    run(trial, sample, keywords)
    if [path for path in order if path in names] != names or len(names) != len(blocks):
        raise ValueError(f"it does not call each block of {name} once, in order")
    first = order.index(names[0])
    early = set(order[:first]) - set(order[first:])
    outermost = [path for path in early if not any(path.startswith(f"{other}.") for other in early)]
    last = returned[names[-1]]
    extras = len(last) - 1 if isinstance(last, tuple | list) else None
    return Outline(name, len(names), extras, sorted(outermost), keywords), last


@torch.no_grad()
def layers_of(model: nn.Module, sample: Any, keywords: bool) -> list[nn.Module]:
    outline, last = find_outline(model, sample, keywords)
    front, back = Front(model, outline), Back(model, outline)
    middle = [Block(model, outline, number) for number in range(outline.blocks)]

    # Trial runs show which weights each end needs. Both keep what both use, as with tied embeddings.
    used: dict[nn.Module, set[str]] = {
        front: {name for name in holdings(front) for path in outline.early if name.startswith(f"{path}.")},
        back: set(),
    }
    for training in True, False:
        values = sample
        for layer in front, *middle[:2], back:  # two blocks show that one can feed the next
            if layer is back:
                values = values._replace(hidden=tensors(last)[0])
            trial = twin(layer).train(training)
            with Uses() as uses:
                values = trial(values)
            used.get(layer, set()).update(k for k, v in holdings(trial).items() if id(v) in uses.seen)
    used[back] |= holdings(back).keys() - used[front]
    for shell in front, back:
        shell.keep_only({tensor for name, tensor in holdings(shell).items() if name in used[shell]}, model)
    return [front, *middle, back]


def holdings(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(
        module.named_buffers(remove_duplicate=False)
    )
