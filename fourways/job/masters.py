"""float32 masters behind half-precision weights, for a stock optimizer.

While the optimizer steps or loads, the masters stand in for the parameters. In its `state_dict()`
a master is one more entry of its parameter's state, as in `ShardedOptimizer`'s.
It is loaded apart from the rest, by `set_master`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class Masters:
    """Makes `optimizer`, or the `inner` one that it wraps, step masters from now on."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = inner = getattr(optimizer, "inner", optimizer)
        self.masters = {
            param: param.detach().float()
            for param in self.params()
            if param.requires_grad and param.itemsize == 2
        }
        # ZeRO-1 has these two as well.
        vars(optimizer).update(masters=list(self.masters.values()), _set_master=self.set_master)
        if not self.masters:  # as on a stage that has only norms
            return
        inner.register_step_pre_hook(self.before_step)
        inner.register_step_post_hook(self.after_step)
        inner.register_state_dict_post_hook(self.after_saving)
        inner.register_load_state_dict_pre_hook(self.before_loading)
        inner.register_load_state_dict_post_hook(self.restore_params)

    def set_master(self, param: Tensor, value: Tensor) -> None:
        if param in self.masters:
            self.masters[param].copy_(value)

    def params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def replace(self, replacements: dict[Tensor, Tensor]) -> None:
        for group in self.optimizer.param_groups:
            group["params"] = [replacements.get(param, param) for param in group["params"]]
        for old, new in replacements.items():
            if old in self.optimizer.state:
                self.optimizer.state[new] = self.optimizer.state.pop(old)

    def restore_params(self, *_: Any) -> None:
        self.replace({master: param for param, master in self.masters.items()})

    @torch.no_grad()
    def before_step(self, *_: Any) -> None:
        weights, masters = list(self.masters), list(self.masters.values())
        # If someone has changed a weight since the last step, its master changes by as much.
        # On a GPU, only `_foreach_copy_` takes two dtypes in one launch, so the difference is widened first.
        undone, wide = torch._foreach_mul(weights, 0), torch._foreach_mul(masters, 0)
        torch._foreach_copy_(undone, masters)
        torch._foreach_sub_(undone, weights)
        torch._foreach_copy_(wide, undone)
        torch._foreach_sub_(masters, wide)
        torch._foreach_copy_(wide, [param if param.grad is None else param.grad for param in weights])
        for param, master, grad in zip(weights, masters, wide, strict=True):
            master.grad = None if param.grad is None else grad
        self.replace(self.masters)

    @torch.no_grad()
    def after_step(self, *_: Any) -> None:
        torch._foreach_copy_(list(self.masters), list(self.masters.values()))
        for master in self.masters.values():
            master.grad = None
        self.restore_params()

    def after_saving(self, _: Optimizer, saved: dict[str, Any]) -> None:
        for number, param in enumerate(self.params()):
            if param in self.masters:
                saved["state"][number] = saved["state"].get(number, {}) | {"master": self.masters[param]}

    def before_loading(self, *_: Any) -> None:
        self.replace(self.masters)  # or torch would cast the state to half precision
