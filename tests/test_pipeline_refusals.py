"""What the pipeline cannot do, it says."""

import pytest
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


def test_refusals(ranks):
    ranks(2)(refusals)
