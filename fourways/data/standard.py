"""MNIST and CIFAR, from torchvision. They stay tensors, and are prepared a batch at a time."""

import socket
import tempfile
import zlib
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from tarfile import TarError
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from torch import Tensor, nn

from fourways.data import copies
from fourways.data.processor import Processor
from fourways.data.sets import Copies, Sets
from fourways.errors import UserError


class Standard(NamedTuple):
    class_name: str  # in torchvision.datasets
    mean: list[float]  # of each channel
    deviation: list[float]


SETS = {
    "cifar10": Standard("CIFAR10", [0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]),
    "cifar100": Standard("CIFAR100", [0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]),
    "mnist": Standard("MNIST", [0.1307] * 3, [0.3081] * 3),
    "fashion-mnist": Standard("FashionMNIST", [0.2860] * 3, [0.3530] * 3),
}
FAILURES = (OSError, RuntimeError, EOFError, HTTPException, TarError, zlib.error)


class Images:
    def __init__(
        self, data: Any, preparation: dict[str, Any], processor: Processor | None, augment: bool
    ) -> None:
        pixels = torch.as_tensor(data.data)
        self.images = pixels.movedim(3, 1).contiguous() if pixels.dim() == 4 else pixels[:, None]
        self.labels = torch.as_tensor(data.targets)
        self.classes = data.classes
        self.preparation = preparation
        self.processor = processor
        self.augment = augment

    def __len__(self) -> int:
        return len(self.labels)

    def leave_out(self, numbers: list[int]) -> None:
        is_kept = torch.ones(len(self), dtype=torch.bool)
        is_kept[numbers] = False
        self.images = self.images[is_kept]
        self.labels = self.labels[is_kept]

    def load_batch(self, indices: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        images = self.images[indices]
        if self.augment:
            images = crop_and_flip(images, draws)
        if self.processor:
            return self.processor.batch(list(images.expand(-1, 3, -1, -1))), self.labels[indices]
        mean = 255 * torch.tensor(self.preparation["mean"]).view(3, 1, 1)
        deviation = 255 * torch.tensor(self.preparation["deviation"]).view(3, 1, 1)
        images = (images - mean) / deviation  # which gives grey images three channels
        side = self.preparation["image_size"]
        if side != images.shape[-1]:
            images = nn.functional.interpolate(images, side, mode="bilinear", antialias=True)
        return images.contiguous(), self.labels[indices]


def crop_and_flip(images: Tensor, draws: Tensor) -> Tensor:
    """Pad by 4. Each sample's seed then picks its crop's row and column, and whether to flip it."""
    side = images.shape[-1]
    rows = draws % 9
    columns = draws // 9 % 9
    flips = draws // 81 % 2 == 1
    all_crops = nn.functional.pad(images, [4] * 4).unfold(2, side, 1).unfold(3, side, 1)
    crops = all_crops[torch.arange(len(images)), :, rows, columns]
    return torch.where(flips.view(-1, 1, 1, 1), crops.flip(3), crops)


def fetch(name: str, root: Path) -> list[Any]:
    """torchvision's training and test sets. A folder that already has the files may be read-only."""
    from torchvision import datasets

    source = getattr(datasets, SETS[name].class_name)
    if "cifar" in name:
        archives = [source.filename]
        inner = ""  # the folder in which torchvision keeps the files
    else:
        archives = [file for file, _ in source.resources]
        inner = f"{source.__name__}/raw"

    def read(folder: Path | str, download: bool = False) -> list[Any]:
        return [source(folder, train, download=download) for train in (True, False)]

    with suppress(RuntimeError):  # which means that they are not unpacked there
        return read(root)
    for folder in root / inner, root / name, root:  # the archives may lie in any of these
        with suppress(*FAILURES), tempfile.TemporaryDirectory() as unpacked:
            target = Path(unpacked, inner)
            target.mkdir(parents=True, exist_ok=True)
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


def load(
    name: str,
    root: Path,
    side: int | None,
    processor: Processor | None = None,
    left_out: Tensor | None = None,
    augment: bool = True,
) -> Sets:
    """The split has the test images that are `copies`. A resumed run passes its own as `left_out`."""
    train_set, test_set = fetch(name, root)
    if processor and side in (None, processor.side):
        preparation = processor.description()
    else:
        side = side or train_set.data.shape[1]
        colours = processor or SETS[name]
        preparation = {
            "image_size": side,
            "resize": side,
            "mean": colours.mean,
            "deviation": colours.deviation,
        }
        processor = None
    train = Images(train_set, preparation, processor, augment=augment and "cifar" in name)
    validation = Images(test_set, preparation, processor, augment=False)
    if left_out is None:
        repeated = copies.among_images(train.images.numpy(), validation.images.numpy())
    else:
        repeated = Copies(left_out.tolist())
    validation.leave_out(repeated.numbers)
    split = {"copies": torch.tensor(repeated.numbers, dtype=torch.int64)}
    return Sets(train, validation, preparation, split, repeated.notices())
