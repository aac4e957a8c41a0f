"""ZeRO-1, or optimizer state sharding (OSS): data parallel, with that state split over the ranks.

The weights lie end to end in buckets, and each rank (process) owns an equal shard of every bucket. Data
parallel's all-reduce has two halves. A reduce-scatter gives each rank the sum of its own shard, and an
all-gather gives every rank all shards. We step between the two, so a rank needs optimizer state for its own
shards only, and sends as much as data parallel does.

    weights   | bucket 0    | bucket 1    | bucket 2    |
    owner     |  0   |  1   |  0   |  1   |  0   |  1   |

    compute   forward | backward: 2  1  0 |         | step own shards |
    network             gradients to owners: 2  1  0                    weights to all: 0  1  2

With S bytes of weights on W ranks, a rank keeps the weights and 1/W of the optimizer's state, and sends
2S(W-1)/W bytes a step. Once it has sent a gradient, it keeps only its own shard of that too, as in ZeRO-2.
Inside `no_sync()` it keeps the gradients whole. Paper: Rajbhandari et al., arXiv 1910.02054.

    torchrun --nproc_per_node=2 train_oss.py      # with common.py and fourways/ beside it

The class needs only torch 2.11 or later. Start the process group with "gloo" on CPUs, or with "nccl" and
`device_id=` on GPUs. Then, in your own loop:

    from train_oss import ShardedOptimizer

    optimizer = ShardedOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
    for inputs, targets in batches:  # this rank's slice of each batch
        optimizer.zero_grad()
        loss_fn(model(inputs), targets).backward()
        optimizer.step()
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import io
import itertools
import math
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.autograd.graph import Node
from torch.optim.optimizer import Optimizer, ParamsT
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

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

    w is a weight, and g_r the gradient of rank r's mean loss. x[r] is the r-th of W shards of a tensor x.
    The velocity u is the optimizer's state. Data parallel keeps all of it, but here rank r keeps only u[r].
    """
    rank, world_size = dist.get_rank(), dist.get_world_size()
    for param in model.parameters():
        dist.broadcast(param.detach(), src=0)  # all start from rank 0's weights
    params = [param for param in model.parameters() if param.requires_grad]
    velocities = [torch.zeros_like(param.flatten().tensor_split(world_size)[rank]) for param in params]

    for inputs, targets in batches:
        gradients = torch.autograd.grad(loss_fn(model(inputs), targets), params)  # g_r
        for param, gradient, velocity in zip(params, gradients, velocities, strict=True):
            mean_shards = (gradient.flatten() / world_size).tensor_split(world_size)  # their sum is the mean
            for owner, shard in enumerate(mean_shards):  # this loop is a reduce-scatter
                dist.reduce(shard, dst=owner)  # g[r] = (g_0[r] + ... + g_W-1[r]) / W, on rank r alone

            weights = param.detach().flatten()
            weight_shards = weights.tensor_split(world_size)  # views: writing a shard writes `weights`
            velocity.mul_(momentum).add_(mean_shards[rank])  # u[r] = momentum * u[r] + g[r]
            weight_shards[rank].sub_(velocity, alpha=lr)  # w[r] = w[r] - lr * u[r]

            for owner, shard in enumerate(weight_shards):  # this loop is an all-gather
                dist.broadcast(shard, src=owner)  # w = w[0], ..., w[W-1]
            param.detach().copy_(weights.view_as(param))  # in case `flatten` had to make a copy


# ------------------------ The program, which needs common.py and fourways/ ------------------------


def make_parser() -> Parser:
    from fourways import flags  # imported here, so that this file alone needs only torch

    parser, _ = flags.make_parser("oss", __doc__)
    return parser


def main(argv: list[str] | None = None) -> None:
    if TYPE_CHECKING or not __package__:
        import common
    else:  # as pip installs it
        from . import common

    with common.open_job("oss", make_parser(), argv) as job:
        model = job.build_model(cast=True)
        optimizer = ShardedOptimizer(
            job.param_groups(model),
            job.optimizer_class,
            model=model,
            max_grad_norm=job.args.clip_grad,
            master_weights=job.half_weights,
            **job.optimizer_options,
        )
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

BYTES_IN_FLIGHT = 16 << 20  # of earlier buckets' gradients, at most, as the next bucket leaves


class Bucket(NamedTuple):
    """Whole parameters, end to end in one flat tensor that is cut into a shard for each rank."""

    weights: Tensor  # the flat tensor
    shards: Sequence[Tensor]  # each rank's part of it
    master: Tensor  # what this rank steps: its own shard, or a float32 copy of it
    views: dict[Tensor, Tensor]  # each parameter's part of `weights`
    padding: list[Tensor]  # the zeros that follow each parameter
    pieces: dict[Tensor, Piece]  # what lies in this rank's shard of each parameter, if anything does
    ids: set[int]  # of the parameters; an id is quicker to look up than a tensor


class Piece(NamedTuple):
    """What this rank owns of a parameter."""

    view: Tensor  # of the bucket's `master`; the inner optimizer steps it in the parameter's place
    whole: Tensor  # the parameter's part of the bucket's `weights`
    place: tuple[torch.Size, tuple[int, ...], int]  # the shape, the strides and the start of `view`
    elements: slice | None  # of the flattened parameter, or None if the piece is the whole tensor


class ReduceScatter(NamedTuple):
    """A bucket's gradients on their way. Once the works are done, the terms add up to this rank's shard."""

    number: int  # of the bucket
    works: list[dist.Work]
    terms: list[Tensor]


@dataclasses.dataclass
class MeanGradient:
    """What this rank has of the ranks' mean gradient: its own shards, and the norm of every tensor."""

    shards: dict[int, Tensor]  # by the bucket's number
    pieces: dict[int, Tensor]  # views of those, by the id of each parameter that this rank owns a piece of
    norms: Tensor | None  # one for each parameter, or None while gradients are on their way


def of_inner(name: str) -> Any:
    """An attribute that is the inner optimizer's, so that a scheduler's or a loop's changes reach that."""
    return property(
        lambda self: getattr(self.inner, name), lambda self, value: setattr(self.inner, name, value)
    )


