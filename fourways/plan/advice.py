"""Write the plan: the command to run, and what each strategy needs on its worst rank."""

import argparse
import shlex
from contextlib import ExitStack
from pathlib import Path

from fourways import scripts
from fourways.data.loader import Loader
from fourways.errors import UserError, first_line
from fourways.files import mark_as_output, to_json, write_text
from fourways.flags import parse
from fourways.job.launch import join_group
from fourways.nested import tensors_in
from fourways.plan.markdown import code, plain, size, table
from fourways.plan.settings import MARGIN, Changes, Cluster, Refusal, Setting, search
from fourways.plan.sizing import ModelSizes, Portion, with_overrides
from fourways.plan.trace import size_of
from fourways.world import CPU, World

MUCH_FASTER = 1.5  # a setting that changes the result is named if it is this many times as fast
HEADINGS = [
    "strategy", "ranks", "flags", "weights", "optimizer", "gradients and activations", "peak",
    "between machines", "compute", "network",
]  # fmt: skip


def write(flags: dict[str, list[str]], cluster: Cluster, out: Path) -> None:
    """Print the plan, and save plan.json and plan.md. `flags` has the job's flags for each strategy."""
    args_by_strategy = {name: parse(scripts.load(name).make_parser(), flags[name]) for name in flags}
    args = next(iter(args_by_strategy.values()))  # the model and the data are the same for all
    with ExitStack() as cleanup:
        join_group(with_overrides(args, device="cpu", backend="gloo"), cleanup)
        world = World(CPU, args.timeout, cleanup)
        loader = Loader(args, world, earlier={}, continues=False)
        try:
            sizes = ModelSizes(args, world, loader)
            model = sizes.whole(args, cluster.ranks)
        except RuntimeError as error:
            raise UserError(
                f"--model cannot run on shapes alone ({first_line(error)}): "
                "measure it with --max-steps 2, and no --plan"
            ) from None
        settings, refusals = search(sizes, args_by_strategy, cluster)
    remarks = [describe_refusal(refusal) for refusal in refusals]
    if not settings:
        raise UserError(" ".join(remarks))

    paragraphs = [
        "# Plan",
        *answer(settings, cluster, flags),
        describe_job(args, sizes),
        settings_table(settings),
        *describe_compression(settings),
        describe_host(sizes, model, cluster),
        describe_method(cluster),
        *remarks,
    ]
    text = "\n\n".join(paragraphs)
    plan = {
        "format": 1,
        "world_size": cluster.ranks,
        "memory_bytes": cluster.memory,
        "margin": MARGIN,
        "rows": [record_of(setting, cluster) for setting in settings],
    }
    mark_as_output(out)
    write_text(out / "plan.json", to_json(plan, indent=1))
    write_text(out / "plan.md", text + "\n")
    print(f"{text}\n\nplan: {out}/plan.json")


def answer(settings: list[Setting], cluster: Cluster, flags: dict[str, list[str]]) -> list[str]:
    """The plan's first paragraphs: which setting to run, and its command."""
    best = min(settings)
    if not best.fits:
        return [
            f"**Nothing fits.** The leanest is {describe(best)}, which needs devices of "
            f"{size(best.needs.peak / (1 - MARGIN))}. More ranks shrink the weights and the optimizer's "
            "state. Shorter samples and activation checkpointing shrink the activations."
        ]
    text = f"**Run {describe(best)}.**"
    if cluster.memory is None:
        text += " Add `--memory 24GB`, say, to see if that fits."
    if any(best.changes):
        text += f" That changes the result, as {describe_changes(best.changes)}"
        text += "." if cluster.memory is None else ", but nothing else fits."
    fitting = [setting for setting in settings if setting.fits]
    fastest = min(fitting, key=lambda setting: setting.seconds)
    gain = best.seconds / fastest.seconds
    if gain > MUCH_FASTER:
        drawback = describe_changes(fastest.changes)
        text += f" {describe(fastest)} could be {gain:.1f} times as fast, but {drawback}."
    words = [*scripts.program(best.strategy), *flags[best.strategy], *best.flags]
    return [text, code(scripts.command(words, best.cards.ranks, best.cards.machines))]


