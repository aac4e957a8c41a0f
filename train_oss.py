"""ZeRO-1: data parallel, with the optimizer's state sharded over the ranks.

The weights lie in one flat buffer, cut into buckets, and each rank owns an equal slice of every
bucket. An all-reduce is a reduce-scatter and then an all-gather. We step between the two, so a
rank needs optimizer state for its own slices only, and sends no more than data parallel does.

    flat weights   | bucket 0    | bucket 1    | bucket 2    |
    owner          |  0   |  1   |  0   |  1   |  0   |  1   |

    compute   backward: 2  1  0     | step own slices |    next forward: 0  1  2
    network   gradients to owners: 2  1  0            | weights to all: 0  1  2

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

import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

if TYPE_CHECKING:
    from common import Parser

BUCKET_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}
BUCKETS_IN_FLIGHT = 6  # bounds the memory of the copies that are being sent
PATIENCE = 30.0  # seconds that state_dict() and load_state_dict() wait for the other ranks
SCALAR_STATE = ("step", "mu_product", "eta", "mu")  # what stock optimizers keep once a tensor


class Part(NamedTuple):
    """A run of one parameter's elements, and where it lies in a span of the flat buffer."""

    param: Tensor
    source: slice
    target: slice


class Bucket(NamedTuple):
    weights: Tensor  # one row for each rank
    parts: list[Part]  # of the whole bucket
    owned: list[tuple[Part, Tensor]]  # of this rank's row, each with the view that is stepped


