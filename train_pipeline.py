"""Pipeline parallel: each rank holds a run of layers, and micro-batches flow through them.

F is a micro-batch's forward and B its backward. Zero-bubble splits B: the input gradient goes
upstream at once, and the weight gradients, G, fill what would be idle time. Two stages:

    gpipe         F0 F1 F2 F3 .. .. .. B0 -- B1 -- B2 -- B3 --
                  .. F0 F1 F2 F3 B0 -- B1 -- B2 -- B3 -- .. ..
    1f1b          F0 F1 .. .. B0 -- F2 B1 -- F3 B2 -- .. B3 --
                  .. F0 B0 -- F1 B1 -- F2 B2 -- F3 B3 -- .. ..
    zero-bubble   F0 F1 .. B0 -- F2 B1 -- F3 B2 -- B3 --
                  .. F0 B0 F1 B1 G0 F2 B2 G1 F3 B3 G2 G3

A rank keeps only its stage's weights, gradients and optimizer state, and the activations of all
micro-batches (gpipe) or of at most one for each stage (zero-bubble-h2: two). It sends the
activations at its cuts and their gradients, never weights.
Papers: Huang et al., arXiv 1811.06965; Qi et al., 2401.10241.

    torchrun --nproc_per_node=2 train_pipeline.py

In your own loop, after `dist.init_process_group()`, with the model as an `nn.Sequential`:

    from train_pipeline import Pipeline

    pipe = Pipeline(model, sample, micro_batches=8)  # sample is one batch of inputs
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-3)
    for inputs, targets in batches:  # the same whole batches on every rank
        optimizer.zero_grad()
        loss = pipe.train_step(inputs, targets, loss_fn)
        optimizer.step()
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

if TYPE_CHECKING:
    from common import Parser

Action = tuple[str, int]  # "F", "B" or "G", and a micro-batch; a plan adds "send F", "receive B"...

# Schedules list only what a stage computes. The messages are derived from them.


def gpipe(stage: int, stages: int, count: int) -> list[Action]:
    return [(kind, i) for kind in "FB" for i in range(count)]


def one_f_one_b(stage: int, stages: int, count: int) -> list[Action]:
    warmup = min(stages - 1 - stage, count)
    actions = [("F", i) for i in range(warmup)]
    for i in range(count):  # steady while forwards remain, then the drain
        actions += [("F", i + warmup), ("B", i)] if i + warmup < count else [("B", i)]
    return actions


def zero_bubble(stage: int, stages: int, count: int) -> list[Action]:
    """1F1B with the weight gradients `stage` micro-batches late. Stage 0 needs no split."""
    actions = []
    for kind, i in one_f_one_b(stage, stages, count):
        actions += [(kind, i), ("G", i - stage)] if kind == "B" and 0 < stage <= i else [(kind, i)]
    return actions + [("G", i) for i in range(max(0, count - stage), count)]


def zero_bubble_h2(stage: int, stages: int, count: int) -> list[Action]:
    """Memory for speed: each stage acts as every second one of a pipeline twice as deep."""
    return zero_bubble(2 * stage, 2 * stages - 1, count)


def forward_only(stage: int, stages: int, count: int) -> list[Action]:
    return [("F", i) for i in range(count)]


SCHEDULES = {
    "gpipe": gpipe,
    "1f1b": one_f_one_b,
    "zero-bubble": zero_bubble,
    "zero-bubble-h2": zero_bubble_h2,
}
RECOMPUTE = ["never", "always", "except-last"]
DIRECTION = {"F": 1, "B": -1}


@functools.cache
def plan(schedule: Callable[..., list[Action]], stages: int, count: int, ahead: str) -> list[list[Action]]:
    """Each stage's actions, with its sends and receives put in.

    We play the schedule at one action a tick. That orders all messages, by tick and then by
    sender. If every rank posts its own in that order, then none can deadlock, even under NCCL,
    where a rank's messages share one queue. `ahead` says how early a receive is posted: "none";
    "ordered", before the tick's computation if the order allows; or "free", two ticks early,
    for gloo, where a waiting receive holds up nothing.
    """
    queues = [deque(schedule(stage, stages, count)) for stage in range(stages)]
    timed: list[list[tuple[tuple[int, int], Action]]] = [[] for _ in queues]
    arrived: set[tuple[int, str, int]] = set()
    for tick in itertools.count():
        if not any(queues):
            return [[action for _, action in sorted(actions)] for actions in timed]
        running = {}
        for stage, queue in enumerate(queues):
            if queue:
                kind, i = queue[0]
                fed = kind != "G" and 0 <= stage - DIRECTION[kind] < stages
                if not fed or (stage, kind, i) in arrived:
                    running[stage] = queue.popleft()
        assert running, "the schedule deadlocks"
        for stage, (kind, i) in running.items():
            # A computation sorts just before its own send, or else after the tick's receives.
            sends = kind != "G" and 0 <= stage + DIRECTION[kind] < stages
            place = -1 if ahead == "none" else 2 * stage if sends else 2 * stages
            timed[stage].append(((tick, place), (kind, i)))
            if sends:
                peer, early = stage + DIRECTION[kind], 2 if ahead == "free" else 0
                timed[stage].append(((tick, 2 * stage + 1), (f"send {kind}", i)))
                timed[peer].append(((tick - early, 2 * stage + 1), (f"receive {kind}", i)))
                arrived.add((peer, kind, i))
    raise AssertionError


# Balance: measure each layer, then cut where the costliest stage is cheapest.


class Cost(NamedTuple):
    seconds: float  # forward and backward, for one micro-batch
    weight_bytes: int
    activation_bytes: int  # what forward keeps for backward


def measure(layers: nn.Sequential, values: Any, device: torch.device) -> list[Cost]:
    """Run a copy of each layer, one at a time, so that the device never holds the model."""
    costs = []
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    for original in layers:
        layer = _materialize(copy.deepcopy(original), device).train()
        for _ in range(2):  # the first allocates the gradients and picks the kernels
            saved.clear()
            inputs = _map(lambda t: t.detach().to(device).requires_grad_(t.requires_grad).clone(), values)
            start = _now(device)
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
                outputs = layer(inputs)
            roots = [tensor for tensor in _tensors(outputs) if tensor.requires_grad]
            torch.autograd.backward(roots, [root.detach() for root in roots])
            seconds = _now(device) - start
        for param in layer.parameters():
            saved.pop(param.untyped_storage().data_ptr(), None)
        weight_bytes = sum(param.nbytes for param in layer.parameters())
        costs.append(Cost(seconds, weight_bytes, sum(saved.values())))
        values = _map(_leaf, outputs)
    return costs


def partition(costs: list[list[float]]) -> list[int]:
    """Layers per stage that minimise the largest sum, where layer i costs `costs[stage][i]`."""
    size = len(costs[0])
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}  # by the number of layers placed
    for stage, row in enumerate(costs):
        sums = [0.0, *itertools.accumulate(row)]
        best = {
            stop: min(
                (max(worst, sums[stop] - sums[start]), [*balance, stop - start])
                for start, (worst, balance) in best.items()
                if start < stop
            )
            for stop in range(stage + 1, size + 1)
        }
    return best[size][1]


class Pipeline:
    """This rank's stage of `layers`, which pass a tensor or a tuple. All ranks make every call.

    `balance` is the layers per stage, or None to even out measured time, or "size" for memory.
    With `stages` below the world size, consecutive ranks form replicas that take a batch each
    and average their gradients. A layer on the meta device is built, by its
    `reset_parameters()`, only where it is needed. Drop your own reference to `layers`, and only
    this stage stays in memory.

    Stock clipping and GradScaler would see one stage only. Use `max_grad_norm` (`grad_norm` is
    the norm before clipping) and `loss_scale`. If a gradient is not finite, `step_skipped` is set
    and all gradients are None, so the optimizer's step does nothing.
    """

    def __init__(
        self,
        layers: nn.Sequential,
        sample: Any,
        *,
        micro_batches: int = 8,
        schedule: str = "1f1b",
        balance: Sequence[int] | str | None = None,
        recompute: str = "never",
        device: torch.device | str | None = None,
        group: dist.ProcessGroup | None = None,
        max_grad_norm: float | None = None,
        stages: int | None = None,
        deferred_batch_norm: bool = False,
        timeout: timedelta | None = None,  # of the process groups that replicas need
    ) -> None:
        self.group, self.rank, world_size = group, dist.get_rank(group), dist.get_world_size(group)
        self.stages = world_size if stages is None else stages
        if not isinstance(layers, nn.Sequential):
            raise TypeError("give Pipeline an nn.Sequential whose layers pass a tensor or a tuple")
        if schedule not in SCHEDULES or recompute not in RECOMPUTE:
            raise ValueError(f"schedule must be one of {[*SCHEDULES]}, and recompute one of {RECOMPUTE}")
        if micro_batches < 1 or self.stages < 1 or world_size % self.stages:
            raise ValueError(f"micro_batches must be positive, and stages must divide {world_size} ranks")
        if len(layers) < self.stages:
            raise ValueError(f"{len(layers)} layers cannot fill {self.stages} stages: use fewer stages")
        self.micro_batches, self.schedule, self.recompute = micro_batches, schedule, recompute
        self.max_grad_norm, self.loss_scale = max_grad_norm, 1.0
        self.deferred_batch_norm = deferred_batch_norm
        self.step_skipped, self.bytes_sent = False, 0.0
        self.grad_norm: float | None = None
        self.timer: Callable[[str], AbstractContextManager[Any]] = nullcontext
        self._gloo = "nccl" not in dist.get_backend(group)
        if device is None:
            found = [param.device for param in layers.parameters() if not param.is_meta]
            device = found[0] if found else "cpu"
            device = device if self._gloo else torch.device("cuda", torch.cuda.current_device())
        self.device = torch.device(device)
        self._wire = torch.device("cpu") if self._gloo else self.device  # gloo sends from the host

        self.replicas = world_size // self.stages
        self.replica, self.stage = divmod(self.rank, self.stages)
        self.first, self.last = self.stage == 0, self.stage == self.stages - 1
        self._chain: Any = group  # this replica's stages
        self._twins: Any = None  # this stage's replicas
        if self.replicas > 1:
            ranks = dist.get_process_group_ranks(dist.group.WORLD if group is None else group)
            new_group = functools.partial(
                dist.new_group, timeout=timeout, use_local_synchronization=group is not None
            )
            chains = [ranks[i : i + self.stages] for i in range(0, world_size, self.stages)]
            twins = [ranks[i :: self.stages] for i in range(self.stages)]
            self._chain = [new_group(members) for members in chains][self.replica]
            self._twins = [new_group(members) for members in twins][self.stage]

        self.costs: list[Cost] | None = None
        if balance is None or balance == "size":
            balance = self._find_balance(layers, sample, by_size=balance == "size")
        counts = [] if isinstance(balance, str) else list(balance)
        if len(counts) != self.stages or min(counts) < 1 or sum(counts) != len(layers):
            raise ValueError(f"balance must be {self.stages} positive counts that add up to {len(layers)}")
        self.balance = counts
        cuts = [0, *itertools.accumulate(self.balance)]
        pieces = [layers[start:stop] for start, stop in itertools.pairwise(cuts)]
        owners: dict[Tensor, tuple[int, str]] = {}
        for stage, piece in enumerate(pieces):
            for name, param in piece.named_parameters():
                if (owner := owners.setdefault(param, (stage, name)))[0] != stage:
                    raise ValueError(
                        f"stages {owner[0]} and {stage} share a weight ({owner[1]}, {name}): "
                        "give a balance that keeps its uses together, or untie it"
                    )
        self._keys = [list(piece.state_dict()) for piece in pieces]
        self._parameter_counts = [sum(p.numel() for p in piece.parameters()) for piece in pieces]
        self.module: nn.Module = pieces[self.stage]
        for layer in self.module.children():
            _materialize(layer, self.device)
        if self._twins is not None:
            for tensor in self.module.state_dict().values():
                dist.broadcast(value := tensor.contiguous(), group=self._twins, group_src=0)
                tensor.copy_(value)
        self._placeholder = nn.Parameter(torch.zeros(1, device=self.device))
        self._layouts: dict[tuple[int, ...], dict[tuple[str, int], Any]] = {}
        self._replaying = False

    def _find_balance(self, layers: nn.Sequential, sample: Any, by_size: bool) -> list[int]:
        if self.stages == 1:
            return [len(layers)]
        found: list[Any] = [None]
        if self.rank == 0:
            chunk = _split(sample, _sizes(_length(sample), self.micro_batches))[0]
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                # A layer's trials lie a sweep apart, so that a slow spell cannot spoil them all.
                sweeps = [measure(layers, chunk, self.device) for _ in range(1 if by_size else 3)]
            found = [[min(trials) for trials in zip(*sweeps, strict=True)]]
        dist.broadcast_object_list(found, group=self.group, group_src=0)
        self.costs = costs = found[0]
        if not by_size:
            return partition([[cost.seconds for cost in costs]] * self.stages)
        held = {
            "gpipe": self.micro_batches,
            "zero-bubble": self.stages,
            "zero-bubble-h2": 2 * self.stages - 1,
        }
        rows = []
        for stage in range(self.stages):  # a weight also has a gradient and, mostly, a momentum
            live = min(self.micro_batches, held.get(self.schedule, self.stages - stage))
            live = live if self.recompute == "never" else 1
            rows.append([3.0 * cost.weight_bytes + live * cost.activation_bytes for cost in costs])
        return partition(rows)

    def parameters(self) -> list[nn.Parameter]:
        """This stage's parameters, or a placeholder, as an optimizer refuses an empty list."""
        return list(self.module.parameters()) or [self._placeholder]

    def describe(self) -> list[str]:
        """A line for each stage."""
        lines = []
        for stage, stop in enumerate(itertools.accumulate(self.balance)):
            start, count = stop - self.balance[stage], self._parameter_counts[stage]
            lines.append(f"stage {stage}: layers {start} to {stop - 1}, {count:,} parameters")
            if self.costs:
                seconds = sum(cost.seconds for cost in self.costs[start:stop])
                lines[-1] += f", {seconds * 1e3:.1f} ms a micro-batch"
        return lines

    def train_step(self, inputs: Any, targets: Any, loss_fn: Callable[[Any, Any], Tensor]) -> Tensor:
        """Add the batch's gradients to the parameters, and return its mean loss on every rank.

        Only the first stage reads `inputs`, and only the last `targets`. `loss_fn` returns a mean.
        """
        self._multiply_gradients(self.loss_scale)  # those of earlier calls are already unscaled
        run = _Run(self, SCHEDULES[self.schedule], inputs, targets, loss_fn)
        with self._deferred_statistics() if self.deferred_batch_norm else nullcontext():
            run.execute()
        with torch.no_grad():
            if self._twins is not None:
                self._average_replicas()
            self._multiply_gradients(1 / self.loss_scale)
            params = [param for param in self.parameters() if param.grad is not None]
            norm = nn.utils.get_total_norm([p.grad for p in params if p.grad is not None])
            facts = torch.stack([run.loss, norm.to(run.loss).square()]) / self.replicas
            with self.timer("wait"):
                dist.all_reduce(facts, group=self.group)
                norm = facts[1].sqrt()
                self.step_skipped = not norm.isfinite()
            if self.max_grad_norm is not None:
                self.grad_norm = norm.item()
                nn.utils.clip_grads_with_norm_(params, self.max_grad_norm, norm)
            if self.step_skipped:
                self.module.zero_grad()
        return facts[0].float()

    @torch.no_grad()
    def predict(self, inputs: Any) -> Any:
        """The model's outputs in eval mode on the last stage, and None on the others."""
        modes = {module: module.training for module in self.module.modules()}
        self.module.eval()
        try:
            run = _Run(self, forward_only, inputs, None, None)
            run.execute()
        finally:
            for module, training in modes.items():
                module.training = training
        if not self.last:
            return None
        columns = zip(*map(_tensors, run.results), strict=True)
        return _map(lambda _: torch.cat(next(columns)), run.results[0])

    def _multiply_gradients(self, factor: float) -> None:
        for param in self.parameters() if factor != 1 else []:
            if param.grad is not None:
                param.grad *= factor

    def _average_replicas(self) -> None:
        params = [param for param in self.parameters() if param.requires_grad]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
        used = torch.tensor([float(param.grad is not None) for param in params], device=self.device)
        flat = torch.cat([*(grad.reshape(-1) for grad in grads), used]).div_(self.replicas)
        with self.timer("wait"):
            dist.all_reduce(flat, group=self._twins)
        self.bytes_sent += 2 * flat.nbytes * (self.replicas - 1) / self.replicas
        *means, used = flat.split([grad.numel() for grad in grads] + [len(params)])
        for param, grad, mean, anywhere in zip(params, grads, means, used.tolist(), strict=True):
            param.grad = grad.copy_(mean.view_as(grad)) if anywhere else None

    @contextmanager
    def _deferred_statistics(self) -> Iterator[None]:
        """Update BatchNorm's running statistics once, from all of a step's micro-batches."""
        kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
        norms: list[Any] = [m for m in self.module.modules() if isinstance(m, kinds)]
        norms = [norm for norm in norms if norm.training and norm.track_running_stats]
        before = {norm: (norm.momentum, [b.clone() for b in norm.buffers()]) for norm in norms}
        seen: dict[Any, list[tuple[int, Tensor, Tensor]]] = {norm: [] for norm in norms}

        def record(norm: Any, inputs: tuple[Tensor, ...], _: Any) -> None:
            if not self._replaying:
                count = inputs[0].numel() // norm.num_features
                seen[norm].append((count, norm.running_mean.clone(), norm.running_var.clone()))

        hooks = [norm.register_forward_hook(record) for norm in norms]
        for norm in norms:
            norm.momentum = 1.0  # so that the buffers hold each micro-batch's own statistics
        try:
            yield
        finally:
            for norm, hook in zip(norms, hooks, strict=True):
                hook.remove()
                norm.momentum, (old_mean, old_variance, batches) = before[norm]
                if total := sum(count for count, _, _ in seen[norm]):
                    mean = sum(count * m for count, m, _ in seen[norm]) / total
                    squares = sum((n - 1) * v + n * (m - mean) ** 2 for n, m, v in seen[norm])
                    norm.num_batches_tracked.copy_(batches + 1)
                    rate = 1 / (batches + 1) if norm.momentum is None else norm.momentum
                    norm.running_mean.copy_(old_mean.lerp(mean, rate))
                    norm.running_var.copy_(old_variance.lerp(squares / (total - 1), rate))

    def gather_state_dict(self) -> dict[str, Tensor]:
        """The whole model's state on rank 0's CPU, and {} on the other ranks."""
        own, whole = self.module.state_dict(), {}
        for stage, keys in enumerate(self._keys):
            for key in keys:  # a tensor at a time, so that no device holds the whole
                box: list[Any] = [None]
                if stage == self.stage:
                    value = own[key].clone(memory_format=torch.contiguous_format)
                    if self._twins is not None and key.endswith(("running_mean", "running_var")):
                        dist.all_reduce(value.div_(self.replicas), group=self._twins)
                    box = [value.cpu()]
                if stage and self.rank == stage:
                    dist.send_object_list(box, group=self.group, group_dst=0)
                elif stage and self.rank == 0:
                    dist.recv_object_list(box, group=self.group, group_src=stage)
                if self.rank == 0:
                    whole[key] = box[0]
        return whole

    def load_state_dict(self, weights: dict[str, Tensor]) -> None:
        """Load the whole model's state, as rank 0 passes it."""

        def from_rank_0(value: Any) -> Any:
            box = [value]
            dist.broadcast_object_list(box, group=self.group, group_src=0)
            return box[0]

        keys, own = dict.fromkeys(itertools.chain(*self._keys)), self.module.state_dict()
        if odd := from_rank_0(None if self.rank else sorted(keys.keys() ^ weights.keys())):
            raise ValueError(f"keys missing or unknown: {odd[:5]}; load this model's own state")
        for key in keys:
            value = from_rank_0(None if self.rank else weights[key].to("cpu", copy=True))
            if key in own:
                if value.shape != own[key].shape:
                    raise ValueError(f"{key} has shape {value.shape}, not {own[key].shape}")
                own[key].copy_(value)


