"""What a script needs to be a whole program: flags, setup, data, the model, the loss and timing.

A script's loop talks to a `Job`, which has four parts:

    _World    this rank among the others
    _Loader   the data, and this rank's slice of each batch
    _Task     the model, the loss and the optimizer's settings
    _Meter    times and scores, on the screen and in metrics.jsonl

If the support/ folder is beside this file, `open_job` takes the job from there instead. That job
subclasses these parts, and adds named data sets and models, checkpoints and the handling of failures.
"""

from __future__ import annotations

import argparse
import array
import copy
import functools
import importlib.util
import inspect
import json
import math
import os
import platform
import random
import re
import statistics
import sys
import time
import traceback
import uuid
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.utils.data import DataLoader, default_collate

HERE = Path(__file__).resolve().parent
HAS_SUPPORT = (HERE / "support" / "core.py").exists()
OPTIMIZERS = {"sgd": optim.SGD, "adam": optim.Adam, "adamw": optim.AdamW, "rmsprop": optim.RMSprop}
PRECISIONS = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "bf16-weights": torch.bfloat16,
}
MOST_SKIPPED_STEPS = 30  # in a row; fp16's loss scale needs 16 of them to fall to 1
STEPS_TO_DOUBLE_SCALE = 2000
LARGEST_IMAGE_SIDE = 4096
MOST_SAMPLES = 100_000_000
MOST_CLASSES = 1_000_000
LONGEST_TIMEOUT = 1_000_000_000
STATISTICS = ("running_mean", "running_var")  # of BatchNorm
CPU = torch.device("cpu")
PADDING = -100  # a target that does not count, as in torch's losses


class UserError(ValueError):
    """A mistake in the flags, the data or the files. Its message has the cause and the remedy."""


def is_explained(error: BaseException) -> bool:
    """Whether the message is enough. A bug in the user's own code needs its traceback too.

    It is enough for a UserError, and for an ImportError, OSError or ValueError that comes from our own
    code. The strategies import only torch, so they refuse a setting with a plain ValueError.
    """
    caller = ""  # the innermost one's package and file, other than torch and Python's own library
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if (package := frame.f_globals["__name__"].split(".")[0]) not in {*sys.stdlib_module_names, "torch"}:
            caller = f"{package} {frame.f_code.co_filename}"
    ours = re.search(r"^(common|support|fourways|filelock) |\btrain_(ddp|oss|pipeline|dgc)\.py$", caller)
    return isinstance(error, (ImportError, OSError, ValueError) if ours else UserError)


def _needs_support(flag: str) -> UserError:
    return UserError(f"{flag} needs the support/ folder beside common.py")


# ------------------------------------------- Flags -------------------------------------------


def number(kind: type, least: float = -math.inf, above: float = -math.inf, most: float = 2**62) -> Any:
    """An argparse type with bounds."""

    def parse(text: str) -> Any:
        if not (least <= (value := kind(text)) <= most and value > above):
            bound = f"above {above}" if above > least else f"at least {least}"
            raise argparse.ArgumentTypeError(f"{text} must be {bound}, and at most {most}")
        return value

    parse.__name__ = kind.__name__
    return parse


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


class Help(argparse.ArgumentDefaultsHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        plain = action.default is None or action.default is False
        return action.help if plain else super()._get_help_string(action)


def listing(parse_item: Callable[[str], Any]) -> type[argparse.Action]:
    """An argparse action for `nargs="+"`, whose items may be set apart by commas too."""

    class Listing(argparse.Action):
        def __call__(self, parser: Any, args: argparse.Namespace, words: Any, flag: Any = None) -> None:
            items = re.findall(r"[\d.]+ [a-zA-Z/]+|[^\s,\[\]]+", ",".join(words)) or [""]
            try:
                setattr(args, self.dest, [parse_item(item) for item in items])
            except (argparse.ArgumentTypeError, ValueError) as error:
                parser.error(f"argument {flag}: {error}")

    return Listing


def make_parser(strategy: str, doc: str | None) -> tuple[Parser, argparse._ArgumentGroup]:
    """The shared flags, and an empty group for the script's own.

    support/flags.py says which flags a resumed run must keep, which must match for a comparison, and which
    may differ between machines. `Job.join` refuses those that need support/ when it is absent.
    """
    parser = Parser(description=(doc or "").split("\n")[0], formatter_class=Help, allow_abbrev=False)
    own = parser.add_argument_group(strategy)
    count = number(int, least=1)
    whole = number(int, least=0)
    amount = number(float, least=0)

    add = parser.add_argument_group("data").add_argument
    sets = "synthetic, fake, cifar10, cifar100, mnist, fashion-mnist, folder, text or FILE.py:function"
    add("--dataset", default="synthetic", help=sets)
    add("--data-dir", default="data", help="where the data is, or is downloaded to")
    add(
        "--dataset-size",
        type=number(int, least=1, most=MOST_SAMPLES),
        help="training samples (default: all; 12800 if generated)",
    )
    add(
        "--image-size",
        type=number(int, least=4, most=LARGEST_IMAGE_SIDE),
        help="side (default: the set's own; 32 if generated; 224 for folder)",
    )
    add(
        "--num-classes",
        type=number(int, least=1, most=MOST_CLASSES),
        help="(default: the data's; 10 if generated)",
    )
    add(
        "--seq-length",
        type=number(int, least=1, most=1 << 20),
        help="tokens a sample, for text (default: 128)",
    )
    add("--collate", help="FILE.py:function that turns a list of samples into a batch")
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        default="convnet",
        help="convnet, plainnet, resnet20 to 110, amoebanet-d:L,D, gpt:L,D, hf:NAME, "
        "a torchvision classifier or FILE.py:function",
    )
    add("--init-from", help="starting weights: a state_dict or a checkpoint")
    add("--loss", default="cross-entropy", help="cross-entropy or FILE.py:function(outputs, targets)")
    add("--compile", action="store_true", help="torch.compile the model, or the stage")
    add = parser.add_argument_group("recipe").add_argument
    add("--epochs", type=count, default=3, help="the schedule's length")
    add("--max-steps", type=count, help="stop at this step, without changing the schedule")
    add("--batch-size", type=count, default=128, help="samples a step, over all ranks")
    add("--micro-batches", type=count, default=1, help="accumulation steps, or pipeline chunks")
    add("--optimizer", type=str.lower, choices=OPTIMIZERS, default="sgd", help="the update rule")
    add("--lr", type=amount, help="used as given (default: 0.05 for sgd, else 0.001)")
    add("--momentum", type=number(float, least=0, most=1), default=0.9, help="momentum, or Adam's beta 1")
    add("--nesterov", action="store_true", help="for sgd")
    add("--weight-decay", type=amount, default=5e-4, help="as the optimizer defines it")
    add("--no-decay-norm", action="store_true", help="no weight decay on norms and biases")
    add("--lr-schedule", choices=["cosine", "step", "constant"], default="cosine", help="after warm-up")
    add("--lr-milestones", nargs="+", action=listing(amount), help="epochs (default: 50%%, 75%%)")
    add("--warmup-epochs", type=amount, default=0.0, help="epochs of linear learning-rate warm-up")
    add("--clip-grad", type=number(float, above=0), help="largest global gradient norm")
    add(
        "--precision",
        type=str.lower,
        choices=PRECISIONS,
        default="fp32",
        help="autocast's dtype; bf16-weights casts the weights too",
    )
    add("--seed", type=whole, default=0, help="of the weights, order, augmentation and dropout")
    add = parser.add_argument_group("machine").add_argument
    devices = {"auto", "cpu", "cuda", (torch.accelerator.current_accelerator() or CPU).type}
    add("--device", choices=sorted(devices), default="auto", help="auto: a GPU each, if there are enough")
    add("--backend", choices=["auto", "gloo", "nccl"], default="auto", help="auto: torch's choice")
    add(
        "--threads",
        type=number(int, least=1, most=1024),
        help="for each rank (default: the cores, divided equally)",
    )
    add(
        "--num-workers",
        type=number(int, least=0, most=256),
        help="loader processes a rank (default: 4 for folder, 2 on a GPU)",
    )
    add(
        "--timeout",
        type=number(float, above=0, most=LONGEST_TIMEOUT),
        default=600.0,
        help="seconds to wait for another rank",
    )
    add = parser.add_argument_group("output").add_argument
    add("--out", help="the run's folder (default: a new one under runs/)")
    add("--resume", nargs="?", const=True, metavar="PATH", help="continue from --out, or from PATH")
    add("--save-every", type=whole, help="steps between checkpoints; 0: only at the end (default: an epoch)")
    add("--evaluate", action="store_true", help="only score --init-from or --resume")
    add("--skip-steps", type=whole, default=5, help="first steps left out of the timing")
    add("--tensorboard", action="store_true", help="log to OUT/tensorboard too")
    return parser, own


