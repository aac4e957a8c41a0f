"""Random small models and loops reach one process's weights. FOURWAYS_CASES=1000 runs it long."""

import contextlib
import copy
import itertools
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from train_pipeline import RECOMPUTE, SCHEDULES, Pipeline

CASES = int(os.environ.get("FOURWAYS_CASES", 25))
WIDTH = 5


class Layer(nn.Module):
    """Takes and returns (x, skip, tokens), where skip may be None."""

    def __init__(self, chance):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=chance.random() < 0.7)
        self.kind = chance.choice(
            ["plain", "unused", "checkpoint", "reentrant", "twice", "branch", "dead end"]
        )
        self.keeps = chance.random() < 0.3
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, values):
        x, skip, tokens = values
        if self.kind == "checkpoint" or (self.kind == "reentrant" and x.requires_grad):
            x = checkpoint(self.linear, x, use_reentrant=self.kind == "reentrant")
        elif self.kind == "twice":
            x = self.linear(self.linear(x).relu_())
        elif self.kind == "branch":  # some micro-batches and replicas never take it
            rare = (tokens[:, :1, None] == 0).expand_as(x)
            x = torch.where(rare, self.linear(x), x) if rare.any() else x
        elif self.kind == "dead end":
            return x, self.linear(x), tokens
        elif self.kind != "unused":
            x = self.linear(x)
        x = (x + self.shift).tanh() + (0 if skip is None else skip)
        return x, x if self.keeps else None, tokens


class Embed(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens), None, tokens


class Head(nn.Linear):
    def forward(self, values):
        return super().forward(values[0])


def random_model(chance):
    middle = [Layer(chance) for _ in range(chance.randint(2, 5))]
    model = nn.Sequential(Embed(WIDTH, WIDTH), *middle, Head(WIDTH, WIDTH))
    owners = [model[0], *(layer.linear for layer in middle), model[-1]]
    for _ in range(chance.choice([0, 1, 3])):
        one, other = chance.sample(owners, 2)
        one.weight = other.weight
    for param in list(model.parameters())[:-1]:
        param.requires_grad_(chance.random() < 0.75)
    return model.double()


def random_batch(chance, replicas, padded):
    shape = chance.randint(replicas, 7 * replicas), chance.randint(1, 4)
    inputs, targets = torch.randint(WIDTH, (2, *shape))
    padding = (torch.rand(shape) < 0.5) & padded
    padding[chance.randrange(shape[0]), 0] = False
    return inputs, targets.masked_fill(padding, -100)


def bare(outputs, targets):
    return cross_entropy(outputs.flatten(0, 1), targets.flatten())


def counted(outputs, targets):
    return bare(outputs, targets), (targets != -100).sum()


def one_case(seed):
    chance, size = random.Random(seed), dist.get_world_size()
    torch.manual_seed(seed)
    reference = random_model(chance)
    clip, loss_fn, padded = (chance.choice(pair) for pair in [(None, 0.05), (bare, counted), (False, True)])
    stages = chance.choice([count for count in (1, 2, 3, 4, size) if size % count == 0])

    def start():
        cuts = [0, *sorted(chance.sample(range(1, len(reference)), stages - 1)), len(reference)]
        pipe = Pipeline(
            copy.deepcopy(initial),
            None,
            micro_batches=chance.randint(1, 5),
            schedule=chance.choice(list(SCHEDULES)),
            recompute=chance.choice(RECOMPUTE),
            balance=[stop - start for start, stop in itertools.pairwise(cuts)],
            stages=stages,
            max_grad_norm=clip,
        )
        pipe.loss_scale = chance.choice([1.0, 512.0])
        nets = pipe, reference
        return pipe, [torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=0.1) for net in nets]

    initial = copy.deepcopy(reference)
    pipe, (ours, theirs) = start()
    for _ in range(5):
        if chance.random() < 0.2:  # go on under other settings, with new momenta
            weights = pipe.gather_state_dict()
            pipe, (ours, theirs) = start()
            pipe.load_state_dict(weights)
        overflow = chance.random() < 0.2
        inputs, targets = random_batch(chance, pipe.replicas, padded)
        own = [tensor.tensor_split(pipe.replicas)[pipe.replica] for tensor in (inputs, targets)]
        with contextlib.ExitStack() as hooks:
            if overflow and dist.get_rank() == size - 1:
                hooks.enter_context(pipe.module[-1].bias.register_hook(lambda grad: grad * torch.inf))
            loss = pipe.train_step(*own, loss_fn, ours)
        theirs.zero_grad()
        (expected := bare(reference(inputs), targets)).backward()
        assert loss.item() == pytest.approx(expected.item()) and pipe.step_skipped == overflow
        if clip:
            nn.utils.clip_grad_norm_(reference.parameters(), clip)
        if not overflow:
            theirs.step()
    expected = reference.state_dict()
    for key, value in pipe.module.state_dict().items():
        torch.testing.assert_close(value, expected[key], atol=1e-10, rtol=0, msg=f"seed {seed}: {key}")


@pytest.mark.timeout(max(180, 2 * CASES))
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_random_models_and_loops_equal_one_process(ranks, size):
    for seed in range(CASES):
        ranks(size)(one_case, 4 * seed + size)
