"""Turn run folders into report.md: the table, a verdict, estimates and the regression gate."""

from __future__ import annotations

import importlib.util
import json
import math
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import estimate

ALONE = "one-process"
ORDER = [ALONE, "ddp", "oss", "pipeline", "dgc"]
JOB_FLAGS = (
    "model", "dataset", "dataset_size", "image_size", "num_classes", "loss", "init_from", "epochs",
    "max_steps", "batch_size", "optimizer", "lr", "momentum", "nesterov", "weight_decay",
    "no_decay_norm", "lr_schedule", "lr_milestones", "warmup_epochs", "clip_grad", "precision",
)  # fmt: skip
MEMORY_MARGIN = 1.05
ACCURACY_MARGIN = 0.2  # points; GPU kernels do not repeat exactly


@dataclass
class Row:
    """The repeats of one strategy on one link at one world size."""

    name: str
    link: str
    results: list[dict[str, Any]] = field(default_factory=list)
    why: str = ""
    failed: bool = False

    def __getitem__(self, key: str) -> float:
        return statistics.median(result[key] for result in self.results)

    @property
    def spread(self) -> list[float]:
        """Of samples a second: over the repeats, or else the quartiles of one run's steps."""
        speeds = [result["samples_per_second"] for result in self.results]
        return (
            [min(speeds), max(speeds)] if len(speeds) > 1 else self.results[0]["samples_per_second_quartiles"]
        )

    @property
    def top1(self) -> float | None:
        """None where accuracy means nothing."""
        scores = [(result["validation"] or {}).get("top1") for result in self.results]
        fake = self.results[0]["args"]["dataset"] == "fake"
        return None if fake or None in scores else statistics.median(scores)  # type: ignore[type-var]

    @property
    def curve(self) -> list[tuple[float, float]]:
        """Seconds of training and top-1, at each validation of the first repeat."""
        return self.results[0]["curve"] if self.top1 is not None else []


def bits_per_second(link: str) -> float:
    return math.inf if link == "none" else float(link[:-4]) * {"k": 1e3, "m": 1e6, "g": 1e9}[link[-4]]


def read(folders: list[Path]) -> list[Row]:
    rows: dict[tuple[str, str, int], Row] = {}
    for folder in folders:
        paths = sorted([*folder.rglob("result.json"), *folder.rglob("absent.json")])
        if not paths:
            raise ValueError(f"{folder} holds no result.json: give the --out of a run or a comparison")
        for path in paths:
            try:
                found = json.loads(path.read_text())
                if path.name == "absent.json":
                    rows[found["name"], found["link"], 0] = Row(**found)
                    continue
                if found["format"] != 1:
                    raise ValueError(f"format {found['format']}")
                if not found["samples_per_second"]:  # it only evaluated
                    continue
                metrics = path.with_name("metrics.jsonl")
                lines = map(json.loads, metrics.read_text().splitlines()) if metrics.exists() else []
                found["curve"] = [
                    (line["elapsed"], line["validation"]["top1"]) for line in lines if "validation" in line
                ]
                alone = found["world_size"] == 1 and found["strategy"] == "ddp" and path.parent.name != "ddp"
                name, link = ALONE if alone else found["strategy"], found["environment"]["link"]
                rows.setdefault((name, link, found["world_size"]), Row(name, link)).results.append(found)
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"cannot read {path} ({error!r}): remove it, or update fourways") from None
    for row in rows.values():
        for result in row.results:
            require_same_job(first_result(list(rows.values()))["args"], result["args"], "one of the runs")
            require_same_job(row.results[0]["args"], result["args"], f"one {row.name} run", own=True)
    return sorted(
        rows.values(), key=lambda row: (row.name != ALONE, bits_per_second(row.link), ORDER.index(row.name))
    )


def first_result(rows: list[Row]) -> dict[str, Any]:
    for row in rows:
        if row.results:
            return row.results[0]
    raise ValueError("none of those runs finished, so there is nothing to compare")


def require_same_job(one: dict[str, Any], other: dict[str, Any], what: str, own: bool = False) -> None:
    """With `own`, the strategy's flags must match too."""
    free = {"out", "data_dir", "resume", "seed", "timeout", "save_every", "tensorboard"}
    for key in sorted(one.keys() & other.keys() - free) if own else JOB_FLAGS:
        if one[key] != other[key]:
            flag = "--" + key.replace("_", "-")
            raise ValueError(
                f"{what} is of another job ({flag} {one[key]} against {other[key]}): compare like with like"
            )


def plain(text: Any) -> str:
    """Users' text, made inert for Markdown and terminals."""
    return re.sub(r"([\\`*\[\]<>|&]|\b_|_\b)", r"\\\1", re.sub(r"[\x00-\x1f\x7f]", " ", str(text)))


