"""Turn run folders into report.md: the table, a verdict, estimates and the regression gate."""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path
from typing import Any

from . import estimate
from .core import UserError, writing
from .rows import ALONE, JOB_FLAGS, ORDER, Row, bits_per_second, first_result, read, require_same_job

__all__ = ["ALONE", "JOB_FLAGS", "ORDER", "Row", "read", "write"]

MEMORY_MARGIN = 1.05
ACCURACY_MARGIN = 0.2  # points; GPU kernels do not repeat exactly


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
        raise UserError(f"--baseline is of another job: none of its runs has this {same}")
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
            except UserError as error:  # the runs are still worth their report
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
    with writing(out / "report.md"):
        (out / "report.md").write_text("\n\n".join(parts + pictures) + "\n", encoding="utf-8")
    print("", *parts, f"report: {out / 'report.md'}", sep="\n\n")
    return not worse and not any(row.failed for row in rows)
