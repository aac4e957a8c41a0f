"""`--dataset folder`: a folder for each class, with or without folders for training and validation.

A picture is known by a key: the hash of its path within its class, plus its label. The split has the
`classes`, the keys that are `trained` on, in their order, those that are `held_out`, and `marks` for both.
It also has the `copies`: the places among the held-out pictures of those that equal a trained one.
"""

import itertools
import mimetypes
import os
import random
import textwrap
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from fourways.data import copies
from fourways.data.pictures import Photos, Picture, make_transform, preparation
from fourways.data.processor import Processor
from fourways.data.sets import Copies, Sets, Split
from fourways.data.tree import (
    TENTH,
    TRAINING_NAMES,
    VALIDATION_NAMES,
    Tree,
    code_of,
    named_for,
    scan,
    splits_in,
)
from fourways.errors import OTHER_DATA, UserError

SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
MOST_READ = 1000  # a resume knows about this many pictures by their content, and the others by their size
FEWEST_TO_SCORE = 5  # a class with this many pictures gives at least one to validation


class Found(NamedTuple):
    """What a folder holds."""

    classes: list[str]
    pictures: dict[int, Picture]  # by their keys, which are negative for those of a validation folder
    validation_folder: Path | None
    notices: list[str]


def load(
    root: Path,
    side: int | None,
    size: int | None,
    earlier: Split,
    continues: bool,
    processor: Processor | None = None,
    augment: bool = True,
) -> Sets:
    found = find_pictures(root, earlier.get("classes"))
    continues = continues and earlier.get("classes") == found.classes  # the job refuses other classes
    if continues:
        if (earlier["held_out"] > 0).all():
            found = without_validation_folder(found)
        split = record(found, earlier["trained"].tolist(), earlier["held_out"].tolist())
        require_unchanged(found, split, earlier)
    else:
        trained = choose_trained(found, earlier)
        if size:  # --dataset-size takes the first ones, which must not all be of one class
            random.Random(0).shuffle(trained)
        split = record(found, trained, held_out_of(found, trained))

    # A resumed run keeps its order, so a spare picture takes the place of one that has been removed.
    pictures = found.pictures
    trained = split["trained"].tolist()
    held_out = split["held_out"].tolist()
    spares = [pictures[key] for key in trained if key in pictures]
    train = [pictures.get(key, spares[0]) for key in trained] if spares else []

    if continues:
        repeated = Copies(earlier["copies"].tolist())
    else:
        repeated = copies.among_files([each.path for each in train], [pictures[key].path for key in held_out])
    left_out = {held_out[number] for number in repeated.numbers}
    validation = [pictures[key] for key in held_out if key in pictures and key not in left_out]
    source = found.validation_folder or "about a tenth of the pictures"
    return Sets(
        Photos(train, found.classes, make_transform(side, processor, augment)),
        Photos(validation, found.classes, make_transform(side, processor, augment=False)),
        preparation(side, processor),
        split | {"copies": torch.tensor(repeated.numbers, dtype=torch.int64)},
        [*found.notices, f"validation on {source}", *repeated.notices()],
    )


def without_validation_folder(found: Found) -> Found:
    pictures = {key: picture for key, picture in found.pictures.items() if key > 0}
    return found._replace(pictures=pictures, validation_folder=None)


# Which pictures are held out.


def choose_trained(found: Found, earlier: Split) -> list[int]:
    """The keys to train on. A picture's own name decides, so more pictures never move one into validation.

    The exception is a class that would have no picture on one side.
    """
    if found.validation_folder:
        return [key for key in found.pictures if key > 0]
    was_trained = earlier_choices(found, earlier)
    is_trained = {key: was_trained.get(key, key > TENTH) for key in found.pictures}

    def hold_out_one(keys: list[int]) -> None:
        unseen = [key for key in keys if not was_trained.get(key)]
        if unseen and all(is_trained[key] for key in keys):
            is_trained[min(unseen)] = False

    by_label = itertools.groupby(found.pictures, lambda key: found.pictures[key].label)
    classes = [list(keys) for _, keys in by_label]
    for keys in classes:
        if not any(is_trained[key] for key in keys):
            is_trained[max(keys)] = True
        if len(keys) >= FEWEST_TO_SCORE:
            hold_out_one(keys)
    hold_out_one([key for keys in classes if len(keys) > 1 for key in keys])  # even a tiny set gets a score
    return [key for key in found.pictures if is_trained[key]]


def earlier_choices(found: Found, earlier: Split) -> dict[int, bool]:
    """Whether the earlier run trained on each picture that it had, if it had to hold some out itself."""
    if "trained" not in earlier or (earlier["held_out"] < 0).any():
        return {}
    if set(earlier["classes"]).isdisjoint(found.classes):  # it learnt other data
        return {}
    was_trained = dict.fromkeys(earlier["trained"].tolist(), True)
    was_trained |= dict.fromkeys(earlier["held_out"].tolist(), False)
    earlier_labels = {name: label for label, name in enumerate(earlier["classes"])}
    choices = {}
    for key, (_, label) in found.pictures.items():
        earlier_key = key - label + earlier_labels.get(found.classes[label], label)
        if earlier_key in was_trained:
            choices[key] = was_trained[earlier_key]
    return choices


