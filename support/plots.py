"""The report's pictures."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .core import writing
from .rows import ALONE, Row

COLOURS = {ALONE: "#777777", "ddp": "#0072b2", "oss": "#56b4e9", "pipeline": "#009e73", "dgc": "#d55e00"}
SPANS = {
    "F": ("forward", "#0072b2"),
    "B": ("backward", "#009e73"),
    "G": ("weight gradients", "#e69f00"),
    "wait": ("idle", "#dddddd"),
}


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
        axes.axhline(row["samples_per_second"], color=COLOURS[ALONE], linestyle="--", label=ALONE, zorder=0)
    axes.set_xticks(range(len(links)), ["no limit" if link == "none" else link for link in links])
    axes.set(title="Speed against link rate", ylabel="samples a second")
    return bool(shared)


def accuracy(axes: Any, rows: list[Row]) -> bool:
    link = next((row.link for row in rows if row.name != ALONE), "none")  # the slowest
    curves = [row for row in rows if row.curve and (row.link == link or row.name == ALONE)]
    for row in curves:
        axes.plot(*zip(*row.curve, strict=True), "o-", color=COLOURS[row.name], label=row.name)
    axes.set(title=f"Accuracy against time (link: {link})", xlabel="seconds of training", ylabel="top-1, %")
    axes.set_xlim(left=0)
    return bool(curves)


def memory(axes: Any, rows: list[Row]) -> bool:
    shown = list({row.name: row for row in rows}.values())
    for key, label, colour in (
        ("peak_memory_bytes", "peak", "#56b4e9"),
        ("optimizer_state_bytes", "of which optimizer state", "#0072b2"),
    ):
        bars = axes.barh(
            [row.name for row in shown], [row[key] / 1e6 for row in shown], color=colour, label=label
        )
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
    axes.invert_yaxis()
    axes.set(title="Memory of the worst rank", xlabel="MB")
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
        title=f"The pipeline's last step ({row.results[0]['args']['schedule']}, link: {row.link})",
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
