"""A batch depends on the seed and the step alone."""

from argparse import Namespace

import torch
import user_job
from jobs import TABLE, USER, assert_same

import common


def test_a_global_batch_depends_on_the_seed_and_step_alone():
    def batch(step, replicas, seed=0):
        args = Namespace(batch_size=22, seed=seed)
        parts = [
            common.Slices(user_job.jittered()[0], 110, args, r, replicas, True)[step] for r in range(replicas)
        ]
        return torch.cat([inputs for inputs, _ in parts])

    assert all(torch.equal(batch(6, 1), batch(6, replicas)) for replicas in (2, 3, 4))
    assert not torch.equal(batch(6, 1), batch(6, 1, seed=1))
    first, second = (torch.cat([batch(step, 1) for step in range(start, start + 5)]) for start in (0, 5))
    assert len(torch.cat([first, second]).unique(dim=0)) == 220  # every draw is new


def test_runs_repeat_with_or_without_workers_and_masks_differ(train, ranks):
    flags = [*TABLE, "--dataset", f"{USER}:jittered", "--model", f"{USER}:stateful"]
    assert_same(
        train("ddp", 2, "a", *flags).weights, train("ddp", 2, "b", *flags, "--num-workers", 2).weights
    )
    train("ddp", 2, "masks", *TABLE, "--dataset", f"{USER}:table_alone", "--loss", f"{USER}:drawing")
    draws = [draw for own in ranks(2)(user_job.take_draws) for draw in own]
    assert len(draws) == len(set(draws)) == 20
