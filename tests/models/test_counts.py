"""The counts that the job finds for torch's own losses."""

import pytest
import torch
from torch_losses import LOSSES, targets_for

from fourways.models.counts import WatchLoss


@pytest.mark.parametrize("name", LOSSES)
def test_the_parts_of_a_batch_weighted_by_their_counts_give_torchs_loss(name):
    loss_fn, kind = LOSSES[name]
    torch.manual_seed(0)
    outputs, targets = torch.randn(11, 6).double(), targets_for(kind, 11)
    terms = []
    for rows in slice(4), slice(4, 11):
        with WatchLoss() as means:
            loss = loss_fn(outputs[rows], targets[rows])
        terms.append((loss, means.counted(loss, len(targets[rows])).divisor))
    mean = sum(loss * count for loss, count in terms) / sum(count for _, count in terms)
    assert mean.item() == pytest.approx(loss_fn(outputs, targets).item(), abs=1e-12)
