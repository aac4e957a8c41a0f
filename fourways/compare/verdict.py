"""Which strategy to run on each link, why, and with what command."""

import math

from fourways import scripts
from fourways.compare.rows import NETWORK, Row, memory_key
from fourways.flags import spelling
from fourways.plan.markdown import code, plain, size
from fourways.plan.settings import MARGIN
from fourways.settings import COMPARISON

SPEED_TIE = 1.05  # speeds within this factor are level
NOISY_TIE = 1.25  # and so are those within this factor, if their spreads overlap
TOP1_TIE = 1.0  # in points
LOSS_TIE = 0.02  # as a share of the loss
LEANER = 0.8  # a strategy that needs at most this share of the best one's memory gets a mention
WHERE = {"none": "With no limit on the link", NETWORK: "On this network"}
TRIAL = (
    "This was a trial, which --max-steps cut short. It judges speed and memory, but cannot judge quality, "
    "and DGC changes the result. The command above runs the whole job."
)


def verdict(rows: list[Row], memory: float | None) -> list[str]:
    """Paragraphs of Markdown. Every row must have results."""
    paragraphs = []
    links = dict.fromkeys(row.link for row in rows if not row.is_alone)
    for link in links:
        where = WHERE.get(link, f"At {link}")
        candidates = [row for row in rows if row.link == link or row.is_alone]
        paragraphs += recommend(candidates, where, memory)
    if rows[0].results[0]["args"]["dataset"] == "fake":
        paragraphs.append("The data is noise, so accuracy is not ranked.")
    elif any(row.is_trial for row in rows):
        paragraphs.append(TRIAL)
    return paragraphs + [plain(note) for note in distinct_notes(rows)]


def distinct_notes(rows: list[Row]) -> list[str]:
    notes = []
    for row in rows:
        for result in row.results:
            notes += result["notes"]
    return list(dict.fromkeys(notes))


def recommend(rows: list[Row], where: str, memory: float | None) -> list[str]:
    """Choose the simplest row that fits, scores as well as the first, and is as fast as any other that does.

    `rows` has one process and the strategies on one link, the simplest first.
    """
    peak = memory_key(rows)
    usable_memory = math.inf if memory is None else (1 - MARGIN) * memory
    fitting = [row for row in rows if row.median(peak) <= usable_memory]
    if not fitting:
        return [f"**{where}, nothing fits.** `--plan` finds leaner settings."]
    reference = rows[0]
    eligible = [row for row in fitting if not shortfall(row, reference)]
    if not eligible:
        eligible = fitting
    by_speed = sorted(eligible, key=lambda row: row.speed, reverse=True)
    best = next(row for row in eligible if is_as_fast(row, by_speed[0]))

    sentences = [f"**{where}, run {best.name}.**", *compare_speeds(best, by_speed)]
    for row in rows:
        if row not in eligible:
            why = shortfall(row, reference) if row in fitting else "does not fit"
            sentences.append(f"{row.name} is {times_as_fast(row, best)}, and was dropped because it {why}.")
    leanest = min(eligible, key=lambda row: row.median(peak))
    if leanest.median(peak) <= LEANER * best.median(peak):
        sentences.append(f"If memory is short, {leanest.name} needs {size(leanest.median(peak))} a rank.")
    if best.link == NETWORK:
        sentences.append("Start this on each machine, with its own `--node-rank`.")
    return [" ".join(sentences), command_for(best)]


def compare_speeds(best: Row, by_speed: list[Row]) -> list[str]:
    """Sentences on the rows that are level with the best, and on the fastest of those that are not."""
    level = [row.name for row in by_speed if row is not best and is_as_fast(row, best)]
    slower = [row for row in by_speed if not is_as_fast(row, best)]
    sentences = []
    if level:
        sentences.append(f"It is level with {', '.join(level)} within the spread, and simpler.")
    if slower:
        sentences.append(f"It is {times_as_fast(best, slower[0])}.")
    return sentences


def shortfall(row: Row, reference: Row) -> str | None:
    """Say by how much a row scored worse than the reference, unless the two are level."""
    if row.is_trial:  # DGC's ratio is set for the whole run, so it lags in the first steps
        return None
    gap = reference.top1 - row.top1
    if not math.isnan(gap):  # both have an accuracy
        if gap > TOP1_TIE:
            return f"scored {gap:.1f} points less than {reference.name}"
        return None
    if math.isnan(reference.loss) or row.loss - reference.loss <= LOSS_TIE * abs(reference.loss):
        return None
    return f"ended at a loss of {row.loss:.4g}, against {reference.loss:.4g} for {reference.name}"


def is_as_fast(row: Row, other: Row) -> bool:
    spreads_overlap = row.spread.high >= other.spread.low
    tie = NOISY_TIE if spreads_overlap else SPEED_TIE
    return tie * row.speed >= other.speed


def times_as_fast(row: Row, other: Row) -> str:
    return f"{row.speed / other.speed:.2f} times as fast as {other.name}"


def command_for(row: Row) -> str:
    """The command that repeats a row's run, with each flag that was not at its default."""
    result = row.results[0]
    defaults = vars(scripts.load(result["strategy"]).make_parser().parse_args([]))
    words = scripts.program(result["strategy"])
    for key, value in result["args"].items():
        if key in COMPARISON or key not in defaults:
            continue
        if value != defaults[key]:
            words += flag_words(key, value)
    environment = result["environment"]
    machines = environment.get("machines", 1)
    return code(scripts.command(words, result["world_size"], machines, environment.get("master_addr")))


def flag_words(key: str, value: object) -> list[str]:
    if value is False:
        return []
    if value is True:
        return [spelling(key)]
    if isinstance(value, list):
        return [spelling(key), ",".join(str(item) for item in value)]
    return [spelling(key), str(value)]
