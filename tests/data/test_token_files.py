"""`--dataset tokens`, and the order of a set that is too long to list."""

import re

import numpy as np
import pytest
import torch
import transformer_jobs
from jobs import HELPERS, assert_same
from ranks import refusal
from torch.nn.functional import cross_entropy

from fourways import flags
from fourways.data import token_files
from fourways.data.slices import scrambled
from fourways.models import gpt

TRAIN, VALIDATION = np.split(np.random.default_rng(0).integers(300, size=1202), [961])


def write(folder, train=TRAIN, validation=VALIDATION):
    folder.mkdir(exist_ok=True)
    train.astype(np.uint16).tofile(folder / "train.bin")
    validation.astype(np.uint16).tofile(folder / "val.bin")
    return ["--dataset", "tokens", "--data-dir", folder, "--model", "gpt:1,16", "--seq-length", 24]


def job(folder):
    return [*write(folder), "--batch-size", 8, "--optimizer", "adamw", "--device", "cpu"]


def load(folder, *more):
    words = ["--dataset", "tokens", "--data-dir", str(folder), "--seq-length", "24", *more]
    return token_files.load(flags.parse(flags.make_parser("", "")[0], words), {}, False)


@pytest.mark.parametrize("dtype", [None, "uint16", "int32", ">u4", "int64"])
def test_each_form_gives_the_files_own_tokens(tmp_path, dtype):
    if dtype:
        np.save(tmp_path / "Train.npy", TRAIN.astype(dtype))
        np.save(tmp_path / "wiki.valid.npy", VALIDATION)
        np.save(tmp_path / "test.npy", TRAIN)
    else:
        write(tmp_path)
    sets = load(tmp_path)
    for data, tokens in (sets.train, TRAIN), (sets.validation, VALIDATION):
        inputs, targets = data.load_batch(torch.arange(len(data)), None)
        assert inputs.flatten().tolist() == tokens[:-1].tolist()
        assert targets.flatten().tolist() == tokens[1:].tolist()
    assert len(sets.train.classes) == 300


def test_what_was_trained_on_is_not_scored_and_a_changed_file_is_read_again(tmp_path):
    write(tmp_path)
    assert len(load(tmp_path).validation) == 10
    write(tmp_path, validation=np.concatenate([VALIDATION[:121], TRAIN[7:127]]))
    sets = load(tmp_path)
    assert sets.split["copies"].tolist() == [5, 6, 7, 8, 9] and "val.bin, which repeats" in sets.notices[-1]


def test_every_piece_of_a_file_counts_for_its_largest_token_and_its_checksum(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "READ_AT_ONCE", 100)
    checksums = set()
    for place in 0, 450, 960:
        write(tmp_path, train=np.where(np.arange(961) == place, 999, TRAIN))
        sets = load(tmp_path)
        assert len(sets.train.classes) == 1000
        checksums.add(sets.split["corpus"])
    assert len(checksums) == 3


@pytest.mark.parametrize(("name", "content", "reason"), [
    ("val.bin", b"abc" * 101, "odd number of bytes"),
    ("val.bin", b"", "0 tokens"),
    ("val.bin", None, "val.bin or val.npy"),
    ("train.bin", np.append(TRAIN, 300).astype(np.uint16).tobytes(), "token 300, which is outside"),
    ("train.bin", TRAIN.astype(np.uint32).tobytes(), "wider numbers"),
    ("train_2.bin", b"ab" * 100, "both train.bin and train_2.bin"),
    ("val.npy", np.append(VALIDATION, -5), "token -5"),
    ("val.npy", VALIDATION / 2, "float64"),
    ("val.npy", np.array([{}] * 50), "cannot read"),
    ("val.npy", b"not an array", "cannot read"),
])  # fmt: skip
def test_a_bad_file_is_named(tmp_path, name, content, reason):
    write(tmp_path)
    if name.startswith("val"):
        (tmp_path / "val.bin").unlink()
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    elif content is not None:
        np.save(tmp_path / name, content)
    with pytest.raises(ValueError, match=reason):
        load(tmp_path, "--num-classes", "300")