class ShardedOptimizer(Optimizer):
    """An optimizer whose state is sharded over the ranks.

    It is `plain_loop` with these changes:

    - Buckets. Many parameters lie in one flat tensor, so they share messages, and weights arrive in place.
    - Overlap. A hook sends a bucket's gradients once backward has filled it, and then frees them.
    - `master_weights` steps float32 copies of half-precision shards, so that small steps add up.
    - Any update rule. `optimizer_class` steps, and gets the keywords that are not named here. torch's
      element-wise classes step equal slices. Any other class, such as Muon, steps whole tensors. Each
      of those has one owner, so the shards are only roughly equal.

    Training matches one process on the whole batch if the loss is a sum over samples or tokens divided by
    their count, the layers treat each sample on its own, and the optimizer treats each tensor on its own.
    What couples samples (BatchNorm, a contrastive loss) or changes in forward (spectral norm) sees only
    this rank's slice, as under any gradient accumulation.
    The ranks' gradients are averaged, as in torch's DDP. If their counts differ, weight each loss yourself.

    The replicas must stay equal. So the ranks exchange fingerprints, which are checksums of a few columns of
    their weights. If those differ, the weights have drifted apart, and `step` raises an error.

    Every rank builds it, runs backward and steps. The constructor broadcasts `params` from rank 0. Given
    the model, as `params` or as `model`, it broadcasts all of the model's parameters and buffers.

    Move, cast and freeze the model first, as the constructor puts its weights into the buckets. Call
    `state_dict()` on every rank, and not under `if rank == 0`. Register any hooks for it on `inner`.

    No rank has the whole mean gradient, so after backward `param.grad` is a stand-in. It knows the mean
    gradient's norm, and it can be multiplied by a number or zeroed. That is enough for `clip_grad_norm_` and
    GradScaler. Any other use raises an error. `step` divides the gradient by the attribute `loss_scale`, and
    then clips it to `max_grad_norm`, unless that is None. With clipping on, `grad_norm` is the norm before
    clipping. If a gradient is not finite, `step` updates nothing and sets `step_skipped`.
    """

    gathers_state = True  # only rank 0 gets the whole state from `state_dict`, and needs it for loading
    takes_tensor_scale = True  # `loss_scale` may be a number on the device

    param_groups = of_inner("param_groups")
    state = of_inner("state")
    defaults = of_inner("defaults")

    def __init__(
        self,
        params: ParamsT | nn.Module,
        optimizer_class: Callable[..., Optimizer],
        *,
        model: nn.Module | None = None,
        group: dist.ProcessGroup | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        **options: Any,
    ) -> None:
        if isinstance(params, nn.Module):
            model = params
            params = model.parameters()
        if isinstance(params, Iterator):  # the inner optimizer needs them again
            params = list(params)
        self.inner = Optimizer(params, {})  # it holds the groups until `_make_inner` replaces it
        self._is_built = False
        super().__init__(params, {})
        self.group = group
        self.rank = dist.get_rank(group)
        self.world_size = dist.get_world_size(group)
        self.max_grad_norm = max_grad_norm
        self.master_weights = master_weights
        self.loss_scale: Tensor | float = 1.0
        self.step_skipped = False
        self.grad_norm: float | None = None
        self.bytes_sent = 0.0
        # Each wait runs inside `timer("wait")`, for a loop that wants to time it.
        self.timer: Callable[[str], AbstractContextManager[Any]] = nullcontext

        self._params = trainable_params(self.param_groups)
        start_from_rank_0(params_in(self.param_groups), model, group)
        self._whole_tensors = optimizer_class not in ELEMENT_WISE
        self._buckets = make_buckets(self._params, self._whole_tensors, master_weights, group)
        self._pieces = {param: piece for bucket in self._buckets for param, piece in bucket.pieces.items()}
        self._layout = layout_of(self._params)  # to notice when a loop moves the weights out of the buckets
        self._peers = [(self.rank + shift) % self.world_size for shift in range(1, self.world_size)]
        self._use_sends = self._params[0].is_cpu  # there, gloo's sends are faster than its collectives
        self._hooks = GradientHooks(self)  # which make backward call `_on_gradient`
        self._make_inner(optimizer_class, params, options)

        self._sync = True  # false inside `no_sync`
        self._ready: set[int] = set()  # the ids of the parameters whose gradient this backward has completed
        self._unsent: list[int] = []  # the numbers of the buckets that this backward has yet to send
        self._step_must_send = True  # whether `step` must send the gradients, as no backward does
        self._in_flight: deque[ReduceScatter] = deque()
        self._mean = MeanGradient(shards={}, pieces={}, norms=None)
        self._stand_ins = make_stand_ins(self._params, self._mean)
        self._sent: dict[Tensor, StandIn] = {}  # the parameters that have a share in the mean gradient
        self._ever_stepped: set[Tensor] = set()  # only their masters are saved

        self._owned = numbers_of(list(self._pieces), among=self._params)
        self._columns = columns_of(self._params)  # what the fingerprint reads
        self._fingerprints = torch.zeros(self.world_size, device=self._params[0].device)  # of the last step
        self._drift = torch.zeros(())
        self._hooks.follow(self._params)

    # One step, in running order. First, during backward, each shard of the gradients goes to its owner.

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._forget_dropped_gradients()
        self._ready = set()
        self._step_must_send = True
        self._hooks.follow(self._params)

    def _on_gradient(self, param: Tensor) -> None:
        """Backward calls this as it completes each gradient."""
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True would differentiate one rank's gradient: use autograd.grad")
        if not self._sync:
            self._step_must_send = True
            return
        if not self._ready:  # this is the first gradient of a backward
            self._start_reduction()
            after_backward(self._finish_reduction)
        elif id(param) in self._ready:  # reentrant checkpointing has added to it, and its bucket may be gone
            self._step_must_send = True
        self._ready.add(id(param))
        # All ranks must send in the same order, last bucket first. So a full one may wait for its turn.
        while self._unsent and self._buckets[self._unsent[-1]].ids.issubset(self._ready):
            self._send_bucket(self._unsent.pop())

    def _start_reduction(self) -> None:
        self._hooks.require_alone()
        self._forget_dropped_gradients()
        self._unsent = list(range(len(self._buckets)))
        self._step_must_send = False
        self._mean.norms = None

    def _send_bucket(self, number: int) -> None:
        """Start the bucket's reduce-scatter."""
        self._add_up(keep_bytes=BYTES_IN_FLIGHT)
        bucket = self._buckets[number]
        flat = pack(bucket, [self._take_gradient(param) for param in bucket.views])
        shards = flat.split([len(shard) for shard in bucket.shards])
        own = shards[self.rank]
        if self._use_sends and self._peers:  # each owner gets the others' terms, and adds them up itself
            received = {peer: torch.empty_like(own) for peer in self._peers}
            works = receive_from(received, self.group)
            works += send_to({peer: shards[peer] for peer in self._peers}, self.group)
            terms = [*received.values(), own]
        elif self._whole_tensors:  # unequal shards need a `reduce` each, which works in place
            copies = [shard.clone() for shard in shards]
            works = reduce_to_owners(copies, self.group)
            terms = [copies[self.rank]]
        else:
            terms = [torch.empty_like(own)]
            works = [reduce_scatter(terms[0], flat, self.group)]
        self._in_flight.append(ReduceScatter(number, works, terms))
        self.bytes_sent += flat.nbytes - own.nbytes

    def _take_gradient(self, param: Tensor) -> Tensor | None:
        """What this rank has not yet sent of the gradient. A stand-in replaces it, so that it is freed."""
        grad = param.grad
        stand_in = self._stand_ins[param]
        if grad is stand_in:  # an earlier backward has sent a part, and this one has added to the stand-in
            grad = stand_in.source.added
            stand_in.source.added = None
        elif grad is not None:
            self._put_stand_in(param, stand_in)
        return grad

    def _add_up(self, keep_bytes: int = 0) -> None:
        """Complete the oldest reduce-scatters, until at most `keep_bytes` of gradients are in flight."""
        mean = self._mean
        while sum(self._buckets[each.number].weights.nbytes for each in self._in_flight) > keep_bytes:
            number, works, terms = self._in_flight.popleft()
            bucket = self._buckets[number]
            self._wait_for(works)
            shard = terms[0].to(bucket.master.dtype)
            for term in terms[1:]:
                shard += term
            shard /= self.world_size
            if number in mean.shards:  # from an earlier backward
                mean.shards[number] += shard
            else:
                mean.shards[number] = shard
                for param, piece in bucket.pieces.items():
                    mean.pieces[id(param)] = shard.as_strided(*piece.place)

    def _wait_for(self, works: list[dist.Work]) -> None:
        with self.timer("wait"):
            for work in works:
                work.wait()

    @torch.no_grad()
    def _finish_reduction(self) -> None:
        """When backward ends, send the buckets that it left incomplete, and then agree on the norms."""
        while self._unsent:
            self._send_bucket(self._unsent.pop())
        self._ready = set()
        self._add_up()

        # One all-reduce gives each gradient's squared norm, how many ranks used it, and the fingerprints.
        count = len(self._params)
        squares = own_squares(self._buckets, self._mean, self._owned, count)
        used_here = torch.tensor([param in self._sent for param in self._params])
        step_info = torch.cat([squares, used_here.to(squares, non_blocking=True), self._fingerprints])
        with self.timer("wait"):
            dist.all_reduce(step_info, group=self.group)
        squares, users, fingerprints = step_info.split([count, count, self.world_size])
        self._mean.norms = squares.sqrt()
        self._drift = drift_of(fingerprints)
        if len(self._sent) < count:  # `tolist` waits for the device, so we read the counts only if we must
            for param in itertools.compress(self._params, users.tolist()):
                self._put_stand_in(param, self._stand_ins[param])

    # Then each rank steps its own shards, and the new weights go to all.

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._forget_dropped_gradients()
        if self._step_must_send:  # after `no_sync`, or on a rank that ran no backward
            self._hooks.require_attached()
            self._start_reduction()
            self._finish_reduction()
        self._step_must_send = True  # for the next step
        self._check_parameters()

        norms = self._mean.norms
        assert norms is not None
        with self.timer("wait"):  # an ordinary step's only wait for the device
            scaled_norm, drift, loss_scale = read_numbers(norms.norm(), self._drift, self.loss_scale)
        if drift > DRIFT:
            raise RuntimeError(DRIFTED)
        norm = scaled_norm / loss_scale
        if self.max_grad_norm is not None:
            self.grad_norm = norm
        self.step_skipped = not math.isfinite(norm)
        self._take_fingerprint(norm, loss_scale)
        if self.step_skipped:
            return loss

        scale = clip_factor(norm, self.max_grad_norm) / loss_scale
        if scale != 1:
            for tensor in *self._mean.shards.values(), norms:
                tensor *= scale
        self._step_shards()
        self._all_gather_weights()
        return loss

    def _step_shards(self) -> None:
        """The inner optimizer leaves alone what has no gradient: other ranks' parameters, and unused ones."""
        with self._pieces_as_params():
            for param in self._sent:
                param.grad = self._mean.pieces.get(id(param))
            self.inner.step()
        for param, stand_in in self._sent.items():
            param.grad = stand_in
        self._ever_stepped.update(self._sent)

    @contextmanager
    def _pieces_as_params(self) -> Iterator[None]:
        """Within this, a parameter is only the piece of it that this rank owns, and so is its state."""
        for param, piece in self._pieces.items():
            param.data = piece.view
        try:
            yield
        finally:
            for param, piece in self._pieces.items():
                if param.data_ptr() != piece.view.data_ptr():  # the optimizer has assigned to `data`
                    piece.view.copy_(param.detach())
                param.data = piece.whole
            if self.masters and self._hooks.handles:  # a change of dtype loses a parameter's hook
                self._hooks.attach(self._params)

    def _all_gather_weights(self) -> None:
        works = []
        if self._use_sends:  # receives first, or gloo's ready-to-receive messages would queue behind sends
            for bucket in self._buckets:
                works += receive_from({peer: bucket.shards[peer] for peer in self._peers}, self.group)
        for bucket in self._buckets:
            own = bucket.shards[self.rank]
            own.copy_(bucket.master)  # this rounds a float32 master, and does nothing otherwise
            if self._use_sends:
                works += send_to(dict.fromkeys(self._peers, own), self.group)
            elif self._whole_tensors:
                works += broadcast_from_owners(bucket.shards, self.group)
            else:
                works.append(all_gather(bucket.weights, own, self.group))
            self.bytes_sent += own.nbytes * len(self._peers)
        self._wait_for(works)
        torch.autograd.graph.increment_version(self._params)  # tell autograd that the weights have changed

    # ==============================================================================================
    # That was an ordinary step, and you can stop reading here. The rest of the file is optional:
    # the other calls, guards, setting up, saving, and then appendices that can each be read alone.
    # ==============================================================================================

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients without communicating."""
        before = self._sync
        self._sync = False
        try:
            yield
        finally:
            self._sync = before

    def sync_buffers(self, model: nn.Module) -> None:
        """Average BatchNorm's statistics, and copy rank 0's other buffers. Every rank calls this."""
        sync_buffers_of(model, self._params[0].device, self.group)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "this optimizer cannot be copied or pickled: build a new one, and load a state_dict()"
        )

    def close(self) -> None:
        """Complete what is in flight, and remove the hooks and the stand-ins."""
        self._hooks.close()
        self.zero_grad()

    @property
    def masters(self) -> list[Tensor]:
        """The float32 copies of this rank's half-precision shards."""
        return [bucket.master for bucket in self._buckets if bucket.master.dtype != bucket.weights.dtype]

    @torch.no_grad()
    def _switch_mode(self, train_or_eval: Callable[[], Any]) -> None:
        """A schedule-free optimizer's `train` and `eval` change the weights. Every rank calls them."""
        self._adopt_weight_edits()
        with self._pieces_as_params():
            train_or_eval()
        self._all_gather_weights()

    # Guards.

    def _put_stand_in(self, param: Tensor, stand_in: StandIn) -> None:
        try:
            param.grad = stand_in
        except RuntimeError:  # it no longer has the parameter's form
            self._adopt_weight_edits()  # which raises, unless only the stand-in was cast
            stand_in = StandIn(param, stand_in.source)
            self._stand_ins[param] = stand_in
            param.grad = stand_in
        self._sent[param] = stand_in

    def _forget_dropped_gradients(self) -> None:
        """A gradient whose stand-in is gone, as after `model.zero_grad()`, must leave the mean too."""
        dropped = [param for param, stand_in in self._sent.items() if param.grad is not stand_in]
        if len(dropped) < len(self._sent):
            zero_gradients([self._sent.pop(param) for param in dropped])
            return
        self._add_up()
        for stand_in in self._sent.values():
            stand_in.source.added = None
        self._sent = {}
        self._mean.shards = {}
        self._mean.pieces = {}
        self._mean.norms = None
        self._step_must_send = True

    def _take_fingerprint(self, norm: float, loss_scale: float) -> None:
        """It covers the settings and the gradient's scale too, as the all-gather would hide those."""
        self._fingerprints = fingerprint_row(self._columns, self.rank, self.world_size)
        of_settings = checksum_of(self.param_groups, loss_scale, self.max_grad_norm)
        of_norm = math.log(norm) / 100 if 0 < norm < math.inf else 0
        self._fingerprints[self.rank] += of_settings + of_norm

    def _check_parameters(self) -> None:
        for param in params_in(self.param_groups):
            if param.grad is not self._sent.get(param) and param.numel():
                raise RuntimeError(
                    "a gradient was set by hand, or parameters were unfrozen: build a new ShardedOptimizer"
                )
        self._adopt_weight_edits()

    def _adopt_weight_edits(self) -> None:
        """Take on what other code did to the weights since the last step, such as loading them."""
        if layout_of(self._params) != self._layout:
            require_untied(self._params)
            for bucket in self._buckets:
                for param, view in bucket.views.items():
                    move_into(view, param)
            self._layout = layout_of(self._params)
        for bucket in self._buckets:
            if bucket.master.dtype != bucket.weights.dtype:
                adopt_edits(bucket.master, bucket.shards[self.rank])

    # Setting up.

    def _make_inner(self, make: Callable[..., Optimizer], params: ParamsT, options: dict[str, Any]) -> None:
        with self._pieces_as_params():  # some optimizers make their state at once
            self.inner = make(params, **options)
        for param in params_in(self.param_groups):
            if param not in self._pieces:  # it stayed whole, and its state is other ranks' business
                self.inner.state.pop(param, None)
        self._is_built = True
        if self._whole_tensors:
            require_separate_tensors(self.inner, params, functools.partial(make, **options))
        for name in "train", "eval":
            if hasattr(self.inner, name):
                setattr(self, name, functools.partial(self._switch_mode, getattr(self.inner, name)))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._is_built:
            raise RuntimeError("the shards are fixed: build a new ShardedOptimizer with all groups")
        super().add_param_group(param_group)

    # Saving and loading. Both go a tensor at a time, so that no device holds the whole state.

    def state_dict(self, empty_like: Callable[..., Tensor] = torch.empty_like) -> dict[str, Any]:
        """Every rank calls this. Rank 0 gets the stock optimizer's dict, on the CPU, and the others get {}.

        A parameter's float32 master is one more entry of its state, called `master`. `empty_like`
        allocates the dict's tensors, so it can put them into a file.
        """
        require_all_ranks("state_dict", self.group)
        self._adopt_weight_edits()
        own = self.inner.state_dict()
        whole_states = {}
        for number, param in enumerate(params_in(self.param_groups)):
            own_part = self._state_of_piece(param, own["state"].get(number, {}))
            whole: dict[str, Any] = {}
            for owner in range(self.world_size):
                elements, state = own_part if owner == 0 else self._broadcast(own_part, owner)
                if self.rank == 0:
                    whole = join_state(whole, state, param, elements, empty_like)
            if whole:
                whole_states[number] = whole
        return own | {"state": whole_states} if self.rank == 0 else {}

    def _state_of_piece(self, param: Tensor, state: dict[str, Any]) -> tuple[slice | None, dict[str, Any]]:
        """Which elements of the parameter this rank owns, and their state with any master."""
        piece = self._pieces.get(param)
        if piece is None:
            return None, {}
        if piece.view.dtype != param.dtype and param in self._ever_stepped:
            state = state | {"master": piece.view}
        return piece.elements, state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank calls this, and all load rank 0's dict. It may come from any world size."""
        require_all_ranks("load_state_dict", self.group)
        self._adopt_weight_edits()
        whole = state_dict if self.rank == 0 else {"state": {}}
        own = self._broadcast(whole | {"state": {}}, 0)
        numbers = params_in(own["param_groups"])  # a saved group has each parameter's number in its place
        for number, param in zip(numbers, params_in(self.param_groups), strict=True):
            saved = self._broadcast(whole["state"].get(number, {}), 0)
            if "master" in saved:
                self._ever_stepped.add(param)
            if piece := self._pieces.get(param):
                state = slice_state(saved, param, piece.elements)
                master = state.pop("master", None)
                if master is not None and piece.view.dtype != param.dtype:
                    piece.view.copy_(master)
                if state:
                    own["state"][number] = state
        with self._pieces_as_params():  # or torch would cast the state to half precision
            self.inner.load_state_dict(own)

    def _broadcast(self, value: Any, source: int) -> Any:
        return broadcast_nested(value, source, self._params[0].device, self.group)


