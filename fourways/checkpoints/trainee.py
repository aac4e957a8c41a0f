"""What this rank trains, and how its part of the state joins the whole model's."""

import copy
import io
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from fourways.checkpoints.transfer import Allocate, gather, is_dense, transfer
from fourways.errors import UserError
from fourways.job.buffers import overwrite
from fourways.job.masters import params_in
from fourways.models.inventory import Inventory
from fourways.world import CPU, Place, World

STATISTICS = ("running_mean", "running_var")  # of BatchNorm
EXTRA = "_extra_state"  # ends the key of what a module's get_extra_state() gives


class Trainee(NamedTuple):
    model: nn.Module  # the whole model, or a stage
    optimizer: optim.Optimizer
    half_weights: bool
    masters: list[Tensor]  # the float32 copies of those that this rank steps
    layout: dict[str, Any]  # what the strategy wants back when it resumes
    inventory: Inventory
    world: World
    place: Place

    @property
    def gathers_state(self) -> bool:
        return getattr(self.optimizer, "gathers_state", False)

    def optimizer_state(self) -> list[Tensor]:
        """On this rank, without single numbers such as a count of steps."""
        values = [value for state in self.optimizer.state.values() for value in state.values()]
        return [value for value in values + self.masters if isinstance(value, Tensor) and value.dim()]

    def held(self) -> list[Tensor]:
        return [*self.model.parameters(), *self.model.buffers(), *self.optimizer_state()]

    def named_params(self) -> dict[str, Tensor]:
        """The optimizer's, in the order in which its state_dict numbers them, by the model's first names."""
        names: dict[Tensor, str] = {}
        for name, param in self.model.named_parameters():
            names[param] = self.inventory.ties.get(name, name)
        return {names[param]: param for param in params_in(self.optimizer.param_groups)}

    def own_state(self) -> dict[str, Any]:
        """What may differ between replicas: buffers, and what `get_extra_state` gives."""
        buffers = dict(self.model.named_buffers())
        state = self.model.state_dict()
        return {name: value for name, value in state.items() if name in buffers or name.endswith(EXTRA)}

    def put(self, entries: Iterable[tuple[str, Any]]) -> None:
        """Copy in the entries that this rank holds."""
        own = self.inventory.untied(self.model.state_dict(keep_vars=True))
        modules = dict(self.model.named_modules(remove_duplicate=False))
        for key, value in entries:
            if key in own and key.endswith(EXTRA):
                modules[key.rpartition(".")[0]].set_extra_state(copy.deepcopy(value))
            elif isinstance(own.get(key), Tensor):
                overwrite(own[key], value)

    # Every rank makes each of the calls below.

    @contextmanager
    def as_saved(self) -> Iterator[None]:
        """Within this, every replica is the model that `gather_weights` gives."""
        place = self.place
        own = self.own_state()
        first = {key: value for key, value in own.items() if not key.endswith(STATISTICS)}
        before = copy.deepcopy(first) if place.replica > 0 else {}
        for rank in range(place.stage + place.stages, self.world.world_size, place.stages):
            first = transfer(self.world, first, place.stage, rank, torch.empty_like)
        if place.replica > 0:
            self.put(first.items())
        try:
            with self.averaged_buffers():
                yield
        finally:
            self.put(before.items())

    @contextmanager
    def averaged_buffers(self) -> Iterator[None]:
        """Within this, BatchNorm has the mean of its replicas' statistics."""
        buffers = [value for key, value in self.model.state_dict().items() if key.endswith(STATISTICS)]
        own = [buffer.to(CPU, copy=True) for buffer in buffers]
        replicas = self.world.everyone(own)[self.place.stage :: self.place.stages]
        for number, buffer in enumerate(buffers):
            buffer.copy_(torch.stack([replica[number] for replica in replicas]).mean(0))
        try:
            yield
        finally:
            for buffer, before in zip(buffers, own, strict=True):
                buffer.copy_(before)

    def gather_weights(self, allocate: Allocate) -> dict[str, Tensor]:
        """The whole model's state, on rank 0. A tied tensor's names share it, so a file has it once."""
        with self.averaged_buffers():
            own = self.model.state_dict()
            own |= {key: value.clone() for key, value in own.items() if key.endswith(STATISTICS)}
        weights = copy.copy(self.inventory.shapes)  # which has the model's order and its version marks
        weights.update(gather(self.world, self.inventory.untied(own), allocate))
        for name, first_name in self.inventory.ties.items():
            weights[name] = weights[first_name]
        return weights

    def gather_optimizer(self, allocate: Allocate) -> tuple[dict[str, Any], dict[str, Any]]:
        """On rank 0: each parameter's state by its name, and the further entries of the optimizer's dict."""
        optimizer: Any = self.optimizer
        saved = optimizer.state_dict(empty_like=allocate) if self.gathers_state else optimizer.state_dict()
        names = list(self.named_params())
        states = {names[number]: state for number, state in saved.get("state", {}).items()}
        extras = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
        return gather(self.world, states, allocate), extras

    def require_finite(self, step: int) -> None:
        names = [name for name in self.world.everyone(first_non_finite(self.model)) if name]
        if names:
            raise UserError(
                f"{names[0]} is not finite at step {step}, and is not saved: "
                "lower --lr, or check the data and the starting weights"
            )


def first_non_finite(model: nn.Module) -> str | None:
    """A buffer such as a mask or a running bound may be infinite by design."""
    for name, value in model.state_dict(keep_vars=True).items():
        if not is_dense(value) or value.itemsize == 1 or value.sum().isfinite():
            continue
        is_learnt = value.requires_grad or name.endswith(STATISTICS)
        if value.isnan().any() or (is_learnt and value.isinf().any()):
            return name
    return None


def require_plain_extra_state(model: nn.Module) -> None:
    """Better now than when a checkpoint is needed, and cannot be read."""
    for key, value in model.state_dict().items():
        if not key.endswith(EXTRA):
            continue
        file = io.BytesIO()
        torch.save(value, file)
        file.seek(0)
        try:
            torch.load(file, weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(
                f"{key} could not be loaded again without unpickling: "
                "let get_extra_state() return tensors, numbers, strings, lists and dicts"
            ) from None
