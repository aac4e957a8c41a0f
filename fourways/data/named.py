"""The data that --dataset names. A new name needs a branch here, and a word in the flag's help."""

import argparse
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from fourways.data import generated, standard, text
from fourways.errors import UserError
from fourways.flags import DATASETS, TEXTS
from fourways.user_code import load_function


def load(args: argparse.Namespace, origin: dict[str, Any]) -> tuple[Any, Any]:
    """The training set, and the validation set or None. `origin` is the run that this one continues."""
    name = args.dataset
    data_dir = Path(args.data_dir).expanduser()
    if name in ("synthetic", "fake"):
        return generated.load(args)
    if name in standard.SETS:
        return standard.load(name, data_dir, args.image_size)
    if name in TEXTS:
        return text.load(args, origin)
    if name == "folder":
        from fourways.data import folder  # which imports torchvision, in a second or two

        return folder.load(data_dir, args.image_size or 224, args.dataset_size, origin)
    if ":" not in name:
        raise UserError(f"--dataset {name} is unknown: use {DATASETS}")
    sets = load_function("--dataset", name)()
    # `random_split` returns a list. A third set, for testing, is left alone.
    several = isinstance(sets, tuple) or (
        isinstance(sets, list) and all(isinstance(s, Dataset) for s in sets)
    )
    return (sets[0], sets[1]) if several and len(sets) in (2, 3) else (sets, None)
