"""DGCOptimizer against a direct transcription of its equations."""

import copy
import math
from collections import defaultdict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from test_data_parallel import SGD, Net, assert_equal, groups, loss_of, our_step, pair, plain_step
from torch import nn

from train_dgc import DGCOptimizer, select_exact, select_sampled


class Transcription:
    """All ranks in one process, a tensor at a time."""

    def __init__(self, model, size, ratio, warmup, nesterov, masking, half, clip):
        self.__dict__.update(locals())
        self.u, self.v, self.b = (defaultdict(float) for _ in range(3))

    def gradients(self, step, rank):
        self.model.zero_grad()
        loss_of(self.model, step, rank).backward()
        if self.clip:
            assert nn.utils.clip_grad_norm_(self.model.parameters(), self.clip) > self.clip
        return {p: p.grad for p in self.model.parameters() if p.grad is not None}

    def step(self, step):
        everyone, mu = [self.gradients(step, rank) for rank in range(self.size)], 0.9
        rho = self.ratio ** ((step * 4 // self.warmup + 1) / 5) if step < self.warmup else self.ratio
        for w in set().union(*everyone):
            eta, decay = (0.1, 0.05) if w.dim() >= 2 else (0.03, 0.0)
            grads = [found.get(w, torch.zeros_like(w)).flatten() for found in everyone]
            if w.dim() < 2:
                mean = sum(grads) / self.size
                self.u[w] = mu * self.u[w] + mean
                update = mean + mu * self.u[w] if self.nesterov else self.u[w]
            else:
                update = torch.zeros_like(grads[0])
                for rank, g in enumerate(grads):
                    u = self.u[w, rank] = mu * self.u[w, rank] + g
                    v = self.v[w, rank] = self.v[w, rank] + (g + mu * u if self.nesterov else u)
                    top = v.abs().argsort(descending=True)[: math.ceil(len(v) * rho)]
                    top = top[v[top] != 0]
                    sent = v[top].half().double() if self.half else v[top]
                    update[top] += sent / self.size
                    v[top] -= sent
                    if self.masking:
                        u[top] = 0
            d = decay * w.detach()
            self.b[w] = mu * self.b[w] + d
            w.data -= eta * (update.view(w.shape) + (d + mu * self.b[w] if self.nesterov else self.b[w]))


def transcription(ratio=0.05, warmup=0, nesterov=False, masking=True, half=False, clip=None, device="cpu"):
    model, optimizer, reference, _ = pair(
        DGCOptimizer,
        (SGD[0], SGD[1] | {"nesterov": nesterov}),
        device,
        compress_ratio=ratio,
        warmup_steps=warmup,
        momentum_masking=masking,
        half_values=half,
        local_grad_norm=clip,
    )
    optimizer.loss_scale = 64.0 if clip else 1.0
    direct = Transcription(reference, dist.get_world_size(), ratio, warmup, nesterov, masking, half, clip)
    for step in range(10):
        our_step(model, optimizer, step)
        direct.step(step)
    assert_equal(model, reference)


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
    ],
    ids=str,
)
def test_equals_the_equations(ranks, size, options):
    ranks(size)(transcription, **options)


def in_three_messages(**options):
    with mock.patch("train_dgc.MESSAGE_ENTRIES", 1):
        assert len(pair(DGCOptimizer)[1]._messages) > 1
        transcription(**options)


@pytest.mark.parametrize("options", [{"half": True}, {"ratio": 0.9}], ids=str)
def test_a_large_models_several_messages_equal_the_equations(ranks, options):
    ranks(3)(in_three_messages, **options)


def decay_switched_off():
    """Weight decay that has stopped still coasts on its momentum."""
    ours, plain = (nn.Parameter(torch.ones(4, 4)) for _ in range(2))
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


