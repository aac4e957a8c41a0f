"""What the four scripts share: flags, the default job, setup and cleanup, loading and timing.

With one script this is a whole program. `support/` adds named data, models and checkpoints.
"""

from __future__ import annotations

import argparse
import array
import copy
import ctypes
import importlib
import importlib.util
import itertools
import json
import math
import multiprocessing
import os
import platform
import random
import resource
import signal
import statistics
import sys
import threading
import time
import traceback
import uuid
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

HERE = Path(__file__).resolve().parent
HAS_SUPPORT = (HERE / "support" / "checkpoints.py").exists()
OPTIMIZERS: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
}
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PER_MACHINE_FLAGS = ("data_dir", "out", "resume", "threads", "num_workers")
MOST_SKIPPED_STEPS = 30  # in a row; fp16's scale needs 16 of them to fall to 1
LARGEST_IMAGE_SIDE = 4096

# ------------------------------------------- Flags -------------------------------------------


def number(kind: type, least: float = -math.inf, above: float = -math.inf, most: float = 2**62) -> Any:
    """An argparse type with bounds."""

    def parse(text: str) -> Any:
        if not (least <= (value := kind(text)) <= most and value > above):
            bound = f"above {above}" if above > least else f"at least {least}"
            raise argparse.ArgumentTypeError(f"{text} must be {bound}, and at most {most:.6g}")
        return value

    parse.__name__ = kind.__name__
    return parse


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see --help)")


