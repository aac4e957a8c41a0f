"""Pipeline against a plain one-process loop."""

import copy
import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

from train_pipeline import SCHEDULES, Pipeline

EVERY_SCHEDULE = pytest.mark.parametrize("schedule", SCHEDULES)


class Fork(nn.Module):
    """Passes on an integer tensor, a constant, and a member whose gradient is never made."""

    def __init__(self):
        super().__init__()
        self.used, self.ignored = nn.Linear(12, 6), nn.Linear(12, 6)

    def forward(self, x):
        return self.used(x), self.ignored(x), x.argmax(1), x.shape[0]


class Join(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.table = nn.Linear(6, 6), nn.Embedding(12, 6)

    def forward(self, values):
        x, _, index, count = values
        x = self.twice(self.twice(x.view(count, 1, 6)).relu_())
        return x[:, 0] + self.table(index)


def layers(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 3, 2, stride=2),
        nn.Flatten(),
        Fork(),
        Join(),
        nn.Linear(6, 4),
    )
    return model.to(device, torch.float64, memory_format=torch.channels_last)


BALANCES = {1: [7], 2: [1, 6], 3: [1, 4, 2], 4: [1, 1, 3, 2]}  # at 4, a stage has no parameters


def batch(size, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, 2, 4, 4, generator=generator, dtype=torch.float64)
    return inputs.to(device), torch.randint(4, (size,), generator=generator).to(device)


def assert_gradients(pipe, reference, **tolerance):
    expected = dict(reference.named_parameters())
    for name, param in pipe.module.named_parameters():
        torch.testing.assert_close(param.grad, expected[name].grad, **tolerance or {"atol": 1e-12, "rtol": 0})


def equivalence(
    schedule, count, stages=None, clip=None, scale=1.0, nccl_order=False, device="cpu", **options
):
    stages, reference = stages or dist.get_world_size(), layers(device)
    pipe = Pipeline(
        layers(device),
        None,
        micro_batches=count,
        schedule=schedule,
        balance=BALANCES[stages],
        stages=stages,
        max_grad_norm=clip,
        **options,
    )
    pipe.loss_scale, pipe._gloo = scale, pipe._gloo and not nccl_order
    optimizers = [
        torch.optim.SGD(m.parameters(), 0.1, momentum=0.9, weight_decay=0.1) for m in (pipe, reference)
    ]
    for step, size in enumerate([8, 8, 2, 11, 8]):
        inputs, targets = batch(size * pipe.replicas, step, device)
        mine = slice(pipe.replica * size, (pipe.replica + 1) * size)
        for optimizer in optimizers if step != 1 else []:  # step 1 adds to step 0's gradients
            optimizer.zero_grad()
        loss = pipe.train_step(
            inputs[mine] if pipe.first else None, targets[mine] if pipe.last else None, cross_entropy
        )
        (expected := cross_entropy(reference(inputs), targets)).backward()
        if clip:
            norm = nn.utils.clip_grad_norm_(reference.parameters(), clip).item()
            assert norm > clip and pipe.grad_norm == pytest.approx(norm)
        assert loss.item() == pytest.approx(expected.item())
        assert_gradients(pipe, reference)
        for optimizer in optimizers:
            optimizer.step()
    outputs = pipe.predict(inputs)
    torch.testing.assert_close(outputs, reference(inputs).detach() if pipe.last else None)
    torch.testing.assert_close(
        pipe.gather_state_dict(), {} if dist.get_rank() else dict(reference.cpu().state_dict())
    )
    pipe.load_state_dict({} if dist.get_rank() else layers().state_dict())
    torch.testing.assert_close(
        pipe.gather_state_dict(), {} if dist.get_rank() else dict(layers().state_dict())
    )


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


def noisy():
    torch.manual_seed(0)
    block = lambda: [nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.5)]  # noqa: E731
    return nn.Sequential(*block(), *block(), nn.Linear(6, 4))


def rows(count):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, 6, generator=generator), torch.randint(4, (count,), generator=generator)


