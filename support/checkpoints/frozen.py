"""Frozen weights are saved once, in a file beside the checkpoints that name it."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core import UserError
from ..files import write_atomically

FORMAT = 2  # its `model` lacks what the file named by `frozen` has


def set_apart(checkpoint: dict[str, Any], names: set[str], folder: Path) -> None:
    """Move these weights out of the checkpoint. The file's name is a digest, so a change makes a new one."""
    weights = {name: checkpoint["model"].pop(name) for name in sorted(names)}
    digest = hashlib.sha256()
    for name, weight in weights.items():
        digest.update(name.encode())
        digest.update(weight.reshape(-1).view(torch.uint8).numpy().data)
    path = folder / f"frozen-{digest.hexdigest()[:16]}.pt"
    if path.exists():
        path.touch()
    else:
        write_atomically(path, lambda file: torch.save(weights, file))
    checkpoint.update(format=FORMAT, frozen=path.name)


def file_of(checkpoint: dict[str, Any], path: Path) -> Path | None:
    return path.with_name(Path(checkpoint["frozen"]).name) if checkpoint.get("frozen") else None


def weights_of(checkpoint: dict[str, Any], path: Path) -> dict[str, Tensor]:
    """All the weights of the checkpoint that was read from `path`."""
    if (file := file_of(checkpoint, path)) is None:
        return checkpoint["model"]
    if not file.exists():
        raise UserError(f"{path} keeps its frozen weights in {file.name}: put that file beside it")
    return checkpoint["model"] | torch.load(file, "cpu", weights_only=True, mmap=True)


def keep_newest(folder: Path, count: int) -> None:
    for old in sorted(folder.glob("frozen-*.pt"), key=lambda file: file.stat().st_mtime_ns)[:-count]:
        old.unlink()
