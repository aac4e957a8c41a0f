"""Flat buffers and hooks do not show through: the model behaves as under a stock optimizer."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from data_parallel import ALL, BOTH, SGD, assert_equal, loss_of, our_step, pair
from torch import nn, optim

from train_dgc import DGCOptimizer
from train_oss import ShardedOptimizer


def saved_size(value):
    torch.save(value, file := io.BytesIO())
    return file.tell()


def saving(cls, folder):
    import safetensors.torch

    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 2))
    before = saved_size(model[1].state_dict())
    optimizer = cls(model, optim.SGD, lr=0.1)
    model(torch.ones(300)).sum().backward()
    optimizer.step()
    assert saved_size(model[1].state_dict()) == before
    safetensors.torch.save_model(model, path := f"{folder}/{dist.get_rank()}")
    torch.testing.assert_close(safetensors.torch.load_file(path), dict(model.state_dict()))


@ALL
def test_a_layer_is_saved_alone_and_safetensors_takes_the_model(ranks, tmp_path, cls):
    pytest.importorskip("safetensors")
    ranks(2)(saving, cls, tmp_path)


def copies(cls):
    model, optimizer, _, _ = pair(cls)
    if cls is ShardedOptimizer:
        optimizer.overlap_forward(model)
    our_step(model, optimizer, 0)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for twin in torch.load(file, weights_only=False), copy.deepcopy(model):
        assert_equal(twin, model)
        if dist.get_rank() == 0:  # with a live hook this would wait for the other rank
            loss_of(twin, 0, 0).backward()
    optimizer.close()


@ALL
def test_the_model_can_be_pickled_and_copied(ranks, cls):
    ranks(2)(copies, cls)


def moved_weights(cls):
    """As weight clipping does by assignment, and an RNN by `flatten_parameters()`."""
    model, optimizer, _, _ = pair(cls)
    twin, undisturbed, _, _ = pair(cls)
    for step in range(3):
        model.head.weight.data = model.head.weight.data.clamp(-0.1, 0.1)
        twin.head.weight.data.clamp_(-0.1, 0.1)
        our_step(model, optimizer, step)
        our_step(twin, undisturbed, step)
    assert_equal(model, twin)


@ALL
def test_weights_that_were_assigned_anew_go_on_training(ranks, cls):
    ranks(2)(moved_weights, cls)


def cast_weights(cls):
    model, optimizer, _, _ = pair(cls)
    model.float()
    with pytest.raises(RuntimeError, match="cast"):
        optimizer.step()


@pytest.mark.parametrize("cls", [ShardedOptimizer, DGCOptimizer])
def test_weights_that_were_cast_are_refused(ranks, cls):
    ranks(2)(cast_weights, cls)


def mixed_dtypes(cls):
    def run(make, ranks):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2).double())
        optimizer = make(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            inputs = torch.tensor([[step, rank, 1.0] for rank in ranks])
            model[1](model[0](inputs).tanh().double()).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    ours = run(lambda params: cls(params, optim.SGD, **SGD[1]), [dist.get_rank()])
    torch.testing.assert_close(ours, run(lambda p: optim.SGD(p, **SGD[1]), range(3)), atol=1e-6, rtol=0)
    with pytest.raises(ValueError, match="not the dtypes .*torch.float64"):
        DGCOptimizer(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2).double()))


@BOTH
def test_mixed_dtypes_train_or_are_refused_by_name(ranks, cls):
    ranks(3)(mixed_dtypes, cls)


def clipping_freed_gradients(bias):
    model = nn.Sequential(nn.Linear(3, 5, bias), nn.Linear(5, 2, bias))
    optimizer = ShardedOptimizer(model, optim.SGD, lr=0.1, free_gradients=True)
    model(torch.ones(3)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    with pytest.raises(RuntimeError, match="max_grad_norm="):
        optimizer.step()


@pytest.mark.parametrize("bias", [False, True])
def test_stock_clipping_of_freed_gradients_is_refused(ranks, bias):
    ranks(2)(clipping_freed_gradients, bias)
