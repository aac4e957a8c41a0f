"""Pipeline parallel: each rank holds a run of layers, its stage, and micro-batches flow through them.

A stage needs the one before it for a forward (F), and the one after it for a backward (B). With the
batch in pieces, the stages can work on different pieces at once. A schedule is the order of that
work. Zero-bubble splits B: the input gradient goes upstream at once, and the weight gradients (G, the
paper's W) fill what would be idle time (..). Stage 0 has nothing upstream, so its B stays whole. Here
is a row for each of two stages, with four micro-batches. Time runs right, and a whole B takes two
slots (B --):

    gpipe         F0 F1 F2 F3 .. .. .. B0 -- B1 -- B2 -- B3 --
                  .. F0 F1 F2 F3 B0 -- B1 -- B2 -- B3 -- .. ..
    1f1b          F0 F1 .. .. B0 -- F2 B1 -- F3 B2 -- .. B3 --
                  .. F0 B0 -- F1 B1 -- F2 B2 -- F3 B3 -- .. ..
    zero-bubble   F0 F1 .. B0 -- F2 B1 -- F3 B2 -- B3 --
                  .. F0 B0 F1 B1 G0 F2 B2 G1 F3 B3 G2 G3

A rank keeps only its stage's weights, gradients and optimizer state, and the activations of all
micro-batches (gpipe) or of at most as many as there are stages (the two others above). It sends the
activations at its cuts and their gradients. A weight's gradient travels only if that weight has copies.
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
import dataclasses
import functools
import io
import itertools
import math
import pickle
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim.optimizer import register_optimizer_step_post_hook

if TYPE_CHECKING:
    from fourways.flags import Parser


def plain_loop(
    model: nn.Sequential,
    batches: Iterable[tuple[Tensor, Tensor]],
    loss_fn: Callable[[Tensor, Tensor], Tensor],
    *,
    lr: float,
    momentum: float = 0.9,
    micro_batches: int = 4,
) -> None:
    """GPipe. Every rank passes the same model and whole batches, and trains its own run of layers.

    The model is a chain of stages f_s with weights w_s. Micro-batch i has n_i of the n samples, and
    the mean loss L_i. A rank's other layers stay as they were, so each must save its own.
    """
    rank, world_size = dist.get_rank(), dist.get_world_size()
    first, last = rank == 0, rank == world_size - 1
    stage = model[len(model) * rank // world_size : len(model) * (rank + 1) // world_size]
    optimizer = torch.optim.SGD([{"params": stage.parameters()}], lr=lr, momentum=momentum)  # may be empty

    for inputs, targets in batches:
        count = min(micro_batches, len(inputs))
        held = []
        for x, labels in zip(inputs.tensor_split(count), targets.tensor_split(count), strict=True):
            if not first:
                header: list[Any] = [None, None]  # a receiver must know what to allocate
                dist.recv_object_list(header, rank - 1)
                x = torch.empty(header[0], dtype=header[1], device=inputs.device)
                dist.recv(x, rank - 1)  # x_s = y_(s-1)
                x.requires_grad_()  # this rank's graph starts here
            y = stage(x.clone())  # y_s = f_s(x_s; w_s), on a copy, as a layer may work in place
            if last:
                y = loss_fn(y, labels) * len(labels) / len(targets)  # L = Σ_i (n_i / n) L_i
            else:
                dist.send_object_list([y.shape, y.dtype], rank + 1)
                dist.send(y.detach().contiguous(), rank + 1)
            held.append((x, y))

        optimizer.zero_grad()
        for x, y in held:
            gradient = y.new_ones(y.shape)  # ∂L/∂y_s is 1 for a term of the loss
            if not last:
                dist.recv(gradient, rank + 1)  # ∂L/∂y_s = ∂L/∂x_(s+1)
            if y.requires_grad:
                y.backward(gradient)  # ∂L/∂w_s += ∂L/∂y_s · ∂y_s/∂w_s, and ∂L/∂x_s likewise
            if not first:
                assert x.grad is not None
                dist.send(x.grad.contiguous(), rank - 1)
        optimizer.step()  # the sum over micro-batches is the batch's gradient, so this is plain SGD


# ------------------------ The program, which needs common.py and fourways/ ------------------------


def make_parser() -> Parser:
    from fourways import flags  # imported here, so that this file alone needs only torch

    def balance(text: str) -> list[int] | str:
        return text if text == "size" else [int(count) for count in text.split(",")]

    parser, own = flags.make_parser("pipeline", __doc__)
    parser.set_defaults(micro_batches=4)
    own.add_argument("--schedule", choices=list(SCHEDULES), default="1f1b", help="order of work")
    own.add_argument("--balance", type=balance, help="layers a stage, as 3,5; or size (default: by time)")
    own.add_argument("--recompute", choices=RECOMPUTE, default="never", help="repeat forwards, for memory")
    own.add_argument("--stages", type=flags.number(int, least=1), help="(default: one a rank)")
    own.add_argument("--deferred-batch-norm", action="store_true", help="update statistics once a step")
    return parser


def main(argv: list[str] | None = None) -> None:
    if TYPE_CHECKING or not __package__:
        import common
    else:  # as pip installs it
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
        optimizer = job.optimizer_class(job.param_groups(job.cast(pipe.module)), **job.optimizer_options)
        job.start(
            pipe.module,
            optimizer,
            engine=pipe,
            evaluate=pipe.evaluate,
            stages=stages,
            layout={"balance": pipe.balance},
            header=pipe.describe(),
        )

        for batch in job.batches():
            optimizer.zero_grad()
            with job.autocast():
                pipe.train_step(batch.inputs, batch.targets, job.counted_loss)
            optimizer.step()
            job.end_step()
        job.finish(balance=pipe.balance)


# ------------------------------------------ The class -------------------------------------------


Values = Any  # a tensor, or tensors and plain values inside tuples, lists, mappings and dataclasses
Loss = Callable[[Values, Values], Tensor | tuple[Tensor, Tensor | float]]  # a mean, or (mean, count)


class Pipeline:
    """This rank's stage of `layers`. Every rank makes each call. It is `plain_loop` with these changes:

    1. Schedules (`SCHEDULES`, run by `_Run`). 1F1B starts the backwards early, so that a stage holds
       few micro-batches. Zero-bubble puts off the weight gradients (`_backward_for_inputs`).
    2. Messages travel while the stages compute (`_Link`), in an order that cannot deadlock (`plan`).
    3. The cuts even out the stages' measured time (`measure`, `partition`). `balance` may instead be
       "size", to even out memory, or the number of layers in each stage.
    4. Less memory: `recompute` keeps only a stage's input (`_replay`), and a layer on the meta device
       is built only where it is needed (`_materialize`). Drop your own reference to `layers`.
    5. A weight may have copies (`_SyncGroup`): on stages that share it, and on the replicas that
       consecutive ranks form when `stages` is below the world size. Each replica takes its own batch.

    The result equals single-process training if the loss is a sum over samples or tokens divided by their
    count, and the layers treat each sample independently. BatchNorm, a contrastive loss or a router's
    balancing loss sees only one micro-batch.

    Stock clipping and GradScaler would see only one stage. Use `max_grad_norm` and the attribute
    `loss_scale` instead; `train_step` applies both itself. With clipping on, `grad_norm` is the norm before
    clipping. If a gradient is not finite, `step_skipped` is set and all gradients are None, so the
    optimizer's step does nothing.
    """

    def __init__(
        self,
        layers: nn.Sequential,
        sample: Values,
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
        timeout: timedelta | None = None,  # for the process groups that the pipeline makes
    ) -> None:
        self.micro_batches = micro_batches
        self.schedule = schedule
        self.recompute = recompute
        self.max_grad_norm = max_grad_norm
        self.deferred_batch_norm = deferred_batch_norm
        self.loss_scale = 1.0
        self.grad_norm: float | None = None
        self.bytes_sent = 0.0
        # Each wait runs inside `timer("wait")`, and each action inside `timer("F")` and so on.
        self.timer: Callable[[str], AbstractContextManager[object]] = nullcontext

        self.group = group
        self.rank = dist.get_rank(group)
        world_size = dist.get_world_size(group)
        self.stages = world_size if stages is None else stages
        layers = _check_arguments(self, layers, world_size)
        self.replicas = world_size // self.stages
        self.replica, self.stage = divmod(self.rank, self.stages)
        self.first, self.last = self.stage == 0, self.stage == self.stages - 1
        self._network = _Network(self, layers, device, timeout)
        self.device = self._network.device

        self._split_inputs, self._split_targets = _Splitter(), _Splitter()
        sample = self._split_inputs(sample, _split_sizes(_count_rows(sample) or 1, micro_batches))[0]
        self.costs: list[Cost] | None = None
        if balance is None or balance == "size":
            self.costs, balance = _find_balance(self, layers, sample, by_size=balance == "size")
        self.balance = _check_balance(balance, self.stages, len(layers))
        stage_modules = _cut_stages(layers, self.balance, sample)
        self._shapes = [_shapes(module.state_dict()) for module in stage_modules]
        self._parameter_counts = [sum(map(Tensor.numel, module.parameters())) for module in stage_modules]
        self.module: nn.Module = stage_modules[self.stage]
        _materialize(self.module, self.device, start=sum(self.balance[: self.stage]))
        self._accumulation = _Accumulation(self.module)
        self._sync_groups = _find_sync_groups(self, stage_modules)
        self._placeholder = nn.Parameter(torch.zeros(1, device=self.device))

        self._sync = True
        self._replaying = False
        self._loss_count = _LossCount(may_warn=self.replica == 0)

    def train_step(self, inputs: Values, targets: Values, loss_fn: Loss) -> Tensor:
        """Add the batch's gradients to the parameters, and return its mean loss on every rank.

        Only the first stage needs `inputs`, and only the last `targets`. `loss_fn` returns a mean
        over samples or over the targets other than -100, or else `(mean, count)`. Replicas count
        equally under a mean over samples, so return the count if their batches differ in size.
        """
        accumulation = self._accumulation
        run = _Run(self, SCHEDULES[self.schedule], inputs, targets, loss_fn)
        accumulation.begin_call(run.batch.continues)
        with ExitStack() as deferred:
            for module in self.module.modules() if self.deferred_batch_norm else []:
                if isinstance(module, _BATCH_NORMS) and module.training and module.track_running_stats:
                    deferred.enter_context(_defer_statistics(self, module))
            run.execute()

        with torch.no_grad(), _no_autocast(self.device):
            # The loss is a weighted mean over micro-batches, and its denominator is known only now.
            loss, total = self._network.sum(run.sums)
            total = torch.where(total > 0, total, 1)
            # Divide by that and by the loss scale. Multiply by `holders`, so that the later average is a sum.
            for copies in self._sync_groups:
                _scale_gradients(copies.params, copies.holders / (total * self.loss_scale))
            while accumulation.earlier:
                param, grad = accumulation.earlier.popitem()
                param.grad = grad if param.grad is None else grad.add_(param.grad)
            if self._sync:
                self._finish_gradients()
        accumulation.versions = accumulation.gradient_versions()
        return (loss / total).float()

    def _finish_gradients(self) -> None:
        """Average the copies, then clip by one norm over all stages, or skip the step."""
        accumulation = self._accumulation
        # `squares` and `drift` are views of `sums`.
        squares, drift = sums = torch.zeros(2, dtype=torch.float64, device=self.device)
        for copies in self._sync_groups:
            if copies.holders > 1:
                drift += _average_shared(self, copies)
            grads = [param.grad for param in copies.params if param.grad is not None]
            if grads:
                # The loss's own parameters are not clipped. 0 * inf is NaN, so their overflow still shows.
                is_clipped = copies.params is not accumulation.loss_params
                squares += nn.utils.get_total_norm(grads).double().square() * is_clipped / copies.holders
        sums = self._network.sum(sums)
        with self.timer("wait"):  # for the device
            square, drifted = sums.tolist()
        if drifted:
            raise RuntimeError(DRIFTED)

        norm = math.sqrt(square)
        if self.max_grad_norm is not None:
            self.grad_norm = norm
        if accumulation.overflowed or not math.isfinite(norm):
            accumulation.skip()
        elif self.max_grad_norm is not None and norm > self.max_grad_norm:
            accumulation.clipped_by = self.max_grad_norm / (norm + 1e-6)
            _scale_gradients(accumulation.params, accumulation.clipped_by)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate: averaging, clipping and skipping wait for the next `train_step` outside."""
        before, self._sync = self._sync, False
        try:
            yield
        finally:
            self._sync = before

    @property
    def step_skipped(self) -> bool:
        """Whether the gradients were not finite.

        Side effect: once this has returned True, the next `train_step` starts a new accumulation. That
        is because a loop that reads it may leave out `optimizer.step()`.
        """
        self._accumulation.skip_noticed = skipped = self._accumulation.overflowed
        return skipped

    @torch.no_grad()
    def evaluate(self, inputs: Values, targets: Values, function: Callable[[Values, Values], Any]) -> None:
        """In eval mode, call `function(outputs, targets)` on the last stage for each micro-batch."""
        with ExitStack() as undo:
            for module in self.module.modules():
                undo.callback(setattr, module, "training", module.training)
            self.module.eval()
            _Run(self, forward_only, inputs, targets, function).execute()

    def predict(self, inputs: Values) -> Values:
        """The model's outputs in eval mode on the last stage, and None on the others."""
        pieces: list[Values] = []
        self.evaluate(inputs, None, lambda outputs, _: pieces.append(outputs))
        return _join(pieces) if self.last else None

    def parameters(self) -> list[nn.Parameter]:
        """This stage's parameters, or a placeholder, as an optimizer refuses an empty list."""
        return list(self.module.parameters()) or [self._placeholder]

    def describe(self) -> list[str]:
        """A line for each stage."""
        lines = []
        for stage, (start, stop) in enumerate(_spans(self.balance)):
            count = self._parameter_counts[stage]
            lines.append(f"stage {stage}: layers {start} to {stop - 1}, {count:,} parameters")
            if self.costs:
                seconds = sum(cost.seconds for cost in self.costs[start:stop])
                lines[-1] += f", {seconds * 1e3:.1f} ms a micro-batch"
        return lines

    # Saving and loading.

    def gather_state_dict(self) -> dict[str, Tensor]:
        """The whole model's state on rank 0's CPU, and {} on the other ranks."""
        own, whole, host = self.module.state_dict(), {}, self._network.cpu_group
        for stage, shapes in enumerate(self._shapes):
            for key, shape in shapes.items():  # a tensor at a time, so that no device holds the whole
                value = own[key] if stage == self.stage else torch.zeros(())
                box = [_map(lambda tensor: tensor.to("cpu", copy=True).contiguous(), value)]
                if self.replicas > 1 and key.endswith(("running_mean", "running_var")):
                    dist.all_reduce(total := box[0].double().expand(shape) / self.replicas, group=host)
                    box = [total.to(value.dtype)]
                if stage and self.rank == stage:
                    dist.send_object_list(box, group=host, group_dst=0)
                elif stage and self.rank == 0:
                    dist.recv_object_list(box, group=host, group_src=stage)
                if self.rank == 0:
                    whole[key] = box[0]
        return whole

    def load_state_dict(self, weights: dict[str, Tensor]) -> None:
        """Load the whole model's state, as rank 0 passes it."""
        from_rank_0 = self._network.from_rank_0
        shapes = {key: shape for stage in self._shapes for key, shape in stage.items()}
        given = from_rank_0(None if self.rank else _shapes(weights))
        for key, _ in sorted(shapes.items() ^ given.items(), key=str):  # the first key that differs
            raise ValueError(
                f"{key} has shape {given.get(key)}, not {shapes.get(key)}: load this model's own state"
            )

        own = self.module.state_dict()
        owners = dict(self.module.named_modules(remove_duplicate=False))
        for key, shape in shapes.items():
            value = from_rank_0(None if self.rank else _map(lambda t: t.to("cpu", copy=True), weights[key]))
            if key in own and shape is None:
                owners[key.rpartition(".")[0]].set_extra_state(value)
            elif key in own:
                own[key].copy_(value)
        self._accumulation.versions = None


