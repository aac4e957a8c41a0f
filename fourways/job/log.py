"""metrics.jsonl, which has a line for each step and each validation, and its copy for TensorBoard."""

import json
import math
import statistics
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from fourways.files import to_json, write_text, writing

BOARD_KEYS = ("loss", "top1", "top5", "perplexity", "lr")


class Log:
    """Only rank 0 of a training run has lines."""

    def __init__(self, folder: Path, lines: list[dict[str, Any]]) -> None:
        self.path = folder / "metrics.jsonl"
        self.lines = list(lines)
        self.elapsed = lines[-1]["elapsed"] if lines else 0.0
        self.board: Any = None

    def open(self, step: int, tensorboard: bool, cleanup: ExitStack) -> None:
        """Write the lines so far. A resumed run thereby drops those that came after its checkpoint."""
        write_text(self.path, "".join(to_json(line) for line in self.lines))
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(self.path.with_name("tensorboard")), purge_step=step + 1)
            cleanup.callback(self.board.close)

    def add(self, line: dict[str, Any]) -> None:
        self.elapsed += line.get("seconds", 0)
        line = line | {"elapsed": self.elapsed}
        self.lines.append(line)
        with writing(self.path), self.path.open("a") as file:
            file.write(to_json(line))
        if self.board:
            kind = "validation" if "validation" in line else "train"
            values = line.get("validation", line)
            for key in BOARD_KEYS:
                if values.get(key) is not None:
                    self.board.add_scalar(f"{kind}/{key}", values[key], line["step"])

    def recent_mean(self, key: str) -> float:
        """The mean of a figure's finite values since the validation before, or the epoch's start."""
        values = []
        for line in reversed(self.lines):
            if "validation" not in line and line["epoch"] == self.lines[-1]["epoch"]:
                values.append(line[key])
            elif values:
                break
        finite = [value for value in values if value is not None and math.isfinite(value)]
        return statistics.fmean(finite) if finite else math.nan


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


def lines_before(step: int, lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The lines that the log had when this step's checkpoint was saved, which is before its validation."""
    return [
        line for line in lines if line["step"] < step or (line["step"] == step and "validation" not in line)
    ]
