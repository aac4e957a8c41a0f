"""Folders of images."""

import json
import re
import shutil
import tracemalloc
import unicodedata

import numpy as np
import pytest
import torch
from jobs import ROOT
from photos import picture, tree
from PIL import Image
from ranks import refusal

from fourways.data import folder, pictures
from fourways.data.generated import Generated


def load(root):
    return folder.load(root, 16, None, {}, continues=False)


def contents(photos):
    return [photos[i] for i in range(len(photos))]


@pytest.mark.parametrize("name", ["val", "Valid", "VALIDATION", "test"])
def test_a_messy_folder_is_a_clean_one(tmp_path, name):
    clean, messy = tree(tmp_path / "clean"), tree(tmp_path / "messy", ("Train", name))
    cats = messy / name / "cat"
    (messy / name / "café au lait").rename(messy / name / unicodedata.normalize("NFD", "café au lait"))
    for junk in messy / "Train" / ".ipynb_checkpoints", messy / name / "__MACOSX", cats / ".thumbnails":
        junk.mkdir()
        picture(0).save(junk / "junk.png")
    for junk in ".DS_Store", "._photo 0.png", "Thumbs.db", "notes.txt":
        (cats / junk).write_text("no image")
    (exif := Image.Exif())[0x0112] = 6
    picture(1000).transpose(Image.Transpose.ROTATE_90).save(cats / "photo 0.png", exif=exif)
    picture(1001).convert("RGBA").save(cats / "photo 1.png")
    picture(1002).quantize().save(cats / "photo 2.png")
    (cats / "photo 3.png").unlink()
    picture(1003).convert("CMYK").save(cats / "photo 3.TIF")
    expected, actual = load(clean), load(messy)
    assert actual[0].classes == expected[0].classes and len(actual[0]) == 12
    torch.testing.assert_close(contents(actual[1]), contents(expected[1]))


@pytest.mark.parametrize(("top", "splits"), [
    (".", ("train/train", "test/test")), (".", ("train", "dev")), ("archive/one", ("Training", "Testing")),
    (".", ("seg_train/seg_train", "seg_test/seg_test")), (".", ("training_set", "TestSet")),
])  # fmt: skip
def test_folders_as_archives_unpack(tmp_path, top, splits):
    expected = load(tree(tmp_path / "clean"))
    tree(tmp_path / "messy" / top, splits)
    actual = load(tmp_path / "messy")
    assert actual[0].classes == expected[0].classes and len(actual[0]) == 12
    torch.testing.assert_close(contents(actual[1]), contents(expected[1]))


@pytest.mark.parametrize("splits", [("one/one", "two/two"), ("trn", "val"), (".", "val")])
def test_splits_under_other_names_are_not_taken_for_classes(tmp_path, splits):
    with pytest.raises(ValueError, match="inside folders called train and val; found 24 images"):
        load(tree(tmp_path, splits))


def test_a_class_may_have_folders_of_its_own(tmp_path):
    tree(tmp_path, classes=["images"], splits=["cat", "dog"])
    tree(tmp_path, classes=["emu", "owl"], splits=["bird"])
    assert load(tmp_path)[0].classes == ["bird", "cat", "dog"]


def test_a_class_may_be_called_train_but_splits_are_no_classes(tmp_path):
    tree(tmp_path / "vehicles" / "wrapper", ["."], ["bus", "train"])
    assert load(tmp_path / "vehicles")[0].classes == ["bus", "train"]
    tree(tmp_path / "split", classes=["bus", "train"])
    assert load(tmp_path / "split")[0].classes == ["bus", "train"]
    for name, splits in ("flat", ["train", "test"]), ("short", ["trn", "Val"]):
        with pytest.raises(ValueError, match="folders called train and val; found 8 images"):
            load(tree(tmp_path / name, ["."], splits))


