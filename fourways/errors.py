"""Which errors are a user's mistake, to be shown once and without a traceback."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SCRIPTS = ("train_ddp.py", "train_oss.py", "train_pipeline.py", "train_dgc.py")
OUT_OF_MEMORY = re.compile(r"^\w*MemoryError|CPUAllocator: can't allocate|CUDA error: out of memory")
OTHER_DATA = "--resume: the data is not what the run began with: restore it, or start anew with --init-from"


class UserError(ValueError):
    """A mistake in the flags, the data or the files. Its message has the cause and the remedy."""


def is_explained(error: BaseException) -> bool:
    """Whether the message is enough. A bug in the user's own code needs its traceback too.

    It is enough for a UserError, and for an ImportError, OSError or ValueError that comes from our own
    code. The strategies import only torch, so they refuse a setting with a plain ValueError.
    """
    if isinstance(error, UserError):
        return True
    return isinstance(error, ImportError | OSError | ValueError) and comes_from_our_code(error)


def comes_from_our_code(error: BaseException) -> bool:
    """Whether the innermost caller, other than torch and Python's own library, is this project."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]  # a traced layer's code has no name
        if package != "torch" and package not in sys.stdlib_module_names:
            return package in ("fourways", "filelock") or Path(frame.f_code.co_filename).name in SCRIPTS
    return False


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    """End the process with an explained error's message. Only a machine's first rank to fail prints it."""
    try:
        yield
    except Exception as error:
        if not is_explained(error):
            raise
        if log := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun's ranks log in neighbouring folders
            try:
                Path(log).parent.with_name("failed").mkdir()
            except FileExistsError:
                sys.exit(1)
        sys.exit(f"error: {error}")


@contextmanager
def explain_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not OUT_OF_MEMORY.search(repr(error)):
            raise
        raise UserError(
            f"out of memory ({first_line(error)}): "
            "`run_all.sh --plan --memory SIZE`, with the same flags, finds a setting that fits"
        ) from None


def first_line(error: Exception) -> str:
    line, _, _ = str(error).strip().partition("\n")
    return line.rstrip(".") or type(error).__name__
