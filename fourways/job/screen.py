"""What a run prints before its first step and after its last."""

from typing import Any

import torch

from fourways.data.loader import Loader
from fourways.models.inventory import Inventory
from fourways.world import CPU, World

HEADER = (
    "{strategy}: {args.model} ({inventory.parameters:,} parameters) on {args.dataset} "
    "({loader.samples:,} samples, {held_out})\n"
    "{loader.last_step} steps, {loader.steps_per_epoch} an epoch; batch {args.batch_size}, "
    "micro-batches {args.micro_batches}, {args.optimizer} at {args.lr:g}, {args.precision}\n"
    "world size {world.world_size}, {device}, {backend}, threads a rank {threads}, torch {torch}"
)
NO_GPU = (
    "on the CPU, as there are more ranks than GPUs or the driver is too old for this torch. "
    "To share the GPUs, pass --device cuda --backend gloo"
)
# Each line is shown if the result has the figure that it is listed under. Bytes are shown as MB.
SUMMARY = {
    "step_seconds": "{samples_per_second:,.1f} samples/s (quartiles {samples_per_second_quartiles[0]:,.1f} "
    "to {samples_per_second_quartiles[1]:,.1f}); a step: data {data_seconds:.4f} s, compute "
    "{compute_seconds:.4f} s, waiting {wait_seconds:.4f} s",
    "tokens_per_second": "{tokens_per_second:,.0f} tokens/s",
    "peak_memory_bytes": "peak memory {peak_memory_bytes:,.0f} MB, "
    "optimizer state {optimizer_state_bytes:,.2f} MB",
    "peak_tensor_bytes": "tensors take {peak_tensor_bytes:,.1f} MB of that peak",
    "bytes_sent_per_step": "sent {bytes_sent_per_step:,.3f} MB a step",
    "skipped_steps": "{skipped_steps} of {steps} steps were skipped, as not finite",
}


def header(
    strategy: str, loader: Loader, world: World, inventory: Inventory, half_weights: bool
) -> list[str]:
    args = loader.args
    held_out = f"{loader.held_out:,} for validation" if loader.held_out else "no validation set"
    lines = [HEADER.format(**locals(), **world.environment), *getattr(loader.train, "notices", [])]
    if frozen := inventory.parameters - inventory.trainable:
        lines.append(f"{inventory.trainable:,} trainable parameters, {frozen:,} frozen")
    if args.precision == "bf16-weights" and not half_weights:
        lines.append(f"{strategy} keeps fp32 weights, and computes in bf16 under autocast")
    if args.device == "auto" and world.device == CPU and torch.cuda.device_count():
        lines.append(NO_GPU)
    return lines


def summary(result: dict[str, Any]) -> list[str]:
    figures = result | {key: value / 1e6 for key, value in result.items() if "bytes" in key and value}
    return [line.format_map(figures) for key, line in SUMMARY.items() if result.get(key)] + result["notes"]
