"""From the typed flags to a run's settings, and what each flag means for resuming and comparing runs."""

import argparse
import re
from typing import Any

from fourways.errors import UserError

# These may differ between the machines of one job.
PER_MACHINE = ("data_dir", "out", "resume", "threads", "num_workers")
# The sizes of the data. Without a flag, they depend on the data set.
SIZES = ("image_size", "seq_length", "dataset_size")
# A resumed run must keep these, or its step and its optimizer's state would change their meaning.
FIXED = ("model", "dataset", "batch_size", "seed", "optimizer", "momentum", *SIZES)
# Their defaults depend on the job. Unless they are typed, a resumed run keeps its own.
INHERITED = ("lr", *SIZES, "compress_ratio", "compress_warmup_epochs", "dense_below", "momentum_masking")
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
    "max_steps",
    "batch_size",
    "optimizer",
    "lr",
    "momentum",
    "nesterov",
    "weight_decay",
    "no_decay_norm",
    "lr_schedule",
    "lr_milestones",
    "warmup_epochs",
    "clip_grad",
    "precision",
    "seq_length",
    "collate",
)
# Repeats of one strategy may differ in these alone.
REPEAT = ("out", "data_dir", "resume", "seed", "timeout", "save_every", "tensorboard")
# A comparison sets these itself, so the command that it recommends leaves them out.
COMPARISON = ("out", "threads", "device", "resume", "evaluate")

MOVABLE = re.compile("^hf:.*|.*/")  # what may change in a fixed flag: a file's folder, or a whole hf: name


def spelling(key: str) -> str:
    return "--" + key.replace("_", "-")


def same_everywhere(typed: argparse.Namespace) -> dict[str, Any]:
    """The values that all ranks must share, by flag. Only the path of --resume may differ."""
    shared = {spelling(key): value for key, value in vars(typed).items() if key not in PER_MACHINE}
    return shared | {"--resume": bool(typed.resume)}


def resolve(typed: argparse.Namespace, earlier: dict[str, Any], continues: bool) -> argparse.Namespace:
    """What was typed, else the earlier run's own value, else the default.

    A run that `continues` keeps its sizes in any case. `check_changes` refuses other ones.
    """
    settings = vars(typed).copy()
    for key in settings.keys() & INHERITED:
        if settings[key] is None or (continues and key in SIZES):
            settings[key] = earlier.get(key)
    return argparse.Namespace(**settings)


def check_changes(
    typed: argparse.Namespace, earlier: dict[str, Any], sizes: dict[str, Any], continues: bool
) -> list[str]:
    """The flags that differ from the resumed run's, in words. `sizes` are those that its data has."""
    changes = []
    for key, new in vars(typed).items():
        old = earlier.get(key, new)
        is_left_out = key in INHERITED and new is None
        spells_out_default = key in SIZES and new == sizes.get(key)
        if new == old or is_left_out or spells_out_default:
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
