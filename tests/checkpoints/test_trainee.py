"""What is saved of a model: no trace of a skipped step, nothing that is not finite, and extra state."""

import functools

import pytest
import torch
import user_job
from jobs import EVERY, ODD, TABLE, USER, assert_same
from ranks import refusal


@EVERY
def test_a_skipped_step_leaves_no_trace(train, strategy):
    train = functools.partial(train, may_skip=True)
    flags = [*TABLE, "--dataset", f"{ODD}:one_nan", "--model", f"{USER}:stateful", "--micro-batches", 2]
    run = train(strategy, 2, "run", *flags)
    (first, _) = (line["step"] for line in run.steps if line["skipped"])
    assert run.result["skipped_steps"] == 2 and "2 of 10 steps were skipped" in run.printed
    before = train(strategy, 2, "pieces", *flags, "--max-steps", first - 1).weights
    assert_same(train(strategy, 2, "pieces", *flags, "--max-steps", first, "--resume").weights, before)
    assert train(strategy, 2, "pieces", *flags, "--resume").result["skipped_steps"] == 2


@EVERY
def test_weights_that_are_not_finite_are_never_saved(ranks, tmp_path, strategy):
    state = user_job.mlp(7).state_dict()
    state["head.bias"].fill_(1e4)  # its gradient is finite, and its decay overflows
    torch.save(state, start := tmp_path / "start.pth")
    flags = [
        *TABLE,
        "--lr",
        1e18,
        "--weight-decay",
        1e18,
        "--max-steps",
        1,
        "--init-from",
        start,
        "--out",
        tmp_path,
    ]
    assert all("head.bias is not finite at step 1" in why for why in ranks(2)(refusal, strategy, *flags))
    assert not list(tmp_path.rglob("*.pt"))


@pytest.mark.parametrize(("strategy", "own"), [("oss", []), ("pipeline", ["--balance", "1,1"])])
def test_extra_state_is_resumed(train, strategy, own):
    flags = [*TABLE, "--model", f"{ODD}:annealed", "--micro-batches", 2, *own]
    train(strategy, 2, "pieces", *flags, "--max-steps", 4)
    pieces, whole = train(strategy, 2, "pieces", *flags, "--resume"), train(strategy, 2, "whole", *flags)
    assert pieces.weights["1._extra_state"] == {"calls": [*range(21)]}
    assert_same(pieces.weights, whole.weights)