def recomputation(schedule, half, deferred, device="cpu"):
    results = []
    for recompute in "never", "always", "except-last":
        balance = [3, 4] if dist.get_world_size() == 2 else None
        pipe = Pipeline(
            noisy(),
            rows(14)[0],
            micro_batches=3,
            schedule=schedule,
            balance=balance,
            recompute=recompute,
            deferred_batch_norm=deferred,
            device=device,
        )
        calls = []
        pipe.module.register_forward_hook(lambda *_: calls.append(1))  # noqa: B023
        torch.manual_seed(dist.get_rank())
        with torch.autocast(device, torch.bfloat16, enabled=half):
            loss = pipe.train_step(*rows(14), cross_entropy)
        assert len(calls) == {"never": 3, "always": 6, "except-last": 5}[recompute]
        results.append(
            [
                loss,
                [p.grad for p in pipe.parameters()],
                pipe.module.state_dict(),
                torch.rand(3, device=device),
            ]
        )
        torch.testing.assert_close(results[-1], results[0], atol=0, rtol=0)
    assert pipe.module[1].num_batches_tracked == (1 if deferred else 3)


@EVERY_SCHEDULE
@pytest.mark.parametrize(("half", "deferred"), [(False, False), (True, False), (False, True)])
def test_recomputation_replays_dropout_autocast_and_batch_norm(ranks, schedule, half, deferred):
    ranks(2)(recomputation, schedule, half, deferred)


def batch_norm(deferred, momentum):
    model = nn.Sequential(nn.Identity(), nn.BatchNorm1d(6, momentum=momentum), nn.Linear(6, 4))
    pipe = Pipeline(model, None, micro_batches=3, balance=[1, 2], deferred_batch_norm=deferred)
    reference, (inputs, targets) = nn.BatchNorm1d(6, momentum=momentum), rows(14)
    for step in range(2):
        pipe.train_step(inputs + step, targets, cross_entropy)
        for piece in (inputs + step).tensor_split(1 if deferred else 3):
            reference(piece)
    if pipe.last:
        torch.testing.assert_close(model[1].state_dict(), reference.state_dict())


@pytest.mark.parametrize(("deferred", "momentum"), [(False, 0.1), (True, 0.1), (True, None)])
def test_batch_norm_statistics(ranks, deferred, momentum):
    ranks(2)(batch_norm, deferred, momentum)


def measuring(balance):
    model, (inputs, _) = noisy(), rows(14)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    pipe = Pipeline(model, inputs, micro_batches=2, balance=balance)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(state, torch.get_rng_state()) and all(p.grad is None for p in model.parameters())
    assert [cost.weight_bytes for cost in pipe.costs[:3]] == [168, 48, 0]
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
    mock.patch("train_pipeline._now", side_effect=itertools.accumulate(ticks)).start()
    return Pipeline(nn.Sequential(*(nn.Linear(6, 6) for _ in range(6))), rows(2)[0]).balance


@pytest.mark.parametrize("start", [0, 20, 60])
def test_a_slow_spell_does_not_move_the_cut(ranks, start):
    assert ranks(2)(slow_spell, start)[0] == [3, 3]


class Ragged(nn.Module):
    def forward(self, x):
        return x[:, : int(x[0, 0])]


def refusals():
    tied = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    tied[1].weight = tied[0].weight
    for model, options, reason in [
        (tied, {}, r"share a weight \(0.weight, 1.weight\)"),
        (tied[:1], {}, "1 layers cannot fill 2 stages"),
        (noisy(), {"balance": [3, 3]}, "add up to 7"),
        (noisy(), {"schedule": "fast"}, "gpipe"),
        (noisy(), {"stages": 3}, "must divide"),
    ]:
        with pytest.raises(ValueError, match=reason):
            Pipeline(model, rows(16)[0], **options)
    pipe = Pipeline(noisy(), None, balance=[3, 4])
    with pytest.raises(ValueError, match="16 inputs and the last 15"):
        pipe.train_step(rows(16)[0], rows(15)[1], cross_entropy)
    with pytest.raises(ValueError, match="0.bias"):
        pipe.load_state_dict({})


def test_refusals(ranks):
    ranks(2)(refusals)


def shapes_from_data():
    pipe = Pipeline(nn.Sequential(Ragged(), nn.Identity()), None, micro_batches=1, balance=[1, 1])
    pipe.predict(torch.ones(2, 4))
    if pipe.first:
        with pytest.raises(ValueError, match="depend on the data"):
            pipe.predict(torch.full((2, 4), 2.0))
        dist.send(torch.ones(2, 1), 1)  # release the other stage
    else:
        pipe.predict(None)


def test_shapes_that_depend_on_the_data_are_refused(ranks):
    ranks(2)(shapes_from_data)


