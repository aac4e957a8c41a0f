"""Which samples make one replica's slice of a step, and loading them, perhaps in a worker process."""

import argparse
import functools
import multiprocessing
import os
import signal
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fourways.data.collate import Collate
from fourways.errors import UserError
from fourways.seeds import derive_seed, seed_all
from fourways.world import Place


@dataclass
class Slices:
    """One replica's slice of each global batch. A batch depends on the seed and its number only."""

    data: Any
    count: int
    chosen: Tensor | None  # which `count` samples of the data, if not the first
    args: argparse.Namespace
    place: Place
    shuffle: bool
    collate: Collate

    def __getitem__(self, step: int) -> Any:
        size = self.args.batch_size
        epoch, number = divmod(step, self.count // size) if self.shuffle else (None, step)
        whole = epoch_order(self.count, self.args.seed, epoch)[number * size : (number + 1) * size]
        generator = torch.Generator().manual_seed(derive_seed(self.args.seed, self.shuffle, step))
        draws = torch.randint(1 << 31, whole.shape, generator=generator)  # a seed for each sample
        own = torch.arange(len(whole)).tensor_split(self.place.replicas)[self.place.replica]
        indices, draws = (tensor[own] if len(own) else tensor[:1] for tensor in (whole, draws))
        try:
            return load(
                self.data, indices if self.chosen is None else self.chosen[indices], draws, self.collate
            )
        except UserError as error:
            return error  # raised in a loader worker, it would be buried in a traceback


@functools.lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int | None) -> Tensor:
    if epoch is None:
        return torch.arange(count)
    return torch.randperm(count, generator=torch.Generator().manual_seed(derive_seed(seed, "order", epoch)))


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
    rank: Any = multiprocessing.parent_process()  # torch would watch the fork server, if there is one
    threading.Thread(target=lambda: rank.join() or os._exit(1), daemon=True).start()
