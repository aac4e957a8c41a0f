"""Walking --data-dir, and the names that decide which of its files are held out."""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from fourways.files import MARK

TRAINING_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation", "dev", "eval", "evaluation", "holdout", "test", "testing")
TENTH = 2**56 // 10  # of the values of `code_of`


def code_of(name: str) -> int:
    """A number below 2 ** 56 that depends on a file's name alone. macOS spells accents in its own way."""
    spelling = unicodedata.normalize("NFC", name).encode(errors="replace")
    return int.from_bytes(hashlib.sha256(spelling).digest()[:7], "big")


def splits_in(name: str) -> list[str]:
    """The words that name a split, as in wiki.valid.txt, training_set, testData or testdata."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    stems = [re.sub("(data)?(set)?$", "", word.lower()) for word in words]
    return [stem for stem in stems if stem in TRAINING_NAMES + VALIDATION_NAMES]


def named_for(names: Iterable[str], words: tuple[str, ...]) -> list[str]:
    """The names that are one of these words, in the words' order, and then the names that have one."""
    exact = [name for word in words for name in names if name.lower() == word]
    return exact + [name for word in words for name in names if splits_in(name) == [word]]


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "@eaDir", "lost+found")


class Tree(NamedTuple):
    """A folder, without what is hidden."""

    path: Path
    files: list[str]  # the wanted ones, at any depth
    others: list[str]  # the other files, at any depth
    folders: dict[str, Tree]  # those that hold wanted files, by name

    def unwrapped(self) -> Tree:
        """Archives often unpack into one folder that holds everything."""
        if len(self.folders) != 1:
            return self
        (inner,) = self.folders.values()
        return inner.unwrapped() if inner.folders else self


def scan(path: Path, wanted: Callable[[str], bool], above: frozenset[Path] = frozenset()) -> Tree:
    """Links are followed, except back to a folder above. The folders of earlier runs are left out."""
    tree = Tree(path, [], [], {})
    real = path.resolve()
    leads_back = any(folder.is_relative_to(real) for folder in above)
    is_output = len(above) > 0 and (path / MARK).exists()
    if leads_back or is_output:
        return tree._replace(others=[str(path)])
    with os.scandir(path) as listing:
        entries = sorted((entry.is_dir(), entry.name) for entry in listing if is_visible(entry.name))
    for is_folder, name in entries:
        if is_folder:
            inner = scan(path / name, wanted, above | {real})
            tree.files.extend(inner.files)
            tree.others.extend(inner.others)
            if inner.files:  # macOS spells accents in another way than Linux does
                tree.folders[unicodedata.normalize("NFC", name)] = inner
        elif wanted(name):
            tree.files.append(os.path.join(path, name))
        else:
            tree.others.append(os.path.join(path, name))
    return tree
