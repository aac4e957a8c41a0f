"""What ZeRO-1 alone does: equal shards, and gradients that it takes and frees."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from data_parallel import assert_equal, equivalence, loss_of, pair
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import train_oss
from fourways.job.memory import Tensors
from train_ddp import AllReduceOptimizer
from train_oss import ShardedOptimizer


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_collectives_for_nccl(ranks, size):
    ranks(size)(equivalence, ShardedOptimizer, "sgd", native=True)


def peaks():
    """In units of the weights: the constructor's peak, and a step's. Each of the 40 overfills a bucket."""
    mock.patch.object(train_oss, "BUCKET_BYTES", {"cpu": 1 << 14}).start()
    mock.patch.object(train_oss, "BYTES_IN_FLIGHT", 1 << 17).start()
    found = {}
    for cls in AllReduceOptimizer, ShardedOptimizer:
        model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(40)))
        with Tensors(model.parameters()) as counter:
            optimizer = cls(model, optim.SGD)
            built = counter.peak
            model(torch.ones(128)).sum().backward()
            optimizer.step()
        found[cls.__name__] = [peak / (40 << 16) for peak in (built, counter.peak)]
    return found


def test_it_needs_less_memory_than_ddp_and_never_a_second_copy_of_the_model(ranks):
    for found in ranks(4)(peaks):
        (built, stepping), (_, ddp) = found["ShardedOptimizer"], found["AllReduceOptimizer"]
        assert built < 1.1 and stepping < 1.45 and ddp >= 2


def taken_gradients():
    model, optimizer, _, _ = pair(ShardedOptimizer)
    with optimizer.no_sync():
        loss_of(model, 0, dist.get_rank()).backward()
    assert model.head.weight.grad.norm() > 0  # nothing has been sent, so this is the rank's own
    loss_of(model, 1, dist.get_rank()).backward()
    grad = model.head.weight.grad
    for use in grad.sum, grad.clone, grad.abs, lambda: grad.norm(1), lambda: grad.norm(dim=0):
        with pytest.raises(RuntimeError, match="cannot be read or edited"):
            use()
    with pytest.raises(RuntimeError, match="cannot be read or edited"):
        grad.mul_(torch.ones_like(model.head.weight))
    with optimizer.no_sync():
        loss_of(model, 2, dist.get_rank()).backward()
    with pytest.raises(RuntimeError, match="outside no_sync"):
        grad.norm()
    optimizer.close()


def test_a_sent_gradient_gives_only_its_norm_and_only_when_it_is_whole(ranks):
    ranks(2)(taken_gradients)


def shared_by_reentrant_checkpoints():
    def run(make, ranks):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).double()
        optimizer, values = make(model.parameters()), torch.tensor([[r + 1.0] * 8 for r in ranks]).double()
        for _ in range(2):
            values = checkpoint(model[0], values.requires_grad_(), use_reentrant=True)
        model[1](values).square().mean().backward()
        optimizer.step()
        return model

    ours = run(lambda params: ShardedOptimizer(params, optim.SGD, lr=0.1), [dist.get_rank()])
    assert_equal(ours, run(lambda params: optim.SGD(params, lr=0.1), range(2)))


def test_a_gradient_that_grows_after_it_was_sent_is_sent_again(ranks):
    ranks(2)(shared_by_reentrant_checkpoints)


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


def tensor_rates():
    model = torch.nn.Linear(4, 4)
    optimizer = ShardedOptimizer(model, torch.optim.SGD, lr=torch.tensor(0.1 + dist.get_rank()))
    with pytest.raises(RuntimeError, match="drifted"):
        for _ in range(2):
            model(torch.ones(4)).sum().backward()
            optimizer.step()


def test_rates_that_are_tensors_must_agree_too(ranks):
    ranks(2)(tensor_rates)
