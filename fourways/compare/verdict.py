"""Which strategy to run on each link, why, and with what command."""

import math

from fourways import scripts
from fourways.compare.rows import ALONE, Row, memory_key
from fourways.flags import having, spelling
from fourways.plan.advice import MARGIN
from fourways.plan.markdown import code, plain, size

SPEED_TIE = 1.05
NOISY_TIE = 1.25  # if the spreads overlap
TOP1_TIE = 1.0  # points
LOSS_TIE = 0.02  # as a share
LEANER = 0.8  # of the memory, to be worth a mention


def to_run(row: Row) -> str:
    """The command, with each flag of the run that is not at its default."""
    result = row.results[0]
    defaults = vars(scripts.load(result["strategy"]).make_parser().parse_args([]))
    words = scripts.program(result["strategy"])
    for key, value in result["args"].items():
        if key not in having("comparison") and value != defaults.get(key, value) and value is not False:
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            words += [spelling(key)] + ([] if value is True else [text])
    return code(scripts.command(words, result["world_size"]))


def shortfall(row: Row, reference: Row) -> str:
    """By how much a row scored worse than the reference, if that is more than a tie."""
    if not math.isnan(gap := reference["top1"] - row["top1"]):
        return f"scored {gap:.1f} points less than {reference.name}" if gap > TOP1_TIE else ""
    loss, aim = row["loss"], reference["loss"]
    is_level = math.isnan(aim) or loss - aim <= LOSS_TIE * abs(aim)
    return "" if is_level else f"ended at a loss of {loss:.4g}, against {aim:.4g} for {reference.name}"


def as_fast(row: Row, other: Row) -> bool:
    tie = NOISY_TIE if row.spread[1] >= other.spread[0] else SPEED_TIE
    return tie * row.speed >= other.speed


def times(row: Row, other: Row) -> str:
    return f"{row.speed / other.speed:.2f} times as fast as {other.name}"


def recommend(rows: list[Row], where: str, memory: float | None) -> list[str]:
    """`rows` are one link's and one process's, the simplest first."""
    key = memory_key(rows)
    fitting = [row for row in rows if not memory or row[key] <= (1 - MARGIN) * memory]
    if not fitting:
        return [f"**{where}, nothing fits.** `--plan` finds leaner settings."]
    sound = [row for row in fitting if not shortfall(row, rows[0])] or fitting
    by_speed = sorted(sound, key=lambda row: -row.speed)
    best = next(row for row in sound if as_fast(row, by_speed[0]))
    tied = [row for row in by_speed if row is not best and as_fast(row, best)]
    slower = [row for row in by_speed if not as_fast(row, best)]

    reasons = [f"**{where}, run {best.name}.**"]
    if tied:
        reasons.append(
            f"It is level with {', '.join(row.name for row in tied)} within the spread, and simpler."
        )
    if slower:
        reasons.append(f"It is {times(best, slower[0])}.")
    for row in rows:
        if row not in sound:
            why = shortfall(row, rows[0]) if row in fitting else "does not fit"
            reasons.append(f"{row.name} is {times(row, best)}, and was dropped because it {why}.")
    lean = min(sound, key=lambda row: row[key])
    if lean[key] <= LEANER * best[key]:
        reasons.append(f"If memory is short, {lean.name} needs {size(lean[key])} a rank.")
    return [" ".join(reasons), to_run(best)]


def verdict(done: list[Row], memory: float | None) -> list[str]:
    """Paragraphs of Markdown, on the rows that have results."""
    parts = []
    for link in dict.fromkeys(row.link for row in done if row.name != ALONE):
        where = "With no limit on the link" if link == "none" else f"At {link}"
        parts += recommend([row for row in done if row.link == link or row.name == ALONE], where, memory)
    if done[0].results[0]["args"]["dataset"] == "fake":
        parts.append("The data is noise, so accuracy is not ranked.")
    notes = (note for row in done for result in row.results for note in result["notes"])
    return parts + [plain(note) for note in dict.fromkeys(notes)]
