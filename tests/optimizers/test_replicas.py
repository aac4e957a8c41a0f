"""Replicas start alike and stay alike, or every rank is told why not."""

import gc
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from data_parallel import ALL, BOTH, EXACT, Net, assert_equal, loss_of, pair
from references import dense_weights, small_net, whole_batches
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from train_dgc import DGCOptimizer


def with_buffers(seed):
    model = Net(seed)
    model.register_buffer("projection", torch.randn(3, 4).T)
    model.register_buffer("codes", torch.randint(99, (5,), dtype=torch.int16))
    model.register_buffer("mask", torch.rand(9) > 0.5, persistent=False)
    return model


def start_alike(cls, as_params):
    model, first = with_buffers(dist.get_rank()), with_buffers(0)
    if as_params:
        cls(model, optim.SGD, lr=0.1)
    else:
        cls(model.head.parameters(), optim.SGD, model=model, lr=0.1)
    assert_equal(model, first)
    assert torch.equal(model.mask, first.mask)


@ALL
@pytest.mark.parametrize("as_params", [False, True])
def test_all_of_a_model_starts_from_rank_0s(ranks, cls, as_params):
    ranks(3)(start_alike, cls, as_params)


def own_rate(cls, dtype):
    model = small_net().to(dtype)
    optimizer = cls(model, optim.SGD, lr=0.1)
    batches = [(inputs.to(dtype), targets) for inputs, targets in whole_batches()]
    dense_weights(model, batches[:2], optimizer)
    optimizer.param_groups[0]["lr"] = 0.05 if dist.get_rank() == 2 else 0.1
    with pytest.raises(RuntimeError, match="drifted apart.*same learning rate"):
        dense_weights(model, batches[2:4], optimizer)


@ALL
def test_a_rate_of_one_ranks_own_is_an_error_on_all_within_two_steps(ranks, cls):
    ranks(3)(own_rate, cls, torch.float32)


@BOTH
def test_drift_is_seen_through_half_precision_messages(ranks, cls):
    ranks(3)(own_rate, cls, torch.bfloat16)


def edited_weights(cls):
    """`max_norm` rescales the rows that this rank looks up."""
    table = nn.Embedding(100, 8, max_norm=1.0)
    optimizer = cls(table, optim.SGD, lr=1e-3)
    with pytest.raises(RuntimeError, match="drifted apart"):
        for _ in range(2):
            optimizer.zero_grad()
            table(torch.tensor([dist.get_rank()])).sum().backward()
            optimizer.step()


@ALL
def test_an_edit_of_one_row_on_one_rank_is_an_error(ranks, cls):
    ranks(2)(edited_weights, cls)


def weight_noise(cls, by_assignment):
    """Each rank takes its gradient at weights of its own, and puts them back before the step."""
    model, optimizer, reference, plain = pair(cls, **EXACT.get(cls, {}))

    def noisy_backward(net, step, rank, share):
        before = {param: param.detach().clone() for param in net.parameters()}
        for param in net.parameters():
            param.data.add_(0.1 * (rank + 1))
        (loss_of(net, step, rank) * share).backward()
        for param, value in before.items():
            param.data = value if by_assignment else param.data.copy_(value)

    for step in range(4):
        optimizer.zero_grad()
        noisy_backward(model, step, dist.get_rank(), 1)
        optimizer.step()
        plain.zero_grad()
        for rank in range(2):
            noisy_backward(reference, step, rank, 0.5)
        plain.step()
    assert_equal(model, reference)


@ALL
@pytest.mark.parametrize("by_assignment", [False, True])
def test_weights_that_differ_only_during_backward_are_no_drift(ranks, cls, by_assignment):
    ranks(2)(weight_noise, cls, by_assignment)


def rounding(cls):
    model = small_net().float()
    optimizer = cls(model, optim.SGD, lr=0.1)
    for param in model.parameters() if dist.get_rank() else []:
        param.data.copy_(param.nextafter(torch.ones_like(param)))
    dense_weights(model, [(inputs.float(), targets) for inputs, targets in whole_batches()], optimizer)
    assert not optimizer.step_skipped


@ALL
def test_machines_that_round_differently_get_no_error(ranks, cls):
    ranks(2)(rounding, cls)


def uneven_data(cls):
    """The recipe in docs/ddp.md. Rank 0 has three batches, and rank 1 has one, partly padded."""
    model, reference, data = small_net(), small_net(), whole_batches(steps=4)
    data[3][1][:11] = -100
    optimizer = cls(
        model, optim.SGD, lr=0.1, momentum=0.9, **{"compress_ratio": 1} if cls is DGCOptimizer else {}
    )
    batches = iter(data[3:] if dist.get_rank() else data[:3])
    while True:
        inputs, targets = next(batches, (None, None))
        count = 0 if targets is None else (targets != -100).sum().item()
        total = torch.tensor(count)
        dist.all_reduce(total)
        if total == 0:
            break
        optimizer.zero_grad()
        if count:
            (cross_entropy(model(inputs), targets) * count * dist.get_world_size() / total).backward()
        optimizer.step()
    joined = [torch.cat(both) for both in zip(data[0], data[3], strict=True)]
    dense_weights(reference, [joined, *data[1:3]], optim.SGD(reference.parameters(), 0.1, 0.9))
    assert_equal(model, reference)


@ALL
def test_the_recipe_for_uneven_data_equals_one_process(ranks, cls):
    ranks(2)(uneven_data, cls)


def a_rank_stops(cls):
    model = small_net()
    optimizer = cls(model, optim.SGD, lr=0.1, group=dist.new_group(timeout=timedelta(seconds=2)))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out|Application timeout"):
            dense_weights(model, whole_batches(), optimizer)
    dist.barrier()


@ALL
def test_a_rank_that_stops_early_ends_the_others_at_the_timeout(ranks, cls):
    ranks(2)(a_rank_stops, cls)


def layer_drop(cls):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    optimizer = cls(model, optim.SGD, lr=0.1, group=dist.new_group(timeout=timedelta(seconds=2)))
    with pytest.raises(
        RuntimeError, match="Timed out|Connection closed|Application timeout|as many backwards"
    ):
        for _ in range(3):
            optimizer.zero_grad()
            values = torch.ones(3, requires_grad=True)
            for layer in model[dist.get_rank() :]:
                values = checkpoint(layer, values, use_reentrant=True)
            values.sum().backward()
            optimizer.step()
    dist.barrier()


@BOTH
def test_ranks_that_drop_other_reentrant_layers_end_with_an_error(ranks, cls):
    ranks(2)(layer_drop, cls)


def wrapped(cls, as_views):
    model = small_net()
    optimizer = cls(model, optim.SGD, lr=0.1)
    wrapper = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_views)
    with pytest.raises(RuntimeError, match="wrapped in DistributedDataParallel|expected DDP bucket view"):
        dense_weights(wrapper, whole_batches(steps=1), optimizer)
    assert_equal(model, small_net())
    optimizer.close()
    gc.collect()


@ALL
@pytest.mark.parametrize("as_views", [False, True])
def test_a_trainer_that_also_wraps_the_model_is_told_so(ranks, cls, as_views):
    ranks(2)(wrapped, cls, as_views)
