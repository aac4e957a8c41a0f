"""A resumed run's past. A checkpoint has the log's last lines, and metrics.jsonl has the rest."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..core import to_json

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
    with suppress(FileNotFoundError, ValueError), (folder / "metrics.jsonl").open() as file:
        for line in file:
            lines.append(json.loads(line))
    return lines


def recall(checkpoint: dict[str, Any], path: Path, out: Path) -> Past:
    """The folder above a checkpoint is its run's only if the log there has the checkpoint's lines."""
    folder = path.resolve().parent.parent
    saved = json.loads(to_json(json.loads(checkpoint["metrics"])))  # as the file has them, without NaN
    logged = read(folder)
    same_run = saved[0] in logged
    lines = logged[: logged.index(saved[0])] + saved if same_run else saved
    merits = [merit(line["validation"]) for line in lines if "validation" in line]
    best = checkpoint.get("best", max(merits, default=None))
    later = [line for line in logged if "validation" in line and line["step"] > checkpoint["step"]]
    outdone = best is None or any(merit(line["validation"]) > best for line in later)
    usable = folder == out.resolve() or (same_run and not outdone)
    return Past(lines, best, folder / "best.pt" if usable else None)
