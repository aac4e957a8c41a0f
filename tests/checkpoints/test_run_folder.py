"""A run is never lost, mixed with another, or taken for a success when it is none."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from jobs import ODD, ROOT, SLOW, TABLE, USER, Forked, assert_same, read_run, steps_logged, wait_until
from ranks import refusal, run_main

from fourways import compare
from fourways.job.log import Log
from fourways.models import builder


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_live_run_keeps_its_folder_and_a_killed_one_frees_it(train, ranks, tmp_path):
    flags = [*SLOW, "--epochs", 50, "--num-workers", 1, "--out", tmp_path / "run"]
    job = Forked(tmp_path, ROOT / "train_ddp.py", *flags)
    wait_until(lambda: steps_logged(tmp_path / "run") > 6)
    for why in ranks(2)(refusal, "oss", *flags, "--resume"):
        assert "in use by a running job" in why and f"delete {tmp_path}/run/.lock" in why
    os.kill(job.process.pid, signal.SIGKILL)
    job.wait()
    assert "resuming" in train("ddp", 1, "run", *flags, "--resume", "--max-steps", 7).printed


def start_when_another_has(flags, out):
    build = builder.build

    def slowly(*args):
        out.mkdir()
        (out / "metrics.jsonl").write_text("theirs")
        return build(*args)

    with mock.patch.object(builder, "build", slowly):
        return refusal("ddp", *flags, "--out", out)


def test_of_two_jobs_that_start_together_the_slower_is_refused(ranks, tmp_path):
    assert "holds an earlier run" in ranks(1)(start_when_another_has, TABLE, tmp_path / "run")[0]
    assert (tmp_path / "run" / "metrics.jsonl").read_text() == "theirs"


def refusal_when(target, code, *flags):
    """Root may read anything, so the system's refusal is simulated."""
    with mock.patch(target, side_effect=OSError(code, os.strerror(code))):
        return refusal("ddp", *flags)


@pytest.mark.parametrize(("target", "code"), [
    ("zipfile.ZipFile", errno.EACCES), ("zipfile.ZipFile", errno.EIO), ("pathlib.Path.iterdir", errno.EACCES)
])  # fmt: skip
def test_an_unreadable_checkpoint_is_not_called_damaged(train, ranks, target, code):
    out = train("ddp", 1, "run", *TABLE, "--max-steps", 7).out
    before = files(out)
    for why in ranks(2)(refusal_when, target, code, *TABLE, "--resume", "--out", out):
        assert os.strerror(code) in why and "damaged" not in why
    assert files(out) == before


def log_to_a_full_disk(flags):
    def open_full(log, *_):
        log.path.symlink_to("/dev/full")

    with mock.patch.object(Log, "open", open_full), pytest.raises(OSError) as caught:
        run_main("ddp", *flags)
    return str(caught.value)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")
def test_a_full_disk_names_the_log(ranks, tmp_path):
    (why,) = ranks(1)(log_to_a_full_disk, [*TABLE, "--out", tmp_path])
    assert f"cannot write {tmp_path}/metrics.jsonl" in why and "No space left" in why


def test_best_pt_is_this_runs_best(train, tmp_path):
    flags = [*TABLE, "--epochs", 3, "--lr-schedule", "constant"]
    run = train("ddp", 1, "run", *flags, "--max-steps", 10)
    other = train("ddp", 1, "other", *flags, "--seed", 1)
    stray = shutil.copy(run.out / "checkpoints" / "step-000000010.pt", other.out / "checkpoints" / "mine.pt")
    worse = [*flags, "--lr", 30, "--max-steps", 12]
    for name, source in ("carried", run.out), ("strayed", stray):
        best = torch.load(
            train("ddp", 1, name, *worse, "--resume", source).out / "best.pt", weights_only=True
        )
        assert_same(best, run.weights)
    # From an earlier checkpoint, the folder's best.pt is of a future that this run does not have.
    early = run.out / "checkpoints" / "step-000000005.pt"
    branch = train("ddp", 1, "branch", *flags, "--lr", 30, "--max-steps", 7, "--resume", early)
    best = torch.load(branch.out / "best.pt", weights_only=True)
    assert_same(best, torch.load(early, weights_only=True)["model"])


def test_a_nan_validation_does_not_freeze_best_pt(train):
    run = train("ddp", 1, "run", *TABLE, "--dataset", f"{USER}:regression", "--loss", f"{ODD}:nan_at_first")
    assert run.validations[0]["validation"]["loss"] is None
    assert_same(torch.load(run.out / "best.pt", weights_only=True), run.weights)


