"""Let a job's file import the user's own common.py or support/, whose names are taken by ours."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from .core import HERE

THEIRS: dict[Path, dict[str, ModuleType]] = {}  # by folder: what they have imported under those names


def neighbours_first(folder: Path) -> Callable[[Any], Any]:
    """A decorator. While the function runs, those names mean what lies in `folder`."""
    names = [name for name in ("common", "support") if PathFinder.find_spec(name, [str(folder)])]
    if folder == HERE or not names or __package__ != "support":  # installed, ours are fourways.*
        return lambda function: function

    def swap(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        taken = {key: sys.modules.pop(key) for key in list(sys.modules) if key.partition(".")[0] in names}
        sys.modules.update(modules)
        return taken

    @contextmanager
    def theirs() -> Iterator[None]:
        ours, search = swap(THEIRS.get(folder, {})), list(sys.path)
        sys.path[:] = [str(folder), *(entry for entry in search if Path(entry).resolve() != HERE)]
        try:
            yield
        finally:
            THEIRS[folder] = swap(ours)
            sys.path[:] = search + [entry for entry in sys.path if entry not in search]

    return theirs()
