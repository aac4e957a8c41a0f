"""The report's pictures."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ..files import writing
from .rows import ALONE, Row, memory_key

COLOURS = {ALONE: "#777777", "ddp": "#0072b2", "oss": "#56b4e9", "pipeline": "#009e73", "dgc": "#d55e00"}
SPANS = {
    "F": ("forward", "#0072b2"),
    "B": ("backward", "#009e73"),
    "G": ("weight gradients", "#e69f00"),
    "wait": ("idle", "#dddddd"),
}


def link_name(link: str) -> str:
    return "no link limit" if link == "none" else link


def speed(axes: Any, rows: list[Row]) -> bool:
    shared = [row for row in rows if row.name != ALONE]
    links = list(dict.fromkeys(row.link for row in shared))
    for place, link in enumerate(links):
        group = [row for row in shared if row.link == link]
        for i, row in enumerate(group):
            value, (low, high), width = row["samples_per_second"], row.spread, 0.8 / len(group)
            at, error = place - 0.4 + (i + 0.5) * width, [[value - low], [high - value]]
            bars = axes.bar(at, value, 0.9 * width, yerr=error, color=COLOURS[row.name], label=row.name)
            axes.bar_label(bars, [f"{value:,.0f}" if value >= 10 else f"{value:.2g}"], fontsize=8)
    for row in (row for row in rows if row.name == ALONE):
        axes.axhspan(*row.spread, color=COLOURS[ALONE], alpha=0.15, linewidth=0, zorder=0)
        axes.axhline(row["samples_per_second"], color=COLOURS[ALONE], linestyle="--", label=ALONE, zorder=0)
    axes.set_xticks(range(len(links)), map(link_name, links))
    spread = "quartiles of the steps" if all(len(row.results) == 1 for row in rows) else "range of the runs"
    axes.set(title=f"Median speed (whiskers: {spread})", ylabel="samples a second")
    return bool(shared)


def accuracy(axes: Any, rows: list[Row]) -> bool:
    link = next((row.link for row in rows if row.name != ALONE), "none")  # the slowest
    by_loss = all(row.top1 is None for row in rows)
    shown = [row for row in rows if row.loss is not None and (row.link == link or row.name == ALONE)]
    for row in shown:
        for result in row.results:  # a line for each repeat
            points = result["loss_curve" if by_loss else "curve"]
            axes.plot(*zip(*points, strict=True), "o-", color=COLOURS[row.name], label=row.name, markersize=4)
    score = "Validation loss" if by_loss else "Top-1"
    runs = "one run each" if all(len(row.results) == 1 for row in shown) else "a line for each run"
    axes.set_title(f"{score} at each validation ({link_name(link)}; {runs})")
    axes.set(xlabel="seconds of training", ylabel="loss" if by_loss else "%", xlim=(0, None))
    return any(axes.lines)


def memory(axes: Any, rows: list[Row]) -> bool:
    key, names = memory_key(rows), list(dict.fromkeys(row.name for row in rows))
    for place, name in enumerate(names):
        results = [result for row in rows if row.name == name for result in row.results]
        low, *_, high = peaks = sorted([result[key] / 1e6 for result in results] * 2)
        peak = statistics.median(peaks)
        bars = axes.barh(place, peak, xerr=[[peak - low], [high - peak]], color="#56b4e9", label="peak")
        axes.bar_label(bars, [f"{peak:,.1f}"], padding=3, fontsize=8)
        state = results[0]["optimizer_state_bytes"] / 1e6
        axes.barh(place, state, color="#0072b2", label="of which optimizer state")
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    what = "tensors" if key == "peak_tensor_bytes" else "memory"
    varies = any(len({result[key] for result in row.results}) > 1 for row in rows)
    spread = " (whiskers: range of the runs)" if varies else ""
    axes.set(title=f"Peak {what} of the worst rank{spread}", xlabel="MB")
    return True


def timeline(axes: Any, rows: list[Row]) -> bool:
    row = next((row for row in reversed(rows) if row.name == "pipeline"), None)
    if row is None or not all(row.results[0]["timeline"]):
        return False
    for rank, spans in enumerate(timelines := row.results[0]["timeline"]):
        zero = next(end for kind, _, end in spans if kind == "wait")  # all leave a collective then
        for kind, start, end in spans:
            if kind in SPANS and start >= zero:
                axes.barh(
                    rank,
                    1e3 * (end - start),
                    0.7,
                    1e3 * (start - zero),
                    color=SPANS[kind][1],
                    edgecolor="white",
                    linewidth=0.5,
                )
    kinds = {kind for spans in timelines for kind, _, _ in spans}
    axes.legend(
        handles=[Patch(color=c, label=name) for kind, (name, c) in SPANS.items() if kind in kinds],
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
    )
    axes.set_yticks(range(len(timelines)), [f"rank {rank}" for rank in range(len(timelines))])
    axes.invert_yaxis()
    axes.set(
        title=f"The pipeline's last step ({row.results[0]['args']['schedule']}, {link_name(row.link)})",
        xlabel="milliseconds",
    )
    return True


def draw(rows: list[Row], out: Path) -> list[str]:
    """Save each picture for which there is data, and return their names."""
    names = []
    for picture in speed, accuracy, memory, timeline:
        figure = Figure(figsize=(8, 3.4), layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        if picture(axes, rows):
            handles, labels = axes.get_legend_handles_labels()
            if unique := dict(zip(labels, handles, strict=True)):
                axes.legend(
                    unique.values(), unique.keys(), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
                )
            with writing(path := out / f"{picture.__name__}.png"):
                figure.savefig(path, dpi=110)
            names.append(picture.__name__)
    return names
