"""Batches, downloads and image folders."""

import gzip
import http.server
import io
import os
import shutil
import struct
import tarfile
import threading
import time
import tracemalloc
import unicodedata
from argparse import Namespace

import numpy as np
import pytest
import torch
import user_job
from jobs import TABLE, USER, Torchrun, assert_same
from PIL import Image
from ranks import refusal

import common
from support import datasets, folder


def idx(array):
    return gzip.compress(
        bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()
    )


def archives():
    """Files with the layout of the real ones. Pixel values tell the label and the channel."""
    files = {}
    for split, count in ("train", 40), ("t10k", 20):
        labels = np.arange(count, dtype=np.uint8) % 10
        files[f"{split}-labels-idx1-ubyte.gz"] = idx(labels)
        files[f"{split}-images-idx3-ubyte.gz"] = idx(np.repeat(labels, 784).reshape(-1, 28, 28))
    batches = [f"cifar-10-batches-bin/data_batch_{i}.bin" for i in range(1, 6)]
    for name, prefix, members in [
        ("cifar-10", [], dict.fromkeys(batches, 8) | {"cifar-10-batches-bin/test_batch.bin": 20}),
        ("cifar-100", [19], {"cifar-100-binary/train.bin": 40, "cifar-100-binary/test.bin": 20}),
    ]:
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
            for member, count in (members | {"readme.html": 1}).items():
                data = b"".join(
                    bytes([*prefix, i % 10, *np.repeat([i % 10, 100, 200], 1024)]) for i in range(count)
                )
                (info := tarfile.TarInfo(member)).size = len(data)
                archive.addfile(info, io.BytesIO(data))
        files[f"{name}-binary.tar.gz"] = packed.getvalue()
    return files


@pytest.fixture
def server(monkeypatch):
    state = Namespace(files=archives(), requests=[], delay=0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(name := self.path[1:])
            time.sleep(state.delay)
            self.send_response(200 if name in state.files else 404)
            self.end_headers()
            self.wfile.write(state.files.get(name, b""))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        state.address = f"http://127.0.0.1:{httpd.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            datasets, "SOURCES", {k: (state.address, v[1]) for k, v in datasets.SOURCES.items()}
        )
        yield state
        httpd.shutdown()


def load(name, data_dir, side=None):
    return datasets.load(Namespace(dataset=name, data_dir=data_dir, image_size=side, dataset_size=None))


@pytest.mark.parametrize("name", list(datasets.SOURCES))
def test_download_once_and_read(server, tmp_path, name):
    load(name, tmp_path)
    train, validation = load(name, tmp_path, side=40)
    assert sorted(server.requests) == sorted(datasets.SOURCES[name][1])
    images, labels = validation.load_batch(torch.arange(20), torch.arange(20))
    assert (len(train), images.shape) == (40, (20, 3, 40, 40)) and labels.tolist() == [*range(10)] * 2
    mean, deviation = (torch.tensor(values) for values in datasets.MOMENTS.get(name, datasets.CIFAR_MOMENTS))
    expected = [7, 100, 200] if "cifar" in name else [7, 7, 7]
    assert (255 * (images[7, :, 20, 20] * deviation + mean)).tolist() == pytest.approx(expected, abs=1e-3)


def test_bad_downloads_and_bad_files(server, tmp_path):
    whole = server.files["cifar-10-binary.tar.gz"]
    for content in whole[:-20], b"<html>Sign in</html>":
        server.files["cifar-10-binary.tar.gz"] = content
        with pytest.raises(ValueError, match=f"Put cifar-10-binary.tar.gz from .* into {tmp_path}"):
            load("cifar10", tmp_path)
        assert not list(tmp_path.rglob("*.gz"))
    (tmp_path / "cifar-10-binary.tar.gz").write_bytes(whole[:200])
    with pytest.raises(ValueError, match="cifar-10-binary.tar.gz is damaged"):
        load("cifar10", tmp_path)


def test_a_folder_that_has_the_files_is_only_read(server, tmp_path):
    for name in datasets.IDX_FILES:
        (tmp_path / name).write_bytes(server.files[name])
    assert len(load("fashion-mnist", tmp_path)[0]) == 40
    assert not server.requests and sorted(os.listdir(tmp_path)) == sorted(datasets.IDX_FILES)


@pytest.mark.parametrize("works", [True, False])
def test_four_ranks_download_once_and_outwait_the_timeout(server, tmp_path, works):
    (tmp_path / "mirror.py").write_text(
        "from argparse import Namespace\nfrom support import datasets\n"
        f"datasets.SOURCES['cifar10'] = {server.address!r}, ['cifar-10-binary.tar.gz']\n"
        "def load():\n"
        "    args = Namespace(dataset='cifar10', data_dir='data', image_size=8)\n"
        "    return [Wrap(part) for part in datasets.load(args)][0]\n"
        "class Wrap:\n"
        "    def __init__(self, part): self.part = part\n"
        "    def __len__(self): return len(self.part)\n"
        "    def __getitem__(self, i): return self.part.images[i].float(), self.part.labels[i]\n"
    )
    server.delay, server.files = (8, server.files) if works else (0, {})
    flags = ["--dataset", "mirror.py:load", "--batch-size", 8, "--max-steps", 1, "--timeout", 6]
    flags += ["--device", "cpu"]
    code, output = Torchrun(tmp_path, 4, "ddp", *flags, environment={"no_proxy": "127.0.0.1"}).wait()
    assert (code == 0) == works and len(server.requests) == 1, output
    assert output.count("error: --dataset cifar10: the download failed (HTTP Error 404") == (not works)


