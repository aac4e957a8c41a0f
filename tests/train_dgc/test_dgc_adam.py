"""DGC with Adam and AdamW, and tensors that travel whole."""

import copy

import pytest
import torch
import torch.distributed as dist
from data_parallel import assert_equal, loss_of, our_step, pair, plain_step
from dgc_equations import adam_transcription
from jobs import NOISY, TABLE, assert_same
from ranks import refusal

import train_dgc
from train_dgc import DGCOptimizer

RULES = pytest.mark.parametrize("rule", [torch.optim.Adam, torch.optim.AdamW])
SETTINGS = {"lr": 0.01, "weight_decay": 0.05}


@RULES
@pytest.mark.parametrize("size", [1, 2, 3])
def test_equals_the_rule(ranks, rule, size):
    ranks(size)(adam_transcription, rule)
    ranks(size)(adam_transcription, rule, clip=0.05, dense_below=48, residual_decay=0)


def nothing_compressed(rule, **options):
    model, optimizer, reference, plain = pair(DGCOptimizer, (rule, SETTINGS), **options)
    for step in range(5):
        our_step(model, optimizer, step, pieces=2)
        plain_step(reference, plain, step, pieces=2)
    assert_equal(model, reference)


@RULES
@pytest.mark.parametrize("options", [{"compress_ratio": 1}, {"dense_below": 10**6}], ids=str)
def test_with_nothing_compressed_it_is_the_stock_optimizer(ranks, rule, options):
    ranks(3)(nothing_compressed, rule, **options)


def skip_then_resume():
    made = [pair(DGCOptimizer, (torch.optim.AdamW, SETTINGS), compress_ratio=0.05)[:2] for _ in range(3)]
    (model, optimizer), (heir, resumed), (twin, undisturbed) = made
    for step in range(3):
        our_step(model, optimizer, step)
    optimizer.zero_grad()
    (loss_of(model, 9, dist.get_rank()) * (float("inf") if dist.get_rank() == 1 else 1)).backward()
    optimizer.step()
    assert optimizer.step_skipped
    heir.load_state_dict(model.state_dict())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for step in range(6):
        our_step(twin, undisturbed, step)
    for step in range(3, 6):
        our_step(heir, resumed, step)
    assert_same(heir.state_dict(), twin.state_dict())


def test_a_skipped_step_and_a_resume_leave_no_trace(ranks):
    ranks(3)(skip_then_resume)


def loading_follows_the_saved_layout():
    for saved_with, loaded_with in (48, None), (None, 48):
        model, optimizer = pair(DGCOptimizer, (torch.optim.AdamW, SETTINGS), dense_below=saved_with)[:2]
        heir, resumed = pair(DGCOptimizer, (torch.optim.AdamW, SETTINGS), dense_below=loaded_with)[:2]
        for step in range(3):
            our_step(model, optimizer, step)
        heir.load_state_dict(model.state_dict())
        resumed.load_state_dict(optimizer.state_dict())
        our_step(model, optimizer, 3)
        our_step(heir, resumed, 3)
        assert_same(heir.state_dict(), model.state_dict())


def test_loading_drops_neither_a_residual_nor_a_first_moment(ranks):
    ranks(2)(loading_follows_the_saved_layout)


def test_the_script_resumes_adamw_exactly_and_keeps_dense_below(train):
    flags = [*NOISY, "--optimizer", "adamw", "--compress-ratio", 0.05]
    train("dgc", 2, "pieces", *flags, "--dense-below", 100, "--max-steps", 4)
    pieces = train("dgc", 2, "pieces", *flags, "--resume")
    assert_same(pieces.weights, train("dgc", 2, "whole", *flags, "--dense-below", 100).weights)


def test_a_new_run_sends_small_tensors_whole_and_an_older_one_goes_on_without(train):
    assert_same(train("dgc", 2, "new", *TABLE).weights, train("ddp", 2, "dense", *TABLE).weights, 1e-6)
    train("dgc", 2, "older", *TABLE, "--dense-below", 0, "--max-steps", 3)
    older = train("dgc", 2, "older", *TABLE, "--resume")
    assert_same(older.weights, train("dgc", 2, "whole", *TABLE, "--dense-below", 0).weights)


def test_dense_adamw_goes_on_compressed_but_residuals_are_never_dropped(ranks, train):
    flags = [*TABLE, "--optimizer", "adamw"]
    train("oss", 3, "run", *flags, "--max-steps", 3)
    run = train("dgc", 2, "run", *flags, "--resume", "--dense-below", 0, "--max-steps", 6)
    assert run.steps[-1]["loss"] < run.steps[0]["loss"] and len(run.steps) == 6
    why, _ = ranks(2)(refusal, "dgc", *flags, "--out", run.out, "--resume", "--dense-below", 5000)
    assert "do not raise --dense-below" in why


@pytest.mark.parametrize(("optimizer", "steps", "ratio"), [
    ("sgd", 300, 0.03), ("adamw", 300, 0.02), ("sgd", 2000, 0.005), ("adam", 10**6, 0.001),
])  # fmt: skip
def test_the_default_ratio_follows_the_runs_length(optimizer, steps, ratio):
    args = train_dgc.make_parser().parse_args(["--optimizer", optimizer])
    train_dgc.fill_defaults(args, steps)
    assert (args.compress_ratio, args.dense_below) == (ratio, 2000 if optimizer == "sgd" else None)


def test_a_longer_resumed_run_keeps_its_ratio_and_its_masking(train):
    train("dgc", 2, "run", *NOISY, "--max-steps", 2, "--momentum-masking")
    args = train("dgc", 2, "run", *NOISY, "--resume", "--epochs", 1000, "--max-steps", 3).result["args"]
    assert (args["compress_ratio"], args["momentum_masking"]) == (0.03, True)
