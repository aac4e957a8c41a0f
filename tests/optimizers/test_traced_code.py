"""Compiled, scripted and replayed code under the three optimizers, with weights that arrive late."""

import time
import warnings

import pytest
import torch
import torch.distributed as dist
from data_parallel import ALL, assert_equal
from references import dense_weights, slices, whole_batches
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from train_dgc import DGCOptimizer
from train_oss import ShardedOptimizer

SGD = {"lr": 0.1, "momentum": 0.9}
WIDTH = 200  # each block fills a bucket of its own


def product(inputs, weight):
    return inputs @ weight.t()


class Product(torch.autograd.Function):
    """It reads the weight's memory as an extension would, where no torch call shows it."""

    @staticmethod
    def forward(context, inputs, weight):
        context.save_for_backward(inputs, weight)
        with torch._C.DisableTorchFunction():
            return inputs @ weight.t()

    @staticmethod
    def backward(context, grad):
        inputs, weight = context.saved_tensors
        return grad @ weight, grad.t() @ inputs


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.call = nn.Linear(WIDTH, WIDTH, bias=False), None

    def forward(self, inputs):
        return (self.linear(inputs) if self.call is None else self.call(self.linear, inputs)).tanh()


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, WIDTH), Block(), Block(), nn.Linear(WIDTH, 4)).double()


def hide(model, kind):
    """Change how the model runs, but not what it computes. Returns what to call."""
    options = {"backend": "aot_eager", "fullgraph": True}
    if kind == "compile-whole":
        return torch.compile(model, **options)
    if kind == "no-hooks":
        return model.forward
    if kind == "compile-in-place":
        model.compile(**options)
    for block in model[1:3]:
        if kind == "compile-blocks":
            block.compile(**options)
        elif kind == "script-module":
            block.linear = torch.jit.script(block.linear)
        elif kind == "script-function":
            scripted = torch.jit.script(product)
            block.call = lambda linear, inputs, scripted=scripted: scripted(inputs, linear.weight)
        elif kind == "extension":
            block.call = lambda linear, inputs: Product.apply(inputs, linear.weight)
        elif kind in ("reentrant", "checkpoint"):
            block.call = lambda linear, inputs: checkpoint(linear, inputs, use_reentrant=kind == "reentrant")
    return model


def train(cls, kind, from_step=0, frozen_ends=False):
    torch.compiler.reset()
    model, reference, batches = net(), net(), whole_batches(steps=5)
    for each in (model, reference) if frozen_ends else ():  # so that only nested backwards reach weights
        each[0].requires_grad_(False)
        each[3].requires_grad_(False)
    options = {ShardedOptimizer: {"free_gradients": True}, DGCOptimizer: {"compress_ratio": 1}}.get(cls, {})
    optimizer = cls(model, optim.SGD, **SGD, **options)
    if cls is ShardedOptimizer:
        optimizer.overlap_forward(model)
        optimizer.inner.register_step_pre_hook(lambda *_: time.sleep(0.05 * dist.get_rank()))
    forward, overlapped = model, False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.script")  # deprecated, and still in use
        warnings.filterwarnings("ignore", "The .grad attribute")  # the compiler's own
        for step, (inputs, targets) in enumerate(slices(batches, dist.get_rank(), 2)):
            forward = hide(model, kind) if step == from_step else forward
            optimizer.zero_grad()
            cross_entropy(forward(inputs.clone().requires_grad_(frozen_ends)), targets).backward()
            optimizer.step()
            overlapped = bool(getattr(optimizer, "_all_gather_works", False))
    optimizer.close()
    dense_weights(reference, batches, optim.SGD(reference.parameters(), **SGD))
    assert_equal(model, reference)
    return overlapped


COMPILED = ["compile-whole", "compile-in-place", "compile-blocks"]


@pytest.mark.parametrize("kind", [*COMPILED, "script-module", "script-function", "no-hooks"])
def test_compiled_and_scripted_code_gets_current_weights(ranks, kind):
    ranks(2)(train, ShardedOptimizer, kind)


@pytest.mark.parametrize("kind", COMPILED)
def test_a_model_compiled_midway_waits_for_its_weights(ranks, kind):
    ranks(2)(train, ShardedOptimizer, kind, from_step=2)


@pytest.mark.parametrize("kind", ["plain", "checkpoint", "reentrant", "extension"])
def test_step_returns_before_the_weights_arrive(ranks, kind):
    assert all(ranks(2)(train, ShardedOptimizer, kind))


@ALL
@pytest.mark.parametrize("kind", ["compile-whole", "checkpoint", "reentrant"])
def test_every_optimizer_follows_gradients_from_inner_graphs(ranks, cls, kind):
    ranks(2)(train, cls, kind, frozen_ends=True)