def conservation(half, selection):
    torch.manual_seed(dist.get_rank())
    weights = [nn.Parameter(torch.zeros(50, 61, dtype=torch.float64)) for _ in range(2)]
    optimizer = DGCOptimizer(weights, lr=1.0, compress_ratio=0.01, half_values=half, selection=selection)
    total = torch.zeros(2, 50, 61, dtype=torch.float64)
    for step in range(8):
        grads = torch.randn_like(total) * (1e6 if step == 3 else 1)  # beyond float16's range
        total += grads
        optimizer.zero_grad()
        (torch.stack(weights) * grads).sum().backward()
        optimizer.step()
    unsent = torch.stack([optimizer.state[weight]["residual"] for weight in weights])
    assert unsent.count_nonzero() > 0.9 * unsent.numel() and weights[0].count_nonzero() > 30
    dist.all_reduce(sent := total - unsent)
    torch.testing.assert_close(-torch.stack(weights), sent / dist.get_world_size(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("selection", ["exact", "sampled"])
def test_sent_plus_residual_is_the_summed_gradient(ranks, size, half, selection):
    ranks(size)(conservation, half, selection)


def same_index(half):
    weight, bias = nn.Parameter(torch.zeros(30, 100)), nn.Parameter(torch.zeros(10))
    optimizer, size = DGCOptimizer([weight, bias], lr=1.0, half_values=half), dist.get_world_size()
    (weight[4, 7] * (dist.get_rank() + 1) + bias.sum()).backward()
    optimizer.step()
    assert weight[4, 7].item() == pytest.approx(-(size + 1) / 2) and weight.count_nonzero() == 1
    sparse, dense = 3 * (6 if half else 8) * (size - 1), (10 + 3) * 4 * 2 * (size - 1) / size
    assert optimizer.bytes_sent == pytest.approx(sparse + dense)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("half", [False, True])
def test_repeated_indices_add_and_traffic_is_counted(ranks, size, half):
    ranks(size)(same_index, half)


@pytest.mark.parametrize("seed", range(20))
def test_selection(seed, monkeypatch):
    monkeypatch.setattr("train_dgc.BLOCKS_AT_ONCE", {"cpu": 100})  # pieces that end inside a row
    torch.manual_seed(seed)
    rows = torch.randn(3, 32 * int(torch.randint(100, 900, ()))) ** 3
    rows = rows.double() if seed % 3 == 0 else rows
    rows[1, :40] *= 1000  # the largest share a block
    k = int(torch.randint(1, 120, ()))
    expected = rows.abs().sort(descending=True).indices[:, :k]
    assert torch.equal(select_exact(rows, k).sort().values, expected.sort().values)
    for found, best in zip(select_sampled(rows, k, 0.01, seed), expected, strict=True):
        found = found[found >= 0]
        assert len(found) and set(found.tolist()) == set(best[: len(found)].tolist())


def train_and_save(load=None):
    model, optimizer, _, _ = pair(DGCOptimizer, compress_ratio=0.05, warmup_steps=8)
    if load is not None:
        optimizer.load_state_dict({} if dist.get_rank() else load)
        return optimizer.state_dict()
    for step in range(3):
        our_step(model, optimizer, step)
    state, twin = optimizer.state_dict(), copy.deepcopy(model)
    resumed = DGCOptimizer(groups(twin), compress_ratio=0.05, warmup_steps=8)
    resumed.load_state_dict(state)
    for step in range(3, 7):
        our_step(model, optimizer, step)
        our_step(twin, resumed, step)
    assert_equal(twin, model)
    return state


def test_state_resumes_and_keeps_the_mean_at_another_size(ranks):
    saved = ranks(3)(train_and_save)[0]
    moved = ranks(2)(train_and_save, saved)[0]
    for key in "residual", "velocity":
        before, after = saved["state"][0][key], moved["state"][0][key]
        assert len(before) == 3 and len(after) == 2 and not torch.equal(before[0], before[1])
        torch.testing.assert_close(after.mean(0), before.mean(0))


def refusals():
    for options, reason in [
        ({"optimizer_class": torch.optim.Adam}, "SGD only, not Adam"),
        ({"max_grad_norm": 1}, "local_grad_norm"),
        ({"dampening": 0.5}, "dampening"),
        ({"compress_ratio": 0}, "above 0"),
        ({"selection": "best"}, "exact"),
    ]:
        with pytest.raises(ValueError, match=reason):
            DGCOptimizer(Net().parameters(), **options)


def test_refusals(ranks):
    ranks(1)(refusals)