class ShardedOptimizer(Optimizer):
    """An element-wise stock optimizer, of whose state each rank holds an equal share.

    Every rank builds it (which copies rank 0's weights), runs backward and steps. `param.grad`
    stays this rank's own gradient and must not be edited. A step with a gradient that is not
    finite changes nothing and sets `step_skipped`. Gradients are divided by `loss_scale`, then
    clipped to `max_grad_norm`; `grad_norm` is the norm before clipping. Other keywords go to
    `optimizer_class`. `free_gradients` saves memory by setting `param.grad` to None once it is
    sent: stock clipping then finds nothing to clip, and accumulating needs `no_sync()`.
    """

    _step_supports_amp_scaling = True  # so that GradScaler reaches step(), which refuses it

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: Callable[..., Optimizer],
        *,
        group: dist.ProcessGroup | None = None,
        max_grad_norm: float | None = None,
        free_gradients: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, {})
        self.group, self.world_size = group, dist.get_world_size(group)
        self.rank, self.free_gradients = dist.get_rank(group), free_gradients
        self.max_grad_norm, self.loss_scale = max_grad_norm, 1.0
        self.step_skipped, self.bytes_sent = False, 0.0
        self.grad_norm: float | None = None
        self.timer: Callable[[str], AbstractContextManager[Any]] = nullcontext
        self._params = [p for p in self._all_params() if p.requires_grad]
        if len({(param.dtype, param.device) for param in self._params}) != 1:
            raise ValueError("give ShardedOptimizer trainable parameters of one dtype and device")
        for settings in self.param_groups:
            _require_element_wise(optimizer_class, options, settings, self._params[0].device)
        self._buckets = self._flatten()
        # gloo's own reduce-scatter and all-gather are three times slower than plain sends.
        self._use_sends = self._params[0].is_cpu

        # One view for each part keeps a parameter's group, its step count and "no gradient".
        views: dict[Tensor, list[Tensor]] = {param: [] for param in self._all_params()}
        for bucket in self._buckets:
            for part, view in bucket.owned:
                views[part.param].append(view)
        shards = [
            _settings(settings) | {"params": [v for p in settings["params"] for v in views[p]]}
            for settings in self.param_groups
        ]
        self.inner = optimizer_class(shards, **options)
        self.defaults, self.state = self.inner.defaults, self.inner.state
        for settings, shard in zip(self.param_groups, self.inner.param_groups, strict=True):
            settings.update(_settings(shard))

        self._sync, self._in_backward, self._overlap = True, False, False
        self._reducing: deque[tuple[int, list[Any], Tensor, list[Tensor]]] = deque()
        self._arriving: deque[list[Any]] = deque()  # the last buckets' weights, still in flight
        self._reduced: dict[int, Tensor] = {}
        self._norms: list[Tensor] = []
        self._sent: dict[Tensor, tuple[int, int] | None] | None = None
        owner = weakref.ref(self)

        def hook(param: Tensor) -> None:
            if (optimizer := owner()) is not None:
                optimizer._on_gradient(param)

        self._hooks = [param.register_post_accumulate_grad_hook(hook) for param in self._params]

    def _all_params(self) -> list[Tensor]:
        return [param for settings in self.param_groups for param in settings["params"]]

    @torch.no_grad()
    def _flatten(self) -> list[Bucket]:
        """Move the weights into one buffer, take rank 0's values, and cut it into buckets."""
        # Biases and norms go with the first layer, so that a parameter group of their own cannot
        # hold up the rest. Each tensor starts on 16 bytes, as GPU kernels like.
        first, offsets, size = self._params[0], {}, 0
        align = max(1, 16 // first.element_size())
        for param in sorted(self._params, key=lambda p: p.dim() > 1):
            offsets[param] = size
            size += math.ceil(param.numel() / align) * align
        unit = align * self.world_size
        flat = first.new_empty(math.ceil(size / unit) * unit)
        flat[size:] = 0
        for param, offset in offsets.items():
            flat[offset + param.numel() : offset + math.ceil(param.numel() / align) * align] = 0
            param.data = _shaped(flat[offset:], param).copy_(param)
        dist.broadcast(flat, group=self.group, group_src=0)
        for param in self._all_params():
            if not param.requires_grad:
                dist.broadcast(value := param.contiguous(), group=self.group, group_src=0)
                param.copy_(value)
        self._addresses = [param.data_ptr() for param in self._params]

        def parts(start: int, stop: int) -> list[Part]:
            spans = [(p, at, max(start, at), min(stop, at + p.numel())) for p, at in offsets.items()]
            return [
                Part(param, slice(low - at, high - at), slice(low - start, high - start))
                for param, at, low, high in spans
                if low < high
            ]

        buckets: list[Bucket] = []
        start, most = 0, BUCKET_BYTES["cpu" if flat.is_cpu else "cuda"]
        while start < len(flat):  # nothing hides the first layers' buckets, so those are small
            length = math.ceil(min(most, 1 << 18 + len(buckets)) / flat.element_size() / unit)
            rows = flat[start : start + length * unit].view(self.world_size, -1)
            mine = start + self.rank * rows.shape[1]
            owned = [(p, rows[self.rank, p.target]) for p in parts(mine, mine + rows.shape[1])]
            buckets.append(Bucket(rows, parts(start, start + rows.numel()), owned))
            start += rows.numel()
        self._last_bucket = {p.param: i for i, bucket in enumerate(buckets) for p in bucket.parts}
        return buckets

    # Phase 1, during backward: each slice of the gradient goes to its owner.

    def _begin(self) -> None:
        self._discard()
        self._sent, self._ready = {}, set[Tensor]()
        self._next = len(self._buckets) - 1
        self._missing = list(self._buckets[-1].parts)

    def _on_gradient(self, param: Tensor) -> None:
        if self.free_gradients and self._sent and (not self._in_backward or param in self._sent):
            raise RuntimeError(
                "the last gradients were sent and freed: accumulate under no_sync(), drop them with "
                "optimizer.zero_grad(), and checkpoint with use_reentrant=False"
            )
        if not self._sync:
            self._discard()
            return
        if not self._in_backward:
            self._begin()
            self._in_backward = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)
        self._ready.add(param)
        while self._next >= 0:  # messages match by order, so a full bucket waits for its turn
            while self._missing and self._missing[-1].param in self._ready:
                self._missing.pop()
            if self._missing:
                break
            self._launch()

    def _finish(self) -> None:
        """Send the buckets that backward left incomplete."""
        while self._next >= 0:
            self._launch()
        self._in_backward = False

    @torch.no_grad()
    def _launch(self) -> None:
        assert self._sent is not None
        index, bucket = self._next, self._buckets[self._next]
        self._next -= 1
        self._missing = list(self._buckets[self._next].parts)
        self._collect(keep=BUCKETS_IN_FLIGHT - 1)
        pieces, end = [], 0
        for param, source, target in bucket.parts:
            self._sent.setdefault(param, _stamp(param.grad))
            if param.grad is not None:
                if target.start > end:  # padding, or parameters without a gradient
                    pieces.append(param.new_zeros(target.start - end))
                pieces.append(_flat(param.grad, param)[source])
                end = target.stop
                if self.free_gradients and source.start == 0:  # its last part to leave
                    param.grad = None
        if end < bucket.weights.numel():
            pieces.append(bucket.weights.new_zeros(bucket.weights.numel() - end))
        rows = (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).view_as(bucket.weights)
        total = torch.empty_like(rows[0])
        if self._use_sends and self.world_size > 1:
            others = [torch.empty_like(total) for _ in range(self.world_size - 2)]
            works = self._exchange([total, *others], [rows[peer] for peer in self._peers()])
            others.append(rows[self.rank])
        else:
            name = "reduce_scatter_single"  # its name since torch 2.14
            scatter = getattr(dist, name, None) or dist.reduce_scatter_tensor
            works, others = [scatter(total, rows.view(-1), group=self.group, async_op=True)], []
        self._reducing.append((index, works, total, others))
        self.bytes_sent += total.nbytes * (self.world_size - 1)

    def _peers(self) -> list[int]:
        return [(self.rank + shift) % self.world_size for shift in range(1, self.world_size)]

    def _exchange(self, receive: list[Tensor], send: list[Tensor]) -> list[Any]:
        peers = self._peers()
        return [
            *(dist.irecv(t, group=self.group, group_src=p) for t, p in zip(receive, peers, strict=True)),
            *(dist.isend(t, group=self.group, group_dst=p) for t, p in zip(send, peers, strict=True)),
        ]

    def _await(self, works: list[Any]) -> None:
        with self.timer("wait"):
            for work in works:
                work.wait()

    def _collect(self, keep: int = 0) -> None:
        """Average the slices of the oldest buckets in flight, until `keep` are left."""
        while len(self._reducing) > keep:
            index, works, total, others = self._reducing.popleft()
            self._await(works)
            for other in others:
                total += other
            self._reduced[index] = total.div_(self.world_size)
            wide = torch.promote_types(total.dtype, torch.float32)  # it still holds the loss scale
            self._norms.append(torch.linalg.vector_norm(total, dtype=wide))  # while it is in cache

    def _discard(self) -> None:
        """Forget what was sent. What is still in `param.grad` can be sent again."""
        self._collect()
        self._reduced, self._norms, self._sent, self._in_backward = {}, [], None, False

    # Phase 2: the ranks agree on overflow and the norm, and each steps its own slices.

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.wait()
        if self._sent is None:  # this rank's backward reached none of our parameters
            self._begin()
            self._finish()
        self._collect()
        self._refuse_misuse()
        reduced, norms, sent = self._reduced, self._norms, self._sent or {}
        self._discard()

        square = (torch.stack(norms).double() / self.loss_scale).square().sum()
        used = torch.tensor([float(sent.get(param) is not None) for param in self._params])
        facts = torch.cat([square.view(1), used.to(square.device, non_blocking=True)])
        self._await([dist.all_reduce(facts, group=self.group, async_op=True)])
        squares, *users = facts.tolist()
        norm, self.step_skipped = math.sqrt(squares), not math.isfinite(squares)
        self.grad_norm = None if self.max_grad_norm is None else norm
        if self.step_skipped:
            return loss
        clip = 1.0 if self.max_grad_norm is None else min(1.0, self.max_grad_norm / (norm + 1e-6))
        if (factor := clip / self.loss_scale) != 1:
            for total in reduced.values():
                total *= factor

        unused = {param for param, count in zip(self._params, users, strict=True) if not count}
        for index, bucket in enumerate(self._buckets):
            for part, view in bucket.owned:
                view.grad = None if part.param in unused else reduced[index][part.target]
        for settings, shard in zip(self.param_groups, self.inner.param_groups, strict=True):
            shard.update(_settings(settings))
        self.inner.step()
        self._share_weights()
        self.inner.zero_grad()
        torch.autograd.graph.increment_version(self._params)
        if not self._overlap:
            self.wait()
        return loss

    def _refuse_misuse(self) -> None:
        assert self._sent is not None
        if hasattr(self, "found_inf"):
            raise RuntimeError("GradScaler sees one rank only: set optimizer.loss_scale instead")
        if not self.free_gradients and any(_stamp(p.grad) != stamp for p, stamp in self._sent.items()):
            raise RuntimeError(
                "gradients changed after they were sent: clip with max_grad_norm=, unscale with "
                "optimizer.loss_scale, not GradScaler, and checkpoint with use_reentrant=False"
            )
        known = set(self._params)
        if self._addresses != [param.data_ptr() for param in self._params] or any(
            param.requires_grad and param not in known for param in self._all_params()
        ):
            raise RuntimeError("parameters were moved or unfrozen: build a new ShardedOptimizer")

    # Phase 3: the updated slices go back to everyone, first layers first.

    def _share_weights(self) -> None:
        for rows, _, _ in self._buckets:
            mine, peers = rows[self.rank], self._peers()
            if self._use_sends:
                works = self._exchange([rows[peer] for peer in peers], [mine] * len(peers))
            else:
                gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
                works = [gather(rows.view(-1), mine, group=self.group, async_op=True)]
            self._arriving.append(works)
            self.bytes_sent += mine.nbytes * len(peers)

    def wait(self, param: Tensor | None = None) -> None:
        """Return once all weights are current, or those of `param`."""
        keep = 0 if param is None else len(self._buckets) - 1 - self._last_bucket[param]
        while len(self._arriving) > keep:
            self._await(self._arriving.popleft())

    def overlap_forward(self, model: nn.Module) -> None:
        """Let `step()` return early, and the weights arrive during the next `model(...)`.

        Call `wait()` before you use the weights in any way but that or `model.state_dict()`,
        and before the program ends.
        """
        self._overlap, owner = True, weakref.ref(self)
        modes: list[_AwaitWeights] = []

        def enter(*_: Any) -> None:
            if (optimizer := owner()) is not None and optimizer._arriving:
                modes.append(_AwaitWeights(optimizer).__enter__())

        def leave(*_: Any) -> None:
            while modes:
                modes.pop().__exit__(None, None, None)
            if (optimizer := owner()) is not None:
                optimizer.wait()

        self._hooks += [
            model.register_forward_pre_hook(enter, prepend=True),
            model.register_forward_hook(leave, always_call=True),
            model.register_state_dict_pre_hook(leave),
            model.register_load_state_dict_pre_hook(leave),
        ]

    # The rest of an optimizer's interface.

    def state_dict(self) -> dict[str, Any]:
        """All ranks call this. Rank 0 gets the plain optimizer's dict, on the CPU; others {}."""
        self.wait()
        _meet(self.group, "state_dict")
        whole: dict[Tensor, dict[str, Any]] = {}
        params = self._all_params()
        number = {param: i for i, param in enumerate(params)}
        for bucket in self._buckets:  # a bucket at a time, so that no device holds the whole
            mine = [
                (number[part.param], part.source, key, value.cpu() if torch.is_tensor(value) else value)
                for part, view in bucket.owned
                for key, value in self.inner.state.get(view, {}).items()
            ]
            everyone: list[Any] = [[]] * self.world_size
            dist.gather_object(mine, None if self.rank else everyone, group=self.group, group_dst=0)
            for i, source, key, value in (entry for entries in everyone for entry in entries):
                state = whole.setdefault(params[i], {})
                if torch.is_tensor(value) and value.dim():
                    if key not in state:
                        state[key] = torch.empty_like(params[i], device="cpu", dtype=value.dtype)
                    _flat(state[key], params[i])[source] = value
                else:
                    state[key] = value
        if self.rank:
            return {}
        packed = super().state_dict
        self.state = whole  # type: ignore[assignment]
        try:
            return packed()
        finally:
            self.state = self.inner.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """All ranks call this, and take rank 0's dict: the plain optimizer's, of any world size."""
        self.wait()
        _meet(self.group, "load_state_dict")

        def from_rank_0(make: Callable[[], Any]) -> Any:
            box = [None if self.rank else make()]
            dist.broadcast_object_list(box, group=self.group, group_src=0)
            return box[0]

        def piece(param: Tensor, source: slice) -> dict[str, Any]:
            return {
                key: _flat(value, param)[source].to("cpu", copy=True)
                if torch.is_tensor(value) and key not in SCALAR_STATE and value.shape == param.shape
                else value
                for key, value in state_dict["state"].get(number[param], {}).items()
            }

        groups = from_rank_0(lambda: state_dict["param_groups"])
        super().load_state_dict({"state": {}, "param_groups": groups})
        number = dict(zip(self._all_params(), (i for g in groups for i in g["params"]), strict=True))
        local: dict[Tensor, dict[str, Any]] = {}
        for _, parts, owned in self._buckets:
            pieces = from_rank_0(lambda: [piece(param, source) for param, source, _ in parts])  # noqa: B023
            found = {
                part.param: (part.source.start, state) for part, state in zip(parts, pieces, strict=True)
            }
            for part, view in owned:
                start, state = found[part.param]
                mine = slice(part.source.start - start, part.source.stop - start)
                local[view] = {
                    key: (value[mine] if value.dim() else value).clone() if torch.is_tensor(value) else value
                    for key, value in state.items()
                }
        for settings, shard in zip(self.param_groups, self.inner.param_groups, strict=True):
            shard.update(_settings(settings))
        views = [view for shard in self.inner.param_groups for view in shard["params"]]
        states = {i: local[view] for i, view in enumerate(views) if local[view]}
        self.inner.load_state_dict(self.inner.state_dict() | {"state": states})
        self.state = self.inner.state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "inner"):
            raise RuntimeError("the shards are fixed: build a new ShardedOptimizer with all groups")
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._discard()
        super().zero_grad(set_to_none)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients without communicating."""
        before, self._sync = self._sync, False
        try:
            yield
        finally:
            self._sync = before

    def sync_buffers(self, model: nn.Module) -> None:
        """Average the model's BatchNorm statistics. Every rank calls this."""
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                dist.all_reduce(buffer.div_(self.world_size), group=self.group)

    def close(self) -> None:
        """Complete what is in flight, and remove the hooks."""
        self._discard()
        self.wait()
        self._overlap = False
        for hook in self._hooks:
            hook.remove()


