"""Find a model's list of blocks, and see in a trial run how the model uses it."""

import functools
from typing import Any, NamedTuple

from torch import nn

from fourways.cut.layers import run, twin


class Outline(NamedTuple):
    """What a trial run shows of a model."""

    list_name: str
    blocks: int
    extra_outputs: int | None  # the values that a block returns after its first; None if it returns no tuple
    early_modules: list[str]  # the modules with weights that have finished before the first block begins
    keywords: bool  # whether the model takes its inputs as keywords


def find_outline(model: nn.Module, sample: Any, keywords: bool) -> tuple[Outline, Any]:
    """The outline, and what the last block returned for the sample."""
    list_name, block_list = largest_list(model)
    block_names = [f"{list_name}.{name}" for name, _ in block_list.named_children()]
    finished = []  # the modules' names, in the order in which their calls ended
    outputs_of = {}

    def note_call(name: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        finished.append(name)
        outputs_of[name] = outputs

    trial = twin(model).eval()
    for name, module in trial.named_modules():
        if name in block_names or (not is_inside(name, list_name) and has_weights(module)):
            module.register_forward_hook(functools.partial(note_call, name))
    run(trial, sample, keywords)

    repeats_a_block = len(block_names) != len(block_list)  # `named_children` names each module once
    if repeats_a_block or [name for name in finished if name in block_names] != block_names:
        raise ValueError(f"it does not call each block of {list_name} once, in order")
    last_outputs = outputs_of[block_names[-1]]
    outline = Outline(
        list_name=list_name,
        blocks=len(block_names),
        extra_outputs=len(last_outputs) - 1 if isinstance(last_outputs, tuple | list) else None,
        early_modules=finished_before(block_names[0], finished),
        keywords=keywords,
    )
    return outline, last_outputs


def largest_list(model: nn.Module) -> tuple[str, nn.ModuleList | nn.Sequential]:
    """Of the model's lists of modules of one class, the one with the most weights, and its name."""
    lists = {}
    for name, module in model.named_modules():
        if module is model or not isinstance(module, nn.ModuleList | nn.Sequential):
            continue
        classes = {type(block) for block in module}
        if len(classes) == 1:
            lists[name] = module
    if not lists:
        raise ValueError("it has no list of blocks")
    largest = max(lists, key=lambda name: count_weights(lists[name]))
    return largest, lists[largest]


def finished_before(first_block: str, finished: list[str]) -> list[str]:
    """The outermost of the modules that ran before the first block, and never again."""
    position = finished.index(first_block)
    early = set(finished[:position]) - set(finished[position:])
    return sorted(name for name in early if not any(is_inside(name, other) for other in early))


def is_inside(name: str, module_name: str) -> bool:
    return name.startswith(f"{module_name}.")


def has_weights(module: nn.Module) -> bool:
    return len(list(module.parameters())) > 0


def count_weights(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())
