"""What ordinary loops do between backward and step, and to the optimizer, against one process."""

import collections
import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from data_parallel import ALL, BOTH, EXACT, SGD, Net, assert_equal, loss_of, our_step, pair, plain_step
from torch import nn, optim

from train_ddp import AllReduceOptimizer
from train_dgc import DGCOptimizer
from train_oss import ShardedOptimizer

SIZES = pytest.mark.parametrize("size", [2, 3])


def mean_loss(model, step, ranks):
    return sum(loss_of(model, step, rank) for rank in ranks) / len(ranks)


def both_ways(cls, loop):
    """`loop(model, optimizer, ranks)` trains on these ranks' slices, and returns what it has seen."""
    model, optimizer, reference, plain = pair(cls, **EXACT.get(cls, {}))
    seen = loop(model, optimizer, [dist.get_rank()])
    expected = loop(reference, plain, range(dist.get_world_size()))
    assert_equal(model, reference)
    torch.testing.assert_close(seen, expected)
    optimizer.close()


def with_grads(model):
    return [param for param in model.parameters() if param.grad is not None]


def divide(model):
    for param in with_grads(model):
        param.grad /= 4


def scale_one_layer(model):
    model.head.weight.grad.data.mul_(-0.5)
    return nn.utils.clip_grad_norm_(model.parameters(), 0.05)


def drop_the_head(model):
    model.head.zero_grad()
    return nn.utils.clip_grad_norm_(model.parameters(), 0.05)


LINES = {
    "clip": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.05),
    "clip one by one": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.05, foreach=False),
    "clip a part": lambda model: nn.utils.clip_grad_norm_(model.head.parameters(), 0.05),
    "norms": lambda model: [param.grad.detach().data.norm(2) for param in with_grads(model)],
    "divide": divide,
    "scale one layer": scale_one_layer,
    "drop the head": drop_the_head,
}
ZEROINGS = {
    "optimizer": lambda model, optimizer: optimizer.zero_grad(),
    "model": lambda model, optimizer: model.zero_grad(),
    "in place": lambda model, optimizer: model.zero_grad(set_to_none=False),
    "optimizer in place": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    "never": lambda model, optimizer: None,
}


def usual_lines(cls):
    for line in LINES.values():
        for zero in ZEROINGS.values():

            def loop(model, optimizer, ranks, line=line, zero=zero):
                seen = []
                for step in range(3):
                    mean_loss(model, step, ranks).backward()
                    seen.append(line(model))
                    optimizer.step()
                    seen.append([param.grad is None for param in model.parameters()])
                    seen.append(model.conv.weight.grad.norm())
                    zero(model, optimizer)
                return seen

            both_ways(cls, loop)


@BOTH
@SIZES
def test_the_usual_lines_give_what_they_give_in_one_process(ranks, cls, size):
    ranks(size)(usual_lines, cls)


def norm_on_one_rank(cls):
    model, optimizer, reference, _ = pair(cls)
    loss_of(model, 0, dist.get_rank()).backward()
    mean_loss(reference, 0, range(3)).backward()
    if dist.get_rank() == 1:  # which has not used `rare` itself
        torch.testing.assert_close(model.rare.weight.grad.norm(), reference.rare.weight.grad.norm())
    optimizer.step()


@BOTH
def test_one_rank_alone_can_read_a_norm(ranks, cls):
    ranks(3)(norm_on_one_rank, cls)


def traffic_with_a_clip():
    sent = []
    for clips in False, True:
        model, optimizer, _, _ = pair(ShardedOptimizer)
        loss_of(model, 0, dist.get_rank()).backward()
        if clips:
            with torch.profiler.profile() as profile:
                nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            calls = [event.name for event in profile.events() if event.name.startswith(("c10d", "gloo"))]
            assert profile.events() and not calls
        optimizer.step()
        sent.append(optimizer.bytes_sent)
    assert sent[0] == sent[1]


def test_clipping_under_sharding_sends_nothing(ranks):
    ranks(2)(traffic_with_a_clip)


