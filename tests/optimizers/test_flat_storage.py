"""Flat buffers and hooks do not show through: the model behaves as under a stock optimizer."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from data_parallel import ALL, BOTH, EXACT, SGD, Net, assert_equal, loss_of, our_step, pair, plain_step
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
    with pytest.raises(ValueError, match="needs float32 .*torch.float64"):
        DGCOptimizer(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2).double()))


@BOTH
def test_mixed_dtypes_train_or_are_refused_by_name(ranks, cls):
    ranks(3)(mixed_dtypes, cls)


def channels_last_afterwards(cls):
    """The optimizer has laid the kernel out in the usual order."""
    model, reference = (Net().to(memory_format=torch.contiguous_format) for _ in range(2))
    optimizer = cls(model, optim.SGD, **SGD[1], **EXACT.get(cls, {}))
    plain = optim.SGD(reference.parameters(), **SGD[1])
    model.to(memory_format=torch.channels_last)
    for step in range(3):
        our_step(model, optimizer, step)
        plain_step(reference, plain, step)
    assert_equal(model, reference)


@ALL
def test_a_change_of_memory_format_after_the_constructor(ranks, cls):
    ranks(2)(channels_last_afterwards, cls)


def tied_through_data(cls):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = cls(model, optim.SGD, lr=0.1)
    model[1].weight.data = model[0].weight.data.T
    for action in optimizer.step, lambda: cls(model, optim.SGD, lr=0.1):
        with pytest.raises(ValueError, match="tied through `.data`"):
            action()


@pytest.mark.parametrize("cls", [ShardedOptimizer, DGCOptimizer])
def test_weights_that_are_tied_through_data_are_refused(ranks, cls):
    ranks(2)(tied_through_data, cls)


def wrong_arguments(cls):
    with pytest.raises(TypeError, match="should be an iterable"):
        cls(nn.Parameter(torch.ones(2, 2)), optim.SGD)
    with pytest.raises(ValueError, match="parameters that require a gradient"):
        cls(nn.Linear(2, 2).requires_grad_(False), optim.SGD)


@pytest.mark.parametrize("cls", [ShardedOptimizer, DGCOptimizer])
def test_a_bare_tensor_and_a_frozen_model_get_true_messages(ranks, cls):
    ranks(1)(wrong_arguments, cls)


def float64_by_default(cls):
    torch.set_default_dtype(torch.float64)
    try:
        model, optimizer, _, _ = pair(cls)
        twin, unscaled, _, _ = pair(cls)
        optimizer.loss_scale = 64.0
        for step in range(2):
            our_step(model, optimizer, step)
            our_step(twin, unscaled, step)
        assert_equal(model, twin)
    finally:
        torch.set_default_dtype(torch.float32)


@ALL
def test_a_loss_scale_when_the_default_dtype_is_float64(ranks, cls):
    ranks(2)(float64_by_default, cls)
