"""What the four scripts share: flags, the default job, setup and cleanup, loading and timing.

A script's loop talks to a `Job`, which joins a `World`, a `Loader`, a `Task` and a `Meter`. With one
script this is a whole program. `support/` adds named data, models and checkpoints.
"""

from __future__ import annotations

import argparse
import array
import copy
import ctypes
import functools
import importlib.util
import inspect
import json
import math
import multiprocessing
import os
import platform
import random
import re
import signal
import statistics
import sys
import threading
import time
import uuid
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol, cast

import filelock
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.utils.data import DataLoader, IterableDataset, default_collate

if TYPE_CHECKING:
    from support.extras import Extras
    from support.failures import Watch

HERE = Path(__file__).resolve().parent
HAS_SUPPORT = (HERE / "support" / "checkpoints.py").exists()
OPTIMIZERS = {"sgd": optim.SGD, "adam": optim.Adam, "adamw": optim.AdamW, "rmsprop": optim.RMSprop}
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS["bf16-weights"] = torch.bfloat16
PER_MACHINE_FLAGS = ("data_dir", "out", "resume", "threads", "num_workers")
MOST_SKIPPED_STEPS = 30  # in a row; fp16's scale needs 16 of them to fall to 1
STEPS_TO_DOUBLE_SCALE = 2000
WATCHED_STEPS = 2  # for their memory; the first makes the optimizer's state
LARGEST_IMAGE_SIDE = 4096
MOST_SAMPLES = 10**8
MOST_CLASSES = 10**6
LONGEST_TIMEOUT = 10**9
STATISTICS = ("running_mean", "running_var")
CPU = torch.device("cpu")
PADDING = -100  # a target that does not count, as in torch's losses


class UserError(ValueError):
    """A mistake in the flags, the data or the files. Its message has the cause and the remedy."""


def is_explained(error: BaseException) -> bool:
    """Whether the message says it all, so that a traceback would only hide it."""
    return isinstance(error, UserError | OSError)


def support(name: str, flag: str = "") -> Any:
    if not HAS_SUPPORT:
        raise UserError(f"{flag} needs the support/ folder beside common.py")
    return importlib.import_module(f"{__package__}.support.{name}" if __package__ else f"support.{name}")


def extras(flag: str = "") -> Extras:
    """The one way from here into support/. `flag` is what to blame if that is absent."""
    return support("extras", flag).Extras()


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
    """The shared flags, and an empty group for the script's own."""
    parser = Parser(description=(doc or "").split("\n")[0], formatter_class=Help, allow_abbrev=False)
    own = parser.add_argument_group(strategy)
    count = number(int, least=1)
    whole = number(int, least=0)
    positive = number(float, above=0)
    amount = number(float, least=0)
    side = number(int, least=4, most=LARGEST_IMAGE_SIDE)
    samples = number(int, least=1, most=MOST_SAMPLES)
    classes = number(int, least=1, most=MOST_CLASSES)
    tokens = number(int, least=1, most=1 << 20)
    threads = number(int, least=1, most=1024)
    workers = number(int, least=0, most=256)
    seconds = number(float, above=0, most=LONGEST_TIMEOUT)

    add = parser.add_argument_group("data").add_argument
    sets = "synthetic, fake, cifar10, cifar100, mnist, fashion-mnist, folder, text"
    add("--dataset", default="synthetic", help=f"{sets} or FILE.py:function")
    add("--data-dir", default="data", help="where the data is, or is downloaded to")
    add("--dataset-size", type=samples, help="training samples (default: all; 12800 if generated)")
    add("--image-size", type=side, help="side (default: the set's own; 32 if generated; 224 for folder)")
    add("--num-classes", type=classes, help="(default: the data's; 10 if generated)")
    add("--seq-length", type=tokens, help="tokens a sample, for text (default: 128)")
    add("--collate", help="FILE.py:function that turns a list of samples into a batch")
    add = parser.add_argument_group("model").add_argument
    models = "convnet, plainnet, resnet20 to 110, amoebanet-d:L,D, gpt:L,D, hf:NAME, a torchvision classifier"
    add("--model", default="convnet", help=f"{models} or FILE.py:function")
    add("--init-from", help="starting weights: a state_dict or a checkpoint")
    add("--loss", default="cross-entropy", help="or FILE.py:function of outputs and targets")
    add("--compile", action="store_true", help="torch.compile the model, or the stage")
    add = parser.add_argument_group("recipe").add_argument
    add("--epochs", type=count, default=3, help="the schedule's length")
    add("--max-steps", type=count, help="stop at this step, without changing the schedule")
    add("--batch-size", type=count, default=128, help="samples a step, over all ranks")
    add("--micro-batches", type=count, default=1, help="accumulation steps, or pipeline chunks")
    add("--optimizer", type=str.lower, choices=list(OPTIMIZERS), default="sgd", help="the update rule")
    add("--lr", type=amount, help="used as given (default: 0.05 for sgd, else 0.001)")
    add("--momentum", type=number(float, least=0, most=1), default=0.9, help="or Adam's beta 1")
    add("--nesterov", action="store_true", help="for sgd")
    add("--weight-decay", type=amount, default=5e-4, help="as the optimizer defines it")
    add("--no-decay-norm", action="store_true", help="no weight decay on norms and biases")
    add("--lr-schedule", choices=["cosine", "step", "constant"], default="cosine", help="after warm-up")
    add("--lr-milestones", nargs="+", action=listing(amount), help="epochs (default: 50%%, 75%%)")
    add("--warmup-epochs", type=amount, default=0.0, help="of linear rise in the rate")
    add("--clip-grad", type=positive, help="largest global gradient norm")
    add(
        "--precision",
        type=str.lower,
        choices=list(PRECISIONS),
        default="fp32",
        help="of autocast, or weights too",
    )
    add("--seed", type=whole, default=0, help="of weights, order, augmentation and dropout")
    add = parser.add_argument_group("machine").add_argument
    devices = dict.fromkeys(["auto", "cpu", "cuda", (torch.accelerator.current_accelerator() or CPU).type])
    add("--device", choices=list(devices), default="auto", help="auto: a GPU each, if there are enough")
    add("--backend", choices=["auto", "gloo", "nccl"], default="auto", help="auto: torch's choice")
    add("--threads", type=threads, help="for each rank (default: an equal share of the cores)")
    add("--num-workers", type=workers, help="loader processes a rank (default: 4 for folder, 2 on a GPU)")
    add("--timeout", type=seconds, default=600.0, help="seconds to wait for another rank")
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
    momentum_sgd = args.optimizer == "sgd" and args.momentum
    no_tensorboard = args.tensorboard and not importlib.util.find_spec("tensorboard")
    trained = args.init_from or args.resume or args.model.startswith("hf:")
    of_tokens = args.dataset == "text" or args.model.startswith("gpt:")
    for mistake, message in [
        (args.nesterov and not momentum_sgd, "--nesterov needs --optimizer sgd and a --momentum"),
        (args.lr_milestones and args.lr_schedule != "step", "--lr-milestones needs --lr-schedule step"),
        (args.seq_length and not of_tokens, "--seq-length is for --dataset text, or --model gpt:L,D"),
        (args.evaluate and not trained, "--evaluate needs --init-from or --resume"),
        (args.resume is True and not args.out, "--resume needs a PATH or an --out"),
        (no_tensorboard, "--tensorboard needs `pip install tensorboard`"),
    ]:
        if mistake:
            parser.error(message)
    for flag in "resume", "init-from", "collate":
        if getattr(args, flag.replace("-", "_")):
            extras(f"--{flag}")
    return args


def load_function(flag: str, text: str, required: bool = True) -> Any:
    """The function that `FILE.py:function` names. The file can import its neighbours."""
    file, _, name = text.rpartition(":")
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"{flag} {text}: there is no such file; give FILE.py:function")
    module, key = sys.modules.get(path.stem), path.stem
    as_theirs = extras().neighbours_first(path.parent) if HAS_SUPPORT else lambda function: function
    if getattr(module, "__file__", None) != str(path):
        key = key if module is None else f"{key}_{uuid.uuid4().hex}"
        spec: Any = importlib.util.spec_from_file_location(key, path)
        sys.path.append(str(path.parent))
        module = sys.modules[key] = importlib.util.module_from_spec(spec)
        as_theirs(spec.loader.exec_module)(module)
    if not required and not inspect.isfunction(getattr(module, name, None)):
        return None
    if not callable(getattr(module, name, None)):
        raise UserError(f"{flag} {text}: {path.name} has no function called {name!r}")
    return as_theirs(getattr(module, name))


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


