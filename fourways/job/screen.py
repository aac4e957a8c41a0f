"""What a run prints: before its first step, after a validation, and at its end."""

import math
from typing import Any

import torch

from fourways import machine
from fourways.data.loader import Loader
from fourways.models.inventory import Inventory
from fourways.world import CPU, World

NO_GPU = (
    "on the CPU, as there are more ranks than GPUs or the driver is too old for this torch. "
    "To share the GPUs, pass --device cuda --backend gloo"
)
SCORES = {
    "train_loss": "train loss {:.4f}",
    "loss": "validation loss {:.4f}",
    "top1": "top-1 {:.2f}%",
    "top5": "top-5 {:.2f}%",
    "perplexity": "perplexity {:,.2f}",
}


def header(
    strategy: str, loader: Loader, world: World, inventory: Inventory, half_weights: bool
) -> list[str]:
    args = loader.args
    held_out = f"{loader.held_out:,} for validation" if loader.held_out else "no validation set"
    environment = machine.environment(world.device)
    work = f"{loader.last_step:,} steps, {loader.steps_per_epoch:,} an epoch, {args.optimizer} at {args.lr:g}"
    if args.evaluate:
        work = "evaluation only"
    lines = [
        f"{strategy}: {args.model} ({inventory.parameters:,} parameters) on {args.dataset} "
        f"({loader.samples:,} samples, {held_out})",
        f"{work}; batch {args.batch_size}, micro-batches {args.micro_batches}, {args.precision}",
        f"world size {world.world_size}, {environment['device']}, {environment['backend']}, "
        f"threads a rank {environment['threads']}, torch {environment['torch']}",
        *loader.notices,
    ]
    if frozen := inventory.parameters - inventory.trainable:
        lines.append(f"{inventory.trainable:,} trainable parameters, {frozen:,} frozen")
    if args.precision == "bf16-weights" and not half_weights:
        lines.append(f"{strategy} keeps fp32 weights, and computes in bf16 under autocast")
    if args.device == "auto" and world.device == CPU and torch.cuda.device_count():
        lines.append(NO_GPU)
    return lines


def describe_scores(scores: dict[str, Any]) -> str:
    known = [key for key in SCORES if scores.get(key) is not None and not math.isnan(scores[key])]
    return "  ".join(SCORES[key].format(scores[key]) for key in known)


def summary(result: dict[str, Any]) -> list[str]:
    lines = []
    best = result["best"] or {}
    if best.get("step") is not None:  # it is unknown if a resumed run has lost its log
        lines.append(f"best.pt is from step {best['step']}: {describe_scores(best)}")
    if result["step_seconds"]:
        slow, fast = result["samples_per_second_quartiles"]
        lines.append(
            f"{result['samples_per_second']:,.1f} samples/s (quartiles {slow:,.1f} to {fast:,.1f}); "
            f"a step: data {result['data_seconds']:.4f} s, compute {result['compute_seconds']:.4f} s, "
            f"waiting {result['wait_seconds']:.4f} s"
        )
    if "tokens_per_second" in result:
        lines.append(f"{result['tokens_per_second']:,.0f} tokens/s")
    lines.append(
        f"peak memory {result['peak_memory_bytes'] / 1e6:,.0f} MB, "
        f"optimizer state {result['optimizer_state_bytes'] / 1e6:,.2f} MB"
    )
    if result["peak_tensor_bytes"]:
        lines.append(f"tensors take {result['peak_tensor_bytes'] / 1e6:,.1f} MB of that peak")
    if result["bytes_sent_per_step"]:
        lines.append(f"sent {result['bytes_sent_per_step'] / 1e6:,.3f} MB a step")
    if result["skipped_steps"]:
        lines.append(f"{result['skipped_steps']} of {result['steps']} steps were skipped, as not finite")
    return lines + result["notes"]