# ---------------------------------- Schedules and their executor ----------------------------------

# A schedule lists only what a stage computes. `plan` adds "send F", "receive B" and so on.
Action = tuple[str, int]  # "F", "B" or "G", and a micro-batch
Schedule = Callable[[int, int, int], list[Action]]


def gpipe(stage: int, stages: int, count: int) -> list[Action]:
    return [(kind, i) for kind in "FB" for i in range(count)]


def one_f_one_b(stage: int, stages: int, count: int) -> list[Action]:
    """Warm up with a forward for each later stage, alternate, then drain."""
    warmup = min(stages - 1 - stage, count)
    actions = [("F", i) for i in range(warmup)]
    for i in range(count - warmup):
        actions += [("F", i + warmup), ("B", i)]
    return actions + [("B", i) for i in range(count - warmup, count)]


def zero_bubble(stage: int, stages: int, count: int) -> list[Action]:
    """1F1B with the weight gradients `stage` micro-batches late. Stage 0 needs no split."""
    actions = []
    for kind, i in one_f_one_b(stage, stages, count):
        actions.append((kind, i))
        if kind == "B" and 0 < stage <= i:
            actions.append(("G", i - stage))
    return actions + [("G", i) for i in range(max(0, count - stage), count)]


def zero_bubble_h2(stage: int, stages: int, count: int) -> list[Action]:
    """ZB-H2: twice the warm-up, for less idle time. A stage holds up to 2 * stages - 1 micro-batches."""
    return zero_bubble(2 * stage, 2 * stages - 1, count)  # as if another stage lay between each two


