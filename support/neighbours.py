"""Let a job's file import the user's own common.py or support/, whose names are taken by ours."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from .core import HERE, PACKAGE, UserError, _load_function

THEIRS: dict[Path, dict[str, ModuleType]] = {}  # by folder: what they have imported under those names


def neighbours_first(folder: Path) -> Callable[[Any], Any]:
    """A decorator. While the function runs, those names mean what lies in `folder`."""
    names = [name for name in ("common", "support") if PathFinder.find_spec(name, [str(folder)])]
    if folder == HERE or not names or PACKAGE:  # once installed, ours have other names
        return lambda function: function

    def swap(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        taken = {key: sys.modules.pop(key) for key in list(sys.modules) if key.partition(".")[0] in names}
        sys.modules.update(modules)
        return taken

    @contextmanager
    def theirs() -> Iterator[None]:
        ours = swap(THEIRS.get(folder, {}))
        search = list(sys.path)
        sys.path[:] = [str(folder), *(entry for entry in search if Path(entry).resolve() != HERE)]
        try:
            yield
        finally:
            THEIRS[folder] = swap(ours)
            sys.path[:] = search + [entry for entry in sys.path if entry not in search]

    return theirs()


def load_function(flag: str, text: str, required: bool = True) -> Any:
    """The function that `FILE.py:function` names, or None if there is none and it is not `required`."""
    as_theirs = neighbours_first(Path(text.rpartition(":")[0]).expanduser().resolve().parent)
    try:
        function = as_theirs(_load_function)(flag, text)
    except UserError:
        if required:
            raise
        return None
    return as_theirs(function) if required or inspect.isfunction(function) else None
