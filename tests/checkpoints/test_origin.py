"""A resume knows its data and its frozen weights, and keeps the defaults that it began with."""

import pytest
import torch
from jobs import TABLE, TINY, assert_same
from photos import picture, tree
from ranks import refusal

JOB = """
import os
import numpy as np, torch
from torch import nn
from torch.utils.data import TensorDataset, random_split

def rows():
    return TensorDataset(*torch.load(os.path.dirname(__file__) + "/rows.pt"))

def split():
    return random_split(rows(), [40, 20])

class Unseeded(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + np.random.default_rng().random(), label

def unseeded():
    return Unseeded(*rows().tensors)

def on_a_base():
    model = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 7))
    model[0].weight.copy_(torch.load(os.path.dirname(__file__) + "/base.pt"))
    return model
"""


@pytest.fixture
def job(tmp_path):
    torch.manual_seed(0)
    (tmp_path / "job.py").write_text(JOB)
    torch.save([torch.randn(60, 6), torch.arange(60) % 7], tmp_path / "rows.pt")
    torch.save(torch.randn(6, 6), tmp_path / "base.pt")
    return lambda data: [
        *TABLE,
        "--dataset",
        f"{tmp_path}/job.py:{data}",
        "--model",
        f"{tmp_path}/job.py:on_a_base",
    ]


def edit(path, change):
    torch.save(change(torch.load(path, weights_only=True)), path)


@pytest.mark.parametrize(("file", "change", "why"), [
    ("rows.pt", lambda rows: [rows[0], (rows[1] + 1) % 7], "the data is not"),
    ("rows.pt", lambda rows: [2 * rows[0], rows[1]], "the data is not"),
    ("rows.pt", lambda rows: [part.flip(0) for part in rows], "the data is not"),
    ("base.pt", lambda base: base + 1e-3 * torch.randn(6, 6), "frozen weight 0.weight"),
])  # fmt: skip
def test_other_data_or_another_base_is_refused(train, ranks, job, tmp_path, file, change, why):
    run = train("oss", 2, "run", *job("rows"), "--max-steps", 1)
    edit(tmp_path / file, change)
    for message in ranks(2)(refusal, "pipeline", *job("rows"), "--resume", "--out", run.out):
        assert why in message
    assert_same(torch.load(run.out / "model.pt", weights_only=True), run.weights)


@pytest.mark.parametrize("data", ["rows", "unseeded"])
def test_rounding_and_unseeded_augmentation_are_not_other_data(train, job, tmp_path, data):
    train("ddp", 1, "run", *job(data), "--max-steps", 1)
    edit(tmp_path / "rows.pt", lambda rows: [rows[0].nextafter(torch.zeros(())), rows[1]])
    assert train("ddp", 1, "run", *job(data), "--resume").result["steps"] == 4


def test_the_seed_does_not_change_a_random_split(train, job):
    run = train("ddp", 1, "run", *job("split"))
    scored = train(
        "ddp", 1, "scored", *job("split"), "--evaluate", "--init-from", run.out / "model.pt", "--seed", 5
    )
    assert scored.result["validation"] == run.result["validation"]


def test_a_default_may_be_spelt_out_and_a_size_or_rate_left_out(train, ranks):
    job = ["--batch-size", 16, "--epochs", 1, "--device", "cpu", "--resume"]
    run = train("ddp", 1, "run", *job, "--dataset-size", 64, "--lr", 0.01, "--max-steps", 1)
    assert train("ddp", 1, "run", *job, "--image-size", 32, "--max-steps", 2).result["args"]["lr"] == 0.01
    assert (
        "--image-size None, not 8" in ranks(1)(refusal, "ddp", *job, "--image-size", 8, "--out", run.out)[0]
    )


@pytest.fixture
def photos(tmp_path):
    root = tree(tmp_path / "photos", ["."], count=8)
    return root, [
        *TINY[2:],
        "--dataset",
        "folder",
        "--data-dir",
        root,
        "--batch-size",
        4,
        "--num-workers",
        0,
        "--threads",
        1,
    ]


def swap(one, other):
    spare = one.with_name("spare")
    one.rename(spare), other.rename(one), spare.rename(other)


@pytest.mark.parametrize("change", [
    lambda root: swap(root / "cat", root / "dog"),  # whose files have the same names
    lambda root: picture(99).save(root / "cat" / "new.png"),
    lambda root: (root / "cat" / "photo 1.png").rename(root / "dog" / "moved.png"),
    lambda root: [path.unlink() for path in root.glob("*/photo [12].png")],
])  # fmt: skip
def test_other_pictures_are_refused(train, ranks, photos, change):
    root, job = photos
    run = train("ddp", 1, "run", *job, "--max-steps", 2)
    change(root)
    assert "the data is not" in ranks(1)(refusal, "ddp", *job, "--resume", "--out", run.out)[0]


@pytest.mark.parametrize("remedy", ["remove", "replace"])
def test_a_run_goes_on_after_our_advice_on_a_damaged_picture(train, ranks, photos, tmp_path, remedy):
    root, job = photos
    whole = train("ddp", 1, "whole", *job)
    out = train("ddp", 1, "run", *job, "--max-steps", 2).out
    (path := root / "dog" / "photo 3.png").write_text("damaged")
    assert "replace or remove it" in ranks(1)(refusal, "ddp", *job, "--resume", "--out", out)[0]
    path.unlink() if remedy == "remove" else picture(23).save(path)
    run = train("ddp", 1, "run", *job, "--resume")
    assert run.result["steps"] == whole.result["steps"]
    if remedy == "replace":
        assert_same(run.weights, whole.weights)
