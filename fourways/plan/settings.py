"""Try each strategy with other flags and on fewer cards, and rank the settings that result."""

import argparse
import math
from typing import NamedTuple

from fourways.checkpoints.trainee import STATISTICS
from fourways.plan import footprints, stages
from fourways.plan.footprints import Cards, Footprint
from fourways.plan.sizing import ModelSizes, with_overrides

MARGIN = 0.15  # the share of a device's memory that must stay free, for what the plan leaves out
ACCUMULATION = 0.02  # the share of a step that is lost each time that the micro-batches double
LATENCY = 0.002  # the seconds that a step loses at least, when there are several ranks
FEWEST_SAMPLES = 16  # in a micro-batch, for BatchNorm's statistics to be sound
EXCESS_STEP = 1.02  # among settings that do not fit, peaks within this factor count as equal
FOOTPRINTS = {
    "ddp": footprints.ddp,
    "oss": footprints.oss,
    "pipeline": stages.pipeline,
    "dgc": footprints.dgc,
}


class Cluster(NamedTuple):
    """The machines that the plan is for."""

    ranks: int  # of all the machines together
    machines: int
    memory: float | None  # of a device, in bytes
    bits_per_second: float  # between the machines
    tflops: float  # of a card

    @property
    def local_ranks(self) -> int:
        return self.ranks // self.machines


class Changes(NamedTuple):
    """The ways in which a setting changes the job's result, the gravest first."""

    compresses: bool
    starves_batch_norm: bool
    other_precision: bool


class Setting(NamedTuple):
    """Settings sort from the best: what fits, then what leaves the result as it is, then the quickest."""

    excess: int  # 0 if it fits, and else the logarithm of its peak to the base EXCESS_STEP
    changes: Changes
    seconds: float  # of a step
    strategy: str  # in alphabetical order, the simplest comes first
    flags: tuple[str, ...]  # to add to the job's
    cards: Cards
    network_seconds: float  # a part of `seconds`
    needs: Footprint

    @property
    def fits(self) -> bool:
        return self.excess == 0


class Refusal(NamedTuple):
    """Why a strategy has no setting for a number of ranks."""

    strategy: str
    ranks: int
    why: str


def search(
    sizes: ModelSizes, args_by_strategy: dict[str, argparse.Namespace], cluster: Cluster
) -> tuple[list[Setting], list[Refusal]]:
    """The settings for all the cards. Fewer may be quicker, so we try one machine and one card too."""
    settings: list[Setting] = []
    refusals = []
    for ranks in sorted({cluster.ranks, cluster.local_ranks, 1}, reverse=True):
        is_fewer = ranks < cluster.ranks
        if is_fewer and not settings:
            break
        cards = Cards(ranks, machines=math.ceil(ranks / cluster.local_ranks))
        for strategy, args in args_by_strategy.items():
            if is_fewer and ranks == 1 and strategy != "ddp":  # on one card, the others gain nothing
                continue
            try:
                settings += plain_and_best(sizes, strategy, args, cluster, cards)
            except ValueError as error:
                refusals.append(Refusal(strategy, ranks, str(error)))
    return settings, refusals


def plain_and_best(
    sizes: ModelSizes, strategy: str, args: argparse.Namespace, cluster: Cluster, cards: Cards
) -> list[Setting]:
    """At the job's precision and in bf16-weights: the plain job, and the best that more flags make of it."""
    precisions = [args.precision]
    if args.precision != "bf16-weights" and strategy != "dgc":  # which keeps float32 weights in any case
        precisions.append("bf16-weights")
    chosen = []
    for precision in precisions:
        settings = settings_at(precision, sizes, strategy, args, cluster, cards)
        if not settings:
            raise ValueError(f"--batch-size cannot feed {cards.ranks} ranks")
        plain = settings[0]
        best = min(settings)
        chosen.append(plain)
        if best != plain:
            chosen.append(best)
    return chosen


def settings_at(
    precision: str, sizes: ModelSizes, strategy: str, args: argparse.Namespace, cluster: Cluster, cards: Cards
) -> list[Setting]:
    """A strategy's settings at one precision, for each number of micro-batches that the batch can fill."""
    has_batch_norm = any(name.endswith(STATISTICS) for name, _ in sizes.model.whole.named_buffers())
    settings = []
    for micro_batches in micro_batch_counts(args):
        flags = []
        least_samples = 1  # that a replica needs
        if micro_batches != args.micro_batches:
            flags += ["--micro-batches", str(micro_batches)]
            least_samples = 2 * micro_batches if has_batch_norm else micro_batches
        if precision != args.precision:
            flags += ["--precision", precision]

        tried_args = with_overrides(args, precision=precision, micro_batches=micro_batches)
        for needs in FOOTPRINTS[strategy](sizes, tried_args, cards):
            samples = args.batch_size / needs.replicas
            if samples < least_samples:
                continue
            has_small_micro_batches = micro_batches > 1 and samples < micro_batches * FEWEST_SAMPLES
            changes = Changes(
                compresses=strategy == "dgc",
                starves_batch_norm=has_batch_norm and has_small_micro_batches,
                other_precision=precision != args.precision,
            )
            network = network_seconds(needs, cluster, cards)
            setting = Setting(
                excess=excess_of(needs, cluster),
                changes=changes,
                seconds=compute_seconds(needs, cluster, micro_batches) + network,
                strategy=strategy,
                flags=(*needs.flags, *flags),
                cards=cards,
                network_seconds=network,
                needs=needs,
            )
            settings.append(setting)
    return settings


def micro_batch_counts(args: argparse.Namespace) -> list[int]:
    """The job's own number of micro-batches, and its doublings up to the batch size."""
    counts = [args.micro_batches]
    while 2 * counts[-1] <= args.batch_size:
        counts.append(2 * counts[-1])
    return counts


def excess_of(needs: Footprint, cluster: Cluster) -> int:
    if cluster.memory is None or needs.peak <= (1 - MARGIN) * cluster.memory:
        return 0
    return round(math.log(needs.peak, EXCESS_STEP))


def compute_seconds(needs: Footprint, cluster: Cluster, micro_batches: int) -> float:
    slowdown = 1 + ACCUMULATION * math.log2(micro_batches)
    return needs.flops / cluster.tflops / 1e12 * slowdown


def network_seconds(needs: Footprint, cluster: Cluster, cards: Cards) -> float:
    seconds = 8 * needs.crossing / cluster.bits_per_second
    if cards.ranks > 1:
        seconds += LATENCY
    return seconds
