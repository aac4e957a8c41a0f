"""Reading and writing files so that a crash, a full disk or a careless --out loses nothing."""

import json
import mmap
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from fourways.errors import UserError

SMALLEST_SCRATCH = 1 << 18  # bytes; a process can map only 65,000 files
MARK = ".job"  # a folder that holds this file is the output of a run, a plan or a comparison, and never data


def require_free(out: Path, patterns: Iterable[str]) -> None:
    """Every command calls this before any work, with the files that it will write and has not written yet."""
    for pattern in patterns:
        for path in out.glob(pattern):
            if path.is_dir() or path.stat().st_size:
                raise UserError(
                    f"--out holds an earlier run or a file of yours, {path}, which must not be replaced: "
                    "give another folder, or continue a run from its checkpoints with a bare --resume"
                )


def mark_as_output(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    (out / MARK).touch()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Put the file's name into any failure to write it, as a full disk's error lacks that."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save wraps the cause
        cause = error.__context__ if isinstance(error, RuntimeError) and error.__context__ else error
        raise OSError(f"cannot write {path} ({cause}): make room or fix that, then continue") from error


def write_atomically(path: Path, write: Callable[[IO[bytes]], Any]) -> None:
    """After a crash `path` is the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with writing(path), partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)  # so that the new name survives a crash too
    os.close(folder)


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda file: file.write(text.encode()))


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent) + "\n"


def scratch_like(folder: Path, like: Tensor, **options: Any) -> Tensor:
    """`torch.empty_like`, in a nameless file in `folder`. It can be paged out, and no kill leaves it."""
    form = torch.empty_like(like, **options)  # which takes no memory until it is written
    if form.nbytes >= SMALLEST_SCRATCH and sys.platform == "linux":
        folder.mkdir(parents=True, exist_ok=True)
        # Some FUSE mounts allow no shared mapping. There the tensor is in memory.
        with writing(folder), tempfile.TemporaryFile(dir=folder) as file, suppress(RuntimeError):
            os.posix_fallocate(file.fileno(), 0, form.nbytes)  # or a full disk would be a bus error
            flat = torch.from_file(
                f"/dev/fd/{file.fileno()}", shared=True, size=form.numel(), dtype=form.dtype
            )
            return flat.as_strided(form.shape, form.stride())
    return form


def load_mapped(path: Path) -> Any:
    """What torch.save wrote, with its tensors left in the file. Copy one before you keep it or change it."""
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except RuntimeError:  # Linux refuses a private mapping that is larger than the memory
        with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
