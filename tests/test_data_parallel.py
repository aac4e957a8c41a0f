"""AllReduceOptimizer and ShardedOptimizer against a plain one-process loop."""

import copy
import gc
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import train_ddp
import train_oss
from train_ddp import AllReduceOptimizer
from train_dgc import DGCOptimizer
from train_oss import ShardedOptimizer

BOTH = pytest.mark.parametrize("cls", [AllReduceOptimizer, ShardedOptimizer])
ALL = pytest.mark.parametrize("cls", [AllReduceOptimizer, ShardedOptimizer, DGCOptimizer])
SGD = optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}
RULES = {
    "sgd": SGD,
    "fused-sgd": (optim.SGD, SGD[1] | {"nesterov": True, "fused": True}),
    "adam": (optim.Adam, {"lr": 0.01, "weight_decay": 0.05}),
    "fused-adamw": (optim.AdamW, {"lr": 0.01, "weight_decay": 0.05, "fused": True}),
    "rmsprop": (optim.RMSprop, {"lr": 0.01, "momentum": 0.9}),
}


class Net(nn.Module):
    """With a channels-last kernel, a scalar, a frozen layer, an idle one and a rare branch."""

    def __init__(self, seed=0, device="cpu"):
        super().__init__()
        torch.manual_seed(seed)
        self.conv, self.gain = nn.Conv2d(2, 3, 2), nn.Parameter(torch.rand(()) + 1)
        self.frozen = nn.Linear(12, 12).requires_grad_(False)
        self.idle, self.rare, self.head = nn.Linear(5, 5), nn.Linear(12, 12), nn.Linear(12, 4)
        self.to(device, torch.float64, memory_format=torch.channels_last)

    def forward(self, x, rare=False):
        x = self.frozen(self.conv(x).flatten(1).tanh()) * self.gain
        x = x + self.rare(x) if rare else x
        return nn.functional.linear(x, self.head.weight, self.head.bias)  # no module hook sees this


def loss_of(model, step, rank, piece=0):
    generator = torch.Generator().manual_seed(1000 * step + 10 * rank + piece)
    x = torch.randn(4, 2, 3, 3, generator=generator, dtype=torch.float64).to(model.gain.device)
    labels = torch.randint(4, (4,), generator=generator).to(x.device)
    return nn.functional.cross_entropy(model(x, rare=rank == 0 and step % 2 == 0), labels)


def groups(model):
    small = [p for p in model.parameters() if p.dim() < 2]
    return [
        {"params": [p for p in model.parameters() if p.dim() >= 2]},
        {"params": small, "lr": 0.03, "weight_decay": 0},
    ]


def plain_step(model, optimizer, step, pieces=1, clip=None):
    size = dist.get_world_size()
    optimizer.zero_grad()
    (sum(loss_of(model, step, r, i) for r in range(size) for i in range(pieces)) / size).backward()
    norm = clip and nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    return norm


def our_step(model, optimizer, step, pieces=1):
    optimizer.zero_grad(set_to_none=True)
    for i in range(pieces):
        with optimizer.no_sync() if i < pieces - 1 else nullcontext():
            (loss_of(model, step, dist.get_rank(), i) * optimizer.loss_scale).backward()
    optimizer.step()


def pair(cls, rule=SGD, device="cpu", **options):
    """Our model and optimizer, from this rank's own seed, and the reference's, from rank 0's."""
    for module in train_ddp, train_oss:  # many buckets, which cut through tensors
        mock.patch.object(module, "BUCKET_BYTES", {"cpu": 400, "cuda": 400}).start()
    mock.patch.object(train_oss, "BUCKETS_IN_FLIGHT", 3).start()
    model, reference = Net(dist.get_rank(), device), Net(0, device)
    return (
        model,
        cls(groups(model), rule[0], **rule[1], **options),
        reference,
        rule[0](groups(reference), **rule[1]),
    )


def assert_equal(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-9, rtol=0)
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, {key: value.cpu() for key, value in model.state_dict().items()})
    torch.testing.assert_close(everyone[0], everyone[-1], atol=0, rtol=0)


