"""Cut a model at its list of blocks, without tracing it. Most transformers have such a list.

    Front   runs the model's own forward with stubs for blocks, and notes what each is given: masks, positions
    Block   runs one real block with those arguments
    Back    runs the model's forward again, where the last stub returns the last block's output

What a stub or a skipped module returns is NaN. So a model that passes more from block to block than
one tensor cannot come out nearly right.
"""

import copy
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fourways.cut.layers import Named, computed_tensors, run, twin
from fourways.cut.outline import Outline, find_outline, is_inside
from fourways.nested import map_nested, tensors_in
from fourways.seeds import fork_rng


@torch.no_grad()
def layers_of(model: nn.Module, sample: Any, keywords: bool) -> list[nn.Module]:
    outline, last_outputs = find_outline(model, sample, keywords)
    front = Front(model, outline)
    back = Back(model, outline)
    blocks = [Block(model, outline, number) for number in range(outline.blocks)]

    # Trial runs show which tensors each end needs. Both keep what both use, as with tied embeddings.
    front_names = set()
    back_names = set()
    for training in True, False:
        relay, used_in_front = try_out(front, sample, training)
        for block in blocks[:2]:  # two blocks show that one can feed the next
            relay, _ = try_out(block, relay, training)
        last_relay = relay._replace(hidden=tensors_in(last_outputs)[0])
        _, used_in_back = try_out(back, last_relay, training)
        front_names.update(used_in_front)
        back_names.update(used_in_back)

    # A tensor that no trial used goes to the front if it is in an early module, and else to the back.
    for name in named_tensors(front):
        if any(is_inside(name, module_name) for module_name in outline.early_modules):
            front_names.add(name)
    back_names.update(named_tensors(back).keys() - front_names)
    front.keep_only(front_names, model)
    back.keep_only(back_names, model)
    return [front, *blocks, back]


# --------------------------------- What passes between layers ----------------------------------


@dataclass(frozen=True)
class Slot:
    """Stands for one of the relay's `tensors`, or without a number for its `hidden`."""

    number: int | None = None


@dataclass(frozen=True)
class Blank:
    """Stands for a tensor whose values do not matter."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Relay(NamedTuple):
    """What one layer hands to the next. The last three fields have slots in place of tensors.

    So a tensor that many blocks are given, such as a mask, travels once.
    """

    hidden: Tensor  # what each block transforms
    tensors: list[Tensor]
    calls: list[Any]  # for each block, its positional and its keyword arguments
    inputs: Any  # the model's
    early: list[Any]  # what the modules before the blocks returned

    def fill(self, value: Any) -> Any:
        """A nested value with this relay's tensors in place of its slots."""
        return map_nested(self.tensor_for, value, Slot)

    def tensor_for(self, slot: Slot) -> Tensor:
        return self.hidden if slot.number is None else self.tensors[slot.number]


def pack_relay(hidden: Tensor, calls: list[Any], inputs: Any, early: list[Any]) -> Relay:
    numbers: dict[Tensor, int] = {}

    def slot_for(tensor: Tensor) -> Slot:
        if tensor not in numbers:
            numbers[tensor] = len(numbers)
        return Slot(numbers[tensor])

    calls = map_nested(slot_for, calls)
    inputs = map_nested(slot_for, inputs)
    early = map_nested(slot_for, early)
    return Relay(hidden, list(numbers), calls, inputs, early)


def take_hidden(call: Any) -> tuple[Tensor, Any]:
    """The first tensor among a block's arguments, and the arguments with a slot in its place."""
    seen = []

    def slot_for_first(tensor: Tensor) -> Tensor | Slot:
        seen.append(tensor)
        return Slot() if len(seen) == 1 else tensor

    call_with_slot = map_nested(slot_for_first, call)
    return seen[0], call_with_slot


def blank_if_floating(tensor: Tensor) -> Tensor | Blank:
    """An integer tensor has no NaN to stand in for it, so it travels whole."""
    return Blank(tuple(tensor.shape), tensor.dtype) if tensor.is_floating_point() else tensor


