"""What the pipeline's worst rank holds at its peak, and what its ranks send, for each way to cut it."""

import argparse
import itertools
import math
from collections import Counter
from typing import NamedTuple

from fourways import scripts
from fourways.plan.footprints import Cards, Footprint, all_reduce_bytes
from fourways.plan.sizing import FLOAT32_BYTES, ModelSizes, Portion

RECOMPUTE_SLOWDOWN = 4 / 3  # backward costs two forwards, and recomputing adds one to those three


class Layout(NamedTuple):
    """One depth of the pipeline, with the schedule's figures for it."""

    stages: int
    replicas: int
    micro_batches: int  # fewer than --micro-batches, if a replica has fewer samples
    held: list[int]  # for each stage, the most micro-batches whose activations it holds at once


def pipeline(sizes: ModelSizes, args: argparse.Namespace, cards: Cards) -> list[Footprint]:
    """A footprint for each depth, with and without recomputation, cut to even out memory and then time."""
    if sizes.model.why_uncut:
        raise ValueError(sizes.model.why_uncut)
    layers = len(sizes.model.layers)
    layouts = [layout_of(args, cards.ranks, stages) for stages in depths(args, cards.ranks, layers)]
    recomputes = ["always"] if args.recompute == "always" else [args.recompute, "always"]

    footprints = []
    if given := given_balance(args):
        for recompute, layout in itertools.product(recomputes, layouts):
            balance = scripts.load("pipeline").check_balance(given, layout.stages, layers)
            footprints.append(worst_rank(sizes, args, cards, layout, balance, recompute))
        return footprints

    each_layer = {layout.stages: sizes.stages(args, [1] * layers, layout.replicas) for layout in layouts}
    for goal, recompute, layout in itertools.product(("memory", "time"), recomputes, layouts):
        if goal == "memory":
            costs = memory_costs(each_layer[layout.stages], layout, recompute)
        else:
            costs = time_costs(each_layer[layout.stages], layout)
        balance = scripts.load("pipeline").partition(costs)
        footprints.append(worst_rank(sizes, args, cards, layout, balance, recompute))
    return footprints


def given_balance(args: argparse.Namespace) -> list[int]:
    """The counts of layers in --balance. There are none if it is absent, or if it names a rule."""
    return args.balance if isinstance(args.balance, list) else []


def depths(args: argparse.Namespace, ranks: int, layers: int) -> list[int]:
    """The numbers of stages to try, the deepest first."""
    if args.stages:
        candidates = [args.stages]
    elif given := given_balance(args):
        candidates = [len(given)]
    else:
        fewest = min(ranks, 2)
        candidates = list(reversed(range(fewest, layers + 1)))
    possible = [stages for stages in candidates if ranks % stages == 0 and stages <= layers]
    if not possible:
        raise ValueError(f"the stages must divide {ranks} ranks, and be {layers} at most")
    return possible


def layout_of(args: argparse.Namespace, ranks: int, stages: int) -> Layout:
    script = scripts.load("pipeline")
    replicas = ranks // stages
    micro_batches = min(args.micro_batches, math.ceil(args.batch_size / replicas))
    schedule = script.SCHEDULES[args.schedule]
    held = [script.most_held(schedule(stage, stages, micro_batches)) for stage in range(stages)]
    return Layout(stages, replicas, micro_batches, held)


def memory_costs(layers: list[Portion], layout: Layout, recompute: str) -> list[list[float]]:
    """For each stage, the bytes that each layer would take there."""
    costs = []
    for held in layout.held:
        copies = held if recompute == "never" else 1
        costs.append(
            [layer.weights + layer.trainable + layer.state + copies * layer.kept for layer in layers]
        )
    return costs


def time_costs(layers: list[Portion], layout: Layout) -> list[list[float]]:
    """For each stage, the FLOPs of each layer."""
    return [[layer.flops for layer in layers] for _ in range(layout.stages)]


