"""The report's picture: the last step of each strategy on one time axis, with a line for each rank."""

from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fourways.compare.rows import Row
from fourways.files import writing

MOST_RANKS = 8  # of each strategy


class Span(NamedTuple):
    """An entry of a rank's timeline in result.json. Its times are seconds since the step began."""

    kind: str
    start: float
    end: float


class Style(NamedTuple):
    label: str
    colour: str
    top: float = -0.3  # of the bar, from the middle of the rank's line
    height: float = 0.55


STYLES = {  # by a span's kind; later ones are drawn over earlier ones
    "B": Style("backward and update", "#1566a6"),
    "F": Style("forward", "#8ec6ea"),
    "data": Style("loading", "#8fbf7f"),
    "wait": Style("waiting", "#e3e3e3"),
    "send": Style("sending", "#e8820c", top=0.28, height=0.25),
}


def draw(rows: list[Row], path: Path) -> None:
    """Draw each strategy on its slowest link, which comes last in `rows`."""
    results = {row.name: row.results[0] for row in rows}
    figure = Figure((8, 4.4), layout="constrained")
    axes = figure.subplots()
    line_names: list[str] = []
    for name, result in results.items():
        for rank, timeline in enumerate(result["timeline"][:MOST_RANKS]):
            spans = [Span(*entry) for entry in timeline]
            draw_rank(axes, spans, line=len(line_names))
            line_names.append(f"{name}, rank {rank}")

    last_result = list(results.values())[-1]
    link = last_result["environment"]["link"]
    axes.set_yticks(range(len(line_names)), line_names)
    axes.set(title=f"One measured step (link: {link})", xlabel="seconds", xlim=0)
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=len(STYLES), frameon=False)
    with writing(path):
        figure.savefig(path, dpi=110)


def draw_rank(axes: Axes, spans: list[Span], line: int) -> None:
    # Whatever no other span covers is backward or the update.
    whole_step = Span("B", 0, max(span.end for span in spans))
    for kind, style in STYLES.items():
        bars = [(span.start, span.end - span.start) for span in [whole_step, *spans] if span.kind == kind]
        label = style.label if line == 0 else None  # the legend needs each label once
        axes.broken_barh(bars, (line + style.top, style.height), facecolor=style.colour, label=label)
