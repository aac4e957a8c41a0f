"""`--dataset folder`: a folder for each class, with or without a train and validation split."""

import os
import random
import re
import textwrap
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torchvision import transforms

from fourways.data.tree import Tree, scan
from fourways.errors import UserError

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".avif", ".jpe", ".jp2", ".pbm", ".pnm"}
TRAINING_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation", "dev", "eval", "evaluation", "holdout", "test", "testing")
MEAN = [0.485, 0.456, 0.406]
DEVIATION = [0.229, 0.224, 0.225]
MOST_PIXELS = 80_000_000


class Photos:
    notices: list[str]

    def __init__(self, samples: list[tuple[str, int]], classes: list[str], side: int, train: bool) -> None:
        # Arrays, as a forked loader worker would copy Python objects merely by reading them.
        self.paths = np.array([os.fsencode(path) for path, _ in samples])
        self.labels = np.array([label for _, label in samples])
        self.classes = classes
        resize = round(side * 256 / 224)
        self.description = {"image_size": side, "resize": resize, "mean": MEAN, "deviation": DEVIATION}
        crop = [transforms.Resize(resize), transforms.CenterCrop(side)]
        if train:
            crop = [transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose(
            [*crop, transforms.ToTensor(), transforms.Normalize(MEAN, DEVIATION)]
        )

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


def folders_called(root: Tree, words: tuple[str, ...]) -> list[Tree]:
    """The folders with one of these names in any letter case, in the order of the names."""
    return [tree for word in words for name, tree in root.folders.items() if name.lower() == word]


def find_splits(root: Tree) -> tuple[Tree, Tree | None]:
    """The folders that hold the classes, for training and for validation."""
    for train in map(Tree.unwrapped, folders_called(root, TRAINING_NAMES)):
        if len(train.folders) > 1:  # a folder called train that holds no classes is a class
            for tree in folders_called(root, VALIDATION_NAMES):
                tree = tree if tree.folders.keys() <= train.folders.keys() else tree.unwrapped()
                if tree.folders.keys() & train.folders.keys() or len(tree.folders) > 1:
                    return train, tree
            return train, None
    require_classes(root)
    return root, None


def require_classes(root: Tree) -> None:
    """Refuse folders that are too few to be classes, or that look like splits under other names."""
    names = str(list(root.folders)).lower()
    nested = {name: tree.unwrapped().folders.keys() - {name} for name, tree in root.folders.items()}
    uses = Counter(inner for inside in nested.values() if len(inside) > 1 for inner in inside)
    holds_classes = any(inner in nested or uses[inner] > 1 for inside in nested.values() for inner in inside)
    only_splits = "train" in names and all(re.search("train|val|test", name.lower()) for name in nested)
    if len(nested) < 2 or holds_classes or only_splits:
        found = textwrap.shorten(", ".join(nested), 120) or "no folder"
        raise UserError(
            f"--data-dir: {root.path} needs a folder for each of two or more classes, either directly or "
            f"inside folders called train and val; found {len(root.files):,} images, in {found}"
        )


def left_out(whole: Tree, used: list[str]) -> list[str]:
    reasons = {
        "in no class in use": sorted(set(whole.files).difference(used)),
        "no known kind of image": whole.others,
    }
    return [
        f"files left out, as they are {why}: {len(files):,}, such as {files[0]}"
        for why, files in reasons.items()
        if files
    ]


def load(root: Path, side: int, size: int | None) -> tuple[Photos, Photos]:
    whole = scan(root, lambda name: os.path.splitext(name)[1].lower() in SUFFIXES)
    train_tree, validation_tree = find_splits(whole.unwrapped())
    train = train_tree.classes()
    validation = validation_tree.classes() if validation_tree else {}
    names = textwrap.shorten(", ".join(train), 120)
    notices = [f"{len(train):,} classes in {train_tree.path}: {names}"]
    if validation_tree:
        notices.append(f"validation on {validation_tree.path}")
        for name in sorted(validation.keys() - train.keys()):
            where = f"in {validation_tree.path} but not in {train_tree.path}"
            raise UserError(f"the class {name!r} is {where}: add or remove it")
    shuffler = random.Random(0)  # not --seed: runs that are compared must hold out the same images
    if not validation:
        for name, paths in train.items():
            shuffler.shuffle(paths)
            count = min(len(paths) - 1, max(1, len(paths) // 10))
            validation[name], train[name] = paths[:count], paths[count:]
        notices.append("no validation folder with classes: a tenth of each class is held out (seed 0)")
    labels = {name: label for label, name in enumerate(train)}
    samples, held_out = (
        [(path, labels[name]) for name in part for path in part[name]] for part in (train, validation)
    )
    if size:  # --dataset-size may take the first ones, which must not all be of one class
        shuffler.shuffle(samples)
    photos = Photos(samples, list(labels), side, train=True)
    photos.notices = notices + left_out(whole, [path for path, _ in samples + held_out])
    return photos, Photos(held_out, list(labels), side, train=False)
