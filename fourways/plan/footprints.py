"""What a rank holds at its peak, and what it sends, under DDP, ZeRO-1 and DGC.

Each strategy has a function that returns the footprints of its settings. These three have one setting each.
"""

import argparse
import math
from typing import NamedTuple

import numpy as np
import torch

from fourways import scripts
from fourways.plan.sizing import (
    FLOAT32_BYTES,
    ModelSizes,
    Peak,
    Portion,
    Size,
    device_kind,
    states_per_weight,
    with_overrides,
)


class Cards(NamedTuple):
    """How many ranks a job has, and how many machines they are spread over."""

    ranks: int
    machines: int


class Footprint(NamedTuple):
    """A rank at its peak. Sizes are in bytes."""

    weights: float
    gradients: float  # with the copies that are made to send them or to step with them
    state: float
    activations: float
    sent: float = 0  # in a step
    crossing: float = 0  # what the busiest machine sends to the other machines in a step
    flops: float = 0  # in a step; idle time counts as if the rank computed
    replicas: int = 1
    flags: tuple[str, ...] = ()  # the script's own flags that make this setting
    compress_ratio: float = 1.0

    @property
    def peak(self) -> float:
        return self.weights + self.gradients + self.state + self.activations


def all_reduce_bytes(size: Size, ranks: int) -> Size:
    """The bytes that a rank sends. In a ring it sends all but one of `ranks` pieces, twice."""
    return 2 * size * (ranks - 1) / ranks


def replicated(
    sizes: ModelSizes,
    args: argparse.Namespace,
    cards: Cards,
    model: Portion,
    *,
    peak: Peak,
    state: float,
    sent: float,
) -> Footprint:
    """The footprint of a strategy in which each rank has the whole model."""
    return Footprint(
        weights=model.weights,
        gradients=peak.gradients,
        state=state,
        activations=peak.activations + sizes.batch_bytes(args, cards.ranks),
        sent=sent,
        crossing=sent if cards.machines > 1 else 0,  # a ring leaves each machine once
        flops=model.flops * args.micro_batches,
        replicas=cards.ranks,
    )


def ddp(sizes: ModelSizes, args: argparse.Namespace, cards: Cards) -> list[Footprint]:
    model = sizes.whole(args, cards.ranks)
    bucket_bytes = scripts.load("ddp").BUCKET_BYTES[device_kind(args)]
    being_packed = np.minimum(model.complete / 2, bucket_bytes)
    at_step = model.trainable + model.masters  # the masters' gradients take as much as they do
    peak = model.peak(model.accumulated + being_packed, at_step)
    sent = all_reduce_bytes(model.trainable, cards.ranks)
    return [replicated(sizes, args, cards, model, peak=peak, state=model.state, sent=sent)]


def oss(sizes: ModelSizes, args: argparse.Namespace, cards: Cards) -> list[Footprint]:
    ranks = cards.ranks
    model = sizes.whole(args, ranks)
    widening = 2 if model.masters else 1  # the masters' gradients are in float32
    being_reduced = np.minimum(model.complete, scripts.load("oss").BYTES_IN_FLIGHT)
    in_flight = all_reduce_bytes(being_reduced, ranks)  # the shards that a rank sends and receives
    # A rank frees each complete gradient, and keeps only the sum of its own shard.
    freed = model.complete * (1 - widening / ranks)
    at_step = model.trainable * widening / ranks
    peak = model.peak(model.accumulated + in_flight - freed, at_step)
    sent = all_reduce_bytes(model.trainable, ranks)
    footprint = replicated(sizes, args, cards, model, peak=peak, state=model.state / ranks, sent=sent)
    if device_kind(args) == "cpu" and cards.machines > 1:
        # There is no ring here: each rank of a machine sends its share to each rank elsewhere.
        local_ranks = ranks / cards.machines
        pairs = local_ranks * (ranks - local_ranks)
        footprint = footprint._replace(crossing=sent * (pairs / (ranks - 1)))
    return [footprint]


def dgc(sizes: ModelSizes, args: argparse.Namespace, cards: Cards) -> list[Footprint]:
    if args.optimizer == "rmsprop":
        raise ValueError("it has no rule for rmsprop")
    script = scripts.load("dgc")
    args = with_overrides(args)  # a copy, as the script fills in its defaults in place
    script.fill_defaults(args, sizes.loader.total_steps)
    ranks = cards.ranks
    model = sizes.whole(args, ranks, float32_weights=True)

    lengths = [
        param.numel()
        for param in model.params
        if script.is_compressed(param, args.compress_ratio, args.dense_below)
    ]
    entries = sum(lengths)
    compressed = FLOAT32_BYTES * entries
    uncompressed = model.trainable - compressed
    states_per_entry = 3 if args.optimizer == "sgd" else 2
    zero_gradient = FLOAT32_BYTES * max(lengths, default=0) if args.optimizer == "sgd" else 0
    state = compressed * states_per_entry + uncompressed * max(1, states_per_weight(args)) + zero_gradient

    largest_ratio = args.compress_ratio
    if args.compress_warmup_epochs:  # the first phase of a warm-up selects the most
        largest_ratio = args.compress_ratio ** (1 / (script.WARMUP_PHASES + 1))
    # While the step selects and gathers, each selected entry exists as several indices and values.
    scratch_per_entry = 1 + min(largest_ratio * (30 + 8 * ranks), 12)
    at_step = model.trainable + uncompressed + entries * scratch_per_entry
    peak = model.peak(model.accumulated, at_step)

    # Each peer gets the sparse message, unless a dense one is smaller.
    selected = sum(math.ceil(length * args.compress_ratio) for length in lengths)
    indices = torch.empty(selected, dtype=torch.int64, device="meta")
    form = script.Format(entries, selected, args.value_bits, torch.float32)
    sparse = script.encode(indices, indices.float(), form).nbytes * (ranks - 1)
    sent = min(sparse, all_reduce_bytes(compressed, ranks)) + all_reduce_bytes(uncompressed, ranks)
    footprint = replicated(sizes, args, cards, model, peak=peak, state=state, sent=sent)
    return [footprint._replace(compress_ratio=args.compress_ratio)]
