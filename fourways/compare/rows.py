"""Read run folders into the rows of a comparison."""

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from fourways.errors import UserError
from fourways.flags import make_parser, spelling
from fourways.scripts import STRATEGIES
from fourways.settings import JOB, REPEAT

ALONE = "one-process"
ONE_MACHINE = "one-machine"  # DDP on machine 0, which takes the place of one process in a cluster
NETWORK = "network"  # the link between real machines
# The default job runs on a slow link too, in this folder. A link changes no result, so a few steps do.
TIMED = "slow-link"
SLOW_LINK = "200mbit"
PREFIXES = {"k": 1e3, "m": 1e6, "g": 1e9}

Result = dict[str, Any]  # a run's result.json, to which we add "top1", "loss" and "is_trial"


class Spread(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Row:
    """The repeats of one strategy on one link at one world size. A row without results says why."""

    name: str
    link: str
    results: list[Result] = field(default_factory=list)
    why: str = ""
    failed: bool = False

    def median(self, key: str) -> float:
        """The median over the repeats of one figure of the results."""
        return statistics.median(result[key] for result in self.results)

    @property
    def is_alone(self) -> bool:
        return self.name in (ALONE, ONE_MACHINE)

    @property
    def top1(self) -> float:
        """The validation accuracy, or NaN where it means nothing."""
        return self.median("top1")

    @property
    def loss(self) -> float:
        """The validation loss, or NaN where it means nothing."""
        return self.median("loss")

    @property
    def is_trial(self) -> bool:
        """Whether --max-steps ended the run."""
        return self.results[0]["is_trial"]

    @property
    def speed(self) -> float:
        return self.median("samples_per_second")

    @property
    def spread(self) -> Spread:
        """The range of the speed over the repeats, or for one run the quartiles of its steps."""
        if len(self.results) == 1:
            return Spread(*self.results[0]["samples_per_second_quartiles"])
        speeds = [result["samples_per_second"] for result in self.results]
        return Spread(min(speeds), max(speeds))


def read(folders: list[Path]) -> list[Row]:
    """The rows of all the runs under these folders, in the report's order. They must be of one job."""
    rows: dict[tuple[object, ...], Row] = {}
    for path in outcome_files(folders):
        try:
            row = read_run(path)
            key = row_key(row, path)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"cannot read {path} ({error!r}): remove it, or update fourways") from None
        if key in rows:
            row = replace(row, results=rows[key].results + row.results)
        rows[key] = row
    require_one_job(list(rows.values()))

    ordered = sorted(rows.values(), key=place_in_report)
    timed_folder = folders[0] / TIMED
    if not timed_folder.exists():
        return ordered
    strategy_rows = [row for row in ordered if row.results and not row.is_alone]
    return ordered + [on_slow_link(row, timed_folder) for row in strategy_rows]


def outcome_files(folders: list[Path]) -> list[Path]:
    """Each run's result.json or absent.json, but for the short runs on the slow link."""
    paths = []
    for folder in folders:
        found = sorted([*folder.rglob("result.json"), *folder.rglob("absent.json")])
        if not found:
            raise UserError(f"{folder} holds no result.json: give the --out of a run or a comparison")
        paths += [path for path in found if path.parent.parent.name != TIMED]
    return paths


def read_run(path: Path) -> Row:
    """The row of one run alone."""
    content = json.loads(path.read_text())
    if path.name == "absent.json":
        return Row(**content)
    if content["format"] != 1:
        raise ValueError(f"format {content['format']}")
    name = content["strategy"]
    # Under --nproc 1, DDP's own run has one rank too. Its folder tells it from the run in one process.
    if content["world_size"] == 1 and name == "ddp" and path.parent.name != "ddp":
        name = ALONE
    if path.parent.name == ONE_MACHINE:
        name = ONE_MACHINE
    link = content["environment"]["link"]
    if not content["samples_per_second"]:
        return Row(name, link, why=f"{path.parent} timed no step")
    scores = {"top1": score_of(content, "top1"), "loss": score_of(content, "loss")}
    is_trial = content["steps"] == content["args"]["max_steps"]
    return Row(name, link, [content | scores | {"is_trial": is_trial}])


