"""`--baseline`: find where a comparison is worse than an earlier one."""

import math
from typing import NamedTuple

from fourways.compare.rows import Row, memory_key, require_same_run
from fourways.errors import UserError
from fourways.plan.markdown import size

MEMORY_MARGIN = 1.05
LOSS_MARGIN = 0.01  # as a share of the loss
ACCURACY_MARGIN = 0.2  # in points, as GPU kernels do not repeat exactly


class Conditions(NamedTuple):
    """A row is compared with the baseline's row that has the same conditions."""

    name: str
    link: str
    ranks: float
    device: str
    threads: int


def conditions_of(row: Row) -> Conditions:
    environment = row.results[0]["environment"]
    ranks = row.median("world_size")
    return Conditions(row.name, row.link, ranks, environment["device"], environment["threads"])


def regressions(rows: list[Row], baseline: list[Row]) -> list[str]:
    """A sentence for each way in which a row is worse than the baseline's."""
    old_rows = {conditions_of(row): row for row in baseline if row.results}
    matched = [row for row in rows if row.results and conditions_of(row) in old_rows]
    if all(row.is_alone for row in matched):
        raise UserError(
            "--baseline is of another job: none of its runs has this strategy, link, --nproc, device "
            "and --threads"
        )
    sentences = []
    for new in matched:
        old = old_rows[conditions_of(new)]
        require_same_run(old.results[0]["args"], new.results[0]["args"], "--baseline")
        for complaint in complaints(old, new):
            sentences.append(f"{new.name}, link {new.link}: {complaint}.")
    return sentences


def complaints(old: Row, new: Row) -> list[str]:
    found = []
    if new.spread.high < old.spread.low:
        found.append(f"speed fell from {old.speed:,.1f} to {new.speed:,.1f} samples/s")
    memory = memory_key([old, new])
    if new.median(memory) > MEMORY_MARGIN * old.median(memory):
        found.append(f"memory grew from {size(old.median(memory))} to {size(new.median(memory))}")
    if old.top1 - new.top1 > ACCURACY_MARGIN:
        found.append(f"top-1 dropped from {old.top1:.2f}% to {new.top1:.2f}%")
    if math.isnan(new.top1) and new.loss - old.loss > LOSS_MARGIN * abs(old.loss):
        found.append(f"the loss rose from {old.loss:.4f} to {new.loss:.4f}")
    return found
