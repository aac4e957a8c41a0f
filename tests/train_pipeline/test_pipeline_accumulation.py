"""Several calls of train_step feed one step: it is clipped once, and skipped as a whole."""

import contextlib
import copy
import gc

import pytest
import torch
from pipelines import EVERY_SCHEDULE, noisy, rows
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_post_hook

from train_pipeline import Pipeline


def with_nan(count):
    inputs, targets = rows(count)
    return inputs.index_fill(0, torch.tensor(3), torch.nan), targets


def overflow_in_the_first_call(schedule, no_sync):
    pipe = Pipeline(noisy(), None, micro_batches=2, schedule=schedule, balance=[3, 4])
    optimizer = torch.optim.SGD(pipe.parameters(), 0.1, weight_decay=0.1)
    before = copy.deepcopy(pipe.module.state_dict())
    with pipe.no_sync() if no_sync else contextlib.nullcontext():
        pipe.train_step(*rows(8), cross_entropy)
        pipe.train_step(*with_nan(8), cross_entropy)
    pipe.train_step(*rows(8), cross_entropy)
    optimizer.step()
    assert pipe.step_skipped
    torch.testing.assert_close(pipe.module.state_dict(), before, atol=0, rtol=0)


@EVERY_SCHEDULE
@pytest.mark.parametrize("no_sync", [False, True])
def test_an_overflow_in_any_call_skips_the_step_and_leaves_no_trace(ranks, schedule, no_sync):
    ranks(2)(overflow_in_the_first_call, schedule, no_sync)


def after_a_skip(looks):
    pipe = Pipeline(noisy(), None, micro_batches=2, balance=[3, 4])
    optimizer = torch.optim.SGD(pipe.parameters(), 0.1)
    pipe.train_step(*with_nan(8), cross_entropy)
    if looks:
        assert pipe.last or pipe.step_skipped
    else:
        optimizer.step()
    optimizer.zero_grad()
    pipe.train_step(*rows(8), cross_entropy)
    assert not pipe.step_skipped and all(param.grad.isfinite().all() for param in pipe.parameters())


@pytest.mark.parametrize("looks", [False, True])
def test_a_skip_ends_with_its_step(ranks, looks):
    ranks(2)(after_a_skip, looks)


def traffic():
    pipe, sent = Pipeline(nn.Sequential(nn.Linear(6, 4)), None, stages=1), []
    for context in pipe.no_sync(), contextlib.nullcontext():
        with context:
            pipe.train_step(*rows(8), cross_entropy)
        sent.append(pipe.bytes_sent)
    return sent


def test_no_sync_sends_no_gradients_between_replicas(ranks):
    inside, outside = ranks(2)(traffic)[0]
    assert inside == 0 and outside >= 28 * 4


def collected_during_a_step():
    """The collector may run at any allocation, and so among the process-wide hooks of an optimizer's step."""
    with register_optimizer_step_post_hook(lambda *_: gc.collect()):
        cycle = [Pipeline(noisy(), None) for _ in range(2)]
        cycle.append(cycle)
        gc.disable()
        del cycle
        weight = nn.Parameter(torch.ones(1))
        weight.sum().backward()
        try:
            torch.optim.SGD([weight], 1.0).step()
        finally:
            gc.enable()
    return weight.item()


def test_a_dropped_pipeline_does_not_disturb_a_later_optimizer(ranks):
    assert ranks(1)(collected_during_a_step) == [0]
