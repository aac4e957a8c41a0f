"""The report's pictures."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fourways.compare.rows import ALONE, ORDER, Row
from fourways.files import writing

COLOURS = {ALONE: "#777777", "ddp": "#0072b2", "oss": "#56b4e9", "pipeline": "#009e73", "dgc": "#d55e00"}
SPANS = {
    "F": {"label": "forward", "color": "#0072b2"},
    "B": {"label": "backward", "color": "#009e73"},
    "G": {"label": "weight gradients", "color": "#e69f00"},
    "wait": {"label": "idle", "color": "#dddddd"},
}


def link_name(link: str) -> str:
    return "no link limit" if link == "none" else link


def speed(axes: Any, rows: list[Row]) -> None:
    links = list(dict.fromkeys(row.link for row in rows if row.name != ALONE))
    for row in rows:
        value, (low, high), colour = row["samples_per_second"], row.spread, COLOURS[row.name]
        if row.name == ALONE:
            axes.axhline(value, color=colour, linestyle="--", label=ALONE, zorder=0)
            continue
        place = links.index(row.link) + 0.2 * (ORDER.index(row.name) - 2.5)
        bars = axes.bar(
            place, value, 0.18, yerr=[[value - low], [high - value]], color=colour, label=row.name
        )
        axes.bar_label(bars, fmt="{:,.0f}" if value >= 10 else "{:.2g}", fontsize=8)
    axes.set_xticks(range(len(links)), map(link_name, links))
    axes.set(title="Median speed, with its spread", ylabel="samples a second")


def timeline(axes: Any, rows: list[Row]) -> None:
    for row in [row for row in rows if row.name == "pipeline"][-1:]:  # on the fastest link
        result = row.results[0]
        for rank, spans in enumerate(result["timeline"]):
            zero = next((end for kind, _, end in spans if kind == "wait"), 0)  # all leave a collective then
            for kind, start, end in spans:
                if kind in SPANS and start >= zero:
                    length = 1e3 * (end - start)
                    left = 1e3 * (start - zero)
                    axes.barh(f"rank {rank}", length, left=left, edgecolor="white", **SPANS[kind])
        axes.invert_yaxis()
        title = f"The pipeline's last step ({result['args']['schedule']}, {link_name(row.link)})"
        axes.set(title=title, xlabel="milliseconds")


def draw(rows: list[Row], out: Path) -> list[str]:
    """Save each picture for which there is data, and return their names."""
    names = []
    for picture in speed, timeline:
        figure = Figure(figsize=(8, 3.4), layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        picture(axes, rows)
        handles, labels = axes.get_legend_handles_labels()
        if unique := dict(zip(labels, handles, strict=True)):
            figure.legend(unique.values(), unique.keys(), loc="outside right upper", frameon=False)
            with writing(path := out / f"{picture.__name__}.png"):
                figure.savefig(path, dpi=110)
            names.append(picture.__name__)
    return names
