"""Which samples make one replica's slice of a step, and loading them, perhaps in a worker process."""

import argparse
import functools
import math
import multiprocessing
import os
import signal
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fourways.data.batch import Batch
from fourways.data.collate import Collate
from fourways.errors import UserError
from fourways.nested import map_nested
from fourways.seeds import derive_seed, seed_all
from fourways.world import Place

FEISTEL_ROUNDS = 6


@dataclass
class Slices:
    """One replica's slice of each global batch, as micro-batches that are each collated by themselves.

    A batch depends on the seed and its number only.
    """

    data: Any
    count: int
    chosen: Tensor | None  # which `count` samples of the data, if not the first
    args: argparse.Namespace
    place: Place
    shuffle: bool
    collate: Collate

    def __getitem__(self, step: int) -> list[Batch] | UserError:
        size = self.args.batch_size
        if self.shuffle:
            epoch, number = divmod(step, self.count // size)
            positions = torch.arange(number * size, (number + 1) * size)
            if self.args.dataset == "tokens":  # which may have too many samples to list
                indices = scrambled(positions, self.count, derive_seed(self.args.seed, "order", epoch))
            else:
                indices = epoch_order(self.count, self.args.seed, epoch)[positions]
        else:
            indices = torch.arange(step * size, min(self.count, (step + 1) * size))
        if self.chosen is not None:
            indices = self.chosen[indices]
        generator = torch.Generator().manual_seed(derive_seed(self.args.seed, self.shuffle, step))
        draws = torch.randint(1 << 31, indices.shape, generator=generator)  # a seed for each sample

        own = torch.arange(len(indices)).tensor_split(self.place.replicas)[self.place.replica]
        try:
            if len(own) == 0:  # after a short last batch it gets a stand-in, as all ranks make the same calls
                inputs, targets = load(self.data, indices[:1], draws[:1], self.collate)
                return [Batch(inputs, targets, samples=0)]
            pieces = own.tensor_split(min(len(own), self.args.micro_batches))
            micro_batches = []
            for piece in pieces:
                inputs, targets = load(self.data, indices[piece], draws[piece], self.collate)
                micro_batches.append(Batch(inputs, targets, len(piece), last=piece is pieces[-1]))
        except UserError as error:
            return error  # raised in a loader worker, it would be buried in a traceback
        return map_nested(unexpanded, micro_batches)


def unexpanded(tensor: Tensor) -> Tensor:
    """A tensor whose elements share memory cannot be pinned."""
    return tensor.contiguous() if tensor.layout == torch.strided and 0 in tensor.stride() else tensor


@functools.lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(derive_seed(seed, "order", epoch)))


def scrambled(positions: Tensor, count: int, seed: int) -> Tensor:
    """What a random order of `count` samples has at these positions, computed without the rest of it.

    A Feistel network permutes the numbers below a power of four. Any result that is too large goes through it
    again, which leaves a permutation of those below `count`.
    """
    bits = max(4, math.ceil(count.bit_length() / 2))  # of each half of a number
    keys = np.random.default_rng(seed).integers(2**64, size=(FEISTEL_ROUNDS, 2), dtype=np.uint64)
    numbers = positions.numpy().astype(np.uint64)
    is_pending = np.ones(len(numbers), bool)
    while is_pending.any():
        high, low = np.divmod(numbers[is_pending], 1 << bits)
        for factor, offset in keys:
            high, low = low, high ^ ((low * factor + offset) >> (64 - bits))
        numbers[is_pending] = (high << bits) + low
        is_pending = numbers >= count
    return torch.from_numpy(numbers.astype(np.int64))


def load(data: Any, indices: Tensor, draws: Tensor, collate: Collate) -> Any:
    """The inputs and targets of these samples. Each is augmented under its seed in `draws`."""
    if hasattr(data, "load_batch"):
        return data.load_batch(indices, draws)
    samples = []
    for index, draw in zip(indices.tolist(), draws.tolist(), strict=True):
        seed_all(draw)
        samples.append(data[index])
    return collate(samples)


def follow_rank(_: int) -> None:
    """In a loader worker: ignore signals, so that the rank can reach its checkpoint. Exit with it."""
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=exit_with_rank, daemon=True).start()


def exit_with_rank() -> None:
    rank = multiprocessing.parent_process()  # torch would watch the fork server, if there is one
    assert rank is not None
    rank.join()
    os._exit(1)
