"""Turn run folders into report.md: the table, a verdict and the regression gate."""

import importlib.util
import math
from pathlib import Path
from typing import Any

from fourways.compare.rows import ALONE, Row, first_result, memory_key, require_same_job
from fourways.compare.verdict import verdict
from fourways.errors import UserError
from fourways.files import write_text
from fourways.plan.markdown import plain, size, table

MEMORY_MARGIN = 1.05
LOSS_MARGIN = 0.01
ACCURACY_MARGIN = 0.2  # points; GPU kernels do not repeat exactly
HEADINGS = "strategy,link,ranks,samples/s (spread),speed-up,waiting,{},optimizer,sent a step,{}"
JOB = (
    "{args[model]} on {args[dataset]}, batch {args[batch_size]}, {args[optimizer]}, {args[precision]}, "
    "{steps} steps. {environment[device]}, {environment[backend]}, threads a rank {environment[threads]}, "
    "torch {environment[torch]}."
)
METHOD = (
    "The spread is over the repeats, or for one run the quartiles of its steps. Memory is the worst rank's."
)


def main_table(rows: list[Row]) -> str:
    done = [row for row in rows if row.results]
    alone = next((row.speed for row in done if row.name == ALONE), math.nan)
    by_top1 = any(row["top1"] >= 0 for row in done)
    memory = memory_key(done)
    peak = "peak tensors" if memory == "peak_tensor_bytes" else "peak memory"
    cells = [HEADINGS.format(peak, "top-1" if by_top1 else "validation loss").split(",")]
    for row in rows:
        if not row.results:
            cells.append(
                [row.name, row.link, ("failed: " if row.failed else "does not apply: ") + plain(row.why)]
            )
            continue
        figures = [
            f"{row['world_size']:.0f}",
            "{:,.1f} ({:,.1f}-{:,.1f})".format(row.speed, *row.spread),
            f"{row.speed / alone:.2f}",
            f"{row['wait_seconds'] / row['step_seconds']:.0%}",
            *(size(row[key]) for key in (memory, "optimizer_state_bytes", "bytes_sent_per_step")),
            f"{row['top1']:.2f}%" if by_top1 else f"{row['loss']:.4f}",
        ]
        cells.append([row.name, row.link, *("-" if "nan" in text else text for text in figures)])
    return table(cells)


def regressions(rows: list[Row], earlier: list[Row]) -> list[str]:
    def key(row: Row) -> Any:
        environment = row.results[0]["environment"]
        return row.name, row.link, row["world_size"], environment["device"], environment["threads"]

    before = {key(row): row for row in earlier if row.results}
    pairs = [(before[key(row)], row) for row in rows if row.results and key(row) in before]
    if all(new.name == ALONE for _, new in pairs):
        raise UserError(
            "--baseline is of another job: none of its runs has this strategy, link, --nproc, device "
            "and --threads"
        )
    found = []
    for old, new in pairs:
        require_same_job(old.results[0]["args"], new.results[0]["args"], "--baseline", own=True)
        memory = memory_key([old, new])
        checks = {
            "speed fell from {0.speed:,.1f} to {1.speed:,.1f} samples/s": new.spread[1] < old.spread[0],
            f"memory grew from {size(old[memory])} to {size(new[memory])}": new[memory]
            > MEMORY_MARGIN * old[memory],
            "top-1 dropped from {0[top1]:.2f}% to {1[top1]:.2f}%": old["top1"] - new["top1"]
            > ACCURACY_MARGIN,
            "the loss rose from {0[loss]:.4f} to {1[loss]:.4f}": math.isnan(new["top1"])
            and new["loss"] - old["loss"] > LOSS_MARGIN * abs(old["loss"]),
        }
        found += [f"{new.name}, link {new.link}: {text.format(old, new)}." for text in checks if checks[text]]
    return found


def write(rows: list[Row], earlier: list[Row], out: Path, memory: float | None) -> bool:
    """Print the report and save it. Returns whether nothing failed or regressed."""
    parts, worse = ["# Comparison", main_table(rows)], []
    if done := [row for row in rows if row.results]:
        parts.insert(1, plain(JOB.format_map(first_result(done))))
        parts += [METHOD, "## Verdict", *verdict(done, memory)]
        if earlier:
            try:
                worse = regressions(rows, earlier)
            except UserError as error:  # the runs are still worth their report
                worse = [plain(f"Refused: {error}.")]
            parts += ["## Against the baseline", "- " + "\n- ".join(worse or ["Nothing is worse."])]
        if importlib.util.find_spec("matplotlib"):
            from fourways.compare import picture

            picture.draw(done, out / "step.png")
            parts.append("![One step of each strategy](step.png)")
        else:
            parts.append("For a picture of a step, `pip install matplotlib`.")
    write_text(out / "report.md", "\n\n".join(parts) + "\n")
    print("", *parts, f"report: {out / 'report.md'}", sep="\n\n")
    return not (worse or any(row.failed for row in rows))
