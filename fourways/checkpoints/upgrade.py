"""From the files of any release to today's record. No other module knows that there were earlier releases.

Up to 10e2e0e, the held-out samples depended on how many there were, and DGC had the paper's defaults.
23a7db0 chose them by name, and noted in `old_split` whether a run still followed the earlier rule.
Both scored copies of training samples, and neither used a model's own image processor.
"""

import argparse
import itertools
import json
import random
import re
from pathlib import Path
from typing import Any

import torch

from fourways.checkpoints import finding
from fourways.data import text, tokens
from fourways.data.sets import Split
from fourways.data.tree import TENTH, TRAINING_NAMES, VALIDATION_NAMES, code_of
from fourways.errors import UserError
from fourways.models.scores import merit

OTHER_SPLIT = (
    "the data is not what the earlier run began with. That run's split depends on the number of pictures, so "
    "validation would now get some that it trained on: restore the folder, or divide it into folders called "
    "train and val, with only new pictures in val"
)


def checkpoint(saved: dict[str, Any], lines: list[dict[str, Any]] | None = None) -> dict[str, Any]:
    """The checkpoint with all of today's keys but `split`. `lines` are those of its run's log."""
    lines = lines or json.loads(saved["metrics"])
    missing: dict[str, Any] = {
        "best": None,
        "skipped_steps": len([line for line in lines if line.get("skipped")]),
        "classes": None,
        "corpus": None,
        "digest": [],
        "frozen_digest": {},
    }
    return missing | saved | {"args": settings_of(saved)}


def scores_of_best(resumed: dict[str, Any], lines: list[dict[str, Any]]) -> dict[str, Any]:
    """Of a best.pt that does not have its own scores. `lines` are the whole log of its run."""
    logged = [{"step": line["step"]} | line["validation"] for line in lines if "validation" in line]
    # The log may be lost. The checkpoint has only the best top-1, or else the lowest loss with a minus sign.
    saved = {"step": None, "top1": None, "loss": None}
    if resumed["best"] is not None:
        saved |= {"top1": resumed["best"]} if resumed["best"] >= 0 else {"loss": -resumed["best"]}
    return max([*logged, saved], key=merit)


def settings_of(saved: dict[str, Any]) -> dict[str, Any]:
    """A run of DGC keeps the defaults of its release."""
    settings = dict(saved["args"])
    if "half_values" in settings:  # up to 23a7db0
        settings["value_bits"] = 16 if settings["half_values"] else 32
        settings["residual_decay"] = 0.0
    if "no_momentum_masking" in settings:
        settings["momentum_masking"] = not settings["no_momentum_masking"]
        settings["dense_below"] = saved["layout"].get("dense_below", 0)
        if settings["compress_warmup_epochs"] is None:
            settings["compress_warmup_epochs"] = min(4, settings["epochs"] / 4)
    return settings


