"""ZeRO-1, or optimizer state sharding (OSS): data parallel, with that state split over the ranks.

The weights lie in one flat buffer, cut into buckets, and each rank owns an equal shard of every
bucket. An all-reduce is a reduce-scatter and then an all-gather. We step between the two, so a
rank needs optimizer state for its own shards only, and sends no more than data parallel does.

    flat weights   | bucket 0    | bucket 1    | bucket 2    |
    owner          |  0   |  1   |  0   |  1   |  0   |  1   |

    compute   backward: 2  1  0     | step own shards | load the next batch     | forward
    network   gradients to owners: 2  1  0            | weights to all: 0  1  2

The weights travel during loading only if you call `overlap_forward`; otherwise `step` waits for them.
With S bytes of weights on W ranks, a rank keeps the weights, the gradients and 1/W of the
optimizer's state, and sends 2S(W-1)/W bytes a step. Paper: Rajbhandari et al., arXiv 1910.02054.

    torchrun --nproc_per_node=2 train_oss.py

In your own loop, after `dist.init_process_group()`, one line changes:

    from train_oss import ShardedOptimizer

    optimizer = ShardedOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
    for inputs, targets in batches:  # this rank's slice of each batch
        optimizer.zero_grad()
        loss_fn(model(inputs), targets).backward()
        optimizer.step()
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
import time
import warnings
import weakref
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.optim.optimizer import Optimizer, ParamsT
from torch.utils._pytree import tree_map_only

if TYPE_CHECKING:
    from fourways.flags import Parser


def plain_loop(
    model: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor]],
    loss_fn: Callable[[Tensor, Tensor], Tensor],
    *,
    lr: float,
    momentum: float = 0.9,
) -> None:
    """The whole algorithm. Every rank calls it, with its own equal slice of each batch.

    w is all weights end to end, and g_r the gradient of rank r's mean loss. x[r] is the r-th of W
    equal shards of x. The velocity u is the optimizer's state, and rank r keeps u[r] alone.
    """
    rank, world_size = dist.get_rank(), dist.get_world_size()
    for param in model.parameters():
        dist.broadcast(param.detach(), src=0)  # all start from rank 0's weights
    params = [param for param in model.parameters() if param.requires_grad]
    sizes = [param.numel() for param in params]
    padding = params[0].new_zeros(-sum(sizes) % world_size)  # makes the shards equal
    weights = torch.cat([param.detach().flatten() for param in params] + [padding])
    shards = list(weights.chunk(world_size))  # views: writing a shard writes `weights`
    velocity = torch.zeros_like(shards[rank])

    for inputs, targets in batches:
        loss = loss_fn(model(inputs), targets)
        gradients = torch.autograd.grad(loss, params)  # as a list, and not in `param.grad`
        flat = torch.cat([gradient.flatten() for gradient in gradients] + [padding]) / world_size

        mean = torch.empty_like(velocity)
        dist.reduce_scatter(mean, list(flat.chunk(world_size)))  # g[r] = (g_0[r] + ... + g_W-1[r]) / W
        velocity.mul_(momentum).add_(mean)  # u[r] = momentum * u[r] + g[r]
        updated = shards[rank] - lr * velocity  # w[r] = w[r] - lr * u[r]
        dist.all_gather(shards, updated)  # w = w[0], ..., w[W-1]

        for param, values in zip(params, weights[: sum(sizes)].split(sizes), strict=True):
            param.detach().copy_(values.view_as(param))


# ------------------------ The program, which needs common.py and fourways/ ------------------------


def make_parser() -> Parser:
    from fourways import flags  # imported here, so that this file alone needs only torch

    parser, own = flags.make_parser("oss", __doc__)
    own.add_argument("--no-overlap-forward", action="store_true", help="wait for the weights in step()")
    return parser


def main(argv: list[str] | None = None) -> None:
    if TYPE_CHECKING or not __package__:
        import common
    else:  # as pip installs it
        from . import common

    with common.open_job("oss", make_parser(), argv) as job:
        args = job.args
        model = job.build_model(cast=True)
        optimizer = ShardedOptimizer(
            job.param_groups(model),
            job.optimizer_class,
            model=model,
            max_grad_norm=args.clip_grad,
            free_gradients=True,
            master_weights=job.half_weights,
            **job.optimizer_options,
        )
        if not args.no_overlap_forward:
            optimizer.overlap_forward(model)
        job.start(model, optimizer)

        for batch in job.batches():
            optimizer.zero_grad()
            for micro_batch in job.split(batch):
                with nullcontext() if micro_batch.last else optimizer.no_sync():
                    job.scaled_loss(model, micro_batch).backward()
            optimizer.step()
            job.end_step()
        job.finish()


# ------------------------------------------ The class -------------------------------------------


BUCKET_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}  # "cuda" stands for any accelerator
FIRST_BUCKET_BYTES = 1 << 18
BUCKETS_IN_FLIGHT = 6  # bounds the memory of the copies that are being sent
ALIGNMENT = 16  # bytes; each tensor starts on a multiple, as GPU kernels like
PATIENCE = 30.0  # seconds that state_dict() and load_state_dict() wait for the other ranks
# These step each element on its own, so they can step any slice of a tensor.
_ELEMENT_WISE = "SGD Adam AdamW RMSprop Adagrad Adadelta Adamax NAdam RAdam ASGD Rprop"
_after_backward = torch.autograd.Variable._execution_engine.queue_callback
SCALAR_STATE = ("step", "mu_product", "eta", "mu")  # state that has one value a tensor, and is not sharded


class Part(NamedTuple):
    """The run of one parameter's elements that falls into a bucket, or into a shard."""

    param: Tensor
    source: slice  # where the run lies in the flattened parameter
    target: slice  # and where it lies in the bucket or the shard


