"""The flags that the four scripts share."""

from __future__ import annotations

import argparse
import math
import re
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import optim
from torch.nn import functional

from fourways.errors import UserError

OPTIMIZERS = {"sgd": optim.SGD, "adam": optim.Adam, "adamw": optim.AdamW, "rmsprop": optim.RMSprop}
PRECISIONS = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "bf16-weights": torch.bfloat16,
}
ELEMENT_WISE_LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "mse": functional.mse_loss,
    "binary-cross-entropy": functional.binary_cross_entropy_with_logits,
}
DATASETS = (
    "synthetic, fake, cifar10, cifar100, mnist, fashion-mnist, folder, text, tokens, "
    "manual (Python's own, as text) or FILE.py:function"
)
TEXTS = ("text", "manual", "tokens")  # of --dataset
PICTURES = ("synthetic", "fake", "cifar10", "cifar100", "mnist", "fashion-mnist", "folder")
SAME_MEANING = (("epochs", "steps"), ("warmup_epochs", "warmup_steps"))  # flags that replace each other
BETA2 = 0.999
LARGEST_IMAGE_SIDE = 4096
MOST_SAMPLES = 100_000_000
MOST_CLASSES = 1_000_000
LONGEST_TIMEOUT = 1_000_000_000


def make_parser(strategy: str, doc: str | None) -> tuple[Parser, argparse._ArgumentGroup]:
    """The shared flags, and an empty group for the script's own. settings.py lists each flag's roles."""
    parser = Parser(description=(doc or "").split("\n")[0], formatter_class=Help, allow_abbrev=False)
    own = parser.add_argument_group(strategy)
    add_data_flags(parser.add_argument_group("data").add_argument)
    add_model_flags(parser.add_argument_group("model").add_argument)
    add_recipe_flags(parser.add_argument_group("recipe").add_argument)
    add_machine_flags(parser.add_argument_group("machine").add_argument)
    add_output_flags(parser.add_argument_group("output").add_argument)
    return parser, own


def add_data_flags(add: Callable[..., Any]) -> None:
    add("--dataset", type=spelled(re.findall(r"[\w-]+", DATASETS)), default="synthetic", help=DATASETS)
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
        help="or the vocabulary of tokens (default: the data's; 10 if generated)",
    )
    add(
        "--seq-length",
        type=number(int, least=1, most=1 << 20),
        help="tokens a sample, for text (default: 128)",
    )
    add(
        "--no-augment",
        action="store_true",
        help="no random crops and flips: train on pictures as they are scored",
    )
    add("--collate", help="FILE.py:function that turns a list of samples into a batch")


def add_model_flags(add: Callable[..., Any]) -> None:
    add(
        "--model",
        type=model_name,
        default="convnet",
        help="convnet, plainnet, resnet20 to 110, amoebanet-d:L,D, gpt:L,D, hf:NAME, "
        "a torchvision classifier or FILE.py:function",
    )
    add("--init-from", help="starting weights: a state_dict or a checkpoint")
    add(
        "--loss",
        type=spelled(["cross-entropy", *ELEMENT_WISE_LOSSES]),
        default="cross-entropy",
        help="cross-entropy, mse, binary-cross-entropy (from logits) or FILE.py:function(outputs, targets)",
    )
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="torch.compile the model, or the stage",
    )