def test_links_are_followed_and_what_is_left_out_is_counted(tmp_path):
    root = tree(tmp_path / "photos", ("train", "val", "test"))
    more = tree(tmp_path / "elsewhere", ["."], ["more"]) / "more"
    (root / "train" / "cat" / "more").symlink_to(more)
    (more / "loop").symlink_to(root / "train")
    picture(0).save(root / "train" / "dog" / "new.avif")
    (root / "train" / "dog" / "notes.txt").touch()
    train, *_, notices, _ = load(root)
    assert len(contents(train)) == 12 + 4 + 1
    said = "\n".join(notices)
    assert "3 classes" in said and "café au lait, cat, dog" in said
    assert "files left out, as no picture of a class: 14," in said  # the test set, the notes and the loop


def test_pictures_that_pillow_cannot_read_are_not_dropped(tmp_path):
    (tree(tmp_path, ["."]) / "emu").mkdir()
    (tmp_path / "emu" / "IMG_1.HEIC").write_text("from a phone")
    with pytest.raises(ValueError, match="Pillow cannot read .*IMG_1.HEIC"):
        load(tmp_path)


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "webp"), ("P", "gif")])
def test_a_transparent_ground_is_white(tmp_path, mode, suffix):
    ink = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    ink.paste((0, 0, 0, 255), (0, 0, 4, 8))
    (ink if mode == "P" else ink.convert(mode)).save(path := tmp_path / f"ink.{suffix}", lossless=True)
    image = pictures.read_image(str(path))
    assert (image.getpixel((0, 0)), image.getpixel((7, 0))) == ((0, 0, 0), (255, 255, 255))


@pytest.mark.parametrize(("dtype", "suffix"), [(np.float32, "tif"), (np.int32, "tif"), (np.uint16, "pgm")])
def test_values_without_a_known_range_are_refused(tmp_path, dtype, suffix):
    Image.fromarray(np.full((5, 5), 300, dtype)).save(path := tmp_path / f"deep.{suffix}")
    with pytest.raises(ValueError, match=f"deep.{suffix} .*no known range"):
        pictures.read_image(str(path))


def test_more_pictures_never_move_one_into_validation(tmp_path):
    trained = set()
    for number in range(150):
        for name in "cat", "dog":
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / f"{name}-{number * 7 % 150}.png").write_text(f"{name} {number}")
        train, validation, *_ = load(tmp_path)
        if number >= 4:  # a class gives a picture to validation once it has five
            assert len(validation) and not trained & set(validation.paths)
            trained |= set(train.paths)
    assert 15 <= len(validation) <= 45


def test_classes_are_saved_and_a_renamed_one_is_refused(train, ranks, tmp_path):
    root = tree(tmp_path / "photos")
    flags = ["--dataset", "folder", "--data-dir", root, "--image-size", 16, "--batch-size", 6, "--epochs", 1]
    flags += ["--num-workers", 0, "--device", "cpu"]
    out = train("ddp", 1, "run", *flags).out
    facts = json.loads((out / "model.json").read_text())
    assert (facts["model"], facts["classes"]) == ("convnet", ["café au lait", "cat", "dog"])
    for split in "train", "val":
        (root / split / "cat").rename(root / split / "tabby")
    (checkpoint,) = (out / "checkpoints").iterdir()
    for more in (
        ["--resume", out],
        ["--evaluate", "--resume", out],
        ["--evaluate", "--init-from", out / "best.pt"],
        ["--evaluate", "--init-from", checkpoint],
    ):
        for why in ranks(2)(refusal, "ddp", *flags, *more, "--out", tmp_path / "new"):
            assert "class 1 was 'cat' in training and is 'dog' now" in why
    assert "was 'cat'" in train("ddp", 1, "tuned", *flags, "--init-from", out / "model.pt").printed


