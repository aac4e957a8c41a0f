"""AllReduceOptimizer and ShardedOptimizer against a plain one-process loop."""

import pytest
import torch
from data_parallel import BOTH, RULES, Net, assert_equal, equivalence, our_step, pair, plain_step
from torch import nn, optim

from train_ddp import AllReduceOptimizer
from train_oss import ShardedOptimizer


@BOTH
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_equals_one_process(ranks, cls, rule, size):
    ranks(size)(equivalence, cls, rule)
    ranks(size)(equivalence, cls, rule, clip=0.05, pieces=3, scale=1024.0)


def whole_tensor_rules():
    for rule in optim.LBFGS, optim.Muon, optim.Adafactor:
        with pytest.raises(ValueError, match=rule.__name__):
            ShardedOptimizer([nn.Parameter(torch.ones(3, 3))], rule)
    with pytest.raises(ValueError, match="LBFGS"):
        AllReduceOptimizer(Net().parameters(), optim.LBFGS)
    for cls, rule in [(AllReduceOptimizer, optim.Adafactor)] + [
        (ShardedOptimizer, rule) for rule in (optim.Adagrad, optim.NAdam, optim.RAdam, optim.Adadelta)
    ]:
        model, optimizer, reference, plain = pair(cls, (rule, {"lr": 0.01}))
        for step in range(3):
            our_step(model, optimizer, step)
            plain_step(reference, plain, step)
        assert_equal(model, reference)


def test_other_rules_are_right_or_refused_by_name(ranks):
    ranks(2)(whole_tensor_rules)
