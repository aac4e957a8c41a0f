"""Turn run folders into report.md: the table, a verdict and the regression gate."""

import importlib.util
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


def main_table(rows: list[Row]) -> str:
    done = [row for row in rows if row.results]
    alone = next((row["samples_per_second"] for row in done if row.name == ALONE), None)
    by_top1 = any(row.top1 is not None for row in done)
    memory = memory_key(done)
    head = ["strategy", "link", "ranks", "samples/s (spread)", "speed-up", "waiting"]
    head += ["peak tensors" if memory == "peak_tensor_bytes" else "peak memory", "optimizer", "sent a step"]
    cells = [[*head, "top-1" if by_top1 else "validation loss"]]
    for row in rows:
        if not row.results:
            why = ("failed: " if row.failed else "does not apply: ") + plain(row.why)
            cells.append([row.name, row.link, why])
            continue
        speed = row["samples_per_second"]
        low, high = row.spread
        score, form = (row.top1, "{:.2f}%") if by_top1 else (row.loss, "{:.4f}")
        cells.append([
            row.name + (" (in warm-up)" if row.results[0].get("ended_in_warmup") else ""),
            "-" if row.name == ALONE else row.link,
            f"{row['world_size']:.0f}",
            f"{speed:,.1f} ({low:,.1f}-{high:,.1f})",
            f"{speed / alone:.2f}" if alone else "-",
            f"{row['wait_seconds'] / row['step_seconds']:.0%}",
            size(row[memory]),
            size(row["optimizer_state_bytes"]),
            size(row["bytes_sent_per_step"]),
            "-" if score is None else form.format(score),
        ])  # fmt: skip
    return table(cells)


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
        speed = "samples_per_second"
        memory = memory_key([old, new])
        if new.spread[1] < old.spread[0]:
            found.append(f"{who} speed fell from {old[speed]:,.1f} to {new[speed]:,.1f} samples/s.")
        if new[memory] > MEMORY_MARGIN * old[memory]:
            found.append(f"{who} memory grew from {size(old[memory])} to {size(new[memory])}.")
        if old.top1 is not None and new.top1 is not None and new.top1 < old.top1 - ACCURACY_MARGIN:
            found.append(f"{who} top-1 dropped from {old.top1:.2f}% to {new.top1:.2f}%.")
        if new.top1 is None and old.loss and new.loss and new.loss > old.loss + LOSS_MARGIN * abs(old.loss):
            found.append(f"{who} the loss rose from {old.loss:.4f} to {new.loss:.4f}.")
    return found


def write(rows: list[Row], earlier: list[Row], out: Path, memory: float | None) -> bool:
    """Print the report and save it. Returns whether nothing failed or regressed."""
    out.mkdir(parents=True, exist_ok=True)
    (out / ".job").touch()  # which keeps the folder out of any later --dataset text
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
            *verdict(rows, memory),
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
            from fourways.compare import plots

            pictures = [
                f"![{name}]({name}.png)" for name in plots.draw([row for row in rows if row.results], out)
            ]
        else:
            parts.append("For pictures, `pip install matplotlib`.")
    write_text(out / "report.md", "\n\n".join(parts + pictures) + "\n")
    print("", *parts, f"report: {out / 'report.md'}", sep="\n\n")
    return not worse and not any(row.failed for row in rows)
