"""Ordinary models, batches and losses that a pipeline must get right, or refuse by name."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from pipelines import EVERY_SCHEDULE, follow
from torch import nn
from torch.nn import functional as F

from fourways.cut import cut
from train_pipeline import MicroBatches, Pipeline

SIZES = pytest.mark.parametrize("size", [2, 3])


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)).double()


def options(**more):
    return {"micro_batches": 3, "balance": [2, 3] if dist.get_world_size() == 2 else [2, 1, 2]} | more


def batches(padded_steps=(), steps=4):
    found = []
    for step in range(1, steps + 1):
        generator = torch.Generator().manual_seed(step)
        labels = torch.randint(4, (12,), generator=generator)
        if step in padded_steps:
            labels[[0, 1, 2, 3, 5]] = -100
        found.append((torch.randn(12, 8, generator=generator).double(), labels))
    return found


def refused(match, model, data, loss_fn=F.cross_entropy, **more):
    with pytest.raises(ValueError, match=match):
        follow(model, data, loss_fn, **options(**more))


def in_place(outputs, labels):
    loss = F.cross_entropy(outputs, labels)
    loss /= 4
    return loss


def then_a_logged_figure(outputs, labels):
    loss = F.cross_entropy(outputs, labels)
    F.mse_loss(outputs.detach(), torch.zeros_like(outputs)).item()
    return loss


KNOWN = [
    lambda outputs, labels: 0.5 * F.cross_entropy(outputs, labels),
    lambda outputs, labels: (F.cross_entropy(outputs, labels) / torch.tensor(3.0)).double(),
    lambda outputs, labels: F.cross_entropy(outputs, labels) + 0.3 * F.cross_entropy(2 * outputs, labels),
    lambda outputs, labels: sum(F.cross_entropy(scale * outputs, labels) for scale in (1, 2)) / 2,
    in_place,
    then_a_logged_figure,
]
# Each is a mean over samples, until there is padding.
MIXED = [
    lambda outputs, labels: F.cross_entropy(outputs, labels) + outputs.square().mean(),
    lambda outputs, labels: (
        F.cross_entropy(outputs, labels) + F.mse_loss(outputs, outputs.detach().flip(1) * 0)
    ),
    lambda outputs, labels: F.cross_entropy(outputs, labels) * (labels >= 0).double().mean().item(),
    lambda outputs, labels: torch.stack([F.cross_entropy(outputs, labels), outputs.mean()]).sum(),
]


def counts():
    for number, loss_fn in enumerate(KNOWN):
        follow(mlp(), batches(padded_steps=[1, 3]), loss_fn, label=number, **options())
    for number, loss_fn in enumerate(MIXED):
        follow(mlp(), batches(), loss_fn, label=number, **options())
        refused("mean, count", mlp(), batches(padded_steps=[3], steps=3), loss_fn)  # no test runs in step 3
    refused(
        "mean, count",
        mlp(),
        batches(),
        lambda outputs, labels: F.cross_entropy(outputs, labels) * len(labels),
    )
    refused("mean, count", mlp(), batches(), lambda outputs, labels: F.cross_entropy(outputs, labels).sqrt())


@SIZES
def test_the_rule_for_the_count(ranks, size):
    ranks(size)(counts)


@dataclass
class Scores:
    values: torch.Tensor


class Wrap(nn.Module):
    def forward(self, values):
        return Scores(values)


def per_sample_values():
    weight_of = {"forum": 0.2, "book": 3.0}
    names = ["forum"] * 5 + ["book"] * 7
    weights = [weight_of[name] for name in names]

    def weighted(read):
        def loss_fn(outputs, targets):
            labels, extra = targets
            return (F.cross_entropy(outputs.values, labels, reduction="none") * read(extra)).mean()

        return loss_fn

    for extra, read in [
        (names, lambda names: torch.tensor([weight_of[name] for name in names])),
        (tuple(weights), torch.tensor),
        (np.array(weights), torch.from_numpy),
        (
            [torch.ones(1 + number % 3) for number in range(12)],
            lambda ragged: torch.tensor([len(x) for x in ragged]),
        ),
        (
            [{"weight": weight} for weight in weights],
            lambda records: torch.tensor([r["weight"] for r in records]),
        ),
    ]:
        model = mlp()
        model[-1] = nn.Sequential(model[-1], Wrap())
        data = [(inputs, (labels, extra)) for inputs, labels in batches()]
        follow(model, data, weighted(read), label=type(extra), **options())


@SIZES
def test_a_list_or_an_array_with_an_item_for_each_sample_is_split(ranks, size):
    ranks(size)(per_sample_values)


class Reader(nn.Module):
    def __init__(self, transposes):
        super().__init__()
        self.cell, self.transposes = nn.GRU(8, 8), transposes

    def forward(self, values):
        return (
            self.cell(values.transpose(0, 1))[0].transpose(0, 1) if self.transposes else self.cell(values)[0]
        )


def time_first():
    def make(transposes):
        torch.manual_seed(0)
        layers = [nn.Embedding(4, 8), Reader(transposes), nn.Tanh(), nn.Tanh(), nn.Linear(8, 4)]
        return nn.Sequential(*layers).double()

    def loss_fn(outputs, labels):
        return F.cross_entropy(outputs.flatten(0, 1), labels.flatten())

    text = torch.randint(4, (9, 3), generator=torch.Generator().manual_seed(0))  # a micro-batch is square
    follow(make(transposes=True), [(text, text)], loss_fn, **options())
    refused("batch_first", make(transposes=False), [(text, text)], loss_fn)

    model, reference = make(transposes=False), make(transposes=False)
    pipe = Pipeline(model, text, **options())
    pieces = MicroBatches([text[:, :1], text[:, 1:]])
    pipe.train_step(pieces, pieces, loss_fn, torch.optim.SGD(pipe.parameters(), 0.1))
    loss_fn(reference(text), text).backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    for name, value in pipe.module.state_dict().items():
        torch.testing.assert_close(value, reference.state_dict()[name])


@SIZES
def test_time_first_is_refused_unless_the_batch_comes_split(ranks, size):
    ranks(size)(time_first)


class FramesFirst(nn.Module):
    def forward(self, scores):
        return scores.transpose(0, 1)


def outputs_without_rows():
    clips = torch.randn(6, 4, 8, generator=torch.Generator().manual_seed(0)).double()
    model = mlp()
    model[-1] = nn.Sequential(model[-1], FramesFirst())
    with pytest.raises(ValueError, match="row for each sample"):
        Pipeline(model, clips, **options()).predict(clips)
    pipe = Pipeline(model, clips, **options(micro_batches=1))
    torch.testing.assert_close(pipe.predict(clips), model(clips) if pipe.last else None)


def test_predict_refuses_to_join_what_has_no_rows(ranks):
    ranks(2)(outputs_without_rows)


class Keeps(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.keep = keep

    def forward(self, values):
        self.kept = self.keep(values.square().mean())
        return values.tanh()


def kept_state(schedule):
    for keep in (lambda number: number), (lambda number: {"penalty": number}):
        model = mlp()
        model[1] = Keeps(keep)
        refused("across the cut", model, batches(), schedule=schedule)
    model = mlp()
    model[1] = Keeps(torch.Tensor.detach)
    model[3] = Keeps(lambda number: number)
    reference = copy.deepcopy(model)
    for recompute in "never", "always":
        pipe = Pipeline(model, None, **options(schedule=schedule, recompute=recompute))
        inputs, labels = batches()[0]
        optimizer = torch.optim.SGD(pipe.parameters(), 0.0)
        loss = pipe.train_step(
            inputs, labels, lambda *pair: (F.cross_entropy(*pair) + model[3].kept, 4), optimizer
        )
        assert loss.item() == pytest.approx(
            (F.cross_entropy(reference(inputs), labels) + reference[3].kept).item()
        )


@EVERY_SCHEDULE
def test_a_kept_penalty_is_read_on_the_last_stage_and_refused_before_it(ranks, schedule):
    ranks(2)(kept_state, schedule)


class Masks(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, values):
        return values.tanh() * torch.tensor([self.draw() > 0.5 for _ in range(16)])


def other_generators():
    for draw in random.random, np.random.rand:
        results = []
        for recompute in "never", "always":
            model = mlp()
            model[1] = Masks(draw)
            pipe = Pipeline(model, None, **options(recompute=recompute))
            random.seed(0)
            np.random.seed(0)
            pipe.train_step(*batches()[0], F.cross_entropy, torch.optim.SGD(pipe.parameters(), 0.1))
            results.append([pipe.module.state_dict(), draw()])
        torch.testing.assert_close(*results, rtol=0, atol=0)
    model = mlp()
    model[1] = Masks(random.Random(0).random)
    refused("recompute", model, batches(), recompute="always")


def test_recomputation_replays_pythons_and_numpys_generators_and_refuses_others(ranks):
    ranks(2)(other_generators)


def added_weights():
    pipe = Pipeline(mlp(), None, **options())
    old = torch.optim.SGD(pipe.parameters(), 0.1)
    if pipe.last:
        pipe.module[-1] = nn.Linear(16, 4).double()
    for optimizer in old, torch.optim.SGD(pipe.parameters(), 0.1):
        with pytest.raises(ValueError, match="new Pipeline"):
            pipe.train_step(*batches()[0], F.cross_entropy, optimizer)


def test_weights_that_were_added_later_are_refused(ranks):
    ranks(2)(added_weights)


def two_rates_and_two_optimizers():
    def optimizers_for(model, held):
        rates = {param: 0.01 if name.startswith("0.") else 0.1 for name, param in model.named_parameters()}
        made = []
        for dims in 1, 2:
            groups = [{"params": [param], "lr": rates[param]} for param in held if param.dim() == dims]
            made.append(torch.optim.SGD(groups, momentum=0.9))
        return made, [torch.optim.lr_scheduler.ReduceLROnPlateau(o, patience=0, min_lr=0.001) for o in made]

    model, reference = mlp(), mlp()
    pipe = Pipeline(model, None, **options())
    ours, our_schedulers = optimizers_for(model, pipe.parameters())
    theirs, their_schedulers = optimizers_for(reference, list(reference.parameters()))
    for inputs, labels in batches(steps=6):
        pipe.train_step(inputs, labels, F.cross_entropy, ours)
        reference.zero_grad()
        F.cross_entropy(reference(inputs), labels).backward()
        for optimizer in theirs:
            optimizer.step()
        for scheduler in our_schedulers + their_schedulers:
            scheduler.step(1.0)
    for name, value in pipe.module.state_dict().items():
        torch.testing.assert_close(value, reference.state_dict()[name], atol=1e-12, rtol=0)


@SIZES
def test_two_rates_under_one_scheduler_and_two_optimizers_for_a_stage(ranks, size):
    ranks(size)(two_rates_and_two_optimizers)


class OddBuffers(nn.Tanh):
    def __init__(self):
        super().__init__()
        self.register_buffer("edges", torch.eye(16).to_sparse())
        self.register_buffer("coarse", torch.ones(3).to(torch.float8_e4m3fn))
        self.register_buffer("range", torch.zeros(0))

    def forward(self, values):
        self.range = values.detach().amax(0).float()
        return super().forward(values)


def odd_buffers(stages):
    def make():
        model = mlp()
        model[1] = OddBuffers()
        return Pipeline(
            model, None, micro_batches=3, stages=stages, recompute="always", balance=[[5], [2, 3]][stages - 1]
        )

    pipe, fresh = make(), make()
    pipe.train_step(*batches()[0], F.cross_entropy, torch.optim.SGD(pipe.parameters(), 0.1))
    saved = pipe.gather_state_dict()
    fresh.load_state_dict(saved)
    torch.testing.assert_close(fresh.gather_state_dict(), saved, rtol=0, atol=0)
    assert dist.get_rank() or saved["1.range"].shape == (16,)


@pytest.mark.parametrize("stages", [1, 2])
def test_sparse_float8_and_growing_buffers_train_save_and_load(ranks, stages):
    ranks(2)(odd_buffers, stages)


class FrozenStatistics(nn.Module):
    def __init__(self, traceable):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(3))
        self.traceable = traceable

    def train(self, mode=True):
        super().train(mode)
        self.blocks[0].eval()
        return self

    def forward(self, values):
        assert self.traceable or len(values) > 0
        for block in self.blocks:
            values = block(values)
        return values


@pytest.mark.parametrize("traceable", [True, False])
def test_a_cut_has_the_modes_of_the_uncut_model(traceable):
    def modes():
        return [block[1].training for block in model.blocks]

    model = FrozenStatistics(traceable).train()
    model.blocks[2].eval()
    layers = cut(model, 2, torch.randn(4, 8))
    assert modes() == [False, True, False]
    layers.eval()
    assert modes() == [False] * 3
    layers.train()
    assert modes() == [False, True, True]


class Merges(nn.Linear):
    """Like some adapters, it changes its weight when its mode changes."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -1 if mode else 1
        return super().train(mode)


def weights_around_predict():
    pipe = Pipeline(nn.Sequential(Merges(2, 2), Merges(2, 2)), None, balance=[1, 1])
    before = next(pipe.module.parameters()).clone()
    pipe.predict(torch.zeros(4, 2))
    torch.testing.assert_close(next(pipe.module.parameters()), before)


def test_predict_lets_a_layer_undo_what_it_did_for_eval_mode(ranks):
    ranks(2)(weights_around_predict)
