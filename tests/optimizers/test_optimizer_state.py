"""Saving and loading an optimizer's state."""

import copy
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from data_parallel import BOTH, RULES, assert_equal, groups, our_step, pair, plain_step

from train_ddp import AllReduceOptimizer
from train_dgc import DGCOptimizer
from train_oss import ShardedOptimizer


def state_moves(source, target):
    """The target starts from nothing but what the source saved, its changed rate included."""
    rule, options = RULES["fused-adamw"]
    model, optimizer, reference, plain = pair(source, (rule, options))
    for step in range(4):
        if step == 2:
            optimizer.param_groups[0]["lr"] = plain.param_groups[0]["lr"] = 0.02
            saved = [copy.deepcopy(optimizer.state_dict())]
            dist.broadcast_object_list(saved)  # as if every rank read rank 0's file
            optimizer.close()
            optimizer = target(groups(model), rule, **options)
            optimizer.load_state_dict({} if target is ShardedOptimizer and dist.get_rank() else saved[0])
        our_step(model, optimizer, step)
        plain_step(reference, plain, step)
    assert_equal(model, reference)


@BOTH
@pytest.mark.parametrize("source", [AllReduceOptimizer, ShardedOptimizer])
def test_state_dict_moves_between_classes(ranks, source, cls):
    ranks(3)(state_moves, source, cls)


def stock_state_loads(cls):
    model, optimizer, reference, plain = pair(cls, RULES["fused-adamw"])
    for step in range(2):
        plain_step(reference, plain, step)
    plain.param_groups[0]["lr"] = 0.02
    model.load_state_dict(reference.state_dict())
    state = copy.deepcopy(plain.state_dict())
    optimizer.load_state_dict({} if cls is ShardedOptimizer and dist.get_rank() else state)
    for step in range(2, 4):
        our_step(model, optimizer, step)
        plain_step(reference, plain, step)
    assert_equal(model, reference)


@BOTH
def test_a_stock_optimizers_state_loads(ranks, cls):
    ranks(3)(stock_state_loads, cls)


def lonely_call(cls):
    module = __import__(cls.__module__)
    model, optimizer, _, _ = pair(cls)
    if dist.get_rank() == 0:
        impatient = mock.patch.object(module, "PATIENCE", timedelta(seconds=0.2))
        with impatient, pytest.raises(RuntimeError, match="every rank must call state_dict"):
            optimizer.state_dict()
    dist.barrier()
    assert bool(optimizer.state_dict()) == (dist.get_rank() == 0)


@pytest.mark.parametrize("cls", [ShardedOptimizer, DGCOptimizer])
def test_state_dict_from_one_rank_ends_with_the_reason(ranks, cls):
    ranks(2)(lonely_call, cls)


def train_and_save(load=None):
    model, optimizer, _, _ = pair(DGCOptimizer, compress_ratio=0.05, warmup_steps=8)
    if load is not None:
        optimizer.load_state_dict({} if dist.get_rank() else load)
        return optimizer.state_dict()
    for step in range(3):
        our_step(model, optimizer, step)
    state, twin = optimizer.state_dict(), copy.deepcopy(model)
    # By default it would send these small tensors whole. Their residuals must not be lost.
    resumed = DGCOptimizer(
        groups(twin), compress_ratio=0.05, warmup_steps=8, momentum_masking=True, value_bits=32
    )
    resumed.load_state_dict(state)
    for step in range(3, 7):
        our_step(model, optimizer, step)
        our_step(twin, resumed, step)
    assert_equal(twin, model)
    return state


def test_state_resumes_and_keeps_the_mean_at_another_size(ranks):
    saved = ranks(3)(train_and_save)[0]
    moved = ranks(2)(train_and_save, saved)[0]
    for key in "residual", "velocity":
        before, after = saved["state"][0][key], moved["state"][0][key]
        assert len(before) == 3 and len(after) == 2 and not torch.equal(before[0], before[1])
        torch.testing.assert_close(after.mean(0), before.mean(0))