def test_grey_deep_and_jpeg_images(tmp_path):
    Image.new("L", (9, 70), 128).save(tmp_path / "grey.JPG")
    Image.fromarray(np.full((5, 5), 128 << 8, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGB", (9, 9), (128,) * 3).convert("CMYK").save(tmp_path / "print.jpeg")
    for path in tmp_path.iterdir():
        assert path.suffix.lower() in folder.SUFFIXES
        assert pictures.read_image(str(path)).getpixel((2, 2)) == pytest.approx((128,) * 3, abs=1)


def test_classes_that_one_split_lacks(tmp_path):
    shutil.rmtree(tree(tmp_path) / "val" / "cat")
    train, validation, *_ = load(tmp_path)
    assert {train.classes[label] for label in validation.labels} == {"café au lait", "dog"}
    shutil.rmtree(tmp_path / "train" / "dog")
    with pytest.raises(ValueError, match="the class 'dog' is in"):
        load(tmp_path)


def test_no_split_gives_a_stated_hold_out(train, tmp_path):
    root = tree(tmp_path / "photos", ["."], ["a", "b"], count=20)
    first, second = load(root), load(root)
    assert list(first[1].paths) == list(second[1].paths) and not set(first[0].paths) & set(first[1].paths)
    flags = ["--dataset", "folder", "--data-dir", root, "--image-size", 16, "--batch-size", 12, "--epochs", 1]
    run = train("oss", 2, "run", *flags, "--device", "cpu")
    assert "validation on about a tenth" in run.printed
    assert (run.result["validation"]["samples"], run.result["validation"]["top5"]) == (len(first[1]), None)


@pytest.mark.parametrize("fault", ["truncated", "huge"])
def test_a_bad_image_is_named(ranks, tmp_path, fault):
    path = tree(tmp_path / "photos") / "train" / "dog" / "photo 1.png"
    if fault == "huge":
        Image.new("1", (10_000, 10_000)).save(path)
    else:
        path.write_bytes(path.read_bytes()[:70])
    flags = ["--dataset", "folder", "--data-dir", tmp_path / "photos", "--image-size", 16, "--batch-size", 12]
    (why,) = ranks(1)(refusal, "ddp", *flags, "--num-workers", 1, "--out", tmp_path / "run")
    assert why.startswith(f"cannot use the image {path}") and "\n" not in why


def test_memory_grows_by_the_index_alone(tmp_path):
    def held(make):
        tracemalloc.start()
        data = make()
        traced = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return traced + sum(v.nbytes for v in vars(data).values() if isinstance(v, torch.Tensor))

    for learnable in False, True:
        small, large = (held(lambda: Generated(n, 224, 10, learnable, 0)) for n in (1000, 10_000))  # noqa: B023
        assert large - small < 9000 * 32
    roots = [tree(tmp_path / str(count), count=count) for count in (5, 50)]
    small, large = (held(lambda: load(root)[0]) for root in roots)  # noqa: B023
    assert large - small < 135 * 400


def test_the_docs_lines_score_photos_as_validation_did(train, tmp_path, monkeypatch):
    flags = ["--dataset", "folder", "--data-dir", tree(tmp_path / "photos", count=1), "--model", "resnet18"]
    flags += ["--image-size", 32, "--batch-size", 3, "--epochs", 1, "--num-workers", 0, "--device", "cpu"]
    run = train("ddp", 1, "run", *flags, "--lr", 1e-3)
    lines, _ = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    losses = []
    for photo in tmp_path.glob("photos/val/*/*.png"):
        shutil.copy(photo, "photo.jpg")
        exec(lines, names := {})
        losses.append(
            -names["scores"].log_softmax(1)[0, names["about"]["classes"].index(photo.parent.name)].item()
        )
    assert np.mean(losses) == pytest.approx(run.result["validation"]["loss"], rel=1e-4)


def test_without_augmentation_left_and_right_can_be_learnt(train, tmp_path):
    chance = np.random.default_rng(0)
    for name, columns in ("left", slice(0, 8)), ("right", slice(8, 16)):
        (tmp_path / "arrows" / name).mkdir(parents=True)
        for number in range(40):
            pixels = chance.integers(100, size=(16, 16), dtype=np.uint8)
            pixels[:, columns] += 150
            Image.fromarray(pixels).save(tmp_path / "arrows" / name / f"{number}.png")
    flags = ["--dataset", "folder", "--data-dir", tmp_path / "arrows", "--image-size", 16, "--batch-size", 16]
    flags += ["--lr", 0.01, "--num-workers", 0, "--device", "cpu"]
    assert train("ddp", 1, "plain", *flags, "--no-augment").result["train_top1"] == 100
    assert train("ddp", 1, "flipped", *flags).result["train_top1"] < 75
