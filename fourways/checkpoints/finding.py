"""Which checkpoints a folder offers, and which of them can be read."""

import pickle
from pathlib import Path
from typing import Any

from fourways.checkpoints import frozen
from fourways.errors import UserError
from fourways.files import load_mapped


def files_in(path: Path) -> list[Path]:
    """The checkpoints that a file, a run folder or its checkpoints/ offers, the newest first."""
    if path.is_file():
        return [path]
    folders = [folder for folder in (path / "checkpoints", path) if folder.is_dir()]
    files = [file for folder in folders for file in folder.iterdir()]  # glob would hide a refusal
    checkpoints = [file for file in files if file.match("step-?????????.pt")]
    return sorted(checkpoints, key=lambda file: file.name, reverse=True)


def read(path: Path) -> dict[str, Any] | None:
    """A checkpoint, mapped into memory; None if it is damaged."""
    if not frozen.is_whole(path):
        return None
    try:
        saved = load_mapped(path)
    except pickle.UnpicklingError:
        saved = None
    if not isinstance(saved, dict) or not isinstance(saved.get("format"), int):
        raise UserError(f"--resume: {path} is not a checkpoint; load plain weights with --init-from")
    if saved["format"] > frozen.FORMAT:
        raise UserError(f"--resume: {path} has format {saved['format']}; update fourways to read it")
    return saved | {"model": frozen.weights_of(saved, path)}