def add_recipe_flags(add: Callable[..., Any]) -> None:
    count = number(int, least=1)
    whole = number(int, least=0)
    amount = number(float, least=0)
    add("--epochs", type=count, default=3, help="the schedule's length")
    add("--steps", type=count, help="the schedule's length, in place of --epochs")
    add("--max-steps", type=count, help="stop at this step, without changing the schedule")
    add("--batch-size", type=count, default=128, help="samples a step, over all ranks")
    add("--micro-batches", type=count, default=1, help="accumulation steps, or pipeline chunks")
    add("--optimizer", **one_of(OPTIMIZERS), default="sgd", help="the update rule")
    add("--lr", type=amount, help="(default: 0.05 for sgd, else 0.001; a tenth of that from trained weights)")
    add("--momentum", type=number(float, least=0, most=1), default=0.9, help="momentum, or Adam's beta 1")
    add("--beta2", type=number(float, least=0, most=0.999_999), default=BETA2, help="Adam's beta 2")
    add("--nesterov", action="store_true", help="for sgd")
    add("--weight-decay", type=amount, default=5e-4, help="as the optimizer defines it")
    add("--no-decay-norm", action="store_true", help="no weight decay on norms and biases")
    add("--lr-schedule", **one_of(["cosine", "step", "constant"]), default="cosine", help="after warm-up")
    add("--min-lr", type=amount, default=0.0, help="where the cosine ends")
    add("--lr-milestones", nargs="+", action=listing(amount), help="epochs (default: 50%%, 75%%)")
    add("--warmup-epochs", type=amount, default=0.0, help="epochs of linear learning-rate warm-up")
    add("--warmup-steps", type=whole, help="in place of --warmup-epochs")
    add("--clip-grad", type=number(float, above=0), help="largest gradient norm; DGC clips on each rank")
    add(
        "--precision",
        **one_of(PRECISIONS),
        default="fp32",
        help="autocast's dtype; bf16-weights casts the weights too",
    )
    add("--seed", type=whole, default=0, help="of the weights, order, augmentation and dropout")


def add_machine_flags(add: Callable[..., Any]) -> None:
    devices = {"auto", "cpu", "cuda", str(torch.accelerator.current_accelerator() or "cpu")}
    add("--device", **one_of(sorted(devices)), default="auto", help="auto: a GPU each, if there are enough")
    add("--backend", **one_of(["auto", "gloo", "nccl"]), default="auto", help="auto: torch's choice")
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


def add_output_flags(add: Callable[..., Any]) -> None:
    whole = number(int, least=0)
    add("--out", help="the run's folder (default: a new one under runs/)")
    add("--resume", nargs="?", const=True, metavar="PATH", help="continue from --out, or from PATH")
    add(
        "--save-every",
        type=whole,
        help="steps between checkpoints; 0: only at the end (default: at each validation)",
    )
    add(
        "--validate-every",
        type=number(int, least=1),
        help="steps between validations, besides that of each epoch",
    )
    add("--evaluate", action="store_true", help="only score --init-from or --resume")
    add("--skip-steps", type=whole, default=5, help="first steps left out of the timing")
    add(
        "--tensorboard",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="log to OUT/tensorboard too",
    )


class Command(NamedTuple):
    args: argparse.Namespace  # every flag, with its default if it was not typed
    typed: dict[str, Any]


def read(parser: Parser, argv: list[str]) -> Command:
    args = parser.parse_args(argv)
    absent = object()  # argparse fills in a default only where the namespace has no value
    given = parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(vars(args), absent)))
    typed = {key: value for key, value in vars(given).items() if value is not absent}
    for one, other in SAME_MEANING:
        if one in typed and other in typed:
            raise UserError(
                f"{spelling(one)} and {spelling(other)} set the same length: give only one of them"
            )
    if not args.resume:
        check(args)
    elif args.resume is True and not args.out:
        parser.error("--resume needs a PATH or an --out")
    return Command(args, typed)


def spelling(key: str) -> str:
    return "--" + key.replace("_", "-")


def replaced_by(typed: Collection[str]) -> list[str]:
    """The flags that these take the place of."""
    pairs = [pair for pair in SAME_MEANING if any(key in typed for key in pair)]
    return [key for pair in pairs for key in pair if key not in typed]


def parse(parser: Parser, argv: list[str]) -> argparse.Namespace:
    return read(parser, argv).args