# -------------------------------- Appendix: laying out the buckets --------------------------------

FIRST_BUCKET_BYTES = 1 << 18
BUCKET_BYTES = {"cpu": 16 << 20, "cuda": 32 << 20}  # at most; "cuda" stands for any accelerator
ALIGNMENT = 16  # bytes; each tensor starts on a multiple, as GPU kernels prefer
# These step each element on its own, so they can step any slice of a tensor.
ELEMENT_WISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.RMSprop,
    optim.Adagrad,
    optim.Adadelta,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.ASGD,
    optim.Rprop,
)


def trainable_params(param_groups: list[dict[str, Any]]) -> list[Tensor]:
    params = [param for param in params_in(param_groups) if param.requires_grad and param.numel()]
    if len({param.device for param in params}) != 1:
        raise ValueError("ShardedOptimizer needs parameters that require a gradient, all on one device")
    return params


@torch.no_grad()
def make_buckets(
    params: list[Tensor], whole_tensors: bool, master_weights: bool, group: dist.ProcessGroup | None
) -> list[Bucket]:
    """Move the parameters into buckets. With `whole_tensors`, the shards end between tensors."""
    rank, world_size = dist.get_rank(group), dist.get_world_size(group)
    owners = choose_owners(params, world_size) if whole_tensors else {}
    first_bytes = FIRST_BUCKET_BYTES
    most_bytes = BUCKET_BYTES["cpu" if params[0].is_cpu else "cuda"]
    if whole_tensors:  # so that most owners have a tensor in each bucket
        first_bytes *= world_size
        most_bytes *= world_size
    groups = fill_buckets(params, first_bytes, most_bytes)
    return [make_bucket(members, owners, rank, world_size, master_weights) for members in groups]


