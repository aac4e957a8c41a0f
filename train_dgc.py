"""Deep Gradient Compression: data parallel that sends only the largest 0.1% of each update.

What a rank does not send it keeps in a residual, where it grows until it is large enough.
Momentum is applied before the choice, so a late update still carries its own momentum.

    gradient --> velocity = momentum * velocity + gradient
                 residual += velocity --> the k largest --> all-gather --> weights -= lr * mean
                                          cleared in residual and velocity

Biases and normalisation weights are few, and are averaged densely. The class adds weight decay,
which has a separate momentum buffer and is not sent. With S bytes of weights on W ranks, it
keeps the weights, the gradients and 3S of state (the velocity, the residual and that momentum), and
sends about 2S(W-1) * ratio bytes a step.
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
from torch._utils import _unflatten_dense_tensors
from torch.optim.adam import adam
from torch.optim.optimizer import Optimizer, ParamsT
from torch.optim.sgd import sgd

if TYPE_CHECKING:
    from fourways.flags import Parser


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
            if param.dim() < 2 or compress_ratio == 1:  # an uncompressed tensor needs no residual or masking
                update = velocity / world_size
                dist.all_reduce(update)  # G = the ranks' mean u, which is momentum SGD
            else:
                residual += velocity  # v = v + u: "momentum correction" saves up u, not g
                k = math.ceil(round(param.numel() * compress_ratio, 9))  # k = ceil(n * ratio)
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


# ------------------------ The program, which needs common.py and fourways/ ------------------------


DENSE_BELOW = 5000  # the script's default; the class's is 0, as in the paper


def make_parser() -> Parser:
    from fourways import flags  # imported here, so that this file alone needs only torch

    parser, own = flags.make_parser("dgc", __doc__)
    fraction, epochs = flags.number(float, above=0, most=1), flags.number(float, least=0)
    own.add_argument(
        "--compress-ratio", type=fraction, default=0.001, help="fraction of the entries that is sent"
    )
    own.add_argument("--compress-warmup-epochs", type=epochs, help="(default: --epochs / 4, at most 4)")
    own.add_argument(
        "--dense-below",
        type=flags.number(int, least=0),
        help=f"smaller tensors are not compressed (default: {DENSE_BELOW} elements, or the resumed run's)",
    )
    own.add_argument(
        "--selection", choices=["exact", "sampled"], default="exact", help="how to find the top k"
    )
    own.add_argument("--sample-ratio", type=fraction, default=0.01, help="for --selection sampled")
    own.add_argument("--half-values", action="store_true", help="send values as float16")
    own.add_argument("--no-momentum-masking", action="store_true", help="keep sent entries' velocity")
    return parser


def main(argv: list[str] | None = None) -> None:
    if TYPE_CHECKING or not __package__:
        import common
    else:  # as pip installs it
        from . import common

    with common.open_job("dgc", make_parser(), argv) as job:
        args = job.args
        model = job.build_model()
        warmup = args.compress_warmup_epochs
        warmup = min(4, args.epochs / 4) if warmup is None else warmup
        dense_below = args.dense_below
        if dense_below is None:
            # A resumed run keeps its value. A checkpoint leaves `dense_below` out if it was 0.
            dense_below = job.saved_layout.get("dense_below", 0 if job.resumed == "dgc" else DENSE_BELOW)
        # For --clip-grad C, the paper clips g / W at C / √W. We do not divide g by W, so our bound is C √W.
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


# ------------------------------------------ The class -------------------------------------------


BLOCK = 64  # entries; `select_exact` looks first at the maximum of each such run
BLOCKS_AT_ONCE = {"cpu": 1 << 12, "cuda": 1 << 18}  # few enough for their magnitudes to stay in cache
# A sparse message covers about this many weights, or a third of them all if that is more.
MESSAGE_ENTRIES = 1 << 22
WARMUP_PHASES = 4
PATIENCE = 30.0  # seconds that state_dict() and load_state_dict() wait for the other ranks
DRIFT = 1e-5  # the replicas' fingerprints may differ by this much, to allow for rounding
LARGEST_HALF = torch.finfo(torch.float16).max


class Stack(NamedTuple):
    """Compressed tensors of one size. They are the rows of a matrix, so one call selects from all of them."""

    group: int  # an index into `param_groups`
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
    - The rest of the paper: a ratio that falls to `compress_ratio` in four phases over
      `warmup_steps`, local clipping, Nesterov's momentum and weight decay. Keywords that are not
      named here are those of `optimizer_class`.
    - Beyond the paper: Adam (`_accumulate_adam`), and tensors with fewer elements than
      `dense_below` are not compressed, as one or two entries a step would starve them.

    At `compress_ratio=1` the result equals single-process training if the loss is a sum over samples or
    tokens divided by their count, and the layers treat each sample independently. BatchNorm, a contrastive
    loss or a router's balancing loss sees only one rank's slice.

    Every rank builds it, runs backward and steps. The constructor broadcasts `params` from rank 0. Given
    the model, as `params` or as `model`, it broadcasts all of the model's parameters and buffers.

    `param.grad` is never averaged. Do not edit it before `step`, or rely on it afterwards. `step` divides
    it by the attribute `loss_scale`, and then clips it to `local_grad_norm`. With clipping on,
    `grad_norm` is the norm before clipping. If any rank's gradient is not finite, `step` updates nothing
    and sets `step_skipped`.
    """

    _step_supports_amp_scaling = True  # so that GradScaler reaches step(), which refuses it
    _empty_like: Any = torch.empty_like  # for `state_dict()`; a caller may set one that is backed by a file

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
        if optimizer_class not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
            raise ValueError(f"DGC has rules for SGD, Adam and AdamW only, not {optimizer_class}")
        if "max_grad_norm" in options:
            raise ValueError("DGC never has the whole gradient: clip with local_grad_norm=")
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
        # Each wait runs inside `timer("wait")`, for a loop that wants to time it.
        self.timer: Callable[[str], AbstractContextManager[Any]] = nullcontext

        self._is_adam = optimizer_class is not torch.optim.SGD
        self._params = [param for param in self._all_params() if param.requires_grad]
        self._check_arguments()
        model = nn.Module() if model is None else model
        _broadcast_from_rank_0([*self._all_params(), *model.parameters()], [*model.buffers()], group)
        stacks = self._make_stacks()
        size = stacks[-1].stop if stacks else 0
        weights_per_message = max(MESSAGE_ENTRIES, size // 3 + 1)
        self._stacks_by_message = [
            list(part) for _, part in itertools.groupby(stacks, lambda s: s.start // weights_per_message)
        ]
        # The buffers end with a dummy entry. Sampled selection pads its k indices with the dummy's.
        self._weights = self._params[0].new_zeros(size + 1)
        self._velocity = self._weights.new_zeros(0 if self._is_adam else size + 1)
        self._residual = torch.zeros_like(self._weights)
        self._flat_views: dict[Tensor, Tensor] = {}  # each compressed parameter's place in `_weights`
        self._zeros: dict[Tensor, Tensor] = {}  # and a zero gradient for it, all views of one tensor
        self._lay_out(stacks)
        # For the fingerprint. Views of the flat buffer follow the weights, so they are made only once.
        self._sampled_weights = [_middle_column(p.data) if p in self._flat_views else p for p in self._params]
        self._has_decayed = False  # whether weight decay has ever been on; its momentum outlasts it
        self._grad_versions: dict[Tensor, object] = {}  # `_version_of` each gradient, as backward left it
        owner = weakref.ref(self)  # the hooks must not keep a dropped optimizer alive

        def hook(param: Tensor) -> None:
            if optimizer := owner():
                optimizer._grad_versions[param] = _version_of(param.grad)

        self._hooks = [param.register_post_accumulate_grad_hook(hook) for param in self._params]

    # One step, in running order.

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._grad_versions = {}
        super().zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._check_before_step()
        self._grad_versions = {}
        for param, view in self._flat_views.items():
            _rebind_to_flat(param, view)
        norm, self.step_skipped, used = self._all_reduce_step_info()
        scale = 1 / self.loss_scale
        if self.local_grad_norm is not None:
            self.grad_norm = norm
            scale *= min(1.0, self.local_grad_norm / (norm + 1e-6))
        if self.step_skipped:
            return loss

        accumulate = self._accumulate_adam if self._is_adam else self._accumulate
        # Each send returns its work, and the function that applies what arrives to the weights.
        in_flight = [self._send_uncompressed(used, scale)]
        for stacks in self._stacks_by_message:
            chosen = []
            for stack in stacks:
                if params := [param for param in stack.params if param in used]:
                    accumulate(self.param_groups[stack.group], params, scale)
                chosen.append(self._select(stack, used))
            if any(map(len, chosen)):
                in_flight.append(self._send_sparse(stacks, chosen))
        self._decay(used)
        for work, apply in filter(None, in_flight):
            with self.timer("wait"):
                work.wait()
            apply()
        torch.autograd.graph.increment_version(self._params)
        self.steps += 1
        return loss

    def _all_reduce_step_info(self) -> tuple[float, bool, set[Tensor]]:
        """This rank's norm, whether any rank's overflowed, and the parameters that any rank used."""
        grads = [param.grad for param in self._params if param.grad is not None]
        norm = torch.stack(torch._foreach_norm(grads or [self._weights.new_zeros(1)])).norm().view(1)
        fingerprint = _fingerprint(self._sampled_weights)
        used = torch.tensor([param.grad is not None for param in self._params])
        # MAX turns a flag into "on any rank", and (f, -f) into the highest f and minus the lowest.
        step_info = torch.cat(
            [~norm.isfinite(), fingerprint, -fingerprint, used.to(norm.device, non_blocking=True)]
        )
        with self.timer("wait"):  # the only wait for the device, under exact selection
            self._all_reduce(step_info, dist.ReduceOp.MAX).wait()
            own_norm, overflow, highest_fingerprint, minus_lowest, *used_anywhere = torch.cat(
                [norm, step_info]
            ).tolist()
        if highest_fingerprint + minus_lowest > DRIFT:
            raise RuntimeError(DRIFTED)
        return (
            own_norm / self.loss_scale,
            bool(overflow),
            set(itertools.compress(self._params, used_anywhere)),
        )

    def _all_reduce(self, tensor: Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> dist.Work:
        self.bytes_sent += 2 * tensor.nbytes * (self.world_size - 1) / self.world_size
        return dist.all_reduce(tensor, op, group=self.group, async_op=True)

    def _send_uncompressed(self, used: set[Tensor], scale: float) -> tuple[dist.Work, Callable] | None:
        """Start to average the uncompressed gradients."""
        params = [p for p in self._params if p in used and p not in self._flat_views and p.numel()]
        if not params:  # an empty message can hang gloo
            return None
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in params])
        work = self._all_reduce(flat.mul_(scale / self.world_size))

        def apply() -> None:
            means = map(_laid_out_like, _unflatten_dense_tensors(flat, params), params)
            self._stock_step(dict(zip(params, means, strict=True)))

        return work, apply

    def _accumulate(self, settings: dict[str, Any], params: list[Tensor], scale: float) -> None:
        """u = momentum * u + g, then v = v + u. Fused SGD does both, with v as the weight and lr = -1."""
        residuals = [self.state[param]["residual"] for param in params]
        velocities = [{"momentum_buffer": self.state[param]["velocity"]} for param in params]
        settings = settings | {"lr": -1.0, "weight_decay": 0.0}
        _fused_sgd(residuals, list(map(self._gradient, params)), velocities, settings, scale)

    def _gradient(self, param: Tensor) -> Tensor:
        """A compressed parameter's gradient, or zeros."""
        return self._zeros[param] if param.grad is None else _laid_out_like(param.grad, param)

    @property
    def ratio(self) -> float:
        """The fraction of the entries that the next step sends."""
        if self.steps >= self.warmup_steps:
            return self.compress_ratio
        phase = self.steps * WARMUP_PHASES // self.warmup_steps
        return self.compress_ratio ** ((phase + 1) / (WARMUP_PHASES + 1))

    def _select(self, stack: Stack, used: set[Tensor]) -> Tensor:
        """I: the flat indices of the k largest |v| in each of a stack's tensors."""
        size = stack.params[0].numel()
        k = max(1, math.ceil(round(size * self.ratio, 9)))  # 100 * 0.07 is just above 7 in floats
        rows = self._residual[stack.start : stack.stop].view(-1, stack.width)
        starts = torch.arange(stack.start, stack.stop, stack.width, device=rows.device)[:, None]
        if self.selection == "exact":
            chosen = select_exact(rows, k) + starts
        else:
            chosen = select_sampled(rows[:, :size], k, self.sample_ratio, self.steps)
            chosen = torch.where(chosen < 0, len(self._residual) - 1, chosen + starts)
        sending = [row for row, param in zip(chosen, stack.params, strict=True) if param in used]
        return torch.cat([chosen.new_empty(0), *sending])

    def _send_sparse(self, stacks: list[Stack], chosen: list[Tensor]) -> tuple[dist.Work, Callable]:
        """Take v[I] out, and start to send it."""
        indices = torch.cat(chosen)
        unrounded = self._residual[indices]
        values = unrounded.clamp(-LARGEST_HALF, LARGEST_HALF).half() if self.half_values else unrounded
        self._residual[indices] = unrounded - values  # v[I] = 0, or the rounding error
        if self.momentum_masking and not self._is_adam:
            self._velocity.index_fill_(0, indices, 0)  # u[I] = 0

        positions = indices.int() if len(self._weights) < 2**31 else indices  # 4 bytes each, if they fit
        step_sizes = [-self.param_groups[stack.group]["lr"] / self.world_size for stack in stacks]
        span = self._weights[stacks[0].start : stacks[-1].stop]
        if self.world_size * (positions.nbytes + values.nbytes) > 2 * span.nbytes:  # dense would send less
            return self._send_as_dense(stacks, step_sizes, indices, values)
        payload = torch.cat([positions.view(torch.uint8), values.view(torch.uint8)])
        payloads = [torch.empty_like(payload) for _ in range(self.world_size)]
        work = dist.all_gather(payloads, payload, group=self.group, async_op=True)
        self.bytes_sent += payload.nbytes * (self.world_size - 1)
        entry_step_sizes = torch.cat(
            [unrounded.new_ones(len(c)) * size for c, size in zip(chosen, step_sizes, strict=True)]
        )

        def apply() -> None:
            for received in payloads:  # rank by rank, so that a GPU rounds alike on all replicas
                their_indices = received[: positions.nbytes].view(positions.dtype)
                their_values = received[positions.nbytes :].clone().view(values.dtype)  # aligned by the copy
                # w[I] = w[I] - lr * v[I] / W
                self._weights.index_add_(0, their_indices, their_values * entry_step_sizes)

        return work, apply

    def _decay(self, used: set[Tensor]) -> None:
        """SGD's and AdamW's decay of the compressed tensors is the same on all ranks, so it is not sent."""
        zero_grads = {param: zeros for param, zeros in self._zeros.items() if param in used}
        for settings in self.param_groups:
            self._has_decayed |= bool(settings["weight_decay"])
            params = [param for param in settings["params"] if param in zero_grads]
            if params and settings.get("decoupled_weight_decay") and self._has_decayed:  # AdamW
                torch._foreach_mul_(params, 1 - settings["lr"] * settings["weight_decay"])
        if self._has_decayed and not self._is_adam:
            self._stock_step(zero_grads)  # with zero gradients, SGD applies only the decay and its momentum

    def _stock_step(self, grads: dict[Tensor, Tensor]) -> None:
        """What the stock optimizer would do with these gradients."""
        for settings in self.param_groups:
            params = [param for param in settings["params"] if param in grads]
            states = [self.state[param] for param in params]
            (_fused_adam if self._is_adam else _fused_sgd)(
                params, [grads[param] for param in params], states, settings
            )

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """This does nothing, as only `step()` communicates. It lets a loop switch between strategies."""
        yield

    # With Adam.

    def _accumulate_adam(self, settings: dict[str, Any], params: list[Tensor], scale: float) -> None:
        """s = β2 * s + (1 - β2) * g² / W, then v = v + g / (√s + ε), with Adam's bias correction of s.

        So each rank saves up its own Adam update. If the ranks' gradients are mostly independent noise,
        g² / W estimates the square of their mean. There is no first moment: v already sums g over the
        steps between two sends, and a second delay on top of that one trains worse.
        """
        sqrt_world_size = math.sqrt(self.world_size)
        # That is torch's Adam step on v, with β1 = 0 and g / √W as the gradient. The rate undoes that √W.
        residual_settings = {
            "lr": -sqrt_world_size,
            "betas": (0.0, settings["betas"][1]),
            "weight_decay": 0.0,
        }
        grads = list(torch._foreach_mul(list(map(self._gradient, params)), scale / sqrt_world_size))
        if settings["weight_decay"] and not settings["decoupled_weight_decay"]:
            torch._foreach_add_(grads, params, alpha=settings["weight_decay"] / sqrt_world_size)
        # With β1 = 0, the first moment is the gradient.
        states = [self.state[param] | {"exp_avg": grad} for param, grad in zip(params, grads, strict=True)]
        _fused_adam([state["residual"] for state in states], grads, states, settings | residual_settings)

    # Fast paths.

    def _send_as_dense(
        self, stacks: list[Stack], step_sizes: list[float], indices: Tensor, values: Tensor
    ) -> tuple[dist.Work, Callable]:
        """The same sum by an all-reduce, which is cheaper early in the warm-up or on many ranks."""
        start, stop = stacks[0].start, stacks[-1].stop
        total = self._weights.new_zeros(stop - start + 1)
        total[indices.clamp(max=stop) - start] = values.to(total.dtype)  # the dummy index lands at the end
        work = self._all_reduce(total)

        def apply() -> None:
            for stack, step_size in zip(stacks, step_sizes, strict=True):
                update = total[stack.start - start : stack.stop - start]
                self._weights[stack.start : stack.stop].add_(update, alpha=step_size)

        return work, apply

    # Guards.

    def _check_arguments(self) -> None:
        if not (0 < self.compress_ratio <= 1 and 0 < self.sample_ratio <= 1):
            raise ValueError("compress_ratio and sample_ratio must be above 0 and at most 1")
        if self.selection not in ("exact", "sampled"):
            raise ValueError(f"selection must be 'exact' or 'sampled', not {self.selection!r}")
        kinds = {(param.dtype, param.device) for param in self._params}
        if len(kinds) != 1 or self._params[0].dtype not in (torch.float32, torch.float64):
            raise ValueError(
                f"give DGCOptimizer trainable float32 parameters on one device, not the dtypes {kinds}: "
                "call model.float(), and compute in half precision under autocast"
            )
        for key in "dampening", "maximize", "amsgrad":
            if any(settings.get(key) for settings in self.param_groups):
                raise ValueError(f"DGC's equations have no {key}: leave it out")

    def _check_before_step(self) -> None:
        if hasattr(self, "found_inf"):  # GradScaler sets it
            raise RuntimeError("GradScaler sees one rank only: set optimizer.loss_scale instead")
        if any(
            p.grad is not None and _version_of(p.grad) != version
            for p, version in self._grad_versions.items()
        ):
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
        least = math.inf if self.compress_ratio == 1 else max(1, self.dense_below)  # elements
        start = 0
        for number, settings in enumerate(self.param_groups):
            params = [p for p in settings["params"] if p.requires_grad and p.dim() > 1 and p.numel() >= least]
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
                self._flat_views[param] = _view_in_flat(self._weights, start, param)
                _rebind_to_flat(param, self._flat_views[param])
                self._zeros[param] = _view_like(zeros, param)
                if not self._is_adam:
                    self.state[param]["velocity"] = _view_like(self._velocity[start:], param)
                self.state[param]["residual"] = _view_like(self._residual[start:], param)
        for param in self._params:
            keys = ["momentum_buffer"]  # for a compressed tensor, it is the momentum of weight decay alone
            if self._is_adam:
                self.state[param]["step"] = torch.zeros((), device=param.device, dtype=torch.float32)
                keys = ["exp_avg_sq"] if param in self._flat_views else ["exp_avg", "exp_avg_sq"]
            self.state[param].update({key: torch.zeros_like(param) for key in keys})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_stacks_by_message"):
            raise RuntimeError("the layout is fixed: build a new DGCOptimizer with all groups")
        super().add_param_group(param_group)

    # Saving and loading.

    def state_dict(self) -> dict[str, Any]:
        """All ranks call this. Rank 0 gets the whole state, on the CPU; the others get {}.

        It is the stock optimizer's dict, with `steps`. A compressed tensor has a row for each rank
        in `residual`, and in `velocity` or `exp_avg_sq`.
        """
        _barrier_with_timeout(self.group, "state_dict")
        whole = super().state_dict()
        for number, state in sorted(whole["state"].items()):
            whole["state"][number] = saved = {}
            for key, value in state.items():
                if "residual" in state and key in ("residual", "velocity", "exp_avg_sq"):
                    saved[key] = self._gather(value)
                elif self.rank == 0:
                    saved[key] = self._empty_like(value, device="cpu").copy_(value)
        return {} if self.rank else whole | {"steps": self.steps}

    def _gather(self, value: Tensor) -> Tensor:
        """Every rank's `value`, stacked on rank 0's CPU. They come in turn, so a device holds only one."""
        rows = self._empty_like(
            value.expand(self.world_size, *value.shape), device="meta" if self.rank else "cpu"
        )
        for source in range(self.world_size):
            row = value.clone().contiguous() if source else value
            if source:
                dist.broadcast(row, group=self.group, group_src=source)
            rows[source] = row
        return rows

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """All ranks call this, and take rank 0's dict: DGC's, or the stock optimizer's.

        At another world size every rank gets the mean residual and velocity, so nothing is lost.
        """
        _barrier_with_timeout(self.group, "load_state_dict")
        saved: Any = {"state": {}} if self.rank else state_dict
        states = saved["state"]
        head: list[Any] = [
            saved.get("param_groups"),
            saved.get("steps", 0),
            {n for n in states if "residual" in states[n]},
        ]
        dist.broadcast_object_list(head, group=self.group, group_src=0)
        groups, steps, compressed = head
        numbers = [number for settings in groups for number in settings["params"]]
        params = dict(zip(numbers, self._all_params(), strict=False))
        if any(params.get(number) not in self._flat_views for number in compressed):
            raise ValueError(
                "this state has unsent residuals: keep compress_ratio below 1, and do not raise dense_below"
            )
        own = self.state  # it holds views of the flat buffers, which torch's loading would replace
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state = own
        self._check_arguments()
        self.steps = steps
        self._has_decayed = True  # the loaded momentum of weight decay may not be zero
        for number, param in params.items():
            for key, value in own.get(param, {}).items():
                # Missing state becomes 0. The other ranks have none, and pass only that placeholder.
                self._scatter(states.get(number, {}).get(key, torch.zeros(())), value)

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
        return _top_k(rows.abs(), k)
    blocks = rows.view(-1, BLOCK)
    pieces = blocks.split(BLOCKS_AT_ONCE["cpu" if rows.is_cpu else "cuda"])
    maxima = torch.cat([piece.abs().amax(1) for piece in pieces]).view(len(rows), -1)
    best = _top_k(maxima, k)
    first_of_row = torch.arange(0, len(blocks), maxima.shape[1], device=rows.device)[:, None]
    candidates = blocks.index_select(0, (best + first_of_row).view(-1))
    chosen = _top_k(candidates.abs().view(len(rows), -1), k)
    return best.gather(1, chosen // BLOCK) * BLOCK + chosen % BLOCK


def _top_k(rows: Tensor, k: int, block_size: int = 8) -> Tensor:
    """`topk`'s indices, pruned by block maxima too. Here a block's entries are spread evenly over the row."""
    if 2 * k * block_size > rows.shape[1] or rows.shape[1] % block_size:
        return rows.topk(k, sorted=False).indices
    columns = rows.view(len(rows), block_size, -1)
    best = columns.amax(1).topk(k, sorted=False).indices
    candidates = columns.gather(2, best[:, None].expand(-1, block_size, -1)).flatten(1)
    chosen = candidates.topk(k, sorted=False).indices
    # `chosen` indexes a grid of block_size x k candidates. Map it back to the whole row.
    return chosen // k * columns.shape[2] + best.gather(1, chosen % k)


def select_sampled(rows: Tensor, k: int, sample_ratio: float, seed: int) -> Tensor:
    """The paper's way: up to k positions a row above a threshold from a sample. -1 fills the rest."""
    magnitudes = rows.abs()
    size = rows.shape[1]
    samples = max(sample_ratio * size, 2 * size / k)  # enough to expect two of the k largest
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


def _fused_sgd(
    params: list[Tensor],
    grads: list[Tensor],
    states: list[dict[str, Any]],
    settings: dict[str, Any],
    scale: float = 1.0,
) -> None:
    """Torch's fused SGD step on `scale * grads`. A parameter, its gradient and its state share a layout."""
    if params:
        divisor = None if scale == 1 else torch.full((), 1 / scale, device=params[0].device)
        options = {key: settings[key] for key in ("lr", "momentum", "weight_decay", "nesterov")}
        buffers = [state["momentum_buffer"] for state in states if settings["momentum"]]
        sgd(params, grads, buffers, fused=True, grad_scale=divisor, dampening=0, maximize=False, **options)


def _fused_adam(
    params: list[Tensor], grads: list[Tensor], states: list[dict[str, Any]], settings: dict[str, Any]
) -> None:
    """Torch's fused Adam step."""
    if params:
        means, squares, steps = (
            [state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        options = {key: settings[key] for key in ("lr", "weight_decay", "eps", "decoupled_weight_decay")}
        options["beta1"], options["beta2"] = settings["betas"]
        adam(params, grads, means, squares, [], steps, fused=True, amsgrad=False, maximize=False, **options)


def _view_in_flat(flat: Tensor, start: int, param: Tensor) -> Tensor:
    """The parameter's place in `flat`, with a storage of its own so that `torch.save` saves it alone."""
    offset = start * flat.element_size()
    storage = flat.untyped_storage()[offset : offset + param.nbytes]
    return flat.new_empty(0).set_(storage, 0, param.shape, torch.empty_like(param, device="meta").stride())


def _rebind_to_flat(param: Tensor, view: Tensor) -> None:
    """Move the parameter into `view`, if it is not there. Assigning to `param.data` moves it out."""
    if param.data_ptr() != view.data_ptr():
        if (param.shape, param.dtype, param.device) != (view.shape, view.dtype, view.device):
            raise RuntimeError("parameters were moved, cast or resized: build a new optimizer")
        param.data = view.copy_(param.detach())


def _view_like(flat: Tensor, param: Tensor) -> Tensor:
    """A view of the start of `flat` with the shape and memory order of a parameter in the flat buffer."""
    return flat.as_strided(param.shape, param.stride())


def _laid_out_like(tensor: Tensor, param: Tensor) -> Tensor:
    """`tensor` in the parameter's memory order, which fused steps rely on."""
    return tensor if tensor.stride() == param.stride() else torch.empty_like(param).copy_(tensor)


# ------------------------------------------ Guards -------------------------------------------

DRIFTED = (
    "the ranks' weights have drifted apart: give every rank the same learning rate (schedule "
    "it by an all-reduced loss), and the same edits of weights"
)


def _version_of(grad: Tensor | None) -> tuple[int, int] | None:
    """This changes when a gradient is replaced, or edited in place."""
    return None if grad is None else (id(grad), grad._version)


def _fingerprint(params: list[Tensor]) -> Tensor:
    """A checksum of the weights, apart from their scale. To be cheap, it reads one column of each tensor."""
    sample = torch.cat(list(map(_middle_column, params)))
    projection = torch.arange(len(sample), device=sample.device).cos()  # changes often cancel in a plain sum
    return ((sample * projection).sum() / (sample.norm() + 1e-30)).view(1)


def _middle_column(param: Tensor) -> Tensor:
    while param.dim() > 1 and param.numel():
        param = param.select(1, param.shape[1] // 2)
    return param.flatten()


@torch.no_grad()
def _broadcast_from_rank_0(
    params: list[Tensor], buffers: list[Tensor], group: dist.ProcessGroup | None
) -> None:
    for param in dict.fromkeys(params):
        value = param.contiguous()
        dist.broadcast(value, group=group, group_src=0)
        param.copy_(value)
    if buffers:  # pickled, because a backend cannot send every dtype and layout
        values = [buffer.cpu() for buffer in buffers]
        dist.broadcast_object_list(values, group=group, group_src=0)
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(value)


def _barrier_with_timeout(group: dist.ProcessGroup | None, call: str) -> None:
    """Raise if only some ranks make `call`. Unlike a collective's timeout, this leaves the group usable."""
    store = (dist.group.WORLD if group is None else group).get_group_store()  # type: ignore[union-attr]
    size = dist.get_world_size(group)
    deadline = time.monotonic() + PATIENCE
    goal = math.ceil(store.add("arrivals", 1) / size) * size  # the count goes on from call to call
    while store.add("arrivals", 0) < goal:
        if time.monotonic() > deadline:
            store.add("arrivals", -1)
            raise RuntimeError(f"every rank must call {call}(): some had not after {PATIENCE} s")
        time.sleep(0.002)


if __name__ == "__main__":
    main()