def table(cells: list[list[str]]) -> str:
    """Markdown that lines up on a terminal too. A short row's last cell is free text."""
    full = [row for row in cells if len(row) == len(cells[0])]
    widths = [max(map(len, column)) for column in zip(*full, strict=True)]
    cells = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def size(count: float) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def main_table(rows: list[Row]) -> str:
    done = [row for row in rows if row.results]
    alone = next((row["samples_per_second"] for row in done if row.name == ALONE), None)
    goal = min((max(top1 for _, top1 in row.curve) for row in done if row.curve), default=None)
    head = ["strategy", "link", "ranks", "samples/s (spread)", "speed-up", "waiting", "peak memory"]
    head += ["optimizer", "sent a step", "top-1"]
    cells = [[*head, f"time to {goal:.1f}%" if goal else "time to top-1"]]
    for row in rows:
        if not row.results:
            cells.append(
                [row.name, row.link, ("failed: " if row.failed else "does not apply: ") + plain(row.why)]
            )
            continue
        speed, (low, high) = row["samples_per_second"], row.spread
        digits = 0 if speed >= 100 else 1
        reached = next((f"{seconds:.1f} s" for seconds, top1 in row.curve if goal and top1 >= goal), "-")
        cells.append([
            row.name + (" (in warm-up)" if row.results[0].get("ended_in_warmup") else ""),
            "-" if row.name == ALONE else row.link,
            f"{row['world_size']:.0f}",
            f"{speed:,.{digits}f} ({low:,.{digits}f}-{high:,.{digits}f})",
            f"{speed / alone:.2f}" if alone else "-",
            f"{row['wait_seconds'] / row['step_seconds']:.0%}",
            size(row["peak_memory_bytes"]),
            size(row["optimizer_state_bytes"]),
            size(row["bytes_sent_per_step"]),
            "-" if row.top1 is None else f"{row.top1:.2f}%",
            reached,
        ])  # fmt: skip
    return table(cells)


def verdict(rows: list[Row]) -> list[str]:
    lines, done = [], [row for row in rows if row.results and row.name != ALONE]
    alone = next((row for row in rows if row.results and row.name == ALONE), None)
    for link in dict.fromkeys(row.link for row in done):
        best, *rest = sorted(
            (row for row in done if row.link == link), key=lambda row: -row["samples_per_second"]
        )
        where = "With no limit on the link" if link == "none" else f"At {link}"
        if close := [row.name for row in rest if row.spread[1] >= best.spread[0]]:
            line = f"{where}, the fastest is too close to call: {', '.join([best.name, *close])}."
        else:
            margins = [
                f"{best['samples_per_second'] / row['samples_per_second']:.2f} times {row.name}"
                for row in rest
            ]
            line = f"{where}, {best.name} is fastest" + (f": {', '.join(margins)}." if rest else ".")
        if rest and rest[-1].name not in close:
            slow = rest[-1]
            share = slow["wait_seconds"] / slow["step_seconds"]
            sent = size(slow["bytes_sent_per_step"])
            line += f" {slow.name} sends {sent} a step and waits for {share:.0%} of it."
        if alone and alone.spread[0] > best.spread[1]:
            line += " One process beats them all."
        lines.append(line)
    if len(done := [row for row in done if row.link == done[-1].link]) > 1:
        lean, *rest = sorted(done, key=lambda row: row["peak_memory_bytes"])
        least = lean["peak_memory_bytes"]
        if close := [row.name for row in rest if row["peak_memory_bytes"] <= MEMORY_MARGIN * least]:
            names = ", ".join([lean.name, *close])
            lines.append(f"The leanest is too close to call: {names}, near {size(least)} a rank.")
        else:
            second = f"{size(rest[0]['peak_memory_bytes'])} for {rest[0].name}"
            lines.append(f"{lean.name} is leanest: {size(least)} a rank, against {second}.")
    dense = next((row for row in done if row.name == "ddp" and row["bytes_sent_per_step"]), None)
    for row in (row for row in done if dense and row is not dense):
        assert dense is not None
        costs = [f"{row['peak_memory_bytes'] / dense['peak_memory_bytes']:.2f} times the memory"]
        traffic = row["bytes_sent_per_step"] / dense["bytes_sent_per_step"]
        costs.append(f"{traffic:.2f} times the traffic" if traffic > 0.5 else f"{traffic:.2%} of the traffic")
        if row.top1 is not None and dense.top1 is not None:
            costs.append(f"{row.top1 - dense.top1:+.2f} points of top-1")
        lines.append(f"Against ddp, {row.name} has {', '.join(costs)}.")
    if first_result(rows)["args"]["dataset"] == "fake":
        lines.append("The data is noise, so accuracy is not ranked.")
    notes = (note for row in rows for result in row.results for note in result["notes"])
    return lines + [plain(note) for note in dict.fromkeys(notes)]


