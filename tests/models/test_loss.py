"""Ranks, micro-batches, validation and the log weight a slice by what its loss divides by."""

import odd_jobs
import pytest
import torch
from jobs import ODD, TABLE, USER, assert_same
from ranks import refusal
from torch.nn.functional import cross_entropy

from fourways.seeds import derive_seed

PADDED = ["--dataset", f"{ODD}:padded", "--model", f"{ODD}:tagger", "--batch-size", 8, "--epochs", 2]
PADDED += ["--lr-schedule", "constant", "--weight-decay", 0, "--device", "cpu"]
LOSSES = {
    "cross-entropy": cross_entropy,
    f"{ODD}:over_labels": cross_entropy,
    f"{ODD}:over_samples": odd_jobs.over_samples,
    f"{ODD}:counted": odd_jobs.weighted,
}


def one_process(loss_fn, clip):
    torch.manual_seed(derive_seed(0, "model"))
    model, (train, _) = odd_jobs.tagger(), odd_jobs.padded()
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05, 0.9), []
    for epoch in range(2):
        generator = torch.Generator().manual_seed(derive_seed(0, "order", epoch))
        for indices in torch.randperm(24, generator=generator).split(8):
            tokens, labels = train[indices]
            optimizer.zero_grad()
            losses.append(loss_fn(model(tokens), labels))
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return model, [loss.item() for loss in losses]


@pytest.mark.parametrize("loss", LOSSES, ids=lambda name: name.rpartition(":")[2])
@pytest.mark.parametrize(("strategy", "size", "own"), [
    ("ddp", 1, []), ("ddp", 3, []), ("ddp", 3, ["--stock"]), ("oss", 3, ["--clip-grad", 0.45]),
    ("dgc", 3, ["--compress-ratio", 1]), ("pipeline", 3, []), ("pipeline", 4, ["--stages", 2]),
])  # fmt: skip
def test_padded_targets_equal_one_process(train, strategy, size, own, loss):
    run = train(strategy, size, "run", *PADDED, "--micro-batches", 3, "--loss", loss, *own)
    model, losses = one_process(LOSSES[loss], clip=0.45 if "--clip-grad" in own else 1e9)
    assert_same(run.weights, model.state_dict(), 1e-7)
    assert [line["loss"] for line in run.steps] == pytest.approx(losses, abs=1e-7)
    tokens, labels = odd_jobs.padded()[1].tensors
    hits = (model(tokens).argmax(1) == labels).sum() / (labels != -100).sum()
    scores = run.result["validation"]
    assert scores["loss"] == pytest.approx(LOSSES[loss](model(tokens), labels).item(), abs=1e-7)
    assert (scores["top1"], scores["samples"]) == pytest.approx((100 * hits.item(), 25))
    assert "warning" not in run.printed and run.result["skipped_steps"] == 0


@pytest.mark.parametrize(("job", "loss", "warnings"), [
    (TABLE, f"{ODD}:weighted", 1), (PADDED, f"{ODD}:weighted", 1), (TABLE, f"{ODD}:ignoring_zero", 1),
    (TABLE, f"{ODD}:summed", 1), (TABLE, f"{ODD}:one_hot", 0), (TABLE, f"{USER}:overflowing", 0),
    ([*TABLE, "--dataset", f"{USER}:regression"], f"{USER}:squared", 0),
])  # fmt: skip
@pytest.mark.parametrize("strategy", ["oss", "pipeline"])
def test_any_other_loss_gets_one_warning(train, strategy, job, loss, warnings):
    run = train(strategy, 2, "run", *job, "--loss", loss, "--lr", 0.001)
    assert run.printed.count("Let --loss return (mean, count)") == warnings


@pytest.mark.parametrize("strategy", ["ddp", "pipeline"])
def test_a_table_in_a_mapping_goes_whole_or_is_refused_by_name(train, ranks, tmp_path, strategy):
    flags = [*TABLE, "--dataset", f"{ODD}:with_table", "--model", f"{ODD}:mixer", "--batch-size", 24]
    whole = train("ddp", 1, "whole", *flags, "--max-steps", 3)
    flags += ["--micro-batches", 3, "--max-steps", 3]
    assert_same(train(strategy, 3, "split", *flags, "--epochs", 2).weights, whole.weights, 1e-5)
    (why,) = ranks(1)(refusal, strategy, *flags, "--batch-size", 5, "--out", tmp_path / "no")
    assert "inputs['pair'][1] has no batch dimension" in why


def test_a_sequential_with_its_own_forward_and_constructor(train):
    flags = [*TABLE, "--model", f"{ODD}:residual"]
    assert_same(train("pipeline", 3, "cut", *flags).weights, train("ddp", 1, "whole", *flags).weights, 1e-5)
