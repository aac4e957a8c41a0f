"""A model's whole state: gathered from the ranks, and loaded from rank 0."""

import copy
import io
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..core import STATISTICS, Job, UserError
from ..data.loader import Loader
from ..models.task import Task
from ..world import World

EXTRA = "_extra_state"  # ends the key of what a module's get_extra_state() gives


class SavableJob(Job):
    """What this folder needs of the full job."""

    world: World
    loader: Loader
    task: Task
    meter: Any

    def weights(self, scratch: Any = None) -> dict[str, Tensor]:
        """The whole model's state, on rank 0. A tied tensor's names share it, so a file has it once."""
        weights = copy.copy(self.task.shapes)
        ties = self.task.ties
        with self.averaged_buffers():  # which end with this block, so they are copied
            own = {
                key: value.clone() if key.endswith(STATISTICS) else value
                for key, value in self.trainee.model.state_dict().items()
            }
        weights.update(self.world.gather(untied(own, ties), scratch))
        weights.update({key: weights[first] for key, first in ties.items()})
        return weights

    def require_finite(self) -> None:
        for name in filter(None, self.world.everyone(first_non_finite(self.trainee.model))):
            remedy = "lower --lr, or check the data and the starting weights"
            raise UserError(f"{name} is not finite at step {self.progress.step}, and is not saved: {remedy}")


def untied(state: dict[str, Any], ties: dict[str, str]) -> dict[str, Any]:
    """With each tied tensor once, under its first name. A file or a stage may know it by another."""
    return {ties.get(key, key): value for key, value in state.items()}


def first_non_finite(model: nn.Module) -> str | None:
    """A buffer such as a mask or a running bound may be infinite by design."""
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor) and value.is_floating_point() and not value.sum().isfinite():
            learnt = value.requires_grad or name.endswith(STATISTICS)
            if value.isnan().any() or (learnt and value.isinf().any()):
                return name
    return None


def scatter(world: World, whole: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Rank 0's entries, one at a time, on every rank. Each rank hands them on to the next."""
    for key in world.share(list(whole)):
        value = whole.get(key)
        for rank in range(1, world.world_size):
            value = world.transfer(value, rank - 1, rank, torch.empty_like)
        yield key, value


def load(job: SavableJob, weights: dict[str, Any], flag: str, new_head: bool) -> None:
    """Check rank 0's `weights` against the whole model, and copy in what this rank holds."""
    classes = job.loader.classes
    weights = untied(weights, job.task.ties)
    wanted = untied(job.task.shapes, job.task.ties)
    shapes = job.world.share({key: getattr(value, "shape", None) for key, value in weights.items()})
    head = []
    for key in wanted | shapes:
        here, there = wanted.get(key, "absent"), shapes.get(key, "absent")
        if here == there or (there == "absent" and key.endswith("num_batches_tracked")):
            continue
        if key.endswith(EXTRA) and "absent" not in (here, there):
            continue
        if not (new_head and there and here == (classes, *there[1:])):
            raise UserError(
                f"{flag} is of another model: {key} is {there} there and {here} in --model. "
                f"The file's keys begin with {list(shapes)[:3]}"
            )
        head.append(key)
    if head:
        job.world.say(f"{flag}: a new head for {classes} classes replaces {', '.join(head)}")
    put(job, ((key, value) for key, value in scatter(job.world, weights) if key not in head))


def put(job: SavableJob, entries: Iterable[tuple[str, Any]]) -> None:
    """Load those of the entries that this rank holds. A weight's master gets its value before rounding."""
    trainee = job.trainee
    own = untied(trainee.model.state_dict(keep_vars=True), job.task.ties)
    modules = dict(trainee.model.named_modules(remove_duplicate=False))
    for key, value in entries:
        if key in own and key.endswith(EXTRA):
            modules[key.rpartition(".")[0]].set_extra_state(value)
        elif isinstance(own.get(key), Tensor):
            own[key].detach().copy_(value)
            set_master(trainee.optimizer, own[key], value)


def set_master(optimizer: Any, param: Tensor, value: Tensor) -> None:
    if param.requires_grad and getattr(optimizer, "masters", None):
        optimizer._set_master(param, value)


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
