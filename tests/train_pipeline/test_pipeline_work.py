"""What each schedule keeps alive, and what work it puts off."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from pipelines import assert_gradients, batch, gradients, layers, rows
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

from train_pipeline import Pipeline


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
        gradients(pipe, *rows(2 * count))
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
        gradients(pipe, *batch(8))
    return counter.get_total_flops(), sum(late)


def test_zero_bubble_postpones_work_and_does_none_twice(ranks):
    (total, late), (plain, _) = (ranks(2)(work_done, "zero-bubble")[1], ranks(2)(work_done, "1f1b")[1])
    assert total == plain and 0.25 * total < late < 0.34 * total


def late_weights(count):
    def build():
        torch.manual_seed(0)
        convolutions = [nn.Conv2d(2, 40, 4), nn.Conv2d(40, 40, 1), nn.Flatten()]
        return nn.Sequential(*convolutions, nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 4)).double()

    balance = [1, 5] if dist.get_world_size() == 2 else [1, 2, 3]
    pipe = Pipeline(build(), None, micro_batches=count, schedule="zero-bubble", balance=balance)
    reference, (inputs, targets), terms = build(), batch(9), []
    if pipe.last:
        pipe.module[-3].weight.register_hook(terms.append)
    cross_entropy(reference(inputs), targets).backward()
    assert_gradients(gradients(pipe, inputs, targets), reference)
    return len(terms)


@pytest.mark.parametrize(("size", "count"), [(2, 4), (2, 5), (3, 6)])
def test_each_micro_batch_adds_its_late_weight_gradient_once(ranks, size, count):
    assert ranks(size)(late_weights, count)[-1] == count