def live_activations(schedule):
    peaks = []
    for count in 4, 32:
        model, alive, peak = nn.Sequential(*(nn.Linear(6, 6) for _ in range(6))), [], [0]

        def watch(_, inputs, alive=alive, peak=peak):
            alive.append(weakref.ref(inputs[0].untyped_storage()))
            peak[0] = max(peak[0], sum(storage() is not None for storage in alive))

        pipe = Pipeline(model, None, micro_batches=count, schedule=schedule, balance=[2, 2, 2])
        pipe.module[1].register_forward_pre_hook(watch)
        gc.disable()  # nothing may hide in a cycle
        pipe.train_step(*rows(2 * count), cross_entropy)
        assert all(storage() is None for storage in alive)
        gc.enable()
        peaks.append(peak[0])
    return peaks


def test_live_activations(ranks):
    assert ranks(3)(live_activations, "gpipe") == [[4, 32]] * 3
    assert ranks(3)(live_activations, "1f1b") == [[3, 3], [2, 2], [1, 1]]
    assert ranks(3)(live_activations, "zero-bubble") == [[3, 3]] * 3
    assert ranks(3)(live_activations, "zero-bubble-h2") == [[4, 5]] * 3


def work_done(schedule):
    pipe = Pipeline(layers(), None, micro_batches=2, schedule=schedule, balance=[1, 6])
    counter, late = FlopCounterMode(display=False), []

    class Timer:
        def __init__(self, label):
            self.label = label

        def __enter__(self):
            self.before = counter.get_total_flops()

        def __exit__(self, *_):
            late.append((counter.get_total_flops() - self.before) * (self.label == "G"))

    pipe.timer = Timer
    with counter:
        pipe.train_step(*batch(8), cross_entropy)
    return counter.get_total_flops(), sum(late)


def test_zero_bubble_postpones_work_and_does_none_twice(ranks):
    (total, late), (plain, _) = (ranks(2)(work_done, "zero-bubble")[1], ranks(2)(work_done, "1f1b")[1])
    assert total == plain and 0.25 * total < late < 0.34 * total


def heavy_weights(count):
    def build():
        torch.manual_seed(0)
        convolutions = [nn.Conv2d(2, 40, 4), nn.Conv2d(40, 40, 1), nn.Flatten()]
        return nn.Sequential(*convolutions, nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 4)).double()

    balance = [1, 5] if dist.get_world_size() == 2 else [1, 2, 3]
    pipe = Pipeline(build(), None, micro_batches=count, schedule="zero-bubble", balance=balance)
    reference, (inputs, targets), terms = build(), batch(9), []
    if pipe.last:
        pipe.module[-3].weight.register_hook(terms.append)
    pipe.train_step(inputs, targets, cross_entropy)
    cross_entropy(reference(inputs), targets).backward()
    assert_gradients(pipe, reference)
    return len(terms)


@pytest.mark.parametrize(("size", "count", "joined"), [(2, 4, 2), (2, 5, 3), (3, 6, 2)])
def test_heavy_weights_take_several_micro_batches_at_once(ranks, size, count, joined):
    assert ranks(size)(heavy_weights, count)[-1] == joined


def half_precision_and_overflow(schedule):
    model, (inputs, targets) = layers().float(), batch(8)
    reference, inputs = copy.deepcopy(model), inputs.float()
    pipe = Pipeline(model, None, micro_batches=1, schedule=schedule, balance=BALANCES[3])
    with torch.autocast("cpu", torch.bfloat16):
        pipe.train_step(inputs, targets, cross_entropy)
        expected = cross_entropy(reference(inputs), targets)
    expected.backward()
    assert_gradients(pipe, reference, atol=1e-3, rtol=2**-7)  # one rounding of bfloat16
    model[0].bias.register_hook(lambda grad: grad * float("inf"))
    pipe.train_step(inputs, targets, cross_entropy)
    assert pipe.step_skipped and all(param.grad is None for param in pipe.parameters())


@EVERY_SCHEDULE
def test_bf16_and_an_overflow_in_one_stage(ranks, schedule):
    ranks(3)(half_precision_and_overflow, schedule)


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
            cross_entropy(net(inputs), targets).backward()
        else:
            pipe.train_step(inputs, targets, cross_entropy)
            assert_gradients(pipe, reference)


def test_a_frozen_stage_thaws_and_inputs_are_a_tuple(ranks):
    ranks(2)(thawing_and_tuples_in)
