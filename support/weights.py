"""Loading weights that rank 0 has read, for --init-from and --resume."""

from __future__ import annotations

import importlib.util
import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import description, frozen
from .core import Job, UserError

EXTRA = "_extra_state"  # ends the key of what a module's get_extra_state() gives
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
        if not importlib.util.find_spec("safetensors"):
            raise ValueError("it needs `pip install safetensors`")
        from safetensors.torch import load_file

        return load_file(path)
    with path.open("rb") as file:
        zipped = zipfile.is_zipfile(file)
    others = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else ["argparse.Namespace"]
    try:
        with torch.serialization.safe_globals([(type("Inert", (Inert,), {}), name) for name in others]):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        cause = (
            f"only unpickling could read its {', '.join(others)}" if zipped else "torch.save did not write it"
        )
        raise ValueError(cause) from None


def read_with_classes(name: str) -> tuple[dict[str, Any], list[str] | None]:
    """The state_dict in a file, and the names of the classes that it was trained on, if they are known."""
    path = Path(name).expanduser()
    try:
        content = open_file(path)
        if isinstance(content, Inert):
            raise ValueError("it is a pickled object, not a state_dict")
        nested = (
            {key: value for key, value in content.items() if is_state(value)}
            if isinstance(content, dict)
            else {}
        )
        usual = [nested[key] for key in USUAL_KEYS if key in nested]
        if not usual and not is_state(content) and len(nested) != 1:
            raise ValueError(f"it has several: {', '.join(nested)}" if nested else "it is not a state_dict")
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0] or "it is empty"
        remedy = "give a file from torch.save(model.state_dict())"
        raise UserError(f"--init-from {name}: {cause}; {remedy}") from None
    beside = path.with_name("model.json")
    ours = path.name in ("model.pt", "best.pt") and beside.exists()
    facts = json.loads(beside.read_text()) if ours else content if "per_rank" in content else {}
    state = usual[0] if usual else content if is_state(content) else next(iter(nested.values()))
    return frozen.weights_of(content, path) if "per_rank" in content else state, facts.get("classes")


def read(path: str) -> dict[str, Any]:
    return read_with_classes(path)[0]


def is_state(value: Any) -> bool:
    """Whether it is mostly tensors, by name."""
    named = isinstance(value, dict) and all(isinstance(key, str) for key in value)
    return named and 2 * sum(isinstance(item, Tensor) for item in value.values()) > len(value)


def align(weights: dict[str, Any], wanted: Iterable[str]) -> dict[str, Any]:
    """Rename the keys of a model that was saved inside wrappers: DDP, torch.compile, a trainer's module."""
    if weights.keys() <= set(wanted):
        return weights
    names = {WRAPPERS.sub("", key): key for key in wanted}
    weights = {WRAPPERS.sub("", key): value for key, value in weights.items()}
    starts = {
        key[: dot.end()] for key in weights for dot in re.finditer(r"\.", key) if key[dot.end() :] in names
    }
    # Of two copies, as model.* and ema.*, the one called model.
    prefixes = ["", *sorted(starts, key=lambda start: (start != "model.", start))]
    prefix = max(prefixes, key=lambda start: sum(start + name in weights for name in names))
    inside = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
    return {names.get(key, key): value for key, value in inside.items()}


def initialize(job: Job) -> None:
    """Load --init-from."""
    args, world = job.args, job.world
    flag, weights = f"--init-from {args.init_from}", {}
    with world.first_rank_first():
        if world.rank == 0:
            found, classes = read_with_classes(args.init_from)
            weights = align(found, job.task.shapes)
            if len(weights) < len(found):
                others = [
                    key for key, value in found.items() if all(value is not v for v in weights.values())
                ]
                world.say(
                    f"{flag}: {len(others)} entries outside the model are left out, such as {others[0]}"
                )
            if args.evaluate:
                description.require_same_classes(classes, job.loader, flag)
            elif change := description.renamed(classes, job.loader):
                world.say(f"{flag}: {change}")
    load(job, weights, flag, new_head=not args.evaluate)


def scatter(job: Job, whole: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Rank 0's entries, one at a time, on every rank."""
    for key in job.world.share(list(whole)):
        value = whole.get(key)  # pickling a view would send all of its storage
        yield key, job.world.share(value.clone() if isinstance(value, Tensor) else value)


def load(job: Job, weights: dict[str, Any], flag: str, new_head: bool) -> None:
    """Check rank 0's `weights` against the whole model, and copy in what this rank holds."""
    classes, ties = job.loader.classes, job.task.ties
    # A file may have a tied tensor under any one of its names.
    weights = {ties[key]: weights[key] for key in ties if key in weights} | weights
    weights = {key: weights[first] for key, first in ties.items() if first in weights} | weights
    shapes = job.world.share({key: getattr(value, "shape", None) for key, value in weights.items()})
    head = []
    for key in job.task.shapes | shapes:
        here, there = job.task.shapes.get(key, "absent"), shapes.get(key, "absent")
        if here == there or (there == "absent" and key.endswith("num_batches_tracked")):
            continue
        if key.endswith(EXTRA) and "absent" not in (here, there):
            continue
        if not (new_head and there and here == (classes, *there[1:])):
            raise UserError(f"{flag} is of another model: {key} is {there} there and {here} in --model")
        head.append(key)
    if head:
        job.world.say(f"{flag}: a new head for {classes} classes replaces {', '.join(head)}")
    put(job.trainee.model, ((key, value) for key, value in scatter(job, weights) if key not in head))


def put(model: nn.Module, entries: Iterable[tuple[str, Any]]) -> None:
    """Load those of the entries that `model`, which may be a stage, holds."""
    own = model.state_dict()
    modules = dict(model.named_modules(remove_duplicate=False))
    for key, value in entries:
        if key in own and key.endswith(EXTRA):
            modules[key.rpartition(".")[0]].set_extra_state(value)
        elif isinstance(own.get(key), Tensor):
            own[key].copy_(value)


def require_plain_extra_state(model: nn.Module) -> None:
    """Better now than when a checkpoint is needed, and cannot be read."""
    for key, value in model.state_dict().items():
        if key.endswith(EXTRA):
            torch.save(value, file := io.BytesIO())
            try:
                torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            except pickle.UnpicklingError:
                remedy = "let get_extra_state() return tensors, numbers, strings, lists and dicts"
                raise UserError(f"{key} could not be loaded again without unpickling: {remedy}") from None
