"""`--dataset folder`: a folder for each class, with or without a train and validation split."""

import itertools
import mimetypes
import os
import random
import textwrap
import warnings
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision import transforms

from fourways.data.tree import TENTH, TRAINING_NAMES, VALIDATION_NAMES, Tree, code_of, scan
from fourways.errors import OTHER_DATA, UserError

SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
MEAN = [0.485, 0.456, 0.406]
DEVIATION = [0.229, 0.224, 0.225]
MOST_PIXELS = 80_000_000
MOST_READ = 1000  # a resume knows about this many pictures by their content, and the others by their size
OTHER_SPLIT = (
    "the data is not what the earlier run began with. That run's split depends on the number of pictures, so "
    "validation would now get some that it trained on: restore the folder, or divide it into folders called "
    "train and val, with only new pictures in val"
)


class Photos:
    notices: list[str]
    pictures: list[Tensor]  # for a resume: the keys for training and for validation, and `mark_of` each
    old_split: bool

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
                    raise ValueError(f"its size, {file.size}, is over 80 million pixels or 1000 to 1")
                image = ImageOps.exif_transpose(file)
                if image.mode.startswith("I;16"):  # convert() would clip these to white
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                if image.mode in ("I", "F"):
                    raise ValueError(
                        "its values have no known range, as those of an 8-bit or 16-bit PNG have"
                    )
                if image.has_transparency_data:
                    image = Image.alpha_composite(
                        Image.new("RGBA", image.size, "white"), image.convert("RGBA")
                    )
                return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"cannot use the image {path} ({error}): replace or remove it, but do not rename it"
        ) from None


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
    nested = {name: tree.unwrapped().folders.keys() - {name} for name, tree in root.folders.items()}
    # A name that comes twice, as a folder here or among several in such a folder, is a class within a split.
    names = [
        *nested,
        *(name for inside in nested.values() for name in inside if len(inside) > 1 or name in nested),
    ]
    if len(nested) < 2 or len(set(names)) < len(names) or folders_called(root, VALIDATION_NAMES):
        raise UserError(
            f"--data-dir: {root.path} needs a folder for each of two or more classes, either directly or "
            f"inside folders called train and val; found {len(root.files):,} images, in {list(nested)[:5]}"
        )


def pictures_in(tree: Tree, classes: list[str]) -> dict[int, tuple[str, int]]:
    """Each picture's path and label, keyed by the hash of its path within its class, plus the label."""
    for path in tree.others:
        if str(mimetypes.guess_type(path)[0]).startswith("image"):
            raise UserError(
                f"Pillow cannot read {path}: convert such files to JPEG or PNG, or move them away"
            )
    labels = dict(zip(classes, itertools.count()))
    for name in tree.folders.keys() - labels:
        raise UserError(f"the class {name!r} is in {tree.path} but not in training: add or remove it")
    return {
        code_of(path.removeprefix(str(inner.path))) + labels[name]: (path, labels[name])
        for name, inner in sorted(tree.folders.items())
        for path in inner.files
    }


def load(root: Path, side: int, size: int | None, origin: dict[str, Any]) -> tuple[Photos, Photos]:
    """`origin` is what is known of the run that this one continues."""
    whole = scan(root, lambda name: os.path.splitext(name)[1].lower() in SUFFIXES)
    train_tree, validation_tree = find_splits(whole.unwrapped())
    classes = sorted(train_tree.folders)
    found = pictures_in(train_tree, classes)
    train = list(found)
    shuffler = random.Random(0)
    # Weights that have learnt none of these classes need not keep their split.
    old_split: Any = origin.get("old_split") and not set(classes).isdisjoint(
        origin.get("classes", classes) or []
    )
    if validation_tree:  # negative keys keep its pictures apart
        found |= {-key: picture for key, picture in pictures_in(validation_tree, classes).items()}
    elif old_split:  # the first tenth of each class, after a shuffle
        train = []
        for _, group in itertools.groupby(found, lambda key: found[key][1]):
            shuffler.shuffle(keys := list(group))
            train += keys[max(1, len(keys) // 10) % len(keys) :]
        if origin.get("samples", size) not in (size, len(train)) and not origin.get("pictures"):
            raise UserError(OTHER_SPLIT)
    else:  # more pictures never move one into validation, and a small set holds out its lowest key
        highest = max(TENTH, min(found))
        train = [key for key in found if key > highest]
    if size:  # --dataset-size takes the first ones, which must not all be of one class
        shuffler.shuffle(train)
    held_out = sorted(found.keys() - train, key=found.__getitem__)

    # A resumed run keeps its order, even if a picture has been removed. `Origin` refuses other classes.
    if saved := origin.get("classes") == classes and origin.get("pictures"):
        train, held_out = saved[0].tolist(), saved[1].tolist()
    keys = train + held_out
    marks = [
        mark_of(found.get(key), place % (1 + len(keys) // MOST_READ) == 0) for place, key in enumerate(keys)
    ]
    pictures = list(map(torch.tensor, (train, held_out, marks)))
    # None may be new. A few may be gone or replaced, as our message asks of damaged ones.
    if saved and (found.keys() - keys or (pictures[2] != saved[2]).sum() > 2 + len(keys) // 10_000):
        raise UserError(OTHER_DATA)
    spare: Any = next(filter(None, map(found.get, train)), None)  # it takes the place of a removed one
    photos = Photos([found.get(key, spare) for key in train], classes, side, train=True)
    photos.pictures = pictures
    photos.old_split = old_split
    photos.notices = [
        f"{len(classes):,} classes in {train_tree.path}: {textwrap.shorten(', '.join(classes), 120)}",
        f"validation on {validation_tree.path if validation_tree else 'about a tenth of the pictures'}",
    ]
    if unused := {*whole.files, *whole.others} - dict(found.values()).keys():
        photos.notices.append(
            f"files left out, as no picture of a class: {len(unused):,}, such as {min(unused)}"
        )
    return photos, Photos([found[key] for key in held_out if key in found], classes, side, train=False)


def mark_of(picture: tuple[str, int] | None, is_read: bool) -> int:
    """What a resume knows a picture by: a checksum if it `is_read`, or else its size. A removed one has 0."""
    if not picture:
        return 0
    return zlib.crc32(Path(picture[0]).read_bytes()) if is_read else os.path.getsize(picture[0])
