"""What the pipeline cannot do, it says."""

import types
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from pipelines import gradients, noisy, rows
from torch import nn

from train_pipeline import SCHEDULES, Pipeline, gpipe


def refusals():
    norm = nn.BatchNorm1d(6)
    for model, options, reason in [
        (nn.Sequential(norm, norm), {}, "share a BatchNorm"),
        (nn.Sequential(norm), {}, "1 layers cannot fill 2 stages"),
        (noisy(), {"balance": [3, 3]}, "add up to 7"),
        (noisy(), {"schedule": "fast"}, "gpipe"),
        (noisy(), {"stages": 3}, "must divide"),
    ]:
        with pytest.raises(ValueError, match=reason):
            Pipeline(model, rows(16)[0], **options)
    pipe = Pipeline(noisy(), None, balance=[3, 4])
    with pytest.raises(ValueError, match="16 inputs and the last 15"):
        gradients(pipe, rows(16)[0], rows(15)[1])
    with pytest.raises(ValueError, match="differ in 0.weight"):
        pipe.load_state_dict({})
    with pytest.raises(ValueError, match="differ in 6.bias"):
        pipe.load_state_dict(noisy().state_dict() | {"6.bias": rows(3)[1]})
    pipe.micro_batches += pipe.stage
    with pytest.raises(ValueError, match="ranks differ in .* micro_batches"):
        gradients(pipe, *rows(16))


def test_refusals(ranks):
    ranks(2)(refusals)


class Hide(nn.Module):
    def forward(self, x):
        return types.SimpleNamespace(x=x)


def failure_on_one_rank():
    group = dist.new_group(timeout=timedelta(seconds=2))
    pipe = Pipeline(nn.Sequential(Hide(), nn.Identity()), None, balance=[1, 1], micro_batches=1, group=group)
    with pytest.raises((ValueError, RuntimeError)) as caught:
        pipe.predict(rows(4)[0])
    dist.barrier()
    return str(caught.value)


def test_when_one_rank_fails_the_other_stops_at_the_timeout(ranks):
    first, last = ranks(2)(failure_on_one_rank)
    assert "tuples, lists, mappings or dataclasses" in first
    assert "Timed out" in last


def own_schedules():
    for edit in lambda a: a[:-1], lambda a: a + a[-1:], lambda a: a[::-1], lambda a: [("G", 0), *a]:
        with mock.patch.dict(SCHEDULES, mine=lambda *shape, edit=edit: edit(gpipe(*shape))):
            pipe = Pipeline(noisy(), None, micro_batches=3, balance=[3, 4], schedule="mine")
            with pytest.raises(ValueError, match="once each"):
                gradients(pipe, *rows(9))


def test_a_schedule_that_omits_repeats_or_reverses_an_action_is_refused(ranks):
    ranks(2)(own_schedules)