def choose_owners(params: list[Tensor], world_size: int) -> dict[Tensor, int]:
    """The largest tensor that is left goes to the rank that owns least."""
    owners = {}
    loads = [0] * world_size
    for param in sorted(params, key=Tensor.numel, reverse=True):
        owner = loads.index(min(loads))
        owners[param] = owner
        loads[owner] += param.numel()
    return owners


def fill_buckets(params: list[Tensor], first_bytes: int, most_bytes: int) -> list[list[Tensor]]:
    """Put the parameters into buckets, each four times as large as the one before, up to `most_bytes`.

    Buckets leave in reverse order, so bucket 0 leaves when backward ends, and overlaps nothing. That is why
    the first buckets are small. Biases and norms go into them too. They come from every layer, so their
    bucket fills last, and anywhere else it would hold up the rest.
    """
    buckets: list[list[Tensor]] = []
    bytes_left = 0
    kind = None
    for param in sorted(params, key=lambda param: (param.dim() > 1, str(param.dtype))):
        if param.nbytes > bytes_left or (param.dtype, param.device) != kind:
            bytes_left = min(first_bytes * 4 ** len(buckets), most_bytes)
            kind = (param.dtype, param.device)
            buckets.append([])
        buckets[-1].append(param)
        bytes_left -= param.nbytes
    return buckets


