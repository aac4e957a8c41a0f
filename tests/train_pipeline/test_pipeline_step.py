"""The pipeline owns the step: it clears, skips and steps, and refuses what the stages disagree on."""

import copy

import pytest
import torch
import torch.distributed as dist
from pipelines import EVERY_SCHEDULE, noisy, rows
from references import small_net, whole_batches
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler

from train_pipeline import Pipeline


def assert_stage_equals(pipe, weights, tolerance=0.0):
    own = pipe.module.state_dict()
    torch.testing.assert_close(dict(own), {key: weights[key] for key in own}, atol=tolerance, rtol=0)


def bad_step_then_good(schedule):
    pipe = Pipeline(noisy(), None, micro_batches=2, schedule=schedule, balance=[3, 4])
    optimizer = torch.optim.SGD(pipe.parameters(), 0.1, weight_decay=0.1)
    before, (inputs, targets) = copy.deepcopy(pipe.module.state_dict()), rows(8)
    pipe.train_step(inputs.index_fill(0, torch.tensor(3), torch.nan), targets, cross_entropy, optimizer)
    assert pipe.step_skipped
    assert_stage_equals(pipe, before)
    pipe.train_step(inputs, targets, cross_entropy, optimizer)
    assert not pipe.step_skipped
    assert not any(torch.equal(param, before[name]) for name, param in pipe.module.named_parameters())


@EVERY_SCHEDULE
def test_a_skipped_step_leaves_no_trace_and_the_next_is_taken(ranks, schedule):
    ranks(2)(bad_step_then_good, schedule)


def other_habits():
    """A second optimizer, a hook that edits the gradients, and calls that are left over from another loop."""
    model, reference = small_net(), small_net()
    pipe = Pipeline(model, None, micro_batches=3, balance=[3, 4])
    made = []
    for net in pipe, reference:
        matrices, vectors = ([p for p in net.parameters() if p.dim() == dim] for dim in (2, 1))
        made.append((torch.optim.SGD(matrices, 0.1, 0.9), torch.optim.Adam(vectors, 0.01)))
        made[-1][0].register_step_pre_hook(lambda *_, own=matrices: nn.utils.clip_grad_value_(own, 0.01))
    (ours, our_second), theirs = made
    for inputs, targets in whole_batches(steps=3):
        pipe.train_step(inputs, targets, cross_entropy, ours)
        our_second.step()
        assert all(param.grad is None for param in ours.param_groups[0]["params"])  # so no second step
        reference.zero_grad()
        cross_entropy(reference(inputs), targets).backward()
        for optimizer in theirs:
            optimizer.step()
    assert_stage_equals(pipe, reference.state_dict(), 1e-10)


def test_a_second_optimizer_and_a_step_hook_get_the_finished_gradients(ranks):
    ranks(2)(other_habits)


def other_batches(stages, kind):
    pipe = Pipeline(small_net(), None, micro_batches=2, stages=stages, balance=[3, 4])
    optimizer = torch.optim.SGD(pipe.parameters(), 0.1)
    batches = [(x, y if kind == "labels" else nn.functional.one_hot(y).double()) for x, y in whole_batches()]
    for inputs, targets in batches[:3]:
        pipe.train_step(inputs, targets, cross_entropy, optimizer)
    before, (inputs, targets) = copy.deepcopy(pipe.module.state_dict()), batches[3]
    if dist.get_rank() == dist.get_world_size() - 1:
        targets = targets.roll(1, 0)  # the same labels, in another order
    with pytest.raises(ValueError, match="other targets than the last"):
        pipe.train_step(inputs, targets, cross_entropy, optimizer)
    assert_stage_equals(pipe, before)


@pytest.mark.parametrize("kind", ["labels", "probabilities"])
@pytest.mark.parametrize("size", [2, 4])
def test_stages_with_different_batches_are_refused_at_any_step(ranks, size, kind):
    ranks(size)(other_batches, 2, kind)


SCHEDULERS = {
    "cosine to a floor": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4, 1e-3),
    "warm-up from 0": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 4),
    "last stage alone": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 1 - dist.get_rank() / 2),
    "each its own": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9 - dist.get_rank() / 2),
}


def scheduled(name, rates):
    """The step at which the rates are refused, if they are."""
    pipe = Pipeline(small_net(), None, balance=[3, 4])
    optimizer = torch.optim.SGD(pipe.parameters(), rates[pipe.stage])
    scheduler = SCHEDULERS[name](optimizer)
    for step, batch in enumerate(whole_batches(steps=4)):
        try:
            pipe.train_step(*batch, cross_entropy, optimizer)
        except ValueError as error:
            assert "learning rates" in str(error)
            return step
        scheduler.step()


@pytest.mark.parametrize(("name", "rates", "refused_at"), [
    ("cosine to a floor", (0.1, 0.01), None), ("warm-up from 0", (0.1, 0.01), None),
    ("last stage alone", (0.1, 0.01), None), ("last stage alone", (0.1, 0.1), 1),
    ("each its own", (0.1, 0.1), 1),
])  # fmt: skip
def test_rates_that_start_equal_must_stay_equal(ranks, name, rates, refused_at):
    assert ranks(2)(scheduled, name, rates) == [refused_at] * 2


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def borrowing(where):
    first = nn.Linear(6, 6)
    head = Call(lambda x: x @ first.weight if where == "layer" else x)
    pipe = Pipeline(nn.Sequential(first, nn.Linear(6, 6), head), None, balance=[1, 2])

    def loss(outputs, targets):
        return cross_entropy(outputs, targets) + (first.weight.square().sum() if where == "loss" else 0)

    with pytest.raises(ValueError, match="a weight of another stage"):
        pipe.train_step(*rows(8), loss, torch.optim.SGD(pipe.parameters()))


@pytest.mark.parametrize("where", ["loss", "layer"])
def test_the_use_of_another_stages_weight_is_refused(ranks, where):
    ranks(2)(borrowing, where)


def large_half_gradients():
    pipe = Pipeline(nn.Sequential(nn.Identity(), nn.Linear(64, 64).half()), None, balance=[1, 1])
    inputs, optimizer = torch.ones(8, 64).half(), torch.optim.SGD(pipe.parameters(), 1e-6)
    pipe.train_step(inputs, inputs, lambda outputs, _: (2000 * outputs.float().sum(1).mean(), 64), optimizer)
    return pipe.step_skipped


def test_a_norm_beyond_float16_is_no_overflow(ranks):
    assert ranks(2)(large_half_gradients) == [False, False]
