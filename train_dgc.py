"""Deep Gradient Compression: data parallel that sends only the largest 0.1% of each update.

What a rank does not send it keeps in a residual, where it grows until it is large enough.
Momentum is applied before the choice, so a late update still carries its own momentum.

    gradient --> velocity = momentum * velocity + gradient
                 residual += velocity --> the k largest --> all-gather --> weights -= lr * mean
                                          cleared in residual and velocity

Biases and norms are few, and are averaged densely. Weight decay is the same everywhere, so it
is never sent; it has a momentum of its own. With S bytes of weights on W ranks, a rank keeps
the weights, the gradients and 3S of state, and sends about 2S(W-1) * ratio bytes a step.
Paper: Lin et al., arXiv 1712.01887.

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
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT
from torch.optim.sgd import sgd

if TYPE_CHECKING:
    from common import Parser

BLOCK = 64  # entries that exact selection ranks by their maximum
BLOCKS_AT_ONCE = {"cpu": 1 << 12, "cuda": 1 << 18}  # their magnitudes are a copy, best kept in cache
MESSAGE_ENTRIES = 1 << 22  # a larger model sends up to three messages, each while it ranks the next
WARMUP_PHASES = 4
PATIENCE = 30.0  # seconds that state_dict() and load_state_dict() wait for the other ranks


class Stack(NamedTuple):
    """Compressed tensors of one group and size. As rows of a matrix, one call selects in all."""

    group: int
    params: list[Tensor]
    start: int  # in the flat buffers
    stop: int
    width: int  # a row's length, padded to whole blocks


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
    chosen = columns.gather(2, best[:, None].expand(-1, fold, -1)).flatten(1).topk(k, sorted=False).indices
    return chosen // k * columns.shape[2] + best.gather(1, chosen % k)


def select_sampled(rows: Tensor, k: int, sample_ratio: float, seed: int) -> Tensor:
    """Up to k positions a row above a threshold estimated from a sample; -1 fills the rest."""
    magnitudes, size = rows.abs(), rows.shape[1]
    stride = max(1, int(size / max(sample_ratio * size, 2 * size / k)))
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


class DGCOptimizer(Optimizer):
    """Momentum SGD that sends `compress_ratio` of each tensor of two or more dimensions.

    Every rank builds it (which copies rank 0's weights), runs backward and steps. `param.grad`
    stays this rank's own gradient and must not be edited. The share sent falls to
    `compress_ratio` in four phases over `warmup_steps`. A step with a gradient that is not finite
    changes nothing and sets `step_skipped`. This rank's gradient is divided by `loss_scale`, then
    clipped to `local_grad_norm`; `grad_norm` is its norm before clipping. Other keywords are SGD's.
    """

    _step_supports_amp_scaling = True  # so that GradScaler reaches step(), which refuses it

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: Callable[..., Optimizer] = torch.optim.SGD,
        *,
        compress_ratio: float = 0.001,
        warmup_steps: int = 0,
        selection: str = "exact",
        sample_ratio: float = 0.01,
        momentum_masking: bool = True,
        half_values: bool = False,
        group: dist.ProcessGroup | None = None,
        local_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        if optimizer_class is not torch.optim.SGD:
            name = getattr(optimizer_class, "__name__", optimizer_class)
            raise ValueError(f"DGC's momentum correction holds for SGD only, not {name}: use SGD")
        if "max_grad_norm" in options:
            raise ValueError("DGC never has the whole gradient: clip with local_grad_norm=")
        if not (0 < compress_ratio <= 1 and 0 < sample_ratio <= 1):
            raise ValueError("compress_ratio and sample_ratio must be above 0 and at most 1")
        if selection not in ("exact", "sampled"):
            raise ValueError(f"selection must be 'exact' or 'sampled', not {selection!r}")
        stock = torch.optim.SGD(params, **options)
        super().__init__(stock.param_groups, stock.defaults)
        self.compress_ratio, self.warmup_steps, self.steps = compress_ratio, warmup_steps, 0
        self.selection, self.sample_ratio = selection, sample_ratio
        self.momentum_masking, self.half_values = momentum_masking, half_values
        self.group, self.world_size = group, dist.get_world_size(group)
        self.rank = dist.get_rank(group)
        self.local_grad_norm, self.loss_scale = local_grad_norm, 1.0
        self.step_skipped, self.bytes_sent = False, 0.0
        self.grad_norm: float | None = None
        self.timer: Callable[[str], AbstractContextManager[Any]] = nullcontext
        self._params = [p for p in self._all_params() if p.requires_grad]
        kinds = {(param.dtype, param.device) for param in self._params}
        if len(kinds) != 1 or self._params[0].dtype not in (torch.float32, torch.float64):
            raise ValueError("give DGCOptimizer trainable float32 parameters on one device")
        self._flatten()
        self._stamps: dict[Tensor, tuple[int, int] | None] = {}
        self._refuse_misuse()
        owner = weakref.ref(self)

        def hook(param: Tensor) -> None:
            if (optimizer := owner()) is not None:
                optimizer._stamps[param] = _stamp(param.grad)

        self._hooks = [param.register_post_accumulate_grad_hook(hook) for param in self._params]

    def _all_params(self) -> list[Tensor]:
        return [param for settings in self.param_groups for param in settings["params"]]

    @torch.no_grad()
    def _flatten(self) -> None:
        """Lay the compressed tensors' weights, velocities and residuals out in three buffers."""
        for param in self._all_params():
            dist.broadcast(value := param.contiguous(), group=self.group, group_src=0)
            param.copy_(value)
        stacks, size = [], 0
        for i, settings in enumerate(self.param_groups):
            params = [p for p in settings["params"] if p.requires_grad and p.dim() > 1 and p.numel()]
            params = sorted(params, key=Tensor.numel, reverse=True) if self.compress_ratio < 1 else []
            for numel, same in itertools.groupby(params, Tensor.numel):
                rows, width = list(same), math.ceil(numel / BLOCK) * BLOCK
                stacks.append(Stack(i, rows, size, size := size + len(rows) * width, width))
        entries = max(MESSAGE_ENTRIES, size // 3 + 1)
        self._messages = [list(part) for _, part in itertools.groupby(stacks, lambda s: s.start // entries)]
        # One spare entry, always zero, is where the padding of a short payload points.
        first = self._params[0]
        self._weights, self._velocity, self._residual = (first.new_zeros(size + 1) for _ in range(3))
        zeros = first.new_zeros(max((stack.width for stack in stacks), default=0))
        self._zero_grads: dict[Tensor, Tensor] = {}
        for stack in stacks:
            for row, param in enumerate(stack.params):
                start = stack.start + row * stack.width
                param.data = _shaped(self._weights[start:], param).copy_(param)
                self._zero_grads[param] = _shaped(zeros, param)
                self.state[param]["velocity"] = _shaped(self._velocity[start:], param)
                self.state[param]["residual"] = _shaped(self._residual[start:], param)
        for param in self._params:
            self.state[param]["momentum_buffer"] = torch.zeros_like(param)
        self._addresses = [param.data_ptr() for param in self._params]
        self._decaying = False  # until then the compressed tensors' momentum buffers are zero

    @property
    def ratio(self) -> float:
        """The share of entries that the next step sends."""
        if self.steps >= self.warmup_steps:
            return self.compress_ratio
        phase = self.steps * WARMUP_PHASES // self.warmup_steps
        return self.compress_ratio ** ((phase + 1) / (WARMUP_PHASES + 1))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._refuse_misuse()
        self._stamps = {}
        scale, finite = self._measure_gradient()
        facts = torch.tensor([not finite] + [param.grad is not None for param in self._params])
        self._await(self._all_reduce(facts := facts.to(self._weights)))
        overflows, *users = facts.tolist()
        self.step_skipped = overflows > 0
        if self.step_skipped:
            return loss
        used = {param for param, count in zip(self._params, users, strict=True) if count}
        # Each message travels while the next is prepared.
        applications = [self._send_dense(used, scale)]
        for stacks in self._messages:
            chosen = []
            for stack in stacks:
                self._accumulate(stack, used, scale)
                chosen.append(self._select(stack, used))
            if any(len(positions) for positions in chosen):
                applications.append(self._send(stacks, chosen))
        for apply in applications:
            apply()
        torch.autograd.graph.increment_version(self._params)
        self.steps += 1
        return loss

    def _measure_gradient(self) -> tuple[float, bool]:
        """The factor that unscales and clips this rank's gradient, and whether it is finite."""
        grads = [param.grad for param in self._params if param.grad is not None]
        if any(grad.is_sparse for grad in grads):
            raise ValueError("sparse gradients are not supported: build the layer with sparse=False")
        norm = nn.utils.get_total_norm(grads).item() / self.loss_scale
        clip = 1.0
        if self.local_grad_norm is not None:
            self.grad_norm, clip = norm, min(1.0, self.local_grad_norm / (norm + 1e-6))
        return clip / self.loss_scale, math.isfinite(norm)

    def _send_dense(self, used: set[Tensor], scale: float) -> Callable[[], None]:
        """Start to average the dense gradients. Returns the call that applies them, and all decay."""
        dense = [param for param in self._params if param in used and param not in self._zero_grads]
        pieces = [_flat(torch.zeros_like(p) if p.grad is None else p.grad, p) for p in dense]
        flat = torch.cat([self._weights[:0], *pieces]).mul_(scale / self.world_size)
        work = self._all_reduce(flat) if len(flat) else None  # an empty one can hang gloo

        def apply() -> None:
            self._await(work)
            means = flat.split([len(piece) for piece in pieces]) if pieces else []
            grads = {param: _shaped(mean, param) for param, mean in zip(dense, means, strict=True)}
            self._decaying |= any(settings["weight_decay"] for settings in self.param_groups)
            grads |= self._zero_grads if self._decaying else {}
            for settings in self.param_groups:
                params = [param for param in settings["params"] if param in used and param in grads]
                buffers = [self.state[param]["momentum_buffer"] for param in params]
                _sgd(params, [grads[param] for param in params], buffers, settings)

        return apply

    def _accumulate(self, stack: Stack, used: set[Tensor], scale: float) -> None:
        """Momentum correction. It is an SGD step of rate -1 on the residual, in one fused pass."""
        params = [param for param in stack.params if param in used]
        grads = [self._zero_grads[p] if p.grad is None else _shaped(_flat(p.grad, p), p) for p in params]
        residuals, velocities = ([self.state[p][key] for p in params] for key in ("residual", "velocity"))
        settings = self.param_groups[stack.group] | {"lr": -1.0, "weight_decay": 0.0}
        _sgd(residuals, grads, velocities, settings, scale)

    def _select(self, stack: Stack, used: set[Tensor]) -> Tensor:
        """The flat positions that this rank sends from a stack."""
        size, count = stack.params[0].numel(), len(stack.params)
        rows = self._residual[stack.start : stack.stop].view(count, -1)
        k = math.ceil(round(size * self.ratio, 9))  # 3000 * 0.001 must not round up to 4
        starts = stack.start + stack.width * torch.arange(count, device=rows.device)[:, None]
        if self.selection == "exact":
            chosen = select_exact(rows, max(k, 1)) + starts
        else:
            chosen = select_sampled(rows[:, :size], max(k, 1), self.sample_ratio, self.steps)
            chosen = torch.where(chosen < 0, len(self._residual) - 1, chosen + starts)
        sending = [row for row, param in enumerate(stack.params) if param in used]
        return (chosen if len(sending) == count else chosen[sending]).view(-1)

    def _send(self, stacks: list[Stack], chosen: list[Tensor]) -> Callable[[], None]:
        """Start to send each stack's chosen entries. Returns the call that applies all ranks'."""
        indices = torch.cat(chosen)
        values = kept = self._residual[indices]
        if self.half_values:
            values = kept.clamp(-65504, 65504).half()
        self._residual[indices] = kept - values  # zero, or the rounding error
        if self.momentum_masking:
            self._velocity.index_fill_(0, indices, 0)
        rates = [-self.param_groups[stack.group]["lr"] / self.world_size for stack in stacks]

        wire = [indices.int() if len(self._weights) < 2**31 else indices, values]
        sizes = [tensor.nbytes for tensor in wire]
        start, stop = stacks[0].start, stacks[-1].stop
        if self.world_size * sum(sizes) > 2 * self._weights[start:stop].nbytes:  # dense is cheaper
            total = kept.new_zeros(stop - start + 1)
            total[indices.clamp(max=stop) - start] = values.to(kept.dtype)
            work = self._all_reduce(total)

            def apply_dense() -> None:
                self._await(work)
                for (_, _, low, high, _), rate in zip(stacks, rates, strict=True):
                    self._weights[low:high].add_(total[low - start : high - start], alpha=rate)

            return apply_dense

        payload = torch.cat([tensor.view(torch.uint8) for tensor in wire])
        payloads = [torch.empty_like(payload) for _ in range(self.world_size)]
        work = dist.all_gather(payloads, payload, group=self.group, async_op=True)
        self.bytes_sent += payload.nbytes * (self.world_size - 1)
        scales = torch.cat([kept.new_ones(len(c)) * rate for c, rate in zip(chosen, rates, strict=True)])

        def apply_sparse() -> None:
            self._await(work)
            for received in payloads:  # rank by rank, so that a GPU rounds alike on all replicas
                where, what = (
                    raw.clone().view(tensor.dtype)
                    for raw, tensor in zip(received.split(sizes), wire, strict=True)
                )
                self._weights.index_add_(0, where, what * scales)

        return apply_sparse

    def _all_reduce(self, tensor: Tensor) -> Any:
        self.bytes_sent += 2 * tensor.nbytes * (self.world_size - 1) / self.world_size
        return dist.all_reduce(tensor, group=self.group, async_op=True)

    def _await(self, work: Any) -> None:
        with self.timer("wait"):
            if work is not None:
                work.wait()

    def _refuse_misuse(self) -> None:
        if hasattr(self, "found_inf"):
            raise RuntimeError("GradScaler sees one rank only: set optimizer.loss_scale instead")
        if any(p.grad is not None and _stamp(p.grad) != stamp for p, stamp in self._stamps.items()):
            raise RuntimeError(
                "this rank's gradients were edited after backward: clip with local_grad_norm=, "
                "and unscale with optimizer.loss_scale, not GradScaler"
            )
        if any(settings["dampening"] or settings["maximize"] for settings in self.param_groups):
            raise ValueError("DGC's equations have no dampening or maximize: leave them out")
        if self._addresses != [param.data_ptr() for param in self._params] or any(
            param.requires_grad and param not in self.state for param in self._all_params()
        ):
            raise RuntimeError("parameters were moved or unfrozen: build a new DGCOptimizer")

    # The rest of an optimizer's interface.

    def state_dict(self) -> dict[str, Any]:
        """All ranks call this. Rank 0 gets the whole state, on the CPU; the others get {}.

        It is SGD's dict, with `steps`, and with a row for each rank in `velocity` and `residual`.
        """
        _meet(self.group, "state_dict")
        whole = super().state_dict()
        for number, state in sorted(whole["state"].items()):
            whole["state"][number] = gathered = {}
            for key, value in state.items():
                if key != "momentum_buffer":
                    value = value.contiguous()
                    rows = value.new_empty(0 if self.rank else self.world_size, *value.shape)
                    dist.gather(value, None if self.rank else list(rows), group=self.group, group_dst=0)
                    value = rows
                if self.rank == 0:
                    gathered[key] = value.to("cpu", copy=True)
        return {} if self.rank else whole | {"steps": self.steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """All ranks call this, and take rank 0's dict: DGC's, or plain SGD's.

        At another world size every rank gets the mean residual and velocity, so nothing is lost.
        """
        _meet(self.group, "load_state_dict")
        head: list[Any] = [None]
        if self.rank == 0:
            compressed = {i for i, state in state_dict["state"].items() if "residual" in state}
            head = [(state_dict["param_groups"], state_dict.get("steps", 0), compressed)]
        dist.broadcast_object_list(head, group=self.group, group_src=0)
        groups, steps, compressed = head[0]
        if any("nesterov" not in settings for settings in groups):
            raise ValueError("this is not the state of SGD or DGC: load the weights alone")
        if compressed and self.compress_ratio == 1:
            raise ValueError("this state has unsent residuals: keep compress_ratio below 1")
        own = self.state
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state, self.steps, self._decaying = own, steps, True
        numbers = [number for settings in groups for number in settings["params"]]
        for number, param in zip(numbers, self._all_params(), strict=True):
            for key, value in own.get(param, {}).items():
                rows = None
                if self.rank == 0:
                    saved = state_dict["state"].get(number, {}).get(key)
                    saved = torch.zeros_like(value) if saved is None else saved
                    saved = saved.reshape(-1, *value.shape)
                    if len(saved) != self.world_size:
                        saved = saved.mean(0).expand(self.world_size, *value.shape)
                    rows = [row.to(value).contiguous() for row in saved]
                mine = value.new_empty(value.shape)
                dist.scatter(mine, rows, group=self.group, group_src=0)
                value.copy_(mine)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_messages"):
            raise RuntimeError("the layout is fixed: build a new DGCOptimizer with all groups")
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._stamps = {}
        super().zero_grad(set_to_none)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Here for loops that switch strategy: only `step()` communicates."""
        yield

    def sync_buffers(self, model: nn.Module) -> None:
        """Average the model's BatchNorm statistics. Every rank calls this."""
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                dist.all_reduce(buffer.div_(self.world_size), group=self.group)

    def close(self) -> None:
        """Remove the hooks from the parameters."""
        for hook in self._hooks:
            hook.remove()


def _sgd(
    params: list[Tensor],
    grads: list[Tensor],
    buffers: list[Any],
    settings: dict[str, Any],
    scale: float = 1.0,
) -> None:
    """Torch's fused SGD step on `scale * grads`. All three lists must share memory layouts."""
    if params:
        inverse = None if scale == 1 else torch.full((), 1 / scale, device=params[0].device)
        options = {key: settings[key] for key in ("lr", "momentum", "weight_decay", "nesterov")}
        buffers = buffers if settings["momentum"] else []
        sgd(params, grads, buffers, fused=True, grad_scale=inverse, dampening=0, maximize=False, **options)


def _shaped(flat: Tensor, param: Tensor) -> Tensor:
    """A view of the start of `flat` with the parameter's shape and memory order."""
    dense = param if param.is_contiguous() else torch.empty_like(param, device="meta")
    return flat.as_strided(param.shape, dense.stride())


def _flat(tensor: Tensor, param: Tensor) -> Tensor:
    """The elements of `tensor` in the parameter's memory order."""
    if param.is_contiguous():
        return tensor.ravel()
    return tensor.permute(sorted(range(param.dim()), key=param.stride, reverse=True)).ravel()


def _stamp(grad: Tensor | None) -> tuple[int, int] | None:
    return None if grad is None else (id(grad), grad._version)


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

    parser, own = common.make_parser("dgc", __doc__)
    share, epochs = common.number(float, above=0, most=1), common.number(float, least=0)
    own.add_argument("--compress-ratio", type=share, default=0.001, help="share of entries sent")
    own.add_argument("--compress-warmup-epochs", type=epochs, help="(default: --epochs / 4, at most 4)")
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
        optimizer = DGCOptimizer(
            job.param_groups(model),
            job.optimizer_class,
            local_grad_norm=args.clip_grad and args.clip_grad * math.sqrt(job.world_size),
            compress_ratio=args.compress_ratio,
            warmup_steps=round(warmup * job.steps_per_epoch),
            selection=args.selection,
            sample_ratio=args.sample_ratio,
            momentum_masking=not args.no_momentum_masking,
            half_values=args.half_values,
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
        warming = args.compress_ratio < 1 and 0 < optimizer.steps <= optimizer.warmup_steps
        if warming:
            job.notes.append(
                "The run ended inside DGC's warm-up, so its speed and traffic are not the steady "
                "state: pass --compress-warmup-epochs 0 to measure that."
            )
        job.finish(ended_in_warmup=warming)


if __name__ == "__main__":
    main()
