"""The named data sets, from a local server."""

import gzip
import http.server
import io
import os
import struct
import tarfile
import threading
import time
from argparse import Namespace

import numpy as np
import pytest
import torch
from jobs import Torchrun

from support.data import named as datasets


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
        "from argparse import Namespace\nfrom support.data import named as datasets\n"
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