def weights_record(record: dict[str, Any], about: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The record of the weights in a run's folder. `about` is its model.json."""
    if "split" in about:
        return record
    record = {key: value for key, value in record.items() if key != "split"}
    record["corpus"] = about.get("corpus")
    record["old_split"] = about.get("old_split", True)
    for path in finding.files_in(folder):  # only a checkpoint has the pictures, or the number of samples
        if saved := finding.read(path):
            return checkpoint(saved) | record | {"args": settings_of(saved) | record["args"]}
    return record


def split_of(record: dict[str, Any], args: argparse.Namespace) -> Split:
    """The run's split. If it recorded none, this follows its release's rule on the data that `args` names."""
    no_copies = {"copies": torch.tensor([], dtype=torch.int64)}
    if "split" in record:
        return no_copies | record["split"]
    by_count = record.get("old_split", True)
    if args.dataset == "folder":
        return pictures_of(record, args, by_count) | no_copies | {"own_processor": False}
    if args.dataset in ("text", "manual"):
        return text_of(record, args, by_count) | no_copies | {"chosen": None}

    # A data function ran under --seed, and --dataset-size took its first samples.
    seed = record["args"].get("seed", args.seed) if by_count else 0
    split = {"seed": seed, "own_processor": False} | no_copies
    if not record.get("sampled"):
        split["chosen"] = None
    return split


def pictures_of(record: dict[str, Any], args: argparse.Namespace, by_count: bool) -> Split:
    from fourways.data import folder  # which imports torchvision, in a second or two

    if record.get("pictures"):
        trained, held_out, marks = record["pictures"]
        return {"classes": record["classes"], "trained": trained, "held_out": held_out, "marks": marks}
    found = folder.find_pictures(Path(args.data_dir).expanduser(), record["classes"])
    if record["classes"] is None:  # the earliest checkpoints have no names of classes
        has_learnt_these = record["args"].get("dataset") == "folder"
    else:
        has_learnt_these = not set(found.classes).isdisjoint(record["classes"])
    if not has_learnt_these:
        return {}
    if found.validation_folder:
        trained = [key for key in found.pictures if key > 0]
        if args.dataset_size:
            random.Random(0).shuffle(trained)
    elif by_count:
        trained = pictures_by_count(found, record, args)
    else:
        highest_held_out = max(TENTH, min(found.pictures))
        trained = [key for key in found.pictures if key > highest_held_out]
    return folder.record(found, trained, folder.held_out_of(found, trained))


def pictures_by_count(found: Any, record: dict[str, Any], args: argparse.Namespace) -> list[int]:
    """The first tenth of each class was held out, after a shuffle."""
    shuffler = random.Random(0)
    trained = []
    for _, group in itertools.groupby(found.pictures, lambda key: found.pictures[key].label):
        keys = list(group)
        shuffler.shuffle(keys)
        held_out = max(1, len(keys) // 10) if len(keys) > 1 else 0
        trained += keys[held_out:]
    if record.get("samples", args.dataset_size) not in (args.dataset_size, len(trained)):
        raise UserError(OTHER_SPLIT)
    if args.dataset_size:
        shuffler.shuffle(trained)
    return trained


def text_of(record: dict[str, Any], args: argparse.Namespace, by_count: bool) -> Split:
    """The files were joined, and all tokens from one boundary on were held out."""
    if not record["corpus"]:  # it learnt something else
        return {}
    files = text.find_files(args).files
    names = list(files)
    held_out = []
    if not by_count:  # the files that were held out came last, after the largest of the others
        is_held_out = {name: len(files) > 1 and was_held_out(name, files[name]) for name in files}
        held_out = [name for name in files if is_held_out[name]]
        others = [name for name in files if not is_held_out[name]]
        names = sorted(others, key=lambda name: files[name].stat().st_size) + held_out
    file = tokens.tokenize([files[name] for name in names], tokens.find_tokenizer(args.model))
    corpus = text.corpus_of(file, len(names))
    is_same_folder = record["args"].get("data_dir") == args.data_dir  # which may have grown
    if len(held_out) == len(names) or not (corpus == record["corpus"] or is_same_folder):
        return {}

    length = args.seq_length or text.SEQ_LENGTH
    total = file.ends[-1]
    trained = len(names) - len(held_out)
    start, end = (0, total) if by_count else [0, *file.ends][trained - 1 : trained + 1]
    if any(last_split_in(name) in VALIDATION_NAMES for name in held_out):
        boundary = start + (end - start - 1) // length * length
    else:
        boundary = text.find_boundary(start, end, length)
    if boundary + length >= total:  # at least one sequence was held out
        boundary -= length
    spans = {"trained": [[boundary % length, boundary + 1]], "held_out": [[boundary, total]]}
    return {"files": names, "corpus": corpus} | {key: torch.tensor(value) for key, value in spans.items()}


def was_held_out(name: str, path: Path) -> bool:
    if word := last_split_in(name):
        return word in VALIDATION_NAMES
    return path.stat().st_size < 1 << 16 and code_of(name) < TENTH


def last_split_in(name: str) -> str:
    words = [word for word in re.findall("[a-z]+", name.lower()) if word in TRAINING_NAMES + VALIDATION_NAMES]
    return words[-1] if words else ""
