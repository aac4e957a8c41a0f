"""Half precision, loss scales and steps that overflow."""

import copy
import functools

import pytest
import torch
from data_parallel import ALL, BOTH, overflow
from jobs import EVERY, TABLE, USER, assert_same
from pipelines import BALANCES, EVERY_SCHEDULE, assert_gradients, batch, gradients, layers
from ranks import refusal
from torch import nn, optim
from torch.nn.functional import cross_entropy

from train_pipeline import Pipeline


@ALL
def test_one_infinite_gradient_is_skipped_by_all(ranks, cls):
    ranks(3)(overflow, cls)


def half_weights(cls):
    weight = nn.Parameter(torch.zeros(100, 100, dtype=torch.float16))
    optimizer = cls([weight], optim.SGD, lr=1.0)
    optimizer.loss_scale = 4096.0
    weight.backward(torch.full_like(weight, 4096.0))
    optimizer.step()
    assert not optimizer.step_skipped and (weight == -1).all()


@BOTH
def test_a_scaled_norm_beyond_float16_is_no_overflow(ranks, cls):
    ranks(2)(half_weights, cls)


def half_precision_and_overflow(schedule):
    model, (inputs, targets) = layers().float(), batch(8)
    reference, inputs = copy.deepcopy(model), inputs.float()
    pipe = Pipeline(model, None, micro_batches=1, schedule=schedule, balance=BALANCES[3])
    with torch.autocast("cpu", torch.bfloat16):
        found = gradients(pipe, inputs, targets)
        expected = cross_entropy(reference(inputs), targets)
    expected.backward()
    assert_gradients(found, reference, atol=1e-3, rtol=2**-7)  # one rounding of bfloat16
    model[0].bias.register_hook(lambda grad: grad * float("inf"))
    assert not gradients(pipe, inputs, targets)
    assert pipe.step_skipped and all(param.grad is None for param in pipe.parameters())


@EVERY_SCHEDULE
def test_bf16_and_an_overflow_in_one_stage(ranks, schedule):
    ranks(3)(half_precision_and_overflow, schedule)


@EVERY
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_precision_follows_fp32(train, strategy, precision):
    flags = [*TABLE, *(["--compress-ratio", 1] if strategy == "dgc" else [])]
    half, full = (
        train(strategy, 2, "half", *flags, "--precision", precision),
        train(strategy, 2, "full", *flags),
    )
    assert_same(half.weights, full.weights, 0.01)
    assert not torch.equal(half.weights["head.weight"], full.weights["head.weight"])


@EVERY
def test_fp16_overflow_lowers_the_scale_and_training_goes_on(train, strategy):
    train = functools.partial(train, may_skip=True)
    run = train(
        strategy, 3, "run", *TABLE, "--precision", "fp16", "--loss", f"{USER}:overflowing", "--lr", 0.005
    )
    assert run.steps[0]["skipped"] and not run.steps[-1]["skipped"]
    assert run.steps[-1]["loss_scale"] == 2**16 / 2 ** sum(line["skipped"] for line in run.steps)
    assert all(value.isfinite().all() for value in run.weights.values())


@EVERY
@pytest.mark.parametrize("epochs", [1, 20])
def test_a_loss_that_stays_not_finite_stops_the_run(ranks, tmp_path, strategy, epochs):
    flags = [*TABLE, "--loss", f"{USER}:never_finite", "--epochs", epochs, "--out", tmp_path]
    for why in ranks(2)(refusal, strategy, *flags):
        assert ("not finite in 5 of 5 steps" if epochs == 1 else "not finite for 30 steps in a row") in why
