"""AllReduceOptimizer and ShardedOptimizer against a plain one-process loop."""

import pytest
from data_parallel import BOTH, RULES, assert_equal, equivalence, our_step, pair, plain_step
from torch import optim

from train_ddp import AllReduceOptimizer
from train_oss import ShardedOptimizer


@BOTH
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_equals_one_process(ranks, cls, rule, size):
    ranks(size)(equivalence, cls, rule)
    ranks(size)(equivalence, cls, rule, clip=0.05, pieces=3, scale=1024.0)


def element_wise_rules():
    for rule in (
        optim.Adagrad,
        optim.NAdam,
        optim.RAdam,
        optim.Adadelta,
        optim.Adamax,
        optim.ASGD,
        optim.Rprop,
    ):
        for cls in AllReduceOptimizer, ShardedOptimizer:
            model, optimizer, reference, plain = pair(cls, (rule, {"lr": 0.01}))
            for step in range(3):
                our_step(model, optimizer, step)
                plain_step(reference, plain, step)
            assert_equal(model, reference)


def test_torchs_other_element_wise_rules(ranks):
    ranks(2)(element_wise_rules)