def test_files_agree_with_the_screen(train):
    runs = [train("ddp", 1, f"run-{steps}", *TABLE, "--max-steps", steps) for steps in (1, 10)]
    for run in runs:
        scored = train(
            "ddp", 1, f"scored-{run.out.name}", *TABLE, "--evaluate", "--init-from", run.out / "model.pt"
        )
        assert scored.result["validation"] == run.result["validation"]
    train("ddp", 1, "run-10", *TABLE, "--evaluate", "--init-from", runs[0].out / "model.pt")
    assert json.loads((run.out / "evaluation.json").read_text())["validation"] == runs[0].result["validation"]
    assert read_run(run.out).result == run.result


def test_a_run_that_was_killed_after_its_last_checkpoint_has_its_scores(train):
    run = train("oss", 2, "run", *TABLE)
    (run.out / "result.json").unlink()
    again = train("oss", 2, "run", *TABLE, "--resume")
    assert all(again.result[key] == run.result[key] for key in ("steps", "train_loss", "validation"))
    assert again.result["samples_per_second"] is None


def test_checkpoints_do_not_grow_and_the_log_stays_whole(train):
    flags = [*TABLE, "--batch-size", 2, "--epochs", 8, "--save-every", 0]
    short = train("ddp", 1, "run", *flags, "--max-steps", 110)
    long = train("ddp", 1, "elsewhere", *flags, "--resume", short.out)
    (small,), (large,) = ((run.out / "checkpoints").iterdir() for run in (short, long))
    assert large.stat().st_size < 1.05 * small.stat().st_size
    assert [line["step"] for line in long.steps] == [*range(1, 441)] and long.steps[:110] == short.steps


NAMES = ["model.pt", "best.pt", "model.json", "result.json", "metrics.jsonl", ".job", "pretrained/notes.txt"]


@pytest.mark.parametrize("name", [*NAMES, "checkpoints/epoch-3.pt"])
def test_a_file_that_the_run_did_not_write_is_named_and_kept(ranks, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    for more in [], ["--resume"]:
        assert str(tmp_path / name) in ranks(1)(refusal, "ddp", *TABLE, "--out", tmp_path, *more)[0]
    assert (tmp_path / name).read_text() == "mine"


def test_a_checkpoint_that_was_copied_in_gives_no_right_to_the_other_files(train, ranks, tmp_path):
    run = train("ddp", 1, "run", *TABLE, "--max-steps", 3)
    shutil.copytree(run.out / "checkpoints", tmp_path / "project" / "checkpoints")
    (tmp_path / "project" / "best.pt").write_text("mine")
    assert "best.pt" in ranks(1)(refusal, "ddp", *TABLE, "--out", tmp_path / "project", "--resume")[0]


def test_other_files_may_lie_beside_a_run_and_only_our_partial_ones_are_removed(train, tmp_path):
    (out := tmp_path / "run").mkdir()
    theirs = [out / "notes.txt", out / ".download.partial"]
    for path in *theirs, (ours := out / f".model.pt.{'a' * 32}.partial"):
        path.write_text("x")
    train("ddp", 1, "run", *TABLE, "--max-steps", 1)
    assert all(path.exists() for path in theirs) and not ours.exists()


def test_an_attempt_that_failed_at_its_first_step_can_be_repeated(train, ranks, tmp_path):
    ranks(1)(refusal, "ddp", *TABLE, "--loss", f"{USER}:buggy", "--out", tmp_path / "run")
    assert train("ddp", 1, "run", *TABLE, "--max-steps", 1).result["steps"] == 1


def test_a_second_evaluation_does_not_replace_the_first(train, ranks):
    run = train("ddp", 1, "run", *TABLE, "--max-steps", 1)
    train("ddp", 1, "run", *TABLE, "--evaluate", "--resume")
    assert (
        "evaluation.json" in ranks(1)(refusal, "ddp", *TABLE, "--evaluate", "--resume", "--out", run.out)[0]
    )


@pytest.mark.parametrize(("command", "name"), [
    (["--plan"], "plan.md"), (["--plan"], "plan.json"), (["--report", "."], "report.md"),
    (["--report", "."], "step.png"), ([], "notes.txt"),
])  # fmt: skip
def test_a_plan_and_a_comparison_replace_nothing(tmp_path, command, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit, match=name):
        compare.main([*command, "--out", str(tmp_path)])
    assert files(tmp_path) == {tmp_path / name: b"mine"}
