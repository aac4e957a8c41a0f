"""Optimizers that are not torch's element-wise ones, under the wrappers and on their own."""

import copy
import functools

import other_rules
import pytest
import torch
import torch.distributed as dist
from data_parallel import BOTH, SGD, Net, assert_equal, loss_of, our_step, pair, plain_step
from jobs import assert_same
from torch import nn, optim

from train_ddp import AllReduceOptimizer
from train_oss import ShardedOptimizer

RULES = {
    "muon": (other_rules.MuonAndAdamW, {"lr": 0.02}),
    "adafactor": (optim.Adafactor, {"lr": 0.02}),
    "size": (other_rules.DependsOnSize, SGD[1]),
    "counts": (other_rules.CountsInItsGroup, {"lr": 0.1}),
    "saves": (other_rules.SavesMore, SGD[1]),
}
EVERY_RULE = pytest.mark.parametrize("rule", RULES)


def follows(cls, rule, collectives=False, device="cpu", **options):
    model, optimizer, reference, plain = pair(cls, RULES[rule], device, max_grad_norm=0.05, **options)
    optimizer.loss_scale = 64.0
    if collectives:
        optimizer._use_sends = False
    schedulers = [optim.lr_scheduler.StepLR(each, 2, 0.5) for each in (optimizer, plain)]
    for step in range(5):
        our_step(model, optimizer, step, pieces=2)
        assert plain_step(reference, plain, step, pieces=2, clip=0.05) > 0.05
        for scheduler in schedulers:
            scheduler.step()
    assert_equal(model, reference)
    state, expected = optimizer.state_dict(), plain.state_dict()
    if dist.get_rank() == 0:
        torch.testing.assert_close(state.pop("state"), expected.pop("state"), check_device=False)
        assert state == expected


@BOTH
@EVERY_RULE
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_equals_one_process(ranks, cls, rule, size):
    ranks(size)(follows, cls, rule)


def test_the_collectives_for_nccl(ranks):
    ranks(3)(follows, ShardedOptimizer, "muon", collectives=True)


@pytest.mark.standin
def test_whole_tensors_on_the_stand_in(ranks):
    ranks(3, "standin")(follows, ShardedOptimizer, "size", device="standin")


def run(cls, rule, steps, saved=None):
    """Each rank takes the whole batch, so that the world size makes no difference."""
    model, optimizer, _, _ = pair(cls, RULES[rule])
    if saved:
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(
            {} if cls is ShardedOptimizer and dist.get_rank() else copy.deepcopy(saved[1])
        )
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, 0).backward()
        optimizer.step()
    return model.state_dict(), optimizer.state_dict()


@EVERY_RULE
def test_the_state_resumes_bit_for_bit_at_any_size_and_under_ddp(ranks, rule):
    saved = None
    for cls, size, steps in (
        (ShardedOptimizer, 4, [0, 1]),
        (ShardedOptimizer, 2, [2]),
        (AllReduceOptimizer, 2, [3]),
        (ShardedOptimizer, 4, [4, 5]),
    ):
        saved = ranks(size)(run, cls, rule, steps, saved)[0]
    assert_same(saved[0], ranks(2)(run, ShardedOptimizer, rule, range(6))[0][0])


def two_optimizers(cls):
    """Muon takes matrices alone, so people give the other weights to a second optimizer."""
    model, reference = Net(), Net()

    def both(net, make):
        params = [param for param in net.parameters() if param.requires_grad]
        matrices, others = ([p for p in params if (p.dim() == 2) == wanted] for wanted in (True, False))
        return make(matrices, optim.Muon), make(others, optim.AdamW)

    ours, plain = both(model, cls), both(reference, lambda params, rule: rule(params))
    size = dist.get_world_size()
    for step in range(3):
        loss_of(model, step, dist.get_rank()).backward()
        (sum(loss_of(reference, step, rank) for rank in range(size)) / size).backward()
        for optimizer in *ours, *plain:
            optimizer.step()
            optimizer.zero_grad()
    assert_equal(model, reference)