class _AwaitWeights(torch.overrides.TorchFunctionMode):
    """Holds each operation until its weights are in. Module hooks would miss functional uses."""

    def __init__(self, optimizer: ShardedOptimizer) -> None:
        self.optimizer = optimizer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            for value in argument if isinstance(argument, list | tuple) else (argument,):
                if isinstance(value, Tensor) and value in self.optimizer._last_bucket:
                    self.optimizer.wait(value)
        return func(*args, **(kwargs or {}))


def _settings(param_group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in param_group.items() if key not in ("params", "param_names")}


def _shaped(flat: Tensor, param: Tensor) -> Tensor:
    """A view of the start of `flat` with the parameter's shape and memory order."""
    return flat.as_strided(param.shape, torch.empty_like(param, device="meta").stride())


def _flat(tensor: Tensor, param: Tensor) -> Tensor:
    """The elements of `tensor` in the parameter's memory order."""
    if tensor.is_sparse:
        raise ValueError("sparse gradients are not supported: build the layer with sparse=False")
    if param.is_contiguous():
        return tensor.ravel()
    return tensor.permute(sorted(range(param.dim()), key=param.stride, reverse=True)).ravel()


def _stamp(grad: Tensor | None) -> tuple[int, int] | None:
    return None if grad is None else (id(grad), grad._version)


