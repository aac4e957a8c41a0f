"""What a release wrote still opens, whole. stored/ has a folder of runs for each release."""

import json
import shutil

import pytest
import torch
from jobs import EVERY, HELPERS, STORED, TABLE, USER, assert_same
from photos import picture, tree
from ranks import refusal

from fourways import compare
from fourways.compare import rows
from fourways.data.tree import code_of

FROZEN = ["--model", f"{HELPERS}/odd_jobs.py:mostly_frozen"]
MASTERS = ["--precision", "bf16-weights", "--optimizer", "adamw"]
JOB = STORED / "23a7db0/job.py"
PHOTOS = ["--dataset", "folder", "--data-dir", STORED / "23a7db0/photos", "--model", f"{USER}:small_convnet"]
PHOTOS += ["--image-size", 8, "--batch-size", 8, "--num-workers", 0]
TEXTS = ["--dataset", "text", "--data-dir", STORED / "23a7db0/texts", "--model", "gpt:1,8"]
TEXTS += ["--seq-length", 16, "--batch-size", 12]
# The runs whose validation samples the release chose by itself, and their flags.
SPLIT_BY_THE_RELEASE = {
    "23a7db0/folder": PHOTOS,  # 8 of the 48 pictures are held out by their names
    "23a7db0/old-folder": PHOTOS,  # 10e2e0e took the first two steps, and held out a picture of each class
    "23a7db0/text": TEXTS,  # parts 3 and 8 are held out by their names, and so is the end of the largest part
    "10e2e0e/text-files": TEXTS,  # the end of all the parts together is held out
    "23a7db0/random-split": ["--dataset", f"{JOB}:split_at_random", "--dataset-size", 110, "--seed", 3],
}


def stored_run(path, tmp_path):
    stored = shutil.copytree(STORED / path, tmp_path / "stored")
    assert rows.read([stored])[0].median("steps") == 4
    return stored


def assert_continues(train, stored, strategy, *flags):
    run = train(strategy, 2, "stored", *TABLE, *flags, "--resume")
    assert_same(run.weights, torch.load(stored / "after-10-steps.pt", weights_only=True), 1e-5)
    assert [line["step"] for line in run.steps] == [*range(1, 11)]


@EVERY
def test_a_run_of_afeaa50_continues(train, tmp_path, strategy):
    assert_continues(train, stored_run(f"afeaa50/{strategy}", tmp_path), strategy)


@pytest.mark.parametrize(("name", "strategy", "flags"), [
    ("ddp", "ddp", []),
    ("oss", "oss", ["--optimizer", "adamw"]),
    ("pipeline", "pipeline", []),
    ("dgc", "dgc", ["--dataset", f"{USER}:doubles", "--model", f"{USER}:double_mlp", "--dataset-size", 110]),
    ("fine-tuning", "ddp", ["--init-from", STORED / "10e2e0e/ddp/model.pt"]),
    ("text", "oss", ["--dataset", "text", "--data-dir", STORED / "10e2e0e/book.txt", "--model", "gpt:1,8",
                     "--seq-length", 16, "--batch-size", 12]),
])  # fmt: skip
def test_a_run_of_10e2e0e_continues(train, tmp_path, name, strategy, flags):
    stored = stored_run(f"10e2e0e/{name}", tmp_path)
    train(
        strategy, 2, "stored", *TABLE, *flags, "--resume", "--max-steps", 7
    )  # its defaults outlast a resume
    assert_continues(train, stored, strategy, *flags)


@pytest.mark.parametrize(("strategy", "flags"), [
    ("ddp", []),
    ("oss", ["--optimizer", "adamw"]),
    ("pipeline", []),
    ("dgc", ["--dataset", f"{USER}:doubles", "--model", f"{JOB}:wide_mlp", "--dataset-size", 110]),
])  # fmt: skip
def test_a_run_of_23a7db0_continues(train, tmp_path, strategy, flags):
    stored = stored_run(f"23a7db0/{strategy}", tmp_path)
    # The second resume reads today's checkpoint, which must hand down the settings of the stored one.
    train(strategy, 2, "stored", *TABLE, *flags, "--resume", "--max-steps", 7)
    assert_continues(train, stored, strategy, *flags)


