"""The job's data: its sizes, and this rank's slice of each batch, on this rank's device."""

import argparse
import math
import traceback
import warnings
from collections.abc import Generator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from fourways.data import named
from fourways.data.batch import PADDING, Batch, Keywords, are_labels
from fourways.data.collate import Collate
from fourways.data.sets import Split
from fourways.data.slices import Slices, follow_rank, load
from fourways.errors import UserError
from fourways.flags import ELEMENT_WISE_LOSSES, MOST_CLASSES, TEXTS
from fourways.nested import map_nested, tensors_in
from fourways.world import CPU, Place, World

SHORT = 16  # tokens, in a batch that is only to try a model on
MOST_SHUFFLED = 250_000_000  # samples; their order takes 8 bytes each, in every process


class Loader:
    def __init__(self, args: argparse.Namespace, world: World, earlier: Split, continues: bool) -> None:
        """`earlier` is the split of the run whose weights this one starts from, or which it `continues`."""
        self.args = args
        self.device = world.device
        self.own_data = ":" in args.dataset
        self.text = args.dataset in TEXTS
        with world.first_rank_first():
            sets = named.load(args, earlier, continues)
            self.train, self.validation, self.description, self.split, self.notices, self.processor = sets
            self.samples = min(len(self.train), args.dataset_size or len(self.train))
            self.held_out = 0 if self.validation is None else len(self.validation)
            self.require_shuffleable()
            self.collate = Collate(args)
            self.class_names = named.classes_of(self.train)
            self.classes = args.num_classes or self.count_classes()
        self.steps_per_epoch = max(1, self.samples // args.batch_size)
        self.total_steps = args.steps or args.epochs * self.steps_per_epoch  # of the schedule
        self.last_step = min(self.total_steps, args.max_steps or self.total_steps)
        world.require_same({"the data's size": (self.samples, self.held_out, self.classes)})
        world.require_same({"the text's checksum": self.description.get("corpus")})
        self.check_flags()

        two = self.first(2)  # trial batches are even, as Mixup needs
        self.keywords = isinstance(two.inputs, Keywords)
        self.labels_a_sample = max(1, two.targets.numel() // 2) if torch.is_tensor(two.targets) else 1
        # Such as a detector's, which has a tensor of boxes for each picture.
        self.targets_are_listed = False
        if isinstance(two.targets, tuple):
            self.targets_are_listed = len(self.first(4).targets) != len(two.targets)

    def require_shuffleable(self) -> None:
        if self.samples > MOST_SHUFFLED and self.args.dataset != "tokens":
            raise UserError(
                f"--dataset has {self.samples:,} samples, and at most {MOST_SHUFFLED:,} can be shuffled: "
                "use --dataset tokens for files of tokens, or take a part with --dataset-size"
            )

    def check_flags(self) -> None:
        args = self.args
        if self.samples < args.batch_size and not args.evaluate:
            raise UserError(f"--batch-size exceeds the {self.samples} training samples: lower it")
        if self.classes < len(self.class_names):
            what = f"the token {self.class_names[-1]}" if self.text else len(self.class_names)
            raise UserError(f"--num-classes is too low: the data has {what}")
        if self.classes > MOST_CLASSES:
            raise UserError(f"a label is {self.classes - 1:,}: number up to a million classes from 0")
        if args.collate and hasattr(self.train, "load_batch"):
            raise UserError("this --dataset makes its own batches: leave out --collate")

    def require_unseen_samples(self) -> None:
        if self.held_out == 0 and len(self.split.get("copies", [])):
            raise UserError(
                "every validation sample is the same as some training data, so no score would be true: "
                f"remove the repeats ({self.notices[-1]})"
            )
        if self.held_out == 0 and self.args.evaluate:
            raise UserError("--evaluate needs a dataset with a validation set")

    def count_classes(self) -> int:
        """From the classes' names, the width of a target that is no label, or else the largest label.

        It is 0 if there are no samples, or if the targets are not a tensor.
        """

        def targets_of(sample: Any) -> Any:  # a target may exist only in a batch
            _, targets = self.collate([sample, sample])
            return targets

        if len(self.train) == 0:
            return 0
        if self.class_names:
            return len(self.class_names)
        first = targets_of(self.train[0])
        if not torch.is_tensor(first):
            return 0
        if first.is_floating_point() or self.args.loss in ELEMENT_WISE_LOSSES:
            return first.numel() // 2
        if max(len(self.train), self.held_out) > MOST_SHUFFLED:
            raise UserError("--dataset is too long to search for its largest label: give --num-classes")
        sets = [data for data in (self.train, self.validation) if data is not None]
        return 1 + max(int(targets_of(data[i]).max()) for data in sets for i in range(len(data)))

    # Batches to try things on.

    def first(self, count: int, start: int = 0) -> Batch:
        """A batch of the first samples from `start` on, on the CPU."""
        data = self.train if self.samples else self.validation
        numbers = torch.arange(start, start + count) % len(data)
        with torch.random.fork_rng([]):  # loading a sample seeds the generator, and a model may be built next
            inputs, targets = load(data, numbers, numbers, self.collate)
        return to_device(Batch(inputs, targets, count), CPU)

    def short(self, model: nn.Module, count: int = 2) -> Batch:
        """For a transformers model, a batch of only SHORT tokens, from the first label on."""
        batch = self.first(count)
        are_tokens = all(are_labels(tensor) and tensor.dim() <= 2 for tensor in tensors_in(batch))
        if not (are_tokens and hasattr(model, "save_pretrained")):
            return batch
        has_label = (tensors_in(batch.targets)[0] != PADDING).any(0)
        start = int(has_label.int().argmax())
        return map_nested(
            lambda rows: rows[:, start : start + SHORT].clone() if rows.dim() == 2 else rows, batch
        )

    # Batches for training and validation.

    def training_batches(self, first_step: int, place: Place) -> Generator[list[Batch]]:
        """This rank's slice of the batch of each step from `first_step` on."""
        chosen = self.split.get("chosen")
        slices = Slices(self.train, self.samples, chosen, self.args, place, True, self.collate)
        return self.load(slices, range(first_step, self.last_step))

    def validation_batches(self, place: Place) -> Generator[list[Batch]]:
        """This rank's slices of all held-out samples."""
        slices = Slices(self.validation, self.held_out, None, self.args, place, False, self.collate)
        return self.load(slices, range(math.ceil(self.held_out / self.args.batch_size)))

    def load(self, slices: Any, numbers: range) -> Generator[list[Batch]]:
        is_middle_stage = 0 < slices.place.stage < slices.place.stages - 1
        if is_middle_stage:  # which needs neither inputs nor targets
            for _ in numbers:
                yield []
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                slices,
                batch_size=None,
                sampler=numbers,
                num_workers=self.count_workers() if numbers else 0,
                worker_init_fn=follow_rank,
                pin_memory=self.device != CPU,
            )
            batches = iter(loader)  # which starts the workers
        # The workers ignore SIGTERM, and end only when `batches` is freed. So no traceback may hold on to it.
        try:
            for batch in batches:
                if isinstance(batch, UserError):
                    raise batch
                yield [to_device(micro_batch, self.device) for micro_batch in batch]
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            del batches

    def count_workers(self) -> int:
        if self.args.num_workers is not None:
            return self.args.num_workers
        if self.args.dataset == "folder":
            return 4
        return 0 if self.device == CPU else 2


def to_device(batch: Batch, device: torch.device) -> Batch:
    return map_nested(lambda tensor: tensor.to(device, non_blocking=True), lists_to_tuples(batch))


def lists_to_tuples(value: Any) -> Any:
    """torch's collate function turns a sample's tuples into lists. The model should get tuples again."""
    return map_nested(lambda items: tuple(lists_to_tuples(item) for item in items), value, list)
