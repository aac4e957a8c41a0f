"""A batch depends on the seed and the step alone."""

import multiprocessing
from argparse import Namespace

import pytest
import torch
import user_job
from jobs import NOISY, TABLE, USER, assert_same, read_run
from photos import tree
from ranks import run_main
from torch.utils.data import default_collate

from fourways.data.slices import Slices
from fourways.world import Place


def test_a_global_batch_depends_on_the_seed_and_step_alone():
    def batch(step, replicas, seed=0):
        args = Namespace(dataset="mnist", batch_size=22, seed=seed, micro_batches=replicas)
        parts = [
            Slices(user_job.jittered()[0], 110, None, args, Place(r, 0, replicas, 1), True, default_collate)[
                step
            ]
            for r in range(replicas)
        ]
        return torch.cat([micro_batch.inputs for part in parts for micro_batch in part])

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


def run_with_a_fork_server(*flags):
    multiprocessing.set_start_method("forkserver", force=True)
    multiprocessing.set_forkserver_preload(["torch"])
    try:
        run_main("ddp", *flags)
    finally:
        multiprocessing.set_start_method("fork", force=True)


@pytest.mark.parametrize("data", ["jittered", "folder"])
def test_workers_can_come_from_a_fork_server(train, ranks, tmp_path, data):
    """As they do from Python 3.14 on. The data set must then survive pickling."""
    photos = ["--dataset", "folder", "--data-dir", tree(tmp_path / "photos"), "--image-size", 16]
    photos += ["--batch-size", 6, "--epochs", 1, "--device", "cpu"]
    flags = [*(photos if data == "folder" else NOISY), "--threads", 1]
    ranks(1)(run_with_a_fork_server, *flags, "--num-workers", 1, "--out", tmp_path / "served")
    alone = train("ddp", 1, "alone", *flags, "--num-workers", 0)
    assert_same(read_run(tmp_path / "served").weights, alone.weights)


def test_an_expanded_tensor_gets_memory_of_its_own_so_that_it_can_be_pinned():
    def collate(samples):
        inputs, targets = default_collate(samples)
        return inputs[:1].expand_as(inputs), targets

    args = Namespace(dataset="mnist", batch_size=4, seed=0, micro_batches=1)
    (batch,) = Slices(user_job.table()[0], 110, None, args, Place(0, 0, 1, 1), True, collate)[0]
    torch.empty_strided(batch.inputs.shape, batch.inputs.stride()).copy_(batch.inputs)  # as pinning does
    assert batch.inputs.stride() == (6, 1)
