"""The three optimizers in loops that are not the usual one."""

import gc
import warnings
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from data_parallel import ALL, BOTH, EXACT, SGD, assert_equal, loss_of, our_step, pair, plain_step
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from train_ddp import AllReduceOptimizer
from train_dgc import DGCOptimizer
from train_oss import ShardedOptimizer


def unusual_loops(cls):
    options = {"compress_ratio": 1} if cls is DGCOptimizer else {}
    model, optimizer, reference, plain = pair(cls, **options)
    rank = dist.get_rank()
    for owner in optimizer, model:  # zeroed without a step
        loss_of(model, 8, rank).backward()
        owner.zero_grad()
    for piece in range(2):  # twice without no_sync
        loss_of(model, 0, rank, piece).backward()
    optimizer.step()
    plain_step(reference, plain, 0, pieces=2)

    def closure():
        model.zero_grad()
        (loss := loss_of(model, 1, rank)).backward()
        return loss

    expected = loss_of(model, 1, rank)
    assert optimizer.step(closure) == expected
    plain_step(reference, plain, 1)
    optimizer.zero_grad()
    with optimizer.no_sync():  # no backward communicates
        loss_of(model, 2, rank).backward()
    optimizer.step()
    plain_step(reference, plain, 2)
    for net, stepper in (model, optimizer), (reference, plain):  # one rank has no backward at all
        stepper.zero_grad(set_to_none=False)
        if net is reference or rank == 0:
            (loss_of(net, 3, 0) / (dist.get_world_size() if net is reference else 1)).backward()
        stepper.step()
    assert_equal(model, reference)


@ALL
def test_unusual_loops(ranks, cls):
    ranks(3)(unusual_loops, cls)


EDITS = {
    "in place": lambda param: param.grad.clamp_(-0.01, 0.01),
    "through data": lambda param: param.grad.data.clamp_(-0.01, 0.01),
    "assigned to data": lambda param: setattr(param.grad, "data", param.grad.data.clamp(-0.01, 0.01)),
    "replaced": lambda param: setattr(param, "grad", param.grad.clamp(-0.01, 0.01)),
    "added to": lambda param: param.grad.add_(0.01),
}


def edited_gradients(cls, edit):
    model, optimizer, reference, plain = pair(cls, **EXACT.get(cls, {}))
    with (
        pytest.raises(RuntimeError, match="cannot be read or edited")
        if cls is ShardedOptimizer
        else nullcontext()
    ):
        loss_of(model, 0, dist.get_rank()).backward()
        EDITS[edit](model.head.weight)
        optimizer.step()
        if cls is DGCOptimizer:  # each rank edits its own gradient
            own = []
            for rank in range(2):
                reference.zero_grad()
                loss_of(reference, 0, rank).backward()
                EDITS[edit](reference.head.weight)
                own.append(reference.head.weight.grad)
            reference.zero_grad()
        (sum(loss_of(reference, 0, rank) for rank in range(2)) / 2).backward()
        EDITS[edit](reference.head.weight)
        if cls is DGCOptimizer:
            reference.head.weight.grad = sum(own) / 2
        plain.step()
    optimizer.close()
    assert_equal(model, reference)


@ALL
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_a_gradient_acts_on_the_mean_or_the_ranks_own_or_is_refused(ranks, cls, edit):
    ranks(2)(edited_gradients, cls, edit)


def second_order(cls):
    model, optimizer, _, _ = pair(cls)
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match="create_graph"):
        warnings.simplefilter("ignore")  # torch's own advice against it
        loss_of(model, 0, dist.get_rank()).backward(create_graph=True)


@ALL
def test_a_backward_that_makes_a_graph_is_refused(ranks, cls):
    ranks(2)(second_order, cls)