def accelerator() -> str | None:
    """The kind of this machine's cards, if torch has a backend for them. It has none for Apple's."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return (
        found.type
        if found and dist.Backend.default_device_backend_map.get(found.type, "gloo") != "gloo"
        else None
    )


class Cards(NamedTuple):
    """What one rank sees. Ranks may see all of their machine's cards, or one each."""

    host: str
    names: list[str]
    current: int


def visible_cards() -> Cards:
    if not (kind := accelerator()):
        return Cards(platform.node(), [], 0)
    cards = map(torch.get_device_module(kind).get_device_properties, range(torch.accelerator.device_count()))
    names = [str(getattr(card, "uuid", "")) for card in cards]
    return Cards(platform.node(), names, torch.accelerator.current_device_index())


def everyones_cards(store: dist.Store, rank: int, world_size: int, own: Cards) -> list[Cards]:
    """Through the store, as the choice of a backend depends on it."""
    job = (store.add("cards", 1) - 1) // world_size  # a borrowed group may serve many
    store.set(f"cards/{job}/{rank}", json.dumps(own))
    return [Cards(*json.loads(store.get(f"cards/{job}/{peer}"))) for peer in range(world_size)]


def choose_device(
    args: argparse.Namespace, seen: list[Cards] | None = None, rank: int = 0
) -> tuple[torch.device, str]:
    """A card each if all ranks can have one, and else the CPU for all. `seen` is what each rank sees."""
    if seen is None:
        seen = [visible_cards()] * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        rank = int(os.environ.get("LOCAL_RANK", 0)) % len(seen)
    if args.device == "cpu" and args.backend == "nccl":
        raise UserError("--backend nccl needs --device cuda")
    wanted = "cuda" if args.backend == "nccl" else args.device
    if wanted == "cpu":
        return torch.device("cpu"), "gloo"
    kind = accelerator()
    sharers = Counter((cards.host, *cards.names) for cards in seen)
    for (host, *names), ranks in sharers.items():
        count = len(names) if wanted in ("auto", kind) else 0
        if count < ranks and wanted == "auto":
            return torch.device("cpu"), "gloo"
        if not count or (count < ranks and args.backend != "gloo"):
            remedy = "start fewer, or share the cards with --backend gloo" if count else "use --device cpu"
            raise UserError(f"--device {wanted}: {host} has {ranks} ranks and {count} GPUs; {remedy}")
    own = seen[rank]
    peers = [peer for peer, cards in enumerate(seen) if (cards.host, cards.names) == (own.host, own.names)]
    placed = len({seen[peer].current for peer in peers}) == len(peers)  # by a launcher, such as Ray
    device = torch.device(str(kind), own.current if placed else peers.index(rank) % len(own.names))
    torch.accelerator.set_device_index(device.index)
    torch.backends.cudnn.benchmark = True
    return device, "gloo" if args.backend == "gloo" else dist.get_default_backend_for_device(device)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def join_group(args: argparse.Namespace, cleanup: ExitStack) -> tuple[torch.device, Watch | None]:
    """Choose the device, and make a process group if there is none. In a `Watch`, an error ends all."""
    borrowed, timeout = dist.is_initialized(), timedelta(seconds=args.timeout)
    store: dist.Store = dist.HashStore()
    rank, world_size = 0, 1
    if borrowed:
        store = cast(dist.ProcessGroup, dist.group.WORLD).get_group_store()
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif "RANK" in os.environ:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    watched = HAS_SUPPORT and world_size > 1 and not borrowed
    if watched:
        store = extras().fresh_store(store, rank, world_size, args.timeout)
    own = Cards(platform.node(), [], 0) if args.device == "cpu" else visible_cards()
    device, backend = choose_device(args, everyones_cards(store, rank, world_size, own), rank)
    if not borrowed:
        dist.init_process_group(backend, None, timeout, world_size, rank, store)
        cleanup.callback(dist.destroy_process_group)
    return device, extras().Watch(store, args.timeout) if watched else None


def to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True).contiguous()


class World:
    """This rank among the others. Every rank makes each call."""

    def __init__(self, args: argparse.Namespace, device: torch.device, cleanup: ExitStack) -> None:
        self.device = device
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        # Bookkeeping has its own group, on the host, so that it never queues behind gradients.
        self.control: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=args.timeout))
        self.patient: Any = dist.new_group(backend="gloo", timeout=timedelta(hours=6))
        for group in self.control, self.patient:
            cleanup.callback(dist.destroy_process_group, group)
        hosts = self.everyone(host := platform.node())  # for launchers that do not say
        self.local_rank = int(os.environ.get("LOCAL_RANK", hosts[: self.rank].count(host)))
        cores = count_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", hosts.count(host)))
        torch.set_num_threads(args.threads or max(1, cores))
        if platform.libc_ver()[0] == "glibc":  # keep freed tensors' pages: faults can cost a third
            ctypes.CDLL(None).mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        name = (
            f"{platform.machine()} CPU"
            if device == CPU
            else torch.get_device_module(device).get_device_name()
        )
        self.environment = {
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "device": name,
            "backend": str(dist.get_backend()),
            "threads": torch.get_num_threads(),
            "cores": count_cores(),
            "link": os.environ.get("FOURWAYS_LINK", "none"),
        }

    def say(self, text: str, end: str = "\n") -> None:
        if self.rank == 0:
            print(("\r\033[K" if sys.stdout.isatty() else "") + text, end=end, flush=True)

    def everyone(self, value: Any) -> list[Any]:
        values = [None] * self.world_size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def share(self, value: Any, source: int = 0) -> Any:
        box = [value]
        dist.broadcast_object_list(box, source, group=self.control)
        return box[0]

    def gather(self, own: dict[str, Any]) -> dict[str, Any]:
        """The union of the ranks' dicts, on rank 0's CPU. It travels an entry at a time."""
        offers = self.everyone(list(own))
        first_holders = {key: rank for rank in reversed(range(self.world_size)) for key in offers[rank]}
        whole: dict[str, Any] = {}
        for key, source in first_holders.items():
            box = [None]
            if self.rank == source:
                box = [own[key] if key.endswith("_extra_state") else each_tensor(to_host, own[key])]
            if source and self.rank == source:
                dist.send_object_list(box, 0, group=self.control)
            elif source and self.rank == 0:
                dist.recv_object_list(box, source, group=self.control)
            if self.rank == 0:
                whole[key] = box[0]
        return whole

    def require_same(self, facts: dict[str, Any]) -> None:
        first, *others = self.everyone(facts)
        for rank, other in enumerate(others, 1):
            for key in (key for key in first if first[key] != other.get(key)):
                difference = f"{key} is {first[key]} on rank 0 but {other.get(key)} on rank {rank}"
                raise UserError(f"{difference}: start all alike")

    @contextmanager
    def first_rank_first(self) -> Iterator[None]:
        """One rank a machine runs the block first, in case it downloads, which may outlast --timeout."""

        def end_turn(problem: str = "") -> None:
            problems = [""] * self.world_size
            dist.all_gather_object(problems, problem, group=self.patient)
            if any(problems):
                raise UserError(next(filter(None, problems)))

        if self.local_rank:
            end_turn()
        try:
            yield
        except (UserError, OSError) as error:
            end_turn(str(error))
        for _ in range(1 if self.local_rank else 2):
            end_turn()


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
    share: float = 1.0  # of this rank's samples in the step
    last: bool = True


class Keywords(dict[str, Any]):
    """A batch that is a dict. The model gets its entries as keywords, the labels too."""


def call(model: Callable[..., Any], inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, Keywords) else model(inputs)


