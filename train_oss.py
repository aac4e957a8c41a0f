"""ZeRO-1, or optimizer state sharding (OSS): data parallel, with that state split over the ranks.

The weights lie end to end in buckets, and each rank owns an equal shard of every bucket. An all-reduce
is a reduce-scatter and then an all-gather. We step between the two, so a rank needs optimizer state
for its own shards only, and sends no more than data parallel does.

    weights   | bucket 0    | bucket 1    | bucket 2    |
    owner     |  0   |  1   |  0   |  1   |  0   |  1   |

    compute   forward | backward: 2  1  0 |         | step own shards |
    network             gradients to owners: 2  1  0                    weights to all: 0  1  2

With S bytes of weights on W ranks, a rank keeps the weights and 1/W of the optimizer's state, and sends
2S(W-1)/W bytes a step. Unless it accumulates, it also keeps only 1/W of the gradients that it has sent, as
in ZeRO-2. Paper: Rajbhandari et al., arXiv 1910.02054.

    torchrun --nproc_per_node=2 train_oss.py      # with common.py and fourways/ beside it

The class needs only torch 2.11 or later. In your own loop, after `dist.init_process_group()`:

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
import pickle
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
from torch.optim.optimizer import Optimizer, ParamsT
from torch.utils._pytree import tree_leaves, tree_map_only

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
            mean_shards = (gradient.flatten() / world_size).tensor_split(world_size)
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
    start: int  # in the shard
    elements: slice | None  # of the flattened parameter, or None if the piece is the whole tensor


class ReduceScatter(NamedTuple):
    """A bucket's gradients on their way. Once the works are done, the terms add up to this rank's shard."""

    number: int  # of the bucket
    works: list[dist.Work]
    terms: list[Tensor]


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

    No rank has the whole mean gradient. So between backward and `step`, `param.grad` is a stand-in that
    raises an error if it is used, and afterwards it is None. `step` divides the mean gradient by the
    attribute `loss_scale`, and then clips it to `max_grad_norm`. With clipping on, `grad_norm` is the norm
    before clipping. If a gradient is not finite, `step` updates nothing and sets `step_skipped`.
    """

    gathers_state = True  # only rank 0 gets the whole state from `state_dict`, and needs it for loading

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
        super().__init__(params, {})
        self.group = group
        self.rank = dist.get_rank(group)
        self.world_size = dist.get_world_size(group)
        self.max_grad_norm = max_grad_norm
        self.master_weights = master_weights
        self.loss_scale = 1.0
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
        self._columns = columns_of(param.data for param in self._params)  # for the drift check
        self._peers = [(self.rank + shift) % self.world_size for shift in range(1, self.world_size)]
        self._use_sends = self._params[0].is_cpu  # gloo's collectives are three times slower than its sends
        self._make_inner(optimizer_class, params, options)

        self._sync = True  # false inside `no_sync`
        self._ready: set[int] = set()  # the ids of the parameters whose gradient this backward has completed
        self._unsent: list[int] = []  # the numbers of the buckets that this backward has yet to send
        self._backward_sends_all = False  # or else `step` must send what remains
        self._in_flight: deque[ReduceScatter] = deque()
        self._sums: dict[
            int, Tensor
        ] = {}  # for each bucket, this rank's shard of the ranks' summed gradients
        self._stand_ins = {param: StandIn(param) for param in self._params}
        self._sent: dict[Tensor, StandIn] = {}  # the parameters whose gradient has been sent
        self._ever_stepped: set[Tensor] = set()
        self._hooks = self._register_hooks()  # so that backward calls `_on_gradient`

    # One step, in running order. First, during backward, each shard of the gradients goes to its owner.

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._drop_sums()
        for param in params_in(self.param_groups):
            if set_to_none or param not in self._ever_stepped:
                param.grad = None
            else:
                param.grad = torch.zeros_like(param)

    def _on_gradient(self, param: Tensor) -> None:
        """Backward calls this as it completes each gradient."""
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True would differentiate one rank's gradient: use autograd.grad")
        if not self._sync:
            self._backward_sends_all = False
            return
        if not self._ready:  # this is the first gradient of a backward
            self._check_stand_ins()
            self._unsent = list(range(len(self._buckets)))
            self._backward_sends_all = True
            after_backward(self._send_the_rest)
        elif id(param) in self._ready:  # reentrant checkpoints gave it a second gradient, maybe too late
            self._backward_sends_all = False
        self._ready.add(id(param))
        # All ranks must send in the same order, last bucket first. So a full one may wait for its turn.
        while self._unsent and self._buckets[self._unsent[-1]].ids.issubset(self._ready):
            self._send_bucket(self._unsent.pop())

    def _send_the_rest(self) -> None:
        """When backward ends, send the buckets that it left incomplete."""
        while self._unsent:
            self._send_bucket(self._unsent.pop())
        self._ready = set()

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
        if grad is stand_in:  # an earlier backward of this step has sent a part already
            grad = stand_in.added
        elif grad is not None:
            param.grad = stand_in
            self._sent[param] = stand_in
        stand_in.added = None
        return grad

    def _add_up(self, keep_bytes: int = 0) -> None:
        """Complete the oldest reduce-scatters, until at most `keep_bytes` of gradients are in flight."""
        while sum(self._buckets[each.number].weights.nbytes for each in self._in_flight) > keep_bytes:
            number, works, terms = self._in_flight.popleft()
            self._wait_for(works)
            if number not in self._sums:
                self._sums[number] = terms.pop(0).to(self._buckets[number].master.dtype)
            for term in terms:
                self._sums[number] += term

    def _wait_for(self, works: list[dist.Work]) -> None:
        with self.timer("wait"):
            for work in works:
                work.wait()

    # Then the ranks agree on the norm, each steps its own shards, and the new weights go to all.

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._check_stand_ins()
        if not self._backward_sends_all:  # after `no_sync`, or on a rank that ran no backward
            self._unsent = list(range(len(self._buckets)))
            self._send_the_rest()
        self._add_up()
        self._check_parameters()

        scale = 1 / (self.world_size * self.loss_scale)  # from the sum of the gradients to their mean
        norm_of_sums, used = self._all_reduce_step_info()
        norm = norm_of_sums * scale
        if self.max_grad_norm is not None:
            self.grad_norm = norm
        self.step_skipped = not math.isfinite(norm)
        sums = self._sums
        self.zero_grad()
        if not self.step_skipped:
            self._step_shards(sums, used, scale * clip_factor(norm, self.max_grad_norm))
            self._all_gather_weights()
        return loss

    def _all_reduce_step_info(self) -> tuple[float, set[Tensor]]:
        """One all-reduce finds the global norm and the parameters in use, and checks for drift."""
        norms = torch.stack([float32_norm(total) for total in self._sums.values()])
        own_square = norms.double().square().sum()
        fingerprints = fingerprint_row(self._columns, self.rank, self.world_size)
        # The all-gather would hide that the ranks' settings differ, so the fingerprint covers those too.
        fingerprints[self.rank] += checksum_of(self.param_groups, self.loss_scale, self.max_grad_norm)
        used_here = torch.tensor([param in self._sent for param in self._params])
        step_info = torch.hstack([own_square, fingerprints, used_here.to(own_square, non_blocking=True)])
        with self.timer("wait"):  # the step's only wait for the device
            dist.all_reduce(step_info, group=self.group)
            square, fingerprints, users = step_info.cpu().tensor_split([1, 1 + self.world_size])
        if drift_of(fingerprints) > DRIFT:
            raise RuntimeError(DRIFTED)
        return math.sqrt(square), set(itertools.compress(self._params, users.tolist()))

    def _step_shards(self, sums: dict[int, Tensor], used: set[Tensor], scale: float) -> None:
        """The inner optimizer leaves alone what has no gradient: other ranks' parameters, and unused ones."""
        with self._pieces_as_params():
            for number, total in sums.items():
                total *= scale
                for param, (view, start, _) in self._buckets[number].pieces.items():
                    if param in used:
                        param.grad = total.as_strided(view.shape, view.stride(), start)
            self.inner.step()
            self.zero_grad()
        self._ever_stepped |= used

    @contextmanager
    def _pieces_as_params(self) -> Iterator[None]:
        """Within this, a parameter is only the piece of it that this rank owns, and so is its state."""
        for param, piece in self._pieces.items():
            param.data = piece.view
        try:
            yield
        finally:
            for bucket in self._buckets:
                for param, piece in bucket.pieces.items():
                    move_into(piece.view, param)  # the optimizer may have assigned to `param.data`
                    param.data = bucket.views[param]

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
        """Average the model's BatchNorm statistics. Every rank calls this."""
        average_statistics(model, self.group)

    def close(self) -> None:
        """Complete what is in flight, and remove the hooks and the stand-ins."""
        self.zero_grad()
        for hook in self._hooks:
            hook.remove()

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

    def _check_stand_ins(self) -> None:
        """If all of them are gone, as after `model.zero_grad()`, then so are the gradients that were sent."""
        in_place = [param.grad is stand_in for param, stand_in in self._sent.items()]
        if not any(in_place):
            self._drop_sums()
        elif not all(in_place):
            raise RuntimeError(ALREADY_SENT)

    def _drop_sums(self) -> None:
        self._add_up()
        self._sums = {}
        self._sent = {}
        self._ready = set()
        self._backward_sends_all = False

    def _check_parameters(self) -> None:
        for param in params_in(self.param_groups):
            if param.grad is not self._sent.get(param) and param.numel():
                raise RuntimeError(
                    "a gradient was set by hand, or parameters were unfrozen: build a new ShardedOptimizer"
                )
        self._adopt_weight_edits()

    def _adopt_weight_edits(self) -> None:
        """Take on what other code did to the weights since the last step, such as loading them."""
        require_untied(self._params)
        for bucket in self._buckets:
            for param, view in bucket.views.items():
                move_into(view, param)
            if bucket.master.dtype != bucket.weights.dtype:
                adopt_edits(bucket.master, bucket.shards[self.rank])

    # Setting up.

    def _make_inner(self, make: Callable[..., Optimizer], params: ParamsT, options: dict[str, Any]) -> None:
        with self._pieces_as_params():  # some optimizers make their state at once
            self.inner = make(params, **options)
        for param in params_in(self.param_groups):
            if param not in self._pieces:  # it stayed whole, and its state is other ranks' business
                self.inner.state.pop(param, None)
        self._share_with_inner()
        if self._whole_tensors:
            require_separate_tensors(self.inner, params, functools.partial(make, **options))
        for name in "train", "eval":
            if hasattr(self.inner, name):
                setattr(self, name, functools.partial(self._switch_mode, getattr(self.inner, name)))

    def _share_with_inner(self) -> None:
        """Use the inner optimizer's own groups and state, so that a scheduler's changes reach it."""
        self.defaults = self.inner.defaults
        self.param_groups = self.inner.param_groups
        self.state = self.inner.state

    def _register_hooks(self) -> list[torch.utils.hooks.RemovableHandle]:
        owner = weakref.ref(self)  # the hooks must not keep a dropped optimizer alive

        def hook(param: Tensor) -> None:
            if optimizer := owner():
                optimizer._on_gradient(param)

        return [param.register_post_accumulate_grad_hook(hook) for param in self._params]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "inner"):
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
        self._share_with_inner()

    def _broadcast(self, value: Any, source: int) -> Any:
        return broadcast_nested(value, source, self._params[0].device, self.group)