def make_bucket(
    params: list[Tensor], owners: dict[Tensor, int], rank: int, world_size: int, master_weights: bool
) -> Bucket:
    """The shards are equal, unless `owners` gives each whole parameter to a rank."""
    unit = ALIGNMENT // params[0].itemsize  # each tensor takes a whole number of these elements
    if not owners:
        unit *= world_size  # so that equal shards are aligned too
    padded = {param: math.ceil(param.numel() / unit) * unit for param in params}
    if owners:
        params = sorted(params, key=lambda param: owners[param])
        lengths = [0] * world_size
        for param in params:
            lengths[owners[param]] += padded[param]
    else:
        lengths = [sum(padded.values()) // world_size] * world_size

    weights = params[0].new_zeros(sum(lengths))
    starts = itertools.accumulate((padded[param] for param in params), initial=0)
    start_of = dict(zip(params, starts, strict=False))
    views = {param: view_in_flat(weights, start_of[param], param) for param in params}
    for param, view in views.items():
        move_into(view, param)

    shards = weights.split(lengths)
    master = shards[rank].float() if master_weights and weights.itemsize == 2 else shards[rank]
    pieces = {}
    for param in params:
        offset = start_of[param] - sum(lengths[:rank])  # from the start of our shard, so it may be negative
        start = max(0, offset)
        stop = min(lengths[rank], offset + param.numel())
        if start >= stop:
            continue
        if owners:
            view = master[start:].as_strided(param.shape, param.stride())
            elements = None
        else:
            view = master[start:stop]
            elements = slice(start - offset, stop - offset)
        pieces[param] = Piece(view, views[param], (view.shape, view.stride(), start), elements)
    padding = [weights.new_zeros(padded[param] - param.numel()) for param in params]
    return Bucket(weights, shards, master, views, padding, pieces, {id(param) for param in params})


def pack(bucket: Bucket, grads: list[Tensor | None]) -> Tensor:
    """The gradients, laid out like the bucket's weights, with zeros for any that is None."""
    parts = []
    for grad, view, padding in zip(grads, bucket.views.values(), bucket.padding, strict=True):
        parts.append(flatten_like(torch.zeros_like(view) if grad is None else grad, view))
        if padding.numel():
            parts.append(padding)
    return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()


def flatten_like(tensor: Tensor, like: Tensor) -> Tensor:
    """The elements of `tensor`, in the order in which those of `like` lie in memory."""
    if like.is_contiguous():
        return tensor.flatten()
    return tensor.permute(sorted(range(like.dim()), key=like.stride, reverse=True)).flatten()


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


def adopt_edits(master: Tensor, weights: Tensor) -> None:
    """Where the master no longer rounds to the weight, someone has set the weight. Take that value."""
    torch.where(master.to(weights.dtype) == weights, master, weights, out=master)


# --------------------------------------- Appendix: messages ---------------------------------------
# Each of these starts its messages, and returns what to wait for. An empty message could hang gloo.


def send_to(tensors: dict[int, Tensor], group: dist.ProcessGroup | None) -> list[Any]:
    return [dist.isend(sent, group=group, group_dst=peer) for peer, sent in tensors.items() if len(sent)]


def receive_from(tensors: dict[int, Tensor], group: dist.ProcessGroup | None) -> list[Any]:
    return [dist.irecv(into, group=group, group_src=peer) for peer, into in tensors.items() if len(into)]


def reduce_to_owners(shards: Sequence[Tensor], group: dist.ProcessGroup | None) -> list[Any]:
    return [
        dist.reduce(as_real(shard), group=group, group_dst=owner, async_op=True)
        for owner, shard in enumerate(shards)
        if len(shard)
    ]


def broadcast_from_owners(shards: Sequence[Tensor], group: dist.ProcessGroup | None) -> list[Any]:
    return [
        dist.broadcast(shard, group=group, group_src=owner, async_op=True)
        for owner, shard in enumerate(shards)
        if len(shard)
    ]


def reduce_scatter(own: Tensor, whole: Tensor, group: dist.ProcessGroup | None) -> Any:
    own = as_real(own)
    whole = as_real(whole)
    if hasattr(dist, "reduce_scatter_single"):  # its name since torch 2.14
        return dist.reduce_scatter_single(own, whole, group=group, async_op=True)
    return dist.reduce_scatter_tensor(own, whole, group=group, async_op=True)


def as_real(tensor: Tensor) -> Tensor:
    """NCCL has no complex numbers, and torch converts them only for some collectives."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def all_gather(whole: Tensor, own: Tensor, group: dist.ProcessGroup | None) -> Any:
    if hasattr(dist, "all_gather_single"):  # its name since torch 2.14
        return dist.all_gather_single(whole, own, group=group, async_op=True)
    return dist.all_gather_into_tensor(whole, own, group=group, async_op=True)


# ------------------------------ Appendix: the stand-in for a gradient ------------------------------

ALREADY_SENT = (
    "ShardedOptimizer has sent this gradient to its owners. It can give its 2-norm and be multiplied by a "
    "number, as in clip_grad_norm_ and GradScaler, but it cannot be read or edited in any other way: do that "
    "in a hook on the parameter, and do not let the model be wrapped in DistributedDataParallel"
)
NOT_ALL_SENT = "a part of this gradient has not been sent yet: let the last backward run outside no_sync()"


@dataclasses.dataclass
class Source:
    """Where a stand-in finds what this rank has of one parameter's gradient."""

    mean: MeanGradient
    key: int  # of `mean.pieces`
    number: int  # in `mean.norms`
    added: Tensor | None = None  # what a further backward has added on this rank, and is not sent yet

    def norm(self) -> Tensor:
        if self.mean.norms is None:
            raise RuntimeError(ALREADY_SENT)
        return self.mean.norms[self.number]

    def complete_norm(self) -> Tensor:
        if self.added is not None:
            raise RuntimeError(NOT_ALL_SENT)
        return self.norm()

    def values(self) -> list[Tensor]:
        return [tensor for tensor in (self.mean.pieces.get(self.key), self.added) if tensor is not None]


class StandIn(Tensor):
    """What `param.grad` holds once its gradient has been sent. It has no memory of its own.

    It answers the few operations that need only the gradient's norm, or that each owner can do to its piece.
    """

    source: Source

    def __new__(cls, like: Tensor, source: Source, dtype: Any = None, device: Any = None) -> StandIn:
        stand_in = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=dtype or like.dtype, device=device or like.device
        )
        stand_in.source = source
        return stand_in

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"StandIn(shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first, *rest = args
        grads = first if isinstance(first, list) else [first]  # a `_foreach` operation takes a list
        match func.overloadpacket.__name__:
            case "linalg_vector_norm":
                return norm_of(first, *rest, **kwargs)
            case "_foreach_norm":
                return [norm_of(grad, *rest, **kwargs) for grad in grads]
            case "mul_" | "_foreach_mul_":
                multiply_gradients(grads, one_number(rest[0]))
            case "div_" | "_foreach_div_" if not kwargs.get("rounding_mode"):
                multiply_gradients(grads, 1 / one_number(rest[0]))
            case "_amp_foreach_non_finite_check_and_unscale_":
                found_inf, factor = rest
                norms = torch.stack([norm_of(grad, dtype=torch.float32) for grad in grads])
                found_inf.masked_fill_(~norms.isfinite().all(), 1)
                multiply_gradients(grads, one_number(factor))
            case "zero_" | "_foreach_zero_":
                zero_gradients(grads)
            case "detach" | "alias" | "_to_copy":  # as for `grad.data`, or when the model moves
                return StandIn(first, first.source, kwargs.get("dtype"), kwargs.get("device"))
            case "add_" if is_accumulating() and isinstance(first, StandIn):
                added = first.source.added
                first.source.added = rest[0].clone() if added is None else added + rest[0]
            case _:
                raise RuntimeError(ALREADY_SENT)
        return None if isinstance(first, list) else first


