"""The data that --dataset names. A new name needs a branch here, and a word in the flag's help."""

import argparse
import random
from pathlib import Path

import torch
from torch.utils.data import Dataset

from fourways.data import generated, standard, text
from fourways.data.sets import Sets, Split
from fourways.errors import UserError
from fourways.flags import DATASETS, TEXTS
from fourways.seeds import derive_seed, seed_all
from fourways.user_code import load_function


def load(args: argparse.Namespace, earlier: Split, continues: bool) -> Sets:
    """`earlier` is the split of the run whose weights this one starts from, or which it `continues`."""
    name = args.dataset
    data_dir = Path(args.data_dir).expanduser()
    if name in ("synthetic", "fake"):
        return generated.load(args)
    if name in standard.SETS:
        return standard.load(name, data_dir, args.image_size)
    if name in TEXTS:
        return text.load(args, earlier)
    if name == "folder":
        from fourways.data import folder  # which imports torchvision, in a second or two

        return folder.load(data_dir, args.image_size or 224, args.dataset_size, earlier, continues)
    if ":" not in name:
        raise UserError(f"--dataset {name} is unknown: use {DATASETS}")
    return load_own(name, args.dataset_size, earlier, continues)


def load_own(name: str, size: int | None, earlier: Split, continues: bool) -> Sets:
    """The split has the `seed` under which the function runs, and the samples that `size` has `chosen`."""
    seed = earlier.get("seed", 0)  # and not --seed, which must not change a random split
    seed_all(derive_seed(seed, "data"))
    given = load_function("--dataset", name)()

    # `random_split` returns a list. A third set, for testing, is left alone.
    is_list_of_sets = isinstance(given, list) and all(isinstance(item, Dataset) for item in given)
    if (isinstance(given, tuple) or is_list_of_sets) and len(given) in (2, 3):
        train, validation = given[:2]
    else:
        train, validation = given, None

    chosen = None  # all samples
    if continues and "chosen" in earlier:
        chosen = earlier["chosen"]
    elif size and size < len(train):  # not the first ones, as the data may be sorted by class
        chosen = torch.tensor(random.Random(0).sample(range(len(train)), size))
    return Sets(train, validation, description={}, split={"seed": seed, "chosen": chosen}, notices=[])