# -------------------------------- Appendix: laying out the buckets --------------------------------

FIRST_BUCKET_BYTES = 1 << 18
BUCKET_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}  # at most; "cuda" stands for any accelerator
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
    groups = fill_buckets(params, first_bytes, growth=2, most_bytes=most_bytes)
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


def fill_buckets(params: list[Tensor], first_bytes: int, growth: int, most_bytes: int) -> list[list[Tensor]]:
    """Put the parameters into buckets, each `growth` times as large as the one before, up to `most_bytes`.

    Buckets leave in reverse order, so bucket 0 leaves when backward ends, and overlaps nothing. That is why
    the first buckets are small. Biases and norms go into them too. They come from every layer, so their
    bucket fills last, and anywhere else it would hold up the rest.
    """
    buckets: list[list[Tensor]] = []
    bytes_left = 0
    kind = None
    for param in sorted(params, key=lambda param: (param.dim() > 1, str(param.dtype))):
        if param.nbytes > bytes_left or (param.dtype, param.device) != kind:
            bytes_left = min(first_bytes * growth ** len(buckets), most_bytes)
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
            pieces[param] = Piece(master[start:].as_strided(param.shape, param.stride()), start, None)
        else:
            pieces[param] = Piece(master[start:stop], start, slice(start - offset, stop - offset))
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


