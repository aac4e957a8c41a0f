"""`--dataset folder`: a folder for each class, with or without a train and validation split."""

from __future__ import annotations

import os
import random
import unicodedata
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torchvision import transforms

from .core import UserError

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
VALIDATION_NAMES = ("val", "valid", "validation", "test")
MOST_PIXELS = 80_000_000


class Photos:
    def __init__(self, samples: list[tuple[str, int]], classes: list[str], side: int, train: bool) -> None:
        # Arrays, as a forked loader worker would copy Python objects merely by reading them.
        self.paths = np.array([os.fsencode(path) for path, _ in samples])
        self.labels = np.array([label for _, label in samples])
        self.classes = classes
        self.notices: list[str] = []
        crop = [transforms.Resize(round(side * 256 / 224)), transforms.CenterCrop(side)]
        if train:
            crop = [transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip()]
        normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        self.transform = transforms.Compose([*crop, transforms.ToTensor(), normalize])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(read_image(os.fsdecode(self.paths[index]))), int(self.labels[index])


def read_image(path: str) -> Image.Image:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's remarks on EXIF, palettes and size
            with Image.open(path) as file:
                if file.width * file.height > MOST_PIXELS or max(file.size) > 1000 * min(file.size):
                    raise ValueError(
                        f"{file.width} x {file.height} is over {MOST_PIXELS:,} pixels or 1000 to 1"
                    )
                image = ImageOps.exif_transpose(file)
                if image.mode.startswith("I;16"):  # convert() would clip these to white
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot use the image {path} ({error}): replace or remove it") from None


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def subfolders(folder: Path) -> dict[str, Path]:
    """By name. macOS spells accents in another way than Linux does."""
    found = (path for path in folder.iterdir() if path.is_dir() and is_visible(path.name))
    return dict(sorted((unicodedata.normalize("NFC", path.name), path) for path in found))


def images_by_class(folder: Path) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for name, path in subfolders(folder).items():
        for parent, folders, files in os.walk(path):
            folders[:] = sorted(filter(is_visible, folders))
            for file in sorted(filter(is_visible, files)):
                if os.path.splitext(file)[1].lower() in SUFFIXES:
                    classes.setdefault(name, []).append(os.path.join(parent, file))
    return classes


def load(root: Path, side: int, size: int | None) -> tuple[Photos, Photos]:
    if not root.is_dir():
        raise UserError(f"--data-dir {root} is not a folder: give the one that holds the classes")
    splits = {name.lower(): path for name, path in subfolders(root).items()}
    train_root = splits.get("train", splits.get("training", root))
    train = images_by_class(train_root)
    if len(train) < 2:
        raise UserError(f"--data-dir: {train_root} needs images in at least two folders, one for each class")
    validation: dict[str, list[str]] = {}
    notices = []
    for name in VALIDATION_NAMES if train_root != root else ():
        if name in splits and not validation:
            validation = images_by_class(splits[name])
            if unknown := sorted(validation.keys() - train.keys()):
                raise UserError(
                    f"the class {unknown[0]!r} is in {splits[name]} but not in {train_root}: add or remove it"
                )
    shuffler = random.Random(0)  # not --seed: runs that are compared must hold out the same images
    if not validation:
        for name, paths in train.items():
            shuffler.shuffle(paths)
            count = min(len(paths) - 1, max(1, len(paths) // 10))
            validation[name], train[name] = paths[:count], paths[count:]
        notices = ["no validation folder with classes: a tenth of each class is held out (seed 0)"]
    labels = {name: label for label, name in enumerate(train)}
    samples, held_out = (
        [(path, labels[name]) for name in part for path in part[name]] for part in (train, validation)
    )
    if size:  # the first ones are used, and must not all be of one class
        shuffler.shuffle(samples)
    photos = Photos(samples, list(labels), side, train=True)
    photos.notices = notices
    return photos, Photos(held_out, list(labels), side, train=False)
