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

from fourways.checkpoints import finding, frozen
from fourways.errors import UserError, first_line
from fourways.files import load_mapped

FACTS = ("args", "classes", "corpus", "old_split", "samples", "image_size", "seq_length")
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
    try:
        with torch.serialization.safe_globals([(type("Inert", (Inert,), {}), name) for name in others]):
            return load_mapped(path) if zipped else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("only unpickling could read it, or torch.save did not write it") from None


def read(name: str) -> dict[str, Any]:
    """The state_dict in a file, as "model". If it is one of our runs', the run's `FACTS` come with it."""
    path = Path(name).expanduser()
    try:
        content = open_file(path)
        entries = content if isinstance(content, dict) else {}
        nested = {key: value for key, value in entries.items() if is_state(value)}
        found = [nested[key] for key in USUAL_KEYS if key in nested][:1]
        found = found or ([content] if is_state(content) else list(nested.values()))
        if len(found) != 1:
            raise ValueError(f"it has several: {', '.join(nested)}" if nested else "it is not a state_dict")
    except Exception as error:
        raise UserError(
            f"--init-from {name}: {first_line(error)}; give a file from torch.save(model.state_dict())"
        ) from None
    if "per_rank" in content:  # one of our checkpoints
        return content | {"model": frozen.weights_of(content, path)}
    beside = path.with_name("model.json")
    ours = path.name in ("model.pt", "best.pt") and beside.exists()
    facts = json.loads(beside.read_text()) if ours else {}
    if facts.get("old_split", ours):  # that depends on the number of samples, which only a checkpoint has
        facts = next(filter(None, map(finding.read, finding.files_in(path.parent))), {}) | facts
    return facts | {"model": found[0]}


def is_state(value: Any) -> bool:
    """Whether it is mostly tensors, by name."""
    named = isinstance(value, dict) and all(isinstance(key, str) for key in value)
    return named and 2 * sum(isinstance(item, Tensor) for item in value.values()) > len(value)


def unwrap(weights: dict[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """Rename the keys of a model that was saved inside torch's wrappers, such as DDP or torch.compile."""
    names = {WRAPPERS.sub("", key): key for key in wanted}
    return {
        key if key in wanted else names.get(WRAPPERS.sub("", key), key): value
        for key, value in weights.items()
    }
