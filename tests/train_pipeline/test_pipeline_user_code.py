"""Training code as people write it gives one process's result in the pipeline, or a refusal."""

import collections
import copy
import dataclasses
import functools
import types
import warnings

import pytest
import torch
import torch.distributed as dist
from pipelines import EVERY_SCHEDULE, follow, rows
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from train_pipeline import Pipeline


def block():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))


def batches(*sizes):
    return [(inputs.double(), targets) for inputs, targets in map(rows, sizes or (7, 8, 9))]


class Wrap(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.block, self.call = block(), call

    def forward(self, x):
        return self.call(self.block, x)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


def force(net, x):
    """Forward itself differentiates, so backward is of the second order."""
    return torch.autograd.grad(net(x).sum(), x, create_graph=True)[0]


def offloaded(net, x):
    with torch.autograd.graph.save_on_cpu():
        return net(x)


def halved(net, x):
    x = net(x)
    x.register_hook(lambda grad: grad / 2)
    return x


CALLS = {
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "in and out of a checkpoint": lambda net, x: net(checkpoint(net, x, use_reentrant=False)),
    "custom function": lambda net, x: net(Product.apply(x, net[0].weight)),
    "second order": force,
    "offloaded": offloaded,
    "hook": halved,
    "vmap": lambda net, x: torch.vmap(net)(x),
    "addmm": lambda net, x: torch.addmm(net[0].bias, x, net[0].weight) @ net[2].weight,
    "scaled addmm": lambda net, x: torch.addmm(net[0].bias, x, net[0].weight, alpha=0.5),
    "weight by weight": lambda net, x: x @ (net[0].weight @ net[2].weight),
    "weight as a value": lambda net, x: net(x) + net[0].weight.sum(0),
    "transposed convolution": lambda net, x: net.up(x[:, :, None]).sum(2),
}


def traced_or_replayed(schedule):
    for name, call in CALLS.items():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), Wrap(call), block(), nn.Linear(6, 4))
        model[1].block.__dict__["up"] = model[1].up = nn.ConvTranspose1d(6, 6, 3, stride=2)
        follow(model.double(), batches(), schedule=schedule, balance=[1, 2, 1], micro_batches=3, label=name)


@EVERY_SCHEDULE
def test_code_that_is_replayed_or_differentiates_itself(ranks, schedule):
    ranks(3)(traced_or_replayed, schedule)


def compiled(schedule):
    def blocks(wrap):
        return lambda model: nn.Sequential(*map(wrap, model))

    def in_place(module):
        module.compile(backend="aot_eager")
        return module

    whole = functools.partial(torch.compile, backend="aot_eager")
    warnings.simplefilter("ignore")  # TorchScript's deprecation, and the compiler's remarks
    scripted = [(blocks(torch.jit.script), None)] if hasattr(torch.jit, "script") else []  # not in 2.16
    for before, after in [
        *scripted,
        (blocks(whole), None),
        (blocks(in_place), None),
        (in_place, None),
        (None, lambda pipe: in_place(pipe.module)),
    ]:
        torch.manual_seed(0)
        model = nn.Sequential(block(), block(), nn.Linear(6, 4)).double()
        options = {"schedule": schedule, "balance": [1, 2], "micro_batches": 2}
        follow(model, batches(8, 8), before=before, after=after, **options)
    warnings.simplefilter("error")


@EVERY_SCHEDULE
def test_compiled_and_scripted_code(ranks, schedule):
    ranks(2)(compiled, schedule)


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    table: torch.Tensor
    scale: torch.Tensor


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


def tables_and_mappings(schedule):
    """The table has 5 rows, as the last batch has."""
    extras = {"table": torch.linspace(0, 1, 30).view(5, 6).double(), "scale": torch.tensor(0.5)}
    for kind in dict, collections.UserDict, types.MappingProxyType:
        torch.manual_seed(0)
        model = nn.Sequential(
            Lambda(lambda given: Record(**given)),
            Lambda(lambda record: record.x * record.table.sum(0) * record.scale),
            block(),
        )
        given = [(kind({"x": inputs} | extras), targets) for inputs, targets in batches(7, 4, 5)]
        follow(model.double(), given, schedule=schedule, balance=[1, 2], micro_batches=3)


