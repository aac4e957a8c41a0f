"""Deep Gradient Compression: data parallel that sends only the largest entries of each update.

What a rank does not send it keeps in a residual, where it grows until it is large enough.
Momentum is applied before the choice, so a late update still carries its own momentum.

    gradient --> velocity = momentum * velocity + gradient
                 residual += velocity --> the k largest --> all-gather --> weights -= lr * mean
                                          0.1% to 3%, which are cleared in the residual

`plain_loop` is the paper's algorithm: Lin et al., arXiv 1712.01887. The class packs each entry into about
two bytes, and also takes Adam and AdamW. With S bytes of weights on W ranks, it keeps the weights, the
gradients and 3S of state (the velocity, the residual and weight decay's momentum), or 2S with Adam. It sends
about S(W-1) * ratio / 2 bytes a step. With SGD, biases and other small tensors are averaged densely too.

    torchrun --nproc_per_node=2 train_dgc.py      # with common.py and fourways/ beside it

The class needs only torch 2.11 or later. Start the process group with "gloo" on CPUs, or with "nccl" and
`device_id=` on GPUs. Then, in your own loop:

    from train_dgc import DGCOptimizer

    optimizer = DGCOptimizer(model.parameters(), lr=0.1, momentum=0.9)
    for inputs, targets in batches:  # this rank's slice of each batch
        optimizer.zero_grad()
        loss_fn(model(inputs), targets).backward()
        optimizer.step()
"""

from __future__ import annotations

import argparse
import functools
import io
import itertools
import math
import operator
import random
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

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
    fraction = flags.number(float, above=0, most=1)
    epochs = flags.number(float, least=0)
    own.add_argument(
        "--compress-ratio",
        type=fraction,
        help="fraction that is sent (default: 10 / steps, from 0.001 to 0.03, or to 0.02 for Adam)",
    )
    own.add_argument("--compress-warmup-epochs", type=epochs, help="in which the ratio falls (default: 0)")
    own.add_argument(
        "--dense-below",
        type=flags.number(int, least=0),
        help="smaller tensors and all vectors are sent whole (default: 2000 for sgd, and none for Adam)",
    )
    own.add_argument(
        "--selection", **flags.one_of(["exact", "sampled"]), default="exact", help="how to find the top k"
    )
    own.add_argument("--sample-ratio", type=fraction, default=SAMPLE_RATIO, help="for --selection sampled")
    own.add_argument(
        "--value-bits", type=int, choices=VALUE_BITS, default=4, help="of each value that is sent"
    )
    own.add_argument(
        "--half-values",
        action="store_const",
        const=16,
        dest="value_bits",
        help="the same as --value-bits 16",
        default=argparse.SUPPRESS,
    )
    own.add_argument(
        "--residual-decay",
        type=flags.number(float, least=0, most=1),
        help="share of the residual that is forgotten each step (default: 0 for sgd, else twice the ratio)",
    )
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
        fill_defaults(args, job.total_steps)
        # For --clip-grad C, the paper clips g / W at C / √W. We do not divide g by W, so our bound is C √W.
        local_grad_norm = args.clip_grad * math.sqrt(job.world_size) if args.clip_grad else None
        optimizer = DGCOptimizer(
            job.param_groups(model),
            job.optimizer_class,
            model=model,
            local_grad_norm=local_grad_norm,
            compress_ratio=args.compress_ratio,
            warmup_steps=round((args.compress_warmup_epochs or 0) * job.steps_per_epoch),
            selection=args.selection,
            sample_ratio=args.sample_ratio,
            momentum_masking=args.momentum_masking,
            value_bits=args.value_bits,
            residual_decay=args.residual_decay,
            dense_below=args.dense_below,
            **job.optimizer_options,
        )
        job.start(model, optimizer, layout={"dense_below": args.dense_below} if args.dense_below else {})
        if args.dense_below not in (None, optimizer.dense_below):  # loading a checkpoint has lowered it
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


# Our defaults depart from the paper's, which are for runs of 100,000 steps. In a shorter run its ratio of
# 0.001 keeps a weight waiting too long, above all in a small tensor. At a higher ratio, masking throws most
# of the momentum away, and a warm-up is not needed. So both are off.
SENDS = 10  # the script's ratio lets each weight be sent about this many times in the run
LEAST_RATIO = 0.001
MOST_RATIO = {"sgd": 0.03, "adam": 0.02}  # the class takes these, as it cannot know the run's length
DENSE_BELOW = 2000  # for SGD; Adam's updates have one size in all tensors, so small ones do not starve
SAMPLE_RATIO = 0.01


def fill_defaults(args: argparse.Namespace, steps: int) -> None:
    """Fill in the flags that were not given, and that no resumed run has handed down."""
    if args.sample_ratio != SAMPLE_RATIO and args.selection == "exact":
        raise ValueError("--sample-ratio needs --selection sampled")
    if args.compress_ratio is None:
        most = MOST_RATIO["sgd" if args.optimizer == "sgd" else "adam"]
        args.compress_ratio = min(max(SENDS / steps, LEAST_RATIO), most)
    if args.dense_below is None and args.optimizer == "sgd":
        args.dense_below = DENSE_BELOW


# ------------------------------------------ The class -------------------------------------------

WARMUP_PHASES = 4
VALUE_BITS = (4, 16, 32)


class Bucket(NamedTuple):
    """Compressed tensors that share a message. Their w, u and v each lie end to end in a flat tensor."""

    weights: Tensor
    velocity: Tensor  # it is empty under Adam
    residual: Tensor
    starts: dict[Tensor, int]  # of each parameter, in those three
    group_index: int  # into `param_groups`


class StepInfo(NamedTuple):
    norm: float  # of this rank's gradient, without the loss scale
    loss_scale: float  # by which this rank's gradient is too large
    overflowed: bool  # on any rank
    used: set[Tensor]  # the parameters that have a gradient on any rank


class Format(NamedTuple):
    """What every rank knows of a sparse message before it arrives."""

    size: int  # of the bucket
    entries: int
    value_bits: int
    dtype: torch.dtype  # of the weights


class Message(NamedTuple):
    """A message on its way."""

    work: dist.Work
    apply: Callable[[], object]  # this updates the weights, once the work is done