def forward_only(stage: int, stages: int, count: int) -> list[Action]:
    return [("F", i) for i in range(count)]


def _most_held(actions: list[Action]) -> int:
    """The most micro-batches whose activations a stage holds at once."""
    last = "G" if any(kind == "G" for kind, _ in actions) else "B"
    return max(itertools.accumulate((kind == "F") - (kind == last) for kind, _ in actions))


SCHEDULES: dict[str, Schedule] = {
    "gpipe": gpipe,
    "1f1b": one_f_one_b,
    "zero-bubble": zero_bubble,
    "zero-bubble-h2": zero_bubble_h2,
}
RECOMPUTE = ["never", "always", "except-last"]
DIRECTION = {"F": 1, "B": -1}


class _Run:
    """One pass of a batch through this stage: the executor of every schedule."""

    def __init__(
        self, pipe: Pipeline, schedule: Schedule, inputs: Values, targets: Values, loss_fn: Loss
    ) -> None:
        self.pipe = pipe
        self.loss_fn = loss_fn
        self.training = schedule is not forward_only
        self.batch = _exchange_batch_info(pipe, inputs, targets, loss_fn if self.training else None)
        self.sizes = _split_sizes(self.batch.rows, pipe.micro_batches)
        self.inputs = pipe._split_inputs(inputs, self.sizes) if pipe.first else []
        self.targets = pipe._split_targets(targets, self.sizes) if pipe.last else []
        ahead = "free" if pipe._network.sends_from_cpu else "ordered"  # how early receives are posted
        self.actions = plan(schedule, pipe.stages, len(self.sizes), ahead)[pipe.stage]
        self.links = {kind: _Link(pipe, kind) for kind in DIRECTION}
        self.held: dict[int, tuple[Values, Callable[[], Values]]] = {}  # inputs; how to get the outputs
        self.postponed: dict[int, list[Callable[[], None]]] = {}  # from each B to its G
        self.sums = torch.zeros(2, dtype=torch.float64, device=pipe.device)  # of the losses and their weights

    def execute(self) -> None:
        outgoing = None
        for action, i in self.actions:
            match action.split():
                case ["F"]:
                    outgoing = self.forward(i)
                case ["B"]:
                    outgoing = self.backward(i)
                case ["G"]:
                    with self.pipe.timer("G"), _no_autocast(self.pipe.device):
                        while self.postponed[i]:  # each call's tensors are freed once it is done
                            self.postponed[i].pop(0)()
                case ["send", kind]:
                    self.links[kind].send(i, outgoing)
                    outgoing = None
                case ["receive", kind]:
                    self.links[kind].post_receive(i)
        for link in self.links.values():
            link.flush()

    def forward(self, i: int) -> Values:
        """Run micro-batch i through the stage, and return what the next stage needs."""
        pipe = self.pipe
        inputs = _move(self.inputs[i], pipe.device) if pipe.first else self.links["F"].wait_receive(i)

        def call() -> Values:
            with pipe.timer("F"):
                return pipe.module(_map(Tensor.clone, inputs))  # a first layer may work in place

        keeps_graph = pipe.recompute == "except-last" and i == len(self.sizes) - 1
        # If we recompute, the function that will do so captures the random state before the call.
        replay = self.training and pipe.recompute != "never" and not keeps_graph and _replay(pipe, call)
        outputs = call()
        if self.training:
            self.held[i] = inputs, replay or (lambda: outputs)
        elif pipe.last:
            self.loss_fn(outputs, _move(self.targets[i], pipe.device))
        return None if pipe.last else _map(_detach, outputs)

    def backward(self, i: int) -> list[Tensor | None]:
        """Carry micro-batch i's gradient back through the stage, and return that of its inputs."""
        pipe = self.pipe
        inputs, get_outputs = self.held.pop(i)
        outputs = get_outputs()  # a recomputation runs before we wait for the gradient
        grads: Any = None if pipe.last else self.links["B"].wait_receive(i)
        with pipe.timer("B"):
            if grads is None:
                outputs = self.weighted_loss(outputs, i)
                grads = [torch.full_like(outputs, pipe.loss_scale)]
            pairs = zip(_tensors(outputs), grads, strict=True)
            live = [(root, grad) for root, grad in pairs if root.requires_grad and grad is not None]
            roots, grads = zip(*live, strict=True) if live else ((), ())
            with _no_autocast(pipe.device):
                if ("G", i) in self.actions:
                    self.postponed[i] = _backward_for_inputs(roots, grads)
                else:
                    torch.autograd.backward(roots, grads)
        return [] if pipe.first else [tensor.grad for tensor in _tensors(inputs)]

    def weighted_loss(self, outputs: Values, i: int) -> Tensor:
        """Micro-batch i's mean loss, times a weight in proportion to the count that the mean divides by."""
        targets = _move(self.targets[i], self.pipe.device)
        mean, count = self.pipe._loss_count.mean_and_count(self, outputs, targets)
        weight = self.sizes[i] / self.batch.rows if count is None else count / self.batch.normalizer
        loss = _weight_loss(mean, weight, outputs)
        self.sums[0].add_(loss.detach())
        self.sums[1].add_(weight)
        return loss


# -------------------------------------------- Messages --------------------------------------------

HEADER_BYTES = 1 << 20  # at most, for the layouts and plain values of one message
SENDS_IN_FLIGHT = 2  # each keeps its tensors alive


class Layout(NamedTuple):
    """What a receiver must know to allocate a tensor."""

    shape: tuple[int, ...]
    order: tuple[int, ...]  # of the dimensions in memory
    dtype: torch.dtype
    requires_grad: bool