def make_stand_ins(params: list[Tensor], mean: MeanGradient) -> dict[Tensor, StandIn]:
    if StandIn not in _foreach_supported_types:  # so that torch clips all gradients in a few calls
        _foreach_supported_types.append(StandIn)  # type: ignore[arg-type]
    return {param: StandIn(param, Source(mean, id(param), number)) for number, param in enumerate(params)}


def is_accumulating() -> bool:
    """Whether backward is adding a gradient to `param.grad`. torch has no public name for that."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name() == "torch::autograd::AccumulateGrad"


def one_number(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    if type(value) is Tensor and value.numel() == 1:
        return value.reshape(())
    raise RuntimeError(ALREADY_SENT)


# The lists that these three get may have ordinary gradients too, of another optimizer's parameters.


def norm_of(
    grad: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    if not isinstance(grad, StandIn):
        return torch.linalg.vector_norm(grad, ord, dtype=dtype)
    if ord != 2 or dim is not None or keepdim:
        raise RuntimeError(ALREADY_SENT)
    return grad.source.complete_norm().to(grad.device, (dtype or grad.dtype).to_real(), copy=True)


def multiply_gradients(grads: list[Tensor], factor: Any) -> None:
    values = []
    norms = []
    for grad in grads:
        if isinstance(grad, StandIn):
            values += grad.source.values()
            norms.append(grad.source.norm())
        else:
            values.append(grad)
    for same in group_by_kind(values):
        torch._foreach_mul_(same, factor)
    for same in group_by_kind(norms):
        torch._foreach_mul_(same, abs(factor))


def zero_gradients(grads: Sequence[Tensor]) -> None:
    for grad in grads:
        if isinstance(grad, StandIn):
            grad.source.added = None
            for tensor in *grad.source.values(), grad.source.norm():
                tensor.zero_()
        else:
            grad.zero_()


def numbers_of(params: list[Tensor], among: list[Tensor]) -> Tensor:
    number_of = {param: number for number, param in enumerate(among)}
    return torch.tensor([number_of[param] for param in params], dtype=torch.int64, device=among[0].device)


def own_squares(buckets: list[Bucket], mean: MeanGradient, owned: Tensor, count: int) -> Tensor:
    """For each of `count` parameters, the sum of the squares of this rank's piece of its mean gradient."""
    norms: list[Tensor] = []
    dtype = torch.float32  # at least, as a float16 norm could overflow although every entry is finite
    for bucket in buckets:
        wide = torch.promote_types(bucket.master.dtype, torch.float32)
        dtype = torch.promote_types(dtype, wide.to_real())
        if bucket.pieces:
            norms += torch._foreach_norm([mean.pieces[id(param)] for param in bucket.pieces], dtype=wide)
    squares = torch.zeros(count, dtype=dtype, device=owned.device)
    if norms:
        squares.index_copy_(0, owned, torch.stack(norms).to(dtype).square())
    return squares


