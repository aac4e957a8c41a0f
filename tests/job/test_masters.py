"""Half-precision weights with float32 masters."""

import copy

import pytest
import torch
import torch.distributed as dist
from data_parallel import RULES, assert_equal
from torch import nn, optim

from fourways.job.masters import attach_masters
from train_ddp import AllReduceOptimizer
from train_oss import ShardedOptimizer

KINDS = ["sharded", "all-reduce", "stock"]
SHAPES = [(7, 9), (33,), (), (2, 3, 2, 2)]


def weights(dtype=torch.bfloat16, device="cpu"):
    """The last but one stays in float32, as norms often do. The last is never used."""
    torch.manual_seed(0)
    values = [torch.randn(shape).to(dtype) for shape in SHAPES] + [torch.randn(5), torch.ones(4, dtype=dtype)]
    values[3] = values[3].contiguous(memory_format=torch.channels_last)
    return nn.ParameterList(values).to(device)


def gradient(param, step, rank):
    """Small multiples of 3/64, so that sums and means over 1 to 4 ranks are exact in half precision."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    return (torch.randint(-8, 9, param.shape, generator=generator) * 3 / 64).to(param.device)


def mean_gradient(param, step):
    return sum(gradient(param, step, rank) for rank in range(dist.get_world_size())) / dist.get_world_size()


def build(kind, params, rule, **options):
    if kind == "sharded":
        return ShardedOptimizer(params, rule, master_weights=True, **options)
    optimizer = (
        rule(params.parameters(), **options)
        if kind == "stock"
        else AllReduceOptimizer(params, rule, **options)
    )
    attach_masters(optimizer)
    return optimizer


def take_step(kind, params, optimizer, step):
    optimizer.zero_grad()
    params = list(params)[:-1]
    grads = [
        mean_gradient(p, step) if kind == "stock" else gradient(p, step, dist.get_rank()) for p in params
    ]
    torch.autograd.backward(params, [g.to(p) for g, p in zip(grads, params, strict=True)])
    optimizer.step()


def follows_float32(kind, rule, dtype=torch.bfloat16, device="cpu"):
    """The source's state then moves to each kind, which must go on as if nothing had happened."""
    rule, options = RULES[rule]
    options = options | {"lr": 1e-4}  # far below half a step of bfloat16 at these weights
    params, reference = weights(dtype, device), weights(dtype, device).float()
    optimizer, plain = build(kind, params, rule, **options), rule(reference.parameters(), **options)
    for step, successor in enumerate([None, None, *KINDS, None]):
        if successor:
            saved = [copy.deepcopy(optimizer.state_dict())]
            dist.broadcast_object_list(saved)
            values, kind = params.state_dict(), successor
            params = weights(dtype, device)
            optimizer = build(kind, params, rule, **options)
            params.load_state_dict(values)
            optimizer.load_state_dict(saved[0])
        take_step(kind, params, optimizer, step)
        take_step("stock", reference, plain, step)
    states = optimizer.state_dict()["state"]
    assert sorted(states) == [0, 1, 2, 3, 4, 5] and list(states.pop(5)) == ["master"]  # it was never stepped
    for number, state in states.items():
        exact = state["master"] if number < len(SHAPES) else params[number]
        torch.testing.assert_close(exact, reference[number], atol=3e-7, rtol=0)
        assert torch.equal(exact.to(params[number].dtype), params[number])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rule", ["sgd", "fused-adamw"])
@pytest.mark.parametrize("size", [1, 3])
def test_masters_follow_float32_and_move_between_optimizers(ranks, kind, rule, size):
    ranks(size)(follows_float32, kind, rule)


def small_steps(kind):
    params = nn.ParameterList([torch.ones(10, dtype=torch.bfloat16)])
    optimizer = build(kind, params, optim.SGD, lr=2**-12)
    for step in range(128):
        optimizer.zero_grad()
        params[0].sum().backward()
        optimizer.step()
        if step == 63:
            params[0].data[:3] = 0.25
    assert params[0].tolist() == [0.25 - 2**-6] * 3 + [1 - 2**-5] * 7


@pytest.mark.parametrize("kind", KINDS)
def test_small_steps_add_up_and_edits_of_the_weights_hold(ranks, kind):
    ranks(2)(small_steps, kind)


def zeroed(kind):
    """Each master lies between two values of bfloat16 when its weight is set."""
    torch.manual_seed(0)
    params = nn.ParameterList([torch.randn(4096).bfloat16()])
    optimizer = build(kind, params, optim.SGD, lr=1e-3)
    for scale in 1, 0:
        optimizer.zero_grad()
        (scale * params[0].sum()).backward()
        optimizer.step()
        if scale:
            params[0].data.zero_()
    assert params[0].count_nonzero() == 0


@pytest.mark.parametrize("kind", KINDS)
def test_weights_that_are_zeroed_stay_zero(ranks, kind):
    ranks(2)(zeroed, kind)


def sharded_run(saved=None):
    params = weights()
    optimizer = build("sharded", params, optim.AdamW, lr=1e-3)
    if saved:
        params.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    for step in range(0 if saved else 3):
        take_step("sharded", params, optimizer, step)
    assert_equal(params, params)
    held = sum(master.numel() for master in optimizer.masters)
    assert held < 2 * sum(param.numel() for param in params) / dist.get_world_size()
    return params.state_dict(), optimizer.state_dict()


def test_sharded_masters_move_between_world_sizes_bit_for_bit(ranks):
    saved = ranks(3)(sharded_run)[0]
    moved = ranks(2)(sharded_run, saved)[0]
    torch.testing.assert_close(moved[1]["state"], saved[1]["state"], atol=0, rtol=0)


def wide_sum():
    """In bfloat16, 256 + 1 + 1 would be 256."""
    params = nn.ParameterList([torch.zeros(48, dtype=torch.bfloat16)])
    optimizer = build("sharded", params, optim.SGD, lr=1.0)
    (params[0].sum() * (1 if dist.get_rank() else 256)).backward()
    optimizer.step()
    assert params[0].tolist() == [-86] * 48
    assert optimizer.bytes_sent == 2 * 48 * 2 * 2 / 3


def test_gradients_travel_as_halves_and_are_summed_in_float32(ranks):
    ranks(3)(wide_sum)
