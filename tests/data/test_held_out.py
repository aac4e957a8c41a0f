"""Nothing is scored that was trained on."""

import argparse
import json
import random
import shutil

import numpy as np
import pytest
import torch
from photos import picture, tree
from ranks import refusal

from fourways.data import copies, folder, text
from fourways.data.tokens import Stream, TokenFile

LENGTH = 40


def noise(seed, size):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=size))


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


def load_text(root, earlier=None, size=None):
    args = argparse.Namespace(
        dataset="text", data_dir=root, model="gpt:1,8", seq_length=LENGTH, dataset_size=size
    )
    return text.load(args, earlier or {}, continues=False)


def pieces(data, numbers=None):
    """The text is random, so each run of 8 letters is in only one place."""
    inputs, _ = data.load_batch(torch.arange(len(data)) if numbers is None else numbers, None)
    return {bytes(piece).decode() for piece in inputs.unfold(1, 8, 1).flatten(0, 1).tolist()}


def test_repeated_text_is_left_out_and_the_rest_is_scored(tmp_path):
    book, fresh = noise(0, 9000), noise(1, 2000)
    write(tmp_path, {"train.txt": book, "val.txt": fresh[:1003] + book[4321:5000] + fresh[1003:]})
    sets = load_text(tmp_path)
    for number in range(len(sets.validation)):
        own = pieces(sets.validation, torch.tensor([number]))
        assert sum(piece in book for piece in own) < len(own) / 3
    assert 48 <= len(sets.validation) <= 50  # of the 50 sequences that the fresh text makes
    assert "val.txt, which repeats some in" in sets.notices[-1] and sets.notices[-1].endswith("train.txt")


def test_the_search_finds_copies_across_its_pieces_and_the_streams_spans(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "TRAINED_AT_ONCE", 48)
    monkeypatch.setattr(copies, "HELD_OUT_AT_ONCE", 70)
    tokens = np.random.default_rng(0).integers(50_000, size=3001).astype(np.uint16)
    tokens[2201:2401] = np.concatenate([tokens[403:500], tokens[700:803]])
    tokens[2601:2701] = tokens[550:650]  # which lies between the training spans
    tokens.tofile(tmp_path / "tokens")
    file = TokenFile(tmp_path / "tokens", 50_000, [2000, 3001], [*"ab"], tokens.dtype)
    found = copies.among_sequences(
        Stream(file, [[0, 500], [700, 2000]]), Stream(file, [[2000, 3001]]), 20, "any checksum"
    )
    assert found.numbers == [*range(10, 20)]
    stream = Stream(file, [[0, 500], [700, 2000]])
    parts = [copies.hash_windows(stream, start, 48, 16, 4) for start in range(0, 1785, 48)]
    assert np.array_equal(np.concatenate(parts), copies.hash_windows(stream, 0, 4000, 16, 4))


def test_a_run_is_refused_if_all_of_its_validation_was_trained_on(ranks, tmp_path):
    parts = {"train.txt": noise(0, 900), "val.txt": noise(1, 300)}
    root = write(tmp_path / "text", parts | {"all.txt": "".join(parts.values())})
    flags = [
        "--dataset",
        "text",
        "--data-dir",
        root,
        "--model",
        "gpt:1,8",
        "--seq-length",
        16,
        "--batch-size",
        4,
    ]
    for why in ranks(2)(refusal, "ddp", *flags, "--out", tmp_path / "run"):
        assert "val.txt" in why and "all.txt" in why


@pytest.mark.parametrize("names", [
    ("train/the-acid-test.txt", "val/how-to-train-your-dragon.txt"), ("trainData.txt", "testData.txt"),
    ("TRAINSET.txt", "valdata.txt"), ("training_set/a.txt", "Dev Set/b.txt"), ("latest.txt", "x/val.txt"),
])  # fmt: skip
def test_the_outermost_name_of_a_split_decides(tmp_path, names):
    texts = [noise(0, 900), noise(1, 300)]
    sets = load_text(write(tmp_path, dict(zip(names, texts, strict=True))))
    for data, own in zip(sets[:2], texts, strict=True):
        assert len(data) == len(own) // LENGTH
        assert all(piece in own or "\n" in piece for piece in pieces(data))


@pytest.mark.parametrize(("name", "why"), [("train_test.txt", "both"), ("reviews.CSV", "is a table")])
def test_a_file_with_two_readings_is_refused(tmp_path, name, why):
    with pytest.raises(ValueError, match=why):
        load_text(write(tmp_path, {"a.txt": noise(0, 900), name: noise(1, 900)}))