def each_tensor(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        items = {key: each_tensor(function, item) for key, item in value.items()}
        with suppress(TypeError):  # not every mapping can be made from a dict
            return type(value)(items)  # type: ignore[call-arg]
        return items
    if isinstance(value, tuple | list):
        return getattr(value, "_make", tuple)(each_tensor(function, item) for item in value)
    if hasattr(value, "logits") and hasattr(value, "__dict__"):  # a model's output, as a dataclass say
        value = copy.copy(value)
        vars(value).update(each_tensor(function, vars(value)))
    return function(value) if isinstance(value, Tensor) else value


def tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    each_tensor(found.append, value)
    return found


def length(value: Any) -> int:
    return next(len(tensor) for tensor in tensors(value) if tensor.dim())


def take_rows(value: Any, rows: int, part: slice | Tensor) -> Any:
    """What has no row for each sample, such as a table of positions, stays whole."""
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


def load_data(args: argparse.Namespace) -> tuple[Any, Any]:
    """The training set, and the validation set or None."""
    if args.dataset in ("synthetic", "fake"):
        count = args.dataset_size or 12800
        learnable = args.dataset == "synthetic"
        shape = (args.image_size or 32, args.num_classes or 10, learnable)
        held_out = min(2000 if learnable else args.batch_size, count)
        return Generated(count, *shape, split=0), Generated(held_out, *shape, split=1)
    if ":" not in args.dataset:
        return extras(f"--dataset {args.dataset}").load_data(args)
    if args.image_size:
        raise UserError("--image-size resizes built-in sets only: resize in your own dataset")
    sets = load_function("--dataset", args.dataset)()
    train, validation = sets if isinstance(sets, tuple) and len(sets) == 2 else (sets, None)
    for data in [train] if validation is None else [train, validation]:
        indexed = hasattr(data, "__len__") and not isinstance(data, IterableDataset)
        if not indexed or (len(data) and not (args.collate or is_pair(data[0]) or hasattr(data[0], "keys"))):
            kinds = "of (input, target) or of dicts; other samples need --collate"
            raise UserError(f"--dataset {args.dataset} must return map-style datasets {kinds}")
    return train, validation


def is_pair(sample: Any) -> bool:
    return isinstance(sample, tuple | list) and len(sample) == 2


def count_classes(*sets: Any) -> int:
    """From a `classes` attribute, the width of a float target, or else the largest label."""
    if hasattr(sets[0], "classes"):
        return len(sets[0].classes)
    if (first := torch.as_tensor(sets[0][0][1])).is_floating_point():
        return first.numel()
    labels = (data[i][1] for data in sets if data is not None for i in range(len(data)))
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
        size, seed = self.args.batch_size, self.args.seed
        epoch, place = divmod(step, self.count // size) if self.shuffle else (None, step)
        whole = epoch_order(self.count, seed, epoch)[place * size : (place + 1) * size]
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


def follow_rank(_: int) -> None:
    """A loader worker must outlive a signal, as its rank still needs a batch or two, but not its rank."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    rank: Any = multiprocessing.parent_process()  # torch would watch the fork server, if there is one
    threading.Thread(target=lambda: rank.join() or os._exit(1), daemon=True).start()


def one_ahead(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Copy the next batch on a stream of its own, while the device works on this one."""
    copying, computing = torch.Stream(device), torch.accelerator.current_stream(device)
    with copying:
        coming = next(batches, None)
    while (batch := coming) is not None:
        computing.wait_stream(copying)
        for tensor in tensors(batch):
            tensor.record_stream(computing)  # or the next copy could get its memory while it is in use
        with copying:
            coming = next(batches, None)
        yield batch


class Loader:
    """The data, and which samples make this rank's slice of a step."""

    def __init__(self, args: argparse.Namespace, world: World) -> None:
        self.args = args
        self.device = world.device
        self.own_data = ":" in args.dataset
        self.text = args.dataset == "text"
        with world.first_rank_first():
            seed_all(derive_seed(args.seed, "data"))
            self.train, self.validation = sets = load_data(args)
            self.collate = extras().Collate(args) if HAS_SUPPORT else default_collate
            count = count_classes
            if self.own_data and len(self.train) and (args.collate or not is_pair(self.train[0])):
                count = extras("a sample that is a dict").Collate(args).count_classes
            self.classes = args.num_classes or (len(self.train) and count(*sets))
        self.samples = min(len(self.train), args.dataset_size or len(self.train))
        self.held_out = 0 if self.validation is None else len(self.validation)
        self.steps_per_epoch = max(1, self.samples // args.batch_size)
        self.last_step = min(args.epochs * self.steps_per_epoch, args.max_steps or sys.maxsize)
        world.require_same({"the data's size": (self.samples, self.held_out, self.classes)})
        if self.classes < len(getattr(self.train, "classes", [])):
            raise UserError(f"--num-classes {self.classes}: the data has {len(self.train.classes)}")
        if self.classes > MOST_CLASSES:
            raise UserError(f"a label is {self.classes - 1:,}: number the classes from 0 to {MOST_CLASSES:,}")
        if self.samples < args.batch_size and not args.evaluate:
            problem = f"--batch-size {args.batch_size} exceeds the {self.samples} training samples"
            raise UserError(f"{problem}: lower it")
        if args.evaluate and not self.held_out:
            raise UserError("--evaluate needs a dataset with a validation set")
        if args.collate and hasattr(self.train, "load_batch"):
            raise UserError(f"--dataset {args.dataset} makes its own batches: leave out --collate")
        self.chosen = None
        if self.own_data and self.samples < len(self.train):  # it may be sorted by class
            self.chosen = torch.tensor(random.Random(0).sample(range(len(self.train)), self.samples))
        inputs, targets, *_ = self.first(1)
        self.keywords = isinstance(inputs, Keywords)
        self.labels_a_sample = max(1, targets.numel()) if are_labels(targets) else 1
        self.check_rows = extras().row_checker(self) if HAS_SUPPORT and self.own_data else lambda _: None

    def take_first_samples(self) -> None:
        """As a run did that began before --dataset-size took a sample."""
        self.chosen = None

    def first(self, count: int) -> Batch:
        """A batch of the first samples, on the host."""
        data = self.train if self.samples else self.validation
        numbers = torch.arange(count) % len(data)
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
        """This rank's slices of the batches with these numbers. Empty ones are left out."""
        args = self.args
        if numbers and not shuffle and count - numbers[-1] * args.batch_size <= place.replica:
            numbers = numbers[:-1]
        if 0 < place.stage < place.stages - 1:  # a middle stage needs neither inputs nor targets
            yield from (Batch(None, None) for _ in numbers)
            return
        workers = args.num_workers if numbers else 0
        if workers is None:
            workers = 4 if args.dataset == "folder" else 0 if self.device == CPU else 2
        chosen = self.chosen if shuffle else None
        slices: Any = Slices(data, count, args, place.replica, place.replicas, shuffle, chosen, self.collate)
        options: Any = {"worker_init_fn": follow_rank, "pin_memory": self.device != CPU}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            source = iter(DataLoader(slices, None, sampler=numbers, num_workers=workers, **options))
        batches = (self.to_batch(loaded, self.device) for loaded in source)
        for batch in batches if self.device == CPU else one_ahead(batches, self.device):
            if shuffle and args.micro_batches > 1:
                self.check_rows(batch)
            yield batch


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
    main, *auxiliary = outputs if isinstance(outputs, tuple) else [outputs]
    extra = sum(nn.functional.cross_entropy(logits, targets) for logits in auxiliary if logits is not None)
    return nn.functional.cross_entropy(main, targets) + 0.3 * extra


class Tally(NamedTuple):
    """Sums that add up over micro-batches, ranks and steps. They are kept as a tensor, in this order."""

    loss: float  # each mean, times its count
    counts: float
    top1: float
    top5: float
    labels: float
    samples: float
    tokens: float  # that a language model predicts
    surprise: float  # their cross-entropy, in validation

    def means(self) -> dict[str, Any]:
        language = {"perplexity": math.exp(min(700, self.surprise / self.tokens))} if self.tokens else {}
        return language | {
            "top1": 100 * self.top1 / self.labels if self.labels else math.nan,
            "top5": 100 * self.top5 / self.labels if self.labels else math.nan,
            "loss": self.loss / self.counts if self.counts else math.nan,
            "samples": int(self.samples),
        }


def count_hits(outputs: Any, targets: Any) -> list[Any]:
    """Top-1 hits, top-5 hits and labels. There are none unless the outputs score classes."""
    logits = outputs[0] if isinstance(outputs, tuple | list) else outputs
    scored = isinstance(logits, Tensor) and logits.dim() > 1 and are_labels(targets)
    if not scored or targets.shape != logits.shape[:1] + logits.shape[2:]:
        return [0, 0, 0]
    hits = logits.detach().topk(min(5, logits.shape[1]), 1).indices == targets.unsqueeze(1)
    return [hits[:, 0].sum(), hits.sum() if logits.shape[1] > 5 else math.nan, (targets != PADDING).sum()]


def entry(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def own_loss(outputs: Any) -> Tensor | None:
    """The `loss` of a model's output, or the output itself or its first member, if that is one number."""
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    loss = entry(outputs, "loss")
    return first if loss is None and isinstance(first, Tensor) and not first.dim() else loss


def score(outputs: Any, targets: Any, loss: Tensor) -> Tensor:
    """Sums over the samples: loss, top-1 hits, top-5 hits, and 1. Hits are NaN without classes."""
    top1, top5, labels = loss.new_tensor(count_hits(outputs, targets), dtype=torch.float64)
    return torch.stack([loss.detach(), top1 / labels, top5 / labels, labels**0]) * length(targets)


def add_missing_momentum(optimizer: optim.Optimizer, *_: object) -> None:
    """Fused SGD fails if a parameter gets its first gradient later than the others do."""
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        if param.grad is not None and "momentum_buffer" not in optimizer.state[param]:
            optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


class Task:
    """The user's model, loss and update rule."""

    def __init__(self, args: argparse.Namespace, loader: Loader) -> None:
        self.args = args
        self.loader = loader
        self.loss_fn = cross_entropy if args.loss == "cross-entropy" else load_function("--loss", args.loss)
        self.optimizer_class = OPTIMIZERS[args.optimizer]
        self.optimizer_options: dict[str, Any] = {"lr": args.lr, "weight_decay": args.weight_decay} | {
            "sgd": {"momentum": args.momentum, "nesterov": args.nesterov, "fused": True},
            "rmsprop": {"momentum": args.momentum},
        }.get(args.optimizer, {"betas": (args.momentum, 0.999), "fused": True})
        self.denominator = extras().Denominator(loader) if HAS_SUPPORT else None
        # Of the whole model, once it is built.
        self.parameters = 0
        self.trainable = 0
        self.frozen: set[str] = set()  # the names of the other weights
        self.weight_bytes = 0
        self.shapes: dict[str, Any] = {}
        self.ties: dict[str, str] = {}  # a tensor's further names, to its first

    def build(self, lazy: bool) -> nn.Module:
        args, classes = self.args, self.loader.classes
        seed_all(derive_seed(args.seed, "model"))
        if ".py" in args.model and not args.model.startswith("hf:"):
            make = load_function("--model", args.model)
            wanted = inspect.signature(make).parameters
            if any(name == "num_classes" or one.kind is one.VAR_KEYWORD for name, one in wanted.items()):
                model = make(num_classes=classes)
            else:
                model = make(*[classes for one in wanted.values() if one.default is one.empty][:1])
            if not isinstance(model, nn.Module):
                raise UserError(f"--model {args.model} must return an nn.Module")
        elif args.model == "convnet" and (self.loader.text or self.loader.keywords):
            raise UserError("the default --model takes images: give gpt:4,256, hf:NAME or FILE.py:function")
        elif args.model == "convnet":
            model = convnet(classes).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        else:
            model = extras(f"--model {args.model}").build_model(self.loader, lazy)
        if not (lazy and args.model.startswith("hf:")):  # which stays mapped from its file until it is cut
            self.cast(model, half=False)
        self.parameters = sum(param.numel() for param in model.parameters())
        self.trainable = sum(param.numel() for param in model.parameters() if param.requires_grad)
        self.frozen = {k for k, v in model.named_parameters(remove_duplicate=False) if not v.requires_grad}
        self.weight_bytes = sum(p.numel() * max(4, p.itemsize) for p in model.parameters() if p.requires_grad)
        self.shapes = model.state_dict(keep_vars=True)  # it has version marks that some models need to load
        names = {value: key for key, value in reversed(self.shapes.items()) if isinstance(value, Tensor)}
        self.ties = {k: names[v] for k, v in self.shapes.items() if isinstance(v, Tensor) and names[v] != k}
        self.shapes.update({key: getattr(value, "shape", None) for key, value in self.shapes.items()})
        return model.train()

    def cast(self, model: nn.Module, half: bool) -> None:
        """Make --precision the truth. Norms stay in float32, as they do under autocast."""
        for module in model.modules():
            halve = half and "Norm" not in type(module).__name__
            for tensor in *module.parameters(recurse=False), *module.buffers(recurse=False):
                if halve and tensor.is_floating_point() and isinstance(tensor, nn.Parameter):
                    tensor.data = tensor.data.bfloat16()
                elif tensor.dtype in (torch.bfloat16, torch.float16):
                    tensor.data = tensor.data.float()

    def param_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        params = [param for param in model.parameters() if param.requires_grad]
        if not self.args.no_decay_norm:
            return [{"params": params}]
        plain = [param for param in params if param.dim() <= 1]
        return [{"params": [p for p in params if p.dim() > 1]}, {"params": plain, "weight_decay": 0.0}]

    def counted_loss(self, outputs: Any, targets: Any, sums: Tensor | None) -> tuple[Tensor, Any]:
        """The mean loss, and the count that it divides by, which is its weight. Adds a `Tally` to `sums`."""
        mean, count = own_loss(outputs) if self.loader.keywords else None, None
        if self.loss_fn is not cross_entropy:
            mean = self.loss_fn(outputs, targets)
        elif mean is None:
            mean = cross_entropy(*self.by_label(outputs, targets))
        if is_pair(mean):
            mean, count = mean
        if not isinstance(mean, Tensor) or mean.dim() or getattr(count, "ndim", 0):
            raise UserError(f"--loss {self.args.loss} must return one number, the mean, or (mean, count)")
        if count is None:
            count = self.count(outputs, targets)
        count = torch.as_tensor(count).detach()
        if not count.is_cpu or not count:  # padding alone has the mean 0 / 0, and must add nothing
            counts = (count != 0).to(mean.device)
            mean = mean.where(counts, 0)
            for tensor in (tensor for tensor in tensors(outputs) if tensor.requires_grad):
                tensor.register_hook(lambda grad: grad if grad is None else grad.where(counts, 0))
        if sums is not None:
            terms = [mean.detach().double() * count, count, *self.scores(outputs, targets)]
            for total, term in zip(sums, terms, strict=True):
                total += term
        return mean, count

    def count(self, outputs: Any, targets: Any) -> Tensor | int:
        """What a bare mean divides by: the labels other than padding, or else the samples."""
        labels = targets if self.loss_fn is cross_entropy and are_labels(targets) else None
        if self.denominator and (self.loader.keywords or self.loss_fn is not cross_entropy):
            labels = self.denominator.labels(self.loss_fn, outputs, targets)
        return length(targets) * self.loader.labels_a_sample if labels is None else (labels != PADDING).sum()

    def scores(self, outputs: Any, targets: Any) -> list[Any]:
        """The `Tally` from `top1` on. A language model has a perplexity in place of hits."""
        shift = int(bool(self.denominator and self.denominator.shifted))
        if not (self.loader.text or shift):
            return [*count_hits(*self.by_label(outputs, targets)), length(targets), 0, 0]
        surprise: Any = 0
        if not torch.is_grad_enabled():
            following = nn.functional.pad(targets[..., shift:], (0, shift), value=PADDING)
            logits, labels = self.by_label(outputs, following)
            scored = isinstance(logits, Tensor) and logits.dim() > 1
            surprise = nn.functional.cross_entropy(logits, labels, reduction="sum") if scored else math.nan
        return [0, 0, 0, length(targets), (targets[..., shift:] != PADDING).sum(), surprise]

    def by_label(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        """Logits and targets as torch's losses take them. A sequence model has its classes last."""
        named = None if isinstance(outputs, tuple) and not self.loader.keywords else entry(outputs, "logits")
        logits = outputs if named is None else named
        if isinstance(logits, Tensor) and are_labels(targets) and logits.shape[:-1] == targets.shape:
            could_be_second = logits.shape[2:] == targets.shape[1:]
            of_tokens = named is not None or self.loader.text or self.args.model.startswith("gpt:")
            if logits.dim() > 2 and (of_tokens or not could_be_second):
                return logits.flatten(0, -2), targets.flatten()
        return logits, targets

    def autocast(self) -> torch.autocast:
        precision = self.args.precision
        return torch.autocast(self.loader.device.type, PRECISIONS[precision], enabled=precision != "fp32")


# -------------------------------------------- Meter --------------------------------------------


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file in a failure, as a full disk does not."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save wraps the cause
        cause = error.__context__ if isinstance(error, RuntimeError) and error.__context__ else error
        raise OSError(f"cannot write {path} ({cause}): make room or mend that, then continue") from error


def write_atomically(path: Path, write: Callable[[IO[bytes]], Any]) -> None:
    """After a crash `path` is the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    with writing(path), ExitStack() as cleanup:
        cleanup.callback(partial.unlink, missing_ok=True)
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        if sys.platform != "win32":  # which cannot open a folder
            os.fsync(folder := os.open(path.parent, os.O_RDONLY))
            os.close(folder)


def lock_folder(out: Path, cleanup: ExitStack) -> None:
    """Keep other jobs out. The system frees the lock when this process ends, however it does."""
    try:
        cleanup.enter_context(filelock.FileLock(out / ".lock").acquire(timeout=2))
    except filelock.Timeout:
        raise UserError(f"--out {out} is in use by a running job: end that, or give another folder") from None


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
    start: Any  # seconds, or an event that is yet to be read
    end: Any


class Clock:
    """Labelled spans of a step. On a GPU they are events, so that timing never stalls the work."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.spans: list[Span] = []
        self.start = self.now()
        self.waiting_since = math.inf  # by the host's clock, while a "wait" lasts

    def now(self) -> Any:
        if self.device.type == "cpu":
            return time.perf_counter()
        event = torch.Event(self.device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self.device))
        return event

    def restart(self) -> None:
        self.spans = []
        self.start = self.now()

    @contextmanager
    def __call__(self, label: str) -> Iterator[None]:
        start = self.now()
        self.waiting_since = time.monotonic() if label == "wait" else math.inf
        yield
        self.waiting_since = math.inf
        self.spans.append(Span(label, start, self.now()))

    def lap(self) -> tuple[float, list[Span]]:
        """The seconds since the last lap, and the spans within them."""
        return self.end_lap()()

    def end_lap(self) -> Callable[[], tuple[float, list[Span]]]:
        """Returns the call that reads the lap, which waits for a device to have got that far."""
        start, spans = self.start, self.spans
        self.restart()
        end = self.start

        def since(mark: Any) -> float:
            return mark - start if self.device.type == "cpu" else start.elapsed_time(mark) / 1e3

        def read() -> tuple[float, list[Span]]:
            if self.device.type != "cpu":
                end.synchronize()
            return since(end), [Span(span.label, since(span.start), since(span.end)) for span in spans]

        return read


SCORES = {"loss": "validation loss {:.4f}", "top1": "top-1 {:.2f}%", "top5": "top-5 {:.2f}%"}
SCORES["perplexity"] = "perplexity {:,.2f}"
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
        "bytes_sent_per_step": statistics.median_high(sent.mean(1)[-3:].tolist()),
    }


class Reading(NamedTuple):
    """One rank's figures of one step."""

    line: dict[str, Any]
    bytes_sent: float
    sums: Tensor
    times: Callable[[], tuple[float, list[Span]]]


class Meter:
    """Time, memory, bytes and scores; the progress line, and metrics.jsonl."""

    def __init__(self, world: World, loader: Loader, origin: Origin) -> None:
        self.world = world
        self.loader = loader
        self.metrics_path = origin.out / "metrics.jsonl"
        self.history = origin.history  # that file's lines, on rank 0
        self.elapsed = self.history[-1]["elapsed"] if self.history else 0.0
        self.best = origin.best  # the merit of best.pt
        self.clock = Clock(world.device)
        self.timeline: list[Span] = []
        # For each step and rank: seconds in all, for data and waiting; bytes sent. Small tensors
        # that last would pin the heap between the large ones, and memory would creep up.
        self.timings = array.array("d")
        self.sums = torch.zeros(len(Tally._fields), dtype=torch.float64, device=world.device)  # of the step
        self.unread: Reading | None = None  # the last step's, which a device may still be working on
        self.pending: tuple[Any, Tensor, dict[str, Any]] | None = None
        self.tokens = 0.0  # in the timed steps
        self.signal = 0  # that this rank got
        self.stopping = 0  # that signal, once every rank knows of it
        self.scores: dict[str, Any] | None = None  # of the last validation
        self.scored_at = -1
        self.peak_memory = 0
        self.peak_tensors = origin.peak_tensors or 0  # on a CPU
        self.steps_watched = 0 if origin.peak_tensors is None else origin.progress.step
        self.watching = ExitStack()
        self.counter: Any = None
        self.shown = time.monotonic()
        self.board: Any = None

    def open(self, step: int, cleanup: ExitStack) -> None:
        lines = "".join(map(to_json, self.history)).encode()
        write_atomically(self.metrics_path, lambda file: file.write(lines))
        if self.loader.args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(self.metrics_path.with_name("tensorboard")), purge_step=step + 1)
            cleanup.callback(self.board.close)

    def note_signal(self, number: int) -> None:
        self.signal = number

    def watch_memory(self, trainee: Trainee) -> None:
        """Before a step. On a CPU we count the tensors of the first ones, which slows those down."""
        self.steps_watched += 1
        if self.world.device != CPU and self.steps_watched == WATCHED_STEPS:
            torch.accelerator.reset_peak_memory_stats()  # trying out kernels and cuts takes memory too
        elif self.world.device == CPU and HAS_SUPPORT and self.steps_watched <= WATCHED_STEPS:
            held = [*trainee.model.parameters(), *trainee.model.buffers(), *trainee.state()]
            self.counter = self.counter or extras().Tensors(held)
            self.watching.enter_context(self.counter)

    def send(self, step: int, lr: float, loss_scale: float, engine: Engine) -> None:
        """End a step. A device's figures are read a step later, when that needs no wait."""
        if self.counter:
            self.watching.close()
            self.peak_tensors = max(self.peak_tensors, self.counter.peak)
            self.counter = self.counter if self.steps_watched < WATCHED_STEPS else None
        self.record()
        self.post()
        line = {
            "step": step,
            "epoch": math.ceil(step / self.loader.steps_per_epoch),
            "lr": lr,
            "skipped": engine.step_skipped,
            "grad_norm": engine.grad_norm,
            "loss_scale": loss_scale,
        }
        sums = self.sums.to(CPU, non_blocking=True, copy=True)
        self.sums.zero_()
        self.unread = Reading(line, engine.bytes_sent, sums, self.clock.end_lap())
        if self.world.device == CPU:
            self.post()

    def post(self) -> None:
        """The ranks' figures travel during the next step, so that bookkeeping adds no barrier."""
        reading, self.unread = self.unread, None
        if reading is None:
            return
        seconds, self.timeline = reading.times()
        data = sum(span.end - span.start for span in self.timeline if span.label == "data")
        wait = sum(span.end - span.start for span in self.timeline if span.label == "wait")
        own = [self.signal, seconds, data, wait, reading.bytes_sent, *reading.sums.tolist()]
        figures = torch.zeros(self.world.world_size, len(own), dtype=torch.float64)
        figures[self.world.rank] = figures.new_tensor(own)
        work = dist.all_reduce(figures, group=self.world.control, async_op=True)
        self.pending = work, figures, reading.line

    def flush(self) -> None:
        self.record()
        self.post()
        self.record()

    def record(self) -> None:
        """Take in the figures of the step before."""
        if self.pending is None:
            return
        work, figures, line = self.pending
        self.pending = None
        with self.clock("wait"):
            work.wait()
        signals, timings, sums = figures.split([1, 4, len(self.sums)], dim=1)
        self.stopping = int(signals.max())
        if self.world.rank:
            return
        self.timings.extend(timings.flatten().tolist())
        seconds = timings[:, 0].max().item()
        self.elapsed += seconds
        tally = Tally(*sums.sum(0).tolist())
        self.tokens += tally.tokens
        scores = tally.means()
        self.log(line | {"loss": scores["loss"], "top1": scores["top1"], "seconds": seconds})
        terminal = sys.stdout.isatty()
        if time.monotonic() - self.shown > (0.2 if terminal else 10):
            self.shown = time.monotonic()
            pace = statistics.median(past["seconds"] for past in self.history[-20:] if "seconds" in past)
            left = timedelta(seconds=round(pace * (self.loader.last_step - line["step"])))
            text = f"step {line['step']}/{self.loader.last_step}  loss {scores['loss']:.4f}"
            text += f"  {scores['samples'] / pace:,.0f} samples/s  {left} left"
            self.world.say(text, end="" if terminal else "\n")

    def pause(self) -> None:
        """Before saving or validating, which count neither as a step's time nor as its memory."""
        self.flush()
        self.peak_memory = peak_memory(self.world.device)

    def log(self, line: dict[str, Any]) -> None:
        self.history.append(line | {"elapsed": self.elapsed})
        with writing(self.metrics_path), self.metrics_path.open("a") as file:
            file.write(to_json(self.history[-1]))
        kind, values = ("validation", line["validation"]) if "validation" in line else ("train", line)
        for key in *SCORES, "lr":
            if self.board and values.get(key) is not None:
                self.board.add_scalar(f"{kind}/{key}", values[key], line["step"])

    def epoch_mean(self, key: str) -> float | None:
        lines = [line for line in self.history[-self.loader.steps_per_epoch - 2 :] if "loss" in line]
        values = [line[key] for line in lines if line["epoch"] == lines[-1]["epoch"]]
        values = [value for value in values if value is not None and math.isfinite(value)]
        return statistics.fmean(values) if values else None

    def is_best(self, scores: dict[str, Any]) -> bool:
        return self.best is None or merit(scores) > self.best

    def validated(self, step: int, scores: dict[str, Any] | None) -> None:
        self.scores = scores
        self.scored_at = step
        args, epoch = self.loader.args, step / self.loader.steps_per_epoch
        text = f"epoch {epoch:.4g}/{args.epochs}  train loss {self.epoch_mean('loss') or math.nan:.4f}  "
        known = {key: value for key, value in (scores or {}).items() if not math.isnan(value)}
        shown = [form.format(known[key]) for key, form in SCORES.items() if key in known]
        self.world.say(("" if args.evaluate else text) + "  ".join(shown))
        if scores and self.is_best(scores):
            self.best = merit(scores)
        if scores and self.world.rank == 0 and not args.evaluate:
            self.log({"step": step, "epoch": math.ceil(epoch), "validation": scores})

    def summary(self, trainee: Trainee) -> dict[str, Any]:
        """What result.json has of the measurements."""
        state_bytes = sum(value.nbytes for value in trainee.state())
        peak = max(self.world.everyone(self.peak_memory or peak_memory(self.world.device)))
        counted = max(self.world.everyone(self.peak_tensors)) or None
        timings = np.reshape(self.timings, (-1, self.world.world_size, 4))
        speed = summarize_timings(timings, self.loader.args)
        if self.tokens:
            speed["tokens_per_second"] = self.tokens / len(timings) / speed["step_seconds"]
        return {
            **speed,
            "peak_memory_bytes": peak,
            "peak_tensor_bytes": counted if self.world.device == CPU else peak,
            "optimizer_state_bytes": max(self.world.everyone(state_bytes)),
            "train_loss": self.epoch_mean("loss"),
            "train_top1": self.epoch_mean("top1"),
            "validation": self.scores,
            "timeline": self.world.everyone([tuple(span) for span in self.timeline]),
        }


def merit(scores: dict[str, Any]) -> float:
    """Top-1 where there is one, or else by the loss. In a file, NaN is None."""
    top1, loss = (math.nan if scores[key] is None else scores[key] for key in ("top1", "loss"))
    return next(value for value in (top1, -loss, -math.inf) if not math.isnan(value))


# ------------------------------------------ The job ------------------------------------------


class Engine(Protocol):
    """What a strategy offers the job: its optimizer, or its pipeline."""

    loss_scale: float  # the job sets it, and the step divides the gradients by it
    timer: Callable[[str], AbstractContextManager[Any]]  # the job sets it; "wait" marks idle time
    bytes_sent: float  # the job zeroes it before each step
    grad_norm: float | None

    @property
    def step_skipped(self) -> bool: ...


Evaluate = Callable[[Any, Any, Callable[[Any, Any], Any]], None]  # of inputs, targets and what scores outputs


def in_pieces(
    predict: Callable[..., Any],
    count: int,
    loader: Loader,
    inputs: Any,
    targets: Any,
    score: Callable[..., Any],
) -> None:
    batch = Batch(inputs, targets)
    try:
        loader.check_rows(batch)
    except UserError:  # a short last batch can be just as long as a table beside it
        count = 1
    for piece in split_rows(batch, length(targets), count) if count > 1 else [batch]:
        if (outputs := call(predict, piece.inputs)) is not None:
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
        return {name: buffer.detach().clone() for name, buffer in self.model.named_buffers()}

    def restore_buffers(self, copies: dict[str, Tensor]) -> None:
        for name, buffer in self.model.named_buffers():
            if name in copies and copies[name].shape == buffer.shape:
                buffer.detach().copy_(copies[name])

    def spoilt(self) -> list[str]:
        """The names of what is not finite. A mask or a running bound may be infinite by design."""
        names = []
        for name, value in self.model.state_dict(keep_vars=True).items():
            if isinstance(value, Tensor) and value.is_floating_point() and not value.sum().isfinite():
                learnt = value.requires_grad or name.endswith(STATISTICS)
                if value.isnan().any() or (learnt and value.isinf().any()):
                    names.append(name)
        return names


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


class Origin(NamedTuple):
    """Where a job begins: anew, or at a checkpoint."""

    out: Path
    progress: Progress
    layout: dict[str, Any]
    history: list[dict[str, Any]]
    best: float | None
    resumed: str = ""  # the strategy that wrote the checkpoint
    peak_tensors: int | None = None  # of its job, if that is this one


@contextmanager
def open_job(strategy: str, parser: Parser, argv: list[str] | None) -> Iterator[Job]:
    """Join the process group, or make one; on the way out, report any error once."""
    argv = sys.argv[1:] if argv is None else argv
    borrowed = dist.is_initialized()
    try:
        args = parse(parser, argv)
        with ExitStack() as cleanup:
            device, watch = join_group(args, cleanup)
            with watch or nullcontext():
                job = Job(strategy, args, argv, device, cleanup)
                if watch:
                    watch.follow(job.meter.clock)
                try:
                    yield job
                except ValueError as error:
                    # Between building and starting, a script sets up its strategy. The strategies
                    # import torch alone, so this is how they refuse a model or a setting.
                    if job.task.shapes and not hasattr(job, "trainee"):
                        raise UserError(str(error)) from error
                    raise
    except Exception as error:
        if borrowed or not is_explained(error):  # the maker of a group reports errors in its own way
            raise
        if int(os.environ.get("LOCAL_RANK", 0)):
            time.sleep(15)  # local rank 0 has the same error, and torchrun ends us when it exits
        raise SystemExit(f"error: {error}") from None


class Job:
    """Joins the parts, and offers a training loop its chores. Every rank makes each call."""

    trainee: Trainee  # from `start` on
    place: Place
    # What a part has, the job has too. These are what the scripts use.
    device: torch.device
    world_size: int
    steps_per_epoch: int
    optimizer_class: type[optim.Optimizer]
    optimizer_options: dict[str, Any]
    sample: Callable[..., Any]
    param_groups: Callable[[nn.Module], list[dict[str, Any]]]
    autocast: Callable[[], torch.autocast]

    def __init__(
        self,
        strategy: str,
        args: argparse.Namespace,
        argv: list[str],
        device: torch.device,
        cleanup: ExitStack,
    ) -> None:
        self.strategy = strategy
        self.args = args
        self.argv = argv
        self.cleanup = cleanup
        self.notes: list[str] = []  # for result.json and the report
        self.world = world = World(args, device, cleanup)
        flags = {"--" + k.replace("_", "-"): v for k, v in vars(args).items() if k not in PER_MACHINE_FLAGS}
        world.require_same({"the script": strategy, "--resume": bool(args.resume)} | flags)
        self.loader = Loader(args, world)
        self.task = Task(args, self.loader)
        name = f"runs/{strategy}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        self.out = Path(args.out or world.share(name)).expanduser()
        origin = Origin(
            self.out, Progress(loss_scale=2.0**16 if args.precision == "fp16" else 1.0), {}, [], None
        )
        self.checkpoints = extras().Checkpoints(self) if HAS_SUPPORT else None
        if self.checkpoints:
            origin = self.checkpoints.origin(origin)
        self.out = origin.out
        self.progress = origin.progress
        self.saved_layout = origin.layout
        self.resumed = origin.resumed
        self.meter = Meter(world, self.loader, origin)
        self.half_weights = False
        # Of the step that is running.
        self.lr = args.lr
        self.buffers_before: dict[str, Tensor] = {}
        self.counts: list[Tensor] | None = None  # of the micro-batches so far, within `split`

    def holds_a_run(self, out: Path | None = None) -> bool:
        patterns = ("result.json", "metrics.jsonl", "model.pt", "best.pt", "checkpoints/*.pt")
        return any(path.stat().st_size for pattern in patterns for path in (out or self.out).glob(pattern))

    def build(self, lazy: bool) -> nn.Module:
        with self.world.first_rank_first() if self.args.model.startswith("hf:") else nullcontext():
            model = self.task.build(lazy)
        if self.task.denominator and self.loader.keywords:
            self.task.denominator.examine_model(model)
        if self.loader.text and getattr(model, "name_or_path", "") and self.loader.classes == 256:
            self.world.say("warning: the text is read as bytes; define tokenizer() in the model's file")
        return model

    def build_model(self, cast: bool = False) -> nn.Module:
        model = self.build(lazy=False)
        return (self.cast(model) if cast else model).to(self.world.device)

    def build_layers(self, stages: int) -> nn.Sequential:
        """The model as a sequence of layers, on the host or still unbuilt."""
        model: Any = self.build(lazy=True)
        if type(model).forward is nn.Sequential.forward and len(model) >= stages:
            return model
        cut = extras("a --model that is not an nn.Sequential").cut
        return cut(model, stages, self.loader.first(2).inputs, keywords=self.loader.keywords)

    def cast(self, model: nn.Module) -> nn.Module:
        """The model or the stage, with its weights as --precision has them. Call it before the optimizer."""
        self.half_weights = self.args.precision == "bf16-weights"
        self.task.cast(model, self.half_weights)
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
        """Load any saved state and print the header.

        `model` is what this rank holds: one of `stages` parts. `engine` is what communicates, if
        the optimizer does not. `layout` goes into checkpoints and comes back as `saved_layout`.
        Validation calls `evaluate`, or else `predict` on each batch, or else `model` on each micro-batch.
        """
        args, world = self.args, self.world
        self.place = place = Place(*divmod(world.rank, stages), world.world_size // stages, stages)
        engine = engine or cast(Engine, optimizer)
        engine.timer = self.meter.clock
        evaluate = evaluate or functools.partial(
            in_pieces, predict or model, 1 if predict else args.micro_batches, self.loader
        )
        self.trainee = Trainee(model, optimizer, engine, predict or model, evaluate, layout or {})
        if args.batch_size < place.replicas:
            raise UserError(f"--batch-size {args.batch_size} cannot feed {place.replicas} ranks: raise it")
        if self.half_weights and not getattr(optimizer, "master_weights", False):
            extras("--precision bf16-weights").Masters(optimizer)
        if isinstance(inner := getattr(optimizer, "inner", optimizer), optim.SGD) and args.momentum:
            inner.register_step_pre_hook(add_missing_momentum)
        if self.checkpoints:
            self.checkpoints.load()
        with world.first_rank_first():
            if world.rank == 0 and not (self.checkpoints and self.checkpoints.locked):
                self.out.mkdir(parents=True, exist_ok=True)
                lock_folder(self.out, self.cleanup)
                if self.holds_a_run():
                    raise UserError(f"--out {self.out} holds an earlier run: give another folder")
        if self.checkpoints and not args.evaluate:
            self.checkpoints.claim()
        if args.compile:
            model.compile()
        self.print_header(header or [])
        if world.rank == 0 and not args.evaluate:
            self.meter.open(self.progress.step, self.cleanup)

    def print_header(self, own_lines: list[str]) -> None:
        args, world, loader, task = self.args, self.world, self.loader, self.task
        size = f"{task.parameters:,} parameters"
        if task.frozen:
            size += f": {task.trainable:,} trainable, {task.parameters - task.trainable:,} frozen"
        held_out = f"{loader.held_out:,} for validation" if loader.held_out else "no validation set"
        world.say(
            f"{self.strategy}: {args.model} ({size}) on {args.dataset} "
            f"({loader.samples:,} samples, {held_out})\n"
            f"{loader.last_step} steps, {loader.steps_per_epoch} an epoch; batch {args.batch_size}, "
            f"micro-batches {args.micro_batches}, {args.optimizer} at {args.lr:g}, {args.precision}\n"
            f"world size {world.world_size}, "
            + "{device}, {backend}, threads a rank {threads}, torch {torch}".format_map(world.environment)
        )
        for line in [*own_lines, *getattr(loader.train, "notices", [])]:
            world.say(line)
        if args.precision == "bf16-weights" and not self.half_weights:
            world.say(f"{self.strategy} keeps fp32 weights, and computes in bf16 under autocast")
        if not self.checkpoints:
            world.say("checkpoints are off: there is no support/ folder beside common.py")
            if self.task.loss_fn is not cross_entropy:
                world.say("--loss is taken for a mean over samples, unless it returns (mean, count)")

    def load(self, data: Any, count: int, numbers: range, shuffle: bool) -> Generator[Batch]:
        return self.loader.slices(data, count, numbers, shuffle, self.place)

    def batches(self) -> Iterator[Batch]:
        """This rank's slice of each remaining batch, with the step's rate and seed set."""
        args, loader, trainee, progress = self.args, self.loader, self.trainee, self.progress
        if args.evaluate:
            return
        if progress.step and progress.step % loader.steps_per_epoch == 0:  # saved just before validation
            self.validate()
        source = self.load(loader.train, loader.samples, range(progress.step, loader.last_step), shuffle=True)
        self.cleanup.enter_context(closing(source))
        self.cleanup.enter_context(self.meter.watching)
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
            if self.world.device != CPU:
                torch.get_device_module(self.world.device).manual_seed(seed)
            self.buffers_before = trainee.copy_buffers()
            self.meter.watch_memory(trainee)
            yield batch

    @property
    def slice_size(self) -> int:
        return len(range(self.place.replica, self.args.batch_size, self.place.replicas))

    def split(self, batch: Batch) -> Iterator[Batch]:
        self.counts = []
        yield from split_rows(batch, self.slice_size, self.args.micro_batches)
        self.counts = None

    def counted_loss(self, outputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
        """The mean loss and its count, for an engine that weights by it. Training's calls are logged."""
        return self.task.counted_loss(outputs, targets, self.meter.sums if torch.is_grad_enabled() else None)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """The mean loss, weighted so that a plain mean over uneven replicas is the batch's."""
        mean, _ = self.counted_loss(outputs, targets)
        return mean * (self.slice_size * self.place.replicas / self.args.batch_size)

    def scaled_loss(self, model: nn.Module, micro_batch: Batch) -> Tensor:
        with self.task.autocast():
            mean, count = self.counted_loss(call(model, micro_batch.inputs), micro_batch.targets)
        loss = mean * (self.slice_size * self.place.replicas / self.args.batch_size)
        if self.counts is not None and (self.loader.own_data or self.task.loss_fn is not cross_entropy):
            usual = length(micro_batch.targets) * self.loader.labels_a_sample
            self.counts.append(count.to(self.world.device, torch.float64, non_blocking=True))
            weight = self.counts[-1] / usual * (self.correct_for(self.counts) if micro_batch.last else 1)
            loss = loss * weight.to(torch.promote_types(loss.dtype, torch.float32))
        return loss * (micro_batch.share * self.progress.loss_scale)

    def correct_for(self, counts: list[Tensor]) -> Tensor:
        """A micro-batch weighs its count over the whole batch's, which is known only before the last
        backward. The earlier ones took it to be the usual total. Mend their gradients, and return the factor.
        """
        total = torch.stack(counts).sum()
        with self.meter.clock("wait"):
            dist.all_reduce(total, group=self.world.control if total.is_cpu else None)
        usual = self.args.batch_size * self.loader.labels_a_sample
        factor = torch.where(total > 0, usual / total, 1)
        for param in self.trainee.model.parameters() if len(counts) > 1 else []:
            if param.grad is not None:
                param.grad.data.mul_(factor)  # through `data`, as this is no edit that a strategy must refuse
        return factor

    def end_step(self) -> None:
        """Log the step; adjust the loss scale; save, validate or stop when it is time."""
        progress, meter, checkpoints = self.progress, self.meter, self.checkpoints
        engine = self.trainee.engine
        if engine.step_skipped:
            self.trainee.restore_buffers(self.buffers_before)
        meter.send(progress.step + 1, self.lr, progress.loss_scale, engine)
        progress.advance(engine.step_skipped, scaling=self.args.precision == "fp16")
        if self.task.denominator:
            self.task.denominator.warn_once(self.world)
        last = progress.step == self.loader.last_step
        learnt_nothing = last and progress.skipped == progress.step and progress.loss_scale == 1
        if learnt_nothing or progress.skipped >= MOST_SKIPPED_STEPS:
            meter.flush()
            problem = f"the loss or its gradient was not finite for {progress.skipped} steps in a row"
            raise UserError(f"{problem}: lower --lr, or check the data")
        epoch_ends = progress.step % self.loader.steps_per_epoch == 0
        if last or epoch_ends or (checkpoints and checkpoints.due()):
            meter.pause()
            if checkpoints:
                checkpoints.save_if_due()
            if epoch_ends:
                self.validate()
            meter.clock.restart()

    def validate(self) -> None:
        """Score every validation sample once, and keep the best weights."""
        args, world, loader, trainee = self.args, self.world, self.loader, self.trainee
        self.require_finite()
        sums = torch.zeros_like(self.meter.sums)
        add_scores = functools.partial(self.task.counted_loss, sums=sums)
        numbers = range(math.ceil(loader.held_out / args.batch_size))
        trainee.model.eval()
        with self.averaged_buffers(), torch.no_grad():
            for batch in self.load(loader.validation, loader.held_out, numbers, shuffle=False):
                with self.task.autocast():
                    trainee.evaluate(batch.inputs, batch.targets, add_scores)
        trainee.model.train()
        dist.all_reduce(totals := sums.cpu(), group=world.control)
        scores = Tally(*totals.tolist()).means() if loader.held_out else None
        if scores and not args.evaluate and world.share(self.meter.is_best(scores)):
            self.save_weights("best.pt")
        self.meter.validated(self.progress.step, scores)
        if scores and self.task.denominator:
            self.task.denominator.warn_once(world)

    def require_finite(self) -> None:
        for names in filter(None, self.world.everyone(self.trainee.spoilt())):
            remedy = "lower --lr, or check the data and the starting weights"
            raise UserError(
                f"{names[0]} is not finite at step {self.progress.step}, and is not saved: {remedy}"
            )

    @contextmanager
    def averaged_buffers(self) -> Iterator[None]:
        """Give BatchNorm its replicas' mean statistics for a while, leaving the run as it was."""
        state, place = self.trainee.model.state_dict(), self.place
        buffers = [value for key, value in state.items() if key.endswith(STATISTICS)]
        own = [buffer.to("cpu", copy=True) for buffer in buffers]
        replicas = self.world.everyone(own)[place.stage :: place.stages]
        for buffer, *copies in zip(buffers, *replicas, strict=True):
            buffer.copy_(torch.stack(copies).mean(0))
        try:
            yield
        finally:
            for buffer, values in zip(buffers, own, strict=True):
                buffer.copy_(values)

    def weights(self) -> dict[str, Tensor]:
        """The whole model's state, on rank 0. A tied tensor's names share it, so a file has it once."""
        weights, ties = copy.copy(self.task.shapes), self.task.ties
        with self.averaged_buffers():
            own = self.trainee.model.state_dict()
            weights.update(self.world.gather({ties.get(key, key): value for key, value in own.items()}))
        weights.update({key: weights[first] for key, first in ties.items()})
        return weights

    def save_weights(self, name: str) -> None:
        weights = self.weights()
        if self.world.rank == 0:
            write_atomically(self.out / name, lambda file: torch.save(weights, file))
            if name == "model.pt" and self.args.model.startswith("hf:"):
                extras().export(self.loader, weights, self.out)

    def finish(self, **own_results: Any) -> None:
        """Write `model.pt` and `result.json`, and print the summary."""
        world, meter = self.world, self.meter
        if meter.scored_at != self.progress.step:
            self.validate()
        if not self.args.evaluate:
            self.save_weights("model.pt")
        result = {
            "format": 1,
            "strategy": self.strategy,
            "world_size": world.world_size,
            "steps": self.progress.step,
            "skipped_steps": self.progress.skipped_steps,
            "weight_bytes": self.task.weight_bytes // (2 if self.half_weights else 1),
            **own_results,
            "notes": self.notes,
            "args": vars(self.args),
            "environment": world.environment,
            **meter.summary(self.trainee),
        }
        if world.rank == 0:
            name, content = self.checkpoints.settle(result) if self.checkpoints else ("result.json", result)
            write_atomically(self.out / name, lambda file: file.write(to_json(content, indent=1).encode()))
        if meter.timings:
            megabytes = {key: value / 1e6 for key, value in result.items() if "bytes" in key and value}
            world.say(SUMMARY.format_map(result | megabytes))
        if meter.timings and meter.peak_tensors:
            world.say(f"tensors take {result['peak_tensor_bytes'] / 1e6:,.1f} MB of that peak")
        if "tokens_per_second" in result:
            world.say(f"{result['tokens_per_second']:,.0f} tokens/s")
        if skipped := self.progress.skipped_steps:
            world.say(
                f"{skipped} of {self.progress.step} steps were skipped: their gradients were not finite"
            )
        world.say("\n".join([*self.notes, f"results: {self.out}"]))
        dist.barrier(world.control)

    def prepare(self) -> None:
        """Nothing is left to do: the constructor has loaded the data and found the folder."""

    open_data = prepare

    if not TYPE_CHECKING:  # so that mypy still finds a misspelt name

        def __getattr__(self, name):
            return object.__getattribute__(self._holder(name), name)

        def __setattr__(self, name, value):
            object.__setattr__(self._holder(name), name, value)

        def _holder(self, name):
            part = next((part for part, names in _JOB_ATTRIBUTES.items() if name in names.split()), None)
            return vars(self).get(part, self)


# What a job offers on behalf of each of its parts.
_JOB_ATTRIBUTES = {
    "world": "device rank world_size local_rank control patient environment say everyone share gather "
    "require_same first_rank_first",
    "loader": "train validation classes samples held_out steps_per_epoch last_step own_data text collate "
    "keywords chosen first sample",
    "task": "loss_fn optimizer_class optimizer_options parameters trainable frozen weight_bytes shapes ties "
    "param_groups autocast",
    "meter": "clock history elapsed timings timeline sums scores scored_at best shown pending board signal "
    "stopping peak_memory record flush log epoch_mean",
    "progress": "step skipped skipped_steps loss_scale steps_at_scale",
    "trainee": "model optimizer engine predict evaluate layout",
    "place": "replica stage replicas stages",
}