class Bucket(NamedTuple):
    """A span of the flat buffer, which is reduced and gathered as one."""

    weights: Tensor
    parts: list[Part]  # of the whole bucket
    owned: list[tuple[Part, Tensor]]  # the parts of this rank's shard, each with the view that is stepped
    master: Tensor | None = None  # a float32 copy of this rank's shard, which is stepped instead of it
    shards: Sequence[Tensor] = ()  # `weights`, split by owner


class _Reduction(NamedTuple):
    """A bucket's reduce-scatter in flight. Once `works` are done, `terms` add up to this rank's shard."""

    bucket: int
    works: list[dist.Work]
    terms: list[Tensor]


class ShardedOptimizer(Optimizer):
    """An optimizer whose state is sharded over the ranks.

    It is `plain_loop` with these changes:

    - The parameters live in the flat buffer, so weights arrive in place, with no copy.
    - Buckets. The buffer is cut into buckets, and each of those into shards. A hook sends a
      bucket once backward has filled it, so the reduce-scatter hides behind backward.
    - `overlap_forward(model)` hides the all-gather behind the loading of the next batch.
    - `free_gradients` drops each gradient once it is sent, so a rank keeps 1/W of them.
    - `master_weights` steps float32 copies of half-precision shards, so small steps add up.
    - Any optimizer that updates each tensor independently. `optimizer_class` steps, and gets the
      keywords not named here. torch's element-wise classes step equal flat slices. Any other class,
      such as Muon, steps whole tensors. Each has one owner, so the shards are only roughly equal.

    The result equals single-process training if the loss is a sum over samples or tokens divided by their
    count, and the layers treat each sample independently. BatchNorm, a contrastive loss or a router's
    balancing loss sees only one rank's slice.

    Every rank builds it, runs backward and steps. The constructor broadcasts `params` from rank 0. Given
    the model, as `params` or as `model`, it broadcasts all of the model's parameters and buffers.

    `param.grad` is never averaged, and must not be edited. `step` divides the mean
    gradient by the attribute `loss_scale`, and then clips it to `max_grad_norm`. With clipping on,
    `grad_norm` is the norm before clipping. If a gradient is not finite, `step` updates nothing and
    sets `step_skipped`.
    """

    _step_supports_amp_scaling = True  # so that GradScaler reaches step(), which refuses it
    _empty_like: Any = torch.empty_like  # for `state_dict()`; a caller may set one that is backed by a file
    _in_backward: bool

    def __init__(
        self,
        params: ParamsT | nn.Module,
        optimizer_class: Callable[..., Optimizer],
        *,
        model: nn.Module | None = None,
        group: dist.ProcessGroup | None = None,
        max_grad_norm: float | None = None,
        free_gradients: bool = False,
        master_weights: bool = False,
        **options: Any,
    ) -> None:
        if isinstance(params, nn.Module):
            model, params = params, params.parameters()
        params = list(params)  # type: ignore[assignment]
        super().__init__(params, {})
        self.group = group
        self.rank = dist.get_rank(group)
        self.world_size = dist.get_world_size(group)
        self.max_grad_norm = max_grad_norm
        self.free_gradients = free_gradients
        self.master_weights = master_weights
        self.loss_scale = 1.0
        self.step_skipped = False
        self.grad_norm: float | None = None
        self.bytes_sent = 0.0
        # Each wait runs inside `timer("wait")`, for a loop that wants to time it.
        self.timer: Callable[[str], AbstractContextManager[Any]] = nullcontext

        self._params = [param for param in self._all_params() if param.requires_grad]
        if len(devices := {param.device for param in self._params}) != 1:
            raise ValueError(f"give ShardedOptimizer trainable parameters on one device, not {devices}")
        base_class = getattr(optimizer_class, "func", optimizer_class)  # it may be a functools.partial
        self._whole_tensors = all(base_class is not getattr(optim, name) for name in _ELEMENT_WISE.split())
        model = nn.Module() if model is None else model
        for tensor in dict.fromkeys([*self._all_params(), *model.parameters(), *model.buffers()]):
            tensor.detach().copy_(self._broadcast(tensor.detach()))
        self._flat_views: dict[Tensor, Tensor] = {}  # each parameter's place in the flat buffer
        # The runs of each parameter's elements that this rank owns, and the views that it steps for them.
        # A run of None is the whole tensor, in its own shape.
        self._shard_views: dict[Tensor, list[tuple[slice | None, Tensor]]] = defaultdict(list)
        self._buckets = self._make_buckets()
        self._members = [{part.param for part in bucket.parts} for bucket in self._buckets]
        self.inner = self._make_inner(optimizer_class, params, options)
        self._adopt_inner()
        for name in "train", "eval":  # a schedule-free optimizer has these
            if hasattr(self.inner, name):
                setattr(self, name, functools.partial(self._switch_mode, name))
        self.masters = [bucket.master for bucket in self._buckets if bucket.master is not None]

        # gloo's own reduce-scatter and all-gather are three times slower than plain sends.
        self._use_sends = self._params[0].is_cpu
        self._peers = [(self.rank + shift) % self.world_size for shift in range(1, self.world_size)]
        self._smallest = min(self._params, key=Tensor.numel)
        self._sync = True
        self._unsent_count: int  # the first so many buckets are still to be sent
        self._reducing: deque[_Reduction] = deque()
        self._discard_reductions()
        self._all_gather_works: list[dist.Work] = []  # in flight
        self._stepped: set[Tensor] = set()  # parameters whose masters may differ from their weights
        self._overlap = _WaitForWeights(self)
        owner = weakref.ref(self)  # the hooks must not keep a dropped optimizer alive

        def hook(param: Tensor) -> None:
            if optimizer := owner():
                optimizer._on_gradient(param)

        self._hooks = [param.register_post_accumulate_grad_hook(hook) for param in self._params]

    # One step, in running order. First, during backward, each shard of the gradients goes to its owner.

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._discard_reductions()
        super().zero_grad(set_to_none)

    def _on_gradient(self, param: Tensor) -> None:
        """Backward calls this as it completes each gradient."""
        # param.grad still includes earlier backwards, so we discard their means. A freed one does not.
        if not (self._in_backward or self.free_gradients):
            self._discard_reductions()
        if param in self._ready:
            self._check_not_yet_sent(param)
        if not self._sync:
            return
        if not self._in_backward:
            self._in_backward = True
            self._unsent_count = len(self._buckets)
            _after_backward(self._finish_backward)
        self._ready.add(param)
        # All ranks must send in the same order, so a full bucket may wait its turn.
        while self._unsent_count and self._members[self._unsent_count - 1] <= self._ready:
            self._send_bucket()

    def _finish_backward(self) -> None:
        """Send the buckets that backward left incomplete."""
        while self._unsent_count:
            self._send_bucket()
        self._in_backward = False

    @torch.no_grad()
    def _send_bucket(self) -> None:
        """Start the next bucket's reduce-scatter."""
        self._average_shards(keep=BUCKETS_IN_FLIGHT - 1)
        self._unsent_count -= 1
        bucket = self._buckets[self._unsent_count]
        flat = self._pack(bucket)
        shards = flat.split([len(shard) for shard in bucket.shards])
        own = shards[self.rank]
        if self._use_sends and self._peers:
            received = {peer: torch.empty_like(own) for peer in self._peers}
            works = self._post(dist.irecv, received) + self._post(dist.isend, shards)
            terms = [*received.values(), own]
        elif self._whole_tensors:  # unequal shards need a `reduce` each, which overwrites its input
            copies = [shard.clone() for shard in shards]
            terms = [copies[self.rank]]
            works = self._for_each_owner(dist.reduce, "group_dst", copies)
        else:
            terms = [torch.empty_like(own)]
            works = [_reduce_scatter(terms[0], flat, group=self.group, async_op=True)]
        self._reducing.append(_Reduction(self._unsent_count, works, terms))
        self.bytes_sent += flat.nbytes - own.nbytes

    def _pack(self, bucket: Bucket) -> Tensor:
        """The bucket's gradients, laid out like its weights, with zeros where there is none."""
        pieces, finished, end = [], [], 0
        for param, source, target in bucket.parts:
            if (grad := param.grad) is None:
                continue
            if target.start > end:
                pieces.append(param.new_zeros(target.start - end))
            pieces.append(_flatten_like(grad, param)[source])
            end = target.stop
            if source.start == 0:  # buckets leave from the end, so all of this parameter has now left
                finished.append(param)
        if padding := len(bucket.weights) - end:
            pieces.append(bucket.weights.new_zeros(padding))
        self._record_or_free_gradients(finished)
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0].contiguous()

    def _average_shards(self, keep: int = 0) -> None:
        """Complete the oldest reductions, until only `keep` are in flight."""
        while len(self._reducing) > keep:
            index, works, (total, *others) = self._reducing.popleft()
            self._wait_for(works)
            if self.master_weights:
                total = total.to(_at_least_float32(total))
            for other in others:
                total += other
            total /= self.world_size
            if index in self._grad_shards:  # reentrant checkpointing can send a bucket more than once
                total += self._grad_shards[index]
            self._grad_shards[index] = total

    # Then the ranks agree on the norm, each steps its own shards, and the new weights go to all.

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.wait()
        if not (self._reducing or self._grad_shards):  # no backward has sent the gradients
            self._unsent_count = len(self._buckets)
            self._finish_backward()
        self._average_shards()
        self._check_before_step()
        norm, used = self._all_reduce_step_info()
        self.step_skipped = not math.isfinite(norm)
        self.grad_norm = None if self.max_grad_norm is None else norm
        if not self.step_skipped:
            clip = 1.0 if self.max_grad_norm is None else min(1.0, self.max_grad_norm / (norm + 1e-6))
            self._update(used, scale=clip / self.loss_scale)
            self._all_gather_weights()
        self._discard_reductions()
        if self.free_gradients:
            super().zero_grad()
        if self._overlap.compiled or not self._overlap.forward_ran:  # no hook would wait for the weights
            self.wait()
        self._overlap.forward_ran = False
        return loss

    def _all_reduce_step_info(self) -> tuple[float, set[Tensor]]:
        """One all-reduce finds the global norm, a check of the settings, and the parameters in use."""
        norms = [
            torch.linalg.vector_norm(shard, dtype=_at_least_float32(shard))
            for shard in self._grad_shards.values()
        ]
        own_square = (torch.stack(norms).double() / self.loss_scale).square().sum()
        checksum = self._settings_checksum()
        counts = torch.tensor([checksum, checksum**2] + [param in self._sent for param in self._params])
        step_info = torch.cat([own_square.view(1), counts.to(own_square, non_blocking=True)])
        with self.timer("wait"):  # the step's one wait for the device
            dist.all_reduce(step_info, group=self.group)
            total_square, checksum_sum, sum_of_squares, *use_counts = step_info.tolist()
        if checksum_sum**2 != self.world_size * sum_of_squares:  # (Σc)² = WΣc² only if all c are equal
            raise RuntimeError(DRIFTED)
        return math.sqrt(total_square), set(itertools.compress(self._params, use_counts))

    def _update(self, used: set[Tensor], scale: float) -> None:
        self._adopt_weight_edits()
        self._stepped |= used
        for index, bucket in enumerate(self._buckets):
            mean = self._grad_shards[index]
            if scale != 1:
                mean *= scale
            for part, view in bucket.owned:
                if part.param in used:
                    view.grad = mean.as_strided(view.shape, view.stride(), part.target.start)
        _copy_settings(self, self.inner)
        with self._shards_as_params():
            self.inner.step()
        for bucket in self._buckets:
            for _, view in bucket.owned:
                view.grad = None

    @contextmanager
    def _shards_as_params(self) -> Iterator[None]:
        """For a whole-tensor optimizer, point each parameter that we own at its shard and mean gradient.

        That optimizer holds the model's own parameters. It leaves the others alone, as they get no gradient.
        """
        before = [(param, param.data, param.grad) for param in self._params if self._whole_tensors]
        for param, _, _ in before:
            param.grad = None
            for _, view in self._shard_views[param]:
                param.data, param.grad = view, view.grad
        try:
            yield
        finally:
            for param, data, grad in before:
                for _, view in self._shard_views[param]:
                    _rebind_to_flat(param, view)  # an optimizer may assign to `param.data`
                param.data, param.grad = data, grad

    def _all_gather_weights(self) -> None:
        """Start each bucket's all-gather."""
        # Post all receives first, or gloo's ready-to-receive notices would queue behind our own sends.
        for bucket in self._buckets if self._use_sends else []:
            self._all_gather_works += self._post(dist.irecv, bucket.shards)
        for bucket in self._buckets:
            own = bucket.shards[self.rank]
            if bucket.master is not None:
                own.copy_(bucket.master)
            if self._use_sends:
                self._all_gather_works += self._post(dist.isend, [own] * self.world_size)
            elif self._whole_tensors:
                self._all_gather_works += self._for_each_owner(dist.broadcast, "group_src", bucket.shards)
            else:
                self._all_gather_works.append(
                    _all_gather(bucket.weights, own, group=self.group, async_op=True)
                )
            self.bytes_sent += own.nbytes * len(self._peers)
        torch.autograd.graph.increment_version(self._params)

    def wait(self, param: Tensor | None = None) -> None:
        """Wait for the all-gathers of the last step. They bring every weight, so `param` is ignored."""
        works, self._all_gather_works = self._all_gather_works, []
        self._wait_for(works)

    def _discard_reductions(self) -> None:
        """Wait for the gradients in flight, and drop their means."""
        while self._reducing:
            self._wait_for(self._reducing.popleft().works)
        self._ready: set[Tensor] = set()  # parameters whose gradient backward has completed
        self._sent: dict[Tensor, object] = {}  # sent parameters, with `_version_of` their gradient
        self._grad_shards: dict[int, Tensor] = {}  # this rank's shard of the mean gradient, by bucket
        self._in_backward = False

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients without communicating."""
        before, self._sync = self._sync, False
        try:
            yield
        finally:
            self._sync = before

    # Fast paths.

    def _post(self, call: Any, by_rank: Any) -> list[dist.Work]:
        """Start to send or receive each peer's tensor. An empty message could hang gloo."""
        peer_is = "group_dst" if call is dist.isend else "group_src"
        return [
            call(by_rank[peer], group=self.group, **{peer_is: peer})
            for peer in self._peers
            if len(by_rank[peer])
        ]

    def _for_each_owner(self, collective: Any, root: str, shards: Sequence[Tensor]) -> list[dist.Work]:
        return [
            collective(shard, group=self.group, async_op=True, **{root: owner})
            for owner, shard in enumerate(shards)
            if len(shard)
        ]

    def overlap_forward(self, model: nn.Module) -> None:
        """Let `step()` return while the weights are in flight. The next `model(...)` waits for them.

        So they travel while the loop logs and loads its next batch. Call `wait()` before the program
        ends, and before you read the weights in any way but `model(...)` or `model.state_dict()`.
        """
        self._hooks += [
            model.register_forward_pre_hook(self._overlap.before_forward, prepend=True),
            model.register_state_dict_pre_hook(self._overlap.wait),
            model.register_load_state_dict_pre_hook(self._overlap.wait),
        ]

    # Guards.

    def _wait_for(self, works: list[dist.Work]) -> None:
        with self.timer("wait"):
            for work in works:
                work.wait()

    def _check_not_yet_sent(self, param: Tensor) -> None:
        sent_buckets = self._members[self._unsent_count :] if self._in_backward else []
        if any(param in members for members in [self._sent, *sent_buckets]):
            raise RuntimeError(
                "a gradient changed after it was sent: accumulate under no_sync(), drop gradients with "
                "optimizer.zero_grad(), and checkpoint with use_reentrant=False"
            )

    def _record_or_free_gradients(self, params: list[Tensor]) -> None:
        if self.free_gradients:
            # Small parameters keep a gradient of zeros, so that we notice if `clip_grad_norm_` edits it.
            small = [param for param in params if param.dim() < 2 or param is self._smallest]
            # Multiplying by 0 allocates them in one call. That call rejects an empty list, hence `and`.
            zeros = dict(zip(small, small and torch._foreach_mul(small, 0), strict=True))
            for param in params:
                param.grad = zeros.get(param)
        self._sent.update({param: _version_of(param.grad) for param in params})

    def _check_before_step(self) -> None:
        if hasattr(self, "found_inf"):  # GradScaler sets it
            raise RuntimeError("GradScaler sees one rank only: set optimizer.loss_scale instead")
        if any(_version_of(param.grad) != self._sent.get(param) for param in self._params if param.numel()):
            raise RuntimeError(
                "gradients changed after they were sent: clip with max_grad_norm=, unscale with "
                "optimizer.loss_scale, checkpoint with use_reentrant=False, and do not let the model be "
                "wrapped in DistributedDataParallel"
            )
        if any(param.requires_grad and param not in self._flat_views for param in self._all_params()):
            raise RuntimeError("parameters were unfrozen: build a new ShardedOptimizer")

    def _settings_checksum(self) -> int:
        """The ranks compare this. They step different shards, so nothing else would show unequal settings."""
        values = [self.loss_scale, self.max_grad_norm]
        for settings in self.param_groups:
            for value in _settings(settings).values():
                values += value if isinstance(value, tuple | list) else [value]
        numbers = [value for value in values if isinstance(value, float) or type(value) is int]
        text = " ".join(f"{number:.6g}" for number in numbers)
        return zlib.crc32(text.encode()) % 2**16  # small enough for exact sums of squares

    def _adopt_weight_edits(self) -> None:
        """Take on what other code did to the weights since the last step, such as loading them."""
        for param, view in self._flat_views.items():
            _rebind_to_flat(param, view)
        for bucket in self._buckets:
            if (master := bucket.master) is not None:
                shard = bucket.shards[self.rank]
                # Where the master no longer rounds to the weight, someone has set the weight.
                torch.where(master.to(shard.dtype) == shard, master, shard, out=master)

    # Setting up.

    def _all_params(self) -> list[Tensor]:
        return [param for settings in self.param_groups for param in settings["params"]]

    @torch.no_grad()
    def _make_buckets(self) -> list[Bucket]:
        """Move the weights into a buffer for each dtype, and cut those into buckets."""
        # Buckets are reduced in reverse order, so bucket 0 leaves when backward ends and overlaps nothing.
        # Hence the first buckets are small. Biases and norms go into them too: they come from every layer,
        # so their bucket fills last, and anywhere else it would hold up the rest.
        ordered = sorted(self._params, key=lambda param: param.dim() > 1)
        most = BUCKET_BYTES["cpu" if ordered[0].is_cpu else "cuda"]
        buckets: list[Bucket] = []
        for dtype in dict.fromkeys(param.dtype for param in ordered):
            align = ALIGNMENT // dtype.itemsize
            sizes = {param: _round_up(param.numel(), align) for param in ordered if param.dtype == dtype}
            # Count at least 4 bytes an element, as half-precision gradients may be summed in float32.
            limits = (
                min(most, FIRST_BUCKET_BYTES << n) / max(4, dtype.itemsize)
                for n in itertools.count(len(buckets))
            )
            if self._whole_tensors:
                sizes, layout = _shard_whole_tensors(sizes, limits, self.world_size)
            else:
                layout = _shard_equally(sum(sizes.values()), limits, self.world_size, align)
            flat = ordered[0].new_empty(sum(map(sum, layout)), dtype=dtype)
            offsets = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
            for param, offset in offsets.items():  # one at a time, so that the model is never held twice
                self._flat_views[param] = _view_in_flat(flat, offset, param)
                _rebind_to_flat(param, self._flat_views[param])
            for weights, lengths in zip(flat.split(list(map(sum, layout))), layout, strict=True):
                buckets.append(self._make_bucket(weights, weights.split(lengths), offsets))
        return buckets

    def _make_bucket(self, weights: Tensor, shards: Sequence[Tensor], offsets: dict[Tensor, int]) -> Bucket:
        stepped = shards[self.rank]
        master = None
        if self.master_weights and weights.dtype in (torch.bfloat16, torch.float16):
            stepped = master = stepped.float()
        owned = []
        for part in _parts(offsets, shards[self.rank]):
            source = part.source
            view = stepped[part.target]
            if self._whole_tensors:
                source, view = None, view.as_strided(part.param.shape, part.param.stride())  # type: ignore[assignment]
            self._shard_views[part.param].append((source, view))
            owned.append((part, view))
        return Bucket(weights, _parts(offsets, weights), owned, master, shards)

    def _make_inner(
        self, optimizer_class: Callable[..., Optimizer], params: Any, options: dict[str, Any]
    ) -> Optimizer:
        if self._whole_tensors:
            inner = optimizer_class(params, **options)
            # As deepcopy's memo, `small` replaces each parameter with its stand-in.
            _require_separate_tensors(
                inner, lambda small: optimizer_class(copy.deepcopy(params, small), **options)
            )
            return inner
        # With a view for each `Part`, a parameter keeps its settings and step count, and can be skipped.
        groups = [
            _settings(settings)
            | {"params": [view for p in settings["params"] for _, view in self._shard_views[p]]}
            for settings in self.param_groups
        ]
        return optimizer_class(groups, **options)

    def _adopt_inner(self) -> None:
        """Take the inner optimizer's state and settings as ours."""
        self.defaults, self.state = self.inner.defaults, self.inner.state
        if self._whole_tensors:
            self.param_groups = self.inner.param_groups
        _copy_settings(self.inner, self)

    @torch.no_grad()
    def _switch_mode(self, name: str) -> None:
        """Every rank calls this. The inner optimizer's `train` or `eval` may change the weights."""
        self.wait()
        self._adopt_weight_edits()
        with self._shards_as_params():
            getattr(self.inner, name)()
        self._all_gather_weights()
        self.wait()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "inner"):
            raise RuntimeError("the shards are fixed: build a new ShardedOptimizer with all groups")
        super().add_param_group(param_group)

    # Saving and loading. Both go a tensor at a time, so that no device holds the whole state.

    def state_dict(self) -> dict[str, Any]:
        """Every rank calls this. Rank 0 gets the stock optimizer's dict, on the CPU, and the others get {}.

        A parameter's float32 master is one more entry of its state, called `master`.
        """
        self.wait()
        _barrier_with_timeout(self.group, "state_dict")
        self._adopt_weight_edits()
        own = self.inner.state_dict()
        stepped = [tensor for settings in self.inner.param_groups for tensor in settings["params"]]
        states = {stepped[number]: state for number, state in own["state"].items()}
        whole = {param: state for param in self._params if (state := self._gather_state(param, states))}
        if self.rank:
            return {}
        self.state = whole  # type: ignore[assignment]
        try:
            return own | super().state_dict()
        finally:
            self.state = self.inner.state

    def _gather_state(self, param: Tensor, states: dict[Tensor, dict[str, Any]]) -> dict[str, Any]:
        """Join the state of a parameter's shards on rank 0. `source` is None for a whole tensor."""
        own = []
        for source, view in self._shard_views[param]:
            master = {"master": view} if view.dtype != param.dtype and param in self._stepped else {}
            own += [
                (source, *entry) for entry in (states.get(view if source else param, {}) | master).items()
            ]
        whole: dict[str, Any] = {}
        for owner in range(self.world_size):
            entries = self._broadcast(own, owner) if owner else own
            for source, key, value in [] if self.rank else entries:
                if source and torch.is_tensor(value) and value.dim():
                    if key not in whole:
                        whole[key] = self._empty_like(param, dtype=value.dtype, device="cpu")
                    _flatten_like(whole[key], param)[source] = value
                else:
                    whole[key] = tree_map_only(
                        Tensor, lambda t: self._empty_like(t, device="cpu").copy_(t), value
                    )
        return whole

    def _broadcast(self, value: Any, owner: int = 0) -> Any:
        """The owner's nested `value`. Its dense tensors travel as they are, and only the rest is pickled."""
        device = self._params[0].device
        box = [
            tree_map_only(
                Tensor, lambda tensor: tensor.to("meta" if _travels_as_tensor(tensor) else "cpu"), value
            )
        ]
        dist.broadcast_object_list(box, group=self.group, group_src=owner)

        def fill(tensor: Tensor) -> Tensor:
            tensor = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
            tensor = tensor.contiguous()
            dist.broadcast(tensor.ravel().view(torch.uint8), group=self.group, group_src=owner)
            return tensor

        return tree_map_only(_travels_as_tensor, fill, value if self.rank == owner else box[0])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank calls this, and all load rank 0's dict. It may come from any world size."""
        self.wait()
        _barrier_with_timeout(self.group, "load_state_dict")
        head = self._broadcast(None if self.rank else state_dict | {"state": {}})
        super().load_state_dict(head)
        _copy_settings(self, self.inner)
        numbers = [number for settings in head["param_groups"] for number in settings["params"]]
        states: dict[int, dict[str, Any]] = {}  # by the inner optimizer's numbers
        for number, param in zip(numbers, self._all_params(), strict=True):
            saved = self._broadcast(None if self.rank else state_dict["state"].get(number, {}))
            if "master" in saved:
                self._set_master(param, saved.pop("master"))
            for source, _ in self._shard_views[param]:
                # The inner optimizer numbers slices consecutively. A whole tensor keeps its number.
                states[len(states) if source else number] = _slice_state(saved, param, source)
        template = head if self._whole_tensors else self.inner.state_dict()
        with self._shards_as_params():  # or torch would cast the state to half precision
            self.inner.load_state_dict(
                template | {"state": {n: state for n, state in states.items() if state}}
            )
        self._adopt_inner()

    def _set_master(self, param: Tensor, value: Tensor) -> None:
        self._stepped.add(param)
        for source, view in self._shard_views[param]:
            if view.dtype != param.dtype:
                view.copy_(_flatten_like(value, param)[source] if source else value)

    def sync_buffers(self, model: nn.Module) -> None:
        """Average the model's BatchNorm statistics. Every rank calls this."""
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                dist.all_reduce(buffer.div_(self.world_size), group=self.group)

    def close(self) -> None:
        """Complete what is in flight, and remove the hooks."""
        self._discard_reductions()
        self.wait()
        for hook in self._hooks:
            hook.remove()


