"""The learning rate's schedule."""

from argparse import Namespace

import pytest
from jobs import TABLE

from fourways.job.recipe import learning_rate


def test_step_schedule():
    args = Namespace(lr=1, epochs=4, warmup_epochs=1, lr_schedule="step", lr_milestones=[2, 3.5])
    rates = [learning_rate(args, step, 2) for step in range(8)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 0.1, 0.1, 0.1, 0.01])


def test_max_steps_keeps_the_schedule(train):
    short, whole = train("ddp", 1, "short", *TABLE, "--max-steps", 7), train("ddp", 1, "whole", *TABLE)
    assert [(line["lr"], line["loss"]) for line in short.steps] == [
        (line["lr"], line["loss"]) for line in whole.steps[:7]
    ]