def score_of(result: Result, key: str) -> float:
    """A figure of the validation. It is NaN if the run has none, or if the data is noise."""
    if result["args"]["dataset"] == "fake" or not result["validation"]:
        return math.nan
    score = result["validation"].get(key)
    return math.nan if score is None else score


def row_key(row: Row, path: Path) -> tuple[object, ...]:
    """Runs with equal keys are repeats, and share a row."""
    if row.results:
        return row.name, row.link, row.results[0]["world_size"]
    if path.name == "absent.json":
        return row.name, row.link
    return (path,)  # each run that timed no step has its own row


def place_in_report(row: Row) -> tuple[bool, float, int]:
    """One process comes first. Then come the links from the fastest, with the simplest strategy first."""
    complexity = STRATEGIES.index(row.name) if row.name in STRATEGIES else len(STRATEGIES)
    return not row.is_alone, -bits_per_second(row.link), complexity


def on_slow_link(row: Row, timed_folder: Path) -> Row:
    """The row's scores with the times of its short run. If it has none, we add the time of its bytes."""
    result = row.results[0]
    path = timed_folder / row.name / "result.json"
    if path.exists():
        timed = json.loads(path.read_text())
        return Row(row.name, SLOW_LINK, [result | timed | {"args": result["args"]}])
    sending_seconds = 8 * row.median("bytes_sent_per_step") / bits_per_second(SLOW_LINK)
    speed = result["args"]["batch_size"] / (row.median("step_seconds") + sending_seconds)
    estimate = {
        "samples_per_second": speed,
        "samples_per_second_quartiles": [speed, speed],
        "wait_seconds": math.nan,
    }
    return Row(row.name, f"{SLOW_LINK}, estimated", [result | estimate])


def bits_per_second(link: str) -> float:
    """The rate of a link that is spelt as tc spells it, such as 2.5gbit."""
    if link in ("none", NETWORK):
        return math.inf
    rate = link.removesuffix("bit")
    return float(rate[:-1]) * PREFIXES[rate[-1]]


def memory_key(rows: list[Row]) -> str:
    """The best measure of memory that all these runs have. Some have only that of the whole process."""
    all_counted_tensors = all(result.get("peak_tensor_bytes") for row in rows for result in row.results)
    return "peak_tensor_bytes" if all_counted_tensors else "peak_memory_bytes"


def first_result(rows: Iterable[Row]) -> Result:
    for row in rows:
        if row.results:
            return row.results[0]
    raise UserError("none of those runs finished, so there is nothing to compare")


def require_one_job(rows: list[Row]) -> None:
    for row in rows:
        for result in row.results:
            require_same_job(first_result(rows)["args"], result["args"], "one of the runs")
            require_same_run(row.results[0]["args"], result["args"], "one of the repeats")


def require_same_job(args: dict[str, Any], other_args: dict[str, Any], subject: str) -> None:
    """Refuse two runs that trained different things. Their strategies may differ."""
    parser, _ = make_parser("", "")
    defaults = vars(parser.parse_args([]))  # for flags that a result does not have
    require_equal_flags(defaults | args, defaults | other_args, list(JOB), subject)


def require_same_run(args: dict[str, Any], other_args: dict[str, Any], subject: str) -> None:
    """Refuse two runs of one strategy that differ in more than repeats may."""
    common_keys = args.keys() & other_args.keys()
    require_equal_flags(args, other_args, sorted(common_keys - set(REPEAT)), subject)


def require_equal_flags(
    args: dict[str, Any], other_args: dict[str, Any], keys: Iterable[str], subject: str
) -> None:
    """For pictures, text or tokens, --data-dir is the data, so it must name the same place too."""
    if args["dataset"] in ("folder", "text", "tokens") and data_folder(args) != data_folder(other_args):
        keys = [*keys, "data_dir"]
    for key in keys:
        if args.get(key) != other_args.get(key):
            raise UserError(
                f"{subject} is of another job ({spelling(key)} {args.get(key)} against "
                f"{other_args.get(key)}): compare like with like"
            )


def data_folder(args: dict[str, Any]) -> Path:
    return Path(args["data_dir"]).expanduser().resolve()
