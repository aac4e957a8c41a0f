"""Choose the job that a comparison trains, and give each script the flags that it knows."""

import argparse
from typing import Any, NamedTuple

from fourways import scripts
from fourways.errors import UserError
from fourways.flags import Parser, make_parser, parse, replaced_by, spelling
from fourways.scripts import STRATEGIES
from fourways.settings import JOB

# This job runs if no flag chooses another. Its weights outweigh its activations, as a large model's do.
DEFAULT_JOB = {
    "dataset": "manual", "dataset_size": 1440, "seq_length": 64, "model": "gpt:2,256", "epochs": 1,
    "batch_size": 16, "optimizer": "adamw", "schedule": "zero-bubble",
    # With these, dense training ends within 0.5% of the lowest loss that a search found.
    "lr": 1e-3, "min_lr": 3e-4, "warmup_steps": 18, "momentum": 0.7, "beta2": 0.95, "clip_grad": 1.0,
}  # fmt: skip
CHOOSE_A_JOB = {
    "--model", "--dataset", "--data-dir", "--image-size", "--num-classes", "--init-from", "--balance",
    "--loss", "--collate", "--optimizer",
}  # fmt: skip
FAIR_MODEL = "plainnet"  # for --dataset synthetic, as the scripts' convnet cannot be cut into even stages


class SortedFlags(NamedTuple):
    shared: list[str]
    own: dict[str, list[str]]  # by strategy


class ChosenJob(NamedTuple):
    flags: SortedFlags
    args: argparse.Namespace  # the shared flags, parsed
    is_default: bool


def choose_job(typed: list[str], baseline_args: dict[str, Any] | None) -> ChosenJob:
    """The job that the typed flags describe. Where they are silent, it follows the baseline's defaults."""
    typed_names = {word.partition("=")[0].replace("_", "-") for word in typed}
    is_default = typed_names.isdisjoint(CHOOSE_A_JOB)
    if baseline_args and baseline_args["dataset"] != "manual":
        is_default = False
    if is_default:
        flags = sort_flags(default_flags(typed, baseline_args) + typed)
        return ChosenJob(flags, parse(shared_parser(), flags.shared), is_default)

    flags = sort_flags(typed)
    args = parse(shared_parser(), flags.shared)
    if takes_fair_model(typed_names, args, baseline_args):
        flags = SortedFlags([*flags.shared, "--model", FAIR_MODEL], flags.own)
        args = parse(shared_parser(), flags.shared)
    return ChosenJob(flags, args, is_default)


def default_flags(typed: list[str], baseline_args: dict[str, Any] | None) -> list[str]:
    """The default job, as far as the typed flags leave room for it. A baseline's own settings come first."""
    values = dict(DEFAULT_JOB)
    if baseline_args:
        values |= {key: baseline_args.get(key) for key in values if key in JOB}
    absent = argparse.Namespace(**dict.fromkeys(vars(shared_parser().parse_args([]))))
    args, _ = shared_parser().parse_known_args(typed, absent)
    given = [key for key, value in vars(args).items() if value is not None]
    dropped = given + replaced_by(given)
    if "lr" in given or "lr_schedule" in given:
        dropped.append("min_lr")
    return [
        f"{spelling(key)}={value}"
        for key, value in values.items()
        if key not in dropped and value is not None
    ]


def takes_fair_model(
    typed_names: set[str], args: argparse.Namespace, baseline_args: dict[str, Any] | None
) -> bool:
    if "--model" in typed_names:
        return False
    if baseline_args:
        return baseline_args["model"] == FAIR_MODEL
    # Starting weights and a balance were made for the scripts' own default model.
    return args.dataset == "synthetic" and typed_names.isdisjoint({"--init-from", "--balance"})


def shared_parser() -> Parser:
    """A parser of the flags that all four scripts take."""
    parser, _own_group = make_parser("", "")
    return parser


def sort_flags(flags: list[str]) -> SortedFlags:
    """Tell the shared flags from each script's own. A flag that no script knows counts as shared."""
    args, unshared = shared_parser().parse_known_args(flags)
    if args.resume or args.evaluate:
        raise UserError("--resume and --evaluate are for one script: a plan or a comparison starts anew")
    shared = flags
    own = {}
    for strategy in STRATEGIES:
        _, unknown = scripts.load(strategy).make_parser().parse_known_args(unshared)
        own[strategy] = without(unshared, unknown)
        shared = without(shared, own[strategy])
    return SortedFlags(shared, own)


def without(words: list[str], unwanted: list[str]) -> list[str]:
    """Remove a subsequence. Each word is looked for after the one before, so a value goes with its flag."""
    remaining = list(words)
    position = 0
    for word in unwanted:
        position = remaining.index(word, position)
        del remaining[position]
    return remaining
