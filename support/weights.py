"""Loading weights that rank 0 has read, for --init-from and --resume."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .core import Job, UserError


def read(path: str) -> dict[str, Tensor]:
    try:
        weights = torch.load(Path(path).expanduser(), "cpu", weights_only=True)
        weights = next(
            (weights[k] for k in ("model", "state_dict") if isinstance(weights.get(k), dict)), weights
        )
        wrapped = all(key.startswith("module.") for key in weights)  # by DistributedDataParallel
        return {key.removeprefix("module.") if wrapped else key: v for key, v in weights.items()}
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) else "not a state_dict"
        raise UserError(
            f"--init-from {path}: {cause}; give a file from torch.save(model.state_dict())"
        ) from None


def scatter(job: Job, whole: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Rank 0's entries, one at a time, on every rank."""
    for key in job.world.share(list(whole)):
        value = whole.get(key)  # pickling a view would send all of its storage
        yield key, job.world.share(value.clone() if isinstance(value, Tensor) else value)


def load(job: Job, weights: dict[str, Tensor], flag: str, new_head: bool) -> None:
    """Check rank 0's `weights` against the whole model, and copy in what this rank holds."""
    shapes, head = job.world.share({key: getattr(value, "shape", None) for key, value in weights.items()}), []
    for key in job.task.shapes | shapes:
        here, there = job.task.shapes.get(key, "absent"), shapes.get(key, "absent")
        if here == there or (there == "absent" and key.endswith("num_batches_tracked")):
            continue
        if not (new_head and there and here == (job.loader.classes, *there[1:])):
            raise UserError(f"{flag} is of another model: {key} is {there} there and {here} in --model")
        head.append(key)
    if head:
        job.world.say(f"{flag}: a new head for {job.loader.classes} classes replaces {', '.join(head)}")
    own = job.trainee.model.state_dict()
    for key, value in scatter(job, weights):
        if isinstance(own.get(key), Tensor) and key not in head:
            own[key].copy_(value)
