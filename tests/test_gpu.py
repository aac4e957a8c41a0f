"""The central checks again, on CUDA: `bash tests/run.sh -m gpu`."""

import data_parallel
import pipelines
import pytest
import torch
from dgc_equations import transcription
from jobs import NOISY, STRATEGIES, TABLE, assert_same

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["nccl", "gloo"])
def shape(request):
    """NCCL with a rank for each card, or two gloo ranks that share one."""
    return min(4, torch.cuda.device_count()) if request.param == "nccl" else 2, request.param


@data_parallel.BOTH
@pytest.mark.parametrize("rule", data_parallel.RULES)
def test_data_parallel_equals_one_process(ranks, shape, cls, rule):
    options = {"overlap": cls.__name__ == "ShardedOptimizer", "device": "cuda"}
    ranks(*shape)(data_parallel.equivalence, cls, rule, clip=0.05, pieces=2, scale=64.0, **options)


@data_parallel.ALL
def test_overflow(ranks, shape, cls):
    ranks(*shape)(data_parallel.overflow, cls, device="cuda")


@pytest.mark.parametrize("options", [{}, {"nesterov": True, "half": True, "warmup": 8}], ids=str)
def test_dgc_equals_the_equations(ranks, shape, options):
    ranks(*shape)(transcription, device="cuda", **options)


@pipelines.EVERY_SCHEDULE
def test_pipeline_equals_one_process(ranks, shape, schedule):
    ranks(*shape)(pipelines.equivalence, schedule, 3, clip=0.05, device="cuda")
    if shape[0] <= 2:
        ranks(*shape)(pipelines.recomputation, schedule, True, False, device="cuda")


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_precision_and_resume(train, shape, strategy, precision):
    size, backend = shape
    cuda = ["--device", "cuda", "--backend", backend, "--precision", precision]
    dense = ["--compress-ratio", 1] if strategy == "dgc" else []
    run = train(strategy, size, "cuda", *TABLE, *cuda, *dense, backend=backend)
    assert_same(run.weights, train("ddp", 1, "cpu", *TABLE).weights, 1e-4 if precision == "fp32" else 0.01)
    cuda += ["--balance", "size"] if strategy == "pipeline" else []
    train(strategy, size, "pieces", *NOISY, *cuda, "--max-steps", 3, backend=backend)
    pieces = train(strategy, size, "pieces", *NOISY, *cuda, "--resume", backend=backend)
    assert_same(pieces.weights, train(strategy, size, "whole", *NOISY, *cuda, backend=backend).weights, 1e-5)