def worst_rank(
    sizes: ModelSizes,
    args: argparse.Namespace,
    cards: Cards,
    layout: Layout,
    balance: list[int],
    recompute: str,
) -> Footprint:
    """The memory of the fullest stage, with the traffic and the time of the whole pipeline."""
    parts = sizes.stages(args, balance, layout.replicas)
    stages = range(layout.stages)
    memories = [stage_memory(sizes, args, parts, stage, layout, recompute) for stage in stages]
    fullest = max(memories, key=lambda memory: memory.peak)

    sent_by_stage = [bytes_sent(args, parts, [stage], layout.replicas) for stage in stages]
    machines = stages_on_machines(cards, layout.stages)
    sent_by_machine = [bytes_sent(args, parts, machine, layout.replicas) for machine in machines]

    # A step lasts as long as this many micro-batches take in the slowest stage.
    slots: float = layout.micro_batches + layout.stages - 1
    if recompute != "never":
        slots *= RECOMPUTE_SLOWDOWN

    flags = ["--balance", ",".join(str(count) for count in balance)]
    if layout.replicas > 1:
        flags += ["--stages", str(layout.stages)]
    if recompute != args.recompute:
        flags += ["--recompute", recompute]
    return fullest._replace(
        sent=sum(sent_by_stage) / layout.stages,
        crossing=max(sent_by_machine),
        flops=slots * max(part.flops for part in parts),
        replicas=layout.replicas,
        flags=tuple(flags),
    )


def stage_memory(
    sizes: ModelSizes,
    args: argparse.Namespace,
    parts: list[Portion],
    stage: int,
    layout: Layout,
    recompute: str,
) -> Footprint:
    own = parts[stage]
    held = layout.held[stage]
    # Beside the micro-batch that runs, the stage holds those that wait for their backward, and its messages.
    waiting = held * own.inputs
    if recompute == "never":
        waiting += (held - 1) * own.kept
    sends_in_flight = min(args.micro_batches, scripts.load("pipeline").SENDS_IN_FLIGHT)
    waiting += sends_in_flight * (own.input_gradients + own.outputs) + own.result
    with_waiting = own._replace(activations=own.activations + waiting)

    averaged = averaged_bytes(parts, stage, layout.replicas)
    at_step = own.trainable + max(own.masters, averaged)
    gradients, activations = with_waiting.peak(own.accumulated, at_step)
    if stage == 0 or stage == layout.stages - 1:  # only these two load the batch
        activations += sizes.batch_bytes(args, layout.replicas)
    return Footprint(own.weights, gradients, own.state, activations)


def averaged_bytes(parts: list[Portion], stage: int, replicas: int) -> int:
    """The float32 gradients that a stage averages with its replicas, or with stages that share weights."""
    params = set(parts[stage].params)
    if replicas == 1:
        other_parts = parts[:stage] + parts[stage + 1 :]
        params &= {param for part in other_parts for param in part.params}
    return sum(FLOAT32_BYTES * param.numel() for param in params)


def stages_on_machines(cards: Cards, stages: int) -> list[list[int]]:
    """For each machine that has a part of the first replica, the stage of each of its ranks."""
    local_ranks = cards.ranks // cards.machines
    machines = []
    for first_rank in range(0, stages, local_ranks):
        machines.append([rank % stages for rank in range(first_rank, first_rank + local_ranks)])
    return machines


def bytes_sent(args: argparse.Namespace, parts: list[Portion], stages: list[int], replicas: int) -> float:
    """What some consecutive ranks, which hold these stages, send to all the other ranks in a step."""
    first = parts[stages[0]]
    last = parts[stages[-1]]
    messages = args.micro_batches * (first.input_gradients + last.outputs)

    stages_using = Counter(param for part in parts for param in part.params)
    copies_here = Counter(param for stage in stages for param in parts[stage].params)
    averaging = 0.0
    for param, here in copies_here.items():
        copies = replicas * stages_using[param]
        if here < copies:
            averaging += all_reduce_bytes(FLOAT32_BYTES * param.numel(), copies)
    return messages + averaging