class Layout(NamedTuple):
    """What a receiver must know to allocate a tensor."""

    shape: tuple[int, ...]
    order: tuple[int, ...]  # of the dimensions in memory
    dtype: torch.dtype
    requires_grad: bool


class _Run:
    """One pass of a batch through this stage: the executor of every schedule."""

    def __init__(self, pipe: Pipeline, schedule: Any, inputs: Any, targets: Any, loss_fn: Any) -> None:
        self.pipe, self.loss_fn, self.training = pipe, loss_fn, loss_fn is not None
        # The first batch of a kind sends each message's layout before it. Later batches know
        # the layouts, and so can post their receives ahead.
        situation = (
            [(t.shape, t.stride(), t.dtype, t.requires_grad) for t in _tensors(inputs) if pipe.first],
            [param.requires_grad for param in pipe.module.parameters()],
            [module.training for module in pipe.module.modules()],
            (self.training, pipe.micro_batches, torch.is_autocast_enabled(pipe.device.type)),
            torch.get_autocast_dtype(pipe.device.type),
        )
        labelled = _length(targets) if pipe.last and self.training else 0
        kind = zlib.crc32(repr((pipe.stage, situation)).encode())
        agreed = torch.tensor([_length(inputs) if pipe.first else 0, labelled, kind], device=pipe._wire)
        with pipe.timer("wait"):
            dist.all_reduce(agreed, group=pipe._chain)
            self.size, labelled, kind = agreed.tolist()
        if not self.size or (self.training and self.size != labelled):
            raise ValueError(f"the first stage got {self.size} inputs and the last {labelled} targets")
        self.key, self.sizes = (self.size, kind), _sizes(self.size, pipe.micro_batches)
        self.learning = self.key not in pipe._layouts
        self.layouts = pipe._layouts.get(self.key, {})
        ahead = "none" if self.learning else "free" if pipe._gloo else "ordered"
        self.actions = plan(schedule, pipe.stages, len(self.sizes), ahead)[pipe.stage]
        self.inputs = _split(inputs, self.sizes) if pipe.first else []
        self.targets = _split(targets, self.sizes) if pipe.last and self.training else []
        self.incoming: dict[Action, tuple[Any, list[Any]]] = {}
        self.outgoing: Any = None
        self.sending: deque[list[Any]] = deque()
        self.held: dict[int, tuple[Any, Callable[[], Any]]] = {}  # inputs; how to get the outputs
        self.postponed: dict[int, list[Callable[[], None]]] = {i: [] for k, i in self.actions if k == "G"}
        self.terms: dict[Any, list[Any]] = {}
        self.results: list[Any] = []
        self.loss = torch.zeros((), dtype=torch.float64, device=pipe.device)

    def execute(self) -> None:
        for action, i in self.actions:
            match action.split():
                case ["receive", kind]:
                    self.post_receive(kind, i)
                case ["send", kind]:
                    self.post_send(kind, i)
                case ["F"]:
                    self.forward(i)
                case ["B"]:
                    self.backward(i)
                case ["G"]:
                    with self.pipe.timer("G"), torch.autocast(self.pipe.device.type, enabled=False):
                        for weight_gradient in self.postponed.pop(i):
                            weight_gradient()
        self.wait([work for works in self.sending for work in works])
        self.pipe._layouts[self.key] = self.layouts

    def forward(self, i: int) -> None:
        pipe = self.pipe
        inputs = _map(lambda t: t.to(pipe.device), self.inputs[i]) if pipe.first else self.take("F", i)
        spared = pipe.recompute == "never" or (pipe.recompute == "except-last" and i == len(self.sizes) - 1)
        again = self.training and not spared
        with pipe.timer("F"):
            if again:
                self.held[i] = inputs, self.replay(inputs, i)
            outputs = self.call(inputs, None if again else i)
            if self.training and not again:
                self.held[i] = inputs, lambda: outputs
            self.outgoing = None if pipe.last else _map(_leaf, outputs)
            if pipe.last and not self.training:
                self.results.append(outputs)

    def call(self, inputs: Any, i: int | None) -> Any:
        with _Postpone(self.postponed[i], self.terms) if i in self.postponed else nullcontext():
            return self.pipe.module(_map(Tensor.clone, inputs))  # a first layer may work in place

    def replay(self, inputs: Any, i: int) -> Callable[[], Any]:
        """A call that repeats the coming forward with the random state and buffers of now."""
        pipe, cuda = self.pipe, [self.pipe.device] if self.pipe.device.type == "cuda" else []
        states = torch.get_rng_state(), [torch.cuda.get_rng_state(device) for device in cuda]
        copies = [
            (module, name, buffer.clone())
            for module in pipe.module.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

        def recompute() -> Any:
            with pipe.timer("F"), torch.random.fork_rng(cuda), ExitStack() as undo:
                torch.set_rng_state(states[0])
                for device, state in zip(cuda, states[1], strict=True):
                    torch.cuda.set_rng_state(state, device)
                for owner, name, value in [*copies, (pipe, "_replaying", True)]:
                    undo.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, value)
                return self.call(inputs, i)

        return recompute

    def backward(self, i: int) -> None:
        pipe = self.pipe
        inputs, get_outputs = self.held.pop(i)
        outputs = get_outputs()  # a recomputation runs before we wait for the gradient
        grads = [None] if pipe.last else self.take("B", i)
        with pipe.timer("B"):
            if pipe.last:
                targets = _map(lambda t: t.to(pipe.device), self.targets[i])
                loss = self.loss_fn(outputs, targets) * (self.sizes[i] / self.size)
                self.loss += loss.detach()
                outputs, grads = loss, [torch.full_like(loss, pipe.loss_scale)]
            pairs = [
                (output, grad)
                for output, grad in zip(_tensors(outputs), grads, strict=True)
                if output.requires_grad and grad is not None
            ]
            with torch.autocast(pipe.device.type, enabled=False):
                torch.autograd.backward([pair[0] for pair in pairs], [pair[1] for pair in pairs])
            self.outgoing = None if pipe.first else [tensor.grad for tensor in _tensors(inputs)]

    def post_send(self, kind: str, i: int) -> None:
        pipe, values, peer = self.pipe, self.outgoing, self.pipe.stage + DIRECTION[kind]
        layout, key = _map(_layout, values), (f"send {kind}", self.sizes[i])
        if key not in self.layouts:
            self.layouts[key] = layout
            with pipe.timer("wait"):
                dist.send_object_list([layout], group=pipe._chain, group_dst=peer)
        if layout != self.layouts[key]:
            raise ValueError(
                f"what stage {pipe.stage} sends changed between batches of one shape: "
                "give a balance that cuts where shapes do not depend on the data"
            )
        tensors = [t.detach().permute(_layout(t).order).contiguous().to(pipe._wire) for t in _tensors(values)]
        pipe.bytes_sent += sum(tensor.nbytes for tensor in tensors)
        self.sending.append(self.post(dist.isend, tensors, peer))
        self.outgoing = None
        if len(self.sending) > 2:  # a handle keeps its tensor alive
            self.wait(self.sending.popleft())

    def post_receive(self, kind: str, i: int) -> None:
        pipe, peer = self.pipe, self.pipe.stage - DIRECTION[kind]
        if (key := (f"receive {kind}", self.sizes[i])) not in self.layouts:
            box = [None]
            with pipe.timer("wait"):
                dist.recv_object_list(box, group=pipe._chain, group_src=peer)
            self.layouts[key] = box[0]
        buffers = []

        def allocate(layout: Layout) -> Tensor:
            tensor = torch.empty_permuted(layout.shape, layout.order, dtype=layout.dtype, device=pipe._wire)
            buffers.append(tensor.permute(layout.order))
            return tensor.detach().requires_grad_(layout.requires_grad)

        values = _map(allocate, self.layouts[key], Layout)
        self.incoming[kind, i] = values, self.post(dist.irecv, buffers, peer)

    def post(self, call: Any, tensors: list[Tensor], peer: int) -> list[Any]:
        batch = [dist.P2POp(call, t, group=self.pipe._chain, group_peer=peer) for t in tensors if t.numel()]
        return dist.batch_isend_irecv(batch) if batch else []

    def take(self, kind: str, i: int) -> Any:
        values, works = self.incoming.pop((kind, i))
        self.wait(works)
        device = self.pipe.device
        values = _map(lambda _: device, values, torch.device)  # a traced `x.device` means ours
        return _map(lambda tensor: _leaf(tensor.to(device)), values)

    def wait(self, works: list[Any]) -> None:
        with self.pipe.timer("wait"):
            for work in works:
                work.wait()