def estimates(rows: list[Row]) -> list[str]:
    done = [row for row in rows if row.results and row["world_size"] > 1]
    free = {
        row.name: row.results[0] | {"step_seconds": row["step_seconds"]} for row in done if row.link == "none"
    }
    if not free:
        return ["Estimates for other links and sizes need a run on several ranks with `--link none`."]
    cases = [(ranks, gigabits) for ranks in (8, 64) for gigabits in (1, 10, 100)]
    cells = [["strategy", *(f"{ranks} ranks, {gigabits} Gbit/s" for ranks, gigabits in cases)]]
    for name, result in free.items():
        cells.append([name, *(f"{estimate.step_seconds(result, n, g * 1e9):.3f}" for n, g in cases)])
    parts = [
        "## Estimate: seconds a step on more ranks",
        "These are not measurements. They add each strategy's traffic to the step measured above, with the "
        "same batch a rank. The pipeline grows by replicas. Latency and stragglers are left out.",
        table(cells),
    ]
    cells = [["strategy", "link", "estimated", "measured", "error"]]
    for row in (row for row in done if row.link != "none" and row.name in free):
        result = row.results[0] | {"step_seconds": free[row.name]["step_seconds"]}
        guess = estimate.step_seconds(result, result["world_size"], bits_per_second(row.link))
        actual = row["step_seconds"]
        cells.append([row.name, row.link, f"{guess:.3f}", f"{actual:.3f}", f"{guess / actual - 1:+.0%}"])
    check = ["The same model, against the shaped runs above:", table(cells)]
    return parts + check if len(cells) > 1 else parts


def regressions(rows: list[Row], earlier: list[Row]) -> list[str]:
    def key(row: Row) -> Any:
        environment = row.results[0]["environment"]
        return row.name, row.link, row["world_size"], environment["device"], environment["threads"]

    before = {key(row): row for row in earlier if row.results}
    pairs = [(before[key(row)], row) for row in rows if row.results and key(row) in before]
    if not any(new.name != ALONE for _, new in pairs):
        same = "strategy, link, --nproc, device and --threads"
        raise ValueError(f"--baseline is of another job: none of its runs has this {same}")
    found = []
    for old, new in pairs:
        require_same_job(old.results[0]["args"], new.results[0]["args"], "--baseline", own=True)
        who = f"{new.name}, link {new.link}:"
        speeds, memories = ((old[name], new[name]) for name in ("samples_per_second", "peak_memory_bytes"))
        if new.spread[1] < old.spread[0]:
            found.append(f"{who} speed fell from {speeds[0]:,.1f} to {speeds[1]:,.1f} samples/s.")
        if memories[1] > MEMORY_MARGIN * memories[0]:
            found.append(f"{who} memory grew from {size(memories[0])} to {size(memories[1])}.")
        if old.top1 is not None and new.top1 is not None and new.top1 < old.top1 - ACCURACY_MARGIN:
            found.append(f"{who} top-1 dropped from {old.top1:.2f}% to {new.top1:.2f}%.")
    return found


def write(rows: list[Row], earlier: list[Row], out: Path) -> bool:
    """Print the report and save it. Returns whether nothing failed or regressed."""
    out.mkdir(parents=True, exist_ok=True)
    parts, pictures, worse = ["# Comparison", main_table(rows)], [], []
    if any(row.results for row in rows):
        result = first_result(rows)
        job = "{model} on {dataset}, batch {batch_size}, {optimizer}, {precision}".format_map(result["args"])
        machine = "{device}, {backend}, threads a rank {threads}, torch {torch}".format_map(
            result["environment"]
        )
        parts.insert(1, plain(f"{job}, {result['steps']} steps. {machine}."))
        parts += [
            "The spread is over the repeats, or for one run the quartiles of its steps. "
            "Memory is the worst rank's.",
            "## Verdict",
            "\n".join(f"- {line}" for line in verdict(rows)),
            *estimates(rows),
        ]
        if earlier:
            try:
                worse = regressions(rows, earlier)
            except ValueError as error:  # the runs are still worth their report
                worse = [plain(f"Refused: {error}.")]
            parts += [
                "## Against the baseline",
                "\n".join(f"- {line}" for line in worse or ["Nothing is worse."]),
            ]
        if importlib.util.find_spec("matplotlib"):
            from . import plots

            pictures = [
                f"![{name}]({name}.png)" for name in plots.draw([row for row in rows if row.results], out)
            ]
        else:
            parts.append("For pictures, `pip install matplotlib`.")
    (out / "report.md").write_text("\n\n".join(parts + pictures) + "\n", encoding="utf-8")
    print("", *parts, f"report: {out / 'report.md'}", sep="\n\n")
    return not worse and not any(row.failed for row in rows)
