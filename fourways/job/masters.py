"""float32 masters behind half-precision weights, for a stock optimizer.

While the optimizer steps or loads, the masters stand in for the parameters. In its `state_dict()`
a master is one more entry of its parameter's state, as in `ShardedOptimizer`'s.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

ALIGNMENT = 8  # elements; each master starts on a multiple, as GPU kernels prefer
CHUNKS = 8  # in which edits are looked for, as that needs temporaries


def attach_masters(optimizer: Optimizer) -> list[Tensor]:
    """Make the optimizer, or the `inner` one that it wraps, step masters from now on, and return those."""
    stock = getattr(optimizer, "inner", optimizer)
    masters = Masters(stock)
    stock.register_load_state_dict_pre_hook(masters.before_loading)
    stock.register_load_state_dict_post_hook(masters.put_params_back)
    if masters.of:  # a stage may have only norms, which stay in float32
        stock.register_step_pre_hook(masters.before_step)
        stock.register_step_post_hook(masters.after_step)
        stock.register_state_dict_post_hook(masters.after_saving)
    return list(masters.of.values())


class Masters:
    """The masters lie in one flat tensor, so that a GPU handles all of them in a few launches."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.starts: dict[Tensor, int] = {}
        size = 0
        for param in params_in(optimizer.param_groups):
            if param.requires_grad and param.itemsize == 2:
                self.starts[param] = size
                size += math.ceil(param.numel() / ALIGNMENT) * ALIGNMENT
        self.params = list(self.starts)
        self.flat = torch.zeros(size, dtype=torch.float32, device=self.params[0].device if size else None)
        self.of = {param: view_in_flat(self.flat, start, param) for param, start in self.starts.items()}
        for param, master in self.of.items():
            master.copy_(param.detach())

    def flatten(self, tensors: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        """Copy one tensor for each parameter into the masters' layout. Return the whole and its parts."""
        flat = torch.zeros_like(self.flat, dtype=dtype)
        parts = [
            flat.as_strided(master.shape, master.stride(), self.starts[param])
            for param, master in self.of.items()
        ]
        torch._foreach_copy_(parts, tensors)
        return flat, parts

    def adopt_weight_edits(self) -> None:
        weights, _ = self.flatten(self.params, self.params[0].dtype)
        for master, chunk in zip(self.flat.chunk(CHUNKS), weights.chunk(CHUNKS), strict=True):
            adopt_edits(master, chunk)

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer, *hook_arguments: Any) -> None:
        self.adopt_weight_edits()
        # A parameter that has no gradient fills its own place, which is then not used.
        narrow = [param if param.grad is None else param.grad for param in self.params]
        _, grads = self.flatten(narrow, torch.float32)
        for param, grad in zip(self.params, grads, strict=True):
            self.of[param].grad = None if param.grad is None else grad
        replace_params(optimizer, self.of)

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer, *hook_arguments: Any) -> None:
        torch._foreach_copy_(self.params, list(self.of.values()))
        for master in self.of.values():
            master.grad = None
        self.put_params_back(optimizer)

    def put_params_back(self, optimizer: Optimizer) -> None:
        replace_params(optimizer, {master: param for param, master in self.of.items()})

    def after_saving(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        for number, param in enumerate(params_in(optimizer.param_groups)):
            if param in self.of:
                saved["state"][number] = saved["state"].get(number, {}) | {"master": self.of[param]}

    def before_loading(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Load the masters, and return the rest for torch to load."""
        states = {}
        for number, param in enumerate(params_in(optimizer.param_groups)):
            state = dict(saved["state"].get(number, {}))
            master = state.pop("master", None)
            if master is not None and param in self.of:
                self.of[param].copy_(master)
            if state:
                states[number] = state
        replace_params(optimizer, self.of)  # or torch would cast the state to half precision
        return saved | {"state": states}


def replace_params(optimizer: Optimizer, replacements: dict[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"] = [replacements.get(param, param) for param in group["params"]]
    for old, new in replacements.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)


# train_oss.py has these too.


def adopt_edits(master: Tensor, weights: Tensor) -> None:
    """Where the master no longer rounds to the weight, someone has set the weight. Take that value."""
    torch.where(master.to(weights.dtype) == weights, master, weights, out=master)


def view_in_flat(flat: Tensor, start: int, param: Tensor) -> Tensor:
    """A view of `flat` through a separate storage object, so that `torch.save` writes only this part."""
    stop = start + param.numel()
    storage = flat.untyped_storage()[start * flat.itemsize : stop * flat.itemsize]
    return flat.new_empty(0).set_(storage, 0, param.shape, dense_strides(param))


def dense_strides(param: Tensor) -> tuple[int, ...]:
    """The strides of a tensor in the parameter's memory order, which fused optimizers rely on."""
    return torch.empty_like(param, device="meta").stride()


def params_in(param_groups: list[dict[str, Any]]) -> list[Tensor]:
    return [param for settings in param_groups for param in settings["params"]]
