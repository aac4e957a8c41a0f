"""MNIST and CIFAR, from a local server and from folders."""

import gzip
import hashlib
import http.server
import io
import os
import pickle
import struct
import tarfile
import threading
import time
from argparse import Namespace
from unittest import mock

import numpy as np
import pytest
import torch
from jobs import read_run
from ranks import refusal, run_main
from torchvision import datasets

from fourways.data import standard


def idx(array):
    return gzip.compress(
        bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes(), mtime=0
    )


def marked(pixels, mark):
    """The first pixel tells the test images from the training ones. Only the last of 21 is a copy."""
    pixels = np.array(pixels, np.uint8)
    pixels[:20, 0] += mark
    return pixels


def cifar_batch(count, mark):
    pixels = [np.repeat([i % 10, 100, 200], 1024) for i in range(count)]
    return pickle.dumps({"data": marked(pixels, mark), "labels": [i % 10 for i in range(count)]})


MEMBERS = {"train": cifar_batch(40, 0), "test": cifar_batch(21, 1)}
MEMBERS["meta"] = pickle.dumps({"names": list("abcdefghij")})


def archives():
    """Files with the layout of the real ones. Pixel values tell the label and the channel."""
    files = {}
    for split, count, mark in ("train", 40, 0), ("t10k", 21, 1):
        labels = np.arange(count, dtype=np.uint8) % 10
        files[f"{split}-labels-idx1-ubyte.gz"] = idx(labels)
        files[f"{split}-images-idx3-ubyte.gz"] = idx(
            marked(np.repeat(labels, 784).reshape(-1, 784), mark).reshape(-1, 28, 28)
        )
    for source in datasets.CIFAR10, datasets.CIFAR100:
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            for name, data in MEMBERS.items():
                (info := tarfile.TarInfo(f"{source.base_folder}/{name}")).size = len(data)
                archive.addfile(info, io.BytesIO(data))
        files[source.filename] = gzip.compress(packed.getvalue(), mtime=0)
    return files


def point_torchvision_at(address):
    """It then takes the files of `archives` for the real ones."""
    sums = {name: hashlib.md5(data).hexdigest() for name, data in (archives() | MEMBERS).items()}
    mock.patch.dict(os.environ, no_proxy="127.0.0.1").start()
    for source in datasets.MNIST, datasets.FashionMNIST:
        resources = [(name, sums[name]) for name, _ in source.resources]
        mock.patch.multiple(source, mirrors=[address], resources=resources).start()
    for source in datasets.CIFAR10, datasets.CIFAR100:
        mock.patch.multiple(
            source,
            url=address + source.filename,
            tgz_md5=sums[source.filename],
            train_list=[("train", sums["train"])],
            test_list=[("test", sums["test"])],
            meta={"filename": "meta", "key": "names", "md5": sums["meta"]},
        ).start()


@pytest.fixture
def server():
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
        point_torchvision_at(state.address)
        yield state
        mock.patch.stopall()
        httpd.shutdown()


@pytest.mark.parametrize("name", standard.SETS)
def test_download_once_and_read(server, tmp_path, name):
    standard.load(name, tmp_path / "new", None)
    server.requests.clear()
    train, validation, *_ = standard.load(name, tmp_path / "new", 40)
    images, labels = validation.load_batch(torch.arange(20), torch.arange(20))
    assert not server.requests
    assert (len(train), images.shape) == (40, (20, 3, 40, 40)) and labels.tolist() == [*range(10)] * 2
    mean, deviation = torch.tensor(standard.SETS[name][1:])
    expected = [7, 100, 200] if "cifar" in name else [7, 7, 7]
    assert (255 * (images[7, :, 20, 20] * deviation + mean)).tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("name", "file"), [
    ("cifar10", "cifar-10-python.tar.gz"), ("mnist", "t10k-labels-idx1-ubyte.gz")
])  # fmt: skip
def test_a_bad_download_names_the_remedy_and_the_next_one_works(server, tmp_path, name, file):
    whole = server.files[file]
    for content in whole[:-20], b"<html>Sign in</html>":
        server.files[file] = content
        with pytest.raises(ValueError, match=f"put whole copies of .*{file} into {tmp_path}"):
            standard.load(name, tmp_path, None)
    server.files[file] = whole
    assert len(standard.load(name, tmp_path, None)[1]) == 20


@pytest.mark.parametrize(("name", "folder"), [
    ("fashion-mnist", ""), ("fashion-mnist", "fashion-mnist"), ("mnist", "MNIST/raw"), ("cifar10", "")
])  # fmt: skip
def test_a_folder_that_has_the_archives_is_only_read(server, tmp_path, name, folder):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for file, content in server.files.items():
        (tmp_path / folder / file).write_bytes(content)
    before = sorted(tmp_path.rglob("*"))
    assert len(standard.load(name, tmp_path, None)[0]) == 40
    assert not server.requests and sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("name", ["mnist", "cifar100"])
def test_a_test_image_that_is_trained_on_is_not_scored(server, tmp_path, name):
    sets = standard.load(name, tmp_path, None)
    assert sets.split["copies"].tolist() == [20] and "test image 20" in sets.notices[0]
    resumed = standard.load(name, tmp_path, None, left_out=torch.tensor([], dtype=torch.int64))
    assert (len(sets.validation), len(resumed.validation)) == (20, 21)


def from_the_server(address, run, *flags):
    point_torchvision_at(address)
    return run("ddp", "--dataset", "cifar10", "--batch-size", 8, "--max-steps", 1, "--device", "cpu", *flags)


def test_four_ranks_download_once_and_outwait_the_timeout(server, ranks, tmp_path):
    flags = ["--data-dir", tmp_path / "data", "--out", tmp_path / "run", "--timeout", 4]
    files, server.files = server.files, {}
    for why in ranks(4)(from_the_server, server.address, refusal, *flags):
        assert "HTTP Error 404" in why and len(server.requests) == 1
    server.requests, server.files, server.delay = [], files, 2.5
    ranks(4)(from_the_server, server.address, run_main, *flags)
    assert len(server.requests) == 2  # torchvision asks once more, to follow redirects
    assert read_run(tmp_path / "run").result["steps"] == 1


def test_cifar_crops_and_flips():
    image = np.arange(3 * 32 * 32).reshape(1, 3, 32, 32).astype(np.uint8)
    source = Namespace(data=image.transpose(0, 2, 3, 1), targets=[0], classes=["a"])
    unchanged = {"image_size": 32, "mean": [0] * 3, "deviation": [1 / 255] * 3}
    data = standard.Images(source, unchanged, None, augment=True)
    got, _ = data.load_batch(torch.zeros(162, dtype=torch.long), torch.arange(162))
    padded = np.pad(image[0], [(0, 0), (4, 4), (4, 4)])
    expected = {
        padded[:, y : y + 32, x : x + 32][:, :, ::way].tobytes()
        for y in range(9)
        for x in range(9)
        for way in (1, -1)
    }
    assert {crop.round().byte().numpy().tobytes() for crop in got} == expected
