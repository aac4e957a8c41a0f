"""The learning rate's schedule."""

import math
from argparse import Namespace

import pytest
import torch
import user_job
from jobs import EVERY, TABLE, USER, assert_same
from references import dense_weights

from fourways.job.recipe import learning_rate
from fourways.seeds import derive_seed


def test_step_schedule():
    args = Namespace(
        lr=1, epochs=4, warmup_epochs=1, warmup_steps=None, lr_schedule="step", lr_milestones=[2, 3.5]
    )
    rates = [learning_rate(args, step, 2, 8) for step in range(8)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 0.1, 0.1, 0.1, 0.01])


def test_max_steps_keeps_the_schedule(train):
    short, whole = train("ddp", 1, "short", *TABLE, "--max-steps", 7), train("ddp", 1, "whole", *TABLE)
    assert [(line["lr"], line["loss"]) for line in short.steps] == [
        (line["lr"], line["loss"]) for line in whole.steps[:7]
    ]


@EVERY
def test_a_schedule_in_steps_with_its_lowest_rate_and_beta2(train, strategy):
    flags = ["--dataset", f"{USER}:table", "--model", f"{USER}:mlp", "--batch-size", 110, "--device", "cpu"]
    flags += ["--optimizer", "adamw", "--lr", 0.01, "--min-lr", 0.002, "--beta2", 0.5]
    flags += ["--steps", 7, "--warmup-steps", 3, *["--compress-ratio", 1] * (strategy == "dgc")]
    run = train(strategy, 2, "run", *flags)
    rates = [0.01 / 3, 0.02 / 3, 0.01, *(0.006 + 0.004 * math.cos(math.pi * step / 4) for step in range(4))]
    assert [line["lr"] for line in run.steps] == pytest.approx(rates)
    torch.manual_seed(derive_seed(0, "model"))
    model = user_job.mlp(7)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.5), weight_decay=5e-4)
    assert_same(run.weights, dense_weights(model, [user_job.table()[0].tensors] * 7, optimizer, rates), 1e-5)


def test_on_a_resume_steps_and_epochs_replace_each_other(train):
    assert train("ddp", 1, "run", *TABLE).result["steps"] == 10
    assert train("ddp", 1, "run", "--resume", "--steps", 12).result["steps"] == 12
    assert train("ddp", 1, "run", "--resume", "--epochs", 3).result["steps"] == 15
