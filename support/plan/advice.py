"""`run_all.sh --plan`: what each strategy needs on the worst rank, and the command to run."""

import argparse
import math
import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from .. import core
from ..core import UserError
from ..data.loader import Loader
from ..files import write_text
from ..flags import check
from ..world import World
from .footprints import Footprint, Sizes
from .markdown import code, command, plain, size, table

MARGIN = 0.15  # of a device's memory, for what the plan leaves out
ACCUMULATION = 0.02  # of a step, is lost each time that the micro-batches double
LEFT_OUT = (
    "The figures are tensors, as in `peak_tensor_bytes`. They leave out a device's context, fragmentation, "
    f"kernels' workspace and the backend's buffers, so a setting fits if it leaves {MARGIN:.0%} free. "
    "Operations are sized as the CPU's kernels do them."
)


class Setting(NamedTuple):
    strategy: str
    flags: list[str]  # to add to the job's
    needs: Footprint
    other_precision: bool


def settings(sizes: Sizes, name: str, args: argparse.Namespace, ranks: int) -> list[Setting]:
    """The job as given, then with its micro-batches doubled again and again, and likewise in bf16."""
    rows = []
    fewest_rows = 2 if any(name.endswith(core.STATISTICS) for name, _ in sizes.whole.named_buffers()) else 1
    for precision in dict.fromkeys([args.precision, "bf16-weights"]):
        for doublings in range(1 + max(0, int(math.log2(args.batch_size / args.micro_batches)))):
            count = args.micro_batches << doublings
            sizes.args = argparse.Namespace(**vars(args) | {"precision": precision, "micro_batches": count})
            sizes.fewest_rows = fewest_rows if doublings else 0
            flags = ["--micro-batches", str(count)] if doublings else []
            flags += ["--precision", precision] if precision != args.precision else []
            for needs in getattr(sizes, name)(ranks):
                needs = needs._replace(slowdown=needs.slowdown + ACCUMULATION * math.log2(count))
                rows.append(Setting(name, [*needs.flags, *flags], needs, precision != args.precision))
    return rows


def sensible(rows: list[Setting], room: float) -> list[Setting]:
    """At each precision: the plain setting, and the quickest that fits or else the leanest."""
    chosen = []
    for other_precision in False, True:
        if same := [row for row in rows if row.other_precision == other_precision]:
            fitting = [row for row in same if row.needs.peak <= room]
            leanest = min(same, key=lambda row: round(math.log(row.needs.peak, 1.02)))
            best = min(fitting, key=lambda row: row.needs.slowdown, default=leanest)
            chosen += [same[0]] if best is same[0] else [same[0], best]
    return chosen


def advice(rows: list[Setting], memory: float, ranks: int, flags: dict[str, list[str]]) -> list[str]:
    if fitting := [row for row in rows if row.needs.peak <= (1 - MARGIN) * memory]:
        # DGC changes the result, so only a comparison can recommend it over another.
        best = min(fitting, key=lambda row: (row.strategy == "dgc", row.other_precision, row.needs.slowdown))
        why = f"{best.strategy} fits, with {size(best.needs.peak)} a rank, and loses the least time by it."
        if best.other_precision:
            why += " Nothing fits at the precision that you gave."
        return [why, code(command(best.strategy, ranks, [*flags[best.strategy], *best.flags]))]
    lean = min(rows, key=lambda row: row.needs.peak)
    largest = max(
        ["weights", "gradients", "state", "activations"], key=lambda name: getattr(lean.needs, name)
    )
    remedy = {
        "activations": "shorter samples, or activation checkpointing in the model",
        "state": "more ranks, `--optimizer sgd`, or fewer trainable weights",
    }.get(largest, "more ranks for a deeper pipeline, or a smaller model")
    return [
        f"Nothing fits in {size(memory)}. The leanest is `{shlex.join([lean.strategy, *lean.flags])}`, which "
        f"needs devices of {size(lean.needs.peak / (1 - MARGIN))}. Its largest part is the {largest}: "
        f"try {remedy}."
    ]


def write(flags: dict[str, list[str]], ranks: int, memory: float | None, out: Path) -> None:
    """Print the plan, and save plan.json and plan.md. `flags` has each script's."""
    parsed = {name: core.parse(core.script(name).make_parser(), flags[name]) for name in flags}
    args = next(iter(parsed.values()))
    check(args)
    room = (1 - MARGIN) * (memory or math.inf)
    rows, remarks = [], []
    with ExitStack() as cleanup:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            cleanup.callback(dist.destroy_process_group)
        loader = Loader(args, World(args, core.CPU, cleanup))
        try:
            sizes = Sizes(args, loader)
            sizes.model(ranks)
        except (RuntimeError, ValueError) as error:
            remedy = "measure it with --max-steps 2, and no --plan"
            wrapped = UserError(
                f"--model {args.model} cannot run on shapes alone ({core.first_line(error)}): {remedy}"
            )
            raise error if isinstance(error, UserError) else wrapped from None
        for name in flags:
            try:
                rows += sensible(settings(sizes, name, parsed[name], ranks), room)
            except ValueError as error:
                remarks.append(f"{name} does not apply: {plain(error)}.")
    if not rows:
        raise UserError(" ".join(remarks))

    cells = [["strategy", "flags", "weights", "gradients", "optimizer", "activations", "peak", "sent a step"]]
    cells[0] += ["fits"] if memory else []
    records = []
    for row in rows:
        fits = bool(row.needs.peak <= room) if memory else None
        amounts = [*row.needs[:4], row.needs.peak, row.needs.sent]
        cells.append([row.strategy, " ".join(row.flags), *map(size, amounts)])
        cells[-1] += ["yes" if fits else "no"] if memory else []
        keys = ["weight_bytes", "gradient_bytes", "optimizer_state_bytes", "activation_bytes"]
        counts = dict(zip([*keys, "peak_bytes", "bytes_sent_per_step"], map(round, amounts), strict=True))
        records.append({"strategy": row.strategy, "flags": row.flags, **counts, "fits": fits})
    parameters = sum(param.numel() for param in sizes.whole.parameters())
    job = f"{args.model} ({parameters:,} parameters), batch {args.batch_size}, "
    job += f"{args.optimizer}, {args.precision}"
    parts = [
        "# Plan",
        plain(f"{job}; the worst of {ranks} ranks, at its peak."),
        table(cells),
        LEFT_OUT,
        *remarks,
    ]
    parts += advice(rows, memory, ranks, flags) if memory else ["Add `--memory 24GB`, say, to see what fits."]
    plan = {"format": 1, "world_size": ranks, "memory_bytes": memory, "margin": MARGIN, "rows": records}
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / "plan.json", core.to_json(plan, indent=1))
    write_text(out / "plan.md", "\n\n".join(parts) + "\n")
    print(f"plan: {out / 'plan.json'}", *parts, sep="\n\n")
