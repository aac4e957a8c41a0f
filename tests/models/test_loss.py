"""Ranks, micro-batches, validation and the log weight a slice by what its loss divides by."""

import odd_jobs
import pytest
import tasks
import torch
from jobs import ODD, TABLE, assert_same
from ranks import refusal
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, default_collate

from fourways.seeds import derive_seed

PADDED = ["--dataset", f"{ODD}:padded", "--model", f"{ODD}:tagger", "--batch-size", 8, "--epochs", 2]
PADDED += ["--lr-schedule", "constant", "--weight-decay", 0, "--device", "cpu"]
LOSSES = {
    "cross-entropy": cross_entropy,
    f"{ODD}:weighted": odd_jobs.weighted,
    f"{ODD}:half_weighted": odd_jobs.half_weighted,
    f"{ODD}:over_samples": odd_jobs.over_samples,
    f"{ODD}:counted": cross_entropy,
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


@pytest.mark.parametrize("loss", ["over_labels", "summed"])
@pytest.mark.parametrize(("strategy", "flags"), [("oss", []), ("pipeline", ["--micro-batches", 8])])
def test_a_loss_whose_count_cannot_be_confirmed_is_refused(ranks, tmp_path, strategy, flags, loss):
    for why in ranks(2)(refusal, strategy, *PADDED, *flags, "--loss", f"{ODD}:{loss}", "--out", tmp_path):
        assert "return (mean, count)" in why
    assert not list(tmp_path.rglob("*.pt"))


def test_one_process_takes_any_loss(train):
    run = train("ddp", 1, "run", *PADDED, "--loss", f"{ODD}:over_labels")
    assert_same(run.weights, one_process(cross_entropy, clip=1e9)[0].state_dict(), 1e-7)


def reference(job, steps=3):
    """Plain training on all of a job's eight samples."""
    torch.manual_seed(derive_seed(0, "model"))
    model, samples = job.model(), job.data()
    samples = samples[0] if isinstance(samples[0], Dataset) else samples
    batch = (job.collate or default_collate)([samples[number] for number in range(8)])
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(**batch) if isinstance(batch, dict) else job.meant(model(batch[0]), batch[1])).backward()
        optimizer.step()
    return model.state_dict()


def flags_of(job):
    flags = ["--batch-size", 8, "--epochs", 3, "--lr-schedule", "constant", "--weight-decay", 0]
    for flag in "model", "data", "collate", "loss":
        if given := getattr(job, flag):
            name = given if isinstance(given, str) else f"{tasks.__file__}:{given.__name__}"
            flags += [f"--{flag.replace('data', 'dataset')}", name]
    return [*flags, "--device", "cpu"]


@pytest.mark.parametrize("name", tasks.RIGHT)
@pytest.mark.parametrize(("strategy", "size"), [("oss", 3), ("pipeline", 2)])
def test_other_tasks_equal_one_process(train, strategy, size, name):
    job = tasks.RIGHT[name]
    whole = ["--micro-batches", 1] if name == "boxes" else []
    run = train(strategy, 2 if name == "even batches" else size, "run", *flags_of(job), *whole)
    assert_same(run.weights, reference(job), 1e-6)


@pytest.mark.parametrize("name", tasks.REFUSED)
@pytest.mark.parametrize("strategy", ["ddp", "pipeline"])
def test_a_task_that_the_loss_does_not_fit_is_refused_on_every_rank(ranks, tmp_path, strategy, name):
    job, reason = tasks.REFUSED[name]
    for why in ranks(2)(refusal, strategy, *flags_of(job), "--out", tmp_path):
        assert reason in why


@pytest.mark.parametrize("strategy", ["ddp", "pipeline"])
def test_a_table_in_a_mapping_goes_whole_to_each_micro_batch(train, strategy):
    flags = [*TABLE, "--dataset", f"{ODD}:with_table", "--model", f"{ODD}:mixer", "--batch-size", 24]
    whole = train("ddp", 1, "whole", *flags, "--max-steps", 3)
    flags += ["--micro-batches", 3, "--max-steps", 3]
    assert_same(train(strategy, 3, "split", *flags, "--epochs", 2).weights, whole.weights, 1e-5)
    flags += ["--batch-size", 5]  # which is the table's length
    whole = train("ddp", 1, "whole-5", *flags, "--micro-batches", 1)
    assert_same(train(strategy, 1, "split-5", *flags).weights, whole.weights, 1e-5)


def test_a_sequential_with_its_own_forward_and_constructor(train):
    flags = [*TABLE, "--model", f"{ODD}:residual"]
    assert_same(train("pipeline", 3, "cut", *flags).weights, train("ddp", 1, "whole", *flags).weights, 1e-5)