@pytest.mark.parametrize("path", SPLIT_BY_THE_RELEASE)
def test_a_resumed_run_keeps_its_training_and_validation_samples(train, tmp_path, path):
    flags = [*SPLIT_BY_THE_RELEASE[path], "--max-steps", 10]
    stored = stored_run(path, tmp_path)
    before = json.loads((stored / "result.json").read_text())["validation"]
    resumed = train("ddp", 2, "stored", *TABLE, *flags, "--resume", "--max-steps", 7)
    assert resumed.result["validation"]["samples"] == before["samples"]
    assert_continues(train, stored, "ddp", *flags)


@pytest.mark.parametrize("weights", ["model.pt", "checkpoints/step-000000004.pt"])
@pytest.mark.parametrize("path", SPLIT_BY_THE_RELEASE)
def test_stored_weights_are_scored_on_the_samples_that_their_run_held_out(train, tmp_path, path, weights):
    stored = stored_run(path, tmp_path)
    before = json.loads((stored / "result.json").read_text())["validation"]
    flags = [*TABLE, *SPLIT_BY_THE_RELEASE[path], "--evaluate", "--init-from", stored / weights]
    after = train("ddp", 1, "scored", *flags).result["validation"]
    assert after["samples"] == before["samples"]
    assert after["loss"] == pytest.approx(before["loss"], rel=1e-5)


def folder_job(tmp_path):
    flags = ["--dataset", "folder", "--data-dir", tree(tmp_path / "photos", ["."], count=12)]
    return [
        *flags,
        "--model",
        f"{USER}:small_convnet",
        "--image-size",
        8,
        "--batch-size",
        6,
        "--num-workers",
        0,
    ]


@pytest.mark.parametrize("added", ["cat/new.png", "cow/new.png"])
@pytest.mark.parametrize("weights", ["model.pt", "checkpoints/step-000000004.pt"])
def test_more_pictures_cannot_leak_into_an_old_runs_validation(train, ranks, tmp_path, added, weights):
    flags = [*TABLE, *folder_job(tmp_path), "--max-steps", 1, "--init-from"]
    stored = stored_run("10e2e0e/folder", tmp_path)
    tuned = train("ddp", 1, "tuned", *flags, stored / weights).out  # which keeps the old split
    (tmp_path / "photos" / added).parent.mkdir(exist_ok=True)
    picture(99).save(tmp_path / "photos" / added)
    (why,) = ranks(1)(refusal, "ddp", *flags, stored / weights, "--out", tmp_path / "refused")
    assert "only new pictures in val" in why

    # The run that today's code made has recorded its pictures, so it can go on with more of them.
    more = train("ddp", 1, "more", *flags, tuned / "model.pt").out
    before, after = (trained_pictures(out, tmp_path / "photos") for out in (tuned, more))
    assert len(before) == 33 and after - {str(tmp_path / "photos" / added)} == before


def trained_pictures(out, root):
    split = torch.load(out / "model.split", weights_only=True)
    return {
        str(path)
        for label, name in enumerate(split["classes"])
        for path in (root / name).iterdir()
        if code_of(f"/{path.name}") + label in split["trained"]
    }


def test_a_run_on_a_folder_keeps_the_pictures_that_it_held_out(train, tmp_path):
    flags = folder_job(tmp_path)
    stored = stored_run("10e2e0e/folder", tmp_path)
    before = json.loads((stored / "result.json").read_text())["validation"]
    # Two of the three are copies of trained pictures. Only the run itself goes on scoring those.
    scored = train("ddp", 1, "scored", *TABLE, *flags, "--evaluate", "--init-from", stored / "model.pt")
    assert (before["samples"], scored.result["validation"]["samples"]) == (3, 1)
    again = train("ddp", 2, "stored", *TABLE, *flags, "--resume", "--max-steps", 4)
    assert again.result["validation"]["loss"] == pytest.approx(before["loss"], rel=1e-5)
    train(
        "ddp", 2, "stored", *TABLE, *flags, "--resume", "--max-steps", 7
    )  # so that a new checkpoint follows
    assert_continues(train, stored, "ddp", *flags)


