"""common.py and the scripts, for the files here. Once installed, they are inside the package `fourways`."""

# ruff: noqa: F401, F403
import importlib
from types import ModuleType
from typing import TYPE_CHECKING

PACKAGE = __package__.removesuffix("support")  # "fourways." once installed, and "" in a checkout

if TYPE_CHECKING or not PACKAGE:
    from common import *
    from common import _Clock, _load_data, _load_function, _Loader, _Meter, _Task, _World
else:
    from ..common import *
    from ..common import _Clock, _load_data, _load_function, _Loader, _Meter, _Task, _World


def script(strategy: str) -> ModuleType:
    return importlib.import_module(f"{PACKAGE}train_{strategy}")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
