"""Small optimizers with the habits of other people's: whole tensors, own counters, own saving, modes."""

import torch
from torch import optim


class MuonAndAdamW(optim.Optimizer):
    """As people use Muon: for the matrices, with AdamW for the other weights."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "weight_decay": 0.05})

    def step(self):
        for group in self.param_groups:
            for rule, is_matrix in (optim.Muon, True), (optim.AdamW, False):
                if params := [param for param in group["params"] if (param.dim() == 2) == is_matrix]:
                    inner = rule(params, lr=group["lr"], weight_decay=group["weight_decay"])
                    inner.state = self.state
                    inner.step()


class DependsOnSize(optim.SGD):
    """It is element-wise on small tensors only, as 8-bit and factored rules are."""

    def step(self):
        for param in (param for group in self.param_groups for param in group["params"]):
            if param.grad is not None and param.numel() > 100:
                param.grad /= param.grad.norm()
        super().step()


class CountsInItsGroup(optim.Optimizer):
    """It also assigns to `param.data`, as old code does."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "done": 0})

    def step(self):
        for group in self.param_groups:
            group["done"] += 1
            for param in (param for param in group["params"] if param.grad is not None):
                param.data = param.data - param.grad * group["lr"] * min(1, group["done"] / 8)


class SavesMore(optim.SGD):
    done = 0

    def step(self):
        self.done += 1
        self.param_groups[0]["lr"] = 0.1 / self.done
        super().step()

    def state_dict(self):
        return super().state_dict() | {"done": self.done}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.done = state["done"]


class Averages(optim.SGD):
    """Like a schedule-free rule, it puts other weights into the model for evaluation."""

    @torch.no_grad()
    def step(self):
        super().step()
        for param in (param for group in self.param_groups for param in group["params"]):
            if param.grad is not None:
                self.state[param].setdefault("other", param.clone()).lerp_(param, 0.3)

    def eval(self):
        for param, state in self.state.items():
            param.data, state["other"] = state["other"], param.data.clone()

    train = eval


class ClipsByAllTensors(optim.Adam):
    """As LAMB does."""

    def step(self):
        torch.nn.utils.clip_grad_norm_([param for group in self.param_groups for param in group["params"]], 1)
        super().step()


class CannotBeTried(optim.SGD):
    def step(self):
        assert any(param.numel() > 100 for group in self.param_groups for param in group["params"]), (
            "too small"
        )
        super().step()


class Uphill(optim.SGD):
    """Sharpness-aware: it steps by the gradient at a point uphill, so it calls the closure twice."""

    @torch.no_grad()
    def step(self, closure=None):
        torch.enable_grad()(closure)()
        params = [param for group in self.param_groups for param in group["params"] if param.grad is not None]
        before = [param.clone() for param in params]
        for param in params:
            param.add_(param.grad, alpha=0.3)
        torch.enable_grad()(closure)()
        for param, value in zip(params, before, strict=True):
            param.copy_(value)
        super().step()
