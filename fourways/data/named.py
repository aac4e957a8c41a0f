"""The data that --dataset names. A new name needs a branch here, and a word in the flag's help."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from fourways.data import generated, standard, text, token_files
from fourways.data.processor import find_processor
from fourways.data.sets import Sets, Split, choose_samples
from fourways.data.tree import TRAINING_NAMES, VALIDATION_NAMES, named_for
from fourways.errors import UserError
from fourways.flags import DATASETS, TEXTS
from fourways.seeds import derive_seed, seed_all
from fourways.user_code import load_function


def load(args: argparse.Namespace, earlier: Split, continues: bool) -> Sets:
    """`earlier` is the split of the run whose weights this one starts from, or which it `continues`."""
    name = args.dataset
    if name in ("synthetic", "fake"):
        return generated.load(args)
    if name == "tokens":
        return token_files.load(args, earlier, continues)
    if name in TEXTS:
        return text.load(args, earlier, continues)
    if name in standard.SETS or name == "folder":
        return load_pictures(args, earlier, continues)
    if ":" not in name:
        raise UserError(f"--dataset {name} is unknown: use {DATASETS}")
    return load_own(name, args.dataset_size, earlier, continues)


def load_pictures(args: argparse.Namespace, earlier: Split, continues: bool) -> Sets:
    """The split also says if the model's `own_processor` prepares them, as the weights depend on that."""
    from fourways.data import folder  # which imports torchvision, in a second or two

    root = Path(args.data_dir).expanduser()
    processor = find_processor(args.model) if earlier.get("own_processor", True) else None
    augment = not args.no_augment
    if args.dataset == "folder":
        sets = folder.load(root, args.image_size, args.dataset_size, earlier, continues, processor, augment)
    else:
        left_out = earlier["copies"] if continues else None
        sets = standard.load(args.dataset, root, args.image_size, processor, left_out, augment)
    return sets._replace(split=sets.split | {"own_processor": processor is not None}, processor=processor)


def load_own(name: str, size: int | None, earlier: Split, continues: bool) -> Sets:
    """The split has the `seed` under which the function runs, and the samples that `size` has `chosen`."""
    seed = earlier.get("seed", 0)  # and not --seed, which must not change a random split
    seed_all(derive_seed(seed, "data"))
    train, validation = sets_in(load_function("--dataset", name)())
    if isinstance(train, IterableDataset | Iterator) or isinstance(validation, IterableDataset | Iterator):
        raise UserError(
            "--dataset gives an IterableDataset, which can be neither shuffled nor resumed: give a set that "
            "has __len__ and __getitem__, or use --dataset tokens for files of tokens"
        )
    chosen = choose_samples(len(train), size, earlier, continues)
    return Sets(train, validation, description={}, split={"seed": seed, "chosen": chosen}, notices=[])


def sets_in(given: Any) -> tuple[Any, Any]:
    """The training set, and the validation set or None. A third set, for testing, is left alone."""
    if isinstance(given, Mapping) and all(isinstance(key, str) for key in given):  # such as a DatasetDict
        trained = named_for(given, TRAINING_NAMES)
        held_out = named_for(given, VALIDATION_NAMES)
        if not trained:
            raise UserError(f"--dataset gives the sets {list(given)}: call the one for training 'train'")
        return given[trained[0]], given[held_out[0]] if held_out else None
    if isinstance(given, list) and all(is_set(item) for item in given):
        given = tuple(given)  # `random_split` and `load_dataset` give lists of sets
    if isinstance(given, tuple) and len(given) in (2, 3):
        return given[0], given[1]
    return given, None


def is_set(value: Any) -> bool:
    return isinstance(value, Dataset) or hasattr(value, "column_names")  # as the `datasets` library's have


def classes_of(data: Any) -> Sequence[Any]:
    """The classes' names, where torchvision or the `datasets` library keeps them. There may be none."""
    if hasattr(data, "classes"):
        return data.classes if isinstance(data.classes, range) else list(data.classes)
    features = getattr(data, "features", None)
    if not isinstance(features, Mapping):
        return []
    return getattr(features.get("labels", features.get("label")), "names", [])
