"""Casting a model's weights to the dtype that --precision asks for, and compiling it."""

from collections import Counter

import torch
from torch import Tensor, nn

HALF = (torch.bfloat16, torch.float16)
# On a CPU, their kernels reject a half-precision weight beside float32 inputs or statistics.
FLOAT32_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)


def cast_weights(
    model: nn.Module,
    precision: str,
    half: bool,
    device: torch.device | None = None,
    keep_unrounded: bool = False,
) -> dict[Tensor, Tensor]:
    """Cast the weights to bfloat16 if `half`, and else widen any that are in half precision.

    A layer without a weight matrix, such as a norm, stays in float32, as it computes under autocast.
    Under bf16-weights a frozen weight is not widened, except in `FLOAT32_NORMS`.
    With `keep_unrounded`, it returns the float32 values that the trainable weights had, for their masters.
    """
    unrounded = {}
    for module in reversed(list(model.modules())):  # each moves to the device before the next is cast
        params = list(module.parameters(recurse=False))
        has_matrix = any(param.dim() > 1 for param in params)
        for tensor in [*params, *module.buffers(recurse=False)]:
            is_weight = isinstance(tensor, nn.Parameter) and not isinstance(module, FLOAT32_NORMS)
            may_stay_half = is_weight and not tensor.requires_grad and precision == "bf16-weights"
            if half and is_weight and has_matrix and tensor.is_floating_point():
                if keep_unrounded and tensor.requires_grad and tensor.dtype == torch.float32:
                    unrounded[tensor] = tensor.data
                tensor.data = tensor.data.bfloat16()
            elif tensor.dtype in HALF and not may_stay_half:
                tensor.data = tensor.data.float()
        if device:
            module.to(device)
    return unrounded


def compile_blocks(model: nn.Module) -> None:
    """Block by block. A model compiled whole completes all gradients at once, so nothing overlaps."""
    torch._dynamo.config.recompile_limit = 64  # blocks of one class may have many shapes
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    blocks = [block for blocks in lists for block in blocks if list(block.children())]
    kinds = Counter(type(block) for block in blocks)
    repeated = [block for block in blocks if kinds[type(block)] > 1]
    for part in repeated or [model]:
        part.compile()
