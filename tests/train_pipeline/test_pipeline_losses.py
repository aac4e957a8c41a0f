"""The pipeline weights micro-batches and replicas by what the loss divides by."""

import warnings

import pytest
import torch
from pipelines import EVERY_SCHEDULE, follow, gradients
from torch import nn
from torch.nn.functional import cross_entropy
from torch_losses import LOSSES, targets_for

import train_pipeline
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
    for loss in by_token, shifted, by_position, by_sample, class_weights, counted, counted_by_hand:
        follow(model(), tokens(), loss, micro_batches=5, label=loss.__name__, **options)
    labels = [(inputs[:, 0], targets[:, 3]) for inputs, targets in tokens()]
    follow(model(), labels, cross_entropy, micro_batches=5, **options)
    named = [(inputs, {"ids": inputs, "labels": targets}) for inputs, targets in tokens()]
    follow(model(), named, lambda outputs, targets: by_token(outputs, targets["labels"]), **options)


@EVERY_SCHEDULE
@pytest.mark.parametrize(("size", "stages"), [(3, 3), (4, 2), (3, 1)])
def test_every_kind_of_mean_equals_one_process(ranks, schedule, size, stages):
    ranks(size)(means, schedule, stages)


def torchs_own():
    for name, (loss, kind) in LOSSES.items():
        torch.manual_seed(0)
        batches = [(torch.randn(11, 6).double(), targets_for(kind, 11)) for _ in range(2)]
        net = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)).double()
        follow(net, batches, loss, micro_batches=2, stages=2, balance=[1, 1], label=name)


def test_each_of_torchs_losses_equals_one_process_on_unequal_replicas(ranks):
    ranks(4)(torchs_own)


def edited_in_place(outputs, targets):
    return class_weights(outputs, targets).mul_(2)


def sometimes_bare(outputs, targets):
    return by_token(outputs, targets) if (targets != -100).any() else outputs.sum() * 0


DERIVED = {
    "scaled": lambda outputs, targets: 2 * by_token(outputs, targets),
    "mean of a mean": lambda outputs, targets: class_weights(outputs, targets).mean(),
    "edited in place": edited_in_place,
}


def derived(name):
    follow(model(), tokens()[:2], DERIVED[name], micro_batches=3, balance=[2, 2])


@pytest.mark.parametrize("name", DERIVED)
def test_a_loss_made_from_one_of_torchs_means_has_that_means_count(ranks, name):
    ranks(2)(derived, name)


UNCONFIRMED = {
    "masked by hand": by_hand,
    "summed": lambda outputs, targets: cross_entropy(outputs.transpose(1, 2), targets, reduction="sum"),
    "random": lambda outputs, targets: by_position(outputs + torch.randn_like(outputs), targets),
    "coupled": lambda outputs, targets: by_position(outputs - outputs.mean(0), targets),
    "sometimes bare": sometimes_bare,
}


def refused(name, micro_batches):
    pipe = Pipeline(model(), None, micro_batches=micro_batches, balance=[2, 2])
    inputs, targets = tokens()[2 if name == "sometimes bare" else 1]
    if micro_batches == 1:  # nothing is split, so any loss is right
        return gradients(pipe, inputs, targets, UNCONFIRMED[name])
    with pytest.raises(ValueError, match=r"return \(mean, count\)"):
        gradients(pipe, inputs, targets, UNCONFIRMED[name])


@pytest.mark.parametrize("name", UNCONFIRMED)
@pytest.mark.parametrize("micro_batches", [1, 3, 12])
def test_a_loss_whose_count_cannot_be_confirmed_is_refused_if_the_batch_is_split(ranks, name, micro_batches):
    ranks(2)(refused, name, micro_batches)


def calls_in_each_step(loss):
    pipe, counts = Pipeline(model(), None, micro_batches=2, balance=[2, 2]), []
    state = torch.get_rng_state()

    def noting(outputs, targets):
        counts[-1] += 1
        torch.rand(int(not torch.is_grad_enabled()))
        return loss(outputs, targets)

    for _ in range(9):
        counts.append(0)
        gradients(pipe, *tokens()[1], noting)
    assert torch.equal(state, torch.get_rng_state())
    return [step for step, count in enumerate(counts, 1) if count > 2]


