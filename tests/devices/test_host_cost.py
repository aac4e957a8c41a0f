"""What costs a GPU's host time, counted on the CPU: operations, buckets, overlap and kernel searches."""

import warnings
from unittest import mock

import pytest
import torch
import user_job
from jobs import NOISY, ROOT, STRATEGIES, TABLE, USER
from ranks import run_main
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import common
import train_ddp
import train_oss
from bench import host
from fourways.checkpoints.checkpoints import Checkpoints
from train_pipeline import Pipeline

MOST_EXTRA_OPERATIONS = 150


def extra_operations(name):
    torch.manual_seed(0)
    tokens = torch.randint(256, (host.MICRO_BATCHES, host.TOKENS))
    ours, plain = (host.count(make(tokens)) for make in host.CONTENDERS[name])
    assert ours.total() - plain.total() <= MOST_EXTRA_OPERATIONS, (ours - plain).most_common(9)


@pytest.mark.parametrize("name", list(host.CONTENDERS)[1:])
def test_a_class_adds_few_operations(ranks, name):
    ranks(2)(extra_operations, name)


def extra_in_a_script(strategy, precision, out):
    half = precision == "bf16-weights"
    model, (inputs, targets) = user_job.many_buffers(7), user_job.table()[0][:8]
    for layer in model if half and strategy != "dgc" else []:
        layer.to(torch.bfloat16 if isinstance(layer, nn.Linear) else torch.float32)

    def backward():
        with torch.autocast("cpu", enabled=half):
            nn.functional.cross_entropy(model(inputs), targets).backward()

    plain, totals = host.count(host.stock(model, backward)), []

    def noting(job, end_step=common.Job.end_step):
        end_step(job)
        totals.append(operations.counts.copy())

    mock.patch.object(common.Job, "end_step", noting).start()
    mock.patch("fourways.job.peaks.COUNTED_STEPS", 0).start()  # which is slow, and adds no operation
    mock.patch.multiple(Checkpoints, save=mock.DEFAULT, save_weights=mock.DEFAULT).start()
    mock.patch.object(common.Job, "validate").start()
    flags = [*TABLE, "--model", f"{USER}:many_buffers", "--optimizer", "adamw", "--clip-grad", host.CLIP]
    flags += ["--precision", precision, "--micro-batches", 1, "--batch-size", 8, "--max-steps", 5]
    with host.Operations() as operations:
        run_main(strategy, *flags, *["--dense-below", 0] * (strategy == "dgc"), "--out", out)
    step = totals[3] - totals[2]
    assert 0 < step.total() - plain.total() <= MOST_EXTRA_OPERATIONS, (step - plain).most_common(9)


@pytest.mark.parametrize("precision", ["fp32", "bf16-weights"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_scripts_step_adds_few_operations(ranks, tmp_path, strategy, precision):
    """On one rank a pipeline has the whole model, as the plain step has."""
    ranks(1 if strategy == "pipeline" else 2)(extra_in_a_script, strategy, precision, tmp_path)


def events_of_a_compiled_step(strategy, out):
    torch.compiler.reset()
    warnings.filterwarnings("ignore", "The .grad attribute")  # which dynamo hides, unless it is an error
    events, compile_module = [], nn.Module.compile

    def noting(event, function):
        return lambda *args: (events.append(event), function(*args))[1]

    def backward_compiler(graph, inputs):
        return torch._functorch.aot_autograd.make_boxed_func(noting("backward", graph))

    backend = aot_autograd(
        fw_compiler=lambda graph, _: torch._functorch.aot_autograd.make_boxed_func(graph),
        bw_compiler=backward_compiler,
    )
    mock.patch.object(nn.Module, "compile", lambda self: compile_module(self, backend=backend)).start()
    script, cls = {
        "ddp": (train_ddp, train_ddp.AllReduceOptimizer),
        "oss": (train_oss, train_oss.ShardedOptimizer),
    }[strategy]
    mock.patch.object(script, "BUCKET_BYTES", {"cpu": 8192}).start()  # which a few blocks fill
    mock.patch.object(cls, "_send_bucket", noting("bucket", cls._send_bucket)).start()
    flags = ["--dataset", "text", "--data-dir", ROOT / "LICENSE", "--model", "gpt:3,16", "--seq-length", 8]
    run_main(
        strategy, *flags, "--batch-size", 4, "--max-steps", 1, "--compile", "--device", "cpu", "--out", out
    )
    return events


@pytest.mark.parametrize("strategy", ["ddp", "oss"])
def test_under_compile_a_bucket_leaves_before_backward_ends(ranks, tmp_path, strategy):
    for events in ranks(2)(events_of_a_compiled_step, strategy, tmp_path):
        assert events.count("backward") == 6 and "backward" in events[events.index("bucket") :], events


def strides_after_a_cut():
    class AddMask(nn.Linear):
        def forward(self, x):
            return super().forward(x), torch.ones(5, 5).tril().expand(len(x), 2, 5, 5)

    class SeeMask(nn.Module):
        def forward(self, inputs):
            seen.append(inputs[1].stride())
            return inputs[0]

    seen, inputs = [], torch.ones(4, 3)
    Pipeline(nn.Sequential(AddMask(3, 3), SeeMask()), inputs, micro_batches=1, balance=[1, 1]).predict(inputs)
    return seen


def test_an_expanded_mask_crosses_a_cut_with_a_last_stride_of_1(ranks):
    assert ranks(2)(strides_after_a_cut)[1] == [(50, 25, 5, 1)]


class MixedForeach(host.Operations):
    """Notes each `_foreach` call that a GPU would run as a launch for each tensor."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        lists = [arg if isinstance(arg, list) else [arg] for arg in args]
        dtypes = [{item.dtype for item in items if torch.is_tensor(item)} for items in lists]
        if "_foreach" in str(func):  # a copy may change the dtype
            self.counts[str(func)] += (
                max(map(len, dtypes if "copy" in str(func) else [set().union(*dtypes)])) > 1
            )
        return func(*args, **(kwargs or {}))


def mixed_calls(strategy, out):
    flags = [
        *NOISY,
        "--precision",
        "bf16-weights",
        "--optimizer",
        "adamw",
        "--clip-grad",
        0.01,
        "--max-steps",
        2,
    ]
    with MixedForeach() as calls:
        run_main(strategy, *flags, "--out", out)
    del calls.counts["aten._foreach_div_.Scalar"]  # DDP divides whole buckets, which are few
    assert calls.counts and not +calls.counts, calls.counts


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_foreach_call_has_one_dtype(ranks, tmp_path, strategy):
    ranks(2)(mixed_calls, strategy, tmp_path)
