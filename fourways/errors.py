"""Which errors are a user's mistake, to be shown once and without a traceback."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

OTHER_DATA = "--resume: the data is not what the run began with: restore it, or start anew with --init-from"


class UserError(ValueError):
    """A mistake in the flags, the data or the files. Its message has the cause and the remedy."""


def is_explained(error: BaseException) -> bool:
    """Whether the message is enough. A bug in the user's own code needs its traceback too.

    It is enough for a UserError, and for an ImportError, OSError or ValueError that comes from our own
    code. The strategies import only torch, so they refuse a setting with a plain ValueError.
    """
    caller = ""  # the innermost one's package and file, other than torch and Python's own library
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").split(".")[0]  # a traced layer's code has no name
        if package not in {*sys.stdlib_module_names, "torch"}:
            caller = f"{package} {frame.f_code.co_filename}"
    ours = re.search(r"^(fourways|filelock) |\btrain_(ddp|oss|pipeline|dgc)\.py$", caller)
    return isinstance(error, (ImportError, OSError, ValueError) if ours else UserError)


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
        if not re.search(
            "^\\w*MemoryError|CPUAllocator: can't allocate|CUDA error: out of memory", repr(error)
        ):
            raise
        raise UserError(
            f"out of memory ({first_line(error)}): "
            "`run_all.sh --plan --memory SIZE`, with the same flags, finds a setting that fits"
        ) from None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