class _Postpone(torch.overrides.TorchFunctionMode):
    """Takes convolution and linear weights out of the graph, and queues their gradients instead.

    Backward then computes everything else, once, and each use of a weight adds its own term. A
    weight that far outweighs its activations costs about the same for one micro-batch as for
    several, so its first term takes along all that wait in `terms`.
    """

    def __init__(self, queue: list[Callable[[], None]], terms: dict[Any, list[Any]]) -> None:
        self.queue, self.terms = queue, terms

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        linear = func is nn.functional.linear
        convolution = func in (torch.conv1d, torch.conv2d, torch.conv3d) and len(args) == 7
        if kwargs or not (linear or convolution):
            return func(*args, **(kwargs or {}))
        inputs, weight, *rest = args
        plain = weight.dim() == 2 if linear else inputs.dim() == weight.dim() and not isinstance(rest[2], str)
        wanted = torch.is_grad_enabled() and inputs.requires_grad and weight.requires_grad
        if not (plain and wanted and weight.is_leaf and weight.is_floating_point()):
            return func(*args)
        # The hook goes on a real tensor: on a view, an in-place operation would drop it.
        rows = inputs.reshape(-1, inputs.shape[-1]) if linear else inputs
        outputs = func(rows, weight.detach(), *rest)
        kept, queue, terms = rows.detach().to(outputs.dtype), self.queue, self.terms
        version, heavy = kept._version, weight.numel() > 4 * (rows.numel() + outputs.numel())
        key = (id(weight), repr(rest[1:]), kept.shape[1:], kept.dtype) if heavy else object()

        def weight_gradient(waiting: list[Any]) -> None:
            if not waiting:  # an earlier term took this one along
                return
            saved, grads, versions = zip(*terms.pop(key), strict=True)
            waiting.clear()
            if versions != tuple(tensor._version for tensor in saved):
                raise RuntimeError("a layer's input was changed in place before its backward")
            x, grad = (torch.cat(pieces) if pieces[1:] else pieces[0] for pieces in (saved, grads))
            if linear:
                result = grad.T @ x
            else:
                _, stride, padding, dilation, groups = rest
                spread = [[n] if isinstance(n, int) else n for n in (stride, padding, dilation)]
                result = torch.ops.aten.convolution_backward(
                    grad, x, weight.detach().to(grad.dtype), None, *spread,
                    False, [0], groups, [False, True, False],
                )[1]  # fmt: skip
            weight.backward(result.to(weight.dtype))

        def enqueue(grad: Tensor | None) -> None:
            if grad is not None:
                terms.setdefault(key, []).append((kept, grad, version))
                queue.append(functools.partial(weight_gradient, terms[key]))

        outputs.register_hook(enqueue)
        return outputs.view(*inputs.shape[:-1], -1) if linear else outputs


