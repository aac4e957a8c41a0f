"""Deep Gradient Compression: data parallel that sends only the largest 0.1% of each update.

What a rank does not send it keeps in a residual, where it grows until it is large enough.
Momentum is applied before the choice, so a late update still carries its own momentum.

    gradient --> velocity = momentum * velocity + gradient
                 residual += velocity --> the k largest --> all-gather --> weights -= lr * mean
                                          cleared in residual and velocity

Biases and normalisation weights are few, and are averaged densely. The class adds weight decay,
which each rank applies itself, with a momentum of its own. With S bytes of weights on W ranks, it
keeps the weights, the gradients and 3S of state, and sends about 2S(W-1) * ratio bytes a step.
Paper: Lin et al., arXiv 1712.01887. The class also takes Adam and AdamW, which the paper does not.

    torchrun --nproc_per_node=2 train_dgc.py

In your own loop, after `dist.init_process_group()`, one line changes:

    from train_dgc import DGCOptimizer

    optimizer = DGCOptimizer(model.parameters(), lr=0.1, momentum=0.9, warmup_steps=1000)
    for inputs, targets in batches:  # this rank's slice of each batch
        optimizer.zero_grad()
        loss_fn(model(inputs), targets).backward()
        optimizer.step()
"""

from __future__ import annotations

import itertools
import math
import random
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.optimizer import Optimizer, ParamsT
from torch.optim.sgd import sgd

if TYPE_CHECKING:
    from common import Parser
    from support.sizing import Footprint, Sizes


def plain_loop(
    model: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor]],
    loss_fn: Callable[[Tensor, Tensor], Tensor],
    *,
    lr: float,
    momentum: float = 0.9,
    compress_ratio: float = 0.001,
) -> None:
    """The whole algorithm. Every rank calls it, with its own equal slice of each batch.

    w is a tensor of n weights, and g the gradient of this rank's mean loss. Each rank has its own
    velocity u and residual v. All ranks apply the same update G, so their weights stay equal.
    """
    world_size = dist.get_world_size()
    for param in model.parameters():
        dist.broadcast(param.detach(), src=0)  # all start from rank 0's weights
    params = [param for param in model.parameters() if param.requires_grad]
    velocities = [param.new_zeros(param.numel()) for param in params]
    residuals = [param.new_zeros(param.numel()) for param in params]

    for inputs, targets in batches:
        gradients = torch.autograd.grad(loss_fn(model(inputs), targets), params)
        for param, gradient, velocity, residual in zip(params, gradients, velocities, residuals, strict=True):
            velocity.mul_(momentum).add_(gradient.flatten())  # u = momentum * u + g
            if param.dim() < 2 or compress_ratio == 1:  # what travels whole needs no residual or masking
                update = velocity / world_size
                dist.all_reduce(update)  # G = the ranks' mean u, which is momentum SGD
            else:
                residual += velocity  # v = v + u: "momentum correction" saves up u, not g
                k = math.ceil(
                    round(param.numel() * compress_ratio, 9)
                )  # k = ceil(n * ratio), less float error
                indices = residual.abs().topk(k).indices  # I = where the k largest |v| are
                values = residual[indices]
                residual[indices] = 0  # v[I] = 0: it is on its way
                velocity[indices] = 0  # u[I] = 0: "momentum masking" drops momentum that is stale

                all_indices = [torch.empty_like(indices) for _ in range(world_size)]
                all_values = [torch.empty_like(values) for _ in range(world_size)]
                dist.all_gather(all_indices, indices)
                dist.all_gather(all_values, values)
                update = torch.zeros_like(residual)
                for rank in range(world_size):  # G = the mean of the ranks' sparse v[I]
                    update[all_indices[rank]] += all_values[rank] / world_size
            param.detach().sub_(update.view_as(param), alpha=lr)  # w = w - lr * G


# ----------------------------------------- The class -----------------------------------------

BLOCK = 64  # entries; `select_exact` looks first at the maximum of each such run
BLOCKS_AT_ONCE = {"cpu": 1 << 12, "cuda": 1 << 18}  # their magnitudes are a copy, best kept in cache
MESSAGE_ENTRIES = 1 << 22  # a larger model sends up to three messages, each while it ranks the next
WARMUP_PHASES = 4
PATIENCE = 30.0  # seconds that state_dict() and load_state_dict() wait for the other ranks
DRIFT = 1e-5  # replicas whose fingerprints differ by more have parted by more than rounding
LARGEST_HALF = torch.finfo(torch.float16).max


class Stack(NamedTuple):
    """Compressed tensors of one group and size. As rows of a matrix, one call selects in all."""

    group: int
    params: list[Tensor]
    start: int  # in the flat buffers
    stop: int
    width: int  # a row's length, padded to whole blocks


