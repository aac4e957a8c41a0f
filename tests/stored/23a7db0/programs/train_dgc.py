"""Deep Gradient Compression: data parallel that sends only the largest entries of each update.

What a rank does not send it keeps in a residual, where it grows until it is large enough.
Momentum is applied before the choice, so a late update still carries its own momentum.

    gradient --> velocity = momentum * velocity + gradient
                 residual += velocity --> the k largest --> all-gather --> weights -= lr * mean
                                          0.1% to 3%, which are cleared in the residual

Biases, normalisation weights and other small tensors are averaged densely. With SGD the class adds weight
decay, which has a separate momentum buffer and is not sent. With S bytes of weights on W ranks, it keeps
the weights, the gradients and 3S of state (the velocity, the residual and that momentum), or 2S with Adam.
It sends about 2S(W-1) * ratio bytes a step.
Paper: Lin et al., arXiv 1712.01887. The class also takes Adam and AdamW, which the paper does not.

    torchrun --nproc_per_node=2 train_dgc.py      # with common.py and fourways/ beside it

The class needs only torch 2.11 or later. In your own loop, after `dist.init_process_group()`:

    from train_dgc import DGCOptimizer

    optimizer = DGCOptimizer(model.parameters(), lr=0.1, momentum=0.9)
    for inputs, targets in batches:  # this rank's slice of each batch
        optimizer.zero_grad()
        loss_fn(model(inputs), targets).backward()
        optimizer.step()
"""

from __future__ import annotations

