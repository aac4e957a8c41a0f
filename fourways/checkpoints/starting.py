"""--init-from: weights as people save them, read without unpickling."""

import json
import pickle
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fourways.checkpoints import frozen, upgrade
from fourways.checkpoints.run_folder import SPLIT_FILE
from fourways.errors import UserError, first_line
from fourways.files import load_mapped

USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net", "weights", "module")
WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class Inert:
    """Stands for whatever a file holds beside tensors and plain values, so that no code of it runs."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def open_file(path: Path) -> Any:
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    with path.open("rb") as file:
        zipped = zipfile.is_zipfile(file)
    others = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else ["argparse.Namespace"]
    stand_ins = [(type("Inert", (Inert,), {}), name) for name in others]  # each name needs a class of its own
    try:
        with torch.serialization.safe_globals(list(stand_ins)):
            return load_mapped(path) if zipped else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("only unpickling could read it, or torch.save did not write it") from None


def read(name: str) -> dict[str, Any]:
    """The file's state_dict as "model", with the `args`, `classes` and `split` of the run that wrote it."""
    path = Path(name).expanduser()
    try:
        content = open_file(path)
        weights = find_state(content)
    except Exception as error:
        raise UserError(
            f"--init-from {name}: {first_line(error)}; give a file from torch.save(model.state_dict())"
        ) from None
    if "per_rank" in content:  # one of our checkpoints
        return upgrade.checkpoint(content) | {"model": frozen.weights_of(content, path)}
    if path.name in ("model.pt", "best.pt") and path.with_name("model.json").exists():
        return record_in(path.parent) | {"model": weights}
    return {"args": {}, "classes": None, "split": {}, "model": weights}


def record_in(folder: Path) -> dict[str, Any]:
    """What a run's folder says of the weights in it."""
    about = json.loads((folder / "model.json").read_text())
    split_file = folder / SPLIT_FILE
    record = {
        "args": {key: about[key] for key in ("image_size", "seq_length") if key in about},
        "classes": about.get("classes"),
        "split": torch.load(split_file, weights_only=True) if split_file.exists() else {},
    }
    return upgrade.weights_record(record, about, folder)


def find_state(content: Any) -> dict[str, Any]:
    """The state_dict under one of the usual keys, or the content itself, or else the only one within it."""
    entries = content if isinstance(content, dict) else {}
    states = {key: value for key, value in entries.items() if is_state(value)}
    for key in USUAL_KEYS:
        if key in states:
            return states[key]
    if is_state(content):
        return content
    if len(states) > 1:
        raise ValueError(f"it has several: {', '.join(states)}")
    if not states:
        raise ValueError("it is not a state_dict")
    (state,) = states.values()
    return state


def is_state(value: Any) -> bool:
    """Whether it is mostly tensors, by name."""
    if not (isinstance(value, dict) and all(isinstance(key, str) for key in value)):
        return False
    tensors = [item for item in value.values() if isinstance(item, Tensor)]
    return 2 * len(tensors) > len(value)


def unwrap(weights: dict[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """Rename the keys of a model that was saved inside torch's wrappers, such as DDP or torch.compile."""
    by_bare_name = {WRAPPERS.sub("", key): key for key in wanted}
    renamed = {}
    for key, value in weights.items():
        if key not in wanted:
            key = by_bare_name.get(WRAPPERS.sub("", key), key)
        renamed[key] = value
    return renamed
