"""The report's picture: the last step of each strategy on one time axis, with a row for each rank."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fourways.compare.rows import ALONE, Row
from fourways.files import writing

MOST_RANKS = 8
# By a span's label: its name, its colour, and the top and the height of its bar within the rank's row.
STYLES = {
    "F": ("forward", "#8ec6ea", 0, 0.55),
    "B": ("backward and update", "#1566a6", 0, 0.55),
    "wait": ("waiting", "#e3e3e3", 0, 0.55),
    "send": ("sending", "#e8820c", 0.58, 0.25),
}


def draw(rows: list[Row], path: Path) -> None:
    """It shows the slowest link, which comes last in `rows`."""
    results = {row.name: row.results[0] for row in rows}
    figure = Figure((8, 4.6), layout="constrained")
    axes = figure.subplots()
    names = {}  # by their places
    top = 0.0
    for name, result in results.items():
        for rank, spans in enumerate(result["timeline"][:MOST_RANKS]):
            # Whatever is not forward or waiting is backward, or the update. Loading counts as waiting.
            for label, start, end in ("B", 0, max(span[2] for span in spans)), *spans:
                _, colour, offset, height = STYLES.get("wait" if label == "data" else label, STYLES["B"])
                bar = (1e3 * start, 1e3 * (end - start))
                axes.broken_barh([bar], (top + offset, height), facecolor=colour)
            names[top + 0.3] = name if name == ALONE else f"{name}, rank {rank}"
            top += 1
        top += 0.5
    link = result["environment"]["link"]
    axes.set_yticks([*names], names.values())
    axes.set(title=f"One measured step (link: {link})", xlabel="milliseconds", xlim=0, ylim=(top, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    keys = [Patch(color=colour, label=name) for name, colour, *_ in STYLES.values()]
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False)
    with writing(path):
        figure.savefig(path, dpi=110)