def scaler(cls, unscale):
    def loop(model, optimizer, ranks):
        own_scale = 2.0 ** (10 + ranks[0]) if cls is DGCOptimizer else 1024.0
        scaler = torch.amp.GradScaler("cpu", own_scale, growth_interval=2)
        for step in range(6):
            optimizer.zero_grad()
            overflow = model.head.bias[0] * (torch.inf if step == 2 and 1 in ranks else 0)
            scaler.scale(mean_loss(model, step, ranks) + overflow).backward()
            if unscale:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1e9 if cls is DGCOptimizer else 0.05)
            scaler.step(optimizer)
            scaler.update()
        return None if cls is DGCOptimizer else scaler.get_scale()

    model, optimizer, reference, plain = pair(cls, **EXACT.get(cls, {}))
    assert loop(model, optimizer, [dist.get_rank()]) == loop(reference, plain, range(dist.get_world_size()))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-6, rtol=0)


@ALL
@SIZES
@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler_skips_an_overflow_of_one_rank_everywhere(ranks, cls, size, unscale):
    ranks(size)(scaler, cls, unscale)


def muon_beside_adamw():
    def train(wrap, ranks):
        model = Net()
        matrices = [param for param in model.parameters() if param.dim() == 2]
        others = [param for param in model.parameters() if param.dim() != 2]
        optimizers = [wrap(matrices, optim.Muon, lr=0.01), wrap(others, optim.SGD, lr=0.1, momentum=0.9)]
        norms = []
        for step in range(3):
            model.zero_grad()
            mean_loss(model, step, ranks).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
            for optimizer in optimizers:
                optimizer.step()
        return model.state_dict(), norms

    expected = train(lambda params, rule, **options: rule(params, **options), range(dist.get_world_size()))
    torch.testing.assert_close(train(ShardedOptimizer, [dist.get_rank()]), expected, atol=1e-7, rtol=0)


@SIZES
def test_one_clip_spans_two_sharded_optimizers(ranks, size):
    ranks(size)(muon_beside_adamw)


def local_clipping():
    by_hand, optimizer, _, _ = pair(DGCOptimizer)
    by_keyword, clipping, _, _ = pair(DGCOptimizer, local_grad_norm=0.05)
    for step in range(4):
        optimizer.zero_grad()
        loss_of(by_hand, step, dist.get_rank()).backward()
        assert type(copy.deepcopy(by_hand.head.weight.grad)) is torch.Tensor
        nn.utils.clip_grad_norm_(by_hand.parameters(), 0.05)
        optimizer.step()
        our_step(by_keyword, clipping, step)
    assert_equal(by_hand, by_keyword)


def test_under_dgc_the_stock_clip_is_the_papers_local_one(ranks):
    ranks(2)(local_clipping)


def later_hooks(cls):
    def damp(param):
        param.grad.mul_(0.1)

    def replace(param):
        param.grad = param.grad * 3

    def loop(model, optimizer, ranks):
        for param in model.parameters():
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(damp if param.dim() > 1 else replace)
        for step in range(4):
            optimizer.zero_grad()
            mean_loss(model, step, ranks).backward()
            optimizer.step()

    both_ways(cls, loop)


@ALL
@SIZES
def test_a_hook_that_edits_a_finished_gradient_runs_before_it_is_sent(ranks, cls, size):
    ranks(size)(later_hooks, cls)


def two_optimizers_on_one_weight(cls):
    model, whole, _, _ = pair(cls)
    part = cls(model.head.parameters(), optim.SGD, lr=0.1)
    with pytest.raises(RuntimeError, match="another optimizer"):
        loss_of(model, 0, dist.get_rank()).backward()
    whole.close()
    model.zero_grad()
    our_step(model, part, 0)


@BOTH
def test_two_optimizers_on_one_weight_are_refused_until_one_is_closed(ranks, cls):
    ranks(2)(two_optimizers_on_one_weight, cls)


def assignments(cls):
    def new_groups(model, optimizer, ranks):
        for step in range(4):
            optimizer.param_groups = [group | {"lr": 0.1 / (step + 1)} for group in optimizer.param_groups]
            optimizer.zero_grad()
            mean_loss(model, step, ranks).backward()
            optimizer.step()

    def new_state(model, optimizer, ranks):
        for step in range(4):
            if step == 2:
                optimizer.state = collections.defaultdict(dict)
            optimizer.zero_grad()
            mean_loss(model, step, ranks).backward()
            optimizer.step()

    both_ways(cls, new_groups)
    with pytest.raises(RuntimeError, match="state was replaced") if cls is DGCOptimizer else nullcontext():
        both_ways(cls, new_state)


