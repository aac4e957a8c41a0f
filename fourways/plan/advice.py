"""`run_all.sh --plan`: what each strategy needs on the worst rank, and the command to run."""

import argparse
import itertools
import math
import shlex
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from torch import Tensor

from fourways import scripts
from fourways.checkpoints.trainee import STATISTICS
from fourways.data.loader import Loader
from fourways.errors import UserError, first_line
from fourways.files import mark_as_output, to_json, write_text
from fourways.flags import parse
from fourways.job.launch import join_group
from fourways.nested import tensors
from fourways.plan.footprints import Footprint, Sizes
from fourways.plan.markdown import code, plain, size, table
from fourways.plan.sizing import size_of
from fourways.world import CPU, World

MARGIN = 0.15  # of a device's memory, for what the plan leaves out
ACCUMULATION = 0.02  # of a step, is lost each time that the micro-batches double
LATENCY = 0.002  # seconds; the least that it costs a step to have several ranks
FEWEST_SAMPLES = 16  # in a micro-batch, for BatchNorm's statistics to be sound
MUCH_FASTER = 1.5
CHANGES = ("DGC compresses the updates", "its micro-batches starve BatchNorm", "it has another precision")
HEADINGS = (
    "strategy,ranks,flags,weights,optimizer,gradients and activations,peak,between machines,compute,network"
)
ABOUT = (
    "{args.model} ({parameters:,} parameters), batch {args.batch_size}, {args.optimizer}, {args.precision}. "
    "A batch is sized as if it held the longest and the shortest of the {sizes.samples_read:,} that were "
    "read, of {loader.samples:,} samples. The longest has the shape {shape}. Each row is the worst rank, at "
    "its peak."
)
LEFT_OUT = (
    "A machine needs up to {host} of host memory for the model, and about 1 GB more a rank. At the job's own "
    "--precision, the run's folder needs up to {disk} of disk.\n\n"
    "The memory is that of tensors. It leaves out a device's context, fragmentation, workspace and the "
    "backend's buffers, so a setting fits if it leaves 15% free. The seconds are estimates. Compute is the "
    "matrix products at {cluster.tflops:g} TFLOP/s a card (--tflops) and the idle time, whatever the "
    "precision. Network is the traffic between machines, as if none of it overlapped. Settings that change "
    "the result come last."
)
RECORDED = (  # plan.json's names for the first fields of a Footprint
    "weight_bytes gradient_bytes optimizer_state_bytes activation_bytes bytes_sent_per_step "
    "bytes_between_machines"
)


class Setting(NamedTuple):
    """Settings sort from the best: what fits, then what leaves the result as it is, then the quickest."""

    excess: int  # 0 if it fits, and else its peak, in steps of 2%
    changes: tuple[bool, ...]  # which of CHANGES apply
    seconds: float
    strategy: str  # by its name, which puts the simplest first
    flags: tuple[str, ...]  # to add to the job's
    ranks: int
    machines: int
    network: float  # of the seconds
    needs: Footprint