def changing_parameters(cls):
    model, optimizer, reference, plain = pair(cls)
    for net in model, reference:
        net.frozen.requires_grad_()
    with nullcontext() if cls is AllReduceOptimizer else pytest.raises(RuntimeError, match="unfrozen"):
        our_step(model, optimizer, 0)
        plain_step(reference, plain, 0)
        assert_equal(model, reference)
    extra = nn.Parameter(torch.full((3,), float(dist.get_rank())))
    with nullcontext() if cls is AllReduceOptimizer else pytest.raises(RuntimeError, match="build a new"):
        optimizer.add_param_group({"params": [extra], "weight_decay": 0})
        optimizer.zero_grad()
        (extra.sum() * dist.get_rank()).backward()
        optimizer.step()
        torch.testing.assert_close(extra.detach(), torch.full((3,), -0.05))
    table = nn.Embedding(4, 4, sparse=True)
    optimizer = cls(table.parameters(), optim.SGD, lr=0.1)
    with pytest.raises(RuntimeError, match="(?i)sparse"):
        table(torch.tensor([1])).sum().backward()
        optimizer.step()


@ALL
def test_thawed_added_and_sparse_parameters(ranks, cls):
    ranks(2)(changing_parameters, cls)


def adversaries(cls):
    def play(make, ranks):
        torch.manual_seed(0)
        maker, critic = (nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double() for _ in range(2))
        players = [(make(critic.parameters()), 1), (make(maker.parameters()), -1)]
        for step in range(3):
            for optimizer, sign in players:
                optimizer.zero_grad()
                noise = torch.tensor([[step, rank, 1.0] for rank in ranks]).double()
                (sign * critic(maker(noise)).mean()).backward()
                optimizer.step()
        return nn.Sequential(maker, critic)

    options = SGD[1] | ({"compress_ratio": 1} if cls is DGCOptimizer else {})
    ours = play(lambda params: cls(params, optim.SGD, **options), [dist.get_rank()])
    assert_equal(ours, play(lambda params: optim.SGD(params, **SGD[1]), range(dist.get_world_size())))


@ALL
def test_two_optimizers_share_a_loop(ranks, cls):
    ranks(2)(adversaries, cls)


def reentrant_checkpoints(cls):
    def run(make, ranks):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))).double()
        optimizer, x = (make(model.parameters()), torch.tensor([[r + 1.0] * 8 for r in ranks]).double())
        checkpoint(model[1:], model[0](x), use_reentrant=True).mean().backward()
        optimizer.step()
        return model

    ours = run(lambda params: cls(params, optim.SGD, lr=0.1), [dist.get_rank()])
    assert_equal(ours, run(lambda params: optim.SGD(params, lr=0.1), range(2)))


@BOTH
def test_reentrant_checkpoints(ranks, cls):
    ranks(2)(reentrant_checkpoints, cls)


def lifetime_and_buffers(cls):
    model, optimizer, _, _ = pair(cls)
    norm = nn.BatchNorm1d(2)
    norm.running_mean.fill_(dist.get_rank())
    optimizer.sync_buffers(norm)
    assert norm.running_mean.tolist() == [0.5, 0.5]
    alive = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert alive() is None
    if dist.get_rank() == 0:  # with a live hook this would wait for the other rank
        loss_of(model, 0, 0).backward()


@ALL
def test_hooks_are_weak_and_buffers_average(ranks, cls):
    ranks(2)(lifetime_and_buffers, cls)


def subgroup(cls):
    group = dist.new_group([1, 2])
    if dist.get_rank():
        weight = nn.Parameter(torch.full((2, 2), float(dist.get_rank())))
        options = {"compress_ratio": 0.99, "dense_below": 0, "value_bits": 32} if cls is DGCOptimizer else {}
        optimizer = cls([weight], optim.SGD, lr=1.0, group=group, **options)
        (weight.sum() * dist.get_rank()).backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        assert weight.tolist() == [[-0.5] * 2] * 2


@ALL
def test_a_group_without_rank_0(ranks, cls):
    ranks(3)(subgroup, cls)