class _WaitForWeights:
    """The hook that `overlap_forward` puts on the model. It holds the optimizer weakly."""

    def __init__(self, optimizer: ShardedOptimizer | None = None) -> None:
        self.optimizer = weakref.ref(optimizer) if optimizer else lambda: None
        self.forward_ran = False  # since the last step
        self.compiled = False

        # A compiled graph cannot wait. This runs once, while the graph is traced, and ends the overlap.
        @torch.compiler.assume_constant_result
        def end_overlap() -> None:
            self.compiled = True
            self.wait()

        self.end_overlap = end_overlap

    def before_forward(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            self.end_overlap()
        else:
            self.forward_ran = True
            self.wait()

    def wait(self, *_: Any) -> None:
        if optimizer := self.optimizer():
            optimizer.wait()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copied or pickled model gets a hook that does nothing."""
        self.wait()
        return _WaitForWeights, ()


# -------------------------------------- The flat buffer --------------------------------------

# torch 2.14 renamed these two.
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def _round_up(size: float, unit: int) -> int:
    return math.ceil(size / unit) * unit


def _at_least_float32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _shard_equally(size: int, limits: Iterator[float], world_size: int, align: int) -> list[list[int]]:
    """For each bucket, the length of each rank's shard."""
    layout = []
    while size > 0:
        layout.append([_round_up(min(next(limits), size) / world_size, align)] * world_size)
        size -= sum(layout[-1])
    return layout


def _shard_whole_tensors(
    sizes: dict[Tensor, int], limits: Iterator[float], world_size: int
) -> tuple[dict[Tensor, int], list[list[int]]]:
    """Give each tensor one owner. Return `sizes` by bucket and owner, and each bucket's shard lengths."""
    owners = {}
    loads = [0] * world_size
    for param in sorted(sizes, key=sizes.__getitem__, reverse=True):  # the largest goes to the least loaded
        owners[param] = loads.index(min(loads))
        loads[owners[param]] += sizes[param]
    layout: list[list[int]] = []
    places = {}
    left = 0.0
    for param, size in sizes.items():
        if left <= 0:
            layout.append([0] * world_size)
            left = next(limits) * world_size  # so that most buckets have a tensor for each owner
        layout[-1][owners[param]] += size
        places[param] = len(layout), owners[param]
        left -= size
    return {param: sizes[param] for param in sorted(sizes, key=places.__getitem__)}, layout


def _parts(offsets: dict[Tensor, int], span: Any) -> list[Part]:
    """What a span of the flat buffer holds."""
    parts = []
    start = span.storage_offset()
    for param, offset in offsets.items():
        low = max(start, offset)
        high = min(start + len(span), offset + param.numel())
        if low < high:
            parts.append(Part(param, slice(low - offset, high - offset), slice(low - start, high - start)))
    return parts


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


def _flatten_like(tensor: Tensor, param: Tensor) -> Tensor:
    """The elements of `tensor` in the parameter's memory order."""
    if param.is_contiguous():
        return tensor.flatten()
    return tensor.permute(sorted(range(param.dim()), key=param.stride, reverse=True)).flatten()


def _settings(param_group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in param_group.items() if key not in ("params", "param_names")}


def _copy_settings(source: Optimizer, target: Optimizer) -> None:
    for old, new in zip(target.param_groups, source.param_groups, strict=True):
        old.update(_settings(new))


def _travels_as_tensor(value: Any) -> bool:
    return getattr(value, "layout", None) == torch.strided and value.numel() > 1


def _slice_state(state: dict[str, Any], param: Tensor, source: slice | None) -> dict[str, Any]:
    """A copy of a parameter's saved state, for a run of its elements or for all of them."""
    piece = dict(state)
    for key, value in state.items():
        if source and torch.is_tensor(value) and key not in SCALAR_STATE and value.shape == param.shape:
            piece[key] = _flatten_like(value, param)[source]
    return tree_map_only(Tensor, Tensor.clone, piece)


# ------------------------------------------ Guards -------------------------------------------

DRIFTED = (
    "the ranks' settings have drifted apart: give every rank the same learning rate (schedule "
    "it by an all-reduced loss), loss_scale and max_grad_norm"
)


def _version_of(grad: Tensor | None) -> tuple[int, int] | None:
    """This changes when a gradient is replaced, or edited in place."""
    return None if grad is None else (id(grad), grad._version)


def _require_separate_tensors(inner: Optimizer, make: Callable[[dict[int, Any]], Optimizer]) -> None:
    """Refuse an optimizer in which a tensor's step depends on other tensors' gradients, as timm's Lamb.

    `make` builds the optimizer on small stand-ins for the parameters. We run a few steps twice from
    the same random state, once with every second gradient scaled up. The other tensors must not notice.
    """
    params = [param for settings in inner.param_groups for param in settings["params"]]
    device = params[0].device
    results = set()
    try:
        for scale in 1, 100:
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                small = {id(p): torch.randn([min(4, n) for n in p.shape], device=device) for p in params}
                tensors = [tensor.requires_grad_() for tensor in small.values()]
                trial = make(small)
                getattr(trial, "train", bool)()  # a schedule-free optimizer needs it; bool() does nothing
                for _ in range(3):
                    for number, tensor in enumerate(tensors):
                        tensor.grad = torch.randn_like(tensor) * scale ** (number % 2)
                    trial.step()
            results.add(
                str(([tensor.tolist() for tensor in tensors[::2]], [*map(_settings, trial.param_groups)]))
            )
    except Exception as error:
        if not isinstance(inner, optim.LBFGS):  # which fails for lack of a closure
            return warnings.warn(
                f"could not check that the optimizer updates tensors independently: {error}", stacklevel=4
            )
    if len(results) != 1:
        raise ValueError(f"{type(inner).__name__} needs all tensors at once, so it cannot be sharded")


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
