"""Frozen weights are saved once, in a file beside the checkpoints that name it."""

import copy
import errno
import hashlib
import os
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fourways.errors import UserError
from fourways.files import load_mapped, write_atomically

FORMAT = 2  # its `model` lacks what the file named by `frozen` has


def is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return not archive.testzip()  # torch.load does not look at the checksums
    except Exception as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # that one is a bad offset
            raise
        return False


def set_apart(checkpoint: dict[str, Any], names: Collection[str], folder: Path) -> dict[str, Any]:
    """Save these weights, and return the checkpoint without them. A digest of them names their file."""
    rest = copy.copy(checkpoint["model"])
    weights = {name: rest.pop(name) for name in sorted(rest.keys() & names)}
    digest = hashlib.sha256()
    for name, weight in weights.items():
        digest.update(name.encode())
        digest.update(weight.reshape(-1).view(torch.uint8).numpy().data)
    path = folder / f"frozen-{digest.hexdigest()[:16]}.pt"
    if path.exists():
        path.touch()
    else:
        write_atomically(path, lambda file: torch.save(weights, file))
    return checkpoint | {"format": FORMAT, "model": rest, "frozen": path.name}


def weights_of(checkpoint: dict[str, Any], path: Path) -> dict[str, Tensor]:
    """All the weights of the checkpoint that was read from `path`."""
    if not checkpoint.get("frozen"):
        return checkpoint["model"]
    file = path.with_name(Path(checkpoint["frozen"]).name)
    if not (file.exists() and is_whole(file)):
        raise UserError(f"{file}, with the frozen weights, is missing or damaged: put a copy there")
    return checkpoint["model"] | load_mapped(file)


def keep_newest(folder: Path, count: int) -> None:
    for old in sorted(folder.glob("frozen-*.pt"), key=os.path.getmtime)[:-count]:
        old.unlink()
