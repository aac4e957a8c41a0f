"""From the typed flags to a run's settings, and what each flag means for resuming and comparing runs."""

import argparse
import re
from typing import Any

from fourways.errors import UserError
from fourways.flags import Command, replaced_by, spelling

# These may differ between the machines of one job.
PER_MACHINE = ("data_dir", "out", "resume", "threads", "num_workers")
# The sizes of the data. Without a flag, they depend on the data set.
SIZES = ("image_size", "seq_length", "dataset_size")
# A resumed run must keep these, or its step and its optimizer's state would change their meaning.
FIXED = ("model", "dataset", "batch_size", "seed", "optimizer", "momentum", *SIZES)
# A flag that is not typed on a resume is the run's own, except those of one command or one machine.
NOT_INHERITED = ("resume", "out", "max_steps", "evaluate", "device", "backend", "threads", "timeout")
# Nor is a flag inherited if what it was chosen for has changed.
CHOSEN_FOR = {
    "micro_batches": ("strategy",),
    "stages": ("world_size",),
    "balance": ("world_size", "stages"),
    "lr_milestones": ("lr_schedule",),
    "min_lr": ("lr_schedule",),
    "sample_ratio": ("selection",),
}
# These go with the data set. --evaluate may name another one.
OF_THE_DATA = ("data_dir", "collate", "no_augment", *SIZES)
# A resumed run does not announce that these have changed.
UNANNOUNCED = ("resume", "out", "max_steps", "evaluate")
# Runs of different strategies are comparable if these are equal.
JOB = (
    "model",
    "dataset",
    "dataset_size",
    "image_size",
    "num_classes",
    "loss",
    "init_from",
    "epochs",
    "steps",
    "max_steps",
    "batch_size",
    "optimizer",
    "lr",
    "momentum",
    "beta2",
    "nesterov",
    "weight_decay",
    "no_decay_norm",
    "lr_schedule",
    "lr_milestones",
    "min_lr",
    "warmup_epochs",
    "warmup_steps",
    "clip_grad",
    "precision",
    "seq_length",
    "no_augment",
    "collate",
)
# Repeats of one strategy may differ in these alone.
REPEAT = ("out", "data_dir", "resume", "seed", "timeout", "save_every", "validate_every", "tensorboard")
# The command that a comparison recommends leaves these out: it sets them itself, or they make it a trial.
COMPARISON = ("max_steps", "out", "threads", "device", "resume", "evaluate")

MOVABLE = re.compile("^hf:.*|.*/")  # what may change in a fixed flag: a file's folder, or a whole hf: name


def same_everywhere(typed: argparse.Namespace) -> dict[str, Any]:
    """The values that all ranks must share, by flag. Only the path of --resume may differ."""
    shared = {spelling(key): value for key, value in vars(typed).items() if key not in PER_MACHINE}
    return shared | {"--resume": bool(typed.resume)}


def handed_down(command: Command, earlier: dict[str, Any], layout: dict[str, Any]) -> dict[str, Any]:
    """The resumed run's settings that still apply. `layout` has this job's strategy and world size."""
    now = layout | command.typed
    changed = {key for key in now if now[key] != earlier.get(key)}
    dropped = [*NOT_INHERITED, *(key for key, causes in CHOSEN_FOR.items() if changed.intersection(causes))]
    dropped += replaced_by(command.typed)
    if command.args.evaluate and "dataset" in changed:
        dropped += OF_THE_DATA
    return {key: value for key, value in earlier.items() if key not in dropped}


def resolve(command: Command, earlier: dict[str, Any], continues: bool) -> argparse.Namespace:
    """What was typed, else the earlier run's own value, else the default.

    A run that `continues` keeps its sizes in any case. `check_changes` refuses other ones.
    """
    settings = {key: earlier.get(key, default) for key, default in vars(command.args).items()}
    settings |= command.typed
    if continues:
        settings |= {key: earlier.get(key) for key in SIZES}
    return argparse.Namespace(**settings)


def check_changes(
    command: Command,
    args: argparse.Namespace,
    earlier: dict[str, Any],
    sizes: dict[str, Any],
    continues: bool,
) -> list[str]:
    """The settings that differ from the resumed run's, in words. `sizes` are those that its data has."""
    changes = []
    for key, new in (vars(args) | command.typed).items():
        old = earlier.get(key, new)
        spells_out_default = key in SIZES and new == sizes.get(key)
        if new == old or spells_out_default:
            continue
        is_fixed = key == "model" or (continues and key in FIXED)
        if is_fixed and MOVABLE.sub("", str(old)) != MOVABLE.sub("", str(new)):
            raise UserError(
                f"--resume: the run was trained with {spelling(key)} {old}, not {new}: "
                "pass the flags that it began with, or start anew with --init-from"
            )
        if key not in UNANNOUNCED:
            changes.append(f"{spelling(key)} {new} (was {old})")
    return changes
