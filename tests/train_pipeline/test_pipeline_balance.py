"""How the pipeline measures its layers and shares them out."""

import copy
import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch
from pipelines import noisy, rows
from references import dense_weights, small_net, whole_batches
from torch import nn
from torch.nn.utils import prune

from fourways.models.amoebanet import amoebanet_d
from train_pipeline import Pipeline, measure


def measuring(balance):
    model, (inputs, _) = noisy(), rows(14)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    pipe = Pipeline(model, inputs, micro_batches=2, balance=balance)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(state, torch.get_rng_state()) and all(p.grad is None for p in model.parameters())
    assert [cost.weight_bytes for cost in measure(model[:3], inputs, pipe.device)] == [168, 48, 0]
    alive = [weakref.ref(layer) for layer in model]
    del model
    gc.collect()
    assert sum(layer() is not None for layer in alive) == pipe.balance[pipe.stage]
    return pipe.balance


@pytest.mark.parametrize("balance", [None, "size"])
def test_measuring_leaves_no_trace_and_only_the_stage_stays(ranks, balance):
    first, *others = ranks(3)(measuring, balance)
    assert others == [first, first]


def lopsided():
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 500), nn.Linear(500, 6))
    return Pipeline(model, rows(2)[0], balance="size").balance


def test_balance_by_size(ranks):
    assert ranks(2)(lopsided)[0] == [3, 1]


def slow_spell(start):
    """Six layers of one second each, on a clock that runs five times slower for a while."""
    ticks = (5.0 if start <= reading < start + 16 else 1.0 for reading in itertools.count())
    mock.patch("train_pipeline.now", side_effect=itertools.accumulate(ticks)).start()
    return Pipeline(nn.Sequential(*(nn.Linear(6, 6) for _ in range(6))), rows(2)[0]).balance


@pytest.mark.parametrize("start", [0, 20, 60])
def test_a_slow_spell_does_not_move_the_cut(ranks, start):
    assert ranks(2)(slow_spell, start)[0] == [3, 3]


def lazy_stages():
    layers = amoebanet_d(3, 16, 10)
    pipe = Pipeline(layers, torch.randn(4, 3, 32, 32), micro_batches=2)
    start = [0, *itertools.accumulate(pipe.balance)][pipe.stage]
    built = [i for i, layer in enumerate(layers) if not next(layer.parameters()).is_meta]
    assert built == list(range(start, start + pipe.balance[pipe.stage]))


def test_a_rank_builds_only_its_own_stage(ranks):
    ranks(3)(lazy_stages)


def computed_weights():
    def build():
        model = small_net()
        prune.l1_unstructured(model[2], "weight", 0.5)
        return model

    reference, batches = build(), whole_batches(steps=2)
    pipe = Pipeline(build(), batches[0][0])
    optimizer = torch.optim.SGD(pipe.parameters(), 0.1)
    for batch in batches:
        pipe.train_step(*batch, nn.functional.cross_entropy, optimizer)
    expected = dense_weights(reference, batches, torch.optim.SGD(reference.parameters(), 0.1))
    torch.testing.assert_close(pipe.gather_state_dict(), {} if pipe.rank else dict(expected))


def test_a_pruned_layer_is_measured_and_trained(ranks):
    ranks(2)(computed_weights)