@pytest.mark.parametrize(("loss", "checked"), [(by_token, []), (counted, []), (by_sample, [1, 2, 4, 8])])
def test_only_a_bare_loss_gets_extra_calls_and_they_leave_the_random_state(ranks, loss, checked):
    assert ranks(2)(calls_in_each_step, loss)[1] == checked


def a_list_of_targets():
    def loss(outputs, boxes):
        return torch.stack(
            [(row - own).square().sum() for row, own in zip(outputs, boxes, strict=True)]
        ).mean()

    torch.manual_seed(0)
    boxes = [torch.rand(count, 9).double() for count in (0, 3, 1, 2)]
    follow(model(), [(torch.arange(4), boxes)] * 2, loss, micro_batches=1, balance=[2, 2])
    with pytest.raises(ValueError, match="pass them as MicroBatches"):
        follow(model(), [(torch.arange(4), boxes)], loss, micro_batches=2, balance=[2, 2])


def test_targets_that_are_not_rows_go_whole_in_one_micro_batch(ranks):
    ranks(2)(a_list_of_targets)


def compiled_loss():
    """If the compiler hides the call of torch's mean, the count is unknown."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the compiler's remarks
        options = {"micro_batches": 2, "balance": [2, 2]}
        for backend in "eager", "aot_eager":
            follow(model(), tokens()[:2], torch.compile(class_weights, backend=backend), **options)


def test_a_compiled_loss_with_class_weights_is_right(ranks):
    ranks(2)(compiled_loss)


def learnt_temperature(schedule):
    """The loss's weights have an optimizer of their own, as a centre loss has. They are not clipped."""
    ours, theirs = (nn.Parameter(torch.linspace(1, 2, 9).double()) for _ in range(2))
    options = {"micro_batches": 2, "schedule": schedule, "balance": [2, 2], "stages": 2}
    pipe, reference = Pipeline(model(), None, max_grad_norm=0.01, **options), model()
    pipe.loss_scale = 128.0
    for inputs, targets in tokens():
        own = (tensor.chunk(pipe.replicas)[pipe.replica] for tensor in (inputs, targets))
        gradients(pipe, *own, lambda outputs, labels: by_token(outputs * ours, labels))
        (expected,) = torch.autograd.grad(by_token(reference(inputs) * theirs, targets), theirs)
        if pipe.last:
            torch.testing.assert_close(ours.grad, expected, atol=1e-12, rtol=0)
    # The root of 0 is finite, but its gradient is not, and only the loss's own weights get that.
    gradients(
        pipe, inputs, inputs, lambda outputs, labels: by_token(outputs, labels) + (ours * 0).sqrt().mean()
    )
    assert pipe.step_skipped and ours.grad is None


@pytest.mark.parametrize(("size", "schedule"), [(2, "1f1b"), (4, "zero-bubble")])
def test_a_loss_with_weights_of_its_own(ranks, size, schedule):
    ranks(size)(learnt_temperature, schedule)


def stacked_weights_and_a_column_of_labels():
    ours, theirs = (nn.Parameter(torch.ones(9).double()) for _ in range(2))
    pipe = Pipeline(model(), None, micro_batches=2, balance=[2, 2])
    pipe.loss_scale = 128.0
    inputs, targets = tokens()[0]
    gradients(pipe, inputs, targets, lambda outputs, labels: by_token(outputs * torch.cat([ours]), labels))
    (expected,) = torch.autograd.grad(by_token(model()(inputs) * theirs, targets), theirs)
    if pipe.last:
        torch.testing.assert_close(ours.grad, expected, atol=1e-12, rtol=0)
    column = torch.tensor([[5, 6, 7]])[:, -1]
    assert train_pipeline.checksum_of(column) == train_pipeline.checksum_of(torch.tensor([7]))


def test_a_loss_weight_inside_a_list_and_a_strided_label(ranks):
    ranks(2)(stacked_weights_and_a_column_of_labels)
