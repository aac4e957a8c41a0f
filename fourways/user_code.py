"""`FILE.py:function`: the user's own data, model, loss and collate function."""

import importlib.util
import inspect
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from fourways.errors import UserError


def load_function(flag: str, text: str, required: bool = True) -> Any:
    """The function that `text` names, or None if the file has none and it is not `required`."""
    file, _, name = text.rpartition(":")
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"{flag} {text}: there is no such file; give FILE.py:function")
    module = sys.modules.get(path.stem)
    if getattr(module, "__file__", None) != str(path):
        is_name_taken = module is not None
        module = import_file(path, uuid.uuid4().hex if is_name_taken else path.stem)
    function = getattr(module, name, None)
    if not required:
        return function if inspect.isfunction(function) else None
    if not callable(function):
        raise UserError(f"{flag} {text}: the file has no function called {name!r}")
    return function


def import_file(path: Path, name: str) -> ModuleType:
    """The file can import its neighbours. A common.py among them is found before ours."""
    folder = str(path.parent)
    if PathFinder.find_spec("common", [folder]):
        sys.path.insert(0, folder)
    else:
        sys.path.append(folder)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


@contextmanager
def name_set_free(name: str) -> Iterator[None]:
    """Within this, the user's files can import a module of their own under the name of one of ours."""
    ours = sys.modules.pop(name)
    search = list(sys.path)
    try:
        yield
    finally:
        sys.modules[name] = ours
        sys.path[:] = search
