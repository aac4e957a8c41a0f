"""What the pipeline cannot do, it says."""

import pytest
import torch
import torch.distributed as dist
from pipelines import noisy, rows
from torch import nn
from torch.nn.functional import cross_entropy

from train_pipeline import Pipeline


class Ragged(nn.Module):
    def forward(self, x):
        return x[:, : int(x[0, 0])]


def refusals():
    tied = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    tied[1].weight = tied[0].weight
    for model, options, reason in [
        (tied, {}, r"share a weight \(0.weight, 1.weight\)"),
        (tied[:1], {}, "1 layers cannot fill 2 stages"),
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


def test_refusals(ranks):
    ranks(2)(refusals)


def shapes_from_data():
    pipe = Pipeline(nn.Sequential(Ragged(), nn.Identity()), None, micro_batches=1, balance=[1, 1])
    pipe.predict(torch.ones(2, 4))
    if pipe.first:
        with pytest.raises(ValueError, match="depend on the data"):
            pipe.predict(torch.full((2, 4), 2.0))
        dist.send(torch.ones(2, 1), 1)  # release the other stage
    else:
        pipe.predict(None)


def test_shapes_that_depend_on_the_data_are_refused(ranks):
    ranks(2)(shapes_from_data)
