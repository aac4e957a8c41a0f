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

    return flags.make_parser("oss", __doc__)[0]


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


BUCKET_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}  # "cuda" stands for any accelerator
FIRST_BUCKET_BYTES = 1 << 18
BYTES_IN_FLIGHT = 16 << 20  # of earlier buckets' gradients, as the next bucket leaves
ALIGNMENT = 16  # bytes; each tensor starts on a multiple, as GPU kernels like
PATIENCE = timedelta(seconds=30)  # how long state_dict() and load_state_dict() wait for the other ranks
DRIFT = 1e-5  # the replicas' fingerprints may differ by this much, to allow for rounding
# These step each element on its own, so they can step any slice of a tensor.
ELEMENT_WISE = "SGD Adam AdamW RMSprop Adagrad Adadelta Adamax NAdam RAdam ASGD Rprop"
SCALAR_STATE = ("step", "mu_product", "eta", "mu")  # state that has one value a tensor, and is not sharded
_after_backward = torch.autograd.Variable._execution_engine.queue_callback


class ShardedOptimizer(Optimizer):
    """An optimizer whose state is sharded over the ranks.

    It is `plain_loop` with these changes:

    - Buckets. Each `Bucket` holds some parameters in a flat tensor, so weights arrive in place.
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

    Every rank builds it, runs backward and steps. The constructor broadcasts `params` from rank 0. Given
    the model, as `params` or as `model`, it broadcasts all of the model's parameters and buffers.

    Move, cast and freeze the model first, as the constructor puts its weights into the buckets. Call
    `state_dict()` on every rank, and not under `if rank == 0`. Register any hooks for it on `inner`.

    No rank has the whole mean gradient. So between backward and `step`, `param.grad` is a stand-in that
    raises an error if it is used, and afterwards it is None. `step` divides the mean gradient by the
    attribute `loss_scale`, and then clips it to `max_grad_norm`. With clipping on, `grad_norm` is the norm
    before clipping. If a gradient is not finite, `step` updates nothing and sets `step_skipped`.
    """

    _empty_like: Any = torch.empty_like  # for `state_dict()`; a caller may set one that is backed by a file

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
            model, params = params, params.parameters()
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

        self._params = [param for param in self._all_params() if param.requires_grad and param.numel()]
        if len({param.device for param in self._params}) != 1:
            raise ValueError("ShardedOptimizer needs parameters that require a gradient, all on one device")
        self._use_sends = self._params[0].is_cpu  # gloo's collectives are three times slower than its sends
        self._peers = [(self.rank + shift) % self.world_size for shift in range(1, self.world_size)]
        self._whole_tensors = optimizer_class not in map(vars(optim).get, ELEMENT_WISE.split())

        model = nn.Module() if model is None else model
        everything = dict.fromkeys([*self._all_params(), *model.parameters()])
        _require_untied(filter(Tensor.numel, everything))
        for tensor in *everything, *model.buffers():  # all start from rank 0's
            tensor.detach().copy_(self._broadcast(tensor.detach()))
        self._buckets = self._make_buckets()
        self._columns = [_middle_column(param.data) for param in self._params]  # for the fingerprint
        self._pieces = {param: piece for bucket in self._buckets for param, piece in bucket.pieces.items()}
        self.masters = [bucket.stepped for bucket in self._buckets if bucket.stepped is not bucket.own]
        with self._pieces_as_params():  # as some optimizers make their state at once
            self.inner = optimizer_class(params, **options)
        for param in self._all_params() - self._pieces.keys():  # those stayed whole, and need no state here
            self.inner.state.pop(param, None)
        self._adopt_inner()
        if self._whole_tensors:  # as deepcopy's memo, `small` replaces each parameter with a small one
            _require_separate_tensors(
                self, lambda small: optimizer_class(copy.deepcopy(params, small), **options)
            )
        for name in "train", "eval":  # a schedule-free optimizer has these, and they change the weights
            if hasattr(self.inner, name):
                setattr(self, name, functools.partial(self._switch_mode, getattr(self.inner, name)))

        self._sync = True  # false inside `no_sync`
        self._ready: set[int] = set()  # the ids of parameters whose gradient the running backward completed
        self._unsent: list[Bucket] = []  # in the running backward; they leave from the end of this list
        self._backward_sends_all = False  # or else `step` must send what remains
        self._taken: dict[Tensor, StandIn] = {}  # parameters whose gradient has been sent
        # Each reduce-scatter in flight. Once its works are done, its terms add up to this rank's shard.
        self._reducing: deque[tuple[Bucket, list[dist.Work], list[Tensor]]] = deque()
        self._sums: dict[Bucket, Tensor] = {}  # this rank's shard of the ranks' summed gradients
        self._ever_stepped: set[Tensor] = set()
        self._stand_ins = {param: StandIn(param) for param in self._params}
        owner = weakref.ref(self)  # the hooks must not keep a dropped optimizer alive

        def hook(param: Tensor) -> None:
            if optimizer := owner():
                optimizer._on_gradient(param)

        self._hooks = [param.register_post_accumulate_grad_hook(hook) for param in self._params]

    # One step, in running order. First, during backward, each shard of the gradients goes to its owner.

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._drop_sums()
        for param in self._all_params():
            param.grad = None if set_to_none or param not in self._ever_stepped else torch.zeros_like(param)

    def _on_gradient(self, param: Tensor) -> None:
        """Backward calls this as it completes each gradient."""
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True would differentiate one rank's gradient: use autograd.grad")
        if not self._sync:
            self._backward_sends_all = False
            return
        if not self._ready:  # this is the first gradient of a backward
            self._check_stand_ins()
            self._unsent = list(self._buckets)
            self._backward_sends_all = True
            _after_backward(self._send_the_rest)
        elif id(param) in self._ready:  # reentrant checkpoints gave it a second gradient, maybe too late
            self._backward_sends_all = False
        self._ready.add(id(param))
        # All ranks must send in the same order, so a full bucket may wait its turn.
        while self._unsent and self._unsent[-1].ids <= self._ready:
            self._send_bucket()

    def _send_the_rest(self) -> None:
        """When backward ends, send the buckets that it left incomplete."""
        while self._unsent:
            self._send_bucket()
        self._ready = set()

    def _send_bucket(self) -> None:
        """Start the next bucket's reduce-scatter."""
        bucket = self._unsent.pop()
        self._add_up(keep_bytes=BYTES_IN_FLIGHT)
        flat = bucket.pack(map(self._take_gradient, bucket.views))
        shards = flat.split(bucket.lengths)
        own = shards[self.rank]
        if self._use_sends and self._peers:
            received = {peer: torch.empty_like(own) for peer in self._peers}
            works = self._post(dist.irecv, received) + self._post(dist.isend, shards)
            terms = [*received.values(), own]
        elif self._whole_tensors:  # unequal shards need a `reduce` each, which works in place
            copies = [shard.clone() for shard in shards]
            terms = [copies[self.rank]]
            works = self._for_each_owner(dist.reduce, "group_dst", copies)
        else:
            terms = [torch.empty_like(own)]
            works = [_reduce_scatter(terms[0], flat, group=self.group, async_op=True)]
        self._reducing.append((bucket, works, terms))
        self.bytes_sent += flat.nbytes - own.nbytes

    def _take_gradient(self, param: Tensor) -> Tensor | None:
        """What this rank has not yet sent of the gradient. `param.grad` becomes a stand-in."""
        grad = param.grad
        stand_in = self._stand_ins[param]
        if grad is stand_in:
            grad = stand_in.added
        elif grad is not None:
            param.grad = self._taken[param] = stand_in
        stand_in.added = None
        return grad

    def _add_up(self, keep_bytes: int = 0) -> None:
        """Complete the oldest reductions, until at most `keep_bytes` of gradients are in flight."""
        while sum(bucket.weights.nbytes for bucket, _, _ in self._reducing) > keep_bytes:
            bucket, works, terms = self._reducing.popleft()
            self._wait_for(works)
            if bucket not in self._sums:
                self._sums[bucket] = terms.pop(0).to(bucket.stepped)  # in float32 if it has a master
            for term in terms:
                self._sums[bucket] += term

    # Then the ranks agree on the norm, each steps its own shards, and the new weights go to all.

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._check_stand_ins()
        if not self._backward_sends_all:  # after `no_sync`, or on a rank that ran no backward
            self._unsent = list(self._buckets)
            self._send_the_rest()
        self._add_up()
        self._check_parameters()
        scale = 1 / (self.world_size * self.loss_scale)  # from the sum of the gradients to their mean
        norm, used = self._all_reduce_step_info(scale)
        self.step_skipped = not math.isfinite(norm)
        if self.max_grad_norm is not None:
            self.grad_norm = norm
            scale *= min(1.0, self.max_grad_norm / (norm + 1e-6))
        sums = self._sums
        self.zero_grad()
        if not self.step_skipped:
            self._step_shards(sums, used, scale)
            self._all_gather_weights()
        return loss

    def _all_reduce_step_info(self, scale: float) -> tuple[float, set[Tensor]]:
        """One all-reduce finds the global norm and the parameters in use, and checks the replicas."""
        norms = [
            total.norm(dtype=torch.promote_types(total.dtype, torch.float32)) for total in self._sums.values()
        ]
        own_square = torch.stack(norms).double().square().sum()
        fingerprint = self._fingerprint()
        flags = torch.tensor([param in self._taken for param in self._params])
        step_info = torch.hstack(
            [own_square, fingerprint, fingerprint**2, flags.to(own_square, non_blocking=True)]
        )
        with self.timer("wait"):  # the step's one wait for the device
            dist.all_reduce(step_info, group=self.group)
            square, sum_of_prints, sum_of_squares, *users = step_info.tolist()
        if (sum_of_squares - sum_of_prints**2 / self.world_size) > DRIFT**2:  # W times their variance
            raise RuntimeError(DRIFTED)
        return math.sqrt(square) * scale, set(itertools.compress(self._params, users))

    def _step_shards(self, sums: dict[Bucket, Tensor], used: set[Tensor], scale: float) -> None:
        """The inner optimizer leaves alone what has no gradient: other ranks' parameters, and unused ones."""
        with self._pieces_as_params():
            for bucket, total in sums.items():
                total *= scale
                for param, (view, start, _) in bucket.pieces.items():
                    if param in used:
                        param.grad = total.as_strided(view.shape, view.stride(), start)
            self.inner.step()
            self.zero_grad()
        self._ever_stepped |= used

    @contextmanager
    def _pieces_as_params(self) -> Iterator[None]:
        """Within this, a parameter that this rank owns a piece of is only that piece, and so is its state."""
        for param, piece in self._pieces.items():
            param.data = piece.view
        try:
            yield
        finally:
            for bucket in self._buckets:
                for param, piece in bucket.pieces.items():
                    _rebind_to_flat(param, piece.view)  # an optimizer may assign to `param.data`
                    param.data = bucket.views[param]

    def _all_gather_weights(self) -> None:
        works = []
        # Post all receives first, or gloo's ready-to-receive notices would queue behind our own sends.
        for bucket in self._buckets if self._use_sends else []:
            works += self._post(dist.irecv, bucket.shards)
        for bucket in self._buckets:
            own = bucket.own.copy_(bucket.stepped)  # this rounds the master, if there is one
            if self._use_sends:
                works += self._post(dist.isend, [own] * self.world_size)
            elif self._whole_tensors:
                works += self._for_each_owner(dist.broadcast, "group_src", bucket.shards)
            else:
                works.append(_all_gather(bucket.weights, own, group=self.group, async_op=True))
            self.bytes_sent += own.nbytes * len(self._peers)
        self._wait_for(works)
        torch.autograd.graph.increment_version(self._params)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients without communicating."""
        before, self._sync = self._sync, False
        try:
            yield
        finally:
            self._sync = before

    # Messages.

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

    def _wait_for(self, works: list[dist.Work]) -> None:
        with self.timer("wait"):
            for work in works:
                work.wait()

    # For a schedule-free optimizer.

    @torch.no_grad()
    def _switch_mode(self, train_or_eval: Callable[[], Any]) -> None:
        """Every rank calls this."""
        self._adopt_weight_edits()
        with self._pieces_as_params():
            train_or_eval()
        self._all_gather_weights()

    # Guards.

    def _check_stand_ins(self) -> None:
        """If all of them are gone, as after `model.zero_grad()`, then so are the gradients that were sent."""
        in_place = {param.grad is stand_in for param, stand_in in self._taken.items()}
        if len(in_place) > 1:
            raise RuntimeError(TAKEN)
        if not any(in_place):
            self._drop_sums()

    def _drop_sums(self) -> None:
        self._add_up()
        self._sums, self._taken, self._ready = {}, {}, set()
        self._backward_sends_all = False

    def _check_parameters(self) -> None:
        for param in self._all_params():
            if param.grad is not self._taken.get(param) and param.numel():
                raise RuntimeError(
                    "a gradient was set by hand, or parameters were unfrozen: build a new ShardedOptimizer"
                )
        self._adopt_weight_edits()

    def _adopt_weight_edits(self) -> None:
        """Take on what other code did to the weights since the last step, such as loading them."""
        _require_untied(self._params)
        for bucket in self._buckets:
            for param, view in bucket.views.items():
                _rebind_to_flat(param, view)
            if (master := bucket.stepped) is not bucket.own:
                # Where the master no longer rounds to the weight, someone has set the weight.
                torch.where(master.to(bucket.own) == bucket.own, master, bucket.own, out=master)

    def _fingerprint(self) -> Tensor:
        """A checksum of the weights and the settings. The all-gather would hide a difference in either."""
        groups = [settings | {"params": None} for settings in self.param_groups]
        settings = [self.loss_scale, self.max_grad_norm, groups]
        numbers = [
            f"{value:.6g}"
            for value in tree_leaves(settings)
            if isinstance(value, int | float) or getattr(value, "ndim", 1) == 0
        ]
        sample = torch.cat(self._columns).real.double()
        projection = torch.arange(len(sample), device=sample.device).cos()  # a plain sum would often cancel
        of_settings = zlib.crc32(str(numbers).encode()) / 2**32
        return (sample * projection).sum() / (sample.norm() + 1e-30) + of_settings

    # Setting up.

    def _all_params(self) -> list[Tensor]:
        return [param for settings in self.param_groups for param in settings["params"]]

    @torch.no_grad()
    def _make_buckets(self) -> list[Bucket]:
        owners = {}
        loads = [0] * self.world_size
        for param in sorted(self._params, key=Tensor.numel, reverse=True) if self._whole_tensors else []:
            owners[param] = loads.index(min(loads))  # the largest tensor goes to the least loaded rank
            loads[owners[param]] += param.numel()
        # Buckets are reduced in reverse order, so bucket 0 leaves when backward ends and overlaps nothing.
        # Hence the first buckets are small. Biases and norms go into them too: they come from every layer,
        # so their bucket fills last, and anywhere else it would hold up the rest.
        members: list[list[Tensor]] = []
        bytes_left = 0
        for param in sorted(self._params, key=lambda param: (param.dim() > 1, str(param.dtype))):
            if param.nbytes > bytes_left or param.dtype != members[-1][0].dtype:
                bytes_left = min(
                    BUCKET_BYTES["cpu" if param.is_cpu else "cuda"], FIRST_BUCKET_BYTES << len(members)
                )
                bytes_left *= self.world_size if owners else 1  # so that most owners have a tensor in it
                members.append([])
            members[-1].append(param)
            bytes_left -= param.nbytes
        return [Bucket(params, owners, self.rank, self.world_size, self.master_weights) for params in members]

    def _adopt_inner(self) -> None:
        """They are the same objects, so a scheduler's changes reach the inner optimizer."""
        self.defaults, self.state, self.param_groups = (
            self.inner.defaults,
            self.inner.state,
            self.inner.param_groups,
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "inner"):
            raise RuntimeError("the shards are fixed: build a new ShardedOptimizer with all groups")
        super().add_param_group(param_group)

    # Saving and loading. Both go a tensor at a time, so that no device holds the whole state.

    def state_dict(self) -> dict[str, Any]:
        """Every rank calls this. Rank 0 gets the stock optimizer's dict, on the CPU, and the others get {}.

        A parameter's float32 master is one more entry of its state, called `master`.
        """
        _barrier_with_timeout(self.group, "state_dict")
        self._adopt_weight_edits()
        own = self.inner.state_dict()
        states = {}
        for number, param in enumerate(self._all_params()):
            if state := self._gather_state(param, own["state"].get(number, {})):
                states[number] = state
        return {} if self.rank else own | {"state": states}

    def _gather_state(self, param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        """Join the state of a parameter's pieces on rank 0."""
        own: Any = None, {}
        if piece := self._pieces.get(param):
            has_master = piece.view.dtype != param.dtype and param in self._ever_stepped
            own = piece.run, state | ({"master": piece.view} if has_master else {})
        whole: dict[str, Any] = {}
        for owner in range(self.world_size):
            run, state = self._broadcast(own, owner) if owner else own
            for key, value in [] if self.rank else state.items():
                if run and key not in SCALAR_STATE:
                    if key not in whole:
                        whole[key] = self._empty_like(param, dtype=value.dtype, device="cpu")
                    _flatten_like(whole[key], param)[run] = value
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
        _barrier_with_timeout(self.group, "load_state_dict")
        self._adopt_weight_edits()
        own = self._broadcast(None if self.rank else state_dict | {"state": {}})
        numbers = [number for settings in own["param_groups"] for number in settings["params"]]
        for number, param in zip(numbers, self._all_params(), strict=True):
            saved = self._broadcast(None if self.rank else state_dict["state"].get(number, {}))
            if "master" in saved:
                self._set_master(param, saved.pop("master"))
            if saved and param in self._pieces:
                own["state"][number] = _slice_state(saved, param, self._pieces[param].run)
        with self._pieces_as_params():  # or torch would cast the state to half precision
            self.inner.load_state_dict(own)
        self._adopt_inner()

    def _set_master(self, param: Tensor, value: Tensor) -> None:
        self._ever_stepped.add(param)
        if (piece := self._pieces.get(param)) and piece.view.dtype != param.dtype:
            piece.view.copy_(_flatten_like(value, param)[piece.run] if piece.run else value)

    def sync_buffers(self, model: nn.Module) -> None:
        """Average the model's BatchNorm statistics. Every rank calls this."""
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                dist.all_reduce(buffer.div_(self.world_size), group=self.group)

    def close(self) -> None:
        """Complete what is in flight, and remove the hooks and the stand-ins."""
        self.zero_grad()
        for hook in self._hooks:
            hook.remove()


# ------------------------------------------ Buckets ------------------------------------------

# torch 2.14 renamed these two.
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Piece(NamedTuple):
    """What this rank owns of a parameter."""

    view: Tensor  # of the shard or its master; the inner optimizer steps it in the parameter's place
    start: int  # in the shard
    run: slice | None  # of the flattened parameter, or None for a whole tensor in its own shape


class Bucket:
    """Whole parameters, end to end in one flat tensor that is cut into a shard for each rank.

    The cuts are evenly spaced. Given each parameter's rank in `owners`, they fall between tensors.
    """

    def __init__(
        self, params: list[Tensor], owners: dict[Tensor, int], rank: int, world_size: int, master: bool
    ) -> None:
        first = params[0]
        # Each tensor takes whole units, so that it is aligned, and evenly spaced cuts are too.
        unit = ALIGNMENT // first.itemsize * (1 if owners else world_size)
        padded = {param: math.ceil(param.numel() / unit) * unit for param in params}
        self.lengths = [sum(padded.values()) // world_size] * world_size  # of the shards
        if owners:
            params = sorted(params, key=owners.__getitem__)
            self.lengths = [sum(padded[p] for p in params if owners[p] == r) for r in range(world_size)]
        self.weights = first.new_zeros(sum(self.lengths))
        self.shards = self.weights.split(self.lengths)
        self.own = self.shards[rank]
        self.stepped = self.own.float() if master and first.itemsize == 2 else self.own  # a master, or `own`

        self.ids = set(map(id, params))  # which are quicker to look up than the tensors
        self.views = {}  # each parameter's place in `weights`
        self.padding = []  # the zeros that follow each
        self.pieces = {}
        start = 0
        for param in params:
            self.views[param] = _view_in_flat(self.weights, start, param)
            _rebind_to_flat(param, self.views[param])
            self.padding.append(first.new_zeros(padded[param] - param.numel()))
            offset = start - self.own.storage_offset()  # from the start of our shard, so it may be negative
            low, high = max(0, offset), min(len(self.own), offset + param.numel())
            if low < high and owners:
                self.pieces[param] = Piece(
                    self.stepped[low:].as_strided(param.shape, param.stride()), low, None
                )
            elif low < high:
                self.pieces[param] = Piece(self.stepped[low:high], low, slice(low - offset, high - offset))
            start += padded[param]
        self.stepped.copy_(self.own)

    def pack(self, grads: Iterable[Tensor | None]) -> Tensor:
        """The gradients, laid out like `weights`, with zeros for any that is None."""
        parts = []
        for grad, view, padding in zip(grads, self.views.values(), self.padding, strict=True):
            parts.append(_flatten_like(torch.zeros_like(view) if grad is None else grad, view))
            if padding.numel():
                parts.append(padding)
        return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()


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


def _flatten_like(tensor: Tensor, like: Tensor) -> Tensor:
    """The elements of `tensor`, in the order in which those of `like` lie in memory."""
    if like.is_contiguous():
        return tensor.flatten()
    return tensor.permute(sorted(range(like.dim()), key=like.stride, reverse=True)).flatten()


def _travels_as_tensor(value: Any) -> bool:
    return getattr(value, "layout", None) == torch.strided and value.numel() > 1


def _slice_state(state: dict[str, Any], param: Tensor, run: slice | None) -> dict[str, Any]:
    """A copy of a parameter's saved state, for a run of its elements or for all of them."""
    piece = dict(state)
    for key, value in state.items():
        if run and torch.is_tensor(value) and key not in SCALAR_STATE:
            piece[key] = _flatten_like(value, param)[run]
    return tree_map_only(Tensor, Tensor.clone, piece)


# ------------------------------------------ Guards -------------------------------------------

DRIFTED = (
    "the ranks' weights or settings have drifted apart: give every rank the same learning rate (schedule "
    "it by an all-reduced loss), loss_scale and max_grad_norm, and the same edits of weights"
)
TAKEN = (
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
            raise RuntimeError(TAKEN)
        stand_in, grad = args
        stand_in.added = grad.clone() if stand_in.added is None else stand_in.added + grad
        return stand_in


def _middle_column(tensor: Tensor) -> Tensor:
    while tensor.dim() > 1:
        tensor = tensor.select(1, tensor.shape[1] // 2)
    return tensor.flatten()


def _require_untied(params: Iterable[Tensor]) -> None:
    addresses = list(map(Tensor.data_ptr, params))
    if len(set(addresses)) < len(addresses):
        raise ValueError(
            "two parameters are tied through `.data`, which would part them: share one Parameter"
        )


def _require_separate_tensors(
    optimizer: ShardedOptimizer, make: Callable[[dict[int, Any]], Optimizer]
) -> None:
    """Refuse an optimizer in which a tensor's step depends on other tensors' gradients, as timm's Lamb.

    `make` builds the optimizer on small copies of the parameters. We run a few steps twice from
    the same random state, once with every second gradient scaled up. The other tensors must not notice.
    """
    params = optimizer._all_params()
    device = params[0].device
    name = type(optimizer.inner).__name__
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
            settings = [group | {"params": None} for group in trial.param_groups]
            results.add(str(([tensor.tolist() for tensor in tensors[::2]], settings)))
    except Exception as error:
        raise ValueError(
            f"{name} failed a trial step on small tensors ({error}). To be sharded, it must step from the "
            "gradients alone, with no closure and no create_graph: use another, or data parallel"
        ) from error
    if len(results) != 1:
        raise ValueError(f"{name} needs all tensors at once, so it cannot be sharded")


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
