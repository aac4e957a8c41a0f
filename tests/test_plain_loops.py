"""Each script's `plain_loop`, against one process and against the script's tuned class."""

import ast
import importlib

import pytest
import torch
import torch.distributed as dist
from data_parallel import PAPER
from jobs import EVERY, ROOT, assert_same
from references import dense_weights, dgc_weights, slices, small_net, whole_batches
from torch.nn.functional import cross_entropy

import train_pipeline
from fourways.job.memory import Tensors
from train_ddp import AllReduceOptimizer
from train_dgc import DGCOptimizer
from train_oss import ShardedOptimizer

CLASSES = {"ddp": AllReduceOptimizer, "oss": ShardedOptimizer, "dgc": DGCOptimizer}
LR = 0.1
SIZES = pytest.mark.parametrize("size", [1, 2, 3])
MOMENTA = pytest.mark.parametrize("options", [{}, {"momentum": 0.5}], ids=str)


def one_process(batches, momentum=0.9):
    model = small_net()
    return dense_weights(model, batches, torch.optim.SGD(model.parameters(), LR, momentum))


def plain_and_tuned(strategy, **options):
    """The weights that each reaches, from this rank's own seed and slices."""
    rank = dist.get_rank()
    batches = slices(whole_batches(), rank, dist.get_world_size())
    plain, tuned = small_net(rank), small_net(rank)
    plain_loop = importlib.import_module(f"train_{strategy}").plain_loop
    assert plain_loop(plain, iter(batches), cross_entropy, lr=LR, **options) is None
    options = {"momentum": 0.9} | PAPER.get(CLASSES[strategy], {}) | options
    optimizer = CLASSES[strategy](tuned.parameters(), torch.optim.SGD, lr=LR, **options)
    return plain.state_dict(), dense_weights(tuned, batches, optimizer)


def assert_all_reach(results, expected):
    for plain, tuned in results:
        assert_same(plain, expected, 1e-9)
        assert_same(plain, tuned, 1e-9)
        assert_same(plain, results[0][0])


@SIZES
@MOMENTA
@pytest.mark.parametrize("strategy", ["ddp", "oss"])
def test_a_dense_loop_is_sgd_on_the_whole_batch(ranks, strategy, size, options):
    results = ranks(size)(plain_and_tuned, strategy, **options)
    assert_all_reach(results, one_process(whole_batches(), **options))


@SIZES
@MOMENTA
def test_dgc_at_ratio_one_is_sgd_on_the_whole_batch(ranks, size, options):
    results = ranks(size)(plain_and_tuned, "dgc", compress_ratio=1, **options)
    assert_all_reach(results, one_process(whole_batches(), **options))


@SIZES
@MOMENTA
@pytest.mark.parametrize("ratio", [None, 0.05, 0.6])
def test_dgc_below_ratio_one_equals_the_equations(ranks, size, ratio, options):
    given = {} if ratio is None else {"compress_ratio": ratio}
    results = ranks(size)(plain_and_tuned, "dgc", **given, **options)
    batches = whole_batches()
    expected = dgc_weights(small_net(), batches, size, [LR] * len(batches), ratio=ratio or 0.001, **options)
    assert_all_reach(results, expected)


def own_stage(batch_size, momentum=None, micro_batches=None, schedule=None):
    """The weights of this rank's layers, after the plain loop and after Pipeline."""
    rank, size = dist.get_rank(), dist.get_world_size()
    plain, tuned, batches = small_net(), small_net(), whole_batches(batch_size)
    cuts = [len(plain) * stage // size for stage in range(size + 1)]
    given = {"momentum": momentum, "micro_batches": micro_batches, "schedule": schedule}
    given = {key: value for key, value in given.items() if value is not None}
    assert train_pipeline.plain_loop(plain, iter(batches), cross_entropy, lr=LR, **given) is None

    balance = [cuts[stage + 1] - cuts[stage] for stage in range(size)]
    pipe = train_pipeline.Pipeline(tuned, None, micro_batches=micro_batches or 4, balance=balance)
    optimizer = torch.optim.SGD(pipe.parameters(), LR, momentum or 0.9)
    for inputs, targets in batches:
        pipe.train_step(inputs, targets, cross_entropy, optimizer)
    return plain[cuts[rank] : cuts[rank + 1]].state_dict(), pipe.module.state_dict()


@SIZES
@pytest.mark.parametrize(
    ("batch_size", "momentum", "micro_batches"),
    [(16, None, None), (18, None, None), (7, 0.5, 3), (5, 0.5, 1)],
)
@pytest.mark.parametrize("schedule", [None, "gpipe", "zero-bubble-h2"])
def test_the_pipelines_loop_is_sgd_on_the_whole_batch(
    ranks, size, batch_size, momentum, micro_batches, schedule
):
    whole = {}
    for plain, tuned in ranks(size)(own_stage, batch_size, momentum, micro_batches, schedule):
        assert_same(plain, tuned, 1e-9)
        whole |= plain
    assert_same(whole, one_process(whole_batches(batch_size), momentum or 0.9), 1e-9)


def most_held_by_the_first_stage(schedule):
    model, held = small_net(), [0]
    model[0].register_forward_hook(lambda *_: held.append(held[-1] + 1))
    model[0].weight.register_hook(lambda _: held.append(held[-1] - 1))
    train_pipeline.plain_loop(
        model, whole_batches(16), cross_entropy, lr=LR, micro_batches=8, schedule=schedule
    )
    return max(held)


@pytest.mark.parametrize(("schedule", "held"), [("gpipe", 8), ("1f1b", 3)])
def test_the_pipelines_loop_follows_its_schedule(ranks, schedule, held):
    assert ranks(3)(most_held_by_the_first_stage, schedule)[0] == held


def peak_above_the_weights(strategy):
    model = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(12)])
    batches = [(torch.ones(1, 64), torch.tensor([0]))] * 3
    with Tensors(model.parameters()) as counter:
        weights = counter.live
        importlib.import_module(f"train_{strategy}").plain_loop(model, batches, cross_entropy, lr=LR)
    return (counter.peak - weights) / weights


@pytest.mark.parametrize("size", [2, 3])
def test_zero_1s_loop_keeps_only_its_share_of_the_velocities(ranks, size):
    ddp, oss = (max(ranks(size)(peak_above_the_weights, strategy)) for strategy in ("ddp", "oss"))
    assert ddp - oss == pytest.approx(1 - 1 / size, abs=0.02)


@EVERY
def test_a_script_opens_with_its_plain_loop_and_then_its_program(strategy):
    module = ast.parse((ROOT / f"train_{strategy}.py").read_text())
    loop, parser, main, *_ = (
        node for node in module.body if isinstance(node, ast.FunctionDef | ast.ClassDef)
    )
    assert (loop.name, parser.name, main.name) == ("plain_loop", "make_parser", "main")