def _require_element_wise(
    optimizer_class: Any, options: dict[str, Any], settings: dict[str, Any], device: torch.device
) -> None:
    """Refuse an optimizer that steps a matrix differently from its flat pieces."""
    optimizer_class([torch.zeros(1, 1, device=device)], **options)  # bad options raise as usual
    start = torch.linspace(-1, 2, 24, device=device)
    whole, pieces = [start.view(4, 6).clone()], [piece.clone() for piece in start.split([8, 16])]
    try:
        for tensors in whole, pieces:
            trial = [_settings(settings) | {"params": tensors, "lr": 0.1}]
            optimizer = optimizer_class(trial, **options)
            for _ in range(3):
                for tensor in tensors:
                    tensor.grad = (5 * tensor).cos()
                optimizer.step()
        same = torch.allclose(whole[0].view(-1), torch.cat(pieces), atol=1e-4)
    except (ValueError, TypeError, RuntimeError):
        same = False
    if not same:
        name = getattr(optimizer_class, "__name__", optimizer_class)
        raise ValueError(f"{name} cannot step flat slices of tensors: use AllReduceOptimizer")


def _meet(group: dist.ProcessGroup | None, call: str) -> None:
    """A barrier that gives up soon, and leaves the group usable when it does."""
    store = (dist.group.WORLD if group is None else group).get_group_store()  # type: ignore[union-attr]
    size, deadline = dist.get_world_size(group), time.monotonic() + PATIENCE
    goal = math.ceil(store.add("arrivals", 1) / size) * size
    while store.add("arrivals", 0) < goal:
        if time.monotonic() > deadline:
            store.add("arrivals", -1)
            raise RuntimeError(f"every rank must call {call}(): some had not after {PATIENCE} s")
        time.sleep(0.002)


# ---------------------------------------- The program ----------------------------------------


def make_parser() -> Parser:
    if TYPE_CHECKING or not __package__:
        import common
    else:
        from . import common

    parser, _ = common.make_parser("oss", __doc__)
    return parser


def main(argv: list[str] | None = None) -> None:
    if TYPE_CHECKING or not __package__:
        import common
    else:
        from . import common

    with common.open_job("oss", make_parser(), argv) as job:
        args = job.args
        model = job.build_model()
        optimizer = ShardedOptimizer(
            job.param_groups(model),
            job.optimizer_class,
            max_grad_norm=args.clip_grad,
            free_gradients=True,
            **job.optimizer_options,
        )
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


if __name__ == "__main__":
    main()
