"""`run_all.sh --plan`: what each strategy needs on the worst rank, and the command to run."""

import argparse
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
from fourways.files import to_json, write_text
from fourways.flags import parse
from fourways.job.launch import join_group
from fourways.nested import tensors
from fourways.plan.footprints import Footprint, Sizes
from fourways.plan.markdown import code, command, plain, size, table
from fourways.plan.sizing import size_of
from fourways.world import CPU, World

MARGIN = 0.15  # of a device's memory, for what the plan leaves out
ACCUMULATION = 0.02  # of a step, is lost each time that the micro-batches double
LEFT_OUT = (
    "The memory is that of tensors, as the CPU's kernels make them. It leaves out a device's context, "
    "fragmentation, workspace and the backend's buffers, so a setting fits if it leaves {:.0%} free. The "
    "seconds are an estimate from matrix products at {:g} TFLOP/s a card (--tflops), idle time, and the "
    "traffic between machines. They ignore the precision, although most cards are several times as fast "
    "with --precision bf16. DGC and another precision change the result, so their rows come last."
)
HEADINGS = (
    "strategy,flags,weights,optimizer,gradients and activations,peak,between machines,estimated seconds"
)
RECORDED = (  # plan.json's names for the first fields of a Footprint
    "weight_bytes gradient_bytes optimizer_state_bytes activation_bytes bytes_sent_per_step "
    "bytes_between_machines"
)


class Setting(NamedTuple):
    """Settings sort from the best. DGC and another precision change the result, so they come last."""

    is_dgc: bool
    other_precision: bool
    seconds: float
    strategy: str  # by its name, which puts the simplest first
    flags: list[str]  # to add to the job's
    needs: Footprint
    fits: bool


def settings(
    sizes: Sizes, name: str, args: argparse.Namespace, cluster: argparse.Namespace
) -> Iterator[Setting]:
    """At the given precision and in bf16: the plain job, and the quickest that fits or else the leanest."""
    fewest_rows = 2 if any(name.endswith(STATISTICS) for name, _ in sizes.whole.named_buffers()) else 1
    for precision in dict.fromkeys([args.precision, "bf16-weights"]):
        rows = []
        other = precision != args.precision
        for doublings in range(max(1, args.batch_size // args.micro_batches).bit_length()):
            count = args.micro_batches << doublings
            sizes.args = argparse.Namespace(**vars(args) | {"precision": precision, "micro_batches": count})
            flags = ["--micro-batches", str(count)] if doublings else []
            flags += ["--precision", precision] if other else []
            for needs in getattr(sizes, name)(cluster.nproc):
                if args.batch_size < needs.replicas * (count * fewest_rows if doublings else 1):
                    continue
                compute = needs.flops / cluster.tflops / 1e12 * (1 + ACCUMULATION * math.log2(count))
                seconds = compute + 8 * needs.crossing / cluster.bits_per_second
                fits = needs.peak <= (1 - MARGIN) * (cluster.memory or math.inf)
                rows.append(Setting(name == "dgc", other, seconds, name, [*needs.flags, *flags], needs, fits))
        if not rows:
            raise ValueError(f"--batch-size {args.batch_size} cannot feed {cluster.nproc} ranks")
        leanest = min(rows, key=lambda row: round(math.log(row.needs.peak, 1.02)))
        best = min((row for row in rows if row.fits), default=leanest)
        yield from [rows[0]] if best is rows[0] else [rows[0], best]


def answer(best: Setting, cluster: argparse.Namespace, flags: list[str]) -> list[str]:
    if not cluster.memory:
        return ["Add `--memory 24GB`, say, to see what fits."]
    if not best.fits:
        leanest = shlex.join([best.strategy, *best.flags])
        return [
            f"**Nothing fits in {size(cluster.memory)}.** The leanest is `{leanest}`, which needs devices of "
            f"{size(best.needs.peak / (1 - MARGIN))}. More ranks shrink the weights and the optimizer's "
            "state. Shorter samples and activation checkpointing shrink the activations."
        ]
    text = f"**Run {best.strategy}.** It fits, with {size(best.needs.peak)} of tensors a rank."
    if best.other_precision:
        text += " Nothing fits at the job's own --precision."
    if cluster.nnodes > 1:
        text += " On each machine, with the first one's name for FIRST_HOST:"
    return [text, code(command(best.strategy, cluster.nproc, [*flags, *best.flags], cluster.nnodes))]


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
            world.announce("planning")
            model = sizes.model(cluster.nproc)
        except RuntimeError as error:
            remedy = "measure it with --max-steps 2, and no --plan"
            raise UserError(
                f"--model {args.model} cannot run on shapes alone ({first_line(error)}): {remedy}"
            ) from None
        sizes.machines = cluster.nnodes
        for name in flags:
            try:
                rows += settings(sizes, name, parsed[name], cluster)
            except ValueError as error:
                remarks.append(f"{name} does not apply: {plain(error)}.")
    if not rows:
        raise UserError(" ".join(remarks))

    # The table has what fits, the best first, and then each strategy's nearest miss.
    misses = {row.strategy: row for row in sorted(rows, key=lambda row: -row.needs.peak) if not row.fits}
    shown = sorted(row for row in rows if row.fits) + sorted(misses.values(), key=lambda row: row.needs.peak)
    cells = [HEADINGS.split(",")]
    for row in shown:
        needs = row.needs
        amounts = needs.weights, needs.state, needs.gradients + needs.activations, needs.peak, needs.crossing
        seconds = f"{row.seconds:.3g}" if row.fits else "does not fit"
        cells.append([row.strategy, " ".join(row.flags), *map(size, amounts), seconds])
    host = size_of(sizes.built) * (1 if sizes.builder.is_pretrained else cluster.nproc // cluster.nnodes)
    parts = [
        "# Plan",
        *answer(shown[0], cluster, flags[shown[0].strategy]),
        plain(
            f"{args.model} ({sum(map(Tensor.numel, sizes.built)):,} parameters), batch {args.batch_size}, "
            f"{args.optimizer}, {args.precision}. All samples are sized like the longest of the "
            f"{sizes.samples_read:,} that were read, of {loader.samples:,}, which has the shape "
            f"{(1, *tensors(sizes.sample)[0].shape[1:])}. Each row is the worst rank, at its peak."
        ),
        table(cells),
        f"A machine needs up to {size(host)} of host memory for the model, and about 1 GB more a rank. At "
        f"the job's own --precision, the weights and the optimizer's state take "
        f"{size(model.weights + model.state)}, and the run's folder needs up to "
        f"{size(5 * (model.trainable + model.state) + 4 * model.weights)} of disk.",
        LEFT_OUT.format(MARGIN, cluster.tflops),
        *remarks,
    ]
    records = [
        {"strategy": row.strategy, "flags": row.flags, "peak_bytes": round(row.needs.peak)}
        | dict(zip(RECORDED.split(), map(round, row.needs), strict=False))  # type: ignore[arg-type]
        | {"step_seconds": row.seconds, "fits": cluster.memory and bool(row.fits)}
        for row in rows
    ]
    plan = {
        "format": 1,
        "world_size": cluster.nproc,
        "memory_bytes": cluster.memory,
        "margin": MARGIN,
        "rows": records,
    }
    out = cluster.out
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / "plan.json", to_json(plan, indent=1))
    write_text(out / "plan.md", "\n\n".join(parts) + "\n")
    print(*parts, f"plan: {out / 'plan.json'}", sep="\n\n")