def equivalence(cls, rule, clip=None, pieces=1, scale=1.0, overlap=False, native=False, device="cpu"):
    model, optimizer, reference, plain = pair(cls, RULES[rule], device, max_grad_norm=clip)
    optimizer.loss_scale = scale
    if overlap:
        optimizer.overlap_forward(model)
    if native:
        optimizer._use_sends = False
    schedulers = [optim.lr_scheduler.StepLR(o, 2, 0.5) for o in (optimizer, plain)]
    for step in range(5):
        our_step(model, optimizer, step, pieces)
        norm = plain_step(reference, plain, step, pieces, clip)
        if clip:
            assert norm > clip and optimizer.grad_norm == pytest.approx(norm.item(), rel=1e-9)
        for scheduler in schedulers:
            scheduler.step()
    assert_equal(model, reference)
    assert torch.equal(model.idle.weight, Net(0, device).idle.weight)
    state = optimizer.state_dict()
    if cls is ShardedOptimizer and dist.get_rank():
        assert state == {}
    else:
        torch.testing.assert_close(state["state"], plain.state_dict()["state"], check_device=False)
        assert state["param_groups"] == plain.state_dict()["param_groups"]


@BOTH
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_equals_one_process(ranks, cls, rule, size):
    ranks(size)(equivalence, cls, rule)
    ranks(size)(equivalence, cls, rule, clip=0.05, pieces=3, scale=1024.0)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("native", [False, True])
def test_weights_arriving_in_forward_and_the_collectives_for_nccl(ranks, size, native):
    ranks(size)(equivalence, ShardedOptimizer, "sgd", overlap=True, native=native)


def forward_waits_for_a_late_rank():
    import time

    model, optimizer, reference, plain = pair(ShardedOptimizer)
    optimizer.overlap_forward(model)
    optimizer.inner.register_step_post_hook(lambda *_: time.sleep(0.1 * dist.get_rank()))
    for step in range(3):
        our_step(model, optimizer, step)
        assert optimizer._arriving
        plain_step(reference, plain, step)
    assert_equal(model, reference)


def test_forward_waits_for_a_late_rank(ranks):
    ranks(2)(forward_waits_for_a_late_rank)


def freed_gradients():
    model, optimizer, reference, plain = pair(ShardedOptimizer, free_gradients=True, max_grad_norm=0.05)
    for step in range(4):
        our_step(model, optimizer, step, pieces=2)
        plain_step(reference, plain, step, pieces=2, clip=0.05)
    assert_equal(model, reference)
    loss_of(model, 0, dist.get_rank()).backward()
    assert all(param.grad is None for param in model.parameters())
    with pytest.raises(RuntimeError, match="no_sync"):
        loss_of(model, 1, dist.get_rank()).backward()
    optimizer.close()


@pytest.mark.parametrize("size", [1, 3])
def test_freed_gradients(ranks, size):
    ranks(size)(freed_gradients)


def unusual_loops(cls):
    options = {"compress_ratio": 1} if cls is DGCOptimizer else {}
    model, optimizer, reference, plain = pair(cls, **options)
    rank = dist.get_rank()
    loss_of(model, 8, rank).backward()  # zeroed without a step
    optimizer.zero_grad()
    for piece in range(2):  # twice without no_sync
        loss_of(model, 0, rank, piece).backward()
    optimizer.step()
    plain_step(reference, plain, 0, pieces=2)

    def closure():
        model.zero_grad()
        (loss := loss_of(model, 1, rank)).backward()
        return loss

    expected = loss_of(model, 1, rank)
    assert optimizer.step(closure) == expected
    plain_step(reference, plain, 1)
    optimizer.zero_grad()
    with optimizer.no_sync():  # no backward communicates
        loss_of(model, 2, rank).backward()
    optimizer.step()
    plain_step(reference, plain, 2)
    for net, stepper in (model, optimizer), (reference, plain):  # one rank has no backward at all
        stepper.zero_grad(set_to_none=False)
        if net is reference or rank == 0:
            (loss_of(net, 3, 0) / (dist.get_world_size() if net is reference else 1)).backward()
        stepper.step()
    assert_equal(model, reference)


@ALL
def test_unusual_loops(ranks, cls):
    ranks(3)(unusual_loops, cls)


