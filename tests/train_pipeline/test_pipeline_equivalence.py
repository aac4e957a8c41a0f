"""Pipeline against a plain one-process loop."""

import copy
import itertools

import pytest
import torch
from pipelines import EVERY_SCHEDULE, assert_gradients, equivalence, gradients, recomputation, rows
from torch import nn
from torch.nn.functional import cross_entropy

from train_pipeline import Pipeline


@EVERY_SCHEDULE
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_equals_one_process(ranks, schedule, size):
    for count in range(1, 9):
        ranks(size)(equivalence, schedule, count)
    ranks(size)(equivalence, schedule, 3, clip=0.05, scale=256.0, nccl_order=True)
    ranks(size)(equivalence, schedule, 3, recompute="always")


@EVERY_SCHEDULE
@pytest.mark.parametrize("stages", [1, 2])
def test_replicas_equal_one_process(ranks, schedule, stages):
    ranks(4)(equivalence, schedule, 3, stages=stages, clip=0.05, scale=256.0)


@EVERY_SCHEDULE
@pytest.mark.parametrize(("half", "deferred"), [(False, False), (True, False), (False, True)])
def test_recomputation_replays_dropout_autocast_and_batch_norm(ranks, schedule, half, deferred):
    ranks(2)(recomputation, schedule, half, deferred)


def batch_norm(deferred, momentum):
    model = nn.Sequential(nn.Identity(), nn.BatchNorm1d(6, momentum=momentum), nn.Linear(6, 4))
    pipe = Pipeline(model, None, micro_batches=3, balance=[1, 2], deferred_batch_norm=deferred)
    reference, (inputs, targets) = nn.BatchNorm1d(6, momentum=momentum), rows(14)
    for step in range(2):
        gradients(pipe, inputs + step, targets)
        for piece in (inputs + step).tensor_split(1 if deferred else 3):
            reference(piece)
    if pipe.last:
        torch.testing.assert_close(model[1].state_dict(), reference.state_dict())


@pytest.mark.parametrize(("deferred", "momentum"), [(False, 0.1), (True, 0.1), (True, None)])
def test_batch_norm_statistics(ranks, deferred, momentum):
    ranks(2)(batch_norm, deferred, momentum)


def thawing_and_tuples_in():
    class Add(nn.Module):
        def forward(self, pair):
            return pair[0] + pair[1]

    torch.manual_seed(0)
    model, (inputs, targets) = (nn.Sequential(Add(), nn.Linear(6, 6), nn.Linear(6, 4)).double(), rows(8))
    reference, inputs = copy.deepcopy(model), (inputs.double(), inputs.double())
    pipe = Pipeline(model, None, micro_batches=2, balance=[2, 1])
    for trainable, net in itertools.product([False, True], [reference, model]):
        net[1].requires_grad_(trainable)
        if net is reference:
            net.zero_grad()
            cross_entropy(net(inputs), targets).backward()
        else:
            assert_gradients(gradients(pipe, inputs, targets), reference)


def test_a_frozen_stage_thaws_and_inputs_are_a_tuple(ranks):
    ranks(2)(thawing_and_tuples_in)


class Ragged(nn.Module):
    def forward(self, x):
        return x[:, : int(x[0, 0])], None if x[0, 0] == 1 else x


class Pool(nn.Module):
    def forward(self, pair):
        return pair[0].sum(1) * (2 if pair[1] is None else 3)


def shapes_from_data():
    pipe = Pipeline(nn.Sequential(Ragged(), Pool()), None, micro_batches=3, balance=[1, 1])
    outputs = [pipe.predict(torch.tensor(column)[:, None].expand(3, 4)) for column in ([1, 2, 3], [4, 1, 1])]
    return pipe.last and torch.cat(outputs).tolist()


def test_what_crosses_a_cut_may_depend_on_the_data(ranks):
    assert ranks(2)(shapes_from_data)[1] == [2, 12, 27, 48, 2, 2]
