"""Compiled, scripted and replayed code under the three optimizers."""

import warnings

import pytest
import torch
import torch.distributed as dist
from data_parallel import ALL, EXACT, assert_equal
from references import dense_weights, slices, whole_batches
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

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


def train(cls, kind, frozen_ends=False):
    torch.compiler.reset()
    model, reference, batches = net(), net(), whole_batches(steps=5)
    for each in (model, reference) if frozen_ends else ():  # so that only nested backwards reach weights
        each[0].requires_grad_(False)
        each[3].requires_grad_(False)
    optimizer = cls(model, optim.SGD, **SGD, **EXACT.get(cls, {}))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.script")  # deprecated, and still in use
        warnings.filterwarnings("ignore", "The .grad attribute")  # the compiler's own
        forward = hide(model, kind)
        for inputs, targets in slices(batches, dist.get_rank(), 2):
            optimizer.zero_grad()
            for part in slice(3), slice(3, None):  # the second is compiled while `param.grad` is set
                outputs = forward(inputs[part].clone().requires_grad_(frozen_ends))
                (cross_entropy(outputs, targets[part], reduction="sum") / len(inputs)).backward()
            optimizer.step()
    optimizer.close()
    dense_weights(reference, batches, optim.SGD(reference.parameters(), **SGD))
    assert_equal(model, reference)


@pytest.mark.parametrize(
    "kind", ["compile-in-place", "compile-blocks", "script-module", "script-function", "extension"]
)
def test_compiled_and_scripted_code_gets_current_weights(ranks, kind):
    if kind.startswith("script") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    ranks(2)(train, ShardedOptimizer, kind)


@ALL
@pytest.mark.parametrize("kind", ["compile-whole", "checkpoint", "reentrant"])
def test_every_optimizer_follows_gradients_from_inner_graphs(ranks, cls, kind):
    ranks(2)(train, cls, kind, frozen_ends=True)