@EVERY_SCHEDULE
def test_inputs_that_are_not_rows_go_whole_in_any_mapping(ranks, schedule):
    ranks(2)(tables_and_mappings, schedule)


class Built(nn.Sequential):
    def __init__(self, depth):
        super().__init__(*(block() for _ in range(depth)))


class Looped(Built):
    def forward(self, x):
        for layer in self:
            x = x + layer(x)
        return x


class Doubled(Built):
    def forward(self, x):
        return 2 * super().forward(x)


def containers():
    for kind in Built, Looped:
        torch.manual_seed(0)
        follow(kind(3).double(), batches(), balance=[1, 2])
    hooked = Built(2)
    hooked.register_forward_pre_hook(lambda _, inputs: inputs[0] - 1)
    for model in Doubled(2), hooked:
        with pytest.raises(ValueError, match=f"{type(model).__name__} has a forward or hooks of its own"):
            Pipeline(model, rows(8)[0], balance=[1, 1])


def test_a_container_with_its_own_constructor_or_forward(ranks):
    ranks(2)(containers)


def meta_layers(balance):
    with torch.device("meta"):
        model, bare = nn.Sequential(block(), block(), block()), nn.Linear(2, 2)
        bare.gain = nn.Parameter(torch.ones(2))
    model[1].register_buffer("table", torch.arange(3.0))
    model[1][2].bias = nn.Parameter(torch.full((6,), 7.0))
    model[1][2].weight = model[1][0].weight
    model[2][0].weight = model[0][0].weight
    torch.manual_seed(0)
    weights = Pipeline(model, None, balance=balance).gather_state_dict()
    assert model[1][2].weight is model[1][0].weight
    with pytest.raises(ValueError, match=r"Linear\.gain is on the meta device"):
        Pipeline(nn.Sequential(*(copy.deepcopy(bare) for _ in balance)), None, balance=[1] * len(balance))
    return weights


def test_meta_layers_differ_and_keep_their_real_tensors_and_ties(ranks):
    weights = ranks(3)(meta_layers, [1, 1, 1])[0]
    assert weights["1.table"].tolist() == [0, 1, 2] and weights["1.2.bias"].tolist() == [7] * 6
    assert torch.equal(weights["2.0.weight"], weights["0.0.weight"])
    assert len({weights[f"{layer}.0.bias"][0].item() for layer in range(3)}) == 3
    torch.testing.assert_close(ranks(1)(meta_layers, [3])[0], weights, atol=0, rtol=0)


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def extra_state():
    old, new = (Pipeline(nn.Sequential(Counting(2, 2), Counting(2, 2)), None, balance=[1, 1]) for _ in "ab")
    old.module[0].calls = 5 + old.stage
    new.load_state_dict(old.gather_state_dict())
    return new.module[0].calls


def test_extra_state_is_saved_and_loaded(ranks):
    assert ranks(2)(extra_state) == [5, 6]


def drift(stages):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    model[1].weight = model[0].weight
    pipe = Pipeline(model, None, balance=[2 // stages] * stages, stages=stages)
    optimizer = torch.optim.SGD(pipe.parameters(), 0.1 if dist.get_rank() else 0.11)
    pipe.train_step(*rows(8), cross_entropy, optimizer)
    with pytest.raises(RuntimeError, match="drifted apart"):
        pipe.train_step(*rows(8), cross_entropy, optimizer)


@pytest.mark.parametrize(("size", "stages"), [(2, 1), (2, 2), (4, 2)])
def test_copies_that_drift_apart_stop_every_rank(ranks, size, stages):
    ranks(size)(drift, stages)


def tied_in_a_group():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)).double()
    model[2].weight = model[0].weight
    follow(model, batches(8, 8), balance=[1, 1, 1], stages=3, micro_batches=2, group=dist.new_group())


def test_a_group_with_tied_weights_and_replicas(ranks):
    ranks(6)(tied_in_a_group)