class DGCOptimizer(Optimizer):
    """Momentum SGD, Adam or AdamW that sends `compress_ratio` of each tensor of two or more dimensions.

    It is `plain_loop` with these changes:

    - Flat buffers. Weights, velocities and residuals each lie in one, so that one index names an
      entry of any tensor. A step then needs a few messages, and updates only the entries sent.
    - `select_exact` finds the same k entries without sorting through the whole tensor.
    - Overlap. Each message travels while the next is chosen.
    - The rest of the paper: a share that falls to `compress_ratio` in four phases over
      `warmup_steps`, local clipping, Nesterov's momentum and weight decay. Keywords that are not
      named here are those of `optimizer_class`.
    - Beyond the paper: Adam (`_accumulate_adam`), and tensors with fewer elements than
      `dense_below` travel whole, as one or two entries a step would starve them.

    Every rank builds it, runs backward and steps. All start from rank 0's `params`, and from all
    of its weights and buffers if they give `model`, or give the model as `params`. `param.grad`
    stays this rank's own gradient and must not be edited. It is divided by `loss_scale`, then
    clipped to `local_grad_norm`; `grad_norm` is its norm before clipping. A step with a gradient
    that is not finite changes nothing and sets `step_skipped`.
    """

    _step_supports_amp_scaling = True  # so that GradScaler reaches step(), which refuses it

    def __init__(
        self,
        params: ParamsT | nn.Module,
        optimizer_class: Callable[..., Optimizer] = torch.optim.SGD,
        *,
        model: nn.Module | None = None,
        compress_ratio: float = 0.001,
        warmup_steps: int = 0,
        selection: str = "exact",
        sample_ratio: float = 0.01,
        momentum_masking: bool = True,
        half_values: bool = False,
        group: dist.ProcessGroup | None = None,
        local_grad_norm: float | None = None,
        dense_below: int = 0,
        **options: Any,
    ) -> None:
        if isinstance(params, nn.Module):
            model, params = params, params.parameters()
        _refuse_rule(optimizer_class, options)
        stock = optimizer_class(params, **options)
        super().__init__(stock.param_groups, stock.defaults)
        self.compress_ratio = compress_ratio
        self.warmup_steps = warmup_steps
        self.selection = selection
        self.sample_ratio = sample_ratio
        self.momentum_masking = momentum_masking
        self.half_values = half_values
        self.dense_below = dense_below
        self.group = group
        self.rank = dist.get_rank(group)
        self.world_size = dist.get_world_size(group)
        self.local_grad_norm = local_grad_norm
        self.loss_scale = 1.0
        self.steps = 0
        self.step_skipped = False
        self.grad_norm: float | None = None
        self.bytes_sent = 0.0
        self.timer: Callable[[str], AbstractContextManager[Any]] = nullcontext

        self._adam = optimizer_class is not torch.optim.SGD
        self._params = [param for param in self._all_params() if param.requires_grad]
        self._refuse_unsuitable()
        model = nn.Module() if model is None else model
        _start_from_rank_0([*self._all_params(), *model.parameters()], list(model.buffers()), group)
        stacks = self._make_stacks()
        size = stacks[-1].stop if stacks else 0
        entries = max(MESSAGE_ENTRIES, size // 3 + 1)
        self._messages = [list(part) for _, part in itertools.groupby(stacks, lambda s: s.start // entries)]
        # One spare entry, always zero, is where the padding of a short payload points.
        self._weights = self._params[0].new_zeros(size + 1)
        self._velocity = self._weights.new_zeros(0 if self._adam else size + 1)
        self._residual = torch.zeros_like(self._weights)
        self._homes: dict[Tensor, Tensor] = {}  # each compressed parameter's place in `_weights`
        self._zeros: dict[Tensor, Tensor] = {}  # and a zero gradient for it; they share their memory
        self._lay_out(stacks)
        self._decaying = False  # until then the compressed tensors' momentum buffers are zero
        self._stamps: dict[Tensor, _Stamp | None] = {}  # of the gradients, as backward left them
        owner = weakref.ref(self)

        def hook(param: Tensor) -> None:
            if (optimizer := owner()) is not None:
                optimizer._stamps[param] = _stamp(param.grad)

        self._hooks = [param.register_post_accumulate_grad_hook(hook) for param in self._params]

    # One step, in running order.

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._stamps = {}
        super().zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._refuse_misuse()
        self._stamps = {}
        for param, home in self._homes.items():
            _bring_home(param, home)
        norm, self.step_skipped, used = self._agree()
        scale = 1 / self.loss_scale
        if self.local_grad_norm is not None:
            self.grad_norm = norm
            scale = min(1.0, self.local_grad_norm / (norm + 1e-6)) / self.loss_scale
        if self.step_skipped:
            return loss

        accumulate = self._accumulate_adam if self._adam else self._accumulate
        arrivals = [self._send_dense(used, scale)]
        for stacks in self._messages:
            chosen = []
            for stack in stacks:
                accumulate(stack, used, scale)
                chosen.append(self._select(stack, used))
            if any(len(indices) for indices in chosen):
                arrivals.append(self._send(stacks, chosen))
        self._decay(used)
        for apply in arrivals:
            apply()
        torch.autograd.graph.increment_version(self._params)
        self.steps += 1
        return loss

    def _agree(self) -> tuple[float, bool, set[Tensor]]:
        """This rank's norm, whether any rank's overflowed, and the parameters that any rank used."""
        grads = [param.grad for param in self._params if param.grad is not None]
        norm = nn.utils.get_total_norm(grads).view(1).to(self._weights, non_blocking=True)
        fingerprint = _fingerprint(self._params)
        used = torch.tensor([param.grad is not None for param in self._params])
        facts = torch.cat(
            [~norm.isfinite(), fingerprint, -fingerprint, used.to(norm.device, non_blocking=True)]
        )
        self._await(self._all_reduce(facts, dist.ReduceOp.MAX))
        with self.timer("wait"):  # the one wait for a device
            own_norm, overflow, highest, minus_lowest, *users = torch.cat([norm, facts]).tolist()
        if highest + minus_lowest > DRIFT:
            raise RuntimeError(DRIFTED)
        params = {param for param, anywhere in zip(self._params, users, strict=True) if anywhere}
        return own_norm / self.loss_scale, bool(overflow), params

    def _send_dense(self, used: set[Tensor], scale: float) -> Callable[[], None]:
        """Start to average the gradients that travel whole. Returns the call that applies them."""
        params = [param for param in self._params if param in used and param not in self._homes]
        params = [param for param in params if param.numel()]
        if not params:  # an empty message can hang gloo
            return lambda: None
        pieces = [_flat(torch.zeros_like(p) if p.grad is None else p.grad, p) for p in params]
        flat = torch.cat(pieces).mul_(scale / self.world_size)
        work = self._all_reduce(flat)

        def apply() -> None:
            self._await(work)
            means = flat.split([param.numel() for param in params])
            self._stock_step({param: _shaped(mean, param) for param, mean in zip(params, means, strict=True)})

        return apply

    def _accumulate(self, stack: Stack, used: set[Tensor], scale: float) -> None:
        """u = momentum * u + g, then v = v + u. That is SGD at rate -1 on v, in one fused pass."""
        params = [param for param in stack.params if param in used]
        grads = [self._zeros[p] if p.grad is None else _shaped(_flat(p.grad, p), p) for p in params]
        residuals = [self.state[param]["residual"] for param in params]
        velocities = [{"momentum_buffer": self.state[param]["velocity"]} for param in params]
        settings = self.param_groups[stack.group] | {"lr": -1.0, "weight_decay": 0.0}
        _sgd(residuals, grads, velocities, settings, scale)

    @property
    def ratio(self) -> float:
        """The share of entries that the next step sends."""
        if self.steps >= self.warmup_steps:
            return self.compress_ratio
        phase = self.steps * WARMUP_PHASES // self.warmup_steps
        return self.compress_ratio ** ((phase + 1) / (WARMUP_PHASES + 1))

    def _select(self, stack: Stack, used: set[Tensor]) -> Tensor:
        """I: the flat indices of the k largest |v| in each of a stack's tensors."""
        size = stack.params[0].numel()
        k = max(1, math.ceil(round(size * self.ratio, 9)))  # 3000 * 0.001 must not round up to 4
        rows = self._residual[stack.start : stack.stop].view(-1, stack.width)
        starts = torch.arange(stack.start, stack.stop, stack.width, device=rows.device)[:, None]
        if self.selection == "exact":
            chosen = select_exact(rows, k) + starts
        else:
            chosen = select_sampled(rows[:, :size], k, self.sample_ratio, self.steps)
            chosen = torch.where(chosen < 0, len(self._residual) - 1, chosen + starts)
        sending = [row for row, param in zip(chosen, stack.params, strict=True) if param in used]
        return torch.cat(sending) if sending else chosen.new_empty(0)

    def _send(self, stacks: list[Stack], chosen: list[Tensor]) -> Callable[[], None]:
        """Take v[I] out, and start to send it. Returns the call that applies all ranks' entries."""
        indices = torch.cat(chosen)
        exact = self._residual[indices]
        values = exact.clamp(-LARGEST_HALF, LARGEST_HALF).half() if self.half_values else exact
        self._residual[indices] = exact - values  # v[I] = 0, or the rounding error
        if self.momentum_masking and not self._adam:
            self._velocity.index_fill_(0, indices, 0)  # u[I] = 0

        positions = indices.int() if len(self._weights) < 2**31 else indices
        rates = [-self.param_groups[stack.group]["lr"] / self.world_size for stack in stacks]
        span = self._weights[stacks[0].start : stacks[-1].stop]
        if self.world_size * (positions.nbytes + values.nbytes) > 2 * span.nbytes:
            return self._send_as_dense(stacks, rates, indices, values)
        payload = torch.cat([positions.view(torch.uint8), values.view(torch.uint8)])
        payloads = [torch.empty_like(payload) for _ in range(self.world_size)]
        work = dist.all_gather(payloads, payload, group=self.group, async_op=True)
        self.bytes_sent += payload.nbytes * (self.world_size - 1)
        scales = torch.cat([exact.new_ones(len(c)) * rate for c, rate in zip(chosen, rates, strict=True)])

        def apply() -> None:
            self._await(work)
            for received in payloads:  # rank by rank, so that a GPU rounds alike on all replicas
                where = received[: positions.nbytes].view(positions.dtype)
                what = received[positions.nbytes :].clone().view(values.dtype)  # the copy is aligned
                self._weights.index_add_(0, where, what * scales)  # w[I] = w[I] - lr * v[I] / W

        return apply

    def _decay(self, used: set[Tensor]) -> None:
        """Weight decay is the same on all ranks, so it is never sent. Under SGD it has a momentum."""
        self._decaying |= any(settings["weight_decay"] for settings in self.param_groups)
        if self._adam:
            self._decay_adamw(used)
        elif self._decaying:
            self._stock_step({param: zeros for param, zeros in self._zeros.items() if param in used})

    def _stock_step(self, grads: dict[Tensor, Tensor]) -> None:
        """What the plain optimizer would do with these gradients."""
        for settings in self.param_groups:
            params = [param for param in settings["params"] if param in grads]
            states = [self.state[param] for param in params]
            (_adam if self._adam else _sgd)(params, [grads[param] for param in params], states, settings)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Here for loops that switch strategy: only `step()` communicates."""
        yield

    # With Adam.

    def _accumulate_adam(self, stack: Stack, used: set[Tensor], scale: float) -> None:
        """s = β2 * s + (1 - β2) * g² / W, then v = v + g / (√s + ε), with Adam's correction of s.

        So each rank saves up its own Adam update. g² / W estimates the square of the ranks' mean
        gradient, which is mostly noise. There is no first moment: v already sums g over the steps
        between two sends, and a second delay on top of that one trains worse.
        """
        settings, root = self.param_groups[stack.group], math.sqrt(self.world_size)
        as_update = {"lr": -root, "betas": (0.0, settings["betas"][1]), "weight_decay": 0.0}
        for param in (param for param in stack.params if param in used):
            grad = self._zeros[param] if param.grad is None else _shaped(_flat(param.grad, param), param)
            grad = grad * (scale / root)
            if settings["weight_decay"] and not settings["decoupled_weight_decay"]:
                grad.add_(param, alpha=settings["weight_decay"] / root)
            state = self.state[param] | {"exp_avg": grad}
            _adam([state["residual"]], [grad], [state], settings | as_update)

    def _decay_adamw(self, used: set[Tensor]) -> None:
        for settings in self.param_groups:
            if settings["weight_decay"] and settings["decoupled_weight_decay"]:
                for param in (
                    param for param in settings["params"] if param in used and param in self._homes
                ):
                    param.mul_(1 - settings["lr"] * settings["weight_decay"])

    # Fast paths.

    def _send_as_dense(
        self, stacks: list[Stack], rates: list[float], indices: Tensor, values: Tensor
    ) -> Callable[[], None]:
        """The same sum by an all-reduce, which is cheaper early in the warm-up or on many ranks."""
        start, stop = stacks[0].start, stacks[-1].stop
        total = self._weights.new_zeros(stop - start + 1)
        total[indices.clamp(max=stop) - start] = values.to(total.dtype)
        work = self._all_reduce(total)

        def apply() -> None:
            self._await(work)
            for stack, rate in zip(stacks, rates, strict=True):
                update = total[stack.start - start : stack.stop - start]
                self._weights[stack.start : stack.stop].add_(update, alpha=rate)

        return apply

    def _all_reduce(self, tensor: Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> dist.Work:
        self.bytes_sent += 2 * tensor.nbytes * (self.world_size - 1) / self.world_size
        return dist.all_reduce(tensor, op, group=self.group, async_op=True)

    # Guards.

    def _await(self, work: dist.Work) -> None:
        with self.timer("wait"):
            work.wait()

    def _refuse_unsuitable(self) -> None:
        if not (0 < self.compress_ratio <= 1 and 0 < self.sample_ratio <= 1):
            raise ValueError("compress_ratio and sample_ratio must be above 0 and at most 1")
        if self.selection not in ("exact", "sampled"):
            raise ValueError(f"selection must be 'exact' or 'sampled', not {self.selection!r}")
        kinds = sorted({f"{param.dtype} on {param.device}" for param in self._params})
        if len(kinds) != 1 or self._params[0].dtype not in (torch.float32, torch.float64):
            raise ValueError(
                f"give DGCOptimizer trainable float32 parameters on one device, not the dtypes {kinds}: "
                "call model.float(), and compute in half precision under autocast"
            )
        self._refuse_settings()

    def _refuse_settings(self) -> None:
        for key in "dampening", "maximize", "amsgrad":
            if any(settings.get(key) for settings in self.param_groups):
                raise ValueError(f"DGC's equations have no {key}: leave it out")

    def _refuse_misuse(self) -> None:
        self._refuse_settings()
        if hasattr(self, "found_inf"):
            raise RuntimeError("GradScaler sees one rank only: set optimizer.loss_scale instead")
        if any(param.grad is not None and param.grad.is_sparse for param in self._params):
            raise ValueError("sparse gradients are not supported: build the layer with sparse=False")
        if any(p.grad is not None and _stamp(p.grad) != stamp for p, stamp in self._stamps.items()):
            raise RuntimeError(
                "this rank's gradients were edited after backward: clip with local_grad_norm=, "
                "unscale with optimizer.loss_scale, and do not let the model be wrapped in "
                "DistributedDataParallel"
            )
        if any(param.requires_grad and param not in self.state for param in self._all_params()):
            raise RuntimeError("parameters were unfrozen: build a new DGCOptimizer")

    # Setting up.

    def _all_params(self) -> list[Tensor]:
        return [param for settings in self.param_groups for param in settings["params"]]

    def _make_stacks(self) -> list[Stack]:
        stacks: list[Stack] = []
        if self.compress_ratio == 1:
            return stacks
        start = 0
        for number, settings in enumerate(self.param_groups):
            params = [param for param in settings["params"] if param.requires_grad and param.dim() > 1]
            params = [param for param in params if param.numel() >= max(1, self.dense_below)]
            for size, same in itertools.groupby(sorted(params, key=Tensor.numel, reverse=True), Tensor.numel):
                rows = list(same)
                width = math.ceil(size / BLOCK) * BLOCK
                stacks.append(Stack(number, rows, start, start + len(rows) * width, width))
                start = stacks[-1].stop
        return stacks

    def _lay_out(self, stacks: list[Stack]) -> None:
        """Move the compressed weights into their buffer, and make every parameter's state."""
        zeros = self._weights.new_zeros(max((stack.width for stack in stacks), default=0))
        for stack in stacks:
            for param, start in zip(stack.params, range(stack.start, stack.stop, stack.width), strict=True):
                self._homes[param] = _home(self._weights, start, param)
                _bring_home(param, self._homes[param])
                self._zeros[param] = _shaped(zeros, param)
                if not self._adam:
                    self.state[param]["velocity"] = _shaped(self._velocity[start:], param)
                self.state[param]["residual"] = _shaped(self._residual[start:], param)
        for param in self._params:
            keys = ["momentum_buffer"]
            if self._adam:
                self.state[param]["step"] = torch.zeros((), device=param.device, dtype=torch.float32)
                keys = ["exp_avg_sq"] if param in self._homes else ["exp_avg", "exp_avg_sq"]
            self.state[param].update({key: torch.zeros_like(param) for key in keys})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_messages"):
            raise RuntimeError("the layout is fixed: build a new DGCOptimizer with all groups")
        super().add_param_group(param_group)

    # Saving and loading.

    def state_dict(self) -> dict[str, Any]:
        """All ranks call this. Rank 0 gets the whole state, on the CPU; the others get {}.

        It is the plain optimizer's dict, with `steps`. A compressed tensor has a row for each rank
        in `residual`, and in `velocity` or `exp_avg_sq`.
        """
        _meet(self.group, "state_dict")
        whole = super().state_dict()
        for number, state in sorted(whole["state"].items()):
            whole["state"][number] = saved = {}
            for key, value in state.items():
                if "residual" in state and key in ("residual", "velocity", "exp_avg_sq"):
                    saved[key] = self._gather(value)
                elif self.rank == 0:
                    saved[key] = value.to("cpu", copy=True)
        return {} if self.rank else whole | {"steps": self.steps}

    def _gather(self, value: Tensor) -> Tensor:
        """Every rank's `value`, stacked on rank 0's CPU. They come in turn, so a device holds only one."""
        rows = []
        for source in range(self.world_size):
            dist.broadcast(row := value.clone().contiguous(), group=self.group, group_src=source)
            if self.rank == 0:
                rows.append(row.cpu())
        return torch.stack(rows or [value])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """All ranks call this, and take rank 0's dict: DGC's, or the plain optimizer's.

        At another world size every rank gets the mean residual and velocity, so nothing is lost.
        """
        _meet(self.group, "load_state_dict")
        head = None
        if self.rank == 0:
            compressed = {number for number, state in state_dict["state"].items() if "residual" in state}
            head = state_dict["param_groups"], state_dict.get("steps", 0), compressed
        groups, steps, compressed = _from_rank_0(head, self.group)
        rule, mark = ("Adam", "amsgrad") if self._adam else ("SGD", "nesterov")
        if any(mark not in settings for settings in groups):
            raise ValueError(f"this is not the state of {rule} or DGC with {rule}: load the weights alone")
        numbers = [number for settings in groups for number in settings["params"]]
        params = dict(zip(numbers, self._all_params(), strict=False))
        if any(params.get(number) not in self._homes for number in compressed):
            raise ValueError(
                "this state has unsent residuals: keep compress_ratio below 1, and do not raise dense_below"
            )
        own = self.state
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state = own
        self.steps = steps
        self._decaying = True
        for number, param in params.items():
            saved = {} if self.rank else state_dict["state"].get(number, {})
            for key, value in own.get(param, {}).items():
                self._scatter(saved.get(key, torch.zeros(())), value)

    def _scatter(self, saved: Tensor, value: Tensor) -> None:
        """Fill `value` from rank 0's `saved`: with this rank's row, or else with the mean row."""
        if saved.dim() > value.dim() and len(saved) != self.world_size:
            saved = saved.mean(0)
        for destination, row in enumerate(saved.expand(self.world_size, *value.shape)):
            row = row.to(value, copy=True).contiguous()
            dist.broadcast(row, group=self.group, group_src=0)
            if destination == self.rank:
                value.copy_(row)

    def sync_buffers(self, model: nn.Module) -> None:
        """Average the model's BatchNorm statistics. Every rank calls this."""
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                dist.all_reduce(buffer.div_(self.world_size), group=self.group)

    def close(self) -> None:
        """Remove the hooks from the parameters."""
        for hook in self._hooks:
            hook.remove()


# ------------------------------- Finding the k largest quickly -------------------------------


def select_exact(rows: Tensor, k: int) -> Tensor:
    """The positions of the k largest magnitudes in each row.

    They lie in the k blocks with the largest maxima, so only those are searched.
    """
    if 2 * k * BLOCK > rows.shape[1] or rows.shape[1] % BLOCK:
        return _largest(_magnitudes(rows), k)
    blocks = rows.view(-1, BLOCK)
    pieces = blocks.split(BLOCKS_AT_ONCE["cpu" if rows.is_cpu else "cuda"])
    maxima = torch.cat([_magnitudes(piece).amax(1) for piece in pieces]).view(len(rows), -1)
    best = _largest(maxima, k)
    first = torch.arange(0, len(blocks), maxima.shape[1], device=rows.device)[:, None]
    candidates = blocks.index_select(0, (best + first).view(-1))
    chosen = _largest(_magnitudes(candidates).view(len(rows), -1), k)
    return best.gather(1, chosen // BLOCK) * BLOCK + chosen % BLOCK


def _magnitudes(values: Tensor) -> Tensor:
    """As integers, which rank alike and are quicker to compare."""
    return values.abs().view(getattr(torch, f"int{8 * values.element_size()}"))


def _largest(rows: Tensor, k: int, fold: int = 8) -> Tensor:
    """The same idea for rows that are in cache, where a block may as well be strided."""
    if 2 * k * fold > rows.shape[1] or rows.shape[1] % fold:
        return rows.topk(k, sorted=False).indices
    columns = rows.view(len(rows), fold, -1)
    best = columns.amax(1).topk(k, sorted=False).indices
    candidates = columns.gather(2, best[:, None].expand(-1, fold, -1)).flatten(1)
    chosen = candidates.topk(k, sorted=False).indices
    return chosen // k * columns.shape[2] + best.gather(1, chosen % k)


def select_sampled(rows: Tensor, k: int, sample_ratio: float, seed: int) -> Tensor:
    """The paper's way: up to k positions a row above a threshold from a sample. -1 fills the rest."""
    magnitudes = rows.abs()
    size = rows.shape[1]
    samples = max(sample_ratio * size, 2 * size / k)
    stride = max(1, int(size / samples))
    sample = magnitudes[:, random.Random(seed).randrange(stride) :: stride]
    threshold = sample.topk(math.ceil(sample.shape[1] * k / size)).values[:, -1:]
    for _ in range(10):
        too_few = (magnitudes >= threshold).sum(1, keepdim=True) < 0.8 * k
        if not too_few.any():
            break
        threshold = torch.where(too_few, 0.8 * threshold, threshold)
    chosen = torch.full((len(rows), k), -1, device=rows.device)
    for row, above, out in zip(magnitudes, magnitudes >= threshold, chosen, strict=True):
        found = above.nonzero().view(-1)
        out[: len(found)] = found[row[found].topk(min(k, len(found)), sorted=False).indices]
    return chosen


# ------------------------------- Fused steps on flat buffers ---------------------------------


def _sgd(
    params: list[Tensor],
    grads: list[Tensor],
    states: list[dict[str, Any]],
    settings: dict[str, Any],
    scale: float = 1.0,
) -> None:
    """Torch's fused SGD step on `scale * grads`. A parameter, its gradient and its state share a layout."""
    if params:
        inverse = None if scale == 1 else torch.full((), 1 / scale, device=params[0].device)
        options = {key: settings[key] for key in ("lr", "momentum", "weight_decay", "nesterov")}
        buffers = [state["momentum_buffer"] for state in states if settings["momentum"]]
        sgd(params, grads, buffers, fused=True, grad_scale=inverse, dampening=0, maximize=False, **options)


def _adam(
    params: list[Tensor], grads: list[Tensor], states: list[dict[str, Any]], settings: dict[str, Any]
) -> None:
    """Torch's fused Adam step, likewise."""
    if params:
        means, squares, steps = (
            [state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        options = {key: settings[key] for key in ("lr", "weight_decay", "eps", "decoupled_weight_decay")}
        options["beta1"], options["beta2"] = settings["betas"]
        adam(params, grads, means, squares, [], steps, fused=True, amsgrad=False, maximize=False, **options)


def _home(flat: Tensor, start: int, param: Tensor) -> Tensor:
    """A place for the parameter in `flat`. It is a storage of its own, so that it is saved alone."""
    offset = start * flat.element_size()
    storage = flat.untyped_storage()[offset : offset + param.nbytes]
    return flat.new_empty(0).set_(storage, 0, param.shape, torch.empty_like(param, device="meta").stride())


def _bring_home(param: Tensor, home: Tensor) -> None:
    """Assigning to `param.data` moves a weight away, and so does an RNN's `flatten_parameters()`."""
    if param.data_ptr() != home.data_ptr():
        if (param.shape, param.dtype, param.device) != (home.shape, home.dtype, home.device):
            raise RuntimeError("parameters were moved, cast or resized: build a new optimizer")
        param.data = home.copy_(param.detach())


def _shaped(flat: Tensor, param: Tensor) -> Tensor:
    """A view of the start of `flat` with the parameter's shape and memory order."""
    dense = param if param.is_contiguous() else torch.empty_like(param, device="meta")
    return flat.as_strided(param.shape, dense.stride())


def _flat(tensor: Tensor, param: Tensor) -> Tensor:
    """The elements of `tensor` in the parameter's memory order."""
    if param.is_contiguous():
        return tensor.ravel()
    return tensor.permute(sorted(range(param.dim()), key=param.stride, reverse=True)).ravel()


# ------------------------------------------ Guards -------------------------------------------

NO_ANSWER = "Another rank did not answer. It may have failed, or run out of batches: all must step alike."
DRIFTED = (
    "the ranks' weights have drifted apart: give every rank the same rate (schedule it by an "
    "all-reduced loss), and the same edits of weights"
)


def _refuse_rule(optimizer_class: Callable[..., Optimizer], options: dict[str, Any]) -> None:
    if optimizer_class not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        name = getattr(optimizer_class, "__name__", optimizer_class)
        raise ValueError(f"DGC has rules for SGD, Adam and AdamW only, not {name}: use one of those")
    if "max_grad_norm" in options:
        raise ValueError("DGC never has the whole gradient: clip with local_grad_norm=")


class _Stamp(NamedTuple):
    """It changes when a tensor is replaced or edited."""

    identity: int
    version: int


def _stamp(grad: Tensor | None) -> _Stamp | None:
    return None if grad is None else _Stamp(id(grad), grad._version)


def _fingerprint(params: list[Tensor]) -> Tensor:
    """A number that changes with the weights. To be cheap, it reads only one column of each matrix."""
    device = params[0].device
    columns = [param if param.dim() < 2 else param[:, param.shape[1] // 2 :][:, :1] for param in params]
    sample = torch.cat([column.flatten().to(device) for column in columns]).real.float()
    signs = torch.arange(len(sample), device=device).cos()  # in a plain sum, changes often cancel
    return ((sample * signs).sum() / (sample.norm() + 1e-30)).view(1)


@torch.no_grad()
def _start_from_rank_0(params: list[Tensor], buffers: list[Tensor], group: dist.ProcessGroup | None) -> None:
    for param in dict.fromkeys(params):
        value = param.contiguous()
        dist.broadcast(value, group=group, group_src=0)
        param.copy_(value)
    if buffers:  # as objects, since a backend sends only some dtypes and layouts
        values = [buffer.cpu() for buffer in buffers]
        dist.broadcast_object_list(values, group=group, group_src=0)
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(value)


def _from_rank_0(value: Any, group: dist.ProcessGroup | None) -> Any:
    box = [value]
    dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]


def _meet(group: dist.ProcessGroup | None, call: str) -> None:
    """A barrier that gives up soon, and leaves the group usable when it does."""
    store = (dist.group.WORLD if group is None else group).get_group_store()  # type: ignore[union-attr]
    size = dist.get_world_size(group)
    deadline = time.monotonic() + PATIENCE
    goal = math.ceil(store.add("arrivals", 1) / size) * size
    while store.add("arrivals", 0) < goal:
        if time.monotonic() > deadline:
            store.add("arrivals", -1)
            raise RuntimeError(f"every rank must call {call}(): some had not after {PATIENCE} s")
        time.sleep(0.002)


# ---------------------------------------- The program ----------------------------------------

DENSE_BELOW = 5000  # the script's default; the class's is the paper's


def footprints(sizes: Sizes, ranks: int) -> Iterator[Footprint]:
    """For `run_all.sh --plan`: what a rank holds at its peak, and sends."""
    args, model = sizes.args, sizes.model(ranks, half=False)
    if args.optimizer == "rmsprop":
        raise ValueError("it has no rule for rmsprop")
    least = DENSE_BELOW if args.dense_below is None else args.dense_below
    lengths = [
        p.numel() for p in model.params if p.dim() > 1 and p.numel() >= least and args.compress_ratio < 1
    ]
    entries, whole = sum(lengths), model.trainable - 4 * sum(lengths)
    state = 4 * (3 * entries if args.optimizer == "sgd" else 2 * entries) + whole * max(1, sizes.states)
    state += 4 * max(lengths, default=0)  # the zero gradient

    # The most is chosen in the warm-up's first phase. An entry is several indices and values for a while.
    ratio = args.compress_ratio ** (1 if args.compress_warmup_epochs == 0 else 1 / (WARMUP_PHASES + 1))
    as_dense = ranks * ratio > 1
    in_flight = entries * (4 if as_dense else ratio * (20 + 8 * ranks))
    stack = max((length * lengths.count(length) for length in lengths), default=0)
    message = max(stack, min(entries, max(MESSAGE_ENTRIES, entries / 3)))
    choosing = max(message * ratio * (40 if as_dense else 20), stack * 4 * min(1, 2 * BLOCK * ratio))
    worst = model.worst(
        lambda complete: model.trainable if args.micro_batches > 1 else complete,
        at_step=model.trainable + whole + in_flight + choosing,
    )
    sparse = entries * args.compress_ratio * (6 if args.half_values else 8) * (ranks - 1)
    sent = min(sparse, 8 * entries * (ranks - 1) / ranks) + 2 * whole * (ranks - 1) / ranks
    if sizes.divides(ranks):
        yield sizes.Footprint(
            model.weights, worst.gradients, state, worst.activations + sizes.batch_bytes(ranks), sent
        )


def make_parser() -> Parser:
    if TYPE_CHECKING or not __package__:
        import common
    else:
        from . import common

    parser, own = common.make_parser("dgc", __doc__)
    share, epochs = common.number(float, above=0, most=1), common.number(float, least=0)
    own.add_argument("--compress-ratio", type=share, default=0.001, help="share of entries sent")
    own.add_argument("--compress-warmup-epochs", type=epochs, help="(default: --epochs / 4, at most 4)")
    own.add_argument(
        "--dense-below",
        type=common.number(int, least=0),
        help=f"smaller tensors travel whole (default: {DENSE_BELOW} elements, or the resumed run's)",
    )
    own.add_argument("--selection", choices=["exact", "sampled"], default="exact", help="of the largest")
    own.add_argument("--sample-ratio", type=share, default=0.01, help="for --selection sampled")
    own.add_argument("--half-values", action="store_true", help="send values as float16")
    own.add_argument("--no-momentum-masking", action="store_true", help="keep sent entries' velocity")
    return parser


def main(argv: list[str] | None = None) -> None:
    if TYPE_CHECKING or not __package__:
        import common
    else:
        from . import common

    with common.open_job("dgc", make_parser(), argv) as job:
        args = job.args
        model = job.build_model()
        warmup = args.compress_warmup_epochs
        warmup = min(4, args.epochs / 4) if warmup is None else warmup
        dense_below = args.dense_below
        if dense_below is None:
            dense_below = job.saved_layout.get("dense_below", 0 if job.resumed == "dgc" else DENSE_BELOW)
        optimizer = DGCOptimizer(
            job.param_groups(model),
            job.optimizer_class,
            model=model,
            local_grad_norm=args.clip_grad and args.clip_grad * math.sqrt(job.world_size),
            compress_ratio=args.compress_ratio,
            warmup_steps=round(warmup * job.steps_per_epoch),
            selection=args.selection,
            sample_ratio=args.sample_ratio,
            momentum_masking=not args.no_momentum_masking,
            half_values=args.half_values,
            dense_below=dense_below,
            **job.optimizer_options,
        )
        job.start(model, optimizer, layout={"dense_below": dense_below} if dense_below else {})

        for batch in job.batches():
            optimizer.zero_grad()
            for micro_batch in job.split(batch):
                with nullcontext() if micro_batch.last else optimizer.no_sync():
                    job.scaled_loss(model, micro_batch).backward()
            optimizer.step()
            job.end_step()
        warming = args.compress_ratio < 1 and 0 < optimizer.steps <= optimizer.warmup_steps
        if warming:
            job.notes.append(
                "The run ended inside DGC's warm-up, so its speed and traffic are not the steady "
                "state: pass --compress-warmup-epochs 0 to measure that."
            )
        job.finish(ended_in_warmup=warming)


if __name__ == "__main__":
    main()
