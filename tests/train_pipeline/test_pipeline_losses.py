"""The pipeline weights micro-batches and replicas by what the loss divides by."""

import warnings

import pytest
import torch
from pipelines import EVERY_SCHEDULE, follow
from torch import nn
from torch.nn.functional import cross_entropy

from train_pipeline import Pipeline

WEIGHT = torch.linspace(0.2, 3, 9)


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 9)).double()


def tokens(padding=True):
    """No padding at first; then on one replica alone; then whole micro-batches and a replica of it."""
    batches = []
    for step, lengths in enumerate([[6] * 12, [6] * 8 + [2, 3, 4, 5], [0] * 6 + [2, 6, 0, 0, 3, 5]]):
        inputs, targets = torch.randint(9, (2, 12, 6), generator=torch.Generator().manual_seed(step))
        padded = torch.arange(6) >= torch.tensor(lengths)[:, None]
        batches.append((inputs, targets.masked_fill(padded & padding, -100)))
    return batches


def each(outputs, targets):
    return cross_entropy(outputs.transpose(1, 2), targets, reduction="none")


def by_token(outputs, targets):
    return cross_entropy(outputs.flatten(0, 1), targets.flatten())


def by_hand(outputs, targets):
    return each(outputs, targets).sum() / (targets != -100).sum()


def shifted(outputs, targets):
    return by_token(outputs[:, :-1], targets[:, 1:])


def by_position(outputs, targets):
    return each(outputs, targets).mean()


def by_sample(outputs, targets):
    return (each(outputs, targets).sum(1) / (targets != -100).sum(1).clamp(min=1)).mean()


def class_weights(outputs, targets):
    return cross_entropy(outputs.transpose(1, 2), targets, WEIGHT.to(outputs))


def counted(outputs, targets):
    return class_weights(outputs, targets), WEIGHT.to(outputs)[targets[targets != -100]].sum()


def counted_by_hand(outputs, targets):
    return by_hand(outputs, targets), int((targets != -100).sum())


def means(schedule, stages):
    options = {"schedule": schedule, "stages": stages, "balance": [[4], [2, 2], [1, 1, 2]][stages - 1]}
    for loss in by_token, by_hand, shifted, by_position, by_sample, counted, counted_by_hand:
        follow(model(), tokens(), loss, micro_batches=5, label=loss.__name__, **options)
    labels = [(inputs[:, 0], targets[:, 3]) for inputs, targets in tokens()]
    follow(model(), labels, cross_entropy, micro_batches=5, **options)
    named = [(inputs, {"ids": inputs, "labels": targets}) for inputs, targets in tokens()]
    follow(model(), named, lambda outputs, targets: by_token(outputs, targets["labels"]), **options)


@EVERY_SCHEDULE
@pytest.mark.parametrize(("size", "stages"), [(3, 3), (4, 2), (3, 1)])
def test_every_kind_of_mean_equals_one_process(ranks, schedule, size, stages):
    ranks(size)(means, schedule, stages)


def summed(outputs, targets):
    return cross_entropy(outputs.transpose(1, 2), targets, reduction="sum")


def other_index(outputs, targets):
    return cross_entropy(outputs.transpose(1, 2), targets, ignore_index=0)


def warnings_and_calls(loss, padding):
    pipe, calls = Pipeline(model(), None, micro_batches=2, balance=[2, 2]), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in tokens(padding)[:2] * 2:
            pipe.train_step(*batch, lambda *pair: calls.append(1) or loss(*pair))
    return [str(warning.message) for warning in caught], len(calls)


@pytest.mark.parametrize(
    ("loss", "padding"),
    [(class_weights, False), (class_weights, True), (summed, False), (other_index, False)],
)
def test_any_other_loss_gets_one_warning(ranks, loss, padding):
    (first, _), ((message,), _) = ranks(2)(warnings_and_calls, loss, padding)
    assert not first and "return (mean, count)" in message


@pytest.mark.parametrize(("loss", "padding"), [(by_token, False), (counted, True)])
def test_a_loss_that_gives_no_cause_is_called_once_a_micro_batch(ranks, loss, padding):
    assert ranks(2)(warnings_and_calls, loss, padding)[1] == ([], 8)


def from_one_factory():
    pipe, (inputs, targets) = Pipeline(model(), None, micro_batches=3, balance=[2, 2]), tokens()[1]
    for loss in by_token, by_position, shifted, by_token:
        found = pipe.train_step(inputs, targets, lambda *pair, loss=loss: loss(*pair))
        assert found.item() == pytest.approx(loss(model()(inputs), targets).item()), loss.__name__


def test_each_closure_of_one_function_is_weighted_by_its_own_rule(ranks):
    ranks(2)(from_one_factory)


def learnt_temperature(schedule):
    ours, theirs = (nn.Parameter(torch.linspace(1, 2, 9).double()) for _ in range(2))
    pipe, reference = (
        Pipeline(model(), None, micro_batches=2, schedule=schedule, balance=[2, 2], stages=2),
        model(),
    )
    pipe.loss_scale = 128.0
    for inputs, targets in tokens():  # the gradients accumulate
        own = (tensor.chunk(pipe.replicas)[pipe.replica] for tensor in (inputs, targets))
        pipe.train_step(*own, lambda outputs, labels: by_token(outputs * ours, labels))
        by_token(reference(inputs) * theirs, targets).backward()
        if pipe.last:
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-12, rtol=0)
    pipe.train_step(inputs, inputs, lambda outputs, labels: by_token(outputs * ours, labels) * torch.inf)
    assert pipe.step_skipped and ours.grad is None
    # The root of 0 is finite, but its gradient is not, and only the loss's own weights get that.
    pipe.train_step(
        inputs, inputs, lambda outputs, labels: by_token(outputs, labels) + (ours * 0).sqrt().mean()
    )
    assert pipe.step_skipped and ours.grad is None


@pytest.mark.parametrize(("size", "schedule"), [(2, "1f1b"), (4, "zero-bubble")])
def test_a_loss_with_weights_of_its_own(ranks, size, schedule):
    ranks(size)(learnt_temperature, schedule)
