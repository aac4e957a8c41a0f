"""Moving nested values that may be larger than the memory between ranks, a tensor at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fourways.nested import map_nested
from fourways.world import World

Allocate = Callable[..., Tensor]  # it is called like `torch.empty_like`


def is_dense(value: Any) -> bool:
    """A sparse or quantised tensor is pickled with the rest of the value."""
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def form_of(tensor: Tensor) -> Tensor:
    """A contiguous meta tensor, which tells a receiver what to allocate."""
    return tensor.new_empty(tensor.shape, device="meta")


def transfer(world: World, value: Any, source: int, target: int, allocate: Allocate) -> Any:
    """The target gets the source's value, on the CPU. The other ranks keep their own."""
    group = world.long_timeout_group

    def receive(form: Tensor) -> Tensor:
        tensor = allocate(form, device="cpu")
        if tensor.numel():  # an empty message can hang gloo
            dist.recv(tensor, source, group)
        return tensor

    if world.rank == source:
        tensors: list[Tensor] = []
        map_nested(tensors.append, value, is_dense)
        forms = map_nested(lambda tensor: form_of(tensor) if is_dense(tensor) else tensor.cpu(), value)
        dist.send_object_list([forms], target, group)
        for tensor in tensors:
            if tensor.numel():
                dist.send(tensor.cpu().contiguous(), target, group)
    elif world.rank == target:
        box = [None]
        dist.recv_object_list(box, source, group)
        return map_nested(receive, box[0], is_dense)
    return value


def gather(world: World, own: dict[Any, Any], allocate: Allocate) -> dict[Any, Any]:
    """The union of the ranks' dicts, on rank 0's CPU, to be written to a file."""

    def ready_to_save(tensor: Tensor) -> Tensor:
        if not is_dense(tensor) or (tensor.is_cpu and tensor.is_contiguous()):
            return tensor.cpu()
        return allocate(form_of(tensor), device="cpu").copy_(tensor)

    whole = map_nested(ready_to_save, own) if world.rank == 0 else {}
    seen, *keys_of_others = world.everyone(set(own))
    for source, keys in enumerate(keys_of_others, 1):
        if new := keys - seen:
            entries = {key: value for key, value in own.items() if key in new}
            whole |= transfer(world, entries, source, 0, allocate)
            seen |= new
    dist.barrier(world.long_timeout_group)
    return whole if world.rank == 0 else {}


def scatter(world: World, whole: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Rank 0's entries, one at a time, on every rank. Each rank hands them on to the next."""
    for key in world.share(list(whole)):
        value = whole.get(key)
        for rank in range(1, world.world_size):
            value = transfer(world, value, rank - 1, rank, torch.empty_like)
        yield key, value