def nan_like(like: Tensor | Blank, device: torch.device) -> Tensor:
    """A single NaN, expanded. So it takes no memory, and all its strides are 0."""
    return torch.full((), math.nan, dtype=like.dtype, device=device).expand(like.shape)


def is_expanded_scalar(tensor: Tensor) -> bool:
    return all(stride == 0 for stride in tensor.stride())


# ------------------------------------------ The layers ------------------------------------------


class Stub(nn.Module):
    """Takes the place of a block, and passes each call to `answer`."""

    def __init__(self, block: nn.Module, answer: Callable[..., Any]) -> None:
        super().__init__()
        for name, value in vars(block).items():  # a model may ask a block what kind it is
            if isinstance(value, str | int | float) and not name.startswith("_"):
                setattr(self, name, value)
        self._answer = answer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._answer(*args, **kwargs)


class Shell(nn.Module):
    """A copy of the model with stubs for blocks. It shares the weights, and has them under their names."""

    _copied: nn.Module  # the underscore keeps this name apart from those of the model's children

    def __init__(self, model: nn.Module, outline: Outline) -> None:
        super().__init__()
        self.outline = outline
        memo = computed_tensors(model)  # `deepcopy` takes what is in the memo, and does not copy it
        for tensor in named_tensors(model).values():
            memo[id(tensor)] = tensor
        for block in model.get_submodule(outline.list_name).children():
            memo[id(block)] = Stub(block, self.answer)
        copied = copy.deepcopy(model, memo)
        for module in copied.modules():
            config = getattr(module, "config", None)
            if config is not None and hasattr(config, "use_cache"):
                config.use_cache = False

        # As a child, the copy would add a prefix to every name. So we share its tables instead.
        object.__setattr__(self, "_copied", copied)
        self._modules = copied._modules
        self._parameters = copied._parameters
        self._buffers = copied._buffers
        self._non_persistent_buffers_set = copied._non_persistent_buffers_set

    def call_model(self, inputs: Any) -> Any:
        self._copied.training = self.training
        return run(self._copied, inputs, self.outline.keywords)

    def answer(self, *args: Any, **kwargs: Any) -> Any:
        """What a stub returns. It has the form of what the real block returns."""
        hidden = self.at_block((args, kwargs))
        if self.outline.extra_outputs is None:
            return hidden
        extras = [None] * self.outline.extra_outputs
        return (hidden, *extras)

    def at_block(self, call: Any) -> Tensor:
        """The hidden state that a stub returns for these arguments."""
        raise NotImplementedError

    def keep_only(self, names: set[str], model: nn.Module) -> None:
        """Drop the other tensors. Then take the model's own modules wherever ours are still the same.

        So a switch in one of those, as peft has for its adapters, reaches the pipeline.
        """
        wanted = {tensor for name, tensor in named_tensors(self).items() if name in names}
        changed = set()
        for module in self.modules():
            if isinstance(module, Stub) or "forward" in vars(module):  # Back replaces some modules' forward
                changed.add(module)
            for name, tensor in named_tensors(module, recurse=False).items():
                if tensor not in wanted:
                    changed.add(module)
                    delattr(module, name)
                    # The model can still ask an empty tensor for its dtype and its device.
                    module.register_buffer(name, tensor.new_empty(0), persistent=False)
        # The copies stay alive, as the model may keep handles of their hooks.
        self.copies = {name: module for name, module in self.named_modules(remove_duplicate=False) if name}
        for name, module in self.copies.items():
            if changed.isdisjoint(module.modules()):
                self.set_submodule(name, model.get_submodule(name))


class ReachedLastBlock(Exception):
    """Ends the model's forward in the front layer."""


