"""The bytes of live tensors, on a CPU, where no allocator counts them."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fourways.nested import tensors_in


@dataclass
class Extent:
    start: int
    size: int
    borrowed: bool  # its memory is part of another storage, or of a file

    def holds(self, address: int) -> bool:
        return self.start <= address < self.start + self.size


class Tensors(TorchDispatchMode):
    """`peak` follows the tensors in `held`, and all that any operation within this takes or returns."""

    supports_higher_order_operators = True

    def __init__(self, held: Iterable[Any] = ()) -> None:
        super().__init__()
        self.alive: dict[int, Extent] = {}  # by the storage's id
        self.live = 0
        self.peak = 0
        self.note(list(held), new=False)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note((args, kwargs), new=False)
        results = func(*args, **(kwargs or {}))
        self.note(results, new=True)
        return results

    def note(self, values: Any, new: bool) -> None:
        """Count the tensors among these values. They are `new` if an operation has just returned them."""
        for tensor in tensors_in(values):
            if not self.follows(tensor):
                continue
            storage = tensor.untyped_storage()
            if id(storage) not in self.alive:
                extent = self.extent(storage, new)
                self.alive[id(storage)] = extent
                self.live += extent.size
                self.peak = max(self.peak, self.live)
                weakref.finalize(storage, self.drop, id(storage))

    def follows(self, tensor: Tensor) -> bool:
        return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.is_cpu

    def extent(self, storage: torch.UntypedStorage, new: bool) -> Extent:
        """A flat buffer and the storages that are cut from it count once, in whichever order they come."""
        extent = Extent(storage.data_ptr(), storage.nbytes(), borrowed=not storage.resizable())
        if new and not extent.borrowed:  # fresh memory overlaps nothing
            return extent
        for other in list(self.alive.values()):
            if extent.borrowed and other.holds(extent.start):
                extent.size = 0
            elif other.borrowed and extent.holds(other.start):
                self.live -= other.size
                other.size = 0
        return extent

    def drop(self, key: int) -> None:
        size = self.alive.pop(key).size  # first, as a collection during it may drop another
        self.live -= size
