"""The report's picture: the last step of each strategy on one time axis, with a row for each rank."""

from pathlib import Path

from matplotlib.figure import Figure

from fourways.compare.rows import Row
from fourways.files import writing

MOST_RANKS = 8
# By a span's label: its name, its colour, and the top and the height of its bar within the rank's row.
STYLES = {
    "B": ("backward and update", "#1566a6", -0.3, 0.55),
    "F": ("forward", "#8ec6ea", -0.3, 0.55),
    "data": ("loading", "#8fbf7f", -0.3, 0.55),
    "wait": ("waiting", "#e3e3e3", -0.3, 0.55),
    "send": ("sending", "#e8820c", 0.28, 0.25),
}


def draw(rows: list[Row], path: Path) -> None:
    """It shows the slowest link, which comes last in `rows`."""
    figure = Figure((8, 4.4), layout="constrained")
    axes = figure.subplots()
    names: list[str] = []
    for name, result in {row.name: row.results[0] for row in rows}.items():
        for rank, spans in enumerate(result["timeline"][:MOST_RANKS]):
            spans = [("B", 0, max(end for *_, end in spans)), *spans]  # the others are drawn over this one
            for kind, (label, colour, top, height) in STYLES.items():
                bars = [(start, end - start) for each, start, end in spans if each == kind]
                axes.broken_barh(
                    bars, (len(names) + top, height), facecolor=colour, label=None if names else label
                )
            names.append(f"{name}, rank {rank}")
    axes.set_yticks(range(len(names)), names)
    axes.set(
        title="One measured step (link: {environment[link]})".format_map(result), xlabel="seconds", xlim=0
    )
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    with writing(path):
        figure.savefig(path, dpi=110)
