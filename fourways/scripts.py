"""Where the four scripts are, and how to start one. They lie beside this package, or in it if installed."""

import importlib
import shlex
from pathlib import Path
from types import ModuleType

STRATEGIES = ("ddp", "oss", "pipeline", "dgc")
INSTALLED = Path(__file__).with_name("common.py").exists()
PACKAGE = Path(__file__).resolve().parent
FOLDER = PACKAGE if INSTALLED else PACKAGE.parent


def load(strategy: str) -> ModuleType:
    return importlib.import_module(f"fourways.train_{strategy}" if INSTALLED else f"train_{strategy}")


def program(strategy: str) -> list[str]:
    """The words that name a script, in the current folder."""
    if INSTALLED:
        return ["-m", "fourways", strategy]
    name = f"train_{strategy}.py"
    return [name if FOLDER.samefile(".") else str(FOLDER / name)]


def command(words: list[str], ranks: int, machines: int = 1, master_addr: str | None = None) -> str:
    """What to type on each machine, to run a script and its flags."""
    start = ["torchrun", f"--nproc_per_node={ranks // machines}"] if ranks > 1 else ["python"]
    if machines > 1 and master_addr:
        start += [f"--nnodes={machines}", "--node-rank=0", f"--master-addr={master_addr}"]
    elif machines > 1:
        start += [f"--nnodes={machines}", "--rdzv-backend=c10d", "--rdzv-endpoint=FIRST_HOST:29400"]
    return shlex.join(start + words)