def check(args: argparse.Namespace) -> None:
    """Refuse flags that do not go together. A resume may take some of them from its run."""
    is_own = ":" in args.dataset
    if args.data_dir != "data" and (is_own or args.dataset in ("synthetic", "fake", "manual")):
        raise UserError(f"--dataset {args.dataset} reads no --data-dir: give --dataset folder or text, say")
    if args.image_size and (is_own or args.dataset in TEXTS):
        raise UserError("--image-size resizes the built-in sets of images only")
    if args.nesterov and not (args.optimizer == "sgd" and args.momentum):
        raise UserError("--nesterov needs --optimizer sgd and a --momentum")
    if args.lr_milestones and args.lr_schedule != "step":
        raise UserError("--lr-milestones needs --lr-schedule step")
    if args.min_lr and args.lr_schedule != "cosine":
        raise UserError("--min-lr needs --lr-schedule cosine")
    if args.beta2 != BETA2 and args.optimizer not in ("adam", "adamw"):
        raise UserError("--beta2 needs --optimizer adam or adamw")
    if args.no_augment and args.dataset not in PICTURES:
        raise UserError("--no-augment is for the built-in sets of images: no other data is augmented")
    kind = model_kind(args.model)
    if args.seq_length and not (args.dataset in TEXTS or kind == "gpt"):
        raise UserError("--seq-length is for --dataset text or tokens, or --model gpt:L,D")
    if args.evaluate and not (args.init_from or args.resume or kind == "hf"):
        raise UserError("--evaluate needs --init-from or --resume")


def model_kind(name: str) -> str:
    """What --model names: "hf", "file", "gpt", or else "image", for the built-in and torchvision models."""
    if name.startswith("hf:"):
        return "hf"
    if ".py" in name:
        return "file"
    if name == "gpt" or name.startswith("gpt:"):
        return "gpt"
    return "image"


def model_size(name: str) -> tuple[int, int]:
    """The depth and the width in a --model such as gpt:L,D, or zeros if it has none."""
    match = re.fullmatch(r"(?:gpt|amoebanet-d): ?(\d+), ?(\d+)", name)
    return (int(match[1]), int(match[2])) if match else (0, 0)


# How argparse reads and reports them.


def number(kind: type, least: float = -math.inf, above: float = -math.inf, most: float = 2**62) -> Any:
    """An argparse type with bounds."""

    def parse(text: str) -> Any:
        is_whole_float = kind is int and not text.isdigit() and float(text).is_integer()  # such as 1e3
        value = kind(float(text) if is_whole_float else text)
        if not (least <= value <= most and value > above):
            bound = f"above {above}" if above > least else f"at least {least}"
            raise argparse.ArgumentTypeError(f"{text} must be {bound}, and at most {most}")
        return value

    parse.__name__ = kind.__name__
    return parse


def spelled(names: Iterable[str]) -> Callable[[str], str]:
    """An argparse type that knows these names in any letter case, and with any dashes or underscores."""

    def squeezed(text: str) -> str:
        return re.sub("[-_ ]", "", text.lower())

    by_letters = {squeezed(name): name for name in names}
    return lambda text: by_letters.get(squeezed(text), text)


def one_of(names: Iterable[str]) -> dict[str, Any]:
    """The keywords of a flag that takes one of these names."""
    return {"choices": list(names), "type": spelled(names)}


def model_name(text: str) -> str:
    return text if model_kind(text) in ("hf", "file") else text.lower()


def listing(parse_item: Callable[[str], Any]) -> type[argparse.Action]:
    """An argparse action for `nargs="+"`, whose items may be set apart by commas too."""

    class Listing(argparse.Action):
        def __call__(self, parser: Any, args: argparse.Namespace, words: Any, flag: Any = None) -> None:
            # An item may be a number and its unit, as in "100 Mbit/s". Brackets around a list are dropped.
            items = re.findall(r"[\d.]+ [a-zA-Z/]+|[^\s,\[\]]+", ",".join(words)) or [""]
            try:
                setattr(args, self.dest, [parse_item(item) for item in items])
            except (argparse.ArgumentTypeError, ValueError) as error:
                parser.error(f"argument {flag}: {error}")

    return Listing


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """--batch_size is --batch-size."""
        words = sys.argv[1:] if args is None else args
        words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in words]
        return super().parse_known_args(words, namespace)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


class Help(argparse.ArgumentDefaultsHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        if action.default is None or action.default is False:  # such a default says nothing
            return action.help
        return super()._get_help_string(action)