# ----------------------------------- Appendix: saving and loading -----------------------------------

SCALAR_STATE = ("step", "mu_product", "eta", "mu")  # state that has one value a tensor, and is not sharded
PATIENCE = timedelta(seconds=30)  # how long state_dict() and load_state_dict() wait for the other ranks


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


def join_state(
    whole: dict[str, Any],
    state: dict[str, Any],
    param: Tensor,
    elements: slice | None,
    empty_like: Callable[..., Tensor],
) -> dict[str, Any]:
    """A parameter's state so far, with the state of some more of its elements filled in, on the CPU."""

    def copy_to_cpu(tensor: Tensor) -> Tensor:
        return empty_like(tensor, device="cpu").copy_(tensor)

    whole = dict(whole)
    for key, value in state.items():
        if elements is None or key in SCALAR_STATE:
            whole[key] = tree_map_only(Tensor, copy_to_cpu, value)
        else:
            if key not in whole:
                whole[key] = empty_like(param, dtype=value.dtype, device="cpu")
            flatten_like(whole[key], param)[elements] = value
    return whole


def slice_state(state: dict[str, Any], param: Tensor, elements: slice | None) -> dict[str, Any]:
    """A copy of a parameter's saved state, for some of its elements or for all of them."""
    piece = dict(state)
    for key, value in state.items():
        if elements is not None and isinstance(value, Tensor) and key not in SCALAR_STATE:
            piece[key] = flatten_like(value, param)[elements]
    return tree_map_only(Tensor, Tensor.clone, piece)


def broadcast_nested(value: Any, source: int, device: torch.device, group: dist.ProcessGroup | None) -> Any:
    """The source rank's nested value. Its dense tensors travel as they are, and only the rest is pickled."""

    def is_dense(item: Any) -> bool:
        return isinstance(item, Tensor) and item.layout == torch.strided and item.numel() > 1

    def outline(tensor: Tensor) -> Tensor:
        return tensor.to("meta" if is_dense(tensor) else "cpu")

    def transmit(tensor: Tensor) -> Tensor:
        tensor = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
        tensor = tensor.contiguous()
        dist.broadcast(tensor.view(-1).view(torch.uint8), group=group, group_src=source)
        return tensor

    received = broadcast_object(tree_map_only(Tensor, outline, value), source, device, group)
    return tree_map_only(is_dense, transmit, value if dist.get_rank(group) == source else received)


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
    "the ranks' weights or settings have drifted apart: give every rank the same learning rate (schedule "
    "it by an all-reduced loss), loss_scale and max_grad_norm, "
    "and the same edits of weights and gradients"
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


def checksum_of(param_groups: list[dict[str, Any]], loss_scale: float, max_grad_norm: float | None) -> float:
    """A number from 0 to 1 that changes with the first six digits of any of these settings."""
    groups = [settings | {"params": None} for settings in param_groups]
    numbers = []
    for value in tree_leaves([loss_scale, max_grad_norm, groups]):
        if isinstance(value, int | float) or (hasattr(value, "ndim") and value.ndim == 0):
            numbers.append(f"{value:.6g}")
    return zlib.crc32(" ".join(numbers).encode()) / 2**32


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


# --------------------------- Appendix: optimizers that cannot be sharded ---------------------------


