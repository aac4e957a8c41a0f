"""`--precision bf16-weights` and `--compile`."""

import warnings
from unittest import mock

import pytest
import torch
from jobs import EVERY, TABLE, assert_same
from ranks import run_main

HALF = [*TABLE, "--precision", "bf16-weights", "--optimizer", "adamw"]


def masters(run):
    saved = torch.load(max(run.out.glob("checkpoints/step-*.pt")), weights_only=True)
    return {name: state["master"] for name, state in saved["optimizer"].items() if "master" in state}


@pytest.mark.parametrize("strategy", ["ddp", "oss", "pipeline"])
def test_masters_resume_bit_for_bit_and_move_to_any_strategy(train, strategy):
    whole = train(strategy, 2, "whole", *HALF)
    early = train(strategy, 2, "pieces", *HALF, "--max-steps", 3)
    before = masters(early)
    assert any((master != master.bfloat16()).any() for master in before.values())
    assert {early.weights[name].dtype for name in before} == {torch.bfloat16}
    for heir in "ddp", "oss", "pipeline":
        moved = train(heir, 3, heir, *HALF, "--resume", early.out, "--max-steps", 4, "--lr", 0)
        assert_same(masters(moved), before)
    assert_same(masters(train(strategy, 2, "pieces", *HALF, "--resume")), masters(whole))


def test_precision_is_the_truth_whatever_was_loaded(train):
    half = train("oss", 2, "half", *HALF, "--max-steps", 1)
    full = train("ddp", 2, "full", *TABLE, "--init-from", half.out / "model.pt", "--lr", 1e-4)
    assert {weight.dtype for weight in full.weights.values()} == {torch.float32}
    assert (full.weights["head.weight"] != half.weights["head.weight"].float()).all()
    assert half.result["bytes_sent_per_step"] < 0.6 * full.result["bytes_sent_per_step"]
    assert "dgc keeps fp32 weights" in train("dgc", 2, "sparse", *HALF).printed


def compiled_run(strategy, *flags):
    """Inductor would take a minute. This backend traces the same graphs."""
    torch.compiler.reset()
    warnings.filterwarnings("ignore", "The .grad attribute")  # which dynamo hides, unless it is an error
    graphs, compile_module = [], torch.nn.Module.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    mock.patch.object(torch.nn.Module, "compile", lambda self: compile_module(self, backend=backend)).start()
    run_main(strategy, *flags, "--compile", "--threads", 1)
    return len(graphs)


@EVERY
def test_a_compiled_run_equals_a_plain_one(ranks, train, tmp_path, strategy):
    assert all(ranks(2)(compiled_run, strategy, *TABLE, "--out", tmp_path / "compiled"))
    weights = torch.load(tmp_path / "compiled" / "model.pt", weights_only=True)
    assert_same(weights, train(strategy, 2, "plain", *TABLE).weights, 1e-6)