class DGCOptimizer(Optimizer):
    """Momentum SGD, Adam or AdamW that sends `compress_ratio` of each tensor's entries.

    It is `plain_loop` with these changes:

    - Buckets. Many tensors lie in one `Bucket`, so one index names an entry of any of them. A bucket
      sends one message, and updates only the entries that were sent.
    - `select_exact` finds the same k entries without sorting through the whole tensor.
    - `encode` rounds each value to `value_bits`: 4, 16 (also called `half_values`), or 32 for no rounding.
      The rounding error stays in the residual.
    - Overlap. Each message travels while the next is chosen.
    - The rest of the paper: local clipping, Nesterov's momentum, weight decay, and a ratio that falls to
      `compress_ratio` in four phases over `warmup_steps`. Keywords that are not named here are those of
      `optimizer_class`.
    - Adam, which is beyond the paper. It has no first moment and no masking, and each step forgets the share
      `residual_decay` of the residual. That is twice the ratio by default, and 0 for SGD.
    - Vectors, and tensors of fewer than `dense_below` entries, are sent whole. By default that is 2000 for
      SGD, while Adam compresses every tensor.

    For the paper's algorithm, pass `compress_ratio=0.001, momentum_masking=True, dense_below=0,
    value_bits=32` and `warmup_steps`.

    Compression changes the result. With `compress_ratio=1` and no clipping, this holds:

    Training matches one process on the whole batch if the loss is a sum over samples or tokens divided by
    their count, the layers treat each sample on its own, and the optimizer treats each tensor on its own.
    What couples samples (BatchNorm, a contrastive loss) or changes in forward (spectral norm) sees only
    this rank's slice, as under any gradient accumulation.
    The ranks' gradients are averaged, as in torch's DDP. If their counts differ, weight each loss yourself.

    The replicas must stay equal. So the ranks exchange fingerprints, which are checksums of a few columns of
    their weights. If those differ, the weights have drifted apart, and `step` raises an error.

    Every rank builds it, runs backward and steps. The constructor broadcasts `params` from rank 0. Given
    the model, as `params` or as `model`, it broadcasts all of the model's parameters and buffers.

    `param.grad` is this rank's own, as in the paper, and `step` may overwrite it. So `clip_grad_norm_` is the
    paper's local clipping, and each rank's GradScaler may have its own scale. `step` also divides the
    gradient by the attribute `loss_scale`, and clips it to `local_grad_norm`, unless that is None. With
    clipping on, `grad_norm` is this rank's norm before clipping. If any rank's gradient is not finite, `step`
    updates nothing and sets `step_skipped`.
    """

    gathers_state = True  # only rank 0 gets the whole state from `state_dict`, and needs it for loading
    takes_tensor_scale = True  # `loss_scale` may be a number on the device
    _step_supports_amp_scaling = True  # GradScaler must not skip a step on one rank, so it leaves that to us

    def __init__(
        self,
        params: ParamsT | nn.Module,
        optimizer_class: Callable[..., Optimizer] = torch.optim.SGD,
        *,
        model: nn.Module | None = None,
        compress_ratio: float | None = None,
        warmup_steps: int = 0,
        selection: str = "exact",
        sample_ratio: float = SAMPLE_RATIO,
        momentum_masking: bool = False,
        value_bits: int = 4,
        half_values: bool = False,
        residual_decay: float | None = None,
        group: dist.ProcessGroup | None = None,
        local_grad_norm: float | None = None,
        dense_below: int | None = None,
        **options: Any,
    ) -> None:
        if isinstance(params, nn.Module):
            model = params
            params = model.parameters()
        if optimizer_class not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
            raise ValueError(f"DGC has rules for SGD, Adam and AdamW only, not {optimizer_class}")
        stock = optimizer_class(params, **options)  # it checks the options, and fills in their defaults
        super().__init__(stock.param_groups, stock.defaults)
        self._is_adam = optimizer_class is not torch.optim.SGD
        if compress_ratio is None:
            compress_ratio = MOST_RATIO["adam" if self._is_adam else "sgd"]
        if residual_decay is None:
            residual_decay = min(2 * compress_ratio, 1) if self._is_adam else 0
        if dense_below is None and not self._is_adam:
            dense_below = DENSE_BELOW
        self.compress_ratio = compress_ratio
        self.warmup_steps = warmup_steps
        self.selection = selection
        self.sample_ratio = sample_ratio
        self.momentum_masking = momentum_masking
        self.value_bits = 16 if half_values else value_bits
        self.residual_decay = residual_decay
        self.dense_below = dense_below
        self.group = group
        self.rank = dist.get_rank(group)
        self.world_size = dist.get_world_size(group)
        self.local_grad_norm = local_grad_norm
        self.loss_scale: Tensor | float = 1.0
        self.steps = 0
        self.step_skipped = False
        self.grad_norm: float | None = None
        self.bytes_sent = 0.0
        # Each wait runs inside `timer("wait")`, for a loop that wants to time it.
        self.timer: Callable[[str], AbstractContextManager[Any]] = nullcontext

        self._params = [param for param in params_in(self.param_groups) if param.requires_grad]
        self._check_arguments()
        start_from_rank_0(params_in(self.param_groups), model, group)
        self._buckets: list[Bucket] = []
        self._views: dict[Tensor, Tensor] = {}  # each compressed parameter's part of its bucket's weights
        self._dense: list[Tensor] = []  # the parameters that are sent whole
        self._zeros: dict[Tensor, Tensor] = {}  # a gradient of zeros for each compressed one, for `_decay`
        self._columns: list[list[Tensor]] = []  # what the drift check reads of the compressed ones
        self._has_decayed = False  # whether weight decay has ever been on; its momentum outlasts it
        self._lay_out()  # which makes the buckets and the state
        self._guard = Guard(self.param_groups, self.state, self._views)  # against what a loop must not do

    # One step, in running order.

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._guard.check(self.param_groups, self.state)
        info = self._all_reduce_step_info()
        self.step_skipped = info.overflowed
        if self.local_grad_norm is not None:
            self.grad_norm = info.norm
        if self.step_skipped:
            return loss
        scale = clip_factor(info.norm, self.local_grad_norm) / info.loss_scale

        used = info.used
        messages = []
        if dense := [param for param in self._dense if param in used]:
            messages.append(self._send_dense(dense, scale))
        for bucket in self._buckets:
            if params := [param for param in bucket.starts if param in used]:
                if self.residual_decay:  # an old update points the wrong way once the weights have moved on
                    bucket.residual.mul_(1 - self.residual_decay)
                self._accumulate(params, self.param_groups[bucket.group_index], scale)
                indices, entries = self._select(bucket, used)
                messages.append(self._send_sparse(bucket, indices, entries))
        self._decay(used)
        for message in messages:
            with self.timer("wait"):
                message.work.wait()
            message.apply()
        torch.autograd.graph.increment_version(self._params)  # tell autograd that the weights have changed
        self.steps += 1
        return loss

    def _all_reduce_step_info(self) -> StepInfo:
        """One small all-reduce tells every rank of any overflow, and of the parameters in use."""
        grads = [param.grad for param in self._params if param.grad is not None]
        norm = torch.stack(torch._foreach_norm(grads)).norm() if grads else self._params[0].new_zeros(())
        overflow = ~norm.isfinite()
        loss_scale = torch.as_tensor(self.loss_scale, dtype=torch.float64).to(norm.device, non_blocking=True)
        if hasattr(self, "found_inf"):  # GradScaler sets these two attributes for the time of a step
            overflow |= self.found_inf > 0
        if hasattr(self, "grad_scale") and self.grad_scale is not None:
            loss_scale = loss_scale * self.grad_scale

        fingerprints = fingerprint_row(self._columns + columns_of(self._dense), self.rank, self.world_size)
        used_here = torch.tensor([param.grad is not None for param in self._params])
        shared = torch.hstack([overflow, fingerprints, used_here.to(norm, non_blocking=True)])
        with self.timer("wait"):  # the step's only wait for the device, under exact selection
            self._all_reduce(shared).wait()
            overflows, fingerprints, users = shared.tensor_split([1, 1 + self.world_size])
            on_host = torch.hstack([norm, loss_scale, overflows, drift_of(fingerprints), users]).tolist()
        scaled_norm, scale, overflowing_ranks, drift, *user_counts = on_host
        if drift > DRIFT:
            raise RuntimeError(DRIFTED)
        used = set(itertools.compress(self._params, user_counts))
        return StepInfo(scaled_norm / scale, scale, overflowing_ranks > 0, used)

    def _all_reduce(self, tensor: Tensor) -> dist.Work:
        self.bytes_sent += 2 * tensor.nbytes * (self.world_size - 1) / self.world_size
        return dist.all_reduce(tensor, group=self.group, async_op=True)

    def _send_dense(self, params: list[Tensor], scale: float) -> Message:
        """Start to average these gradients whole. The stock optimizer's rule then applies them."""
        flat = _flatten_dense_tensors([gradient_of(param) for param in params])
        flat *= scale / self.world_size

        def apply() -> None:
            means = zip(params, _unflatten_dense_tensors(flat, params), strict=True)
            self._stock_step({param: laid_out_like(mean, param) for param, mean in means})

        return Message(self._all_reduce(flat), apply)

    def _accumulate(self, params: list[Tensor], settings: dict[str, Any], scale: float) -> None:
        """u = momentum * u + g, and then v = v + u."""
        grads = [gradient_of(param) for param in params]
        states = [self.state[param] for param in params]
        if self._is_adam:  # which has a rule of its own, in an appendix
            accumulate_adam(params, grads, states, settings, scale, self.world_size)
            return
        # These two equations are a step of SGD on v at the rate -1, which torch fuses into one pass.
        residuals = [state["residual"] for state in states]
        velocities = [state["velocity"] for state in states]
        fused_sgd(residuals, grads, velocities, settings | {"lr": -1.0, "weight_decay": 0.0}, scale)

    @property
    def ratio(self) -> float:
        """The fraction of the entries that the next step sends."""
        if self.steps >= self.warmup_steps:
            return self.compress_ratio
        phase = self.steps * WARMUP_PHASES // self.warmup_steps
        return self.compress_ratio ** ((phase + 1) / (WARMUP_PHASES + 1))

    def _select(self, bucket: Bucket, used: set[Tensor]) -> tuple[Tensor, int]:
        """I: where in the bucket each tensor's k largest |v| are. Also the message's number of entries."""
        chosen = []
        entries = 0
        # Neighbouring tensors of one size are searched in one call, as the rows of a matrix.
        # In the bucket each tensor is followed by a few zeros, so a row has `padded(size)` entries.
        runs = itertools.groupby(bucket.starts, key=lambda param: (param.numel(), param in used))
        for (size, is_used), params in runs:
            if not is_used:
                continue
            starts = [bucket.starts[param] for param in params]
            stop = starts[-1] + padded(size)
            rows = bucket.residual[starts[0] : stop].view(len(starts), -1)
            k = math.ceil(round(size * self.ratio, 9))  # in floats, 100 * 0.07 is just above 7
            if self.selection == "exact":
                offsets = torch.arange(starts[0], stop, padded(size), device=rows.device)
                chosen.append((select_exact(rows, k) + offsets[:, None]).flatten())
            else:  # this may find fewer than k
                for row, start in zip(rows, starts, strict=True):
                    chosen.append(select_sampled(row[:size], k, self.sample_ratio, self.steps) + start)
            entries += k * len(rows)
        return torch.cat(chosen), entries

    def _send_sparse(self, bucket: Bucket, indices: Tensor, entries: int) -> Message:
        """Take v[I] out of the residual, and start to send it in a message with this many entries."""
        weights = bucket.weights
        form = Format(len(weights), entries, self.value_bits, weights.dtype)
        payload = encode(indices, bucket.residual[indices], form)
        if self.momentum_masking and not self._is_adam:
            bucket.velocity.index_fill_(0, indices, 0)  # u[I] = 0
        indices, values = decode(payload, form)
        bucket.residual.index_add_(0, indices, values, alpha=-1)  # v[I] = 0, or the rounding error

        step_size = -self.param_groups[bucket.group_index]["lr"] / self.world_size
        if self.world_size * len(payload) > 2 * weights.nbytes:
            # Early in the warm-up, or on many ranks, an all-reduce gives the same sum for fewer bytes.
            total = torch.zeros_like(weights).index_add_(0, indices, values)
            return Message(self._all_reduce(total), functools.partial(weights.add_, total, alpha=step_size))

        payloads = [torch.empty_like(payload) for _ in range(self.world_size)]
        work = dist.all_gather(payloads, payload, group=self.group, async_op=True)
        self.bytes_sent += payload.nbytes * (self.world_size - 1)

        def apply() -> None:
            for rank, received in enumerate(payloads):  # in turn, so that a GPU rounds alike on all replicas
                sent = (indices, values) if rank == self.rank else decode(received, form)
                weights.index_add_(0, *sent, alpha=step_size)  # w[I] = w[I] - lr * v[I] / W

        return Message(work, apply)

    def _decay(self, used: set[Tensor]) -> None:
        """SGD's weight decay of the compressed tensors is the same on all ranks, so it is not sent."""
        if any(settings["weight_decay"] for settings in self.param_groups):
            self._has_decayed = True
        if self._has_decayed and not self._is_adam:
            # With gradients of zero, SGD applies only the decay and its momentum.
            self._stock_step({param: zeros for param, zeros in self._zeros.items() if param in used})

    def _stock_step(self, grad_of: dict[Tensor, Tensor]) -> None:
        """Do what the stock optimizer would do with these gradients."""
        for settings in self.param_groups:
            params = [param for param in settings["params"] if param in grad_of]
            if not params:
                continue
            grads = [grad_of[param] for param in params]
            states = [self.state[param] for param in params]
            if self._is_adam:
                fused_adam(params, grads, [state["exp_avg"] for state in states], states, settings)
            else:
                fused_sgd(params, grads, [state["momentum_buffer"] for state in states], settings)

    # ==============================================================================================
    # That was an ordinary step, and you can stop reading here. The rest of the file is optional:
    # the other calls, guards, setting up, saving, and then appendices that can each be read alone.
    # ==============================================================================================

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """This does nothing, as only `step()` communicates. It lets a loop switch between strategies."""
        yield

    def sync_buffers(self, model: nn.Module) -> None:
        """Average BatchNorm's statistics, and copy rank 0's other buffers. Every rank calls this."""
        sync_buffers_of(model, self._params[0].device, self.group)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "this optimizer cannot be copied or pickled: build a new one, and load a state_dict()"
        )

    def close(self) -> None:
        """Remove the hooks from the parameters."""
        self._guard.close()

    # Setting up.

    def _check_arguments(self) -> None:
        if not 0 < self.compress_ratio <= 1:
            raise ValueError("compress_ratio must be above 0 and at most 1")
        if self.selection not in ("exact", "sampled"):
            raise ValueError("selection must be 'exact' or 'sampled'")
        if self.value_bits not in VALUE_BITS:
            raise ValueError(f"value_bits must be one of {VALUE_BITS}")
        if not 0 <= self.residual_decay <= 1:
            raise ValueError("residual_decay must be from 0 to 1")
        kinds = {(param.dtype, param.device) for param in self._params}
        if len(kinds) != 1 or self._params[0].dtype not in (torch.float32, torch.float64):
            raise ValueError(
                "DGCOptimizer needs float32 parameters that require a gradient, all on one device, and got "
                f"{list(kinds)}. To compute in half precision, call model.float() and use autocast"
            )
        for key in "dampening", "maximize", "amsgrad":
            if any(settings.get(key) for settings in self.param_groups):
                raise ValueError(f"DGC's equations have no {key}: leave it out")

    def _lay_out(self) -> None:
        """Move the compressed weights into their buckets, and make every parameter's state."""
        compressed = {
            param for param in self._params if is_compressed(param, self.compress_ratio, self.dense_below)
        }
        self._buckets = make_buckets(self.param_groups, compressed, with_velocity=not self._is_adam)
        self._views = {}
        self.state.clear()
        for bucket in self._buckets:
            for param, start in bucket.starts.items():
                self._views[param] = view_in_flat(bucket.weights, start, param)
                move_into(self._views[param], param)
                if not self._is_adam:
                    self.state[param]["velocity"] = view_like(bucket.velocity[start:], param)
                self.state[param]["residual"] = view_like(bucket.residual[start:], param)
        for param in self._params:
            self.state[param] |= stock_state(param, self._is_adam, is_whole=param not in self._views)

        self._dense = [param for param in self._params if param not in self._views and param.numel()]
        if not self._is_adam:
            largest = max((param.numel() for param in self._views), default=0)
            zeros = self._params[0].new_zeros(largest)
            self._zeros = {param: view_like(zeros, param) for param in self._views}
        self._columns = columns_of(self._views.values())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_buckets"):
            raise RuntimeError("the layout is fixed: build a new DGCOptimizer with all groups")
        super().add_param_group(param_group)

    # Saving and loading.

    def state_dict(self, empty_like: Callable[..., Tensor] = torch.empty_like) -> dict[str, Any]:
        """Every rank calls this. Rank 0 gets the whole state, on the CPU, and the others get {}.

        It is the stock optimizer's dict, with `steps`. A compressed tensor has a row for each rank
        in `residual`, and in `velocity` or `exp_avg_sq`. `empty_like` allocates the dict's tensors, so
        it can put them into a file.
        """
        require_all_ranks("state_dict", self.group)
        own = super().state_dict()
        states: dict[int, dict[str, Tensor | None]] = {}
        for number, state in own["state"].items():
            states[number] = {}
            for key, value in state.items():
                if "residual" in state and key in ("residual", "velocity", "exp_avg_sq"):
                    states[number][key] = gather_rows(value, empty_like, self.group)
                elif self.rank == 0:
                    states[number][key] = empty_like(value, device="cpu").copy_(value)
        return own | {"state": states, "steps": self.steps} if self.rank == 0 else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank calls this, and all load rank 0's dict: DGC's, or the stock optimizer's.

        At another world size every rank gets the mean residual and velocity, so nothing is lost. A
        compressed tensor has no use for a stock Adam's first moment. `dense_below` changes if need be.
        """
        require_all_ranks("load_state_dict", self.group)
        saved = state_dict if self.rank == 0 else {"state": {}}
        states = saved["state"]
        shapes = [list(state["residual"].shape[1:]) for state in states.values() if "residual" in state]
        outline = (saved.get("param_groups"), saved.get("steps", 0), shapes)
        groups, steps, shapes = broadcast_object(outline, 0, self._params[0].device, self.group)

        if shapes and self.compress_ratio == 1:
            raise ValueError("this state's unsent residuals would be lost: keep compress_ratio below 1")
        dense_below = dense_below_for(shapes, self.dense_below)
        if dense_below != self.dense_below:
            self.dense_below = dense_below
            self._lay_out()
            self._guard.close()
            self._guard = Guard(self.param_groups, self.state, self._views)

        own = self.state  # it holds views of the flat tensors, which torch's loading would replace
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state = own
        self._check_arguments()
        self.steps = steps
        self._has_decayed = True  # the loaded momentum of weight decay may not be zero
        numbers = params_in(groups)  # a saved group has each parameter's number in its place
        zero = torch.zeros(())  # for state that is missing, and for the ranks that have no dict
        for number, param in zip(numbers, params_in(self.param_groups), strict=True):
            for key, value in own.get(param, {}).items():
                scatter_rows(states.get(number, {}).get(key, zero), value, self.group)


# --------------------------------- Appendix: a message's encoding ---------------------------------

PLACES = 1 << 12  # in a block of the bucket; with a value of 4 bits, a place fills a word of 16
LEVELS = 7  # a value of 4 bits is its scale times a whole number from -7 to 7
GROUP = 32  # entries that share a scale
LARGEST_HALF = torch.finfo(torch.float16).max


def encode(indices: Tensor, values: Tensor, form: Format) -> Tensor:
    """The bytes of a message. Its length depends only on `form`, so nobody waits for the device to learn it.

    The entries go in the order of their indices. So a count for each block but the last tells which block an
    entry is in, and its word needs only its place there. The message has the floats, words and counts.
    """
    indices, order = indices.sort()
    values = values[order]
    block_starts = torch.arange(0, form.size, PLACES, device=indices.device)
    counts = torch.searchsorted(indices, block_starts).diff()
    words = indices % PLACES
    if missing := form.entries - len(indices):  # a short message is filled up with entries that add 0
        words = nn.functional.pad(words, (0, missing))
        values = nn.functional.pad(values, (0, missing))

    if form.value_bits == 4:
        groups = nn.functional.pad(values, (0, -form.entries % GROUP)).view(-1, GROUP)
        floats = (groups.abs().amax(1) / LEVELS).bfloat16()  # the scales
        levels = (groups / floats[:, None]).nan_to_num().round().clamp(-LEVELS, LEVELS)
        words = words.add(levels.flatten()[: form.entries], alpha=PLACES)
    elif form.value_bits == 16:
        floats = values.clamp(-LARGEST_HALF, LARGEST_HALF).half()
    else:
        floats = values
    return torch.cat([part.view(torch.uint8) for part in (floats, words.short(), counts.short())])


def decode(payload: Tensor, form: Format) -> tuple[Tensor, Tensor]:
    """A message's indices and its rounded values."""
    last_block = (form.size - 1) // PLACES
    floats, shorts = payload.tensor_split([-2 * (form.entries + last_block)])
    words, counts = shorts.view(torch.int16).split([form.entries, last_block])
    numbers = torch.arange(form.entries, device=payload.device)
    blocks = torch.searchsorted(counts.cumsum(0), numbers, right=True)
    indices = (words % PLACES).add(blocks, alpha=PLACES)

    if form.value_bits == 4:
        scales = floats.view(torch.bfloat16).to(form.dtype).repeat_interleave(GROUP)
        return indices, scales[: form.entries] * (words // PLACES)
    return indices, floats.view(torch.float16 if form.value_bits == 16 else form.dtype).to(form.dtype)


# ------------------------------ Appendix: finding the k largest quickly ------------------------------

LINES = 8  # into which `select_exact` folds a row
SHORTEST_FOLDED = 256  # entries; a shorter row is searched sooner than it is folded


def select_exact(rows: Tensor, k: int) -> Tensor:
    """Where in each row its k largest magnitudes are.

    View a row as a grid of 8 lines. Each of the k largest lies in one of the k columns with the largest
    maxima, or else k other entries would beat it. So find those columns, recursively, and search only them.
    """
    if rows.shape[1] < max(SHORTEST_FOLDED, 2 * k * LINES) or rows.shape[1] % LINES:
        return rows.abs().topk(k, sorted=False).indices
    grids = rows.view(len(rows), LINES, -1)
    maxima = torch.maximum(grids.amax(1), grids.amin(1).neg_())  # of |v|, without a copy of all of v
    columns = select_exact(maxima, k)
    candidates = grids.gather(2, columns[:, None].expand(-1, LINES, -1))  # grids of 8 lines and k columns
    chosen = candidates.flatten(1).abs_().topk(k, sorted=False).indices
    line = chosen // k
    column = columns.gather(1, chosen % k)
    return column.add(line, alpha=grids.shape[2])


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


# ------------------------------- Appendix: Adam, and the fused steps -------------------------------


def accumulate_adam(
    params: list[Tensor],
    grads: list[Tensor],
    states: list[dict[str, Any]],
    settings: dict[str, Any],
    scale: float,
    world_size: int,
) -> None:
    """s = β2 * s + (1 - β2) * g² / W, and then v = v + g / (√s + ε), with Adam's bias correction of s.

    So each rank saves up its own Adam update. If the ranks' gradients are mostly independent noise,
    g² / W estimates the square of their mean. There is no first moment: v already sums g over the
    steps between two sends, and a second delay on top of that one trains worse.
    """
    root = math.sqrt(world_size)
    multiply(grads, scale / root)
    decay = settings["weight_decay"]
    if decay and settings["decoupled_weight_decay"]:  # AdamW's is the same on all ranks, and is not sent
        multiply(params, 1 - settings["lr"] * decay)
    elif decay:
        torch._foreach_add_(grads, params, alpha=decay / root)

    # The equations are a step of Adam on v, with g / √W as the gradient, and a rate that undoes that √W.
    # With β1 = 0 the first moment is the gradient itself, and needs no memory of its own.
    _, beta2 = settings["betas"]
    residuals = [state["residual"] for state in states]
    settings = settings | {"lr": -root, "betas": (0, beta2), "weight_decay": 0}
    fused_adam(residuals, grads, grads, states, settings)


def multiply(tensors: list[Tensor], factor: float) -> None:
    """On a CPU, torch would convert a plain number anew for each tensor."""
    torch._foreach_mul_(tensors, tensors[0].new_full((), factor))


def fused_sgd(
    params: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    settings: dict[str, Any],
    scale: float = 1.0,
) -> None:
    """torch's fused step on `scale * grads`. A parameter, its gradient and its state must share a layout."""
    sgd(
        params,
        grads,
        list(velocities) if settings["momentum"] else [],
        fused=True,
        grad_scale=None if scale == 1 else params[0].new_full((), 1 / scale, dtype=torch.float32),
        lr=settings["lr"],
        momentum=settings["momentum"],
        nesterov=settings["nesterov"],
        weight_decay=settings["weight_decay"],
        dampening=0,
        maximize=False,
    )


def fused_adam(
    params: list[Tensor],
    grads: list[Tensor],
    first_moments: list[Tensor],
    states: list[dict[str, Any]],
    settings: dict[str, Any],
) -> None:
    beta1, beta2 = settings["betas"]
    adam(
        params,
        grads,
        first_moments,
        exp_avg_sqs=[state["exp_avg_sq"] for state in states],
        max_exp_avg_sqs=[],
        state_steps=[state["step"] for state in states],
        fused=True,
        lr=settings["lr"],
        beta1=beta1,
        beta2=beta2,
        eps=settings["eps"],
        weight_decay=settings["weight_decay"],
        decoupled_weight_decay=settings["decoupled_weight_decay"],
        amsgrad=False,
        maximize=False,
    )


def stock_state(param: Tensor, is_adam: bool, is_whole: bool) -> dict[str, Tensor]:
    """What the stock rule keeps for a parameter, before its first step."""
    if not is_adam:  # for a compressed tensor, this is the momentum of weight decay alone
        return {"momentum_buffer": torch.zeros_like(param)}
    state = {"step": torch.zeros((), device=param.device, dtype=torch.float32)}
    if is_whole:
        state["exp_avg"] = torch.zeros_like(param)
    state["exp_avg_sq"] = torch.zeros_like(param)
    return state


def gradient_of(param: Tensor) -> Tensor:
    """The parameter's gradient, or zeros if it has none."""
    grad = param.grad
    return torch.zeros_like(param) if grad is None else laid_out_like(grad, param)


def laid_out_like(tensor: Tensor, param: Tensor) -> Tensor:
    """`tensor` in the parameter's memory order, which the fused steps rely on."""
    return tensor if tensor.stride() == param.stride() else torch.empty_like(param).copy_(tensor)


# -------------------------------- Appendix: laying out the buckets --------------------------------

BUCKET_ENTRIES = 1 << 22  # a bucket has about this many weights, or a third of them all if that is more
BLOCK = LINES**2  # entries; a tensor takes whole blocks, so that `select_exact` can fold it twice


def is_compressed(param: Tensor, compress_ratio: float, dense_below: int | None) -> bool:
    if compress_ratio == 1 or param.numel() == 0:
        return False
    return dense_below is None or (param.dim() > 1 and param.numel() >= dense_below)


def make_buckets(
    param_groups: list[dict[str, Any]], compressed: set[Tensor], with_velocity: bool
) -> list[Bucket]:
    """Each bucket holds compressed tensors of one parameter group, in the order of their sizes."""
    trainable = sum(param.numel() for param in params_in(param_groups) if param.requires_grad)
    bucket_entries = max(BUCKET_ENTRIES, trainable // 3)
    members: dict[tuple[int, int], list[Tensor]] = {}  # by their group, and by their third of the weights
    entries = 0
    for group_index, settings in enumerate(param_groups):
        for param in sorted(settings["params"], key=Tensor.numel, reverse=True):
            if param in compressed:
                members.setdefault((group_index, entries // bucket_entries), []).append(param)
                entries += param.numel()

    buckets = []
    for (group_index, _), params in members.items():
        starts = {}
        size = 0
        for param in params:
            starts[param] = size
            size += padded(param.numel())
        weights = params[0].new_zeros(size)
        velocity = weights.new_zeros(size if with_velocity else 0)
        buckets.append(Bucket(weights, velocity, torch.zeros_like(weights), starts, group_index))
    return buckets


def padded(size: int) -> int:
    return math.ceil(size / BLOCK) * BLOCK


def view_like(flat: Tensor, param: Tensor) -> Tensor:
    """A view of the start of `flat`, with the parameter's shape and memory order."""
    return flat.as_strided(param.shape, param.stride())


CHANGED_FORM = "parameters were moved, cast or resized: build a new optimizer"


def view_in_flat(flat: Tensor, start: int, param: Tensor) -> Tensor:
    """A view of `flat` through a separate storage object, so that `torch.save` writes only this part."""
    stop = start + param.numel()
    storage = flat.untyped_storage()[start * flat.itemsize : stop * flat.itemsize]
    return flat.new_empty(0).set_(storage, 0, param.shape, dense_strides(param))


def move_into(view: Tensor, param: Tensor) -> None:
    """Move the parameter into `view`, if it is not there. Assigning to `param.data` moves it out."""
    if (param.shape, param.dtype, param.device) != (view.shape, view.dtype, view.device):
        raise RuntimeError(CHANGED_FORM)
    if param.data_ptr() != view.data_ptr():
        view.copy_(param.detach())
        param.data = view


def dense_strides(param: Tensor) -> tuple[int, ...]:
    """The strides of a tensor in the parameter's memory order, which fused optimizers rely on."""
    return torch.empty_like(param, device="meta").stride()


# ----------------------------------- Appendix: saving and loading -----------------------------------

PATIENCE = timedelta(seconds=30)  # how long state_dict() and load_state_dict() wait for the other ranks


def dense_below_for(shapes: list[list[int]], asked: int | None) -> int | None:
    """Saved residuals have these shapes, and their tensors must stay compressed, however small they are.

    Unless a number was asked for, the others stay whole, and so keep their first moments.
    """
    if not shapes:
        return asked
    if any(len(shape) < 2 for shape in shapes):
        return None
    smallest = min(math.prod(shape) for shape in shapes)
    return smallest if asked is None else min(smallest, asked)


def require_all_ranks(call: str, group: dist.ProcessGroup | None) -> None:
    """Raise if only some ranks make `call`. Unlike a collective's timeout, this leaves the group usable."""
    group = group or dist.group.WORLD
    assert group is not None
    store = group.get_group_store()
    arrivals = store.add("arrivals", 1)  # at this meeting and at all earlier ones
    meeting = f"meeting {(arrivals - 1) // group.size()}"
    if arrivals % group.size() == 0:  # this rank is the last to arrive
        store.set(meeting, "")
    try:
        store.wait([meeting], PATIENCE)
    except RuntimeError:
        store.add("arrivals", -1)
        raise RuntimeError(f"every rank must call {call}(): some had not after {PATIENCE}") from None


def gather_rows(
    value: Tensor, empty_like: Callable[..., Tensor], group: dist.ProcessGroup | None
) -> Tensor | None:
    """Every rank's `value`, stacked on rank 0's CPU. They come in turn, so that a device holds only one."""
    rank, world_size = dist.get_rank(group), dist.get_world_size(group)
    rows = empty_like(value.expand(world_size, *value.shape), device="cpu") if rank == 0 else None
    for source in range(world_size):
        row = value.contiguous() if source == rank else value.new_empty(value.shape)
        if source != 0:
            dist.broadcast(row, group=group, group_src=source)
        if rows is not None:
            rows[source] = row
        # Rank 0's disk may be slow. A rank that ran ahead would start NCCL's timeout for its later rows.
        torch.get_device_module(value.device).synchronize(value.device)
    return rows


def scatter_rows(saved: Tensor, value: Tensor, group: dist.ProcessGroup | None) -> None:
    """Fill `value` from rank 0's `saved`: with this rank's row, or with the mean row if it has no own."""
    rank, world_size = dist.get_rank(group), dist.get_world_size(group)
    has_rows = saved.dim() > value.dim()
    if has_rows and len(saved) != world_size:
        saved = saved.mean(0)
    for destination, row in enumerate(saved.expand(world_size, *value.shape)):
        row = row.to(value, copy=True).contiguous()
        dist.broadcast(row, group=group, group_src=0)
        if destination == rank:
            value.copy_(row)


def broadcast_object(value: Any, source: int, device: torch.device, group: dist.ProcessGroup | None) -> Any:
    """A copy of the source rank's value. torch's own call for this needs numpy."""
    is_source = dist.get_rank(group) == source
    stream = io.BytesIO()
    if is_source:
        torch.save(value, stream)
    data = bytearray(stream.getvalue())
    length = torch.tensor([len(data)], device=device)
    dist.broadcast(length, group=group, group_src=source)
    if not is_source:
        data = bytearray(int(length))
    on_host = torch.frombuffer(data, dtype=torch.uint8)  # it shares the memory of `data`
    message = on_host.to(device)
    dist.broadcast(message, group=group, group_src=source)
    on_host.copy_(message)
    return torch.load(io.BytesIO(data), weights_only=False)  # it comes from a rank, not from a file


# ------------------------------- Appendix: keeping the replicas equal -------------------------------

DRIFTED = (
    "the ranks' weights have drifted apart: give every rank the same learning rate (schedule "
    "it by an all-reduced loss), and the same edits of weights"
)
DRIFT = 1e-5  # the fingerprints of equal weights may differ by this much, to allow for rounding


def columns_of(params: Iterable[Tensor]) -> list[list[Tensor]]:
    """A view of the middle column of each weight, grouped by kind. The drift check reads only these."""
    columns = []
    for param in params:
        column = param.detach()
        while column.dim() > 1 and column.numel():
            column = column.select(1, column.shape[1] // 2)
        columns.append(column if column.dim() == 1 else column.flatten())
    return group_by_kind(columns)


@torch.no_grad()
def fingerprint_row(columns: list[list[Tensor]], rank: int, world_size: int) -> Tensor:
    """A checksum of the weights in this rank's place, and zeros elsewhere. An all-reduce fills the row."""
    device = columns[0][0].device
    sample = torch.cat([torch.cat(same).real.to(device, torch.float32) for same in columns])
    projection = torch.arange(len(sample), device=device).cos()  # changes often cancel in a plain sum
    row = sample.new_zeros(world_size)
    row[rank] = (sample * projection).sum() / (sample.norm() + 1e-30)
    return row


def drift_of(fingerprints: Tensor) -> Tensor:
    return fingerprints.max() - fingerprints.min()


def group_by_kind(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group tensors by dtype and device, as a GPU can then work on a whole group in one launch."""
    groups: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    return list(groups.values())


def start_from_rank_0(params: list[Tensor], model: nn.Module | None, group: dist.ProcessGroup | None) -> None:
    if model is not None:
        params = list(dict.fromkeys([*params, *model.parameters()]))
    require_untied(params)
    copy_from_rank_0(params, group)
    if model is not None:
        copy_buffers_from_first(list(model.buffers()), params[0].device, group)


def require_untied(params: list[Tensor]) -> None:
    addresses = [param.data_ptr() for param in params if param.numel()]
    if len(set(addresses)) < len(addresses):
        raise ValueError("two parameters are tied through `.data`, which is not kept: share one Parameter")


@torch.no_grad()
def copy_from_rank_0(params: list[Tensor], group: dist.ProcessGroup | None) -> None:
    for param in params:
        value = param.contiguous()
        dist.broadcast(value, group=group, group_src=0)
        param.copy_(value)


@torch.no_grad()
def sync_buffers_of(model: nn.Module, device: torch.device, group: dist.ProcessGroup | None) -> None:
    """BatchNorm's statistics become the ranks' mean, and all other buffers become rank 0's."""
    others = []
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer /= dist.get_world_size(group)
            dist.all_reduce(buffer, group=group)
        else:
            others.append(buffer)
    copy_buffers_from_first(others, device, group)


def copy_buffers_from_first(
    buffers: list[Tensor], device: torch.device, group: dist.ProcessGroup | None
) -> None:
    """They are pickled, because a backend cannot send every dtype and layout, and their shapes may differ."""
    if buffers:
        values = broadcast_object([buffer.to("cpu", copy=True) for buffer in buffers], 0, device, group)
        for buffer, value in zip(buffers, values, strict=True):
            overwrite(buffer, value)


@torch.no_grad()
def overwrite(tensor: Tensor, value: Tensor) -> None:
    """A buffer may be sparse, or an expanded view, or have a shape that it learns, as a quantiser's does."""
    if tensor.layout != torch.strided or (tensor.shape == value.shape and 0 not in tensor.stride()):
        tensor.copy_(value)
    else:
        tensor.data = value.to(tensor.device, tensor.dtype, copy=True)


# ----------------------------------------- Appendix: guards -----------------------------------------


class Guard:
    """Refuses what would silently spoil a step, or crash the fused kernels, which check nothing."""

    def __init__(
        self, param_groups: list[dict[str, Any]], state: dict[Tensor, Any], views: dict[Tensor, Tensor]
    ) -> None:
        """`views` has the places of the compressed parameters in their buckets."""
        self.params = list(state)  # the trainable ones
        self.views = views
        self.group_sizes = [len(settings["params"]) for settings in param_groups]
        self.all_params = params_in(param_groups)
        self.layout = layout_of(self.all_params)
        self.forms = {param: torch.empty_like(param, device="meta") for param in self.params}
        self.device = self.params[0].device
        self.state = state_tensors(state)
        self.accumulated: dict[int, int] = {}  # the ids of this backward's gradients, by their parameters'
        self.backward = -1  # the number of that backward
        reference = weakref.ref(self)  # the hooks must not keep a dropped optimizer alive

        def hook(param: Tensor) -> None:
            if guard := reference():
                guard.on_gradient(param)

        self.handles = [param.register_post_accumulate_grad_hook(hook) for param in self.params]

    def on_gradient(self, param: Tensor) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True would differentiate one rank's gradient: use autograd.grad")
        backward = torch._C._current_graph_task_id()
        if backward != self.backward:
            self.backward = backward
            self.accumulated = {}
            after_backward(self.refuse_bucket_views)
            after_backward(lambda: refuse_torch_ddp(self.params))
        self.accumulated[id(param)] = id(param.grad)

    def refuse_bucket_views(self) -> None:
        """With `gradient_as_bucket_view`, torch's DDP replaces each gradient, and then averages it unseen."""
        for param in self.params:
            grad = param.grad
            if grad is not None and grad._base is not None and self.accumulated.get(id(param)) != id(grad):
                raise RuntimeError(WRAPPED)

    def check(self, param_groups: list[dict[str, Any]], state: dict[Tensor, Any]) -> None:
        """Call this before each step. It moves weights that were assigned to back into their buckets."""
        all_params = params_in(param_groups)
        layout = layout_of(all_params)
        if [len(settings["params"]) for settings in param_groups] != self.group_sizes:
            raise RuntimeError(OTHER_GROUPS)
        if layout != self.layout:
            self.check_parameters(all_params)
            self.layout = layout_of(all_params)
        tensors = state_tensors(state)
        if len(tensors) != len(self.state) or not all(map(operator.is_, tensors, self.state)):
            raise RuntimeError(OTHER_STATE)

    def check_parameters(self, all_params: list[Tensor]) -> None:
        if [id(param) for param in all_params] != [id(param) for param in self.all_params]:
            raise RuntimeError(OTHER_GROUPS)
        if any(param.requires_grad and param not in self.forms for param in all_params):
            raise RuntimeError("parameters were unfrozen: build a new DGCOptimizer")
        require_untied(self.params)
        for param in self.params:
            form = self.forms[param]
            if (param.shape, param.dtype, param.device) != (form.shape, form.dtype, self.device):
                raise RuntimeError(CHANGED_FORM)
            if param in self.views:
                move_into(self.views[param], param)
            elif param.stride() != form.stride():  # its state has the memory order that it had
                param.data = torch.empty_like(form, device=self.device).copy_(param)

    def close(self) -> None:
        for handle in self.handles:
            handle.remove()


def state_tensors(state: dict[Tensor, Any]) -> list[Tensor]:
    return [tensor for entries in state.values() for tensor in entries.values()]


OTHER_GROUPS = "the parameter groups have other members: build a new DGCOptimizer"
OTHER_STATE = (
    "optimizer.state was replaced, with its unsent residuals: use load_state_dict(), or build a new one"
)


WRAPPED = "the model is wrapped in DistributedDataParallel, which averages too: use it unwrapped"


def refuse_torch_ddp(params: list[Tensor]) -> None:
    """Raise if a later callback of this backward, such as DistributedDataParallel's, rewrites a gradient."""

    def versions() -> list[tuple[int, int]]:
        grads = [param.grad for param in params]
        return [(id(grad), grad._version) for grad in grads if grad is not None]

    before = versions()

    def check() -> None:
        if versions() != before:
            raise RuntimeError(WRAPPED)

    after_backward(check)  # queued from within a callback, it runs after all the others


# ------------------------------------- Appendix: small helpers --------------------------------------


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward ends. torch has no public name for that."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def layout_of(params: list[Tensor]) -> list[tuple[object, ...]]:
    """This changes when a parameter is replaced, frozen, unfrozen, moved, cast or resized."""
    return [(id(param), param.requires_grad, param.data_ptr(), param.shape) for param in params]


def params_in(param_groups: list[dict[str, Any]]) -> list[Tensor]:
    return [param for settings in param_groups for param in settings["params"]]


def clip_factor(norm: float, max_norm: float | None) -> float:
    """What to multiply gradients of this norm by. It is the rule of torch's `clip_grad_norm_`."""
    if max_norm is None:
        return 1.0
    if max_norm <= 0:
        raise ValueError(f"gradients cannot be clipped to a norm of {max_norm}: pass None for no clipping")
    return min(1.0, max_norm / (norm + 1e-6))


if __name__ == "__main__":
    main()