def require_separate_tensors(optimizer: Optimizer, given: ParamsT, make: Callable[[Any], Optimizer]) -> None:
    """Refuse an optimizer in which a tensor's step depends on other tensors' gradients, as in timm's Lamb.

    `make(given)` built it. We try it twice, and scale up every second gradient the second time. The
    other tensors must not notice.
    """
    name = type(optimizer).__name__
    params = params_in(optimizer.param_groups)
    try:
        usual = trial_steps(params, given, make, scale=1)
        scaled = trial_steps(params, given, make, scale=100)
    except Exception as error:
        raise ValueError(
            f"{name} failed a trial step on small tensors ({error}). To be sharded, it must step from the "
            "gradients alone, with no closure and no create_graph: use another, or data parallel"
        ) from error
    if usual != scaled:
        raise ValueError(f"{name} needs all tensors at once, so it cannot be sharded")


def trial_steps(params: list[Tensor], given: ParamsT, make: Callable[[Any], Optimizer], scale: float) -> str:
    """Step small stand-ins for the parameters. Return the settings and the unscaled tensors, as text."""
    device = params[0].device
    with fork_rng(device):
        small = []
        for param in params:
            shape = [min(4, length) for length in param.shape]
            small.append(torch.randn(shape, device=device, requires_grad=True))
        replacements = {id(param): tensor for param, tensor in zip(params, small, strict=True)}
        trial = make(copy.deepcopy(given, memo=replacements))
        if hasattr(trial, "train"):  # a schedule-free optimizer needs this before it steps
            trial.train()
        for _ in range(3):
            for tensor in small[::2]:
                tensor.grad = torch.randn_like(tensor)
            for tensor in small[1::2]:
                tensor.grad = torch.randn_like(tensor) * scale
            trial.step()
    settings = [group | {"params": None} for group in trial.param_groups]
    return f"{settings} {[tensor.tolist() for tensor in small[::2]]}"


# ---------------------------------- Appendix: the hooks in backward ----------------------------------


class GradientHooks:
    """Makes backward call an optimizer's `_on_gradient` as it completes each parameter's gradient.

    Each hook is on the node of autograd's graph that accumulates the gradient, as in torch's DDP. So it runs
    after the parameter's own hooks, which may edit the gradient. Keeping the nodes keeps them on one stream.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = weakref.ref(optimizer)  # the hooks must not keep a dropped optimizer alive
        self.nodes: dict[Tensor, Node] = {}
        self.shapes: list[tuple[int, torch.Size]] = []  # of the parameters, by their ids
        self.handles: list[RemovableHandle] = []
        self.rivals: weakref.WeakSet[GradientHooks] = weakref.WeakSet()  # of other optimizers, on these nodes
        self.closed = False

    def follow(self, params: list[Tensor]) -> None:
        """Hook these parameters, unless they are hooked. A resized one needs a new node, too."""
        shapes = [(id(param), param.shape) for param in params]
        if not self.closed and (shapes != self.shapes or self.are_lost()):
            self.shapes = shapes
            self.attach(params)

    def attach(self, params: list[Tensor]) -> None:
        self.remove()
        for param in params:
            if param.is_floating_point() or param.is_complex():
                node = accumulator_of(param)
                self.nodes[param] = node
                self.handles.append(node.register_hook(self.hook_for(param)))
                earlier = node.metadata.get("gradient hooks", weakref.ref(self))()
                if earlier is not None and earlier is not self:
                    self.rivals.add(earlier)
                node.metadata["gradient hooks"] = weakref.ref(self)

    def hook_for(self, param: Tensor) -> Callable[..., None]:
        reference = self.optimizer

        def hook(*gradients: object) -> None:
            if optimizer := reference():
                optimizer._on_gradient(param)

        return hook

    def are_lost(self) -> bool:
        """Moving or casting a model gives its parameters new nodes. The first one stands for all."""
        for param, node in self.nodes.items():
            if param.requires_grad:
                return accumulator_of(param) is not node
        return False

    def require_attached(self) -> None:
        if self.are_lost() and any(param.grad is not None for param in self.nodes):
            raise RuntimeError("parameters were moved or cast: call optimizer.zero_grad() before backward")

    def require_alone(self) -> None:
        if any(rival.handles for rival in self.rivals):
            raise RuntimeError("another optimizer averages some of these gradients too: close() one of them")

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()
        self.handles = []
        self.nodes = {}

    def close(self) -> None:
        self.remove()
        self.closed = True


def accumulator_of(param: Tensor) -> Any:
    """The node that accumulates the parameter's gradient. A frozen one gets one too, for when it thaws."""
    trainable = param.requires_grad
    with torch.inference_mode(False):
        node = torch.autograd.graph.get_gradient_edge(param.requires_grad_()).node
    param.requires_grad_(trainable)
    return node


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward ends. torch has no public name for that."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# ------------------------------------- Appendix: small helpers --------------------------------------


def layout_of(params: list[Tensor]) -> list[tuple[object, ...]]:
    """This changes when a parameter is replaced, frozen, unfrozen, moved, cast or resized."""
    return [(id(param), param.requires_grad, param.data_ptr(), param.shape) for param in params]


def params_in(param_groups: list[dict[str, Any]]) -> list[Tensor]:
    return [param for settings in param_groups for param in settings["params"]]


def read_numbers(first: Tensor, *others: Tensor | float) -> list[float]:
    """Bring single numbers to the host together, so that it waits for the device only once."""
    numbers = [torch.as_tensor(number, dtype=torch.float64) for number in (first, *others)]
    return torch.stack([number.to(first.device, non_blocking=True) for number in numbers]).tolist()


def clip_factor(norm: float, max_norm: float | None) -> float:
    """What to multiply gradients of this norm by. It is the rule of torch's `clip_grad_norm_`."""
    if max_norm is None:
        return 1.0
    if max_norm <= 0:
        raise ValueError(f"gradients cannot be clipped to a norm of {max_norm}: pass None for no clipping")
    return min(1.0, max_norm / (norm + 1e-6))


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    """Leaving this context restores the random state of the CPU and of the device."""
    devices = [] if device.type == "cpu" else [device]
    return torch.random.fork_rng(devices, device_type=device.type)


if __name__ == "__main__":
    main()
