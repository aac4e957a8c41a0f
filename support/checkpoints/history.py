"""A resumed run's past: the log and the best weights in the folder that it resumes from."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

LINES_SAVED = 100


class Past(NamedTuple):
    lines: list[dict[str, Any]]
    best: float | None  # the merit of the best validation
    best_file: Path | None  # where its weights should be


def merit(scores: dict[str, Any]) -> float:
    """Higher is better: top-1 if there is one, or else minus the loss. A file has None for NaN."""
    top1, loss = (math.nan if scores[key] is None else scores[key] for key in ("top1", "loss"))
    return next(value for value in (top1, -loss, -math.inf) if not math.isnan(value))


def read(folder: Path) -> list[dict[str, Any]]:
    """The log, up to any line that a crash cut short."""
    lines = []
    with (
        suppress(FileNotFoundError, NotADirectoryError, ValueError),
        (folder / "metrics.jsonl").open() as file,
    ):
        for line in file:
            lines.append(json.loads(line))
    return lines


def recall(checkpoint: dict[str, Any], folder: Path) -> Past:
    """A checkpoint without its run's folder has only the last lines of the log."""
    step = checkpoint["step"]
    # A checkpoint is saved before its step's validation, which therefore runs again.
    lines = [line for line in read(folder) if line["step"] + ("validation" in line) <= step]
    lines = lines or json.loads(checkpoint["metrics"])
    merits = [merit(line["validation"]) for line in lines if "validation" in line]
    return Past(lines, checkpoint.get("best", max(merits, default=None)), folder / "best.pt")
