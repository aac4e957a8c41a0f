"""The bytes of live tensors, on a CPU, where no allocator counts them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Block(NamedTuple):
    start: int
    size: int
    borrowed: bool  # its memory is part of another storage, or of a file
    watcher: object


class Tensors(TorchDispatchMode):
    """Within it, `peak` follows the tensors in `held`, and all that any operation takes or returns."""

    supports_higher_order_operators = True

    def __init__(self, held: Iterable[Any] = ()) -> None:
        super().__init__()
        self.blocks: dict[int, Block] = {}
        self.live = self.peak = 0
        self.note(list(held), new=False)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note((args, kwargs), new=False)
        results = func(*args, **(kwargs or {}))
        self.note(results, new=True)
        self.peak = max(self.peak, self.live)
        return results

    def note(self, values: Any, new: bool) -> None:
        for value in tree_leaves(values):
            plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
            if plain and value.is_cpu and id(value.untyped_storage()) not in self.blocks:
                self.add(value.untyped_storage(), new)

    def add(self, storage: torch.UntypedStorage, new: bool) -> None:
        """A flat buffer and the storages that are cut from it count once, in whichever order they come."""
        key, start, size = id(storage), storage.data_ptr(), storage.nbytes()
        borrowed = not storage.resizable()
        for other_key, other in list(self.blocks.items()) if borrowed or not new else []:
            if borrowed and other.start <= start < other.start + other.size:
                size = 0
            elif other.borrowed and start <= other.start < start + size:
                self.blocks[other_key] = other._replace(size=0)
                self.live -= other.size
        self.blocks[key] = Block(start, size, borrowed, weakref.ref(storage, lambda _: self.drop(key)))
        self.live += size

    def drop(self, key: int) -> None:
        size = self.blocks.pop(key).size
        self.live -= size