def parse(parser: Parser, argv: list[str]) -> argparse.Namespace:
    args = parser.parse_args(argv)
    if args.lr is None:
        args.lr = 0.05 if args.optimizer == "sgd" else 0.001
    if args.nesterov and not (args.optimizer == "sgd" and args.momentum):
        parser.error("--nesterov needs --optimizer sgd and a --momentum")
    if args.lr_milestones and args.lr_schedule != "step":
        parser.error("--lr-milestones needs --lr-schedule step")
    return args


def _load_function(flag: str, text: str) -> Any:
    """The function that `FILE.py:function` names. The file can import its neighbours."""
    file, _, name = text.rpartition(":")
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"{flag} {text}: there is no such file; give FILE.py:function")
    module = sys.modules.get(path.stem)
    if getattr(module, "__file__", None) != str(path):
        key = path.stem if module is None else uuid.uuid4().hex  # another module may have the file's name
        spec: Any = importlib.util.spec_from_file_location(key, path)
        sys.path.append(str(path.parent))
        module = sys.modules[key] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{flag} {text}: {path.name} has no function called {name!r}")
    return function


def learning_rate(args: argparse.Namespace, step: int, steps_per_epoch: int) -> float:
    warmup = args.warmup_epochs * steps_per_epoch
    total = args.epochs * steps_per_epoch
    if step < warmup:
        return args.lr * min(1, (step + 1) / warmup)
    if args.lr_schedule == "cosine":
        return args.lr * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
    if args.lr_schedule == "step":
        milestones = args.lr_milestones or [0.5 * args.epochs, 0.75 * args.epochs]
        return args.lr * 0.1 ** sum(step >= epoch * steps_per_epoch for epoch in milestones)
    return args.lr


# ------------------------------------------- World -------------------------------------------