def held_out_of(found: Found, trained: list[int]) -> list[int]:
    return sorted(found.pictures.keys() - trained, key=lambda key: found.pictures[key])


def record(found: Found, trained: list[int], held_out: list[int]) -> Split:
    """A picture's mark is a checksum of its content, or else its size. A removed one has 0."""
    keys = trained + held_out
    marks = []
    for number, key in enumerate(keys):
        if key not in found.pictures:
            marks.append(0)
        elif number % (1 + len(keys) // MOST_READ) == 0:
            marks.append(zlib.crc32(Path(found.pictures[key].path).read_bytes()))
        else:
            marks.append(os.path.getsize(found.pictures[key].path))
    return {
        "classes": found.classes,
        "trained": torch.tensor(trained, dtype=torch.int64),
        "held_out": torch.tensor(held_out, dtype=torch.int64),
        "marks": torch.tensor(marks, dtype=torch.int64),
    }


def require_unchanged(found: Found, split: Split, earlier: Split) -> None:
    """No picture may be new. A few may be gone or replaced, as our message asks of damaged ones."""
    known = split["trained"].tolist() + split["held_out"].tolist()
    changed = (split["marks"] != earlier["marks"]).sum()
    if found.pictures.keys() - known or changed > 2 + len(known) // 10_000:
        raise UserError(OTHER_DATA)


# Finding the classes and their pictures.


def find_pictures(root: Path, known: list[str] | None) -> Found:
    """`known` are the classes of an earlier run, which settle how to read a doubtful folder."""
    whole = scan(root, wanted=lambda name: os.path.splitext(name)[1].lower() in SUFFIXES)
    train_tree, validation_tree = find_splits(whole.unwrapped(), known)
    classes = sorted(train_tree.folders)
    pictures = pictures_in(train_tree, classes)
    if validation_tree:
        pictures |= {-key: picture for key, picture in pictures_in(validation_tree, classes).items()}

    notices = [f"{len(classes):,} classes in {train_tree.path}: {textwrap.shorten(', '.join(classes), 120)}"]
    if unused := {*whole.files, *whole.others} - {picture.path for picture in pictures.values()}:
        notices.append(f"files left out, as no picture of a class: {len(unused):,}, such as {min(unused)}")
    return Found(classes, pictures, validation_tree.path if validation_tree else None, notices)


def find_splits(root: Tree, known: list[str] | None) -> tuple[Tree, Tree | None]:
    """The folders that hold the classes, for training and for validation."""
    others = [name for name in root.folders if not splits_in(name)]
    for name in named_for(root.folders, TRAINING_NAMES):
        train = root.folders[name].unwrapped()
        if len(train.folders) < 2:  # a folder called train that holds no classes is a class
            continue
        validation = find_validation(root, set(train.folders))
        if validation or not others or sorted(train.folders) == known:
            return train, validation
        if name.lower() in TRAINING_NAMES:
            raise UserError(
                f"--data-dir: {name} could be the training set, or a class beside {others[0]}. "
                f"For the first, give {root.folders[name].path}. For the second, rename it"
            )
    require_classes(root)
    return root, None


def find_validation(root: Tree, classes: set[str]) -> Tree | None:
    for name in named_for(root.folders, VALIDATION_NAMES):
        tree = root.folders[name]
        if not classes.issuperset(tree.folders):
            tree = tree.unwrapped()
        if classes.intersection(tree.folders) or len(tree.folders) > 1:
            return tree
    return None


def require_classes(root: Tree) -> None:
    """Refuse folders that are too few to be classes, or that look like splits under other names."""
    # A name that comes twice, as a folder here or among several in such a folder, is a class within a split.
    names = list(root.folders)
    for name, tree in root.folders.items():
        inside = tree.unwrapped().folders.keys() - {name}
        names += [inner for inner in inside if len(inside) > 1 or inner in root.folders]
    looks_split = len(set(names)) < len(names) or any(
        name.lower() in VALIDATION_NAMES for name in root.folders
    )
    if len(root.folders) < 2 or looks_split:
        raise UserError(
            f"--data-dir: {root.path} needs a folder for each of two or more classes, either directly or "
            f"inside folders called train and val; "
            f"found {len(root.files):,} images, in {list(root.folders)[:5]}"
        )


def pictures_in(tree: Tree, classes: list[str]) -> dict[int, Picture]:
    for path in tree.others:
        kind, _ = mimetypes.guess_type(path)
        if kind and kind.startswith("image"):
            raise UserError(
                f"Pillow cannot read {path}: convert such files to JPEG or PNG, or move them away"
            )
    if unknown := tree.folders.keys() - classes:
        raise UserError(f"the class {min(unknown)!r} is in {tree.path} but not in training: add or remove it")
    pictures = {}
    for label, name in enumerate(classes):
        if folder := tree.folders.get(name):
            for path in folder.files:
                pictures[code_of(path.removeprefix(str(folder.path))) + label] = Picture(path, label)
    return pictures
