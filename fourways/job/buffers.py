"""A copy of the model's buffers, to undo a skipped step's forward. train_pipeline.py has the same."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch._utils import _unflatten_dense_tensors


class SavedBuffer(NamedTuple):
    module: nn.Module
    name: str
    value: Tensor


@torch.no_grad()
def copy_buffers(model: nn.Module) -> list[SavedBuffer]:
    """Dense buffers of one kind are copied end to end, as that takes a GPU only one launch."""
    originals = [
        SavedBuffer(module, name, buffer)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]
    copies: dict[Tensor, Tensor] = {}
    for buffers in group_by_kind({each.value for each in originals}):
        dense = [buffer for buffer in buffers if buffer.layout == torch.strided]
        copies |= {buffer: buffer.clone() for buffer in buffers if buffer.layout != torch.strided}
        if dense:
            flat = torch.cat([buffer.flatten() for buffer in dense])
            copies |= zip(dense, _unflatten_dense_tensors(flat, dense), strict=True)
    return [SavedBuffer(module, name, copies[buffer]) for module, name, buffer in originals]


def restore_buffers(saved: list[SavedBuffer]) -> None:
    """Call this after a skipped step, whose forward may have left NaN in BatchNorm's statistics."""
    for module, name, value in saved:
        module.get_buffer(name).data = value.clone()


@torch.no_grad()
def overwrite(tensor: Tensor, value: Tensor) -> None:
    """A buffer may be sparse, or an expanded view, or have a shape that it learns, as a quantiser's does."""
    if tensor.layout != torch.strided or (tensor.shape == value.shape and 0 not in tensor.stride()):
        tensor.copy_(value)
    else:
        tensor.data = value.to(tensor.device, tensor.dtype, copy=True)


def group_by_kind(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group tensors by dtype and device, as a GPU can then work on a whole group in one launch."""
    groups: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    return list(groups.values())