@pytest.mark.parametrize("strategy", ["ddp", "oss", "pipeline"])
def test_a_run_with_its_frozen_weights_apart_continues(train, tmp_path, strategy):
    assert_continues(train, stored_run("91d1286/frozen", tmp_path), strategy, *FROZEN)


def test_dgc_with_adamw_continues(train, tmp_path):
    flags = ["--optimizer", "adamw", "--compress-ratio", 0.05]
    assert_continues(train, stored_run("91d1286/dgc-adamw", tmp_path), "dgc", *flags)


@pytest.mark.parametrize("strategy", ["ddp", "oss", "pipeline"])
def test_masters_load_bit_for_bit(train, tmp_path, strategy):
    """CPUs round bfloat16 products differently, so this takes a step that changes no weight."""
    stored = stored_run("91d1286/masters", tmp_path)
    train(strategy, 2, "stored", *TABLE, *MASTERS, "--resume", "--lr", 0, "--max-steps", 5)
    old, new = (torch.load(path, weights_only=True) for path in sorted(stored.glob("checkpoints/*.pt")))
    masters = {name: state["master"] for name, state in old["optimizer"].items() if "master" in state}
    assert len(masters) == 6 and {int(state["step"]) for state in new["optimizer"].values()} == {5}
    assert_same({name: new["optimizer"][name]["master"] for name in masters}, masters)
    assert_same(new["model"], old["model"])


@pytest.mark.parametrize("release", ["91d1286", "10e2e0e", "23a7db0"])
def test_a_plan_keeps_the_keys_and_the_sizes_of_a_stored_one(tmp_path, release):
    compare.main(["--plan", *map(str, TABLE), "--memory", "1MB", "--out", str(tmp_path)])
    old = json.loads((STORED / release / "plan.json").read_text())
    new = json.loads((tmp_path / "plan.json").read_text())
    assert all(new[key] == value for key, value in old.items() if key != "rows")
    for strategy in "ddp", "oss", "pipeline", "dgc":
        before, after = (next(r for r in plan["rows"] if r["strategy"] == strategy) for plan in (old, new))
        assert before.keys() <= after.keys()
        for key in "flags", "weight_bytes", "optimizer_state_bytes", "fits":
            assert before[key] == after[key], (strategy, key)


def test_an_old_run_that_is_resumed_twice_never_calls_resident_memory_tensors(train, tmp_path):
    stored_run("afeaa50/ddp", tmp_path)
    for steps in 6, 10:
        result = train("ddp", 2, "stored", *TABLE, "--resume", "--max-steps", steps).result
        assert (result["peak_tensor_bytes"] or 0) < 1e6 < result["peak_memory_bytes"]


def test_more_files_cannot_leak_into_an_old_runs_validation(train, tmp_path):
    """23a7db0 trained on the ends of most files, which today's rule would hold out."""
    stored = stored_run("23a7db0/text", tmp_path)
    texts = shutil.copytree(STORED / "23a7db0/texts", tmp_path / "texts")
    flags = [*TABLE, *TEXTS, "--data-dir", texts, "--max-steps", 1, "--init-from"]
    tuned = train("ddp", 1, "tuned", *flags, stored / "model.pt").out
    (texts / "new.txt").write_text("a new chapter")
    more = train("ddp", 1, "more", *flags, tuned / "model.pt").out
    before, after = (torch.load(out / "model.split", weights_only=True) for out in (tuned, more))
    assert after["files"] == [*before["files"], "new.txt"]
    assert after["held_out"][:-1].tolist() == before["held_out"].tolist()