@BOTH
def test_muon_and_adamw_as_two_optimizers(ranks, cls):
    ranks(3)(two_optimizers, cls)


def modes(cls):
    model, optimizer, reference, plain = pair(cls, (other_rules.Averages, SGD[1]))
    for step in range(4):
        our_step(model, optimizer, step)
        plain_step(reference, plain, step)
        for mode in ("eval", "train") if step == 2 else ():
            before = model.head.weight.clone()
            for each in optimizer, plain:
                getattr(each, mode)()
            assert not torch.equal(before, model.head.weight)
            assert_equal(model, reference)
    assert_equal(model, reference)
    assert not hasattr(pair(cls)[1], "eval")


@BOTH
def test_train_and_eval_reach_the_inner_optimizer(ranks, cls):
    ranks(3)(modes, cls)


def shares():
    params, sent = [nn.Parameter(torch.ones(rows, 200)) for rows in (300, 100, 100, 50, 50) * 3], []
    for cls in AllReduceOptimizer, ShardedOptimizer:
        optimizer = cls(params, other_rules.DependsOnSize, lr=0.1, momentum=0.9)
        optimizer.zero_grad()
        sum(param.sum() for param in params).backward()
        optimizer.step()
        optimizer.close()
        sent.append(optimizer.bytes_sent)
    return sum(state["momentum_buffer"].numel() for state in optimizer.state.values()), *sent


def test_each_rank_holds_its_share_of_the_state_and_sends_what_ddp_does(ranks):
    for held, ddp, sharded in ranks(3)(shares):
        assert held == 600 * 200 and sharded == pytest.approx(ddp, rel=0.001)


def half_weights():
    params = nn.ParameterList([torch.ones(3, 4, dtype=torch.bfloat16) for _ in range(3)])
    make = functools.partial(
        ShardedOptimizer, params, other_rules.CountsInItsGroup, master_weights=True, lr=2**-12
    )
    optimizer = make()
    for step in range(68):
        if step == 30:
            state = optimizer.state_dict()
            optimizer.close()
            (optimizer := make()).load_state_dict(state)
        optimizer.zero_grad()
        sum(param.sum() for param in params).backward()
        optimizer.step()
    assert all(param.dtype == torch.bfloat16 and (param == 1 - 2**-6).all() for param in params)


def test_whole_tensors_have_masters_too(ranks):
    ranks(2)(half_weights)


def refusals():
    with pytest.raises(ValueError, match="ClipsByAllTensors needs all tensors at once"):
        ShardedOptimizer(Net(), other_rules.ClipsByAllTensors)
    with pytest.raises(ValueError, match="LBFGS"):
        AllReduceOptimizer(Net(), optim.LBFGS)
    for rule in optim.LBFGS, other_rules.Uphill, other_rules.CannotBeTried:
        model, state = Net(), torch.get_rng_state()
        with pytest.raises(ValueError, match=f"{rule.__name__} failed a trial step.*no closure"):
            ShardedOptimizer(model, rule)
        assert torch.equal(state, torch.get_rng_state())


def test_a_rule_over_all_tensors_or_that_cannot_be_tried_is_refused_by_name(ranks):
    ranks(2)(refusals)


def rule_with_a_closure():
    model, optimizer, reference, plain = pair(AllReduceOptimizer, (other_rules.Uphill, SGD[1]))
    optimizer.loss_scale = 8.0
    for step in range(3):
        for net, stepper, slices in (model, optimizer, [dist.get_rank()]), (reference, plain, range(3)):

            def closure(net=net, stepper=stepper, slices=slices, step=step):
                stepper.zero_grad()
                loss = sum(loss_of(net, step, rank) for rank in slices) / len(slices)
                (loss * getattr(stepper, "loss_scale", 1)).backward()

            stepper.step(closure)
    assert_equal(model, reference)


def test_a_rule_that_calls_the_closure_itself_equals_one_process(ranks):
    ranks(3)(rule_with_a_closure)
