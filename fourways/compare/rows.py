"""Read run folders into the rows of a comparison."""

import json
import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fourways.errors import UserError
from fourways.flags import having, spelling
from fourways.scripts import STRATEGIES

ALONE = "one-process"
# The default job runs on a slow link too, in this folder. A link changes no result, so a few steps do.
TIMED = "slow-link"
SLOW_LINK = "200mbit"


@dataclass
class Row:
    """The repeats of one strategy on one link at one world size."""

    name: str
    link: str
    results: list[dict[str, Any]] = field(default_factory=list)
    why: str = ""
    failed: bool = False

    def __getitem__(self, key: str) -> float:
        """The median over the repeats. "top1" and "loss" are validation's, or NaN where they mean nothing."""
        return statistics.median(result[key] for result in self.results)

    @property
    def speed(self) -> float:
        return self["samples_per_second"]

    @property
    def spread(self) -> list[float]:
        """Of the speed: over the repeats, or else the quartiles of one run's steps."""
        speeds = sorted(result["samples_per_second"] for result in self.results)
        return [speeds[0], speeds[-1]] if speeds[1:] else self.results[0]["samples_per_second_quartiles"]


def memory_key(rows: list[Row]) -> str:
    """The measure of memory that all these runs have. Older ones have only the whole process's."""
    counted = all(result.get("peak_tensor_bytes") for row in rows for result in row.results)
    return "peak_tensor_bytes" if counted else "peak_memory_bytes"


def bits_per_second(link: str) -> float:
    return math.inf if link == "none" else float(link[:-4]) * {"k": 1e3, "m": 1e6, "g": 1e9}[link[-4]]


def read(folders: list[Path]) -> list[Row]:
    rows: dict[tuple[str, str, int], Row] = {}
    for folder in folders:
        paths = sorted([*folder.rglob("result.json"), *folder.rglob("absent.json")])
        if not paths:
            raise UserError(f"{folder} holds no result.json: give the --out of a run or a comparison")
        for path in paths:
            if path.parent.parent.name == TIMED:
                continue
            try:
                found = json.loads(path.read_text())
                if path.name == "absent.json":
                    rows[found["name"], found["link"], 0] = Row(**found)
                    continue
                if found["format"] != 1:
                    raise ValueError(f"format {found['format']}")
                alone = found["world_size"] == 1 and found["strategy"] == "ddp" and path.parent.name != "ddp"
                name = ALONE if alone else found["strategy"]
                link = found["environment"]["link"]
                if not found["samples_per_second"]:
                    rows[str(path), link, 0] = Row(name, link, why=f"{path.parent} timed no step")
                    continue
                scores = found["args"]["dataset"] != "fake" and found["validation"] or {}
                found |= {
                    key: math.nan if scores.get(key) is None else scores[key] for key in ("top1", "loss")
                }
                rows.setdefault((name, link, found["world_size"]), Row(name, link)).results.append(found)
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"cannot read {path} ({error!r}): remove it, or update fourways") from None
    for row in rows.values():
        for result in row.results:
            require_same_job(first_result(rows.values())["args"], result["args"], "one of the runs")
            require_same_job(row.results[0]["args"], result["args"], "one of the repeats", own=True)
    ordered = sorted(
        rows.values(),
        key=lambda row: (
            row.name != ALONE,
            -bits_per_second(row.link),
            [*STRATEGIES, row.name].index(row.name),
        ),
    )
    timed = folders[0] / TIMED
    return ordered + [
        on_slow_link(row, timed) for row in ordered if timed.exists() and row.results and row.name != ALONE
    ]


def on_slow_link(row: Row, folder: Path) -> Row:
    """The row's scores with the times of its run in `folder`. Without that, we add the time of its bytes."""
    result = row.results[0]
    if (path := folder / row.name / "result.json").exists():
        return Row(row.name, SLOW_LINK, [result | json.loads(path.read_text()) | {"args": result["args"]}])
    seconds = row["step_seconds"] + 8 * row["bytes_sent_per_step"] / bits_per_second(SLOW_LINK)
    speed = result["args"]["batch_size"] / seconds
    times = {
        "samples_per_second": speed,
        "samples_per_second_quartiles": [speed, speed],
        "wait_seconds": math.nan,
    }
    return Row(row.name, f"{SLOW_LINK}, estimated", [result | times])


def first_result(rows: Collection[Row]) -> dict[str, Any]:
    for row in rows:
        if row.results:
            return row.results[0]
    raise UserError("none of those runs finished, so there is nothing to compare")


def require_same_job(one: dict[str, Any], other: dict[str, Any], what: str, own: bool = False) -> None:
    """With `own`, the strategy's flags must match too."""
    keys = sorted(one.keys() & other.keys() - having("repeat")) if own else having("job")
    places = {Path(args["data_dir"]).expanduser().resolve() for args in (one, other)}
    if len(places) > 1 and one["dataset"] in ("folder", "text"):
        keys.append("data_dir")
    for key in keys:
        if one.get(key) != other.get(key):
            raise UserError(
                f"{what} is of another job ({spelling(key)} {one.get(key)} against {other.get(key)}): "
                "compare like with like"
            )
