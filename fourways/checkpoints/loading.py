"""Loading a checkpoint, or the weights of --init-from, into any strategy. Every rank makes each call."""

import itertools
from typing import Any

import torch
from torch import Tensor

from fourways.checkpoints import starting
from fourways.checkpoints.origin import Origin
from fourways.checkpoints.trainee import EXTRA, Trainee
from fourways.checkpoints.transfer import scatter, transfer
from fourways.data import description
from fourways.errors import UserError
from fourways.nested import map_nested

States = dict[str, dict[str, Any]]  # the optimizer's state of each parameter, by its name


def load(trainee: Trainee, origin: Origin, strategy: str, classes: int) -> None:
    if origin.resumed:
        resume(trainee, origin, strategy)
    elif origin.args.init_from:
        weights = starting.unwrap(origin.state.get("model", {}), trainee.inventory.shapes)
        new_classes = None if origin.args.evaluate else classes
        weights = load_weights(trainee, weights, origin.args.init_from, new_classes)
        if trainee.half_weights and not origin.args.evaluate:
            load_optimizer(trainee, with_masters({}, weights), {})


def resume(trainee: Trainee, origin: Origin, strategy: str) -> None:
    resumed = origin.resumed
    world = trainee.world
    if origin.continues:
        require_same_frozen(resumed["frozen_digest"], trainee.inventory.frozen)

    # A master has the weight's exact value, whichever precision comes next.
    weights = trainee.inventory.untied(origin.state.get("model", {}))
    states = {}
    for name, state in origin.state.get("optimizer", {}).items():
        states[name] = {key: value for key, value in state.items() if key != "master"}
        if "master" in state:
            weights[name] = state["master"]
    load_weights(trainee, weights, init_from=None, new_classes=None)
    if not origin.continues:
        return

    if resumed["world_size"] == world.world_size and resumed["layout"] == trainee.layout:
        for rank in range(world.world_size):
            own: Any = origin.state["per_rank"][rank] if world.rank == 0 else None
            if rank > 0:
                own = transfer(world, own, 0, rank, torch.empty_like)
            if rank == world.rank:
                trainee.put(own["buffers"].items())

    extras = resumed["optimizer_extras"]
    knows_extras = all(hasattr(trainee.optimizer, key) for key in extras)  # such as DGC's `steps`
    if resumed["strategy"] != strategy and not knows_extras:
        raise UserError(
            "--resume: the run has updates that were not sent yet, and this strategy would lose them: "
            f"continue with train_{resumed['strategy']}.py, or take the weights with --init-from"
        )
    load_optimizer(trainee, with_masters(states, weights) if trainee.half_weights else states, extras)


def require_same_frozen(before: dict[str, float], now: dict[str, float]) -> None:
    """An adapter is of use only on the base that it was trained on."""
    for name in before:
        if name in now and description.differ([before[name]], [now[name]]):
            raise UserError(
                f"--resume: the frozen weight {name} is not the one that the run began with: "
                "give the same base model, or start anew"
            )


# The weights.


def load_weights(
    trainee: Trainee, weights: dict[str, Any], init_from: str | None, new_classes: int | None
) -> dict[str, Any]:
    """Check rank 0's `weights` against the whole model, copy in what this rank holds, and return those used.

    They come from the file `init_from`, or else from the resumed run. Given a number of `new_classes`, a
    head for another number is left out.
    """
    flag = f"--init-from {init_from}" if init_from else "--resume"
    world = trainee.world
    weights = trainee.inventory.untied(weights)
    wanted = trainee.inventory.untied(trainee.inventory.shapes)
    given = world.share({key: getattr(value, "shape", None) for key, value in weights.items()})
    head = []
    for key in wanted | given:
        here = wanted.get(key, "absent")
        there = given.get(key, "absent")
        is_optional = key.endswith("num_batches_tracked") and key not in given
        # A buffer may learn its shape, as a quantiser's does. For --init-from it must have none yet.
        is_buffer = key in wanted and key in trainee.inventory.buffers
        is_unsized = is_buffer and (init_from is None or here.numel() <= 1)
        has_any_shape = (key.endswith(EXTRA) or is_unsized) and key in wanted and key in given
        if here == there or is_optional or has_any_shape:
            continue
        is_head = isinstance(there, torch.Size) and len(there) > 0 and here == (new_classes, *there[1:])
        if not is_head:
            raise UserError(
                f"{flag} is of another model: {key} is {there} there and {here} in --model. "
                f"The file's keys begin with {list(given)[:3]}"
            )
        head.append(key)
    if head:
        world.say(f"{flag}: a new head for {new_classes} classes replaces {', '.join(head)}")
    used = {key: value for key, value in weights.items() if key not in head}
    trainee.put(scatter(world, used))
    return used


# The optimizer's state.


def with_masters(states: States, weights: dict[str, Any]) -> States:
    """The masters start from the weights as they were before any rounding."""
    return {name: states.get(name, {}) | {"master": value} for name, value in weights.items()}


def load_optimizer(trainee: Trainee, whole: States, extras: dict[str, Any]) -> None:
    """Load the state that rank 0 has, for whichever parameters this rank holds."""
    if trainee.gathers_state:  # it deals rank 0's state out itself
        load_states(trainee, whole, extras)
        return
    params = trainee.named_params()
    own = {
        name: laid_out(state, params[name]) for name, state in scatter(trainee.world, whole) if name in params
    }
    load_states(trainee, own, extras)


def load_masters(trainee: Trainee, values: dict[Tensor, Tensor]) -> None:
    """Set the masters of these parameters, which this rank holds."""
    params = trainee.named_params()
    load_states(
        trainee, {name: {"master": values[param]} for name, param in params.items() if param in values}, {}
    )


def load_states(trainee: Trainee, states: States, extras: dict[str, Any]) -> None:
    """An optimizer's dict knows the parameters by their numbers. The groups keep their present settings."""
    numbered = {number: states[name] for number, name in enumerate(trainee.named_params()) if name in states}
    numbers = itertools.count()
    groups = []
    for group in trainee.optimizer.param_groups:
        groups.append(group | {"params": [next(numbers) for _ in group["params"]]})
    trainee.optimizer.load_state_dict(extras | {"state": numbered, "param_groups": groups})


def laid_out(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
    """A copy. Fused optimizers need their state on the parameter's device, and in its memory order."""

    def copy_of(value: Tensor) -> Tensor:
        if value.shape != param.shape:
            return value.clone()
        return torch.empty_like(param, dtype=value.dtype).copy_(value)

    return map_nested(copy_of, state)