class _Link:
    """One direction of a stage's traffic: activations ("F") or gradients ("B").

    A message is a header, which goes from host to host, then the tensors that it describes. So
    shapes may differ each time, and learning them never waits for a device.
    """

    def __init__(self, pipe: Pipeline, kind: str) -> None:
        self.pipe = pipe
        self.network = pipe._network
        self.group = self.network.directions[kind]
        self.source = pipe.rank - DIRECTION[kind]
        self.destination = pipe.rank + DIRECTION[kind]
        self.sending: deque[list[dist.Work]] = deque()
        self.arriving: dict[int, Callable[[], tuple[Values, list[dist.Work]]]] = {}

    def send(self, i: int, values: Values) -> None:
        _HeaderPickler(file := io.BytesIO()).dump(_map(_layout, values))
        header = torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)
        tensors = [t.detach().permute(t.dim_order()).contiguous() for t in _tensors(values)]
        self.pipe.bytes_sent += sum(tensor.nbytes for tensor in tensors)
        works = self.post(dist.isend, [header], self.network.cpu_group, self.destination, i)
        works += self.post(
            dist.isend, _move(tensors, self.network.comm_device), self.group, self.destination, i
        )
        self.sending.append(works)
        self.flush(keep=SENDS_IN_FLIGHT)

    def post_receive(self, i: int) -> None:
        """Start to receive. Under gloo a thread waits for the header, and under NCCL this call does."""
        if self.network.sends_from_cpu:
            self.arriving[i] = _in_background(lambda: self.receive(i)).result
        else:
            with self.pipe.timer("wait"):
                posted = self.receive(i)
            self.arriving[i] = lambda: posted

    def receive(self, i: int) -> tuple[Values, list[dist.Work]]:
        header = torch.empty(HEADER_BYTES, dtype=torch.uint8)  # gloo lets a message be shorter
        self.post(dist.irecv, [header], self.network.cpu_group, self.source, i)[0].wait()
        buffers = []

        def allocate(layout: Layout) -> Tensor:
            shape, order, dtype, requires_grad = layout
            tensor = torch.empty_permuted(shape, order, dtype=dtype, device=self.network.comm_device)
            buffers.append(tensor.permute(order))
            return tensor.detach().requires_grad_(requires_grad)

        values = _map(allocate, pickle.loads(header.numpy().data), Layout)
        return values, self.post(dist.irecv, buffers, self.group, self.source, i)

    def wait_receive(self, i: int) -> Values:
        with self.pipe.timer("wait"):
            values, works = self.arriving.pop(i)()
            for work in works:
                work.wait()
        device = self.pipe.device
        values = _map(lambda _: device, values, torch.device)  # a traced model may pass `x.device` on
        return _map(lambda tensor: _detach(tensor.to(device)), values)

    def flush(self, keep: int = 0) -> None:
        while len(self.sending) > keep:
            with self.pipe.timer("wait"):
                for work in self.sending.popleft():
                    work.wait()

    def post(
        self,
        call: Callable[..., Any],
        tensors: list[Tensor],
        group: dist.ProcessGroup | None,
        peer: int,
        i: int,
    ) -> list[dist.Work]:
        tag = i if self.network.sends_from_cpu else 0  # NCCL has no tags: its messages match by order
        batch = [dist.P2POp(call, t, group=group, tag=tag, group_peer=peer) for t in tensors if t.numel()]
        return dist.batch_isend_irecv(batch) if batch else []


class _HeaderPickler(pickle.Pickler):
    def persistent_id(self, value: object) -> None:
        if isinstance(value, Tensor):  # its gradient would be lost
            raise ValueError("tensors must cross a cut in tuples, lists, mappings or dataclasses")


@functools.lru_cache
def plan(schedule: Schedule, stages: int, count: int, ahead: str) -> list[list[Action]]:
    """Each stage's actions, with its sends and receives put in.

    We play the schedule at one action a tick. That orders all messages, by tick and then by
    sender. If every rank posts its own in that order, then none can deadlock, even if a pending
    message blocks that rank's later ones, as under NCCL. `ahead` says how early a receive is posted:
    "none", after the tick's computation; "ordered", before it if the order allows; or "free", two
    ticks early, for gloo, where a waiting receive holds up nothing.
    """
    queues = [deque(schedule(stage, stages, count)) for stage in range(stages)]
    whole = ["F"] if schedule is forward_only else ["FB", "FBG"]
    for queue, i in itertools.product(queues, range(count)):
        if "".join(kind for kind, number in queue if number == i) not in whole:
            raise ValueError(f"each stage's schedule needs F{i}, then B{i}, then G{i} or none, once each")
    timed: list[list[tuple[int, int, Action]]] = [[] for _ in queues]  # tick, place within it, action
    arrived: set[tuple[int, Action]] = set()
    early = 2 if ahead == "free" else 0

    def neighbour(stage: int, action: Action, way: int) -> int | None:
        """The stage that gets this action's result (`way` 1), or that sends its input (-1)."""
        other = stage + way * DIRECTION.get(action[0], stages)  # G has no messages
        return other if 0 <= other < stages else None

    tick = 0
    while any(queues):
        heads = [(stage, queue[0]) for stage, queue in enumerate(queues) if queue]
        ready = [pair for pair in heads if neighbour(*pair, -1) is None or pair in arrived]
        if not ready:
            raise ValueError("the schedule deadlocks: every stage waits for another, so reorder its actions")
        for stage, action in ready:
            kind, i = queues[stage].popleft()
            peer = neighbour(stage, action, 1)
            # Within a tick, messages go in their senders' order. If receives go ahead, a stage computes just
            # before its own send, or last if it sends nothing. So messages get the odd places.
            order = 2 * (stages if peer is None else stage)
            timed[stage].append((tick, -1 if ahead == "none" else order, action))
            if peer is not None:
                timed[stage].append((tick, order + 1, (f"send {kind}", i)))
                timed[peer].append((tick - early, order + 1, (f"receive {kind}", i)))
                arrived.add((peer, action))
        tick += 1
    return [[action for _, _, action in sorted(actions)] for actions in timed]