def overflow(cls, device="cpu"):
    model, optimizer, _, _ = pair(cls, device=device)
    twin, undisturbed, _, _ = pair(cls, device=device)
    for step in range(3):
        if step == 1:
            optimizer.zero_grad()
            poison = model.head.weight[-1, -1] * (
                float("inf") if dist.get_rank() == 1 % dist.get_world_size() else 0
            )
            (loss_of(model, 7, dist.get_rank()) + poison).backward()
            optimizer.step()
            assert optimizer.step_skipped
        our_step(model, optimizer, step)
        our_step(twin, undisturbed, step)
        assert not optimizer.step_skipped
    assert_equal(model, twin)
    torch.testing.assert_close(optimizer.state_dict().get("state"), undisturbed.state_dict().get("state"))


@ALL
def test_one_infinite_gradient_is_skipped_by_all(ranks, cls):
    ranks(3)(overflow, cls)


def half_weights(cls):
    weight = nn.Parameter(torch.zeros(100, 100, dtype=torch.float16))
    optimizer = cls([weight], optim.SGD, lr=1.0)
    optimizer.loss_scale = 4096.0
    weight.backward(torch.full_like(weight, 4096.0))
    optimizer.step()
    assert not optimizer.step_skipped and (weight == -1).all()


@BOTH
def test_a_scaled_norm_beyond_float16_is_no_overflow(ranks, cls):
    ranks(2)(half_weights, cls)


def stock_tools(cls, tool):
    model, optimizer, reference, plain = pair(cls)
    scaler = torch.amp.GradScaler("cpu", enabled=tool != "clip")
    remedy = "loss_scale" if tool == "scaler" else "_grad_norm="
    with nullcontext() if cls is AllReduceOptimizer else pytest.raises(RuntimeError, match=remedy):
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step, dist.get_rank())).backward()
            if tool == "clip":
                nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            scaler.step(optimizer)
            scaler.update()
            plain_step(reference, plain, step, clip=0.05 if tool == "clip" else None)
        assert_equal(model, reference)


@ALL
@pytest.mark.parametrize("tool", ["clip", "scaler"])
def test_stock_clipping_and_scaler_work_or_are_refused(ranks, cls, tool):
    ranks(2)(stock_tools, cls, tool)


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


def changing_parameters(cls):
    model, optimizer, reference, plain = pair(cls)
    for net in model, reference:
        net.frozen.requires_grad_()
    with nullcontext() if cls is AllReduceOptimizer else pytest.raises(RuntimeError, match="unfrozen"):
        our_step(model, optimizer, 0)
        plain_step(reference, plain, 0)
        assert_equal(model, reference)
    extra = nn.Parameter(torch.full((3,), float(dist.get_rank())))
    with nullcontext() if cls is AllReduceOptimizer else pytest.raises(RuntimeError, match="build a new"):
        optimizer.add_param_group({"params": [extra], "weight_decay": 0})
        optimizer.zero_grad()
        (extra.sum() * dist.get_rank()).backward()
        optimizer.step()
        torch.testing.assert_close(extra.detach(), torch.full((3,), -0.05))
    table = nn.Embedding(4, 4, sparse=True)
    optimizer = cls(table.parameters(), optim.SGD, lr=0.1)
    with pytest.raises(ValueError, match="sparse=False"):
        table(torch.tensor([1])).sum().backward()
        optimizer.step()


@ALL
def test_thawed_added_and_sparse_parameters(ranks, cls):
    ranks(2)(changing_parameters, cls)


def equal_shards():
    mock.patch.object(train_oss, "BUCKET_BYTES", {"cpu": 1 << 20}).start()
    params = [nn.Parameter(torch.ones(750, 1001)), nn.Parameter(torch.ones(250_003))]
    sent = []
    for cls in AllReduceOptimizer, ShardedOptimizer:  # fewer tensors than ranks
        optimizer = cls(params, optim.Adam)
        sum(param.sum() for param in params).backward()
        optimizer.step()
        optimizer.close()
        sent.append(optimizer.bytes_sent)
    held = sum(state["exp_avg"].numel() for state in optimizer.state.values())
    assert held == pytest.approx(sum(p.numel() for p in params) / dist.get_world_size(), rel=0.001)
    assert sent[1] == pytest.approx(sent[0], rel=0.001)


@pytest.mark.parametrize("size", [3, 4])
def test_shards_are_equal_with_one_huge_tensor(ranks, size):
    ranks(size)(equal_shards)


