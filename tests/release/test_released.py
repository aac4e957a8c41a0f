"""Programs that were written against a release still run.

The files beside this one list each release's names with their signatures, and its flags with their defaults.
"""

import ast
import functools
import importlib
import inspect
import json
from pathlib import Path
from unittest import mock

import pytest
import released
from jobs import NOISY, assert_same, read_run
from ranks import run_main
from torch import nn

import common
from train_ddp import AllReduceOptimizer

HERE = Path(__file__).parent
RELEASES = pytest.mark.parametrize("release", ["afeaa50", "91d1286"])
JOB_NAMES = """
    strategy args argv device rank world_size local_rank control cleanup step skipped signal stopping
    loss_scale steps_at_scale history notes saved_layout pending board checkpoints loss_fn optimizer_class
    optimizer_options train validation classes samples held_out steps_per_epoch last_step out parameters
    weight_bytes shapes model optimizer engine clock predict stages layout replicas replica stage environment
    elapsed timings timeline scores scored_at shown peak_memory slice_size lr sums say everyone share gather
    require_same prepare open_data holds_a_run build_model build_layers build sample param_groups start load
    batches split autocast loss scaled_loss end_step record log averaged_buffers weights save_weights
    epoch_mean validate finish
"""
OWN_FLAGS = {
    "ddp": [],
    "oss": ["--optimizer", "adamw"],
    "pipeline": ["--balance", "3,4", "--schedule", "zero-bubble", "--recompute", "except-last"],
    "dgc": ["--compress-ratio", 0.05, "--compress-warmup-epochs", 2],
}


def check_signature(function, parameters):
    """Each call that fitted `parameters` fits now, and means the same."""
    old, new = ast.parse(f"def f({parameters}): ...").body[0].args, inspect.signature(function)
    positional, keywords = [arg.arg for arg in old.args], [arg.arg for arg in old.kwonlyargs]
    assert list(new.parameters)[: len(positional)] == positional
    defaults = dict(zip(reversed(positional), reversed(old.defaults), strict=False))
    defaults |= {name: value for name, value in zip(keywords, old.kw_defaults, strict=True) if value}
    new.bind(*positional, **dict.fromkeys(keywords))
    new.bind(**dict.fromkeys({*positional, *keywords} - defaults.keys()))
    for name, value in defaults.items():
        assert not isinstance(value, ast.Constant) or new.parameters[name].default == value.value, name


def broken_names(release, flags):
    broken = []
    with common.open_job("mine", common.make_parser("mine", "")[0], list(map(str, flags))) as job:
        model = job.build_model()
        job.start(model, AllReduceOptimizer(model.parameters(), job.optimizer_class, lr=0.1))
        for line in (HERE / f"{release}-names.txt").read_text().splitlines():
            name, bracket, parameters = line.partition("(")
            module, _, path = name.partition(":")
            try:
                owner = job if path.startswith("Job.") else importlib.import_module(module)
                value = functools.reduce(getattr, path.removeprefix("Job.").split("."), owner)
                if bracket:
                    check_signature(value, parameters[:-1])
            except (AssertionError, AttributeError, ImportError, TypeError) as error:
                broken.append(f"{line}: {error}")
    return broken


@RELEASES
def test_names_keep_their_signatures(ranks, tmp_path, release):
    assert ranks(1)(broken_names, release, [*NOISY, "--out", tmp_path]) == [[]]


@RELEASES
def test_flags_keep_their_defaults(release):
    for strategy, defaults in json.loads((HERE / f"{release}-flags.json").read_text()).items():
        parser = importlib.import_module(f"train_{strategy}").make_parser()
        now = {"--" + key.replace("_", "-"): value for key, value in vars(parser.parse_args([])).items()}
        assert {flag: now[flag] for flag in defaults} == defaults


def test_a_tracer_needs_no_arguments():
    from support.cut import Tracer

    graph = Tracer().trace(nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
    assert [node.target for node in graph.nodes if node.op == "call_module"] == ["0", "1"]


def read_and_write_the_jobs_names(flags):
    with common.open_job("mine", common.make_parser("mine", "")[0], list(map(str, flags))) as job:
        model = job.build_model()
        job.start(model, AllReduceOptimizer(model.parameters(), job.optimizer_class, lr=0.1))
        job.loss_fn = lambda outputs, targets: 0 * outputs.sum() + 7
        job.last_step = 2
        losses = []
        for batch in job.batches():
            losses.append(job.scaled_loss(model, batch).item())
            job.end_step()
        job.finish()
        assert job.scores["loss"] == 7 and job.parameters == sum(p.numel() for p in model.parameters())
        return [name for name in [*JOB_NAMES.split(), "unknown"] if not hasattr(job, name)], losses


def test_the_jobs_names_can_be_read_and_written(ranks, tmp_path):
    assert ranks(1)(read_and_write_the_jobs_names, [*NOISY, "--out", tmp_path]) == [(["unknown"], [7, 7])]


def run_released(strategy, *flags):
    with mock.patch(f"train_{strategy}.main", getattr(released, f"{strategy}_main")):
        return run_main(strategy, *flags)


@pytest.mark.parametrize("strategy", OWN_FLAGS)
def test_a_released_main_trains_and_resumes_as_the_script_does(ranks, train, tmp_path, strategy):
    flags = [*NOISY, "--clip-grad", 1, "--no-decay-norm", "--threads", 1, *OWN_FLAGS[strategy]]
    out = tmp_path / "released"
    ranks(2)(run_released, strategy, *flags, "--out", out, "--max-steps", 4)
    printed, _ = ranks(2)(run_released, strategy, *flags, "--out", out, "--resume")
    as_released = ["--dense-below", 0] if strategy == "dgc" else []
    old, new = read_run(out), train(strategy, 2, "current", *flags, *as_released)
    assert "at step 4" in printed
    assert_same(old.weights, new.weights)
    assert [line["loss"] for line in old.steps] == [line["loss"] for line in new.steps]
    assert old.result["validation"] == pytest.approx(new.result["validation"], rel=1e-7)  # summed in pieces
    for key in "notes", "bytes_sent_per_step", "balance", "ended_in_warmup":
        assert old.result.get(key) == new.result.get(key), key
