"""`load` picks a data set by its name. MNIST and CIFAR stay tensors, and are prepared a batch at a time.

A new grey set in MNIST's format needs entries in SOURCES, MOMENTS and CLASSES. Any other needs a branch in
`load`. Add its name to the help of --dataset in common.py too.
"""

import argparse
import gzip
import http.client
import sys
import tarfile
import urllib.request
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn

from ..core import UserError
from ..files import write_atomically
from . import text

IDX_FILES = [
    f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
]
# CIFAR comes in its binary form: the Python form would have to be unpickled.
SOURCES = {
    "cifar10": ("https://www.cs.toronto.edu/~kriz/", ["cifar-10-binary.tar.gz"]),
    "cifar100": ("https://www.cs.toronto.edu/~kriz/", ["cifar-100-binary.tar.gz"]),
    "mnist": ("https://ossci-datasets.s3.amazonaws.com/mnist/", IDX_FILES),
    "fashion-mnist": (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        IDX_FILES,
    ),
}
CIFAR_MOMENTS = ([0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010])
MOMENTS = {"mnist": ([0.1307], [0.3081]), "fashion-mnist": ([0.2860], [0.3530])}
CLASSES = {
    "cifar10": "airplane,automobile,bird,cat,deer,dog,frog,horse,ship,truck",
    "fashion-mnist": "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot",
}
TORCHVISION_FOLDERS = {"mnist": "MNIST/raw", "fashion-mnist": "FashionMNIST/raw"}


class Images:
    def __init__(self, name: str, images: Any, labels: Any, side: int | None, augment: bool) -> None:
        self.images = torch.from_numpy(images)
        self.labels = torch.from_numpy(labels).long()
        self.classes = (
            CLASSES[name].split(",") if name in CLASSES else range(100 if name == "cifar100" else 10)
        )
        self.side = side or images.shape[-1]
        self.augment = augment
        mean, deviation = (values * 3 for values in MOMENTS[name]) if name in MOMENTS else CIFAR_MOMENTS
        self.mean, self.deviation = (
            255 * torch.tensor(values).view(-1, 1, 1) for values in (mean, deviation)
        )
        self.description = {
            "image_size": self.side,
            "resize": self.side,
            "mean": mean,
            "deviation": deviation,
        }
        if len(images) != len(labels) or labels.max() >= len(self.classes):
            raise ValueError("the labels do not fit the images")

    def __len__(self) -> int:
        return len(self.labels)

    def load_batch(self, indices: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        images = self.images[indices]
        if self.augment:  # pad by 4; each sample's seed then picks the crop's row and column, and a flip
            side = images.shape[-1]
            crops = nn.functional.pad(images, [4] * 4).unfold(2, side, 1).unfold(3, side, 1)
            images = crops[torch.arange(len(indices)), :, draws % 9, draws // 9 % 9]
            images = torch.where((draws // 81 % 2 == 1).view(-1, 1, 1, 1), images.flip(3), images)
        images = (images - self.mean) / self.deviation  # which gives grey images three channels
        if self.side != images.shape[-1]:
            images = nn.functional.interpolate(images, self.side, mode="bilinear", antialias=True)
        return images.contiguous(), self.labels[indices]


def fetch(name: str, data_dir: Path) -> list[Path]:
    """The set's files, downloaded if need be. A folder that has them may be read-only."""
    address, files = SOURCES[name]
    for folder in data_dir / name, data_dir / TORCHVISION_FOLDERS.get(name, name), data_dir:
        if all((folder / file).is_file() for file in files):
            return [folder / file for file in files]
    folder = data_dir / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # against other jobs, and machines that share the folder
            for file in files:
                if not (folder / file).exists():
                    download(address + file, folder / file)
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise UserError(
            f"--dataset {name}: the download failed ({error}). "
            f"Put {', '.join(files)} from {address} into {folder}"
        ) from None
    return [folder / file for file in files]


def download(address: str, path: Path) -> None:
    print(f"downloading {address}", file=sys.stderr, flush=True)
    with urllib.request.urlopen(address, timeout=60) as response:
        data = response.read()
    gzip.decompress(data)  # its checksum detects a truncated download or an error page
    write_atomically(path, lambda file: file.write(data))


def read_idx(path: Path) -> Any:
    raw = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape).copy()


def read_cifar(path: Path, label_bytes: int) -> Iterator[tuple[Any, Any]]:
    archive: Any  # a record is its labels, then 3 planes of 32 x 32
    with tarfile.open(path, "r|gz") as archive:
        members = {Path(m.name).name: archive.extractfile(m).read() for m in archive if m.name[-4:] == ".bin"}
    for is_test in False, True:
        raw = b"".join(data for name, data in sorted(members.items()) if name.startswith("test") == is_test)
        records = np.frombuffer(raw, np.uint8).reshape(-1, label_bytes + 3072)
        yield records[:, label_bytes:].reshape(-1, 3, 32, 32).copy(), records[:, label_bytes - 1].copy()


def load(args: argparse.Namespace) -> tuple[Any, Any]:
    name = args.dataset
    data_dir = Path(args.data_dir).expanduser()
    if name == "folder":
        from . import folder

        return folder.load(data_dir, args.image_size or 224, args.dataset_size)
    if name == "text":
        return text.load(args)
    if name not in SOURCES:
        known = ", ".join(["synthetic", "fake", *SOURCES, "folder", "text"])
        raise UserError(f"--dataset {name} is unknown: use {known} or FILE.py:function")
    paths = fetch(name, data_dir)
    cifar = name.startswith("cifar")
    reading = paths[0]
    try:
        if cifar:
            train, test = read_cifar(reading, label_bytes=2 if name == "cifar100" else 1)
        else:
            arrays = [read_idx(reading := path) for path in paths]
            train = (arrays[0][:, None], arrays[1])
            test = (arrays[2][:, None], arrays[3])
        return Images(name, *train, args.image_size, cifar), Images(name, *test, args.image_size, False)
    except (OSError, EOFError, ValueError, IndexError, zlib.error, tarfile.TarError) as error:
        raise UserError(f"{reading} is damaged ({error}): delete it to download it again") from None
