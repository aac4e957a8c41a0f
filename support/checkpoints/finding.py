"""Which run a folder holds, and which of its checkpoints can be read."""

import itertools
import json
import os
import pickle
import socket
import uuid
from pathlib import Path
from typing import Any

import torch

from ..core import Job, UserError
from . import frozen

JOBS_IN_PROCESS = itertools.count()


def holds_a_run(folder: Path) -> bool:
    patterns = ("result.json", "metrics.jsonl", "model.pt", "best.pt", "checkpoints/*.pt")
    return any(path.stat().st_size for pattern in patterns for path in folder.glob(pattern))


def identity(job: Job) -> str:
    """A name for this job on this machine, which lasts through torchrun's restarts."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return uuid.uuid4().hex
    logs = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent  # a random name
    launcher = socket.gethostname(), os.getppid(), os.environ["TORCHELASTIC_RUN_ID"], logs
    return repr((launcher, job.strategy, job.argv, next(JOBS_IN_PROCESS)))


def owners(folder: Path) -> set[str]:
    try:
        return set(json.loads((folder / ".job").read_text()))
    except (OSError, ValueError):
        return set()


def files_in(path: Path) -> list[Path]:
    """The checkpoints that a file, a run folder or its checkpoints/ offers, the newest first."""
    if path.is_file():
        return [path]
    folders = [folder for folder in (path / "checkpoints", path) if folder.is_dir()]
    files = [file for folder in folders for file in folder.iterdir()]  # glob would hide a refusal
    return sorted((file for file in files if file.match("step-*.pt")), reverse=True)


def read(path: Path) -> dict[str, Any] | None:
    """A checkpoint, mapped into memory; None if it is damaged."""
    if not frozen.is_whole(path):
        return None
    try:
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        saved = None
    except RuntimeError as error:
        if "mmap" in str(error):
            raise  # the file is whole, so an older one must not take its place
        return None
    if not isinstance(saved, dict) or not isinstance(saved.get("format"), int):
        raise UserError(f"--resume: {path} is not a checkpoint; load plain weights with --init-from")
    if saved["format"] > frozen.FORMAT:
        raise UserError(f"--resume: {path} has format {saved['format']}; update fourways to read it")
    return saved | {"model": frozen.weights_of(saved, path)}
