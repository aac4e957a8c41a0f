"""Write report.md: the table, the verdict, the regressions and the picture."""

import importlib.util
import math
from pathlib import Path

from fourways.compare.baseline import regressions
from fourways.compare.rows import Result, Row, first_result, memory_key
from fourways.compare.verdict import verdict
from fourways.errors import UserError
from fourways.files import write_text
from fourways.plan.markdown import plain, size, table

METHOD = (
    "The spread is over the repeats, or for one run the quartiles of its steps. Memory is the worst rank's."
)


def write(rows: list[Row], baseline: list[Row], out: Path, memory: float | None) -> bool:
    """Print the report and save it. Returns whether nothing failed or regressed."""
    finished = [row for row in rows if row.results]
    paragraphs = ["# Comparison"]
    worse = []
    if finished:
        paragraphs += [describe_job(first_result(finished)), main_table(rows), METHOD]
        paragraphs += ["## Verdict", *verdict(finished, memory)]
        if baseline:
            worse = regressions_or_refusal(rows, baseline)
            items = worse or ["Nothing is worse."]
            paragraphs += ["## Against the baseline", "\n".join(f"- {item}" for item in items)]
        paragraphs.append(add_picture(finished, out))
    else:
        paragraphs.append(main_table(rows))

    text = "\n\n".join(paragraphs)
    path = out / "report.md"
    write_text(path, text + "\n")
    print(f"\n\n{text}\n\nreport: {path}")
    return not worse and not any(row.failed for row in rows)


def describe_job(result: Result) -> str:
    args = result["args"]
    environment = result["environment"]
    return plain(
        f"{args['model']} on {args['dataset']}, batch {args['batch_size']}, {args['optimizer']}, "
        f"{args['precision']}, {result['steps']} steps. {environment['device']}, {environment['backend']}, "
        f"threads a rank {environment['threads']}, torch {environment['torch']}."
    )


def main_table(rows: list[Row]) -> str:
    finished = [row for row in rows if row.results]
    speed_alone = next((row.speed for row in finished if row.is_alone), math.nan)
    has_top1 = any(not math.isnan(row.top1) for row in finished)
    memory = memory_key(finished)
    headings = [
        "strategy",
        "link",
        "ranks",
        "samples/s (spread)",
        "speed-up",
        "waiting",
        "peak tensors" if memory == "peak_tensor_bytes" else "peak memory",
        "optimizer",
        "sent a step",
        "top-1" if has_top1 else "validation loss",
    ]
    lines = [headings]
    for row in rows:
        if row.results:
            lines.append(cells_of(row, speed_alone, memory, has_top1))
        else:
            outcome = "failed" if row.failed else "does not apply"
            lines.append([row.name, row.link, f"{outcome}: {plain(row.why)}"])
    return table(lines)


def cells_of(row: Row, speed_alone: float, memory: str, has_top1: bool) -> list[str]:
    """`memory` is the results' key for the measure of memory that the table shows."""
    waiting = row.median("wait_seconds") / row.median("step_seconds")
    return [
        row.name,
        row.link,
        f"{row.median('world_size'):.0f}",
        f"{row.speed:,.1f} ({row.spread.low:,.1f}-{row.spread.high:,.1f})",
        figure(row.speed / speed_alone, "{:.2f}"),
        figure(waiting, "{:.0%}"),
        size(row.median(memory)),
        size(row.median("optimizer_state_bytes")),
        size(row.median("bytes_sent_per_step")),
        figure(row.top1, "{:.2f}%") if has_top1 else figure(row.loss, "{:.4f}"),
    ]


def figure(value: float, template: str) -> str:
    """A number for the table, or a dash if it is unknown."""
    return "-" if math.isnan(value) else template.format(value)


def regressions_or_refusal(rows: list[Row], baseline: list[Row]) -> list[str]:
    """A baseline that does not match fails the comparison, but the runs are still worth their report."""
    try:
        return regressions(rows, baseline)
    except UserError as error:
        return [plain(f"Refused: {error}.")]


def add_picture(rows: list[Row], out: Path) -> str:
    """Save step.png if matplotlib is installed. Returns the report's paragraph about it."""
    if not importlib.util.find_spec("matplotlib"):
        return "For a picture of a step, `pip install matplotlib`."
    from fourways.compare import picture

    picture.draw(rows, out / "step.png")
    return "![One step of each strategy](step.png)"