def describe(setting: Setting) -> str:
    words = shlex.join([setting.strategy, *setting.flags])
    if setting.cards.ranks == 1:
        return f"{words} on one card"
    return f"{words} on {setting.cards.ranks} cards"


def describe_changes(changes: Changes) -> str:
    clauses = []
    if changes.compresses:
        clauses.append("DGC compresses the updates")
    if changes.starves_batch_norm:
        clauses.append("its micro-batches starve BatchNorm")
    if changes.other_precision:
        clauses.append("it has another precision")
    return " and ".join(clauses)


def describe_refusal(refusal: Refusal) -> str:
    return f"{refusal.strategy} does not apply at {refusal.ranks} ranks: {plain(refusal.why)}."


def describe_job(args: argparse.Namespace, sizes: ModelSizes) -> str:
    parameters = sum(param.numel() for param in sizes.built_weights)
    inputs = tensors_in(sizes.two_samples)[0]
    shape = (1, *inputs.shape[1:])
    return plain(
        f"{args.model} ({parameters:,} parameters), batch {args.batch_size}, {args.optimizer}, "
        f"{args.precision}. A batch is sized as if it held the longest and the shortest of the "
        f"{sizes.samples_read:,} that were read, of {sizes.loader.samples:,} samples. The longest has the "
        f"shape {shape}. Each row is the worst rank, at its peak."
    )


def describe_compression(settings: list[Setting]) -> list[str]:
    ratios = {setting.needs.compress_ratio for setting in settings if setting.strategy == "dgc"}
    return [f"DGC's traffic is for `--compress-ratio {ratio:g}`." for ratio in ratios]


def describe_host(sizes: ModelSizes, model: Portion, cluster: Cluster) -> str:
    # The ranks of a machine map a pretrained model from one file. Any other model is built by each of them.
    copies = 1 if sizes.model.is_mapped else cluster.local_ranks
    host = size_of(sizes.built_weights) * copies
    disk = 5 * (model.trainable + model.state) + 4 * model.weights
    return (
        f"A machine needs up to {size(host)} of host memory for the model, and about 1 GB more a rank. "
        f"At the job's own --precision, the run's folder needs up to {size(disk)} of disk."
    )


def describe_method(cluster: Cluster) -> str:
    return (
        "The memory is that of tensors. It leaves out a device's context, fragmentation, workspace and the "
        f"backend's buffers, so a setting fits if it leaves {MARGIN:.0%} free. The seconds are estimates. "
        f"Compute is the matrix products at {cluster.tflops:g} TFLOP/s a card (--tflops) and the idle time, "
        "whatever the precision. Network is the traffic between machines, as if none of it overlapped. "
        "Settings that change the result come last."
    )


def settings_table(settings: list[Setting]) -> str:
    """The best setting of each strategy at each number of ranks, from the best to the worst."""
    rows = [HEADINGS]
    shown = set()
    for setting in sorted(settings):
        key = (setting.strategy, setting.cards.ranks)
        if key not in shown:
            shown.add(key)
            rows.append(cells_of(setting))
    return table(rows)


def cells_of(setting: Setting) -> list[str]:
    needs = setting.needs
    if setting.fits:
        compute = f"{setting.seconds - setting.network_seconds:.3f} s"
        network = f"{setting.network_seconds:.3f} s"
    else:
        compute = "does not fit"
        network = ""
    return [
        setting.strategy,
        str(setting.cards.ranks),
        " ".join(setting.flags),
        size(needs.weights),
        size(needs.state),
        size(needs.gradients + needs.activations),
        size(needs.peak),
        size(needs.crossing),
        compute,
        network,
    ]


def record_of(setting: Setting, cluster: Cluster) -> dict[str, object]:
    """One of the rows in plan.json."""
    needs = setting.needs
    return {
        "strategy": setting.strategy,
        "flags": setting.flags,
        "ranks": setting.cards.ranks,
        "peak_bytes": round(needs.peak),
        "weight_bytes": round(needs.weights),
        "gradient_bytes": round(needs.gradients),
        "optimizer_state_bytes": round(needs.state),
        "activation_bytes": round(needs.activations),
        "bytes_sent_per_step": round(needs.sent),
        "bytes_between_machines": round(needs.crossing),
        "step_seconds": setting.seconds,
        "fits": None if cluster.memory is None else setting.fits,
    }
