"""Where the four scripts are: beside this package in a checkout, and inside it once it is installed."""

import importlib
from pathlib import Path
from types import ModuleType

STRATEGIES = ("ddp", "oss", "pipeline", "dgc")
INSTALLED = Path(__file__).with_name("common.py").exists()
FOLDER = Path(__file__).resolve().parents[0 if INSTALLED else 1]


def load(strategy: str) -> ModuleType:
    return importlib.import_module(f"fourways.train_{strategy}" if INSTALLED else f"train_{strategy}")
