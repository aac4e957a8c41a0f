"""What ZeRO-1 alone does: equal shards, freed gradients and weights that arrive in forward."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from data_parallel import assert_equal, equivalence, loss_of, our_step, pair, plain_step
from torch import nn, optim

import train_oss
from train_ddp import AllReduceOptimizer
from train_oss import ShardedOptimizer


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("native", [False, True])
def test_weights_arriving_in_forward_and_the_collectives_for_nccl(ranks, size, native):
    ranks(size)(equivalence, ShardedOptimizer, "sgd", overlap=True, native=native)


def forward_waits_for_a_late_rank():
    import time

    model, optimizer, reference, plain = pair(ShardedOptimizer)
    optimizer.overlap_forward(model)
    optimizer.inner.register_step_post_hook(lambda *_: time.sleep(0.1 * dist.get_rank()))
    for step in range(3):
        our_step(model, optimizer, step)
        assert optimizer._all_gather_works
        plain_step(reference, plain, step)
    assert_equal(model, reference)


def test_forward_waits_for_a_late_rank(ranks):
    ranks(2)(forward_waits_for_a_late_rank)


def freed_gradients():
    model, optimizer, reference, plain = pair(ShardedOptimizer, free_gradients=True, max_grad_norm=0.05)
    for step in range(4):
        our_step(model, optimizer, step, pieces=2)
        plain_step(reference, plain, step, pieces=2, clip=0.05)
    assert_equal(model, reference)
    assert all(param.grad is None for param in model.parameters())  # a loop may leave out zero_grad()
    loss_of(model, 0, dist.get_rank()).backward()
    assert all(param.grad is None for param in model.parameters() if param.dim() > 1)
    with pytest.raises(RuntimeError, match="no_sync"):
        loss_of(model, 1, dist.get_rank()).backward()
    optimizer.close()


@pytest.mark.parametrize("size", [1, 3])
def test_freed_gradients(ranks, size):
    ranks(size)(freed_gradients)


def equal_shards():
    mock.patch.object(train_oss, "BUCKET_BYTES", {"cpu": 1 << 20}).start()
    params = [nn.Parameter(torch.ones(750, 1001)), nn.Parameter(torch.ones(250_003))]
    sent = []
    for cls in AllReduceOptimizer, ShardedOptimizer:  # fewer tensors than ranks
        optimizer = cls(params, optim.Adam)
        sum(param.sum() for param in params).backward()
        optimizer.step()
        optimizer.close()
        sent.append(optimizer.bytes_sent)
    held = sum(state["exp_avg"].numel() for state in optimizer.state.values())
    assert held == pytest.approx(sum(p.numel() for p in params) / dist.get_world_size(), rel=0.001)
    assert sent[1] == pytest.approx(sent[0], rel=0.001)


@pytest.mark.parametrize("size", [3, 4])
def test_shards_are_equal_with_one_huge_tensor(ranks, size):
    ranks(size)(equal_shards)


def start_from_rank_0_in_channels_last():
    """A 1 x 1 kernel is then contiguous too, but its last stride is not 1."""
    models = []
    for seed in dist.get_rank(), 0:
        torch.manual_seed(seed)
        models.append(
            nn.Sequential(nn.Conv2d(4, 6, 1), nn.Conv2d(6, 2, 3)).to(memory_format=torch.channels_last)
        )
    ShardedOptimizer(models[0], torch.optim.SGD)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_weights_in_channels_last_start_from_rank_0(ranks):
    ranks(2)(start_from_rank_0_in_channels_last)