class Front(Shell):
    def __init__(self, model: nn.Module, outline: Outline) -> None:
        super().__init__(model, outline)
        # These lists fill during a forward, and are empty between calls.
        self.calls: list[Any] = []
        self.early: list[Any] = []
        self.handed: list[Tensor] = []  # the hidden state that each stub was handed

    @torch.compiler.disable
    def forward(self, inputs: Any) -> Relay:
        try:
            with suppress(ReachedLastBlock), ExitStack() as hooks:
                for name in self.outline.early_modules:
                    hook = self.get_submodule(name).register_forward_hook(self.note_early)
                    hooks.callback(hook.remove)
                self.call_model(inputs)
                raise ValueError("the model skipped a block, so it cannot be cut: turn its layer drop off")
            return pack_relay(self.handed[0], self.calls, inputs, self.early)
        finally:
            self.calls = []
            self.early = []
            self.handed = []

    def note_early(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        self.early.append(map_nested(blank_if_floating, outputs))

    def at_block(self, call: Any) -> Tensor:
        hidden, call_with_slot = take_hidden(call)
        # Each stub but the first must get the NaN that the stub before it returned.
        if self.calls and not is_expanded_scalar(hidden):
            raise ValueError("the model computes between its blocks")
        self.handed.append(hidden)
        self.calls.append(call_with_slot)
        if len(self.calls) == self.outline.blocks:
            raise ReachedLastBlock
        first_hidden = self.handed[0]
        return nan_like(first_hidden, first_hidden.device)


class Block(Named):
    def __init__(self, model: nn.Module, outline: Outline, number: int) -> None:
        super().__init__()
        named_blocks = list(model.get_submodule(outline.list_name).named_children())
        name, block = named_blocks[number]
        self.path = f"{outline.list_name}.{name}"
        self.number = number
        self.adopt(self.path, block)

    def forward(self, relay: Relay) -> Relay:
        args, kwargs = relay.fill(relay.calls[self.number])
        outputs = self.get_submodule(self.path)(*args, **kwargs)
        return relay._replace(hidden=tensors_in(outputs)[0])


class Back(Shell):
    def __init__(self, model: nn.Module, outline: Outline) -> None:
        super().__init__(model, outline)
        # During a forward, these have what the stubs and the early modules are still to return.
        self.hidden: list[Tensor] = []
        self.early: list[Any] = []
        self.replay = ExitStack()
        for name in outline.early_modules:
            self.get_submodule(name).forward = self.skip_early

    @torch.compiler.disable
    def forward(self, relay: Relay) -> Any:
        device = relay.hidden.device
        self.early = map_nested(lambda blank: nan_like(blank, device), relay.fill(relay.early), Blank)
        self.hidden = [nan_like(relay.hidden, device)] * (self.outline.blocks - 1)
        self.hidden.append(relay.hidden)
        # The code before the blocks drew its random numbers in the front layer. What it draws again here
        # is undone at the last stub.
        with self.replay:
            self.replay.enter_context(fork_rng(relay.hidden.device))
            return self.call_model(relay.fill(relay.inputs))

    def skip_early(self, *args: Any, **kwargs: Any) -> Any:
        return self.early.pop(0)

    def at_block(self, call: Any) -> Tensor:
        is_last_stub = len(self.hidden) == 1
        if is_last_stub:
            self.replay.close()
        return self.hidden.pop(0)


# ---------------------------------- Which tensors a layer uses ----------------------------------


def try_out(layer: nn.Module, inputs: Any, training: bool) -> tuple[Any, set[str]]:
    """Run a copy of a layer. Returns its outputs, and the names of its own tensors that it used."""
    trial = twin(layer).train(training)
    with TensorUses() as uses:
        outputs = trial(inputs)
    used = {name for name, tensor in named_tensors(trial).items() if id(tensor) in uses.ids}
    return outputs, used


class TensorUses(torch.overrides.TorchFunctionMode):
    """Notes each tensor that is asked for more than its dtype or its device."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if attribute_read_by(func) not in ("dtype", "device"):
            self.ids.update(id(tensor) for tensor in tensors_in((args, kwargs)))
        return func(*args, **(kwargs or {}))


def attribute_read_by(func: object) -> str | None:
    """For `tensor.dtype`, torch passes the `__get__` method of the descriptor that is called "dtype"."""
    descriptor = getattr(func, "__self__", None)
    return getattr(descriptor, "__name__", None)


def named_tensors(module: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    """The parameters and the buffers, under each of their names."""
    params = module.named_parameters(recurse=recurse, remove_duplicate=False)
    buffers = module.named_buffers(recurse=recurse, remove_duplicate=False)
    return dict([*params, *buffers])