def view_in_flat(flat: Tensor, start: int, param: Tensor) -> Tensor:
    """A view of `flat` through a separate storage object, so that `torch.save` writes only this part."""
    stop = start + param.numel()
    storage = flat.untyped_storage()[start * flat.itemsize : stop * flat.itemsize]
    return flat.new_empty(0).set_(storage, 0, param.shape, dense_strides(param))


def move_into(view: Tensor, param: Tensor) -> None:
    """Move the parameter into `view`, if it is not there. Assigning to `param.data` moves it out."""
    if param.data_ptr() == view.data_ptr():
        return
    if (param.shape, param.dtype, param.device) != (view.shape, view.dtype, view.device):
        raise RuntimeError("parameters were moved, cast or resized: build a new optimizer")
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
        dist.reduce(shard, group=group, group_dst=owner, async_op=True)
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
    if hasattr(dist, "reduce_scatter_single"):  # its name since torch 2.14
        return dist.reduce_scatter_single(own, whole, group=group, async_op=True)
    return dist.reduce_scatter_tensor(own, whole, group=group, async_op=True)


def all_gather(whole: Tensor, own: Tensor, group: dist.ProcessGroup | None) -> Any:
    if hasattr(dist, "all_gather_single"):  # its name since torch 2.14
        return dist.all_gather_single(whole, own, group=group, async_op=True)
    return dist.all_gather_into_tensor(whole, own, group=group, async_op=True)


