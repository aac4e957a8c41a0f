"""The job's data: its sizes, and this rank's slice of each batch, on this rank's device."""

import argparse
import random
import sys
import warnings
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from fourways.data import named
from fourways.data.batch import PADDING, Batch, Keywords, are_labels, split_rows
from fourways.data.collate import Collate
from fourways.data.rows import Rows
from fourways.data.slices import Slices, follow_rank, load
from fourways.errors import UserError
from fourways.flags import ELEMENT_WISE_LOSSES, MOST_CLASSES, TEXTS
from fourways.nested import each_tensor, tensors
from fourways.seeds import derive_seed, seed_all
from fourways.world import CPU, Place, World

SHORT = 16  # tokens


class Loader:
    def __init__(self, args: argparse.Namespace, world: World, origin: dict[str, Any]) -> None:
        """`origin` is what is known of the run whose checkpoint or weights this one starts from."""
        self.args = args
        self.device = world.device
        self.own_data = ":" in args.dataset
        self.text = args.dataset in TEXTS
        with world.first_rank_first():
            # --seed must not change a random split, but under the old split the run's own seed made it.
            seed_all(
                derive_seed(origin.get("args", vars(args))["seed"] if origin.get("old_split") else 0, "data")
            )
            self.train, self.validation = named.load(args, origin)
            self.old_split = getattr(self.train, "old_split", origin.get("old_split"))
            self.collate = Collate(args)
            self.classes = args.num_classes or (len(self.train) and self.count_classes())
        self.samples = min(len(self.train), args.dataset_size or len(self.train))
        self.held_out = 0 if self.validation is None else len(self.validation)
        self.steps_per_epoch = max(1, self.samples // args.batch_size)
        self.last_step = min(args.epochs * self.steps_per_epoch, args.max_steps or sys.maxsize)
        world.require_same({"the data's size": (self.samples, self.held_out, self.classes)})
        self.check_flags()

        torch.backends.cudnn.benchmark = not args.collate  # its shapes may vary, and each needs a search
        self.chosen = None  # the samples that --dataset-size takes, if not the first ones
        if self.own_data and self.samples < len(self.train):  # the data may be sorted by class
            self.chosen = torch.tensor(random.Random(0).sample(range(len(self.train)), self.samples))
        inputs, targets, _ = two = self.first(2)  # trial batches are even, as Mixup needs
        self.keywords = isinstance(inputs, Keywords)
        self.labels_a_sample = max(1, targets.numel() // 2) if torch.is_tensor(targets) else 1
        self.rows = Rows(two, self.first(4))
        self.unsplittable = self.rows.unsplittable
        if self.unsplittable and args.micro_batches > 1:
            raise UserError(f"{self.unsplittable}: use --micro-batches 1")
        self.slice_size = 1  # the samples in the slice that `slices` gave last

    def check_flags(self) -> None:
        args = self.args
        if self.samples < args.batch_size and not args.evaluate:
            raise UserError(f"--batch-size exceeds the {self.samples} training samples: lower it")
        if self.classes < len(getattr(self.train, "classes", [])):
            raise UserError(f"--num-classes is too low: the data has {len(self.train.classes)}")
        if self.classes > MOST_CLASSES:
            raise UserError(f"a label is {self.classes - 1:,}: number up to a million classes from 0")
        if args.evaluate and not self.held_out:
            raise UserError("--evaluate needs a dataset with a validation set")
        if args.collate and hasattr(self.train, "load_batch"):
            raise UserError("this --dataset makes its own batches: leave out --collate")

    def count_classes(self) -> int:
        """From a `classes` attribute, the width of a target that is no label, or else the largest label.

        It is 0 if the targets are not a tensor.
        """

        def target_of(sample: Any) -> Any:  # it may exist only in a batch
            return self.collate([sample, sample])[1]

        if hasattr(self.train, "classes"):
            return len(self.train.classes)
        if not torch.is_tensor(first := target_of(self.train[0])):
            return 0
        if first.is_floating_point() or self.args.loss in ELEMENT_WISE_LOSSES:
            return first.numel() // 2
        sets = [data for data in (self.train, self.validation) if data is not None]
        return 1 + max(int(target_of(data[i]).max()) for data in sets for i in range(len(data)))

    def first(self, count: int, start: int = 0) -> Batch:
        """A batch of the first samples from `start` on, on the CPU."""
        data = self.train if self.samples else self.validation
        numbers = torch.arange(start, start + count) % len(data)
        with torch.random.fork_rng([]):  # loading a sample seeds the generator, and a model may be built next
            return to_batch(load(data, numbers, numbers, self.collate), CPU)

    def short(self, model: nn.Module, count: int = 2) -> Batch:
        """A batch to try a model on. For a transformers model it is SHORT tokens, from the first label on."""
        batch = self.first(count)
        are_tokens = all(are_labels(tensor) and tensor.dim() <= 2 for tensor in tensors(batch))
        if not (are_tokens and hasattr(model, "save_pretrained")):
            return batch
        start = (tensors(batch.targets)[0] != PADDING).any(0).int().argmax()
        return each_tensor(
            lambda rows: rows[:, start:][:, :SHORT].clone() if rows.dim() == 2 else rows, batch
        )

    def slices(self, numbers: range, place: Place, training: bool) -> Generator[Batch]:
        """This rank's slices of the batches with these numbers.

        Validation's last batch may be too short to reach this replica. It then gets another's sample, so
        that all ranks make the same calls, and `slice_size` is 0.
        """
        args = self.args
        if 0 < place.stage < place.stages - 1:  # a middle stage needs neither inputs nor targets
            yield from (Batch(None, None) for _ in numbers)
            return
        data = (self.train, self.samples, self.chosen) if training else (self.validation, self.held_out, None)
        slices = Slices(*data, args, place, training, self.collate)
        for number, loaded in enumerate(self.iterate(slices, numbers)):
            batch = to_batch(loaded, self.device)
            size = min(args.batch_size, slices.count - (not training) * number * args.batch_size)
            self.slice_size = len(range(place.replica, size, place.replicas))
            if training and args.micro_batches > 1:
                self.rows.check(batch)
            yield batch

    def iterate(self, slices: Any, numbers: range) -> Iterator[Any]:
        workers = self.args.num_workers if numbers else 0
        if workers is None:
            workers = 4 if self.args.dataset == "folder" else 0 if self.device == CPU else 2
        options: Any = {"worker_init_fn": follow_rank, "pin_memory": self.device != CPU}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            return iter(DataLoader(slices, None, sampler=numbers, num_workers=workers, **options))

    def split(self, batch: Batch, count: int) -> Iterator[Batch]:
        """The batch as `count` micro-batches, or as fewer if it has fewer rows."""
        try:
            if count > 1:
                self.rows.check(batch)
        except UserError:  # a short last batch can match an unbatched tensor's length, so leave it whole
            count = 1
        return iter([batch]) if count == 1 else split_rows(batch, count)


def to_batch(loaded: Any, device: torch.device) -> Batch:
    if isinstance(loaded, UserError):
        raise loaded
    return Batch(*each_tensor(lambda tensor: tensor.to(device, non_blocking=True), loaded))
