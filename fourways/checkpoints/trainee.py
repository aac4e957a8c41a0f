"""What this rank trains, and how its part of the weights joins or leaves the whole model's state."""

import copy
import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim

from fourways.errors import UserError
from fourways.models.inventory import Inventory
from fourways.world import CPU, Place, World

STATISTICS = ("running_mean", "running_var")  # of BatchNorm
EXTRA = "_extra_state"  # ends the key of what a module's get_extra_state() gives


@dataclass
class Trainee:
    model: nn.Module  # the whole model, or a stage
    optimizer: optim.Optimizer
    layout: dict[str, Any]  # what the strategy wants back when it resumes
    inventory: Inventory
    world: World
    place: Place

    def state(self) -> list[Tensor]:
        """The optimizer's, on this rank."""
        values = [value for state in self.optimizer.state.values() for value in state.values()]
        values += getattr(self.optimizer, "masters", [])
        return [value for value in values if isinstance(value, Tensor) and value.dim()]

    def held(self) -> list[Tensor]:
        return [*self.model.parameters(), *self.model.buffers(), *self.state()]

    def copy_buffers(self) -> dict[str, Tensor]:
        """A dtype at a time, as only then a GPU copies them in one launch."""
        buffers = dict(self.model.named_buffers())
        for dtype in {buffer.dtype for buffer in buffers.values()}:
            same = {name: buffer for name, buffer in buffers.items() if buffer.dtype == dtype}
            buffers.update(zip(same, torch._foreach_mul([*same.values()], True), strict=True))
        return buffers

    def restore_buffers(self, copies: dict[str, Tensor]) -> None:
        """After a skipped step, whose forward may have left NaN in BatchNorm's statistics."""
        for name, buffer in self.model.named_buffers():
            if name in copies and copies[name].shape == buffer.shape:
                buffer.detach().copy_(copies[name])

    @contextmanager
    def averaged_buffers(self) -> Iterator[None]:
        """Within this, BatchNorm has the mean of its replicas' statistics."""
        buffers = [value for key, value in self.model.state_dict().items() if key.endswith(STATISTICS)]
        own = [buffer.to(CPU, copy=True) for buffer in buffers]
        replicas = self.world.everyone(own)[self.place.stage :: self.place.stages]
        with ExitStack() as undo:
            for buffer, before, *copies in zip(buffers, own, *replicas, strict=True):
                undo.callback(buffer.copy_, before)
                buffer.copy_(torch.stack(copies).mean(0))
            yield

    def gather(self, scratch: Callable[..., Tensor]) -> dict[str, Tensor]:
        """The whole model's state, on rank 0. A tied tensor's names share it, so a file has it once."""
        with self.averaged_buffers():  # which end with this block, so they are copied
            own = {
                key: value.clone() if key.endswith(STATISTICS) else value
                for key, value in self.model.state_dict().items()
            }
        weights = copy.copy(self.inventory.shapes)
        weights.update(self.world.gather(self.inventory.untied(own), scratch))
        weights.update({key: weights[first] for key, first in self.inventory.ties.items()})
        return weights

    def load(self, weights: dict[str, Any], flag: str, classes: int | None = None) -> None:
        """Check rank 0's `weights` against the whole model, and copy in what this rank holds.

        Given the number of `classes`, a head for another number is left out.
        """
        weights = self.inventory.untied(weights)
        wanted = self.inventory.untied(self.inventory.shapes)
        shapes = self.world.share({key: getattr(value, "shape", None) for key, value in weights.items()})
        head = []
        for key in wanted | shapes:
            here, there = wanted.get(key, "absent"), shapes.get(key, "absent")
            if here == there or (there == "absent" and key.endswith("num_batches_tracked")):
                continue
            if key.endswith(EXTRA) and "absent" not in (here, there):
                continue
            if not (there and here == (classes, *there[1:])):
                raise UserError(
                    f"{flag} is of another model: {key} is {there} there and {here} in --model. "
                    f"The file's keys begin with {list(shapes)[:3]}"
                )
            head.append(key)
        if head:
            self.world.say(f"{flag}: a new head for {classes} classes replaces {', '.join(head)}")
        self.put((key, value) for key, value in self.world.scatter(weights) if key not in head)

    def put(self, entries: Iterable[tuple[str, Any]]) -> None:
        """Load the entries that this rank holds. A weight's master gets its value before rounding."""
        own = self.inventory.untied(self.model.state_dict(keep_vars=True))
        modules = dict(self.model.named_modules(remove_duplicate=False))
        for key, value in entries:
            if key in own and key.endswith(EXTRA):
                modules[key.rpartition(".")[0]].set_extra_state(copy.deepcopy(value))
            elif isinstance(own.get(key), Tensor):
                own[key].detach().copy_(value)
                self.set_master(own[key], value)

    def set_master(self, param: Tensor, value: Tensor) -> None:
        if param.requires_grad and getattr(self.optimizer, "masters", None):
            self.optimizer._set_master(param, value)  # type: ignore[attr-defined]

    def require_finite(self, step: int) -> None:
        for name in filter(None, self.world.everyone(first_non_finite(self.model))):
            raise UserError(
                f"{name} is not finite at step {step}, and is not saved: "
                "lower --lr, or check the data and the starting weights"
            )


def first_non_finite(model: nn.Module) -> str | None:
    """A buffer such as a mask or a running bound may be infinite by design."""
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor) and not value.is_quantized and not value.sum().isfinite():
            learnt = value.requires_grad or name.endswith(STATISTICS)
            if value.isnan().any() or (learnt and value.isinf().any()):
                return name
    return None


def require_plain_extra_state(model: nn.Module) -> None:
    """Better now than when a checkpoint is needed, and cannot be read."""
    for key, value in model.state_dict().items():
        if key.endswith(EXTRA):
            torch.save(value, file := io.BytesIO())
            try:
                torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            except pickle.UnpicklingError:
                raise UserError(
                    f"{key} could not be loaded again without unpickling: "
                    "let get_extra_state() return tensors, numbers, strings, lists and dicts"
                ) from None
