"""From the files of any release to today's record. No other module knows that there were earlier releases.

Up to 10e2e0e, the held-out samples depended on how many there were, and DGC had the paper's defaults.
23a7db0 chose them by name, and noted in `old_split` whether a run still followed the earlier rule.
"""

import argparse
import itertools
import json
import random
from pathlib import Path
from typing import Any

from fourways.checkpoints import finding
from fourways.data import text, tokens
from fourways.data.sets import Split
from fourways.errors import UserError
from fourways.flags import TEXTS
from fourways.models.scores import merit

OTHER_SPLIT = (
    "the data is not what the earlier run began with. That run's split depends on the number of pictures, so "
    "validation would now get some that it trained on: restore the folder, or divide it into folders called "
    "train and val, with only new pictures in val"
)


def checkpoint(saved: dict[str, Any], lines: list[dict[str, Any]] | None = None) -> dict[str, Any]:
    """The checkpoint with all of today's keys but `split`. `lines` are those of its run's log."""
    lines = lines or json.loads(saved["metrics"])
    merits = [merit(line["validation"]) for line in lines if "validation" in line]
    missing: dict[str, Any] = {
        "best": max(merits, default=None),
        "skipped_steps": len([line for line in lines if line.get("skipped")]),
        "classes": None,
        "corpus": None,
        "digest": [],
        "frozen_digest": {},
    }
    return missing | saved | {"args": settings_of(saved)}


def settings_of(saved: dict[str, Any]) -> dict[str, Any]:
    """A run of DGC from up to 10e2e0e keeps the defaults of that release."""
    settings = dict(saved["args"])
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
    if record["old_split"]:  # that depends on the number of samples, which only a checkpoint has
        for path in finding.files_in(folder):
            if saved := finding.read(path):
                return checkpoint(saved) | record | {"args": settings_of(saved) | record["args"]}
    return record


def split_of(record: dict[str, Any], args: argparse.Namespace) -> Split:
    """The run's split. If it recorded none, this follows its release's rule on the data that `args` names."""
    if "split" in record:
        return record["split"]
    by_count = record.get("old_split", True)
    if args.dataset == "folder":
        if record.get("pictures"):
            trained, held_out, marks = record["pictures"]
            return {"classes": record["classes"], "trained": trained, "held_out": held_out, "marks": marks}
        return pictures_by_count(record, args) if by_count else {}
    if args.dataset in TEXTS:
        return end_of_all_files(record, args) if by_count else {}

    # A data function ran under --seed, and --dataset-size took its first samples.
    split = {"seed": record["args"].get("seed", args.seed) if by_count else 0}
    if not record.get("sampled"):
        split["chosen"] = None
    return split


def pictures_by_count(record: dict[str, Any], args: argparse.Namespace) -> Split:
    """The first tenth of each class was held out, after a shuffle."""
    from fourways.data import folder  # which imports torchvision, in a second or two

    found = folder.find_pictures(Path(args.data_dir).expanduser())
    if record["classes"] is None:  # the earliest checkpoints have no names of classes
        has_learnt_these = record["args"].get("dataset") == "folder"
    else:
        has_learnt_these = not set(found.classes).isdisjoint(record["classes"])
    if found.has_validation_folder or not has_learnt_these:
        return {}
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
    return folder.record(found, trained, folder.held_out_of(found, trained))


def end_of_all_files(record: dict[str, Any], args: argparse.Namespace) -> Split:
    """The files were joined in the order of their names, and the last tenth was held out."""
    found = text.find_files(args)
    file = tokens.tokenize(list(found.files.values()), tokens.find_tokenizer(args.model))
    boundary = text.find_boundary(0, file.ends[-1], args.seq_length or text.SEQ_LENGTH, hold_out_tenth=True)
    return {"files": list(found.files), "corpus": record["corpus"], "boundary": boundary}