def state_moves(source, target):
    rule = RULES["fused-adamw"]
    model, optimizer, reference, plain = pair(source, rule)
    for step in range(4):
        if step == 2:
            optimizer.param_groups[0]["lr"] = plain.param_groups[0]["lr"] = 0.02
            state = copy.deepcopy(optimizer.state_dict() if source is target else plain.state_dict())
            optimizer.close()
            optimizer = target(groups(model), rule[0], **rule[1])
            optimizer.load_state_dict({} if target is ShardedOptimizer and dist.get_rank() else state)
        our_step(model, optimizer, step)
        plain_step(reference, plain, step)
    assert_equal(model, reference)


@BOTH
@pytest.mark.parametrize("source", [AllReduceOptimizer, ShardedOptimizer])
def test_state_dict_moves_between_classes(ranks, source, cls):
    ranks(3)(state_moves, source, cls)


def lonely_call(cls):
    module = __import__(cls.__module__)
    model, optimizer, _, _ = pair(cls)
    if dist.get_rank() == 0:
        module.PATIENCE = 0.2
        with pytest.raises(RuntimeError, match="every rank must call state_dict"):
            optimizer.state_dict()
        module.PATIENCE = 30.0
    dist.barrier()
    assert bool(optimizer.state_dict()) == (dist.get_rank() == 0)


@pytest.mark.parametrize("cls", [ShardedOptimizer, DGCOptimizer])
def test_state_dict_from_one_rank_ends_with_the_reason(ranks, cls):
    ranks(2)(lonely_call, cls)


def adversaries(cls):
    def play(make, ranks):
        torch.manual_seed(0)
        maker, critic = (nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double() for _ in range(2))
        players = [(make(critic.parameters()), 1), (make(maker.parameters()), -1)]
        for step in range(3):
            for optimizer, sign in players:
                optimizer.zero_grad()
                noise = torch.tensor([[step, rank, 1.0] for rank in ranks]).double()
                (sign * critic(maker(noise)).mean()).backward()
                optimizer.step()
        return nn.Sequential(maker, critic)

    options = SGD[1] | ({"compress_ratio": 1} if cls is DGCOptimizer else {})
    ours = play(lambda params: cls(params, optim.SGD, **options), [dist.get_rank()])
    assert_equal(ours, play(lambda params: optim.SGD(params, **SGD[1]), range(dist.get_world_size())))


@ALL
def test_two_optimizers_share_a_loop(ranks, cls):
    ranks(2)(adversaries, cls)


def reentrant_checkpoints(cls):
    def run(make, ranks):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))).double()
        optimizer, x = (make(model.parameters()), torch.tensor([[r + 1.0] * 8 for r in ranks]).double())
        checkpoint(model[1:], model[0](x), use_reentrant=True).mean().backward()
        optimizer.step()
        return model

    ours = run(lambda params: cls(params, optim.SGD, lr=0.1), [dist.get_rank()])
    assert_equal(ours, run(lambda params: optim.SGD(params, lr=0.1), range(2)))


@BOTH
def test_reentrant_checkpoints(ranks, cls):
    ranks(2)(reentrant_checkpoints, cls)


def lifetime_and_buffers(cls):
    model, optimizer, _, _ = pair(cls)
    norm = nn.BatchNorm1d(2)
    norm.running_mean.fill_(dist.get_rank())
    optimizer.sync_buffers(norm)
    assert norm.running_mean.tolist() == [0.5, 0.5]
    alive = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert alive() is None
    if dist.get_rank() == 0:  # with a live hook this would wait for the other rank
        loss_of(model, 0, 0).backward()


@ALL
def test_hooks_are_weak_and_buffers_average(ranks, cls):
    ranks(2)(lifetime_and_buffers, cls)


def subgroup(cls):
    group = dist.new_group([1, 2])
    if dist.get_rank():
        weight = nn.Parameter(torch.full((2, 2), float(dist.get_rank())))
        options = {"compress_ratio": 0.99} if cls is DGCOptimizer else {}
        optimizer = cls([weight], optim.SGD, lr=1.0, group=group, **options)
        (weight.sum() * dist.get_rank()).backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        assert weight.tolist() == [[-0.5] * 2] * 2


@ALL
def test_a_group_without_rank_0(ranks, cls):
    ranks(3)(subgroup, cls)
