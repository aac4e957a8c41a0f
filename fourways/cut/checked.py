"""Try each way to cut a model, and accept the first whose results are the model's."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fourways.cut import blocks, traced
from fourways.cut.layers import Layers, in_modes_of, run, twin
from fourways.errors import first_line
from fourways.nested import tensors_in
from fourways.seeds import fork_rng

TOLERANCE = 1e-4  # as a share of a tensor's largest entry
ABSOLUTE_TOLERANCE = 1e-6


def cut(
    model: nn.Module, least: int = 1, sample: Any = None, *, keywords: bool | None = None, check: bool = True
) -> Layers:
    """The model as a Sequential of `least` layers or more, if it has them, with its weights and their names.

    `sample` is a small batch of inputs, on the model's device. A mapping goes to the model as keywords,
    unless `keywords` is false. A cut whose outputs or gradients differ from the model's on the sample is
    refused. Without a sample, only tracing is tried.
    """
    if keywords is None:
        keywords = isinstance(sample, Mapping)

    def by_tracing() -> Layers:
        keyword_names = list(sample) if keywords else None
        return traced.layers_of(model, least, keyword_names)

    def at_blocks() -> Layers:
        return in_modes_of(model, blocks.layers_of(model, sample, keywords))

    ways = {"trace it": by_tracing}
    if sample is not None:
        ways["cut it at its blocks"] = at_blocks
    failures = []
    for description, make_layers in ways.items():
        try:
            with fork_rng(device_of(model)):
                layers = make_layers()
            if check and sample is not None:
                require_same(model, layers, sample, keywords)
            return layers
        except Exception as error:  # the model's own code runs here, and may raise anything
            failures.append(f"{description} ({first_line(error)})")
    raise ValueError(
        f"{type(model).__name__} cannot be cut: torch.fx cannot {', nor can we '.join(failures)}. Let "
        "--model FILE.py:function return an nn.Sequential whose layers pass tensors or tuples"
    )


def require_same(model: nn.Module, layers: Layers, sample: Any, keywords: bool) -> None:
    """Compare the outputs, and the gradient of each layer's smallest weight, in train and eval mode."""
    probes = smallest_weights(layers)
    for training in True, False:
        # Both runs start from the same random state, so they draw the same dropout and output gradients.
        with fork_rng(device_of(model)):
            expected = outputs_and_gradients(model, sample, probes, keywords=keywords, training=training)
        with fork_rng(device_of(model)):
            found = outputs_and_gradients(layers, sample, probes, keywords=False, training=training)
        for found_tensor, expected_tensor in zip(found, expected, strict=True):
            if not is_close(found_tensor, expected_tensor):
                raise ValueError("the layers' results differ from the model's")


def smallest_weights(layers: Layers) -> set[Tensor]:
    """The smallest trainable weight of each layer that has one."""
    smallest: set[Tensor] = set()
    for layer in layers:
        trainable = [param for param in layer.parameters() if param.requires_grad]
        if trainable:
            smallest.add(min(trainable, key=Tensor.numel))
    return smallest


@torch.enable_grad()
def outputs_and_gradients(
    model: nn.Module, sample: Any, probes: set[Tensor], *, keywords: bool, training: bool
) -> list[Tensor]:
    """Run a copy of the model forward and backward. Returns its outputs, and then the probes' gradients."""
    trial = twin(model, trainable=probes)
    if not training:  # there is no switch the other way, as what the user has put in eval mode stays so
        for module in trial.modules():
            module.training = False
    outputs = tensors_in(run(trial, copy.deepcopy(sample), keywords))
    differentiable = [output for output in outputs if output.requires_grad]
    if differentiable:
        output_gradients = [torch.randn(output.shape).to(output) for output in differentiable]
        torch.autograd.backward(differentiable, output_gradients)

    copy_of: dict[Tensor, Tensor] = dict(zip(model.parameters(), trial.parameters(), strict=True))
    gradients = []
    for probe in probes:
        gradient = copy_of[probe].grad
        gradients.append(torch.zeros_like(probe) if gradient is None else gradient)
    return [tensor.detach().float() for tensor in outputs + gradients]


def is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    if expected.numel() == 0:
        return True
    largest = expected.nan_to_num(nan=0, posinf=0, neginf=0).abs().max().item()
    margin = TOLERANCE * largest + ABSOLUTE_TOLERANCE
    return found.allclose(expected, rtol=0, atol=margin, equal_nan=True)


def device_of(model: nn.Module) -> torch.device:
    return next((param.device for param in model.parameters()), torch.device("cpu"))
