"""The full loader: named sets, dicts and --collate, loader workers, and copies to a GPU."""

import argparse
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from ..core import (
    CPU,
    MOST_CLASSES,
    Batch,
    Place,
    UserError,
    _load_data,
    _Loader,
    are_labels,
    count_classes,
    each_tensor,
    is_pair,
    tensors,
)
from ..neighbours import load_function
from ..world import World
from . import standard, text
from .collate import Collate, Keywords, call
from .rows import Rows

SHORT = 16  # tokens


def load_data(args: argparse.Namespace) -> tuple[Any, Any]:
    """The training set, and the validation set or None."""
    name, data_dir = args.dataset, Path(args.data_dir).expanduser()
    if ":" in name or name in ("synthetic", "fake"):
        return _load_data(args, load_function)
    if name == "folder":
        from . import folder

        return folder.load(data_dir, args.image_size or 224, args.dataset_size)
    if name == "text":
        return text.load(args)
    if name not in standard.SETS:
        known = ", ".join(["synthetic", "fake", *standard.SETS, "folder", "text"])
        raise UserError(f"--dataset {name} is unknown: use {known} or FILE.py:function")
    return standard.load(name, data_dir, args.image_size)


class Loader(_Loader):
    collate: Collate
    call = staticmethod(call)

    def __init__(self, args: argparse.Namespace, world: World) -> None:
        self.world = world
        self.text = args.dataset == "text"
        world.announce("reading and tokenising the text" if self.text else "reading the data")
        super().__init__(args, world)
        world.require_same({"the data's size": (self.samples, self.held_out, self.classes)})
        if self.classes < len(getattr(self.train, "classes", [])):
            raise UserError(f"--num-classes {self.classes}: the data has {len(self.train.classes)}")
        if self.classes > MOST_CLASSES:
            raise UserError(f"a label is {self.classes - 1:,}: number up to {MOST_CLASSES:,} classes from 0")
        if args.evaluate and not self.held_out:
            raise UserError("--evaluate needs a dataset with a validation set")
        if args.collate and hasattr(self.train, "load_batch"):
            raise UserError(f"--dataset {args.dataset} makes its own batches: leave out --collate")
        self.keywords = isinstance(self.first(1).inputs, Keywords)
        is_split = args.micro_batches > 1 and (self.own_data or args.collate)
        self.rows = Rows(self.first(2), self.first(3)) if is_split else None
        self.unsplittable = self.rows and self.rows.unsplittable

    def load_sets(self) -> tuple[Any, Any]:
        sets = load_data(self.args)
        self.collate = Collate(self.args)
        return sets

    def count_classes(self) -> int:
        if self.own_data and (self.args.collate or not is_pair(self.train[0])):
            return count_classes(self.train, self.validation, target_of=self.collate.target_of)
        return super().count_classes()

    def short(self, model: nn.Module) -> Batch:
        """A batch of two samples to try a model on. For a transformers model they are cut to SHORT tokens."""
        batch = self.first(2)
        are_tokens = all(are_labels(tensor) and tensor.dim() <= 2 for tensor in tensors(batch))
        if are_tokens and hasattr(model, "save_pretrained"):
            return each_tensor(lambda rows: rows[:, :SHORT].contiguous() if rows.dim() == 2 else rows, batch)
        return batch

    def iterate(self, slices: Any, numbers: range) -> Iterator[Any]:
        workers = self.args.num_workers if numbers else 0
        if workers is None:
            workers = 4 if self.args.dataset == "folder" else 0 if self.device == CPU else 2
        options: Any = {"worker_init_fn": follow_rank, "pin_memory": self.device != CPU}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            return iter(DataLoader(slices, None, sampler=numbers, num_workers=workers, **options))

    def slices(self, data: Any, count: int, numbers: range, shuffle: bool, place: Place) -> Generator[Batch]:
        batches = super().slices(data, count, numbers, shuffle, place)
        shapes = set()
        for batch in batches if self.device == CPU else one_ahead(batches, self.device):
            shapes.add(tuple(tensor.shape[1:] for tensor in tensors(batch)))
            torch.backends.cudnn.benchmark &= len(shapes) == 1  # it would search again at each new shape
            if self.rows and shuffle and batch.targets is not None:
                self.rows.check(batch)
            yield batch

    def split(self, batch: Batch, count: int) -> Iterator[Batch]:
        try:
            if self.rows:
                self.rows.check(batch)
        except UserError:  # a short last batch can match an unbatched tensor's length, so leave it whole
            count = 1
        return super().split(batch, 1 if self.unsplittable else count)


def follow_rank(_: int) -> None:
    """In a loader worker: ignore signals, so that the rank can reach its checkpoint. Exit with it."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    rank: Any = multiprocessing.parent_process()  # torch would watch the fork server, if there is one
    threading.Thread(target=lambda: rank.join() or os._exit(1), daemon=True).start()


def one_ahead(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Copy the next batch on a stream of its own, while the device works on this one."""
    copying = torch.Stream(device)
    computing = torch.accelerator.current_stream(device)
    with copying:
        coming = next(batches, None)
    while (batch := coming) is not None:
        computing.wait_stream(copying)
        for tensor in tensors(batch):
            tensor.record_stream(computing)  # or the next copy could get its memory while it is in use
        with copying:
            coming = next(batches, None)
        yield batch
