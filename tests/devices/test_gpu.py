"""The central checks again, on real cards (`-m gpu`) and on the stand-in (`-m standin`)."""

import functools
from typing import NamedTuple

import data_parallel
import jobs
import pipelines
import pytest
import torch
from dgc_equations import adam_transcription, transcription
from jobs import EVERY, HELPERS, NOISY, TABLE, USER, assert_same


class Cards(NamedTuple):
    size: int
    backend: str
    device: str


SHAPES = [
    pytest.param(Cards(min(4, torch.cuda.device_count()), "nccl", "cuda"), marks=pytest.mark.gpu, id="nccl"),
    pytest.param(Cards(2, "gloo", "cuda"), marks=pytest.mark.gpu, id="gloo"),
    pytest.param(Cards(3, "standin", "standin"), marks=pytest.mark.standin, id="standin"),
]


@pytest.fixture(scope="module", params=SHAPES)
def cards(request, ranks):
    yield request.param
    if request.param.backend == "standin":
        ranks(request.param.size, "standin").close()


@pytest.fixture
def check(ranks, cards):
    return functools.partial(ranks(cards.size, cards.backend), device=cards.device)


@pytest.fixture
def on_cards(train, cards):
    def run(strategy, name, *flags):
        where = ["--device", cards.device, "--backend", "gloo" if cards.backend == "gloo" else "auto"]
        return train(strategy, cards.size, name, *flags, *where, "--num-workers", 0, backend=cards.backend)

    return run


@data_parallel.BOTH
@pytest.mark.parametrize("rule", data_parallel.RULES)
def test_data_parallel_equals_one_process(check, cls, rule):
    check(data_parallel.equivalence, cls, rule, clip=0.05, pieces=2, scale=64.0)


@data_parallel.ALL
def test_overflow(check, cls):
    check(data_parallel.overflow, cls)


def test_dgc_equals_the_equations(check):
    check(transcription)
    check(transcription, nesterov=True, half=True, warmup=8)
    check(adam_transcription, torch.optim.AdamW, clip=0.05)


@pipelines.EVERY_SCHEDULE
def test_pipeline_equals_one_process(check, cards, schedule):
    check(pipelines.equivalence, schedule, 3, clip=0.05)
    if cards.size <= 2:
        check(pipelines.recomputation, schedule, True, False)


@pytest.mark.standin
@pipelines.EVERY_SCHEDULE
def test_recomputation_in_two_stages_of_the_stand_in(ranks, schedule):
    ranks(2, "standin")(pipelines.recomputation, schedule, True, False, device="standin")


# At fp16's first scale right code may skip steps, which the fp32 run takes. A small loss fits.
SMALL = ["--loss", f"{USER}:small", "--lr", 0.05 * 64, "--weight-decay", 0]


@pytest.fixture(scope="module")
def cpu(ranks, tmp_path_factory):
    return jobs.train(ranks, tmp_path_factory.mktemp("cpu"), "ddp", 1, "run", *TABLE, *SMALL)


@EVERY
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16-weights"])
def test_precision_and_resume(cpu, on_cards, strategy, precision):
    flags = ["--precision", precision, *(["--balance", "size"] if strategy == "pipeline" else [])]
    dense = ["--compress-ratio", 1] if strategy == "dgc" else []
    run = on_cards(strategy, "cards", *TABLE, *flags, *dense, *SMALL)
    weights = {name: weight.float() for name, weight in run.weights.items()}
    assert_same(weights, cpu.weights, 1e-4 if precision == "fp32" else 0.01)
    assert [line["loss"] for line in run.steps] == pytest.approx([line["loss"] for line in cpu.steps], 0.01)
    noisy = [*NOISY, *flags, *SMALL, "--epochs", 1]
    on_cards(strategy, "pieces", *noisy, "--max-steps", 3)
    pieces = on_cards(strategy, "pieces", *noisy, "--resume")
    assert_same(pieces.weights, on_cards(strategy, "whole", *noisy).weights, 1e-5)


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_a_transformer_in_the_pipeline(train, on_cards, model):
    file = HELPERS / "transformer_jobs.py"
    job = ["--model", f"{file}:{model}", "--dataset", f"{file}:sentences", "--collate", f"{file}:pad"]
    job += ["--batch-size", 8, "--epochs", 1]
    run = on_cards("pipeline", "cards", *job, "--schedule", "zero-bubble")
    assert_same(run.weights, train("ddp", 1, "cpu", *job, "--device", "cpu").weights, 1e-5)
