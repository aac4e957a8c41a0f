"""Try each way to cut a model, and accept the first whose results are the model's."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fourways.cut import blocks, traced
from fourways.cut.layers import Layers, forked, run, twin
from fourways.errors import first_line
from fourways.nested import tensors

TOLERANCE = 1e-4  # as a share of a tensor's largest entry


def cut(
    model: nn.Module, least: int = 1, sample: Any = None, *, keywords: bool | None = None, check: bool = True
) -> Layers:
    """The model as a Sequential of `least` layers or more, if it has them, with its weights and their names.

    `sample` is a small batch of inputs, on the model's device. A mapping goes to the model as keywords,
    unless `keywords` is false. A cut whose outputs or gradients differ from the model's on it is
    refused. Without it, only tracing is tried.
    """
    keywords = isinstance(sample, Mapping) if keywords is None else keywords
    ways = {"trace it": lambda: traced.layers_of(model, least, list(sample) if keywords else None)}
    if sample is not None:
        ways["cut it at its blocks"] = lambda: Layers(*blocks.layers_of(model, sample, keywords))
    failures = []
    for way, make in ways.items():
        try:
            with forked(model.parameters()):
                layers = make()
            if check and sample is not None:
                require_same(model, layers, sample, keywords)
            return layers
        except Exception as error:
            failures.append(f"{way} ({first_line(error)})")
    raise ValueError(
        f"{type(model).__name__} cannot be cut: torch.fx cannot {', nor can we '.join(failures)}. Let "
        "--model FILE.py:function return an nn.Sequential whose layers pass tensors or tuples"
    )


def require_same(model: nn.Module, layers: Layers, sample: Any, keywords: bool) -> None:
    """Compare the outputs, and the gradient of each layer's smallest weight, in train and eval mode."""
    trainable = [[param for param in layer.parameters() if param.requires_grad] for layer in layers]
    probes = {min(params, key=Tensor.numel) for params in trainable if params}

    def results(net: nn.Module, keywords: bool, training: bool) -> list[Tensor]:
        trial = twin(net, probes)
        for module in trial.modules():  # what the user has put in eval mode stays so
            module.training &= training
        with forked(model.parameters()), torch.enable_grad():
            outputs = tensors(run(trial, copy.deepcopy(sample), keywords))
            if roots := [output for output in outputs if output.requires_grad]:
                torch.autograd.backward(roots, [torch.randn(root.shape).to(root) for root in roots])
        copies = dict(zip(net.parameters(), trial.parameters(), strict=True))
        grads = [torch.zeros_like(p) if (grad := copies[p].grad) is None else grad for p in probes]
        return [tensor.detach().float() for tensor in outputs + grads]

    for training in True, False:
        expected = results(model, keywords, training)
        for right, found in zip(expected, results(layers, False, training), strict=True):
            margin = TOLERANCE * right.nan_to_num(0, 0, 0).abs().max().item() if right.numel() else 0
            if right.shape != found.shape or not found.allclose(right, 0, margin + 1e-6, equal_nan=True):
                raise ValueError("the layers' results differ from the model's")