class _Network:
    """The stage's device, and the process groups through which it reaches the others."""

    def __init__(
        self, pipe: Pipeline, layers: nn.Module, device: torch.device | str | None, timeout: timedelta | None
    ) -> None:
        self.pipe = weakref.proxy(pipe)
        self.timeout = timeout
        # `get_backend` would say "undefined" after a bare `init_process_group()`.
        backends = dict(pair.split(":") for pair in dist.get_backend_config(pipe.group).split(","))
        accelerator = torch.accelerator.current_accelerator()
        if device is None and accelerator and backends.get(accelerator.type, "gloo") != "gloo":
            device = torch.device(accelerator.type, torch.accelerator.current_device_index())
        elif device is None:
            device = next((param.device for param in layers.parameters() if not param.is_meta), "cpu")
        self.device = torch.device(device)
        self.sends_from_cpu = self.device.type == "cpu" or backends.get(self.device.type, "gloo") == "gloo"
        self.comm_device = torch.device("cpu") if self.sends_from_cpu else self.device

        everyone = range(pipe.stages * pipe.replicas)
        self.cpu_group = pipe.group if backends.get("cpu") == "gloo" else self.new_group(everyone, "gloo")
        self.world_group = self.cpu_group if self.sends_from_cpu else pipe.group
        self.stages_group = self.cpu_group  # this replica's stages
        if pipe.replicas > 1:
            groups = [
                self.new_group(everyone[first:][: pipe.stages], "gloo") for first in everyone[:: pipe.stages]
            ]
            self.stages_group = groups[pipe.replica]
        # An NCCL group has one queue, in which a gradient would wait behind the activations.
        self.directions = {
            "F": self.world_group,
            "B": self.world_group if self.sends_from_cpu else self.new_group(everyone),
        }
        for group in self.directions.values():  # under NCCL, a group's first call must be everyone's
            dist.all_reduce(torch.zeros(1, device=self.comm_device), group=group)

    def new_group(self, members: Sequence[int], backend: str | None = None) -> dist.ProcessGroup | None:
        ranks = dist.get_process_group_ranks(self.pipe.group or dist.group.WORLD)
        local = self.pipe.group is not None  # other ranks of the world may not be here to join in
        # torch names a group by how many this rank has made, so a rank that is left out makes one too.
        members = [self.pipe.rank] if local and self.pipe.rank not in members else members
        return dist.new_group(  # type: ignore[return-value]
            [ranks[member] for member in members],
            self.timeout,
            "gloo" if self.sends_from_cpu else backend,
            use_local_synchronization=local,
        )

    def sum(self, tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        tensor = tensor.to(self.comm_device)
        with self.pipe.timer("wait"):
            dist.all_reduce(tensor, group=group or self.world_group)
        return tensor.to(self.device)

    def from_rank_0(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, group=self.cpu_group, group_src=0)
        return box[0]


class _SyncGroup(NamedTuple):
    """Those of this stage's parameters that the same ranks hold. Unshared ones have one holder."""

    params: list[nn.Parameter]
    holders: int  # the number of those ranks
    group: dist.ProcessGroup | None


def _find_sync_groups(pipe: Pipeline, stage_modules: list[nn.Sequential]) -> list[_SyncGroup]:
    """Sort the stage's weights by who holds them, and start each copy from its first holder's."""
    users: dict[nn.Parameter, tuple[int, ...]] = {}
    for stage, module in enumerate(stage_modules):
        for param in module.parameters():
            users[param] = (*users.get(param, ()), stage)
    network = pipe._network
    found = []
    for stages in sorted({*users.values(), *((stage,) for stage in range(pipe.stages))}):
        ranks = [replica * pipe.stages + stage for replica in range(pipe.replicas) for stage in stages]
        group = (
            network.new_group(ranks) if 1 < len(ranks) < pipe.stages * pipe.replicas else network.world_group
        )
        if pipe.stage not in stages:
            continue
        params = [param for param in users if users[param] == stages]
        found.append(_SyncGroup(params, len(ranks), group))
        buffers = []
        if len(stages) == 1:  # only the replicas of this stage have its buffers, and the loss's weights
            buffers = list(pipe.module.buffers())
            found.append(_SyncGroup(pipe._accumulation.loss_params, len(ranks), group))
        for tensor in [*params, *buffers] if len(ranks) > 1 else []:
            value = tensor.detach().to(network.comm_device, copy=True).contiguous()
            dist.broadcast(value, group=group, group_src=0)
            _overwrite(tensor.detach(), value.to(pipe.device))
    return found


def _average_shared(pipe: Pipeline, copies: _SyncGroup) -> Tensor | int:
    """Average the copies' gradients, and return how many sampled weights differ between the copies.

    One message carries the gradients, whether each was used, and a few values of each weight.
    """
    params = [param for param in copies.params if param.requires_grad]
    if not params:
        return 0
    grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in params]
    used = torch.tensor([param.grad is not None for param in params]).to(pipe.device, non_blocking=True)
    samples = [param.flatten()[:: 1 + param.numel() // DRIFT_SAMPLES] for param in params]
    own = _at_least_float32(torch.cat(samples))  # so that `cat` promotes the gradients to float32 too
    flat = torch.cat([*map(Tensor.flatten, grads), used, own])
    flat = pipe._network.sum(flat.div_(copies.holders), copies.group)
    pipe.bytes_sent += 2 * flat.nbytes * (copies.holders - 1) / copies.holders
    *means, used, mean_sample = flat.split([*map(Tensor.numel, grads), len(used), len(own)])
    for param, grad, mean, used_anywhere in zip(params, grads, means, used, strict=True):
        if param.grad is not None or used_anywhere:  # or else None, so that weight decay leaves it alone
            param.grad = grad.copy_(mean.view_as(grad))
    return ((own - mean_sample).abs() > DRIFT_TOLERANCE * (own.abs() + own.abs().mean())).sum()


# --------------------------------- Zero-bubble's split backward ---------------------------------

# The backward nodes of matmuls and convolutions, which we can split. Each has the number of the edge
# that leads to its weight, and the name under which it saves its input.
PRODUCTS = {"MmBackward0": (1, "self"), "AddmmBackward0": (2, "mat1"), "ConvolutionBackward0": (1, "input")}
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
CONVOLUTION_SETTINGS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


def _backward_for_inputs(roots: Any, grads: Any) -> list[Callable[[], None]]:
    """Zero-bubble's B. It leaves out the weights of matmuls and convolutions, and returns G's calls.

    Forward ran untouched, so its graph shows exactly how each weight was used. A weight that another
    kind of operation uses too gets its gradient now. If the graph has a custom autograd Function, which
    may do anything, every weight does.
    """
    products: dict[Node, tuple[nn.Parameter, bool]] = {}

    def edges(node: Node) -> list[Node | None]:
        following = [other for other, _ in node.next_functions]
        if found := _weight_of(node):
            products[node] = found
            del following[PRODUCTS[node.name()][0]]
        return following

    nodes = _walk(roots, edges)
    if not products or any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes):
        torch.autograd.backward(roots, grads)
        return []
    immediate = {node.variable for node in nodes if hasattr(node, "variable")}
    postponed: list[Callable[[], None]] = []
    for node, (weight, transposed) in products.items():
        if weight not in immediate:
            inputs = getattr(node, f"_saved_{PRODUCTS[node.name()][1]}").detach()
            settings = [
                getattr(node, f"_saved_{name}") for name in CONVOLUTION_SETTINGS if "Conv" in node.name()
            ]
            add = functools.partial(_add_weight_gradient, weight, transposed, inputs, settings)
            node.register_prehook(lambda grads, add=add: postponed.append(lambda: add(grads[0])))  # type: ignore[misc]
    torch.autograd.backward(roots, grads, inputs=list(immediate))
    return postponed


def _weight_of(node: Any) -> tuple[nn.Parameter, bool] | None:
    """The node's weight, if its gradient can wait, and whether it enters transposed."""
    if node.name() not in PRODUCTS or getattr(node, "_saved_alpha", 1) != 1:
        return None
    edge, name = PRODUCTS[node.name()]
    # Under checkpointing the saved input can be unpacked only once, and B needs it.
    checkpointed = getattr(node, f"_raw_saved_{name}").unpack_hook is not None
    # The edge before the weight's leads to the input. If that needs no gradient, B may not run this node.
    if checkpointed or node.next_functions[edge - 1][0] is None:
        return None
    source = node.next_functions[edge][0]
    transposed = False
    while source is not None and source.name() in ("TBackward0", "ToCopyBackward0"):  # autocast copies
        transposed ^= source.name() == "TBackward0"
        source = source.next_functions[0][0]
    weight = getattr(source, "variable", None)
    return (weight, transposed) if isinstance(weight, nn.Parameter) and weight.is_floating_point() else None


def _add_weight_gradient(
    weight: Tensor, transposed: bool, inputs: Tensor, convolution: list[Any], grad: Tensor | None
) -> None:
    """Zero-bubble's G, for one use of a weight. `convolution` has the settings, if that was one."""
    if grad is None:
        return
    if convolution:
        wanted = [False, True, False]  # the gradients of the input, the weight and the bias
        term = torch.ops.aten.convolution_backward(
            grad, inputs, weight.data.to(grad), None, *convolution, wanted
        )[1]
    else:
        term = grad.T @ inputs if transposed else inputs.T @ grad
    weight.backward(term.to(weight))


# ------------------------------------- Balancing the stages -------------------------------------


class Cost(NamedTuple):
    seconds: float  # forward and backward, for one micro-batch
    weight_bytes: int
    activation_bytes: int  # what forward keeps for backward


def _find_balance(
    pipe: Pipeline, layers: nn.Sequential, sample: Values, by_size: bool
) -> tuple[list[Cost] | None, list[int]]:
    """Rank 0 measures each layer, and all cut where the costliest stage is cheapest."""
    if pipe.stages == 1:
        return None, [len(layers)]
    costs = []
    if pipe.rank == 0:
        with _fork_rng(pipe.device):
            # The best of three passes over the model, against noise in the timing.
            sweeps = [measure(layers, sample, pipe.device) for _ in range(1 if by_size else 3)]
        costs = [min(trials) for trials in zip(*sweeps, strict=True)]
    costs = pipe._network.from_rank_0(costs)
    if not by_size:
        return costs, partition([[cost.seconds for cost in costs]] * pipe.stages)
    rows = []
    for stage in range(pipe.stages):  # a weight also has a gradient and, mostly, a momentum
        actions = SCHEDULES[pipe.schedule](stage, pipe.stages, pipe.micro_batches)
        live = _most_held(actions) if pipe.recompute == "never" else 1
        rows.append([3.0 * cost.weight_bytes + live * cost.activation_bytes for cost in costs])
    return costs, partition(rows)


def measure(layers: nn.Sequential, values: Values, device: torch.device) -> list[Cost]:
    """Run a copy of each layer, one at a time, so that the device never holds the model."""
    costs = []
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    for original in layers:
        layer = nn.Sequential(copy.deepcopy(original)).train()
        _materialize(layer, device)
        for _ in range(2):  # the first allocates the gradients and picks the kernels
            saved.clear()
            inputs = _map(lambda tensor: _detach(tensor.to(device)).clone(), values)
            start = _now(device)
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
                outputs = layer(inputs)
            roots = [tensor for tensor in _tensors(outputs) if tensor.requires_grad]
            torch.autograd.backward(roots, [root.detach() for root in roots])
            seconds = _now(device) - start
        torch.clear_autocast_cache()  # which would keep every copy alive
        for param in layer.parameters():
            saved.pop(param.untyped_storage().data_ptr(), None)
        weight_bytes = sum(param.nbytes for param in layer.parameters())
        costs.append(Cost(seconds, weight_bytes, sum(saved.values())))
        values = _map(_detach, outputs)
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


# --------------------------------- Saving memory, and BatchNorm ---------------------------------


def _materialize(layers: Any, device: torch.device, start: int = 0) -> None:
    """Move `layers`, after building what is on the meta device. Their numbers run from `start`."""
    seed = None
    for number, layer in enumerate(layers, start):
        tensors = dict(itertools.chain(layer.named_parameters(), layer.named_buffers()))
        if any(tensor.is_meta for tensor in tensors.values()):
            seed = seed or int(torch.randint(1, 1 << 30, ()))
            with _fork_rng(device), torch.no_grad():
                torch.default_generator.manual_seed(seed + number)  # the same under any balance
                _build(layer, tensors)
        layer.to(device)
    layers.to(device)


def _build(layer: nn.Module, tensors: dict[str, Tensor]) -> None:
    real = {tensor: tensor.clone() for tensor in tensors.values() if not tensor.is_meta}
    blanks = {name: tensor for name, tensor in tensors.items() if tensor.is_meta}
    for tensor in blanks.values():
        blank = torch.full_like(tensor, math.nan if tensor.is_floating_point() else -1, device="cpu")
        if isinstance(tensor, nn.Parameter):
            blank = nn.Parameter(blank, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, blank)  # in place, so that ties hold
    # Children go first, as they do when constructors run.
    layer.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    for tensor, value in real.items():
        tensor.copy_(value)
    for name in blanks:
        built: Any = functools.reduce(getattr, name.split("."), layer)
        if built.isnan().any() or (built.numel() and not built.is_floating_point() and (built == -1).all()):
            raise ValueError(
                f"{type(layer).__name__}.{name} is on the meta device and no reset_parameters() fills it: "
                "add one that does, or make that tensor on the CPU"
            )


def _replay(pipe: Pipeline, call: Callable[[], Values]) -> Callable[[], Values]:
    """A function that repeats the coming `call` with the random state and the buffers as they are now."""
    rewind = ExitStack()
    rewind.enter_context(_fork_rng(pipe.device))  # leaving that context restores the present state
    buffers = _copy_buffers(pipe.module)

    def recompute() -> Values:
        with _fork_rng(pipe.device), ExitStack() as undo:
            rewind.close()
            for (owner, name), value in [*buffers, ((pipe, "_replaying"), True)]:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            return call()

    return recompute


@contextmanager
def _defer_statistics(pipe: Pipeline, norm: Any) -> Iterator[None]:
    """Update a BatchNorm's running statistics once, from all the micro-batches that pass within this."""
    momentum = norm.momentum
    old_mean, old_variance, batches = [buffer.clone() for buffer in norm.buffers()]
    seen = []  # each micro-batch's count, mean and variance

    def record(_: Any, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
        if not pipe._replaying:
            seen.append((outputs[:, 0].numel(), norm.running_mean.clone(), norm.running_var.clone()))

    norm.momentum = 1.0  # so that the buffers hold each micro-batch's own statistics
    try:
        with norm.register_forward_hook(record):
            yield
    finally:
        norm.momentum = momentum
        if total := sum(count for count, _, _ in seen):
            mean = sum(n * m for n, m, _ in seen) / total
            squares = sum((n - 1) * v + n * (m - mean) ** 2 for n, m, v in seen)
            batches = norm.num_batches_tracked.copy_(batches + 1)
            rate = 1 / batches if momentum is None else momentum
            norm.running_mean.copy_(old_mean.lerp(mean, rate))
            norm.running_var.copy_(old_variance.lerp(squares / (total - 1), rate))


# ------------------------- Guards, cutting the model and splitting a batch -------------------------

IGNORED = -100  # the target that torch's losses leave out
REDUCTION_SUM = 2  # torch's code for it
DRIFT_SAMPLES = 16  # of each weight, at most
DRIFT_TOLERANCE = 1e-5
DRIFTED = (
    "copies of a weight, on replicas or on stages that share it, have drifted apart: give every "
    "rank's optimizer the same settings, and set rates from the loss that train_step returns"
)
_OTHER_BATCH = (
    "the first stage was given other targets than the last, so inputs may meet another batch's labels: "
    "give all stages the same batches, and do not let a DistributedSampler divide them"
)
UNKNOWN_MEAN = (
    "the loss is no mean over samples, nor over the targets other than -100, so the result depends "
    "on the micro-batches: return (mean, count), with the number that it divides by"
)


def _check_arguments(pipe: Pipeline, layers: nn.Module, world_size: int) -> nn.Sequential:
    if hasattr(layers, "_orig_mod"):  # what `torch.compile(model)` wraps
        warnings.warn("Pipeline cuts the model uncompiled: call pipe.module.compile()", stacklevel=3)
        layers = next(layers.children())
    if not isinstance(layers, nn.Sequential):
        raise TypeError("give Pipeline an nn.Sequential: list the layers in one, or use fourways.cut.cut")
    if pipe.schedule not in SCHEDULES or pipe.recompute not in RECOMPUTE:
        raise ValueError(f"schedule must be one of {[*SCHEDULES]}, and recompute one of {RECOMPUTE}")
    if pipe.micro_batches < 1 or pipe.stages < 1 or world_size % pipe.stages:
        raise ValueError(f"micro_batches must be positive, and stages must divide {world_size} ranks")
    if len(layers) < pipe.stages:
        raise ValueError(f"{len(layers)} layers cannot fill {pipe.stages} stages: use fewer stages")
    return layers


def _check_balance(balance: Sequence[int] | str, stages: int, layers: int) -> list[int]:
    counts = [] if isinstance(balance, str) else list(balance)
    if len(counts) != stages or min(counts) < 1 or sum(counts) != layers:
        raise ValueError(f"balance must be {stages} positive counts that add up to {layers}")
    return counts


def _cut_stages(layers: nn.Sequential, balance: list[int], sample: Values) -> list[nn.Sequential]:
    """The stages. A container that does more than call its layers would do that once in each."""
    stage_modules = []
    named = list(layers._modules.items())
    for start, stop in _spans(balance):
        stage_modules.append(module := copy.copy(layers))  # slicing would call a subclass's constructor
        module._modules = dict(named[start:stop])
        module._forward_hooks = copy.copy(layers._forward_hooks)
        module._forward_pre_hooks = copy.copy(layers._forward_pre_hooks)
    means = [
        buffer
        for module in stage_modules
        for name, buffer in module.named_buffers()
        if name.endswith("running_mean")
    ]
    if len(set(means)) < len(means):
        raise ValueError("two stages share a BatchNorm layer: give a balance that keeps its uses together")

    own_forward = getattr(layers.forward, "__func__", None) is not nn.Sequential.forward
    does_more = own_forward or layers._forward_hooks or layers._forward_pre_hooks
    if (
        len(stage_modules) > 1
        and does_more
        and (layers._parameters or not _same_function(layers, stage_modules, sample))
    ):
        raise ValueError(
            f"{type(layers).__name__} has a forward or hooks of its own, and `sample` does not show "
            "that they can be cut: make that work a layer, or use fourways.cut.cut"
        )
    return stage_modules


@torch.no_grad()
def _same_function(whole: nn.Module, stage_modules: list[nn.Sequential], sample: Values) -> bool:
    device = next(whole.parameters(), torch.empty(0)).device
    results = []
    try:
        for model in whole, nn.Sequential(*stage_modules):
            with _fork_rng(device):
                results.append(_tensors(copy.deepcopy(model).train()(copy.deepcopy(_move(sample, device)))))
        return all(torch.equal(*pair) for pair in zip(*results, strict=True))
    except Exception:
        return False


class _BatchInfo(NamedTuple):
    """What every stage must know of a batch, although only the first or the last can see it."""

    rows: int  # on this replica
    normalizer: float  # the labels' numel; dividing counts by it keeps gradients near their final size
    padded_index: int  # which tensor of the targets holds IGNORED, on any replica; or -1
    continues: bool  # whether it belongs to the same optimizer step as the call before


def _exchange_batch_info(pipe: Pipeline, inputs: Values, targets: Values, loss_fn: Loss | None) -> _BatchInfo:
    """All-gather what each rank knows, on the CPU. Replicas train together, but may evaluate apart."""
    labels = _tensors(targets)[:1]
    checked = [] if pipe._loss_count.loss_fn else labels  # the first call compares the stages' batches
    target_sample = [str(tensor.flatten()[:: 1 + tensor.numel() // 64].tolist()) for tensor in checked]
    inputs = inputs if pipe.first else None
    targets = targets if pipe.last else None
    own = (
        (loss_fn is None, pipe._sync, pipe.schedule, pipe.micro_batches, pipe.loss_scale, *pipe.balance),
        _count_rows(inputs),
        _count_rows(targets),
        sum(map(Tensor.numel, labels)) * pipe.last,
        pipe._loss_count.find_padding(loss_fn, targets) if loss_fn else -1,
        pipe._accumulation.has_ended(),
        target_sample,
    )
    group = pipe._network.cpu_group if loss_fn else pipe._network.stages_group
    everyone: list[Any] = [None] * dist.get_world_size(group)
    with pipe.timer("wait"):
        dist.all_gather_object(everyone, own, group)
    settings, input_rows, target_rows, elements, padded, ended, target_samples = zip(*everyone, strict=True)

    if len(set(settings)) > 1:
        raise ValueError(
            "the ranks differ in the call, no_sync(), schedule, micro_batches, loss_scale or balance"
        )
    if (
        loss_fn
        and pipe.first
        and target_sample
        and target_sample != target_samples[pipe.rank + pipe.stages - 1]
    ):
        warnings.warn(_OTHER_BATCH, stacklevel=3)
    all_rows = input_rows[:: pipe.stages]  # of each replica
    for rows, labelled in zip(all_rows, target_rows[pipe.stages - 1 :: pipe.stages], strict=True):
        if not rows or (rows != labelled and (loss_fn or labelled)):
            raise ValueError(
                f"the first stage got {rows} inputs and the last {labelled} targets: "
                "the first tensor of each must have a row for each sample"
            )
    return _BatchInfo(
        all_rows[pipe.replica if loss_fn else 0], max(1, *elements), max(padded), not any(ended)
    )


class _Splitter:
    """Cuts a batch into micro-batches. A tensor whose length is not the batch size goes whole to each."""

    def __init__(self) -> None:
        # By position in the batch. They stay whole even if a later batch's size equals their length.
        self.unbatched_shapes: dict[int, torch.Size] = {}

    def __call__(self, batch: Values, sizes: list[int]) -> list[Values]:
        columns = []
        for place, tensor in enumerate(_tensors(batch)):
            if tensor.shape[:1] != (sum(sizes),):
                self.unbatched_shapes[place] = tensor.shape
            whole = self.unbatched_shapes.get(place) == tensor.shape
            columns.append([tensor] * len(sizes) if whole else tensor.split(sizes))
        return [_fill(batch, [column[i] for column in columns]) for i in range(len(sizes))]


# ----------------------------- Accumulation, and weighting the loss -----------------------------


class _Accumulation:
    """The gradients of one optimizer step, which several calls of `train_step` may add to.

    Any call outside `no_sync` clips or skips, because it may be the last. If another call follows
    before the optimizer steps, that one undoes the clipping, or inherits the overflow.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.params = list(module.parameters())
        self.loss_params: list[nn.Parameter] = []  # the loss's own, such as a learnt temperature
        self.clipped_by = 1.0
        self.overflowed = self.skip_noticed = False
        self.versions: list[int | None] | None = None  # each gradient's `_version`; None after a step
        _open_accumulations().add(self)

    def gradient_versions(self) -> list[int | None]:
        return [None if param.grad is None else param.grad._version for param in self.params]

    def has_ended(self) -> bool:
        """Whether the loop has stepped, changed the gradients or seen a skip since the last `train_step`."""
        return self.skip_noticed or self.versions != self.gradient_versions()

    def begin_call(self, continues: bool) -> None:
        if not continues:
            self.overflowed = False
            self.buffers = _copy_buffers(self.module)
        elif self.clipped_by != 1:
            _scale_gradients(self.params, 1 / self.clipped_by)
        self.clipped_by = 1.0
        self.skip_noticed = False
        self.earlier: dict[nn.Parameter, Tensor] = {}  # gradients that this call must not scale
        self.set_aside(self.params + self.loss_params)

    def set_aside(self, params: list[nn.Parameter]) -> None:
        for param in params:
            if param.grad is not None:
                self.earlier[param], param.grad = param.grad, None

    def adopt(self, leaf: Any) -> None:
        """Take on a tensor that the loss differentiates, if it is a parameter and not the stage's."""
        if isinstance(leaf, nn.Parameter) and leaf not in {*self.params, *self.loss_params}:
            self.loss_params.append(leaf)
            self.set_aside([leaf])

    def skip(self) -> None:
        self.overflowed = True
        for param in self.params + self.loss_params:
            param.grad = None
        for place, value in self.buffers:
            _overwrite(getattr(*place), value)


@functools.cache
def _open_accumulations() -> weakref.WeakSet[_Accumulation]:
    """The accumulations in this set end when an optimizer of their parameters steps.

    We never remove the hook: a finalizer that did so could run while torch iterates over its hooks.
    """
    steps: weakref.WeakSet[_Accumulation] = weakref.WeakSet()

    def end_steps(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        stepped = {param for group in optimizer.param_groups for param in group["params"]}
        for step in steps:
            if not stepped.isdisjoint(step.params):
                step.versions = None

    register_optimizer_step_post_hook(end_steps)
    return steps


class _LossCount:
    """Finds out what a loss that returns a bare mean divides by: its rows, or its targets not IGNORED.

    A loss may have side effects, such as logging, so we probe it only if there is cause: once if its
    graph shows a sum or class weights, and once when padding first appears.
    """

    def __init__(self, may_warn: bool) -> None:
        self.may_warn = may_warn
        self.loss_fn: Loss | None = None

    def find_padding(self, loss_fn: Loss, targets: Values) -> int:
        """Which of the targets' tensors holds IGNORED. It is -1 if none does, or if we need not look."""
        if loss_fn != self.loss_fn:  # what we know holds for one function only
            self.loss_fn = loss_fn
            self.graph_checked = self.done_probing = False
            self.shift: int | None = None  # see `_probe_loss`
        for place, tensor in enumerate([] if self.done_probing else _tensors(targets)):
            if tensor.is_signed() and not tensor.is_floating_point() and (tensor == IGNORED).any():
                return place
        return -1

    def mean_and_count(self, run: _Run, outputs: Values, targets: Values) -> tuple[Tensor, Tensor | None]:
        """The count is None for a mean over rows."""
        result = run.loss_fn(outputs, targets)
        mean, count = result if isinstance(result, tuple) else (result, None)
        nodes = [] if self.graph_checked else _graph_of_loss(mean, outputs)
        self.graph_checked = True
        for node in nodes:
            run.pipe._accumulation.adopt(getattr(node, "variable", None))
        self.done_probing |= count is not None
        padded = run.batch.padded_index >= 0
        if not self.done_probing and (padded or any(map(_may_not_be_row_mean, nodes))):
            self.done_probing = padded  # without padding both means agree, so we probe again once it appears
            self.labels_index = max(0, run.batch.padded_index)
            fits = False
            with suppress(Exception):  # the loss may refuse made-up values
                self.shift, fits = _probe_loss(run.loss_fn, outputs, targets, padded, self.labels_index)
            if self.may_warn and not fits:
                self.may_warn = False
                warnings.warn(UNKNOWN_MEAN, stacklevel=1)
        if self.shift is not None:
            count = _count_labels(_tensors(targets)[self.labels_index], self.shift)
        return mean, count if count is None else torch.as_tensor(count, dtype=torch.float64).detach()


def _count_labels(labels: Tensor, shift: int) -> Tensor:
    return (labels[..., shift:] != IGNORED).sum()


@torch.no_grad()
def _probe_loss(
    loss_fn: Callable[..., Any],
    outputs: Values,
    targets: Values,
    padded: bool,
    place: int = 0,
    map_fn: Any = None,
) -> tuple[int | None, bool]:
    """Make up two different half batches, and find the counts that average their losses to the whole's.

    Returns `(shift, fits)`. A shift of None counts rows. 0 counts the labels other than padding, and 1
    leaves out each row's first label too, as a causal language model does. `map_fn` replaces `_map`,
    for other kinds of batch.
    """
    map_fn = map_fn or _map
    labels = _tensors(targets)[place]
    half = 1 if labels[0].numel() > 2 else 8  # rows

    def take(values: Values, rows: int, chosen: Any) -> Values:
        return map_fn(
            lambda tensor: tensor[chosen].contiguous() if tensor.shape[:1] == (rows,) else tensor, values
        )

    def noise(tensor: Tensor) -> Tensor:  # a new model would give both halves nearly the same loss
        return torch.rand_like(_at_least_float32(tensor)) if tensor.is_floating_point() else tensor

    outputs, targets = take((outputs, targets), len(labels), torch.arange(2 * half) % len(labels))
    labels = _tensors(targets)[place]
    if padded or (labels is targets and labels.dtype == torch.long):
        first, second = labels.clamp_(min=0).view(2, -1)
        second.zero_()  # so that class weights and another `ignore_index` show
        if padded:  # so few labels are left that a shift by one shows, however long a row is
            first[max(3, half) :] = IGNORED
            second.fill_(IGNORED)[1] = 0
    with _fork_rng(labels.device), _no_autocast(labels.device):
        whole = map_fn(noise, outputs), targets
        halves = [take(whole, 2 * half, rows) for rows in (slice(half), slice(half, None))]
        both, one, other = (float(loss_fn(*batch)) for batch in (whole, *halves))
    errors = {}
    for shift in [None, 0, 1] if padded else [None]:
        counts = [1 if shift is None else int(_count_labels(part, shift)) for part in labels.chunk(2)]
        errors[shift] = abs((counts[0] * one + counts[1] * other) / max(1, sum(counts)) - both)
    best = min(errors, key=errors.__getitem__)
    return best, errors[best] <= 1e-5 * abs(both)


def _graph_of_loss(loss: Tensor, outputs: Values) -> list[Any]:
    """The nodes of autograd's graph between the model's outputs and the loss."""
    ends = {tensor.grad_fn for tensor in _tensors(outputs)}
    return _walk([loss], lambda node: [other for other, _ in node.next_functions], ends)


def _may_not_be_row_mean(node: Any) -> bool:
    """Whether it is a sum, or has class weights or another `ignore_index`, which torch stores unsigned."""
    if node.name().startswith("Sum") or getattr(node, "_saved_reduction", None) == REDUCTION_SUM:
        return True
    is_nll = node.name().startswith("NllLoss")
    return is_nll and (node._saved_weight is not None or (node._saved_ignore_index - IGNORED) % 2**64)


def _weight_loss(mean: Tensor, weight: Tensor | float, outputs: Values) -> Tensor:
    """`mean * weight`. A micro-batch of nothing but padding has the mean 0 / 0, and must add nothing."""
    empty = torch.as_tensor(weight == 0)
    if empty.is_cpu and not empty:
        return mean * weight
    for tensor in _tensors(outputs):
        if tensor.grad_fn:
            tensor.register_hook(lambda grad: None if grad is None else torch.where(empty, 0, grad))
    return torch.where(empty, 0, mean * weight)


# --------------------------------------------- Helpers ---------------------------------------------


def _map(function: Callable[[Any], Any], value: Values, kind: type = Tensor) -> Values:
    """Apply `function` to each `kind` inside `value`."""
    if isinstance(value, kind):
        return function(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{n: _map(function, getattr(value, n), kind) for n in names})
    if isinstance(value, Mapping):
        entries = {key: _map(function, item, kind) for key, item in value.items()}
        try:
            return type(value)(entries)  # type: ignore[call-arg]
        except TypeError:
            return entries
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([_map(function, item, kind) for item in value])
    return value


def _tensors(value: Values) -> list[Tensor]:
    found: list[Tensor] = []
    _map(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return found


def _fill(like: Values, tensors: Iterable[Tensor]) -> Values:
    source = iter(tensors)
    return _map(lambda _: next(source), like)


def _join(pieces: list[Values]) -> Values:
    """Join micro-batches. A single number, such as a loss, becomes one for each."""
    columns = zip(*map(_tensors, pieces), strict=True)
    return _fill(pieces[0], (torch.cat(torch.atleast_1d(column)) for column in columns))


def _move(value: Values, device: torch.device) -> Values:
    return _map(lambda tensor: tensor.to(device, non_blocking=device.type != "cpu"), value)


def _detach(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    if not torch.equal(tensor, value):  # a constant may be an expanded view, which cannot be written
        (tensor if tensor.shape == value.shape else tensor.resize_(value.shape)).copy_(value)


def _scale_gradients(params: Iterable[nn.Parameter], factor: Tensor | float) -> None:
    grads = [param.grad for param in params if param.grad is not None]
    if grads and not (getattr(factor, "is_cpu", True) and factor == 1):
        torch._foreach_mul_(grads, factor)  # type: ignore[arg-type]


def _layout(tensor: Tensor) -> Layout:
    return Layout(tensor.shape, tensor.dim_order(), tensor.dtype, tensor.requires_grad)


def _count_rows(batch: Values) -> int:
    return next((len(tensor) for tensor in _tensors(batch) if tensor.dim()), 0)


def _split_sizes(total: int, count: int) -> list[int]:
    return [math.ceil((total - i) / count) for i in range(min(total, count))]


def _spans(sizes: list[int]) -> Iterator[tuple[int, int]]:
    return itertools.pairwise([0, *itertools.accumulate(sizes)])


def _shapes(state: Mapping[str, Any]) -> dict[str, torch.Size | None]:
    """None stands for what `get_extra_state` returns."""
    return {key: None if key.endswith("_extra_state") else value.shape for key, value in state.items()}


def _walk(roots: list[Tensor], edges: Callable[[Node], list[Node | None]], ends: Any = ()) -> list[Any]:
    """The nodes of autograd's graph that `edges` reaches, short of `ends`."""
    waiting: list[Any] = [torch.autograd.graph.get_gradient_edge(r).node for r in roots if r.requires_grad]
    nodes: dict[Any, None] = {}  # as a set that keeps its order
    while waiting:
        node = waiting.pop()
        if node and node not in nodes and node not in ends:
            nodes[node] = None
            waiting += edges(node)
    return list(nodes)


def _copy_buffers(model: nn.Module) -> list[tuple[tuple[nn.Module, str], Tensor]]:
    """Each buffer's module and name, with a copy of it."""
    buffers: Any = {
        (module, name): buffer
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None
    }
    # Multiplying by True copies them all in one call, and keeps each dtype. That call rejects an empty list.
    return list(zip(buffers, buffers and torch._foreach_mul([*buffers.values()], True), strict=True))


def _fork_rng(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def _no_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


def _in_background(function: Callable[[], Any]) -> Future[Any]:
    """Unlike a pool's thread, this one lets a rank that has failed exit at once."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def _now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


if __name__ == "__main__":
    main()