def settings(
    sizes: Sizes, name: str, args: argparse.Namespace, cluster: argparse.Namespace, ranks: int
) -> Iterator[Setting]:
    """At the given precision and in bf16: the plain job, and the best that more flags can make of it."""
    has_norms = any(key.endswith(STATISTICS) for key, _ in sizes.whole.named_buffers())
    sizes.machines = math.ceil(ranks * cluster.nnodes / cluster.nproc)
    for precision in dict.fromkeys([args.precision, "bf16-weights"]):
        rows = []
        other = precision != args.precision
        for doublings in range(max(1, args.batch_size // args.micro_batches).bit_length()):
            count = args.micro_batches << doublings
            sizes.args = argparse.Namespace(**vars(args) | {"precision": precision, "micro_batches": count})
            flags = ["--micro-batches", str(count)] if doublings else []
            flags += ["--precision", precision] if other else []
            for needs in getattr(sizes, name)(ranks):
                if args.batch_size < needs.replicas * (count * (1 + has_norms) if doublings else 1):
                    continue
                starved = (
                    has_norms and count > 1 and args.batch_size < needs.replicas * count * FEWEST_SAMPLES
                )
                network = 8 * needs.crossing / cluster.bits_per_second + LATENCY * (ranks > 1)
                compute = needs.flops / cluster.tflops / 1e12 * (1 + ACCUMULATION * math.log2(count))
                fits = needs.peak <= (1 - MARGIN) * (cluster.memory or math.inf)
                order = 0 if fits else round(math.log(needs.peak, 1.02)), (name == "dgc", starved, other)
                rows.append(
                    Setting(
                        *order,
                        compute + network,
                        name,
                        (*needs.flags, *flags),
                        ranks,
                        sizes.machines,
                        network,
                        needs,
                    )
                )
        if not rows:
            raise ValueError(f"--batch-size cannot feed {ranks} ranks")
        yield from dict.fromkeys([rows[0], min(rows)])


def describe(row: Setting) -> str:
    return shlex.join([row.strategy, *row.flags]) + (
        f" on {row.ranks} cards" if row.ranks > 1 else " on one card"
    )


def changes_of(row: Setting) -> str:
    return " and ".join(itertools.compress(CHANGES, row.changes))


def answer(rows: list[Setting], memory: float | None, flags: dict[str, list[str]]) -> list[str]:
    best = min(rows)
    if best.excess:
        return [
            f"**Nothing fits.** The leanest is {describe(best)}, which needs devices of "
            f"{size(best.needs.peak / (1 - MARGIN))}. More ranks shrink the weights and the optimizer's "
            "state. Shorter samples and activation checkpointing shrink the activations."
        ]
    text = f"**Run {describe(best)}.**"
    if not memory:
        text += " Add `--memory 24GB`, say, to see if that fits."
    if any(best.changes):
        text += f" That changes the result, as {changes_of(best)}, but nothing else fits."
    fastest = min(rows, key=lambda row: (row.excess, row.seconds))
    if (gain := best.seconds / fastest.seconds) > MUCH_FASTER:
        text += f" {describe(fastest)} could be {gain:.1f} times as fast, but {changes_of(fastest)}."
    words = [*scripts.program(best.strategy), *flags[best.strategy], *best.flags]
    return [text, code(scripts.command(words, best.ranks, best.machines))]


def write(flags: dict[str, list[str]], cluster: argparse.Namespace) -> None:
    """Print the plan, and save plan.json and plan.md. `flags` has each script's, and `cluster` ours."""
    parsed = {name: parse(scripts.load(name).make_parser(), flags[name]) for name in flags}
    args = next(iter(parsed.values()))
    rows: list[Setting] = []
    remarks = []
    with ExitStack() as cleanup:
        join_group(argparse.Namespace(**vars(args) | {"device": "cpu", "backend": "gloo"}), cleanup)
        loader = Loader(args, world := World(args, CPU, cleanup), {})
        try:
            sizes = Sizes(args, world, loader)
            model = sizes.model(cluster.nproc)
        except RuntimeError as error:
            raise UserError(
                f"--model cannot run on shapes alone ({first_line(error)}): "
                "measure it with --max-steps 2, and no --plan"
            ) from None
        # Fewer cards may be quicker: those of one machine, or one alone.
        local = cluster.nproc // cluster.nnodes
        for ranks, name in itertools.product(dict.fromkeys([cluster.nproc, local, 1]), flags):
            try:
                if ranks == cluster.nproc or (rows and (ranks > 1 or name == "ddp")):
                    rows += settings(sizes, name, parsed[name], cluster, ranks)
            except ValueError as error:
                remarks.append(f"{name} does not apply at {ranks} ranks: {plain(error)}.")
    if not rows:
        raise UserError(" ".join(remarks))

    cells = [HEADINGS.split(",")]
    for row in sorted({(row.strategy, row.ranks): row for row in sorted(rows, reverse=True)}.values()):
        needs = row.needs
        amounts = needs.weights, needs.state, needs.gradients + needs.activations, needs.peak, needs.crossing
        seconds = (
            ["does not fit", ""]
            if row.excess
            else map("{:.3f} s".format, [row.seconds - row.network, row.network])
        )
        cells.append([row.strategy, str(row.ranks), " ".join(row.flags), *map(size, amounts), *seconds])
    facts = locals() | {
        "parameters": sum(map(Tensor.numel, sizes.built)),
        "shape": (1, *tensors(sizes.sample)[0].shape[1:]),
        "host": size(size_of(sizes.built) * (1 if sizes.builder.is_pretrained else local)),
        "disk": size(5 * (model.trainable + model.state) + 4 * model.weights),
    }
    parts = ["# Plan", *answer(rows, cluster.memory, flags), plain(ABOUT.format_map(facts)), table(cells)]
    text = "\n\n".join([*parts, LEFT_OUT.format_map(facts), *remarks])
    records = [
        {
            "strategy": row.strategy,
            "flags": row.flags,
            "ranks": row.ranks,
            "peak_bytes": round(row.needs.peak),
        }
        | dict(zip(RECORDED.split(), map(round, row.needs), strict=False))  # type: ignore[arg-type]
        | {"step_seconds": row.seconds, "fits": cluster.memory and not row.excess}
        for row in rows
    ]
    plan = {
        "format": 1,
        "world_size": cluster.nproc,
        "memory_bytes": cluster.memory,
        "margin": MARGIN,
        "rows": records,
    }
    mark_as_output(cluster.out)
    write_text(cluster.out / "plan.json", to_json(plan, indent=1))
    write_text(cluster.out / "plan.md", text + "\n")
    print(f"{text}\n\nplan: {cluster.out}/plan.json")
