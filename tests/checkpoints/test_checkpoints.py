"""A resumed run ends where an unbroken one does, under any strategy and size."""

import functools

import pytest
import torch
from jobs import NOISY, STRATEGIES, TABLE, USER, assert_same
from ranks import refusal


def newest(run):
    return sorted((run.out / "checkpoints").glob("*.pt"))[-1]


def figures(run):
    return [
        {k: v for k, v in line.items() if k not in ("seconds", "elapsed")}
        for line in run.steps + run.validations
    ]


@pytest.mark.parametrize(("strategy", "stops"), [("ddp", [5]), *((name, [3, 7]) for name in STRATEGIES[1:])])
def test_resume_is_bit_identical(train, strategy, stops):
    train = functools.partial(train, may_skip=True)
    flags = [*NOISY, "--precision", "fp16", "--loss", f"{USER}:overflowing", "--lr", 0.002]
    flags += ["--num-workers", int(strategy == "oss")]
    flags += {"dgc": ["--compress-warmup-epochs", 1.6], "oss": ["--optimizer", "adamw"]}.get(strategy, [])
    fixed = ["--balance", "1,1,5"] if strategy == "pipeline" else []  # no measurement would give it
    whole = train(strategy, 3, "whole", *flags, *fixed)
    for stop in stops:
        train(strategy, 3, "pieces", *flags, *fixed, "--resume", "--max-steps", stop)
    pieces = train(strategy, 3, "pieces", *flags, "--resume")
    assert f"at step {stops[-1]}" in pieces.printed
    assert {line["skipped"] for line in whole.steps} == {True, False}
    assert_same(pieces.weights, whole.weights)
    assert str(figures(pieces)) == str(figures(whole)) and [line["step"] for line in pieces.steps] == [
        *range(1, 11)
    ]


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "rmsprop"])
def test_resume_under_any_strategy_and_size(train, optimizer):
    flags = [*TABLE, "--optimizer", optimizer, "--no-decay-norm", "--clip-grad", 1]
    for strategy, size, stop in (
        ("oss", 4, 2),
        ("pipeline", 3, 4),
        ("ddp", 1, 6),
        ("oss", 3, 8),
        ("ddp", 2, 10),
    ):
        run = train(strategy, size, "run", *flags, "--resume", "--max-steps", stop, "--micro-batches", size)
    assert_same(run.weights, train("ddp", 1, "whole", *flags).weights, 1e-5)


def test_channels_last_state_moves_between_strategies(train):
    flags = ["--dataset-size", 32, "--batch-size", 8, "--image-size", 8, "--epochs", 1, "--micro-batches", 1]
    flags += ["--device", "cpu"]
    for stop, strategy in enumerate(["oss", "pipeline", "ddp", "oss"], 1):
        run = train(strategy, 1, "run", *flags, "--resume", "--max-steps", stop)
    assert_same(run.weights, train("ddp", 1, "whole", *flags).weights, 1e-5)


def test_between_dgc_and_the_dense_strategies(train, ranks, tmp_path):
    dense = train("oss", 2, "dense", *TABLE, "--max-steps", 4)
    compressed = [*TABLE, "--dense-below", 0]
    carried = [*compressed, "--resume", dense.out, "--compress-ratio", 0.99999, "--value-bits", 32]
    unmasked = train("dgc", 3, "unmasked", *carried)
    assert_same(unmasked.weights, train("ddp", 1, "whole", *TABLE).weights, 1e-5)
    assert [line["step"] for line in unmasked.steps] == [*range(1, 11)]
    sparse = train("dgc", 3, "sparse", *compressed, "--max-steps", 4)
    for why in ranks(2)(refusal, "ddp", *TABLE, "--resume", sparse.out, "--out", tmp_path / "no"):
        assert "would lose them" in why and "--init-from" in why
    assert train("dgc", 2, "sparse", *TABLE, "--resume").result["steps"] == 10


def test_what_a_resume_refuses_and_honours(train, ranks, tmp_path):
    run = train("ddp", 1, "run", *TABLE, "--max-steps", 6)
    before = {path: path.read_bytes() for path in run.out.rglob("*") if path.is_file()}
    other = train("ddp", 1, "other", *TABLE, "--max-steps", 2)
    torch.save({"format": 3}, tmp_path / "future.pt")
    for flags, reason in [
        ([], "holds an earlier run"),
        (["--resume", other.out], "holds an earlier run"),
        (["--resume", "--model", f"{USER}:stateful"], "trained with --model"),
        (["--resume", "--num-classes", 9], "another model"),
        (["--resume", "--batch-size", 10], "--batch-size 22, not 10"),
        (["--resume", "--optimizer", "adam"], "--optimizer sgd"),
        (["--resume", tmp_path / "gone", "--out", tmp_path / "new"], "no checkpoint at"),
        (["--resume", run.out / "model.pt", "--out", tmp_path / "new"], "--init-from"),
        (["--resume", tmp_path / "future.pt", "--out", tmp_path / "new"], "format 3"),
    ]:
        assert reason in ranks(1)(refusal, "ddp", *TABLE, "--out", run.out, *flags)[0]
    assert before == {path: path.read_bytes() for path in run.out.rglob("*") if path.is_file()}
    still = train("oss", 2, "still", *TABLE, "--resume", newest(run), "--lr", 0)
    assert "--lr 0.0 (was 0.05)" in still.printed and still.result["steps"] == 10
    assert_same(still.weights, run.weights)


def test_resuming_a_finished_run_keeps_its_result(train):
    first, again = train("ddp", 2, "run", *TABLE), train("ddp", 2, "run", *TABLE, "--resume")
    assert again.result == first.result and figures(again) == figures(first)


def test_three_are_kept_and_a_damaged_one_is_passed_over(train, ranks):
    whole = train("oss", 2, "run", *NOISY, "--save-every", 2)
    files = sorted((whole.out / "checkpoints").iterdir())
    assert [file.name for file in files] == [f"step-{step:09d}.pt" for step in (6, 8, 10)]
    files[2].write_bytes(files[2].read_bytes()[:-100])
    weight = torch.load(files[1], weights_only=True)["model"]["3.weight"].numpy().tobytes()
    files[1].write_bytes(files[1].read_bytes().replace(weight[:8], bytes(8)))  # it still loads
    again = train("oss", 2, "run", *NOISY, "--resume")
    assert again.printed.count("is damaged; using the checkpoint of step 6") == 2
    assert_same(again.weights, whole.weights)
    for file in files:
        file.write_bytes(b"?")
    assert (
        "every checkpoint is damaged" in ranks(2)(refusal, "oss", *NOISY, "--resume", "--out", whole.out)[1]
    )


def test_a_checkpoint_that_the_user_kept_aside_is_neither_resumed_nor_pruned(train):
    run = train("ddp", 1, "run", *TABLE, "--max-steps", 1)
    kept = [run.out / newest(run).name, newest(run).with_stem("step-000000001-mine")]
    content = newest(run).read_bytes()
    for path in kept:
        path.write_bytes(content)
    train("ddp", 1, "run", *TABLE, "--resume", "--save-every", 1, "--max-steps", 7)
    assert "at step 7" in train("ddp", 1, "run", *TABLE, "--resume").printed
    assert all(path.exists() for path in kept)