class Help(argparse.ArgumentDefaultsHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        plain = action.default is None or action.default is False
        return action.help if plain else super()._get_help_string(action)


def make_parser(strategy: str, doc: str | None) -> tuple[Parser, Any]:
    """The shared flags, and an empty group for the script's own."""
    parser = Parser(description=(doc or "").split("\n")[0], formatter_class=Help, allow_abbrev=False)
    own = parser.add_argument_group(strategy)
    count, whole = number(int, least=1), number(int, least=0)
    positive, amount = number(float, above=0), number(float, least=0)
    side = number(int, least=4, most=LARGEST_IMAGE_SIDE)

    def epochs(text: str) -> list[float]:
        return [amount(piece) for piece in text.split(",")]

    add: Any = parser.add_argument_group("data").add_argument
    sets = "synthetic, fake, cifar10, cifar100, mnist, fashion-mnist, folder"
    add("--dataset", default="synthetic", help=f"{sets} or FILE.py:function")
    add("--data-dir", default="data", help="where the data is, or is downloaded to")
    add("--dataset-size", type=count, help="training samples (default: all; 12800 if generated)")
    add("--image-size", type=side, help="side (default: the set's own; 32 if generated; 224 for folder)")
    add("--num-classes", type=count, help="(default: the data's; 10 if generated)")
    add = parser.add_argument_group("model").add_argument
    models = "convnet, resnet20 to resnet110, amoebanet-d:L,D, a torchvision classifier"
    add("--model", default="convnet", help=f"{models} or FILE.py:function")
    add("--init-from", help="starting weights: a state_dict or a checkpoint")
    add("--loss", default="cross-entropy", help="or FILE.py:function of outputs and targets")
    add = parser.add_argument_group("recipe").add_argument
    add("--epochs", type=count, default=3, help="the schedule's length")
    add("--max-steps", type=count, help="stop at this step, without changing the schedule")
    add("--batch-size", type=count, default=128, help="samples a step, over all ranks")
    add("--micro-batches", type=count, default=1, help="accumulation steps, or pipeline chunks")
    add("--optimizer", choices=list(OPTIMIZERS), default="sgd", help="the update rule")
    add("--lr", type=amount, help="used as given (default: 0.05 for sgd, else 0.001)")
    add("--momentum", type=number(float, least=0, most=1), default=0.9, help="or Adam's beta 1")
    add("--nesterov", action="store_true", help="for sgd")
    add("--weight-decay", type=amount, default=5e-4, help="as the optimizer defines it")
    add("--no-decay-norm", action="store_true", help="no weight decay on norms and biases")
    add("--lr-schedule", choices=["cosine", "step", "constant"], default="cosine", help="after warm-up")
    add("--lr-milestones", type=epochs, help="epochs at which step divides by 10 (default: 50%%, 75%%)")
    add("--warmup-epochs", type=amount, default=0.0, help="of linear rise in the rate")
    add("--clip-grad", type=positive, help="largest global gradient norm")
    add("--precision", choices=list(PRECISIONS), default="fp32", help="of autocast")
    add("--seed", type=whole, default=0, help="of weights, order, augmentation and dropout")
    add = parser.add_argument_group("machine").add_argument
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: cuda if each rank has a GPU")
    add("--backend", choices=["auto", "gloo", "nccl"], default="auto", help="auto: nccl on cuda")
    add("--threads", type=count, help="for each rank (default: an equal share of the cores)")
    add("--num-workers", type=whole, help="loader processes a rank (default: 4 for folder, else 0)")
    add("--timeout", type=positive, default=600.0, help="seconds to wait for another rank")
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
    args.lr = (0.05 if args.optimizer == "sgd" else 0.001) if args.lr is None else args.lr
    momentum_sgd = args.optimizer == "sgd" and args.momentum
    no_tensorboard = args.tensorboard and not importlib.util.find_spec("tensorboard")
    for mistake, message in [
        (args.nesterov and not momentum_sgd, "--nesterov needs --optimizer sgd and a --momentum"),
        (args.lr_milestones and args.lr_schedule != "step", "--lr-milestones needs --lr-schedule step"),
        (args.evaluate and not (args.init_from or args.resume), "--evaluate needs --init-from or --resume"),
        (args.resume is True and not args.out, "--resume needs a PATH or an --out"),
        (args.resume and not HAS_SUPPORT, "--resume needs the support/ folder beside common.py"),
        (no_tensorboard, "--tensorboard needs `pip install tensorboard`"),
    ]:
        if mistake:
            parser.error(message)
    return args


def support(name: str, flag: str = "") -> Any:
    if not HAS_SUPPORT:
        raise ValueError(f"{flag} needs the support/ folder beside common.py")
    return importlib.import_module(f"{__package__}.support.{name}" if __package__ else f"support.{name}")


def load_function(flag: str, text: str) -> Any:
    """The function that `FILE.py:function` names. The file can import its neighbours."""
    file, _, name = text.rpartition(":")
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise ValueError(f"{flag} {text}: there is no such file; give FILE.py:function")
    module, key = sys.modules.get(path.stem), path.stem
    if getattr(module, "__file__", None) != str(path):
        key = key if module is None else f"{key}_{uuid.uuid4().hex}"
        spec: Any = importlib.util.spec_from_file_location(key, path)
        sys.path.append(str(path.parent))
        module = sys.modules[key] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        raise ValueError(f"{flag} {text}: {path.name} has no function called {name!r}")
    return getattr(module, name)


def learning_rate(args: argparse.Namespace, step: int, steps_per_epoch: int) -> float:
    warmup, total = args.warmup_epochs * steps_per_epoch, args.epochs * steps_per_epoch
    if step < warmup:
        return args.lr * min(1, (step + 1) / warmup)
    if args.lr_schedule == "cosine":
        return args.lr * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
    if args.lr_schedule == "step":
        milestones = args.lr_milestones or [0.5 * args.epochs, 0.75 * args.epochs]
        return args.lr * 0.1 ** sum(step >= epoch * steps_per_epoch for epoch in milestones)
    return args.lr


# --------------------------------------- Model and data ---------------------------------------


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


class Generated:
    """Images made when asked for. A learnable one is one of its class's four patterns, in noise."""

    def __init__(self, count: int, side: int, classes: int, learnable: bool, split: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self.side, self.classes, self.learnable = side, range(classes), learnable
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
        kind, images = kind % len(self.patterns), noise(fine, self.side)
        if self.learnable:  # noise at the patterns' own scale cannot be averaged away
            patterns = 0.45 * self.patterns[kind] + noise(coarse, 6)
            images = 0.5 * images + nn.functional.interpolate(patterns, self.side, mode="bilinear")
        return images, kind % len(self.classes)


def load_data(args: argparse.Namespace) -> tuple[Any, Any]:
    """The training set, and the validation set or None."""
    if args.dataset in ("synthetic", "fake"):
        count, learnable = args.dataset_size or 12800, args.dataset == "synthetic"
        shape = (args.image_size or 32, args.num_classes or 10, learnable)
        held_out = min(2000, count) if learnable else min(args.batch_size, count)
        return Generated(count, *shape, split=0), Generated(held_out, *shape, split=1)
    if ":" not in args.dataset:
        return support("datasets", f"--dataset {args.dataset}").load(args)
    if args.image_size:
        raise ValueError("--image-size resizes built-in sets only: resize in your own dataset")
    sets = load_function("--dataset", args.dataset)()
    pair = isinstance(sets, tuple) and len(sets) == 2
    train, validation = sets if pair else (sets, None)
    for data in [train] if validation is None else [train, validation]:
        indexed = hasattr(data, "__len__") and not isinstance(data, torch.utils.data.IterableDataset)
        if not indexed or (len(data) and not (isinstance(data[0], tuple | list) and len(data[0]) == 2)):
            raise ValueError(f"--dataset {args.dataset} must return map-style datasets of (input, target)")
    return train, validation


def count_classes(*sets: Any) -> int:
    """From a `classes` attribute, the width of a float target, or else the largest label."""
    if hasattr(sets[0], "classes"):
        return len(sets[0].classes)
    if (first := torch.as_tensor(sets[0][0][1])).is_floating_point():
        return first.numel()
    labels = (data[i][1] for data in sets if data is not None for i in range(len(data)))
    return 1 + max(int(torch.as_tensor(label).max()) for label in labels)


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def derive_seed(*parts: Any) -> int:
    return zlib.crc32(repr(parts).encode())


class Slices:
    """One replica's slice of each global batch. A batch depends on the seed and its number only."""

    def __init__(self, data: Any, count: int, args: Any, replica: int, replicas: int, shuffle: bool) -> None:
        self.data, self.count, self.size, self.seed = data, count, args.batch_size, args.seed
        self.replica, self.replicas, self.shuffle = replica, replicas, shuffle
        self.epoch, self.order = -1, torch.arange(count)

    def __getitem__(self, step: int) -> Any:
        epoch, place = divmod(step, self.count // self.size) if self.shuffle else (-1, step)
        if epoch != self.epoch:
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", epoch))
            self.epoch, self.order = epoch, torch.randperm(self.count, generator=generator)
        whole = self.order[place * self.size : (place + 1) * self.size]
        generator = torch.Generator().manual_seed(derive_seed(self.seed, self.shuffle, step))
        draws = torch.randint(1 << 31, whole.shape, generator=generator)  # a seed for each sample
        indices, draws = (t.tensor_split(self.replicas)[self.replica] for t in (whole, draws))
        if not len(indices):
            return None
        if hasattr(self.data, "load_batch"):
            return self.data.load_batch(indices, draws)
        samples = []
        for index, draw in zip(indices.tolist(), draws.tolist(), strict=True):
            seed_all(draw)
            try:
                samples.append(self.data[index])
            except ValueError as error:
                if not is_explained(error):
                    raise
                return str(error)  # a loader worker would bury it in a traceback
        return default_collate(samples)


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    share: float = 1.0  # of this rank's samples in the step
    last: bool = True


def each_tensor(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: each_tensor(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(each_tensor(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def length(value: Any) -> int:
    lengths: list[int] = []
    each_tensor(lambda tensor: lengths.append(len(tensor)), value)
    return lengths[0]


def score(outputs: Any, targets: Any, loss: Tensor) -> Tensor:
    """Sums over the samples: loss, top-1 hits, top-5 hits, and 1. Hits are NaN without classes."""
    logits, count = outputs[0] if isinstance(outputs, tuple | list) else outputs, length(targets)
    sums = torch.full((4,), math.nan, dtype=torch.float64, device=loss.device)
    sums[0], sums[3] = loss.detach().double() * count, count
    labelled = isinstance(logits, Tensor) and isinstance(targets, Tensor) and not targets.is_floating_point()
    if labelled and logits.dim() > 1 and targets.shape == logits.shape[:1] + logits.shape[2:]:
        hits = logits.detach().topk(min(5, logits.shape[1]), 1).indices == targets.unsqueeze(1)
        sums[1], sums[2] = hits[:, 0].double().mean() * count, hits.any(1).double().mean() * count
    return sums


def write_atomically(path: Path, write: Callable[[IO[bytes]], Any]) -> None:
    """After a crash `path` is the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        os.fsync(folder := os.open(path.parent, os.O_RDONLY))
        os.close(folder)
    except (OSError, RuntimeError) as error:
        partial.unlink(missing_ok=True)
        cause = error.__context__ or error
        raise OSError(f"cannot write {path} ({cause}): make room, then --resume") from error


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent) + "\n"


# ------------------------------------- Setup and cleanup -------------------------------------


def is_explained(error: BaseException) -> bool:
    """Whether the message says it all, so that a traceback would only hide it."""
    path = Path(traceback.extract_tb(error.__traceback__)[-1].filename).resolve()
    script = path.parent == HERE and path.name.startswith(("common.", "train_"))
    ours = script or path.parent == HERE / "support"
    return isinstance(error, OSError) or (ours and isinstance(error, ValueError))


def choose_device(args: argparse.Namespace) -> tuple[torch.device, str]:
    ranks, cards = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    wanted = args.device == "cuda" or args.backend == "nccl"
    if args.device == "cpu" and wanted:
        raise ValueError("--backend nccl needs --device cuda")
    if wanted and (not cards or (cards < ranks and args.backend != "gloo")):
        remedy = "start fewer, or share the cards with --backend gloo" if cards else "use --device cpu"
        raise ValueError(f"--device cuda: this machine has {ranks} ranks and {cards} GPUs; {remedy}")
    if not wanted and (args.device == "cpu" or cards < ranks):
        return torch.device("cpu"), "gloo"
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % cards)
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True
    return device, "gloo" if args.backend == "gloo" else "nccl"


@contextmanager
def open_job(strategy: str, parser: Parser, argv: list[str] | None) -> Iterator[Job]:
    """Join the process group, or make one; on the way out, report any error once."""
    argv, borrowed = sys.argv[1:] if argv is None else argv, dist.is_initialized()
    try:
        with ExitStack() as cleanup:
            args = parse(parser, argv)
            device, backend = choose_device(args)
            if not borrowed:
                timeout = timedelta(seconds=args.timeout)
                store, rank, world_size = dist.HashStore(), 0, 1
                if "RANK" in os.environ:
                    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
                watched = HAS_SUPPORT and world_size > 1
                if watched:
                    store = support("failures").fresh_store(store, rank, world_size, args.timeout)
                dist.init_process_group(backend, None, timeout, world_size, rank, store)
                cleanup.callback(dist.destroy_process_group)
            job = Job(strategy, args, argv, device, cleanup)
            errors = nullcontext()
            if not borrowed and watched:
                errors = support("failures").reported_once(store, rank, world_size, is_explained)
            with errors:
                job.prepare()
                yield job
    except Exception as error:
        if borrowed or not is_explained(error):  # the maker of a group reports errors in its own way
            raise
        if int(os.environ.get("LOCAL_RANK", 0)):
            time.sleep(15)  # local rank 0 has the same error, and torchrun ends us when it exits
        raise SystemExit(f"error: {error}") from None


class Clock:
    """Labelled spans of a step. On a GPU they are events, so that timing never stalls the work."""

    def __init__(self, device: torch.device) -> None:
        self.cuda = device.type == "cuda"
        self.restart()

    def now(self) -> Any:
        if self.cuda:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()

    def restart(self) -> None:
        self.spans: list[tuple[str, Any, Any]] = []
        self.start = self.now()

    @contextmanager
    def __call__(self, label: str) -> Iterator[None]:
        start = self.now()
        yield
        self.spans.append((label, start, self.now()))

    def lap(self) -> tuple[float, list[tuple[str, float, float]]]:
        """The seconds since the last lap, and the spans within them."""
        start, spans, end = self.start, self.spans, self.now()
        self.start, self.spans = end, []
        if self.cuda:
            end.synchronize()

        def since(mark: Any) -> float:
            return start.elapsed_time(mark) / 1e3 if self.cuda else mark - start

        return since(end), [(label, since(a), since(b)) for label, a, b in spans]


def follow_rank(_: int) -> None:
    """A loader worker must outlive a signal, as its rank still needs a batch or two, but not its rank."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    rank: Any = multiprocessing.parent_process()  # torch would watch the fork server, if there is one
    threading.Thread(target=lambda: rank.join() or os._exit(1), daemon=True).start()


# ------------------------------------------ The job ------------------------------------------


class Job:
    """The state of a run, and the chores that a training loop calls. Every rank makes each call."""

    def __init__(self, strategy: str, args: Any, argv: list[str], device: torch.device, cleanup: Any) -> None:
        self.strategy, self.args, self.argv, self.device = strategy, args, argv, device
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
        # Bookkeeping has its own group, on the host, so that it never queues behind gradients.
        self.control: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=args.timeout))
        self.cleanup = cleanup
        cleanup.callback(dist.destroy_process_group, self.control)
        self.step, self.skipped, self.signal, self.stopping = 0, 0, 0, 0
        self.loss_scale, self.steps_at_scale = 2.0**16 if args.precision == "fp16" else 1.0, 0
        self.history: list[dict[str, Any]] = []  # the lines of metrics.jsonl, on rank 0
        self.notes: list[str] = []
        self.saved_layout: dict[str, Any] = {}
        self.pending: Any = None
        self.board: Any = None
        self.checkpoints: Any = None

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
        whole: dict[str, Any] = {}
        for source, keys in enumerate(self.everyone(list(own))):
            for key in (key for key in keys if key not in whole):
                box = [None]
                if self.rank == source:
                    box = [each_tensor(lambda t: t.to("cpu", copy=True).contiguous(), own[key])]
                if source and self.rank == source:
                    dist.send_object_list(box, 0, group=self.control)
                elif source and self.rank == 0:
                    dist.recv_object_list(box, source, group=self.control)
                whole[key] = None if self.rank else box[0]
        return {} if self.rank else whole

    def require_same(self, facts: dict[str, Any]) -> None:
        first, *others = self.everyone(facts)
        for rank, other in enumerate(others, 1):
            for key in (key for key in first if first[key] != other.get(key)):
                raise ValueError(
                    f"{key} is {first[key]} on rank 0 but {other.get(key)} on rank {rank}: start all alike"
                )

    def prepare(self) -> None:
        args = self.args
        flags = {"--" + k.replace("_", "-"): v for k, v in vars(args).items() if k not in PER_MACHINE_FLAGS}
        self.require_same({"the script": self.strategy, "--resume": bool(args.resume)} | flags)
        cores = count_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        torch.set_num_threads(args.threads or max(1, cores))
        if platform.libc_ver()[0] == "glibc":  # keep freed tensors' pages: faults can cost a third
            ctypes.CDLL(None).mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        self.loss_fn = cross_entropy if args.loss == "cross-entropy" else load_function("--loss", args.loss)
        self.optimizer_class = OPTIMIZERS[args.optimizer]
        self.optimizer_options: dict[str, Any] = {"lr": args.lr, "weight_decay": args.weight_decay} | {
            "sgd": {"momentum": args.momentum, "nesterov": args.nesterov, "fused": True},
            "rmsprop": {"momentum": args.momentum},
        }.get(args.optimizer, {"betas": (args.momentum, 0.999), "fused": True})

        self.open_data()
        self.samples = min(len(self.train), args.dataset_size or len(self.train))
        self.held_out = 0 if self.validation is None else len(self.validation)
        self.require_same({"the data's size": (self.samples, self.held_out, self.classes)})
        if self.classes < len(getattr(self.train, "classes", [])):
            raise ValueError(f"--num-classes {self.classes}: the data has {len(self.train.classes)}")
        if self.samples < args.batch_size and not args.evaluate:
            raise ValueError(
                f"--batch-size {args.batch_size} exceeds the {self.samples} training samples: lower it"
            )
        if args.evaluate and not self.held_out:
            raise ValueError("--evaluate needs a dataset with a validation set")
        self.steps_per_epoch = max(1, self.samples // args.batch_size)
        self.last_step = min(args.epochs * self.steps_per_epoch, args.max_steps or 2**62)

        name = f"runs/{self.strategy}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        self.out = Path(args.out or self.share(name)).expanduser()
        if HAS_SUPPORT:
            self.checkpoints = support("checkpoints").Checkpoints(self, write_atomically)
        elif self.rank == 0 and self.holds_a_run() and not args.evaluate:
            raise ValueError(f"--out {self.out} holds an earlier run: give another folder")

    def open_data(self) -> None:
        """One rank a machine goes first, in case it downloads, which may outlast --timeout."""
        patient: Any = dist.new_group(backend="gloo", timeout=timedelta(hours=6))
        self.cleanup.callback(dist.destroy_process_group, patient)
        for turn in self.local_rank == 0, self.local_rank != 0:
            problem, problems = "", [""] * self.world_size
            try:
                if turn:
                    seed_all(derive_seed(self.args.seed, "data"))
                    self.train, self.validation = sets = load_data(self.args)
                    self.classes = self.args.num_classes or (len(self.train) and count_classes(*sets))
            except (ValueError, OSError) as error:
                if not is_explained(error):
                    raise
                problem = str(error)
            dist.all_gather_object(problems, problem, group=patient)
            if any(problems):
                raise ValueError(next(filter(None, problems)))

    def holds_a_run(self) -> bool:
        patterns = ("result.json", "metrics.jsonl", "model.pt", "best.pt", "checkpoints/*.pt")
        return any(path.stat().st_size for pattern in patterns for path in self.out.glob(pattern))

    def build_model(self) -> nn.Module:
        return self.build(lazy=False).to(self.device)

    def build_layers(self, stages: int) -> nn.Sequential:
        """The model as a sequence of layers, on the host or still unbuilt."""
        model = self.build(lazy=True)
        if type(model).forward is nn.Sequential.forward and len(model) >= stages:
            return model
        return support("cut", "a --model that is not an nn.Sequential").cut(model, stages)

    def build(self, lazy: bool) -> Any:
        args = self.args
        seed_all(derive_seed(args.seed, "model"))
        if ".py" in args.model:
            model = load_function("--model", args.model)(num_classes=self.classes)
            if not isinstance(model, nn.Module):
                raise ValueError(f"--model {args.model} must return an nn.Module")
        elif args.model == "convnet":
            model = convnet(self.classes).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        else:
            models = support("models", f"--model {args.model}")
            model = models.build(args.model, self.classes, self.sample(args.batch_size), lazy)
        self.parameters = sum(param.numel() for param in model.parameters())
        self.weight_bytes = sum(param.nbytes for param in model.parameters() if param.requires_grad)
        self.shapes = model.state_dict()  # which has version marks that some models need to load
        self.shapes.update({key: getattr(value, "shape", None) for key, value in self.shapes.items()})
        return model.train()

    def sample(self, replicas: int) -> Any:
        """The inputs of one replica's first batch."""
        batch = Slices(self.train, self.samples, self.args, 0, replicas, shuffle=False)[0]
        if isinstance(batch, str):
            raise ValueError(batch)
        return each_tensor(lambda tensor: tensor, batch[0])

    def param_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        params = [param for param in model.parameters() if param.requires_grad]
        if not self.args.no_decay_norm:
            return [{"params": params}]
        plain = [param for param in params if param.dim() <= 1]
        return [{"params": [p for p in params if p.dim() > 1]}, {"params": plain, "weight_decay": 0.0}]

    def start(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        engine: Any = None,
        predict: Callable[[Any], Any] | None = None,
        stages: int = 1,
        layout: dict[str, Any] | None = None,
        header: list[str] | None = None,
    ) -> None:
        """Load any saved state and print the header.

        `model` is what this rank holds: one of `stages` parts. `engine` is what communicates, if
        the optimizer does not. `layout` goes into checkpoints and comes back as `saved_layout`.
        """
        args = self.args
        self.model, self.optimizer = model, optimizer
        self.engine = cast(Any, engine or optimizer)
        self.engine.timer = self.clock = Clock(self.device)
        self.predict, self.stages, self.layout = predict or model, stages, layout or {}
        self.replicas, (self.replica, self.stage) = (self.world_size // stages, divmod(self.rank, stages))
        if args.batch_size < self.replicas:
            raise ValueError(f"--batch-size {args.batch_size} cannot feed {self.replicas} ranks: raise it")
        if isinstance(inner := getattr(optimizer, "inner", optimizer), torch.optim.SGD) and args.momentum:
            inner.register_step_pre_hook(add_missing_momentum)
        if self.checkpoints and self.checkpoints.found:
            self.checkpoints.restore()
        elif args.init_from:
            weights = support("weights", "--init-from")
            found = weights.read(args.init_from) if self.rank == 0 else {}
            weights.load(self, found, f"--init-from {args.init_from}", new_head=not args.evaluate)

        cuda = self.device.type == "cuda"
        self.environment = {
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "device": torch.cuda.get_device_name() if cuda else f"{platform.machine()} CPU",
            "backend": str(dist.get_backend()),
            "threads": torch.get_num_threads(),
            "cores": count_cores(),
            "link": os.environ.get("FOURWAYS_LINK", "none"),
        }
        held_out = f"{self.held_out:,} for validation" if self.held_out else "no validation set"
        self.say(
            f"{self.strategy}: {args.model} ({self.parameters:,} parameters) on {args.dataset} "
            f"({self.samples:,} samples, {held_out})\n"
            f"{self.last_step} steps, {self.steps_per_epoch} an epoch; batch {args.batch_size}, "
            f"micro-batches {args.micro_batches}, {args.optimizer} at {args.lr:g}, {args.precision}\n"
            f"world size {self.world_size}, "
            + "{device}, {backend}, threads a rank {threads}, torch {torch}".format_map(self.environment)
        )
        for line in [*(header or []), *getattr(self.train, "notices", [])]:
            self.say(line)
        if not self.checkpoints:
            self.say("checkpoints are off: there is no support/ folder beside common.py")
        if self.rank == 0:
            self.out.mkdir(parents=True, exist_ok=True)
        if self.rank == 0 and not args.evaluate:
            lines = "".join(map(to_json, self.history)).encode()
            write_atomically(self.out / "metrics.jsonl", lambda file: file.write(lines))
            if args.tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                self.board = SummaryWriter(str(self.out / "tensorboard"), purge_step=self.step + 1)
                self.cleanup.callback(self.board.close)
        if self.checkpoints and not args.evaluate:
            self.checkpoints.claim()
        self.elapsed = next((line["elapsed"] for line in reversed(self.history)), 0.0)
        # For each step and rank: seconds in all, for data and waiting; bytes sent. Small tensors
        # that last would pin the heap between the large ones, and memory would creep up.
        self.timings = array.array("d")
        self.timeline: list[tuple[str, float, float]] = []
        self.scores: dict[str, Any] | None = None
        self.scored_at, self.shown, self.peak_memory = -1, time.monotonic(), 0

    def load(self, data: Any, count: int, numbers: range, shuffle: bool) -> Iterator[Batch | None]:
        args = self.args
        if 0 < self.stage < self.stages - 1:  # a middle stage needs neither inputs nor targets
            for number in numbers:
                empty = not shuffle and count - number * args.batch_size <= self.replica
                yield None if empty else Batch(None, None)
            return
        workers = (4 if args.dataset == "folder" else 0) if args.num_workers is None else args.num_workers
        slices: Any = Slices(data, count, args, self.replica, self.replicas, shuffle)
        options: Any = {"worker_init_fn": follow_rank, "pin_memory": self.device.type == "cuda"}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = iter(DataLoader(slices, None, sampler=numbers, num_workers=workers, **options))
        for batch in loader:
            if isinstance(batch, str):
                raise ValueError(batch)
            yield batch and Batch(*each_tensor(lambda t: t.to(self.device, non_blocking=True), batch))

    def batches(self) -> Iterator[Batch]:
        """This rank's slice of each remaining batch, with the step's rate and seed set."""
        args = self.args
        if args.evaluate:
            return
        if self.step and self.step % self.steps_per_epoch == 0:  # saved just before validation
            self.validate()
        if self.checkpoints:
            self.cleanup.enter_context(support("preemption").noting_signals(self))
        loader: Any = self.load(self.train, self.samples, range(self.step, self.last_step), shuffle=True)
        self.cleanup.enter_context(closing(loader))
        self.slice_size = len(range(self.replica, args.batch_size, self.replicas))
        self.clock.restart()
        while self.step < self.last_step:
            with self.clock("data"):
                batch = next(loader)
            self.lr = learning_rate(args, self.step, self.steps_per_epoch)
            for group in self.optimizer.param_groups:
                group["lr"] = self.lr
            self.engine.loss_scale, self.engine.bytes_sent = self.loss_scale, 0.0
            # Seeding every step makes dropout exact after a resume, with no random state to save.
            seed_all(seed := derive_seed(args.seed, "step", self.step, self.rank))
            if self.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            self.sums = torch.zeros(4, dtype=torch.float64, device=self.device)
            yield batch

    def split(self, batch: Batch) -> Iterator[Batch]:
        pieces = torch.arange(self.slice_size).tensor_split(min(self.args.micro_batches, self.slice_size))
        for start, stop in itertools.pairwise([0, *itertools.accumulate(map(len, pieces))]):
            inputs, targets = each_tensor(lambda t: t[start:stop], batch[:2])  # noqa: B023
            yield Batch(inputs, targets, (stop - start) / self.slice_size, stop == self.slice_size)

    def autocast(self) -> torch.autocast:
        precision = self.args.precision
        return torch.autocast(self.device.type, PRECISIONS[precision], enabled=precision != "fp32")

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """The mean loss, weighted so that a plain mean over uneven replicas is the batch's."""
        loss = self.loss_fn(outputs, targets)
        if not isinstance(loss, Tensor) or loss.dim():
            raise ValueError(f"--loss {self.args.loss} must return one number: the mean over samples")
        self.sums += score(outputs, targets, loss)
        return loss * (self.slice_size * self.replicas / self.args.batch_size)

    def scaled_loss(self, model: nn.Module, micro_batch: Batch) -> Tensor:
        with self.autocast():
            loss = self.loss(model(micro_batch.inputs), micro_batch.targets)
        return loss * (micro_batch.share * self.loss_scale)

    def end_step(self) -> None:
        """Log the step; adjust the loss scale; save, validate or stop when it is time."""
        args, skipped = self.args, self.engine.step_skipped
        self.step += 1
        self.skipped = self.skipped + 1 if skipped else 0
        if args.precision == "fp16":  # every rank saw the same overflow, so all scale alike
            self.steps_at_scale = 0 if skipped else (self.steps_at_scale + 1) % 2000
            if not self.steps_at_scale:
                self.loss_scale = max(1.0, self.loss_scale * (0.5 if skipped else 2))
        # The ranks' figures travel during the next step, so that bookkeeping adds no barrier.
        self.record()
        seconds, self.timeline = self.clock.lap()
        data, wait = (sum(b - a for name, a, b in self.timeline if name == kind) for kind in ("data", "wait"))
        facts = torch.zeros(self.world_size, 9, dtype=torch.float64)
        facts[self.rank] = facts.new_tensor(
            [seconds, data, wait, self.engine.bytes_sent, self.signal, *self.sums.tolist()]
        )
        line = {"step": self.step, "epoch": math.ceil(self.step / self.steps_per_epoch), "lr": self.lr}
        line |= {"skipped": skipped, "grad_norm": self.engine.grad_norm, "loss_scale": self.engine.loss_scale}
        self.pending = dist.all_reduce(facts, group=self.control, async_op=True), facts, line

        last, epoch_ends = self.step == self.last_step, self.step % self.steps_per_epoch == 0
        every = self.steps_per_epoch if args.save_every is None else args.save_every
        learnt_nothing = last and self.skipped == self.step and self.loss_scale == 1
        hopeless = learnt_nothing or self.skipped >= MOST_SKIPPED_STEPS
        save = last or self.stopping or (every and self.step % every == 0)
        if not (save or epoch_ends or hopeless):
            return
        self.record()
        if hopeless:
            problem = f"the loss or its gradient was not finite for {self.skipped} steps in a row"
            raise ValueError(f"{problem}: lower --lr, or check the data")
        self.peak_memory = peak_memory(self.device)
        if (save or self.stopping) and self.checkpoints:
            self.checkpoints.save()
        if self.stopping and not last:
            support("preemption").leave(self)
        if epoch_ends:
            self.validate()
        self.clock.restart()

    def record(self) -> None:
        """Take in the figures of the step before."""
        if self.pending is None:
            return
        (work, facts, line), self.pending = self.pending, None
        with self.clock("wait"):
            work.wait()
        self.stopping = int(facts[:, 4].max())
        if self.rank:
            return
        self.timings.extend(facts[:, :4].flatten().tolist())
        seconds, (loss, top1, _, count) = facts[:, 0].max().item(), facts[:, 5:].sum(0).tolist()
        self.elapsed += seconds
        self.log(line | {"loss": loss / count, "top1": 100 * top1 / count, "seconds": seconds})
        if time.monotonic() - self.shown > (0.2 if (terminal := sys.stdout.isatty()) else 10):
            self.shown = time.monotonic()
            pace = statistics.median(past["seconds"] for past in self.history[-20:] if "seconds" in past)
            left = timedelta(seconds=round(pace * (self.last_step - line["step"])))
            text = f"step {line['step']}/{self.last_step}  loss {loss / count:.4f}"
            self.say(f"{text}  {count / pace:,.0f} samples/s  {left} left", end="" if terminal else "\n")

    def log(self, line: dict[str, Any]) -> None:
        self.history.append(line := line | {"elapsed": self.elapsed})
        with (self.out / "metrics.jsonl").open("a") as file:
            file.write(to_json(line))
        for key in ("loss", "top1", "top5", "lr") if self.board else ():
            kind, values = ("validation", line["validation"]) if "validation" in line else ("train", line)
            if values.get(key) is not None:
                self.board.add_scalar(f"{kind}/{key}", values[key], line["step"])

    @contextmanager
    def averaged_buffers(self) -> Iterator[None]:
        """Give BatchNorm its replicas' mean statistics for a while, leaving the run as it was."""
        state = self.model.state_dict()
        buffers = [value for key, value in state.items() if key.endswith(("running_mean", "running_var"))]
        own = torch.cat([torch.zeros(0), *(buffer.cpu().view(-1) for buffer in buffers)])

        def put(flat: Tensor) -> None:
            for buffer, values in zip(buffers, flat.split([b.numel() for b in buffers]), strict=False):
                buffer.copy_(values.view_as(buffer))

        put(torch.stack(self.everyone(own)[self.stage :: self.stages]).mean(0))
        try:
            yield
        finally:
            put(own)

    def weights(self) -> dict[str, Tensor]:
        """The whole model's state, on rank 0."""
        weights = copy.copy(self.shapes)
        with self.averaged_buffers():
            weights.update(self.gather(self.model.state_dict()))
        return weights

    def save_weights(self, name: str) -> None:
        weights = self.weights()
        if self.rank == 0:
            write_atomically(self.out / name, lambda file: torch.save(weights, file))

    def epoch_mean(self, key: str) -> float | None:
        lines = [line for line in self.history[-self.steps_per_epoch - 2 :] if "loss" in line]
        values = [line[key] for line in lines if line["epoch"] == lines[-1]["epoch"]]
        values = [value for value in values if value is not None and math.isfinite(value)]
        return statistics.fmean(values) if values else None

    def validate(self) -> None:
        """Score every validation sample once, and keep the best weights."""
        args, self.scored_at = self.args, self.step
        epoch, train_loss = self.step / self.steps_per_epoch, self.epoch_mean("loss") or math.nan
        text = "" if args.evaluate else f"epoch {epoch:.4g}/{args.epochs}  train loss {train_loss:.4f}  "
        if not self.held_out:
            self.say(text)
            return
        sums = torch.zeros(4, dtype=torch.float64, device=self.device)
        numbers = range(math.ceil(self.held_out / args.batch_size))
        self.model.eval()
        with self.averaged_buffers(), torch.no_grad():
            for batch in filter(None, self.load(self.validation, self.held_out, numbers, shuffle=False)):
                with self.autocast():
                    if (outputs := self.predict(batch.inputs)) is not None:
                        sums += score(outputs, batch.targets, self.loss_fn(outputs, batch.targets))
        self.model.train()
        dist.all_reduce(sums := sums.cpu(), group=self.control)
        loss, top1, top5, count = sums.tolist()
        self.scores = {"top1": 100 * top1 / count, "top5": 100 * top5 / count}
        self.scores |= {"loss": loss / count, "samples": int(count)}
        accuracy = "" if math.isnan(top1) else "  top-1 {top1:.2f}%  top-5 {top5:.2f}%"
        self.say(text + ("validation loss {loss:.4f}" + accuracy).format_map(self.scores))
        if args.evaluate:
            return

        def merit(scores: dict[str, float]) -> float:
            return -scores["loss"] if math.isnan(scores["top1"]) else scores["top1"]

        earlier = [merit(line["validation"]) for line in self.history if "validation" in line]
        best = all(merit(self.scores) > other for other in earlier)
        if self.share(best or not (self.out / "best.pt").exists()):
            self.save_weights("best.pt")
        if self.rank == 0:
            self.log({"step": self.step, "epoch": math.ceil(epoch), "validation": self.scores})

    def finish(self, **extras: Any) -> None:
        """Write `model.pt` and `result.json`, and print the summary."""
        if self.scored_at != self.step:
            self.validate()
        if not self.args.evaluate:
            self.save_weights("model.pt")
        states = [value for state in self.optimizer.state.values() for value in state.values()]
        state_bytes = sum(value.nbytes for value in states if isinstance(value, Tensor) and value.dim())
        own = self.peak_memory or peak_memory(self.device), state_bytes, self.timeline
        memory, state, timelines = zip(*self.everyone(own), strict=True)
        path = self.out / "result.json"
        kept = self.rank == 0 and path.exists() and not self.timings  # by a run that trained nothing new
        kept = kept and (self.args.evaluate or json.loads(path.read_text())["steps"] == self.step)
        if self.rank == 0 and not kept:
            result: dict[str, Any] = {
                "format": 1,
                "strategy": self.strategy,
                "world_size": self.world_size,
                "steps": self.step,
                **summarize_timings(np.reshape(self.timings, (-1, self.world_size, 4)), self.args),
                "peak_memory_bytes": max(memory),
                "optimizer_state_bytes": max(state),
                "weight_bytes": self.weight_bytes,
                "train_loss": self.epoch_mean("loss"),
                "train_top1": self.epoch_mean("top1"),
                "validation": self.scores,
                **extras,
                "notes": self.notes,
                "args": vars(self.args),
                "environment": self.environment,
                "timeline": timelines,
            }
            write_atomically(path, lambda file: file.write(to_json(result, indent=1).encode()))
            if self.timings:
                self.say(SUMMARY.format_map(result | {k: v / 1e6 for k, v in result.items() if "bytes" in k}))
        self.say("\n".join([*self.notes, f"results: {self.out}"]))
        dist.barrier(self.control)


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


def add_missing_momentum(optimizer: Any, *_: Any) -> None:
    """Fused SGD fails if a parameter gets its first gradient later than the others do."""
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        if param.grad is not None and "momentum_buffer" not in optimizer.state[param]:
            optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