def _choose_device(args: argparse.Namespace) -> tuple[torch.device, str]:
    """--device auto takes the CPU if there are too few GPUs. Under --device cuda, ranks then share them."""
    index, ranks = _World.find_local_rank()
    gpus = torch.cuda.device_count()
    if args.device == "cpu" or (args.device == "auto" and gpus < ranks):
        return CPU, "gloo"
    torch.cuda.set_device(device := torch.device("cuda", index % max(1, gpus)))
    return device, "gloo" if args.backend == "gloo" else "nccl"


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _World:
    """This rank among the others. Every rank makes each call."""

    def __init__(self, args: argparse.Namespace, device: torch.device, cleanup: ExitStack) -> None:
        self.device = device
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        # Bookkeeping has its own group, on the CPU, so that it never queues behind gradients.
        self.control: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=args.timeout))
        cleanup.callback(dist.destroy_process_group, self.control)
        self.local_rank, local_world_size = self.find_local_rank()
        torch.set_num_threads(args.threads or max(1, count_cores() // local_world_size))
        self.environment = {
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "device": f"{platform.machine()} CPU"
            if device == CPU
            else torch.get_device_module(device).get_device_name(),
            "backend": dist.get_backend(),
            "threads": torch.get_num_threads(),
            "cores": count_cores(),
            "link": os.environ.get("FOURWAYS_LINK", "none"),
        }

    @staticmethod
    def find_local_rank() -> tuple[int, int]:
        """The local rank and the local world size."""
        return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def say(self, text: str, end: str = "\n") -> None:
        if self.rank == 0:
            print(text, end=end, flush=True)

    def everyone(self, value: Any) -> list[Any]:
        """All-gather a Python value."""
        values = [None] * self.world_size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def share(self, value: Any, source: int = 0) -> Any:
        """Broadcast a Python value."""
        box = [value]
        dist.broadcast_object_list(box, source, group=self.control)
        return box[0]

    @contextmanager
    def first_rank_first(self) -> Iterator[None]:
        """One rank a machine runs the block before the others do, in case it downloads."""
        if self.local_rank:
            dist.barrier(self.control)
        try:
            yield
        finally:
            if not self.local_rank:
                dist.barrier(self.control)


@dataclass
class Place:
    """A rank holds one stage of one replica. Without a pipeline, there is one stage."""

    replica: int
    stage: int
    replicas: int
    stages: int


# ------------------------------------------- Loader -------------------------------------------


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def derive_seed(*parts: Any) -> int:
    return zlib.crc32(repr(parts).encode())


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    share: float = 1.0  # a micro-batch's fraction of this rank's slice
    last: bool = True  # whether it is the step's last micro-batch


def each_tensor(function: Callable[[Any], Any], value: Any, kind: type = Tensor, lists: type = tuple) -> Any:
    """Apply `function` to each tensor, or each `kind`, in a nested value. Lists come back as `lists`."""
    if isinstance(value, kind):
        return function(value)
    walk = functools.partial(each_tensor, function, kind=kind, lists=lists)
    if isinstance(value, Mapping):
        items = {key: walk(item) for key, item in value.items()}
        with suppress(TypeError):  # not every mapping can be made from a dict
            return type(value)(items)  # type: ignore[call-arg]
        return items
    if isinstance(value, tuple | list):
        return getattr(value, "_make", lists if isinstance(value, list) else type(value))(map(walk, value))
    if hasattr(value, "logits") and hasattr(value, "__dict__"):  # a model's output, such as a dataclass
        value = copy.copy(value)
        vars(value).update(walk(vars(value)))
    return value


def tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    each_tensor(found.append, value)
    return found


def length(value: Any) -> int:
    return next(len(tensor) for tensor in tensors(value) if tensor.dim())


def take_rows(value: Any, rows: int, part: slice | Tensor) -> Any:
    """Index each tensor that has `rows` rows. Others, such as a table of positions, stay whole."""
    return each_tensor(lambda tensor: tensor[part] if tensor.shape[:1] == (rows,) else tensor, value)


def split_rows(batch: Batch, rows: int, count: int) -> Iterator[Batch]:
    start = 0
    for piece in torch.arange(rows).tensor_split(min(count, rows)):
        stop = start + len(piece)
        inputs, targets = take_rows(batch[:2], rows, slice(start, stop))
        yield Batch(inputs, targets, len(piece) / rows, stop == rows)
        start = stop


def are_labels(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not targets.is_floating_point()


class Generated:
    """Images made when asked for. A learnable one is one of its class's four patterns, in noise."""

    def __init__(self, count: int, side: int, classes: int, learnable: bool, split: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self.side = side
        self.classes = range(classes)
        self.learnable = learnable
        self.patterns = torch.randn(4 * classes, 3, 6, 6, generator=generator)
        self.noise = torch.randn((1 << 18) + 3 * side * side, generator=generator)
        self.codes = torch.randint(1 << 31, (count, 3), generator=generator.manual_seed(1 + split))

    def __len__(self) -> int:
        return len(self.codes)

    def load_batch(self, indices: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        def noise(codes: Tensor, side: int) -> Tensor:
            windows = self.noise.unfold(0, 3 * side * side, 1)
            return windows[codes % (1 << 18)].view(-1, 3, side, side)

        kind, fine, coarse = self.codes[indices].T
        kind = kind % len(self.patterns)
        images = noise(fine, self.side)
        if self.learnable:  # noise at the patterns' own scale cannot be averaged away
            patterns = 0.45 * self.patterns[kind] + noise(coarse, 6)
            images = 0.5 * images + nn.functional.interpolate(patterns, self.side, mode="bilinear")
        return images, kind % len(self.classes)


def _load_data(args: argparse.Namespace, load_function: Any = _load_function) -> tuple[Any, Any]:
    """The training set, and the validation set or None."""
    if args.dataset in ("synthetic", "fake"):
        count = args.dataset_size or 12800
        learnable = args.dataset == "synthetic"
        shape = (args.image_size or 32, args.num_classes or 10, learnable)
        held_out = min(2000 if learnable else args.batch_size, count)
        return Generated(count, *shape, split=0), Generated(held_out, *shape, split=1)
    if ":" not in args.dataset:
        raise _needs_support(f"--dataset {args.dataset}")
    if args.image_size:
        raise UserError("--image-size resizes built-in sets only: resize in your own dataset")
    sets = load_function("--dataset", args.dataset)()
    return sets if isinstance(sets, tuple) and is_pair(sets) else (sets, None)


def is_pair(sample: Any) -> bool:
    return isinstance(sample, tuple | list) and len(sample) == 2


def count_classes(*sets: Any, target_of: Callable[[Any], Any] = lambda sample: sample[1]) -> int:
    """From a `classes` attribute, the width of a float target, or else the largest label."""
    if hasattr(sets[0], "classes"):
        return len(sets[0].classes)
    if (first := torch.as_tensor(target_of(sets[0][0]))).is_floating_point():
        return first.numel()
    labels = (target_of(data[i]) for data in sets if data is not None for i in range(len(data)))
    return 1 + max(int(torch.as_tensor(label).max()) for label in labels)


@dataclass
class Slices:
    """One replica's slice of each global batch. A batch depends on the seed and its number only."""

    data: Any
    count: int
    args: argparse.Namespace
    replica: int
    replicas: int
    shuffle: bool
    chosen: Tensor | None = None  # which `count` samples of the data, if not the first
    collate: Callable[[list[Any]], Any] = default_collate

    def __getitem__(self, step: int) -> Any:
        size = self.args.batch_size
        seed = self.args.seed
        epoch, number = divmod(step, self.count // size) if self.shuffle else (None, step)
        whole = epoch_order(self.count, seed, epoch)[number * size : (number + 1) * size]
        generator = torch.Generator().manual_seed(derive_seed(seed, self.shuffle, step))
        draws = torch.randint(1 << 31, whole.shape, generator=generator)  # a seed for each sample
        indices, draws = (tensor.tensor_split(self.replicas)[self.replica] for tensor in (whole, draws))
        if not len(indices):
            return None
        return self.load(indices if self.chosen is None else self.chosen[indices], draws)

    def load(self, indices: Tensor, draws: Tensor) -> Any:
        if hasattr(self.data, "load_batch"):
            return self.data.load_batch(indices, draws)
        samples = []
        try:
            for index, draw in zip(indices.tolist(), draws.tolist(), strict=True):
                seed_all(draw)
                samples.append(self.data[index])
            return self.collate(samples)
        except UserError as error:
            return error  # raised in a loader worker, it would be buried in a traceback


@functools.lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int | None) -> Tensor:
    if epoch is None:
        return torch.arange(count)
    return torch.randperm(count, generator=torch.Generator().manual_seed(derive_seed(seed, "order", epoch)))


class _Loader:
    """The data, and which samples make this rank's slice of a step."""

    collate: Callable[[list[Any]], Any] = staticmethod(default_collate)
    chosen: Tensor | None = None  # the samples that --dataset-size takes, if not the first ones

    def __init__(self, args: argparse.Namespace, world: _World) -> None:
        self.args = args
        self.device = world.device
        self.own_data = ":" in args.dataset
        with world.first_rank_first():
            seed_all(derive_seed(args.seed, "data"))
            self.train, self.validation = self.load_sets()
            self.classes = args.num_classes or (len(self.train) and self.count_classes())
        self.samples = min(len(self.train), args.dataset_size or len(self.train))
        self.held_out = 0 if self.validation is None else len(self.validation)
        self.steps_per_epoch = max(1, self.samples // args.batch_size)
        self.last_step = min(args.epochs * self.steps_per_epoch, args.max_steps or sys.maxsize)
        if self.samples < args.batch_size and not args.evaluate:
            raise UserError(
                f"--batch-size {args.batch_size} exceeds the {self.samples} training samples: lower it"
            )
        if self.own_data and self.samples < len(self.train):  # the data may be sorted by class
            self.chosen = torch.tensor(random.Random(0).sample(range(len(self.train)), self.samples))
        targets = self.first(1).targets
        self.labels_a_sample = max(1, targets.numel()) if are_labels(targets) else 1

    def load_sets(self) -> tuple[Any, Any]:
        return _load_data(self.args)

    def count_classes(self) -> int:
        return count_classes(self.train, self.validation)

    def first(self, count: int) -> Batch:
        """A batch of the first samples, on the CPU."""
        data = self.train if self.samples else self.validation
        numbers = torch.arange(count) % len(data)
        with torch.random.fork_rng([]):  # loading a sample seeds the generator, and a model may be built next
            loaded = Slices(data, count, self.args, 0, 1, False, None, self.collate).load(numbers, numbers)
        return self.to_batch(loaded, CPU)

    def sample(self, replicas: int) -> Any:
        """The inputs of one replica's first batch."""
        return self.first(math.ceil(self.args.batch_size / replicas)).inputs

    def to_batch(self, loaded: Any, device: torch.device) -> Batch:
        if isinstance(loaded, UserError):
            raise loaded
        return Batch(*each_tensor(lambda tensor: tensor.to(device, non_blocking=True), loaded))

    def slices(self, data: Any, count: int, numbers: range, shuffle: bool, place: Place) -> Generator[Batch]:
        """This rank's slices of the batches with these numbers. An empty slice is left out."""
        if numbers and not shuffle and count - numbers[-1] * self.args.batch_size <= place.replica:
            numbers = numbers[:-1]  # validation's last batch is too short to reach this replica
        if 0 < place.stage < place.stages - 1:  # a middle stage needs neither inputs nor targets
            yield from (Batch(None, None) for _ in numbers)
            return
        chosen = self.chosen if shuffle else None
        slices: Any = Slices(
            data, count, self.args, place.replica, place.replicas, shuffle, chosen, self.collate
        )
        for loaded in self.iterate(slices, numbers):
            yield self.to_batch(loaded, self.device)

    def iterate(self, slices: Any, numbers: range) -> Iterable[Any]:
        return DataLoader(slices, None, sampler=numbers, num_workers=self.args.num_workers or 0)

    def split(self, batch: Batch, count: int) -> Iterator[Batch]:
        """The batch as `count` micro-batches, or as fewer if it has fewer rows."""
        return split_rows(batch, length(batch.targets), count) if count > 1 else iter([batch])

    def call(self, model: Callable[..., Any], inputs: Any) -> Any:
        return model(inputs)


# -------------------------------------------- Task --------------------------------------------


def convnet(num_classes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in (3, 16), (16, 32):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(7), nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(128, num_classes))


def cross_entropy(outputs: Any, targets: Tensor) -> Tensor:
    """Auxiliary outputs, as of GoogLeNet and Inception, count 0.3 each."""
    main, *auxiliary = (  # CUDA's autocast would leave the softmax in half precision
        nn.functional.cross_entropy(logits.float() if logits.itemsize < 4 else logits, targets)
        for logits in (outputs if isinstance(outputs, tuple) else [outputs])
        if logits is not None
    )
    return main + 0.3 * sum(auxiliary)


def count_hits(outputs: Any, targets: Any) -> list[Any]:
    """Top-1 hits, top-5 hits and labels. There are none unless the outputs score classes."""
    logits = outputs[0] if isinstance(outputs, tuple | list) else outputs
    scored = isinstance(logits, Tensor) and logits.dim() > 1 and are_labels(targets)
    if not scored or targets.shape != logits.shape[:1] + logits.shape[2:]:
        return [0, 0, 0]
    hits = logits.topk(min(5, logits.shape[1]), 1).indices == targets.unsqueeze(1)
    return [hits[:, 0].sum(), hits.sum() if logits.shape[1] > 5 else math.nan, (targets != PADDING).sum()]


def add_missing_momentum(optimizer: optim.Optimizer, *_: object) -> None:
    """Fused SGD fails if a parameter gets its first gradient later than the others do."""
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        if param.grad is not None and "momentum_buffer" not in optimizer.state[param]:
            optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


class _Task:
    """The model, the loss and the optimizer's settings."""

    load_function = staticmethod(_load_function)
    compile = staticmethod(nn.Module.compile)

    def __init__(self, args: argparse.Namespace, loader: _Loader) -> None:
        self.args = args
        self.loader = loader
        self.loss_fn = (
            cross_entropy if args.loss == "cross-entropy" else self.load_function("--loss", args.loss)
        )
        self.optimizer_class = OPTIMIZERS[args.optimizer]
        self.optimizer_options: dict[str, Any] = {"lr": args.lr, "weight_decay": args.weight_decay} | {
            "sgd": {"momentum": args.momentum, "nesterov": args.nesterov, "fused": True},
            "rmsprop": {"momentum": args.momentum},
        }.get(args.optimizer, {"betas": (args.momentum, 0.999), "fused": True})

    def build(self, lazy: bool) -> nn.Module:
        """The whole model. With `lazy`, a model that can do so leaves its layers to be built by a stage."""
        seed_all(derive_seed(self.args.seed, "model"))
        model = self.make_model(lazy)
        self.parameters = sum(map(Tensor.numel, model.parameters()))
        self.weight_bytes = sum(p.numel() * max(4, p.itemsize) for p in model.parameters() if p.requires_grad)
        return model.train()

    def make_model(self, lazy: bool) -> nn.Module:
        name = self.args.model
        classes = self.loader.classes
        if name == "convnet":
            return convnet(classes).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if ".py" not in name:
            raise _needs_support(f"--model {name}")
        make = self.load_function("--model", name)
        wanted = inspect.signature(make).parameters.values()
        if any(one.name == "num_classes" or one.kind is one.VAR_KEYWORD for one in wanted):
            return make(num_classes=classes)
        return make(classes) if any(one.default is one.empty for one in wanted) else make()

    def param_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        params = [param for param in model.parameters() if param.requires_grad]
        if not self.args.no_decay_norm:
            return [{"params": params}]
        vectors = [param for param in params if param.dim() <= 1]
        return [{"params": [p for p in params if p.dim() > 1]}, {"params": vectors, "weight_decay": 0.0}]

    def counted_loss(self, outputs: Any, targets: Any, sums: Tensor | None) -> tuple[Tensor, Any]:
        """The mean loss, and the count that it divides by. Adds to `sums`: see `_Meter.mean_scores`."""
        mean, count = loss if is_pair(loss := self.mean_loss(outputs, targets)) else (loss, None)
        count = torch.as_tensor(self.count(outputs, targets) if count is None else count).detach()
        # A batch of padding alone has the mean 0 / 0, so zero its loss and gradients. On a GPU we always
        # mask, because reading the count would wait for the device.
        if not count.is_cpu or not count:
            counts = (count != 0).to(mean.device)
            mean = mean.where(counts, 0)
            for tensor in tensors(outputs):
                if tensor.requires_grad:
                    tensor.register_hook(lambda grad: grad if grad is None else grad.where(counts, 0))
        if sums is not None:
            terms = [mean.detach().double() * count, count, *self.scores(outputs, targets)]
            for total, term in zip(sums, terms, strict=True):
                total += term
        return mean, count

    def mean_loss(self, outputs: Any, targets: Any) -> Any:
        if self.loss_fn is cross_entropy:
            return cross_entropy(*self.by_label(outputs, targets))
        return self.loss_fn(outputs, targets)

    def count(self, outputs: Any, targets: Any) -> Tensor | int:
        """What a bare mean divides by: the labels other than padding, or else the samples."""
        if self.loss_fn is cross_entropy and are_labels(targets):
            return (targets != PADDING).sum()
        return length(targets) * self.loader.labels_a_sample

    def scores(self, outputs: Any, targets: Any) -> list[Any]:
        """Top-1 hits, top-5 hits, labels and samples."""
        return [*count_hits(*self.by_label(outputs, targets)), length(targets)]

    def by_label(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        """Logits and targets as torch's losses take them. A sequence model has its classes last."""
        classes_last = (
            isinstance(outputs, Tensor) and are_labels(targets) and outputs.shape[:-1] == targets.shape
        )
        if classes_last and outputs.shape[2:] != targets.shape[1:]:
            return outputs.flatten(0, -2), targets.flatten()
        return outputs, targets

    def autocast(self) -> torch.autocast:
        precision = self.args.precision
        return torch.autocast(self.loader.device.type, PRECISIONS[precision], enabled=precision != "fp32")


# -------------------------------------------- Meter --------------------------------------------


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent) + "\n"


def peak_memory(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "win32":  # which keeps no such count for us
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Span(NamedTuple):
    label: str
    start: Any
    end: Any


class _Clock:
    """Times the labelled spans of a step, as in `with clock("wait"):`."""

    now: Callable[[], Any] = time.perf_counter

    def __init__(self, device: torch.device) -> None:
        self.restart()

    def restart(self) -> None:
        self.spans: list[Span] = []
        self.start = self.now()

    @contextmanager
    def __call__(self, label: str) -> Iterator[None]:
        start = self.now()
        yield
        self.spans.append(Span(label, start, self.now()))

    def lap(self) -> tuple[float, list[Span]]:
        """The seconds since the last lap, and the spans within them."""
        zero = self.start
        spans = self.spans
        self.restart()
        return self.start - zero, [Span(label, start - zero, end - zero) for label, start, end in spans]


_HEADER = (
    "{job.strategy}: {args.model} ({job.parameters:,} parameters) on {args.dataset} "
    "({job.samples:,} samples, {held_out})\n"
    "{job.last_step} steps, {job.steps_per_epoch} an epoch; batch {args.batch_size}, "
    "micro-batches {args.micro_batches}, {args.optimizer} at {args.lr:g}, {args.precision}\n"
    "world size {job.world_size}, {device}, {backend}, threads a rank {threads}, torch {torch}"
)
SCORES = {
    "loss": "validation loss {:.4f}",
    "top1": "top-1 {:.2f}%",
    "top5": "top-5 {:.2f}%",
    "perplexity": "perplexity {:,.2f}",
}
SUMMARY = (
    "{samples_per_second:,.1f} samples/s (quartiles {samples_per_second_quartiles[0]:,.1f} to "
    "{samples_per_second_quartiles[1]:,.1f}); a step: data {data_seconds:.4f} s, compute "
    "{compute_seconds:.4f} s, waiting {wait_seconds:.4f} s\npeak memory {peak_memory_bytes:,.0f} MB, "
    "optimizer state {optimizer_state_bytes:,.2f} MB, sent {bytes_sent_per_step:,.3f} MB a step"
)


def summarize_timings(timings: np.ndarray, args: argparse.Namespace) -> dict[str, Any]:
    if not len(timings):
        return dict.fromkeys(["samples_per_second", "step_seconds", "bytes_sent_per_step"])
    steps = timings[min(args.skip_steps, len(timings) // 2) :]
    total, data, wait, sent = steps.transpose(2, 0, 1)  # each is steps by ranks
    fast, median, slow = np.quantile(total.max(1), [0.25, 0.5, 0.75]).tolist()
    split = {"data_seconds": data, "compute_seconds": total - data - wait, "wait_seconds": wait}
    by_rank = {key: np.median(values, 0).tolist() for key, values in split.items()}
    return {
        "samples_per_second": args.batch_size / median,
        "samples_per_second_quartiles": [args.batch_size / slow, args.batch_size / fast],
        "step_seconds": median,
        "step_seconds_quartiles": [fast, slow],
        **{key: statistics.fmean(values) for key, values in by_rank.items()},
        "by_rank": by_rank | {"idle_share": np.median(wait / total, 0).tolist()},
        "bytes_sent_per_step": statistics.median_high(sent.mean(1)[-3:]),
    }


class _Meter:
    """Times, bytes and scores, for the screen, metrics.jsonl and result.json."""

    SUMS = 6  # see `mean_scores`

    def __init__(self, world: _World, loader: _Loader, out: Path) -> None:
        self.world = world
        self.loader = loader
        self.metrics_path = out / "metrics.jsonl"
        self.history: list[dict[str, Any]] = []  # that file's lines, on rank 0
        self.elapsed = 0.0
        self.clock = _Clock(world.device)
        self.timeline: list[Span] = []  # of the last step
        # For each step and rank: the total, loading and waiting seconds, and the bytes sent. It is one
        # array, because many small tensors would fragment the heap between the large ones.
        self.timings = array.array("d")
        self.sums = torch.zeros(self.SUMS, dtype=torch.float64, device=world.device)  # of this step
        self.scores: dict[str, Any] | None = None  # of the last validation
        self.scored_at = -1

    def end_step(self, line: dict[str, Any], bytes_sent: float) -> None:
        figures = self.world.everyone(self.figures(*self.clock.lap(), bytes_sent, self.sums))
        self.record_step(line, np.array(figures))

    def figures(self, seconds: float, spans: list[Span], bytes_sent: float, sums: Tensor) -> list[float]:
        """This rank's row for `record_step`."""
        self.timeline = spans
        data, wait = (
            sum(end - start for label, start, end in spans if label == kind) for kind in ("data", "wait")
        )
        return [seconds, data, wait, bytes_sent, *sums.tolist()]

    def record_step(self, line: dict[str, Any], figures: np.ndarray) -> None:
        """Log a step, given a row of `figures` for each rank."""
        if self.world.rank:
            return
        self.timings.extend(figures[:, :4].flat)
        seconds = figures[:, 0].max()  # of the slowest rank
        self.elapsed += seconds
        scores = self.mean_scores(figures[:, 4:].sum(0).tolist())
        self.log(line | {"loss": scores["loss"], "top1": scores["top1"], "seconds": seconds})
        self.show_progress(line["step"], scores)

    @staticmethod
    def mean_scores(sums: Any) -> dict[str, Any]:
        """`sums` add up over micro-batches, ranks and steps. `_Task.counted_loss` adds to them."""
        loss, counts, top1, top5, labels, samples = sums
        return {
            "top1": 100 * top1 / (labels or math.nan),
            "top5": 100 * top5 / (labels or math.nan),
            "loss": loss / (counts or math.nan),
            "samples": int(samples),
        }

    def show_progress(self, step: int, scores: dict[str, Any]) -> None:
        if step % 100 == 0:
            self.world.say(f"step {step}  loss {scores['loss']:.4f}")

    def log(self, line: dict[str, Any]) -> None:
        self.history.append(line := line | {"elapsed": self.elapsed})
        with self.metrics_path.open("a") as file:
            file.write(to_json(line))

    def epoch_mean(self, key: str) -> float:
        lines = self.history[-self.loader.steps_per_epoch - 2 :]
        values = [line.get(key) for line in lines if line["epoch"] == lines[-1]["epoch"]]
        return statistics.fmean(
            [value for value in values if value is not None and math.isfinite(value)] or [math.nan]
        )

    def validated(self, step: int, scores: dict[str, Any] | None) -> None:
        self.scores = scores
        self.scored_at = step
        epoch = step / self.loader.steps_per_epoch
        shown = [f"epoch {epoch:.4g}/{self.loader.args.epochs}", f"train loss {self.epoch_mean('loss'):.4f}"]
        shown += [form.format(scores[key]) for key, form in SCORES.items() if scores and key in scores]
        self.world.say("  ".join(part for part in shown if "nan" not in part))
        if scores and self.history:  # only rank 0 of a training run has a history
            self.log({"step": step, "epoch": math.ceil(epoch), "validation": scores})

    def summary(self, trainee: Trainee) -> dict[str, Any]:
        """The measurements in result.json."""
        world = self.world
        return summarize_timings(np.reshape(self.timings, (-1, world.world_size, 4)), self.loader.args) | {
            "peak_memory_bytes": max(world.everyone(peak_memory(world.device))),
            "optimizer_state_bytes": max(world.everyone(sum(value.nbytes for value in trainee.state()))),
            "train_loss": self.epoch_mean("loss"),
            "train_top1": self.epoch_mean("top1"),
            "validation": self.scores,
            "timeline": world.everyone(self.timeline),
        }

    def show_summary(self, result: dict[str, Any]) -> None:
        megabytes = {key: value / 1e6 for key, value in result.items() if "bytes" in key and value}
        self.world.say(SUMMARY.format_map(result | megabytes))


# ------------------------------------------ The job ------------------------------------------


class Engine(Protocol):
    """What a strategy offers the job: its optimizer, or its pipeline."""

    loss_scale: float  # the job sets it, and the step divides the gradients by it
    timer: Callable[[str], AbstractContextManager[Any]]  # the job sets it; "wait" marks idle time
    bytes_sent: float  # the job zeroes it before each step
    grad_norm: float | None

    @property
    def step_skipped(self) -> bool: ...


Evaluate = Callable[..., None]  # it takes inputs, targets, and a function of outputs and targets to call


def in_pieces(
    predict: Callable[..., Any],
    count: int,
    loader: _Loader,
    inputs: Any,
    targets: Any,
    score: Callable[..., Any],
) -> None:
    """The default `Evaluate`, which scores a batch in `count` micro-batches."""
    for piece in loader.split(Batch(inputs, targets), count):
        if (outputs := loader.call(predict, piece.inputs)) is not None:
            score(outputs, piece.targets)


@dataclass
class Trainee:
    """What a script hands to `Job.start`."""

    model: nn.Module
    optimizer: optim.Optimizer
    engine: Engine
    predict: Callable[..., Any]
    evaluate: Evaluate
    layout: dict[str, Any]

    def state(self) -> list[Tensor]:
        values = [value for state in self.optimizer.state.values() for value in state.values()]
        values += getattr(self.optimizer, "masters", [])
        return [value for value in values if isinstance(value, Tensor) and value.dim()]

    def copy_buffers(self) -> dict[str, Tensor]:
        buffers: Any = dict(self.model.named_buffers())
        return dict(zip(buffers, buffers and torch._foreach_mul([*buffers.values()], True), strict=True))

    def restore_buffers(self, copies: dict[str, Tensor]) -> None:
        """After a skipped step, whose forward may have left NaN in BatchNorm's statistics."""
        for name, buffer in self.model.named_buffers():
            if name in copies and copies[name].shape == buffer.shape:
                buffer.detach().copy_(copies[name])


@dataclass
class Progress:
    step: int = 0
    loss_scale: float = 1.0
    steps_at_scale: int = 0
    skipped_steps: int = 0
    skipped: int = 0  # in a row

    def advance(self, skipped: bool, scaling: bool) -> None:
        self.step += 1
        self.skipped_steps += skipped
        self.skipped = self.skipped + 1 if skipped else 0
        if scaling:  # every rank saw the same overflow, so all scale alike
            self.steps_at_scale = 0 if skipped else (self.steps_at_scale + 1) % STEPS_TO_DOUBLE_SCALE
            if not self.steps_at_scale:
                self.loss_scale = max(1.0, self.loss_scale * (0.5 if skipped else 2))


@contextmanager
def open_job(strategy: str, parser: Parser, argv: list[str] | None) -> Iterator[Job]:
    """Join the process group, or make one. On the way out, clean up and report any error once."""
    argv = sys.argv[1:] if argv is None else argv
    make_job = support("job").Job if HAS_SUPPORT else Job
    borrowed = dist.is_initialized()
    try:
        with ExitStack() as cleanup:
            job = make_job(strategy, parse(parser, argv), argv, cleanup)
            device, watch = job.join()
            with watch or nullcontext():
                job.set_up(device)
                yield job
    except Exception as error:
        if not is_explained(error):
            raise
        if borrowed:  # whoever made the group reports errors in their own way
            raise UserError(error) if type(error) is ValueError else error from None
        raise SystemExit(f"error: {error}" if _first_to_fail() else 1) from None


def _first_to_fail() -> bool:
    """Among this machine's ranks. torchrun gives them neighbouring folders for their logs."""
    if log := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        with suppress(FileExistsError):
            Path(log).parent.with_name("failed").mkdir()
            return True
    return not log


class Job:
    """The calls that a training loop makes. Every rank makes each of them."""

    # A job also has the attributes of its parts that `_JOB_ATTRIBUTES` lists. The scripts use these.
    device: torch.device
    world_size: int
    steps_per_epoch: int
    optimizer_class: type[optim.Optimizer]
    optimizer_options: dict[str, Any]
    sample: Callable[..., Any]
    param_groups: Callable[[nn.Module], list[dict[str, Any]]]
    autocast: Callable[[], torch.autocast]

    def __init__(self, strategy: str, args: argparse.Namespace, argv: list[str], cleanup: ExitStack) -> None:
        self.strategy = strategy
        self.args = args
        self.argv = argv
        self.cleanup = cleanup
        self.progress = Progress(loss_scale=65536.0 if args.precision == "fp16" else 1.0)
        self.notes: list[str] = []  # for result.json and the report
        self.resumed = ""  # the strategy that wrote the checkpoint, if this job resumes one
        self.saved_layout: dict[str, Any] = {}  # what that strategy passed to `start` as `layout`
        self.half_weights = False  # whether `cast` has made the weights bfloat16
        self.counts: list[Tensor] | None = None  # each micro-batch's count of targets; None outside `split`

    # Setting up.

    def join(self) -> tuple[torch.device, AbstractContextManager[Any] | None]:
        """Choose the device, and make a process group if there is none."""
        for key in "resume", "init_from", "evaluate", "collate", "tensorboard":
            if getattr(self.args, key):
                raise _needs_support("--" + key.replace("_", "-"))
        device, backend = _choose_device(self.args)
        if not dist.is_initialized():  # without torchrun, there is one rank
            alone: Any = (
                {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            )
            dist.init_process_group(backend, timeout=timedelta(seconds=self.args.timeout), **alone)
            self.cleanup.callback(dist.destroy_process_group)
        return device, None

    def set_up(self, device: torch.device) -> None:
        self.world = _World(self.args, device, self.cleanup)
        self.loader = _Loader(self.args, self.world)
        self.task = _Task(self.args, self.loader)
        self.out = self.choose_folder()
        self.meter = _Meter(self.world, self.loader, self.out)
        self.world.say(
            "There is no support/ folder beside common.py, so checkpoints are off, bf16-weights means bf16, "
            "and --loss is taken for a mean over samples unless it returns (mean, count)."
        )

    def choose_folder(self) -> Path:
        name = f"runs/{self.strategy}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        return Path(self.args.out or self.world.share(name)).expanduser()

    def build_model(self, cast: bool = False) -> nn.Module:
        """The whole model, on this rank's device."""
        model = self.task.build(lazy=False)
        return (self.cast(model) if cast else model).to(self.device)

    def build_layers(self, stages: int) -> nn.Sequential:
        """The model as a sequence of layers, on the CPU or still unbuilt."""
        model: Any = self.task.build(lazy=True)
        if type(model).forward is nn.Sequential.forward and len(model) >= stages:
            return model
        return self.cut(model, stages)

    def cut(self, model: nn.Module, stages: int) -> nn.Sequential:
        raise _needs_support("a --model that is not an nn.Sequential")

    def cast(self, model: nn.Module) -> nn.Module:
        """The full job casts the weights to the dtype that --precision asks for. This one keeps them."""
        return model

    def start(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        engine: Engine | None = None,
        predict: Callable[[Any], Any] | None = None,
        stages: int = 1,
        layout: dict[str, Any] | None = None,
        header: list[str] | None = None,
        evaluate: Evaluate | None = None,
    ) -> None:
        """Load any saved state, take the run's folder and print the header.

        `model` is what this rank holds: one of `stages` parts. `engine` is what communicates, if
        the optimizer does not. `layout` goes into checkpoints and comes back as `saved_layout`.
        Validation calls `evaluate`, or else `predict` on each batch, or else `model` on each micro-batch.
        """
        args = self.args
        world = self.world
        self.place = Place(*divmod(world.rank, stages), world.world_size // stages, stages)
        communicator: Any = engine or optimizer
        communicator.timer = self.meter.clock
        evaluate = evaluate or functools.partial(
            in_pieces, predict or model, 1 if predict else args.micro_batches, self.loader
        )
        self.trainee = Trainee(model, optimizer, communicator, predict or model, evaluate, layout or {})
        if args.batch_size < self.place.replicas:
            raise UserError(
                f"--batch-size {args.batch_size} cannot feed {self.place.replicas} ranks: raise it"
            )
        self.open_run()
        if args.optimizer == "sgd" and args.momentum:
            getattr(optimizer, "inner", optimizer).register_step_pre_hook(add_missing_momentum)
        if args.compile:
            self.task.compile(model)
        self.print_header(header or [])

    def open_run(self) -> None:
        if self.meter.metrics_path.exists():
            raise UserError(f"--out {self.out} holds an earlier run: give another folder")
        self.out.mkdir(parents=True, exist_ok=True)

    def print_header(self, own_lines: list[str]) -> None:
        count = self.loader.held_out
        held_out = f"{count:,} for validation" if count else "no validation set"
        header = _HEADER.format(job=self, args=self.args, held_out=held_out, **self.world.environment)
        self.world.say("\n".join([header, *own_lines]))

    # One step, in running order.

    def batches(self) -> Iterator[Batch]:
        """This rank's slice of each remaining batch, with the step's learning rate and seed set."""
        args, loader, trainee, progress = self.args, self.loader, self.trainee, self.progress
        source = self.load(loader.train, loader.samples, range(progress.step, loader.last_step), shuffle=True)
        self.cleanup.callback(source.close)  # which ends the loader's workers
        self.meter.clock.restart()
        while progress.step < loader.last_step:
            with self.meter.clock("data"):
                batch = next(source)
            self.lr = learning_rate(args, progress.step, loader.steps_per_epoch)
            for group in trainee.optimizer.param_groups:
                group["lr"] = self.lr
            trainee.engine.loss_scale = progress.loss_scale
            trainee.engine.bytes_sent = 0.0
            # Seeding every step makes dropout exact after a resume, with no random state to save.
            seed_all(seed := derive_seed(args.seed, "step", progress.step, self.world.rank))
            if self.device != CPU:
                torch.get_device_module(self.device).manual_seed(seed)
            self.buffers_before = trainee.copy_buffers()
            self.meter.sums.zero_()
            yield batch

    def load(self, data: Any, count: int, numbers: range, shuffle: bool) -> Generator[Batch]:
        return self.loader.slices(data, count, numbers, shuffle, self.place)

    @property
    def slice_size(self) -> int:
        return len(range(self.place.replica, self.args.batch_size, self.place.replicas))

    @property
    def slice_weight(self) -> float:
        """This rank's batch size divided by the replicas' mean batch size."""
        return self.slice_size * self.place.replicas / self.args.batch_size

    def split(self, batch: Batch) -> Iterator[Batch]:
        self.counts = []
        yield from self.loader.split(batch, self.args.micro_batches)
        self.counts = None

    def counted_loss(self, outputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
        """The mean loss and its count, for an engine that weights by it. Training's calls are logged."""
        return self.task.counted_loss(outputs, targets, self.meter.sums if torch.is_grad_enabled() else None)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """The mean loss, weighted so that a plain mean over uneven replicas is the batch's."""
        mean, _ = self.counted_loss(outputs, targets)
        return mean * self.slice_weight

    def scaled_loss(self, model: nn.Module, micro_batch: Batch) -> Tensor:
        """What to call `backward()` on, so that the mean of the ranks' gradients is the whole batch's."""
        with self.autocast():
            mean, count = self.counted_loss(self.loader.call(model, micro_batch.inputs), micro_batch.targets)
        loss = mean * self.slice_weight
        # The built-in data has no padding, so only the user's own code needs this correction.
        if self.counts is not None and (
            self.loader.own_data or self.args.collate or self.task.loss_fn is not cross_entropy
        ):
            unpadded = micro_batch.share * self.slice_size * self.loader.labels_a_sample
            self.counts.append(count.to(self.device, torch.float64, non_blocking=True))
            loss = (
                loss * self.counts[-1] / unpadded * (self.correct_for(self.counts) if micro_batch.last else 1)
            )
        return loss * (micro_batch.share * self.progress.loss_scale)

    def correct_for(self, counts: list[Tensor]) -> Tensor:
        """Rescale the gradients so far by the batch's true count, and return the factor.

        A micro-batch's weight is its count of targets divided by the global batch's, which is known only
        before the last backward. The earlier micro-batches assumed a batch without padding.
        """
        total = torch.stack(counts).sum()
        with self.meter.clock("wait"):
            dist.all_reduce(total, group=self.world.control if total.is_cpu else None)
        factor = torch.where(total > 0, self.args.batch_size * self.loader.labels_a_sample / total, 1)
        grads = [param.grad.data for param in self.trainee.model.parameters() if param.grad is not None]
        if grads:
            torch._foreach_mul_(grads, factor)  # through `data`, or the strategy would refuse it as an edit
        return factor

    def end_step(self) -> None:
        """Log the step, adjust the loss scale, and validate at the end of an epoch."""
        progress = self.progress
        engine = self.trainee.engine
        if engine.step_skipped:
            self.trainee.restore_buffers(self.buffers_before)
        line = {
            "step": progress.step + 1,
            "epoch": progress.step // self.steps_per_epoch + 1,
            "lr": self.lr,
            "skipped": engine.step_skipped,
            "grad_norm": engine.grad_norm,
            "loss_scale": progress.loss_scale,
        }
        self.meter.end_step(line, engine.bytes_sent)
        progress.advance(engine.step_skipped, scaling=self.args.precision == "fp16")
        every_step_skipped = progress.skipped == self.loader.last_step and progress.loss_scale == 1
        if every_step_skipped or progress.skipped >= MOST_SKIPPED_STEPS:
            raise UserError(
                f"the loss or its gradient was not finite for {progress.skipped} steps in a row: "
                "lower --lr, or check the data"
            )
        self.between_steps()

    def between_steps(self) -> None:
        if self.progress.step % self.steps_per_epoch == 0:
            self.validate()
            self.meter.clock.restart()

    # Validation and results.

    def validate(self) -> None:
        """Score every validation sample once."""
        loader = self.loader
        trainee = self.trainee
        sums = torch.zeros_like(self.meter.sums)
        add_scores = functools.partial(self.task.counted_loss, sums=sums)
        numbers = range(math.ceil(loader.held_out / self.args.batch_size))
        trainee.model.eval()
        with self.averaged_buffers(), torch.no_grad():
            for batch in self.load(loader.validation, loader.held_out, numbers, shuffle=False):
                with self.autocast():
                    trainee.evaluate(batch.inputs, batch.targets, add_scores)
        trainee.model.train()
        dist.all_reduce(totals := sums.cpu(), group=self.world.control)
        scores = self.meter.mean_scores(totals.tolist()) if loader.held_out else None
        self.meter.validated(self.progress.step, scores)

    @contextmanager
    def averaged_buffers(self) -> Iterator[None]:
        """Within this, BatchNorm has the mean of its replicas' statistics."""
        buffers = [
            value for key, value in self.trainee.model.state_dict().items() if key.endswith(STATISTICS)
        ]
        own = [buffer.to(CPU, copy=True) for buffer in buffers]
        replicas = self.world.everyone(own)[self.place.stage :: self.place.stages]
        with ExitStack() as undo:
            for buffer, before, *copies in zip(buffers, own, *replicas, strict=True):
                undo.callback(buffer.copy_, before)
                buffer.copy_(torch.stack(copies).mean(0))
            yield

    def weights(self) -> dict[str, Tensor]:
        """The whole model's state, on rank 0's CPU."""
        with self.averaged_buffers():
            own = each_tensor(lambda tensor: tensor.to(CPU, copy=True), self.trainee.model.state_dict())
        stages = self.world.everyone({} if self.place.replica else own)
        return {key: value for stage in stages for key, value in stage.items()}

    def save_weights(self, name: str) -> None:
        weights = self.weights()
        if self.world.rank == 0:
            torch.save(weights, self.out / name)

    def finish(self, **own_results: Any) -> None:
        """Write `model.pt` and `result.json`, and print the summary."""
        world = self.world
        progress = self.progress
        if self.meter.scored_at != progress.step:
            self.validate()
        self.save_weights("model.pt")
        result = {
            "format": 1,
            "strategy": self.strategy,
            "world_size": world.world_size,
            "steps": progress.step,
            "skipped_steps": progress.skipped_steps,
            "weight_bytes": self.task.weight_bytes,
            **own_results,
            "notes": self.notes,
            "args": vars(self.args),
            "environment": world.environment,
            **self.meter.summary(self.trainee),
        }
        if world.rank == 0:
            self.write_result(result)
        if self.meter.timings:
            self.meter.show_summary(result)
        if progress.skipped_steps:
            world.say(f"{progress.skipped_steps} of {progress.step} steps were skipped, as not finite")
        world.say("\n".join([*self.notes, f"results: {self.out}"]))
        dist.barrier(world.control)

    def write_result(self, result: dict[str, Any]) -> None:
        (self.out / "result.json").write_text(to_json(result, indent=1))

    if not TYPE_CHECKING:  # so that mypy still finds a misspelt name

        def __getattr__(self, name):
            return object.__getattribute__(vars(self).get(_JOB_ATTRIBUTES.get(name), self), name)

        def __setattr__(self, name, value):
            object.__setattr__(vars(self).get(_JOB_ATTRIBUTES.get(name), self), name, value)


# ------------------------------- Forwarding, and the way to support/ -------------------------------

# Which part of a job holds each attribute: `job.rank` is `job.world.rank`, and so on.
_JOB_ATTRIBUTES = {
    name: part
    for part, names in {
        "world": "device rank world_size local_rank control environment say everyone share gather "
        "require_same first_rank_first",
        "loader": "train validation classes samples held_out steps_per_epoch last_step own_data text collate "
        "keywords chosen first sample",
        "task": "loss_fn optimizer_class optimizer_options parameters trainable frozen weight_bytes shapes "
        "ties build param_groups autocast",
        "meter": "clock history elapsed timings timeline sums scores scored_at best shown pending board "
        "signal stopping peak_memory record flush log epoch_mean",
        "progress": "step skipped skipped_steps loss_scale steps_at_scale",
        "trainee": "model optimizer engine predict evaluate layout",
        "place": "replica stage replicas stages",
    }.items()
    for name in names.split()
}


def support(name: str, flag: str = "") -> Any:
    """Import a module of support/. `flag` is what to blame if that folder is absent."""
    if not HAS_SUPPORT:
        raise _needs_support(flag)
    return importlib.import_module(f"{__package__}.support.{name}" if __package__ else f"support.{name}")


def __getattr__(name: str) -> Any:
    """Forward the names in support/released.py. Without support/, `Loader` is `_Loader`, and so on."""
    if HAS_SUPPORT and not name.startswith("_"):
        return support("released").find(name)
    if f"_{name}" not in globals():
        raise AttributeError(f"common.py has no {name}: it may need the support/ folder beside it")
    return globals()[f"_{name}"]
