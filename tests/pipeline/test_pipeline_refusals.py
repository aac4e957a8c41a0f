"""What the pipeline cannot do, it says."""

import types
from datetime import timedelta

import pytest
import torch.distributed as dist
from pipelines import noisy, rows
from torch import nn
from torch.nn.functional import cross_entropy

from train_pipeline import Pipeline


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
        pipe.train_step(rows(16)[0], rows(15)[1], cross_entropy)
    with pytest.raises(ValueError, match="0.bias"):
        pipe.load_state_dict({})
    with pytest.raises(ValueError, match=r"6.bias has shape torch.Size\(\[3\]\)"):
        pipe.load_state_dict(noisy().state_dict() | {"6.bias": rows(3)[1]})
    pipe.micro_batches += pipe.stage
    with pytest.raises(ValueError, match="ranks differ in .* micro_batches"):
        pipe.train_step(*rows(16), cross_entropy)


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
