"""MNIST and CIFAR, from torchvision. They stay tensors, and are prepared a batch at a time."""

import socket
import tempfile
import zlib
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from tarfile import TarError
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

from fourways.errors import UserError

CIFAR_MOMENTS = [0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]
# The class in torchvision.datasets, and each channel's mean and standard deviation.
SETS = {
    "cifar10": ("CIFAR10", *CIFAR_MOMENTS),
    "cifar100": ("CIFAR100", *CIFAR_MOMENTS),
    "mnist": ("MNIST", [0.1307] * 3, [0.3081] * 3),
    "fashion-mnist": ("FashionMNIST", [0.2860] * 3, [0.3530] * 3),
}
FAILURES = (OSError, RuntimeError, EOFError, HTTPException, TarError, zlib.error)


class Images:
    def __init__(self, name: str, data: Any, side: int | None, augment: bool) -> None:
        pixels = torch.as_tensor(data.data)
        self.images = pixels.movedim(3, 1).contiguous() if pixels.dim() == 4 else pixels[:, None]
        self.labels = torch.as_tensor(data.targets)
        self.classes = data.classes
        self.side = side or pixels.shape[1]
        self.augment = augment
        _, mean, deviation = SETS[name]
        self.mean, self.deviation = 255 * torch.tensor([mean, deviation]).view(2, 3, 1, 1)
        self.description = {
            "image_size": self.side,
            "resize": self.side,
            "mean": mean,
            "deviation": deviation,
        }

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


def fetch(name: str, root: Path) -> list[Any]:
    """torchvision's training and test sets. A folder that already has the files may be read-only."""
    from torchvision import datasets

    source = getattr(datasets, SETS[name][0])
    archives = [source.filename] if "cifar" in name else list(dict(source.resources))
    inner = "" if "cifar" in name else f"{source.__name__}/raw"  # where torchvision keeps the files

    def read(folder: Path | str, download: bool = False) -> list[Any]:
        return [source(folder, train, download=download) for train in (True, False)]

    with suppress(RuntimeError):  # which means that they are not unpacked there
        return read(root)
    for folder in root / inner, root / name, root:  # the archives may lie in any of these
        with suppress(*FAILURES), tempfile.TemporaryDirectory() as unpacked:
            (target := Path(unpacked, inner)).mkdir(parents=True, exist_ok=True)
            for file in archives:
                datasets.utils.extract_archive(folder / file, target)
            return read(unpacked)
    timeout = socket.getdefaulttimeout()
    try:
        socket.setdefaulttimeout(60)  # torchvision would wait for a silent server for ever
        with FileLock(root / ".lock"):  # against other jobs that share the folder
            return read(root, download=True)
    except FAILURES as error:
        raise UserError(
            f"--dataset {name}: the download failed ({' '.join(str(error).split())}); "
            f"put whole copies of {', '.join(archives)} into {root}"
        ) from None
    finally:
        socket.setdefaulttimeout(timeout)


def load(name: str, root: Path, side: int | None) -> tuple[Images, Images]:
    train, test = fetch(name, root)
    return Images(name, train, side, augment="cifar" in name), Images(name, test, side, augment=False)