def _map(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """Apply `function` to each `kind` inside tuples, lists and dicts."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: _map(function, item, kind) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_map(function, item, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map(found.append, value)
    return found


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _layout(tensor: Tensor) -> Layout:
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return Layout(tuple(tensor.shape), order, tensor.dtype, tensor.requires_grad)


def _length(batch: Any) -> int:
    return next((len(tensor) for tensor in _tensors(batch)), 0)


def _sizes(total: int, count: int) -> list[int]:
    return [math.ceil((total - i) / count) for i in range(min(total, count))]


def _split(batch: Any, sizes: list[int]) -> list[Any]:
    spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [_map(lambda tensor: tensor[start:stop], batch) for start, stop in spans]  # noqa: B023


def _materialize(layer: Any, device: torch.device) -> Any:
    if any(param.is_meta for param in layer.parameters()):
        layer.to_empty(device="cpu").reset_parameters()
    return layer.to(device)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


# ---------------------------------------- The program ----------------------------------------


def make_parser() -> Parser:
    if TYPE_CHECKING or not __package__:
        import common
    else:
        from . import common

    def balance(text: str) -> list[int] | str:
        return text if text == "size" else [int(count) for count in text.split(",")]

    parser, own = common.make_parser("pipeline", __doc__)
    parser.set_defaults(micro_batches=4)
    own.add_argument("--schedule", choices=list(SCHEDULES), default="1f1b", help="order of work")
    own.add_argument("--balance", type=balance, help="layers a stage, as 3,5; or size (default: by time)")
    own.add_argument("--recompute", choices=RECOMPUTE, default="never", help="repeat forwards, for memory")
    own.add_argument("--stages", type=common.number(int, least=1), help="(default: one a rank)")
    own.add_argument("--deferred-batch-norm", action="store_true", help="update statistics once a step")
    return parser


def main(argv: list[str] | None = None) -> None:
    if TYPE_CHECKING or not __package__:
        import common
    else:
        from . import common

    with common.open_job("pipeline", make_parser(), argv) as job:
        args = job.args
        stages = args.stages or job.world_size
        saved = job.saved_layout.get("balance", [])
        keep_saved = len(saved) == stages and not isinstance(args.balance, list)
        with job.autocast():
            pipe = Pipeline(
                job.build_layers(stages),
                job.sample(replicas=max(1, job.world_size // stages)),
                micro_batches=args.micro_batches,
                schedule=args.schedule,
                balance=saved if keep_saved else args.balance,
                recompute=args.recompute,
                device=job.device,
                max_grad_norm=args.clip_grad,
                stages=stages,
                deferred_batch_norm=args.deferred_batch_norm,
                timeout=timedelta(seconds=args.timeout),
            )
        optimizer = job.optimizer_class(job.param_groups(pipe.module), **job.optimizer_options)
        job.start(
            pipe.module,
            optimizer,
            engine=pipe,
            predict=pipe.predict,
            stages=stages,
            layout={"balance": pipe.balance},
            header=pipe.describe(),
        )

        for batch in job.batches():
            optimizer.zero_grad()
            with job.autocast():
                pipe.train_step(batch.inputs, batch.targets, job.loss)
            optimizer.step()
            job.end_step()
        job.finish(balance=pipe.balance)


if __name__ == "__main__":
    main()