def test_the_vocabulary_is_the_flags_or_the_models(ranks, train, tmp_path):
    words = [*job(tmp_path / "data"), "--steps", 1]
    assert len(train("ddp", 1, "flag", *words, "--num-classes", 320).weights["0.tokens.weight"]) == 320
    own = ["--model", f"{HELPERS}/true_jobs.py:of_512_tokens"]
    assert len(train("ddp", 1, "own", *words, *own).weights["0.weight"]) == 512
    small = ["--model", f"{HELPERS}/true_jobs.py:classes_last", "--out", tmp_path / "no"]
    assert "token 299, and --model's vocabulary has only 8" in ranks(1)(refusal, "ddp", *words, *small)[0]


def test_a_pretrained_model_takes_only_tokens_that_it_knows(ranks, train, tmp_path):
    model = ["--model", transformer_jobs.save_word_model(tmp_path / "hub"), "--steps", 1]
    words = [*job(tmp_path / "data"), *model, "--num-classes", 320]
    assert "knows 30 tokens" in ranks(1)(refusal, "ddp", *words, "--out", tmp_path / "no")[0]
    write(tmp_path / "data", TRAIN % 30, VALIDATION % 30)
    assert train("ddp", 1, "run", *words).result["validation"]["samples"] == 10


def test_a_run_by_steps_resumes_under_any_strategy_and_scores_its_best_weights(ranks, train, tmp_path):
    words = [*job(tmp_path / "data"), "--steps", 12, "--warmup-steps", 2, "--validate-every", 4, "--lr", 0.01]
    whole = train("oss", 2, "whole", *words)
    assert [line["step"] for line in whole.validations] == [4, 5, 8, 10, 12]  # an epoch has 5 steps
    train("oss", 2, "run", *words, "--max-steps", 4)
    resumed = train("oss", 2, "run", "--resume", "--device", "cpu")
    assert_same(resumed.weights, whole.weights)
    assert [line["validation"] for line in resumed.validations] == [
        line["validation"] for line in whole.validations
    ]
    train("ddp", 3, "moved", *words, "--max-steps", 7)
    assert_same(train("pipeline", 2, "moved", "--resume", "--device", "cpu").weights, whole.weights, 1e-3)

    best = min(whole.validations, key=lambda line: line["validation"]["loss"])
    assert best["step"] < 12 and whole.result["best"] == {"step": best["step"]} | best["validation"]
    assert resumed.result["best"] == whole.result["best"]
    assert (
        f"best.pt is from step {best['step']}: validation loss {best['validation']['loss']:.4f}"
        in whole.printed
    )
    model = gpt.gpt(1, 16, 300, 24)
    model.load_state_dict(torch.load(whole.out / "best.pt", weights_only=True))
    tokens = torch.tensor(VALIDATION)
    loss = cross_entropy(model(tokens[:-1].view(10, 24)).flatten(0, 1), tokens[1:])
    assert whole.result["best"]["loss"] == pytest.approx(loss.item())
    assert whole.result["train_loss"] == pytest.approx(np.mean([line["loss"] for line in whole.steps[10:]]))

    write(tmp_path / "data", train=np.where(np.arange(961) == 500, 0, TRAIN))
    assert "not what the run began with" in ranks(1)(refusal, "ddp", "--resume", "--out", whole.out)[0]


@pytest.mark.parametrize("count", [1, 2, 3, 255, 256, 257, 1000, 70_001])
def test_a_scrambled_order_has_each_sample_once(count):
    order = scrambled(torch.arange(count), count, seed=count)
    assert sorted(order.tolist()) == list(range(count))
    assert torch.equal(scrambled(torch.arange(count // 2, count), count, seed=count), order[count // 2 :])


def test_a_scrambled_order_looks_random_and_needs_no_memory():
    count = 9 * 10**9
    one, other = (scrambled(torch.arange(10_000), count, seed).double() / count for seed in (0, 1))
    assert one.histc(10, 0, 1).min() > 880
    correlations = torch.stack([one[1:], one[:-1], other[1:]]).corrcoef() - torch.eye(3)
    assert correlations.abs().max() < 0.04


@pytest.mark.parametrize(("data", "reason"), [
    ("endless_stream", "IterableDataset.*--dataset tokens"),
    ("every_window", "9,000,000,000 samples.*--dataset tokens"),
])  # fmt: skip
def test_a_set_that_cannot_be_shuffled_is_refused_in_one_line(ranks, tmp_path, data, reason):
    words = ["--dataset", f"{HELPERS}/true_jobs.py:{data}", "--out", tmp_path]
    for why in ranks(2)(refusal, "ddp", *words):
        assert re.fullmatch(f".*{reason}.*", why)
