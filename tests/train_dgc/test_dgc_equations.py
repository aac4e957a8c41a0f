"""DGCOptimizer against a direct transcription of its equations."""

from unittest import mock

import pytest
import torch
from data_parallel import SGD, Net, assert_equal, our_step, pair, plain_step
from dgc_equations import transcription
from torch import nn

from train_dgc import DGCOptimizer


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": True},
        {"masking": False},
        {"half": True},
        {"clip": 0.05},
        {"warmup": 8},
        {"ratio": 0.01},
        {"ratio": 0.9},
        {"dense_below": 48},
    ],
    ids=str,
)
def test_equals_the_equations(ranks, size, options):
    ranks(size)(transcription, **options)


def in_three_messages(**options):
    with mock.patch("train_dgc.BUCKET_ENTRIES", 1):
        assert len(pair(DGCOptimizer)[1]._buckets) > 1
        transcription(**options)


@pytest.mark.parametrize("options", [{"half": True}, {"ratio": 0.9}], ids=str)
def test_a_large_models_several_messages_equal_the_equations(ranks, options):
    ranks(3)(in_three_messages, **options)


def decay_switched_off():
    """Weight decay that has stopped still coasts on its momentum."""
    ours, plain = (nn.Parameter(torch.ones(50, 50)) for _ in range(2))
    for weight, cls in (ours, DGCOptimizer), (plain, torch.optim.SGD):
        optimizer = cls([weight], lr=0.1, momentum=0.9)
        for optimizer.param_groups[0]["weight_decay"] in 0, 0.5, 0, 0:
            (0 * weight).sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours, plain)


def test_weight_decay_can_come_and_go(ranks):
    ranks(2)(decay_switched_off)


def ratio_one(nesterov):
    rule = SGD[0], SGD[1] | {"nesterov": nesterov}
    model, optimizer, reference, plain = pair(DGCOptimizer, rule, compress_ratio=1, warmup_steps=3)
    for step in range(6):
        our_step(model, optimizer, step, pieces=2)
        plain_step(reference, plain, step, pieces=2)
    assert_equal(model, reference)


@pytest.mark.parametrize("nesterov", [False, True])
def test_ratio_one_is_dense_sgd(ranks, nesterov):
    ranks(3)(ratio_one, nesterov)


def refusals():
    for options, reason in [
        ({"optimizer_class": torch.optim.RMSprop}, "only, not .*RMSprop"),
        ({"optimizer_class": torch.optim.Adam, "amsgrad": True}, "amsgrad"),
        ({"dampening": 0.5}, "dampening"),
        ({"compress_ratio": 0}, "above 0"),
        ({"selection": "best"}, "exact"),
    ]:
        with pytest.raises(ValueError, match=reason):
            DGCOptimizer(Net().parameters(), **options)


def test_refusals(ranks):
    ranks(1)(refusals)
