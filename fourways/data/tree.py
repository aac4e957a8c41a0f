"""Walking --data-dir."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir", "lost+found")


class Tree(NamedTuple):
    """A folder, without what is hidden."""

    path: Path
    files: list[str]  # the wanted ones, at any depth
    others: list[str]  # the other files, at any depth
    folders: dict[str, Tree]  # those that hold wanted files, by name

    def unwrapped(self) -> Tree:
        """Archives often unpack into one folder that holds everything."""
        if len(self.folders) == 1 and (inner := next(iter(self.folders.values()))).folders:
            return inner.unwrapped()
        return self

    def classes(self) -> dict[str, list[str]]:
        return {name: list(self.folders[name].files) for name in sorted(self.folders)}


def scan(path: Path, wanted: Callable[[str], bool], above: frozenset[Path] = frozenset()) -> Tree:
    """Links are followed, except back to a folder above."""
    tree = Tree(path, [], [], {})
    real = path.resolve()
    if any(folder.is_relative_to(real) for folder in above):
        return tree
    with os.scandir(path) as listing:
        entries = sorted((entry.is_dir(), entry.name) for entry in listing if is_visible(entry.name))
    for is_folder, name in entries:
        if not is_folder:
            (tree.files if wanted(name) else tree.others).append(os.path.join(path, name))
            continue
        inner = scan(path / name, wanted, above | {real})
        tree.files.extend(inner.files)
        tree.others.extend(inner.others)
        if inner.files:  # macOS spells accents in another way than Linux does
            tree.folders[unicodedata.normalize("NFC", name)] = inner
    return tree