def test_without_names_the_last_tenth_of_each_file_is_held_out(tmp_path):
    files = {"big.txt": noise(0, 8001), "README.md": noise(1, 800), "chapter22.txt": noise(2, 4000)}
    scored = pieces(load_text(write(tmp_path, files)).validation)
    for content in files.values():
        places = [content.index(piece) / len(content) for piece in scored if piece in content]
        assert 0.85 < min(places) < 0.96


def test_more_files_never_move_text_into_validation(tmp_path):
    trained = set()
    for number in range(25):
        write(tmp_path, {f"{number * 7 % 25}.txt": noise(number, random.Random(number).randint(30, 1500))})
        sets = load_text(tmp_path)
        assert len(sets.validation) and not trained & pieces(sets.validation)
        trained |= pieces(sets.train)


def test_the_files_of_an_earlier_run_stay_divided_as_they_were(tmp_path):
    first = load_text(write(tmp_path, {"test.txt": noise(0, 4000)}))  # alone, its name decides nothing
    second = load_text(write(tmp_path, {"a.txt": noise(1, 4000)}), first.split)
    assert not pieces(first.train) & pieces(second.validation)
    assert len(second.validation) > len(first.validation)


def test_dataset_size_takes_text_from_all_files(tmp_path):
    files = {f"train-{number}.txt": noise(number, 4000) for number in range(3)}
    sets = load_text(write(tmp_path, files), size=30)
    trained = pieces(sets.train, sets.split["chosen"])
    assert all(any(piece in content for piece in trained) for content in files.values())


def test_a_json_array_is_read_like_json_lines(tmp_path):
    records = [{"text": noise(number, 99)} for number in range(9)]
    write(tmp_path, {"a.json": json.dumps(records, indent=1), "b.jsonl": "\n".join(map(json.dumps, records))})
    assert pieces(load_text(tmp_path / "a.json").train) == pieces(load_text(tmp_path / "b.jsonl").train)


# Pictures.


def load_pictures(root, earlier=None, continues=False):
    return folder.load(root, 16, None, earlier or {}, continues)


def test_copies_of_trained_pictures_are_left_out_and_a_resume_scores_the_same(tmp_path):
    tree(tmp_path)
    shutil.copy(tmp_path / "train/cat/photo 1.png", tmp_path / "val/dog/again.png")
    for split, seed in ("train", 500), ("val", 501):  # of one size, and equal but for their first rows
        image = picture(7).resize((90, 90))
        image.paste(picture(seed).resize((90, 2)))
        image.save(tmp_path / split / "cat/other.bmp")
    sets = load_pictures(tmp_path)
    assert len(sets.validation) == 13 and not any(b"again" in path for path in sets.validation.paths)
    assert "again.png, which equals" in sets.notices[-1]
    assert list(load_pictures(tmp_path, sets.split, True).validation.paths) == list(sets.validation.paths)

    picture(777).save(tmp_path / "val/dog/again.png")  # the cache must notice that
    assert len(load_pictures(tmp_path).validation) == 14


def test_a_run_is_refused_if_all_of_its_pictures_were_trained_on(ranks, tmp_path):
    root = tree(tmp_path / "photos", ["train"])
    shutil.copytree(root / "train", root / "val")
    flags = ["--dataset", "folder", "--data-dir", root, "--image-size", 8, "--batch-size", 4]
    (why,) = ranks(1)(refusal, "ddp", *flags, "--out", tmp_path / "run")
    assert f"{root}/val/" in why and f"{root}/train/" in why


@pytest.mark.parametrize("pattern", ["{:02d}.jpg", "{:04d}.jpg", "IMG_{}.png"])
def test_each_class_is_trained_and_from_five_pictures_on_it_is_scored(tmp_path, pattern):
    counts = [1, 2, 4, 5, 6, 30]
    write(tmp_path, {f"{n:02d}/{pattern.format(i + 1)}": f"{n} {i}" for n in counts for i in range(n)})
    sets = load_pictures(tmp_path)
    assert set(sets.train.labels) == {*range(6)} and set(sets.validation.labels) >= {3, 4, 5}


def test_a_class_called_train_with_folders_of_its_own_is_refused(tmp_path):
    tree(tmp_path, ["train"], ["steam", "diesel"])
    tree(tmp_path, ["."], ["bus", "car"])
    with pytest.raises(ValueError, match="train could be the training set, or a class beside bus"):
        load_pictures(tmp_path)
    (tmp_path / "train").rename(tmp_path / "bullet_train")
    assert load_pictures(tmp_path).train.classes == ["bullet_train", "bus", "car"]