# ------------------------------ Appendix: the stand-in for a gradient ------------------------------

ALREADY_SENT = (
    "ShardedOptimizer has sent this gradient to its owners, so it cannot be read or edited: clip with "
    "max_grad_norm=, read optimizer.grad_norm, unscale with optimizer.loss_scale, close() any earlier "
    "optimizer, and do not let the model be wrapped in DistributedDataParallel"
)


class StandIn(Tensor):
    """What `param.grad` holds once its gradient has been sent. It has no memory.

    A further backward may add to it, and the optimizer then sends what was added. Any other use raises.
    """

    added: Tensor | None = None

    def __new__(cls, param: Tensor) -> StandIn:
        return Tensor._make_wrapper_subclass(
            cls, param.shape, param.stride(), dtype=param.dtype, device=param.device
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        in_backward = torch._C._current_graph_task_id() >= 0
        if not in_backward or func is not torch.ops.aten.add_.Tensor:
            raise RuntimeError(ALREADY_SENT)
        stand_in, grad = args
        stand_in.added = grad.clone() if stand_in.added is None else stand_in.added + grad
        return stand_in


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
    data = bytearray(pickle.dumps(value) if is_source else b"")
    length = torch.tensor([len(data)], device=device)
    dist.broadcast(length, group=group, group_src=source)
    if not is_source:
        data = bytearray(int(length))
    on_host = torch.frombuffer(data, dtype=torch.uint8)  # it shares the memory of `data`
    message = on_host.to(device)
    dist.broadcast(message, group=group, group_src=source)
    on_host.copy_(message)
    return pickle.loads(data)


# ------------------------------- Appendix: keeping the replicas equal -------------------------------

DRIFTED = (
    "the ranks' weights or settings have drifted apart: give every rank the same learning rate (schedule "
    "it by an all-reduced loss), loss_scale and max_grad_norm, and the same edits of weights"
)
DRIFT = 1e-5  # the fingerprints of equal weights may differ by this much, to allow for rounding


def columns_of(params: Iterable[Tensor]) -> list[list[Tensor]]:
    """A view of the middle column of each weight, grouped by kind. The drift check reads only these."""
    columns = []
    for param in params:
        column = param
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
    buffers = []
    if model is not None:
        params = list(dict.fromkeys([*params, *model.parameters()]))
        buffers = list(model.buffers())
    require_untied(params)
    copy_from_rank_0(params, buffers, group)


def require_untied(params: list[Tensor]) -> None:
    addresses = [param.data_ptr() for param in params if param.numel()]
    if len(set(addresses)) < len(addresses):
        raise ValueError("two parameters are tied through `.data`, which is not kept: share one Parameter")


@torch.no_grad()
def copy_from_rank_0(params: list[Tensor], buffers: list[Tensor], group: dist.ProcessGroup | None) -> None:
    for param in params:
        value = param.contiguous()
        dist.broadcast(value, group=group, group_src=0)
        param.copy_(value)
    for buffer in buffers:  # pickled, because a backend cannot send every dtype and layout
        buffer.copy_(broadcast_object(buffer.to("cpu", copy=True), 0, params[0].device, group))


def average_statistics(model: nn.Module, group: dist.ProcessGroup | None) -> None:
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer /= dist.get_world_size(group)
            dist.all_reduce(buffer, group=group)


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


# ------------------------------------- Appendix: small helpers --------------------------------------


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward ends. torch has no public name for that."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def params_in(param_groups: list[dict[str, Any]]) -> list[Tensor]:
    return [param for settings in param_groups for param in settings["params"]]


def float32_norm(tensor: Tensor) -> Tensor:
    """The norm in at least float32. In float16 it could overflow although every entry is finite."""
    return tensor.norm(dtype=torch.promote_types(tensor.dtype, torch.float32))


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