def test_cifar_crops_and_flips():
    image = np.arange(3 * 32 * 32).reshape(1, 3, 32, 32).astype(np.uint8)
    data = datasets.Images("cifar10", image, np.zeros(1), None, augment=True)
    got = (
        data.load_batch(torch.zeros(162, dtype=torch.long), torch.arange(162))[0] * data.deviation + data.mean
    )
    padded = np.pad(image[0], [(0, 0), (4, 4), (4, 4)])
    expected = {
        padded[:, y : y + 32, x : x + 32][:, :, ::way].tobytes()
        for y in range(9)
        for x in range(9)
        for way in (1, -1)
    }
    assert {crop.round().byte().numpy().tobytes() for crop in got} == expected


def test_a_global_batch_depends_on_the_seed_and_step_alone():
    def batch(step, replicas, seed=0):
        args = Namespace(batch_size=22, seed=seed)
        parts = [
            common.Slices(user_job.jittered()[0], 110, args, r, replicas, True)[step] for r in range(replicas)
        ]
        return torch.cat([inputs for inputs, _ in parts])

    assert all(torch.equal(batch(6, 1), batch(6, replicas)) for replicas in (2, 3, 4))
    assert not torch.equal(batch(6, 1), batch(6, 1, seed=1))
    first, second = (torch.cat([batch(step, 1) for step in range(start, start + 5)]) for start in (0, 5))
    assert len(torch.cat([first, second]).unique(dim=0)) == 220  # every draw is new


def test_runs_repeat_with_or_without_workers_and_masks_differ(train, ranks):
    flags = [*TABLE, "--dataset", f"{USER}:jittered", "--model", f"{USER}:stateful"]
    assert_same(
        train("ddp", 2, "a", *flags).weights, train("ddp", 2, "b", *flags, "--num-workers", 2).weights
    )
    train("ddp", 2, "masks", *TABLE, "--dataset", f"{USER}:table_alone", "--loss", f"{USER}:drawing")
    draws = [draw for own in ranks(2)(user_job.take_draws) for draw in own]
    assert len(draws) == len(set(draws)) == 20


def picture(seed):
    blocks = np.random.default_rng(seed).integers(0, 256, (2, 3, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((48, 32), Image.Resampling.NEAREST)


def tree(root, splits=("train", "val"), classes=("cat", "café au lait", "dog"), count=4):
    for split in splits:
        for label, name in enumerate(classes):
            (root / split / name).mkdir(parents=True)
            for i in range(count):
                picture(10 * label + i).save(root / split / name / f"photo {i}.png")
    return root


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
    picture(0).transpose(Image.Transpose.ROTATE_90).save(cats / "photo 0.png", exif=exif)
    picture(1).convert("RGBA").save(cats / "photo 1.png")
    picture(2).quantize().save(cats / "photo 2.png")
    (cats / "photo 3.png").unlink()
    picture(3).convert("CMYK").save(cats / "photo 3.TIF")
    expected, actual = folder.load(clean, 16, None), folder.load(messy, 16, None)
    assert actual[0].classes == expected[0].classes and len(actual[0]) == 12
    torch.testing.assert_close(contents(actual[1]), contents(expected[1]))


def test_grey_deep_and_jpeg_images(tmp_path):
    Image.new("L", (9, 70), 128).save(tmp_path / "grey.JPG")
    Image.fromarray(np.full((5, 5), 128 << 8, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGB", (9, 9), (128,) * 3).convert("CMYK").save(tmp_path / "print.jpeg")
    for path in tmp_path.iterdir():
        assert path.suffix.lower() in folder.SUFFIXES
        assert folder.read_image(str(path)).getpixel((2, 2)) == pytest.approx((128,) * 3, abs=1)


def test_classes_that_one_split_lacks(tmp_path):
    shutil.rmtree(tree(tmp_path) / "val" / "cat")
    train, validation = folder.load(tmp_path, 16, None)
    assert {train.classes[label] for label in validation.labels} == {"café au lait", "dog"}
    shutil.rmtree(tmp_path / "train" / "dog")
    with pytest.raises(ValueError, match="the class 'dog' is in"):
        folder.load(tmp_path, 16, None)


def test_no_split_gives_a_stated_hold_out(train, tmp_path):
    root = tree(tmp_path / "photos", ["."], ["a", "b"], count=20)
    first, second = folder.load(root, 16, None), folder.load(root, 16, None)
    assert list(first[1].paths) == list(second[1].paths) and not set(first[0].paths) & set(first[1].paths)
    run = train(
        "oss",
        2,
        "run",
        "--dataset",
        "folder",
        "--data-dir",
        root,
        "--image-size",
        16,
        "--batch-size",
        12,
        "--epochs",
        1,
        "--device",
        "cpu",
    )
    assert "a tenth of each class is held out" in run.printed
    assert (run.result["validation"]["samples"], run.result["validation"]["top5"]) == (4, 100)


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
        small, large = (held(lambda: common.Generated(n, 224, 10, learnable, 0)) for n in (1000, 10_000))  # noqa: B023
        assert large - small < 9000 * 32
    roots = [tree(tmp_path / str(count), count=count) for count in (5, 50)]
    small, large = (held(lambda: folder.load(root, 224, None)[0]) for root in roots)  # noqa: B023
    assert large - small < 135 * 400