@ALL
def test_assigned_groups_and_state_reach_the_update(ranks, cls):
    ranks(2)(assignments, cls)


def resized(cls, rows, name):
    torch.manual_seed(0)
    model = nn.Linear(4, 6)
    optimizer = cls(
        model, optim.SGD, lr=0.1, **{"dense_below": 0} if name == "weight" and cls is DGCOptimizer else {}
    )
    for param in model.parameters():
        param.data = param.data[:rows] if rows < 6 else torch.cat([param.data, param.data])
    with nullcontext() if cls is AllReduceOptimizer else pytest.raises(RuntimeError, match="resized"):
        optimizer.zero_grad()
        (model(torch.ones(4)).sum() * dist.get_rank()).backward()
        assert cls is not AllReduceOptimizer or model.bias.grad.tolist() == [0.5] * rows
        optimizer.step()


@ALL
@pytest.mark.parametrize("rows", [3, 12])
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_resized_weight_is_right_or_refused(ranks, cls, rows, name):
    ranks(2)(resized, cls, rows, name)


def round_trip(cls):
    """Casting gives each parameter a new node in autograd's graph, and converts its gradient."""

    def loop(model, optimizer, ranks):
        for step in range(4):
            optimizer.zero_grad()
            mean_loss(model, step, ranks).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            model.to(torch.complex128)
            model.to(torch.float64)

    with pytest.warns(UserWarning):
        both_ways(cls, loop)
    model, optimizer, _, _ = pair(cls)
    model.float().double()
    loss_of(model, 0, dist.get_rank()).backward()
    with pytest.raises(RuntimeError, match="zero_grad"):
        optimizer.step()


@BOTH
def test_a_model_that_is_cast_and_cast_back_is_still_averaged(ranks, cls):
    ranks(2)(round_trip, cls)


def compiled(cls):
    def loop(model, optimizer, ranks):
        is_ours = len(ranks) == 1
        update = torch.compile(optimizer.step, backend="eager") if is_ours else optimizer.step
        for step in range(2):
            optimizer.zero_grad()
            mean_loss(model, step, ranks).backward()
            update()
        torch.compiler.reset()
        forward = (
            torch.compile(model, backend="aot_eager") if is_ours else model
        )  # its gradients are still there
        with torch.no_grad():
            return loss_of(forward, 0, 0)

    both_ways(cls, loop)


@ALL
def test_a_compiled_step_and_a_model_compiled_after_a_step(ranks, cls):
    ranks(2)(compiled, cls)


def refusals(cls):
    model, optimizer, _, _ = pair(cls, **{"local_grad_norm" if cls is DGCOptimizer else "max_grad_norm": 0})
    for duplicate in copy.copy, copy.deepcopy, pickle.dumps:
        with pytest.raises(TypeError, match="state_dict"):
            duplicate(optimizer)
    with pytest.raises(ValueError, match="pass None"):
        our_step(model, optimizer, 0)


@ALL
def test_copies_and_a_bound_of_zero_are_refused(ranks, cls):
    ranks(2)(refusals, cls)


def learning_buffers(cls):
    model = Net()
    model.register_buffer("range", torch.zeros(0))
    model.register_buffer("edges", torch.eye(3).to_sparse())
    model.register_buffer("coarse", torch.zeros(2, dtype=torch.float8_e4m3fn))
    optimizer = cls(model, SGD[0], **SGD[1])
    rank = dist.get_rank()
    model.range = torch.arange(3.0 + rank)
    model.edges = model.edges * (rank + 2)
    model.coarse = torch.full((2,), rank + 1.0).to(model.coarse)
    optimizer.sync_buffers(model)
    assert model.range.tolist() == [0, 1, 2] and model.coarse.float().tolist() == [1, 1]
    assert model.edges.to_dense().equal(2 * torch.eye(3))


@ALL
def test_sync_buffers_gives_every_rank_rank_0s(ranks, cls):
    ranks(3)(learning_buffers, cls)


def edit_on_one_rank():
    model, optimizer, reference, plain = pair(ShardedOptimizer)
    with pytest.raises(RuntimeError, match="drifted"):
        for step in range(2):
            optimizer.zero_grad()
            loss_of(model, step, dist.get_rank()).backward()
            if dist.get_rank() == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            plain_step(reference, plain, step)


def test_a_clip_on_one_rank_alone_is_an_error(ranks):
    ranks(2)(edit_on_one_rank)