import argparse
import itertools
import math
import random
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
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
    """The paper's algorithm. Every rank calls it, with its own equal slice of each batch.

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


def make_parser() -> Parser:
    from fourways import flags  # imported here, so that this file alone needs only torch

    parser, own = flags.make_parser("dgc", __doc__)
    fraction, epochs = flags.number(float, above=0, most=1), flags.number(float, least=0)
    own.add_argument(
        "--compress-ratio",
        type=fraction,
        help="fraction that is sent (default: 10 / steps, from 0.001 to 0.028, or to 0.02 for Adam)",
    )
    own.add_argument("--compress-warmup-epochs", type=epochs, help="in which the ratio falls (default: 0)")
    own.add_argument(
        "--dense-below",
        type=flags.number(int, least=0),
        help="smaller tensors are sent whole (default: 2000)",
    )
    own.add_argument(
        "--selection", choices=["exact", "sampled"], default="exact", help="how to find the top k"
    )
    own.add_argument("--sample-ratio", type=fraction, default=0.01, help="for --selection sampled")
    own.add_argument("--half-values", action="store_true", help="send values as float16")
    own.add_argument(
        "--momentum-masking",
        action=argparse.BooleanOptionalAction,
        help="clear sent entries' velocity (default: no)",
    )
    return parser


def main(argv: list[str] | None = None) -> None:
    if TYPE_CHECKING or not __package__:
        import common
    else:  # as pip installs it
        from . import common

    with common.open_job("dgc", make_parser(), argv) as job:
        args = job.args
        model = job.build_model()
        fill_defaults(args, args.epochs * job.steps_per_epoch)
        # For --clip-grad C, the paper clips g / W at C / √W. We do not divide g by W, so our bound is C √W.
        optimizer = DGCOptimizer(
            job.param_groups(model),
            job.optimizer_class,
            model=model,
            local_grad_norm=args.clip_grad and args.clip_grad * math.sqrt(job.world_size),
            compress_ratio=args.compress_ratio,
            warmup_steps=round((args.compress_warmup_epochs or 0) * job.steps_per_epoch),
            selection=args.selection,
            sample_ratio=args.sample_ratio,
            momentum_masking=args.momentum_masking,
            half_values=args.half_values,
            dense_below=args.dense_below,
            **job.optimizer_options,
        )
        job.start(model, optimizer, layout={"dense_below": args.dense_below} if args.dense_below else {})
        if optimizer.dense_below < args.dense_below:
            raise ValueError("smaller tensors have unsent residuals: do not raise --dense-below on a resume")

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


def fill_defaults(args: argparse.Namespace, steps: int) -> None:
    """For the flags that were not given, and that no resumed run has handed down."""
    if args.sample_ratio != 0.01 and args.selection == "exact":
        raise ValueError("--sample-ratio needs --selection sampled")
    most = MOST_RATIO["sgd" if args.optimizer == "sgd" else "adam"]
    args.compress_ratio = args.compress_ratio or min(max(SENDS / steps, LEAST_RATIO), most)
    args.dense_below = DENSE_BELOW if args.dense_below is None else args.dense_below


# ------------------------------------------ The class -------------------------------------------


# Our defaults depart from the paper's, which are for runs of 100,000 steps. In a shorter run its ratio of
# 0.001 keeps a weight waiting too long, above all in a small tensor. At a higher ratio, masking throws most
# of the momentum away, and a warm-up is not needed. So both are off.
SENDS = 10  # the script's ratio lets each weight be sent about this many times in the run
LEAST_RATIO = 0.001
MOST_RATIO = {"sgd": 0.028, "adam": 0.02}  # the class takes these, as it cannot know the run's length
DENSE_BELOW = 2000

LINES = 8  # into which `select_exact` folds a tensor
BLOCK = LINES**2  # entries; a tensor is padded to a multiple, so that it can be folded twice
BUCKET_ENTRIES = 1 << 22  # a bucket has about this many weights, or a third of them all if that is more
WARMUP_PHASES = 4
PATIENCE = timedelta(seconds=30)  # how long state_dict() and load_state_dict() wait for the other ranks
DRIFT = 1e-5  # the replicas' fingerprints may differ by this much, to allow for rounding
LARGEST_HALF = torch.finfo(torch.float16).max


class DGCOptimizer(Optimizer):
    """Momentum SGD, Adam or AdamW that sends `compress_ratio` of each large matrix or kernel.

    It is `plain_loop` with these changes:

    - Buckets. A `Bucket` has many tensors' weights, velocities and residuals in three flat tensors, so
      one index names an entry of any of them. It sends one message, and updates only the entries sent.
    - `select_exact` finds the same k entries without sorting through the whole tensor.
    - Overlap. Each message travels while the next is chosen.
    - The rest of the paper: local clipping, Nesterov's momentum, weight decay, and a ratio that falls to
      `compress_ratio` in four phases over `warmup_steps`. Keywords that are not named here are those of
      `optimizer_class`.
    - Adam, which is beyond the paper. Its compressed tensors have no first moment and no masking.
    - Other defaults, and tensors of fewer than `dense_below` entries are sent whole. For the
      paper's, pass `compress_ratio=0.001, momentum_masking=True, dense_below=0` and `warmup_steps`.

    Compression changes the result. With `compress_ratio=1` and no clipping, this holds:

    Training matches one process on the whole batch if the loss is a sum over samples or tokens divided by
    their count, the layers treat each sample on its own, and the optimizer treats each tensor on its own.
    What couples samples (BatchNorm, a contrastive loss) or changes in forward (spectral norm) sees only
    this rank's slice, as under any gradient accumulation.
    The ranks' gradients are averaged, as in torch's DDP. If their counts differ, weight each loss yourself.

    Every rank builds it, runs backward and steps. The constructor broadcasts `params` from rank 0. Given
    the model, as `params` or as `model`, it broadcasts all of the model's parameters and buffers.

    `param.grad` stays this rank's own, and `step` may overwrite it. An edit, as by `clip_grad_norm_` or
    GradScaler, makes `step` raise. Instead it divides the gradient by the attribute `loss_scale`, and then
    clips it to `local_grad_norm`. With clipping on, `grad_norm` is this rank's norm before clipping. If any
    rank's gradient is not finite, `step` updates nothing and sets `step_skipped`.
    """

    _step_supports_amp_scaling = True  # so that GradScaler reaches step(), which refuses it
    _empty_like: Any = torch.empty_like  # for `state_dict()`; a caller may set one that is backed by a file

    def __init__(
        self,
        params: ParamsT | nn.Module,
        optimizer_class: Callable[..., Optimizer] = torch.optim.SGD,
        *,
        model: nn.Module | None = None,
        compress_ratio: float | None = None,
        warmup_steps: int = 0,
        selection: str = "exact",
        sample_ratio: float = 0.01,
        momentum_masking: bool = False,
        half_values: bool = False,
        group: dist.ProcessGroup | None = None,
        local_grad_norm: float | None = None,
        dense_below: int = DENSE_BELOW,
        **options: Any,
    ) -> None:
        if isinstance(params, nn.Module):
            model, params = params, params.parameters()
        if optimizer_class not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
            raise ValueError(f"DGC has rules for SGD, Adam and AdamW only, not {optimizer_class}")
        stock = optimizer_class(params, **options)
        super().__init__(stock.param_groups, stock.defaults)
        self._is_adam = optimizer_class is not torch.optim.SGD
        usual = MOST_RATIO["adam" if self._is_adam else "sgd"]
        self.compress_ratio = usual if compress_ratio is None else compress_ratio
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

        self._params = [param for param in self._all_params() if param.requires_grad]
        self._check_arguments()
        model = nn.Module() if model is None else model
        everything = dict.fromkeys([*self._all_params(), *model.parameters()])
        _require_untied(everything)
        _broadcast_from_rank_0(everything, [*model.buffers()], group)
        self._buckets: list[Bucket]
        self._flat_views: dict[Tensor, Tensor]  # each compressed parameter's place in its bucket
        self._uncompressed: list[Tensor]
        self._zeros: dict[Tensor, Tensor]  # a gradient of zeros for each compressed one, for `_decay`
        self._columns: list[Tensor]  # of the compressed weights, for the fingerprint
        self._lay_out()
        self._has_decayed = False  # whether weight decay has ever been on; its momentum outlasts it
        # By its id: each parameter, and the `_version_of` its gradient as backward left it.
        self._grad_versions: dict[int, tuple[Tensor, object]] = {}
        owner = weakref.ref(self)  # the hooks must not keep a dropped optimizer alive

        def hook(param: Tensor) -> None:
            """Backward calls this as it completes a gradient, so that `step` can tell if it was edited."""
            if (optimizer := owner()) and (grad := param.grad) is not None:
                if torch.is_grad_enabled():
                    raise RuntimeError(
                        "create_graph=True would differentiate one rank's gradient: use autograd.grad"
                    )
                grad.__class__ = WatchedGradient
                optimizer._grad_versions[id(param)] = param, _version_of(grad)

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
        for bucket in self._buckets:
            if params := [param for param in bucket.starts if param in used]:
                accumulate(self.param_groups[bucket.group_index], params, scale)
                in_flight.append(self._send_sparse(bucket, *self._select(bucket, used)))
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
        norm = torch.stack(torch._foreach_norm(grads or [self._params[0].new_zeros(1)])).norm()
        fingerprint = _fingerprint([*self._columns, *map(_middle_column, self._uncompressed)])
        used = torch.tensor([param.grad is not None for param in self._params]).to(norm, non_blocking=True)
        # MAX turns a flag into "on any rank", and (f, -f) into the highest f and minus the lowest.
        step_info = torch.hstack([~norm.isfinite(), fingerprint, -fingerprint, used])
        with self.timer("wait"):  # the only wait for the device, under exact selection
            self._all_reduce(step_info, dist.ReduceOp.MAX).wait()
            own_norm, overflow, highest, minus_lowest, *users = torch.hstack([norm, step_info]).tolist()
        if highest + minus_lowest > DRIFT:
            raise RuntimeError(DRIFTED)
        return own_norm / self.loss_scale, bool(overflow), set(itertools.compress(self._params, users))

    def _all_reduce(self, tensor: Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> dist.Work:
        self.bytes_sent += 2 * tensor.nbytes * (self.world_size - 1) / self.world_size
        return dist.all_reduce(tensor, op, group=self.group, async_op=True)

    def _send_uncompressed(self, used: set[Tensor], scale: float) -> tuple[dist.Work, Callable] | None:
        """Start to average the uncompressed gradients."""
        params = [param for param in self._uncompressed if param in used]
        if not params:  # an empty message can hang gloo
            return None
        flat = _flatten_dense_tensors(list(map(self._gradient, params)))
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
        """The parameter's gradient, or zeros."""
        return torch.zeros_like(param) if param.grad is None else _laid_out_like(param.grad, param)

    @property
    def ratio(self) -> float:
        """The fraction of the entries that the next step sends."""
        if self.steps >= self.warmup_steps:
            return self.compress_ratio
        phase = self.steps * WARMUP_PHASES // self.warmup_steps
        return self.compress_ratio ** ((phase + 1) / (WARMUP_PHASES + 1))

    def _select(self, bucket: Bucket, used: set[Tensor]) -> tuple[Tensor, int]:
        """I: where in the bucket each tensor's k largest |v| are. Also the message's length in entries.

        Adjacent tensors of equal size are searched in one call, as the rows of a matrix.
        """
        chosen, length = [], 0
        for (size, is_used), same in itertools.groupby(bucket.starts, lambda p: (p.numel(), p in used)):
            if not is_used:
                continue
            starts = [bucket.starts[param] for param in same]
            rows = bucket.residual[starts[0] : starts[-1] + _padded(size)].view(len(starts), -1)
            k = math.ceil(round(size * self.ratio, 9))  # 100 * 0.07 is just above 7 in floats
            if self.selection == "exact":
                offsets = torch.arange(starts[0], starts[-1] + 1, rows.shape[1], device=rows.device)
                chosen.append((select_exact(rows, k) + offsets[:, None]).flatten())
            else:  # this may find fewer than k
                for row, start in zip(rows, starts, strict=True):
                    chosen.append(select_sampled(row[:size], k, self.sample_ratio, self.steps) + start)
            length += k * len(rows)
        return torch.cat(chosen), length

    def _send_sparse(self, bucket: Bucket, indices: Tensor, length: int) -> tuple[dist.Work, Callable]:
        """Take v[I] out, and start to send it."""
        unrounded = bucket.residual[indices]
        values = unrounded.clamp(-LARGEST_HALF, LARGEST_HALF).half() if self.half_values else unrounded
        bucket.residual[indices] = unrounded - values  # v[I] = 0, or the rounding error
        if self.momentum_masking and not self._is_adam:
            bucket.velocity.index_fill_(0, indices, 0)  # u[I] = 0

        weights = bucket.weights
        step_size = -self.param_groups[bucket.group_index]["lr"] / self.world_size
        indices = indices.int() if len(weights) < 2**31 else indices  # 4 bytes each, if they fit
        # All ranks' messages must be equally long. A short one is filled with "add 0 to entry 0".
        indices, values = (nn.functional.pad(part, (0, length - len(part))) for part in (indices, values))
        payload = torch.cat([indices.view(torch.uint8), values.view(torch.uint8)])
        if self.world_size * len(payload) > 2 * weights.nbytes:
            # Early in the warm-up or on many ranks, an all-reduce gives the same sum for fewer bytes.
            total = torch.zeros_like(weights).index_add_(0, indices, values.to(weights))
            return self._all_reduce(total), lambda: weights.add_(total, alpha=step_size)
        payloads = [torch.empty_like(payload) for _ in range(self.world_size)]
        work = dist.all_gather(payloads, payload, group=self.group, async_op=True)
        self.bytes_sent += payload.nbytes * (self.world_size - 1)

        def apply() -> None:
            for received in payloads:  # rank by rank, so that a GPU rounds alike on all replicas
                their_indices = received[: indices.nbytes].view(indices.dtype)
                their_values = received[indices.nbytes :].clone().view(values.dtype)  # aligned by the copy
                # w[I] = w[I] - lr * v[I] / W
                weights.index_add_(0, their_indices, their_values.to(weights), alpha=step_size)

        return work, apply

    def _decay(self, used: set[Tensor]) -> None:
        """SGD's weight decay of the compressed tensors is the same on all ranks, so it is not sent."""
        self._has_decayed |= any(settings["weight_decay"] for settings in self.param_groups)
        if self._has_decayed and not self._is_adam:
            # With zero gradients, SGD applies only the decay and its momentum.
            self._stock_step({param: zeros for param, zeros in self._zeros.items() if param in used})

    def _stock_step(self, grads: dict[Tensor, Tensor]) -> None:
        """What the stock optimizer would do with these gradients."""
        for settings in self.param_groups:
            if params := [param for param in settings["params"] if param in grads]:
                fused_step = _fused_adam if self._is_adam else _fused_sgd
                fused_step(params, [grads[p] for p in params], [self.state[p] for p in params], settings)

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
        grads = list(map(self._gradient, params))
        torch._foreach_mul_(grads, scale / sqrt_world_size)
        decay = settings["weight_decay"]
        if decay and settings["decoupled_weight_decay"]:  # AdamW's is the same on all ranks, and is not sent
            torch._foreach_mul_(params, 1 - settings["lr"] * decay)
        elif decay:
            torch._foreach_add_(grads, params, alpha=decay / sqrt_world_size)
        # That is torch's Adam step on v, with β1 = 0 and g / √W as the gradient. The rate undoes that √W.
        settings = settings | {"lr": -sqrt_world_size, "betas": (0, settings["betas"][1]), "weight_decay": 0}
        # With β1 = 0, the first moment is the gradient.
        states = [self.state[param] | {"exp_avg": grad} for param, grad in zip(params, grads, strict=True)]
        _fused_adam([state["residual"] for state in states], grads, states, settings)

    # Guards.

    def _check_arguments(self) -> None:
        if not 0 < self.compress_ratio <= 1:
            raise ValueError("compress_ratio must be above 0 and at most 1")
        if self.selection not in ("exact", "sampled"):
            raise ValueError("selection must be 'exact' or 'sampled'")
        kinds = {(param.dtype, param.device) for param in self._params}
        if len(kinds) != 1 or self._params[0].dtype not in (torch.float32, torch.float64):
            raise ValueError(
                "DGCOptimizer needs float32 parameters that require a gradient, all on one device, and got "
                f"{list(kinds)}. To compute in half precision, call model.float() and use autocast"
            )
        for key in "dampening", "maximize", "amsgrad":
            if any(settings.get(key) for settings in self.param_groups):
                raise ValueError(f"DGC's equations have no {key}: leave it out")

    def _check_before_step(self) -> None:
        if hasattr(self, "found_inf"):  # GradScaler sets it
            raise RuntimeError("GradScaler sees one rank only: set optimizer.loss_scale instead")
        if any(
            p.grad is not None and _version_of(p.grad) != version
            for p, version in self._grad_versions.values()
        ):
            raise RuntimeError(
                "this rank's gradients were edited after backward: clip with local_grad_norm=, "
                "unscale with optimizer.loss_scale, and do not let the model be wrapped in "
                "DistributedDataParallel"
            )
        if any(param.requires_grad and param not in self.state for param in self._all_params()):
            raise RuntimeError("parameters were unfrozen: build a new DGCOptimizer")
        _require_untied(self._params)
        for param, view in self._flat_views.items():
            _rebind_to_flat(param, view)

    # Setting up.

    def _all_params(self) -> list[Tensor]:
        return [param for settings in self.param_groups for param in settings["params"]]

    def _make_buckets(self) -> list[Bucket]:
        """Each holds compressed tensors of one parameter group, in the order of their sizes."""
        least = math.inf if self.compress_ratio == 1 else max(1, self.dense_below)  # elements
        most = max(BUCKET_ENTRIES, sum(map(Tensor.numel, self._params)) // 3)
        members: dict[tuple[int, int], list[Tensor]] = {}  # by their group, and their third of the weights
        entries = 0
        for group, settings in enumerate(self.param_groups):
            for param in sorted(settings["params"], key=Tensor.numel, reverse=True):
                if param.requires_grad and param.dim() > 1 and param.numel() >= least:
                    members.setdefault((group, entries // most), []).append(param)
                    entries += param.numel()
        return [Bucket(group, params, self._is_adam) for (group, _), params in members.items()]

    def _lay_out(self) -> None:
        """Move the compressed weights into their buckets, and make every parameter's state."""
        self._buckets = self._make_buckets()
        self._flat_views = {}
        self.state.clear()
        for bucket in self._buckets:
            for param, start in bucket.starts.items():
                self._flat_views[param] = _view_in_flat(bucket.weights, start, param)
                _rebind_to_flat(param, self._flat_views[param])
                if not self._is_adam:
                    self.state[param]["velocity"] = _view_like(bucket.velocity[start:], param)
                self.state[param]["residual"] = _view_like(bucket.residual[start:], param)
        for param in self._params:
            keys = ["momentum_buffer"]  # for a compressed tensor, it is the momentum of weight decay alone
            if self._is_adam:
                self.state[param]["step"] = torch.zeros((), device=param.device, dtype=torch.float32)
                keys = ["exp_avg_sq"] if param in self._flat_views else ["exp_avg", "exp_avg_sq"]
            self.state[param].update({key: torch.zeros_like(param) for key in keys})
        self._uncompressed = [p for p in self._params if p not in self._flat_views and p.numel()]
        zeros = self._params[0].new_zeros(max(map(Tensor.numel, self._flat_views), default=0))
        self._zeros = {param: _view_like(zeros, param) for param in self._flat_views}
        self._columns = list(
            map(_middle_column, self._flat_views.values())
        )  # views, which follow the weights

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_buckets"):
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
        for number, state in whole["state"].items():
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
            row = (value if source == self.rank else torch.empty_like(value)).contiguous()
            if source:
                dist.broadcast(row, group=self.group, group_src=source)
            rows[source] = row
        return rows

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """All ranks call this, and take rank 0's dict: DGC's, or the stock optimizer's.

        At another world size every rank gets the mean residual and velocity, so nothing is lost. A
        compressed tensor has no use for a stock Adam's first moment. `dense_below` is lowered if need be.
        """
        _barrier_with_timeout(self.group, "load_state_dict")
        saved = {"state": {}} if self.rank else state_dict
        states = saved["state"]
        # A tensor that has a residual must stay compressed, however small it is.
        sizes = [state["residual"][0].numel() for state in states.values() if "residual" in state]
        head: list[Any] = [saved.get("param_groups"), saved.get("steps", 0), min(sizes, default=math.inf)]
        dist.broadcast_object_list(head, group=self.group, group_src=0)
        groups, steps, smallest = head
        if self.compress_ratio == 1 and smallest < math.inf:
            raise ValueError(
                "this state has unsent residuals, which would be lost: keep compress_ratio below 1"
            )
        if smallest < self.dense_below:
            self.dense_below = smallest
            self._lay_out()
        numbers = [number for settings in groups for number in settings["params"]]
        own = self.state  # it holds views of the flat buffers, which torch's loading would replace
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state = own
        self._check_arguments()
        self.steps = steps
        self._has_decayed = True  # the loaded momentum of weight decay may not be zero
        for number, param in zip(numbers, self._all_params(), strict=True):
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


class Bucket:
    """The compressed tensors that share a message. Their w, u and v each lie end to end in a flat tensor."""

    def __init__(self, group_index: int, params: list[Tensor], is_adam: bool) -> None:
        self.group_index = group_index  # into `param_groups`
        *starts, size = itertools.accumulate([_padded(param.numel()) for param in params], initial=0)
        self.starts = dict(zip(params, starts, strict=True))
        self.weights = params[0].new_zeros(size)
        self.residual = torch.zeros_like(self.weights)
        self.velocity = self.weights.new_zeros(0 if is_adam else size)


def _padded(size: int) -> int:
    """A tensor takes whole blocks of its bucket."""
    return math.ceil(size / BLOCK) * BLOCK


# ------------------------------- Finding the k largest quickly -------------------------------


def select_exact(rows: Tensor, k: int) -> Tensor:
    """Where in each row its k largest magnitudes are.

    View a row as a grid of 8 lines. Each of the k largest lies in one of the k columns with the largest
    maxima, or else k other entries would beat it. So find those columns, recursively, and search only them.
    """
    if 2 * k * LINES > rows.shape[1] or rows.shape[1] % LINES:
        return rows.abs().topk(k, sorted=False).indices
    folded = rows.view(len(rows), LINES, -1)
    columns = select_exact(folded.amax(1).maximum(folded.amin(1).neg_()), k)
    candidates = folded.gather(2, columns[:, None].expand(-1, LINES, -1)).flatten(1)
    chosen = candidates.abs_().topk(k, sorted=False).indices  # in a grid of 8 lines and k columns
    return chosen // k * folded.shape[2] + columns.gather(1, chosen % k)


def select_sampled(values: Tensor, k: int, sample_ratio: float, seed: int) -> Tensor:
    """The paper's way: up to k positions whose magnitudes pass a threshold that a sample gives."""
    magnitudes = values.abs()
    stride = max(1, int(min(1 / sample_ratio, k / 2)))  # so the sample should hold two of the k largest
    sample = magnitudes[random.Random(seed).randrange(stride) :: stride]
    threshold = sample.topk(math.ceil(len(sample) * k / len(values))).values[-1]
    for _ in range(11):  # the threshold is lowered ten times at most
        found = (magnitudes >= threshold).nonzero().view(-1)
        if len(found) >= 0.8 * k:
            break
        threshold = 0.8 * threshold
    return found[magnitudes[found].topk(min(k, len(found)), sorted=False).indices]


# ------------------------------- Fused steps on flat buffers ---------------------------------


def _fused_sgd(
    params: list[Tensor],
    grads: list[Tensor],
    states: list[dict[str, Any]],
    settings: dict[str, Any],
    scale: float = 1.0,
) -> None:
    """Torch's fused SGD step on `scale * grads`. A parameter, its gradient and its state share a layout."""
    divisor = None if scale == 1 else params[0].new_full((), 1 / scale, dtype=torch.float32)
    options = {key: settings[key] for key in ("lr", "momentum", "weight_decay", "nesterov")}
    buffers = [state["momentum_buffer"] for state in states if settings["momentum"]]
    sgd(params, grads, buffers, fused=True, grad_scale=divisor, dampening=0, maximize=False, **options)


def _fused_adam(
    params: list[Tensor], grads: list[Tensor], states: list[dict[str, Any]], settings: dict[str, Any]
) -> None:
    """Torch's fused Adam step."""
    means, squares, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
    options = {key: settings[key] for key in ("lr", "weight_decay", "eps", "decoupled_weight_decay")}
    options["beta1"], options["beta2"] = settings["betas"]
    adam(params, grads, means, squares, [], steps, fused=True, amsgrad=False, maximize=False, **options)


def _view_in_flat(flat: Tensor, start: int, param: Tensor) -> Tensor:
    """A view of `flat` through a separate storage object, so that `torch.save` writes only this part."""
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


class WatchedGradient(Tensor):
    """An ordinary tensor, except that an edit through its `data` changes its `_version` too."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    data = property(Tensor.detach, Tensor.copy_)  # type: ignore[assignment, arg-type]


def _require_untied(params: Iterable[Tensor]) -> None:
    addresses = list(filter(None, map(Tensor.data_ptr, params)))  # an empty tensor has the address 0
    if len(set(addresses)) < len(addresses):
        raise ValueError(
            "two parameters are tied through `.data`, which would part them: share one Parameter"
        )


def _version_of(grad: Tensor) -> tuple[int, int]:
    """This changes when a gradient is replaced, or edited in place."""
    return id(grad), grad._version


def _fingerprint(columns: list[Tensor]) -> Tensor:
    """A checksum of the weights, apart from their scale. To be cheap, it reads one column of each tensor."""
    sample = torch.cat(columns)
    projection = torch.ones_like(sample).cumsum(0).cos()  # changes often cancel in a plain sum
    return sample.dot(projection) / (sample.norm() + 1e-30)


def _middle_column(param: Tensor) -> Tensor:
    while param.dim() > 1 and param.numel():
        param = param.select(1, param.shape[1] // 2)
    return param.flatten()


@torch.no_grad()
def _broadcast_from_rank_0(
    params: Iterable[Tensor], buffers: list[Tensor], group: dist.ProcessGroup | None
) -> None:
    for param in params:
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
    store = (group or dist.group.WORLD).get_group_store()  # type: ignore[union-attr]
    meeting, still_to_come = divmod(-store.add("arrivals", 1), dist.get_world_size(group))
    if not still_to_come:
        store.set(f"meeting {meeting}", "")
    try:
        store.wait([f"meeting {meeting}"], PATIENCE)
    except RuntimeError:
        store.add("arrivals", -1)
        raise RuntimeError(f"every rank must call {call}(): some had not after {PATIENCE}") from None


if __name__ == "__main__":
    main()
