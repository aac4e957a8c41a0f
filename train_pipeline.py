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

    torchrun --nproc_per_node=2 train_pipeline.py      # with common.py and fourways/ beside it

The class needs only torch 2.11 or later. In your own loop, after `dist.init_process_group()`, with the model
as an `nn.Sequential`:

    from train_pipeline import Pipeline

    pipe = Pipeline(model, sample, micro_batches=8)  # sample is one batch of inputs
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-3)
    for inputs, targets in batches:  # the same whole batches on every rank
        loss = pipe.train_step(inputs, targets, loss_fn, optimizer)

A rank's `model` then has only its own layers trained. To save, call `pipe.gather_state_dict()` on every rank.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import io
import itertools
import math
import operator
import pickle
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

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
    optimizer = torch.optim.SGD(
        [{"params": stage.parameters()}], lr=lr, momentum=momentum
    )  # it may have none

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
                dist.send(x.grad.contiguous(), rank - 1)  # type: ignore[union-attr]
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
                _cast=job.cast,
            )
        optimizer = job.optimizer_class(job.param_groups(pipe.module), **job.optimizer_options)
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
            with job.autocast():
                pipe.train_step(batch.inputs, batch.targets, job.counted_loss, optimizer)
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

    Training matches one process on the whole batch if the loss is a sum over samples or tokens divided by
    their count, the layers treat each sample on its own, and the optimizer treats each tensor on its own.
    What couples samples (BatchNorm, a contrastive loss) or changes in forward (spectral norm) sees only
    one micro-batch, as under any gradient accumulation.

    `train_step` multiplies the loss by the attribute `loss_scale`, divides the gradients by it again, and
    clips them to `max_grad_norm` by one norm over all stages. With clipping on, `grad_norm` is the norm
    before clipping. If a gradient is not finite, it changes nothing and sets `step_skipped`. `loss_scale`
    never changes by itself, so lower it then, on every rank.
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
        _cast: Callable[[nn.Module], nn.Module] = lambda layer: layer,  # the script's way to cast a layer
    ) -> None:
        self.micro_batches = micro_batches
        self.schedule = schedule
        self.recompute = recompute
        self.max_grad_norm = max_grad_norm
        self.deferred_batch_norm = deferred_batch_norm
        self.loss_scale = 1.0
        self.step_skipped = False
        self.grad_norm: float | None = None
        self.bytes_sent = 0.0
        # Each wait runs inside `timer("wait")`, and each action inside `timer("F")` and so on.
        self.timer: Callable[[str], AbstractContextManager[object]] = nullcontext

        self.group = group
        self.rank = dist.get_rank(group)
        world_size = dist.get_world_size(group)
        self.stages = stages or world_size
        _check_arguments(self, layers, world_size)
        self.replicas = world_size // self.stages
        self.replica, self.stage = divmod(self.rank, self.stages)
        self.first = self.stage == 0
        self.last = self.stage == self.stages - 1
        self._ranks = range(world_size)

        self._timeout = timeout
        # `get_backend` would say "undefined" after a bare `init_process_group()`.
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self.device = torch.device(_default_device(layers, backends) if device is None else device)
        # gloo sends only from the CPU. Headers and other Python values always go by gloo.
        self._uses_gloo = self.device.type == "cpu" or backends.get(self.device.type, "gloo") == "gloo"
        self._comm_device = torch.device("cpu") if self._uses_gloo else self.device
        self._cpu_group = group if backends.get("cpu") == "gloo" else self._new_group(self._ranks, "gloo")
        self._tensor_group = self._cpu_group if self._uses_gloo else group
        self._sum(torch.zeros(1), self._tensor_group)  # under NCCL, a group's first call must be everyone's

        self._split_inputs, self._split_targets = _Splitter(), _Splitter()
        sample = self._split_inputs(sample, _split_sizes(_count_rows(sample) or 1, micro_batches))[0]
        if balance is None or balance == "size":
            balance = _find_balance(self, layers, sample, by_size=balance == "size")
        self.balance = _check_balance(balance, self.stages, len(layers))
        stage_modules = _cut_stages(layers, self.balance, sample)
        self._shapes = _shapes(layers.state_dict())  # of the whole model, to check a state that is loaded
        self.module: nn.Module = stage_modules[self.stage]
        _materialize(self.module, self.device, sum(self.balance[: self.stage]), _cast)

        self._params: Any = set(self.module.parameters())
        self._loss_params: list[nn.Parameter] = []  # the loss's own, such as a learnt temperature
        self._sync_groups = _find_sync_groups(self, stage_modules)
        # The other stages' weights, to catch a gradient that lands on one here. Weak, so that they are freed.
        self._foreign = weakref.WeakValueDictionary(enumerate(set(layers.parameters()) - self._params))
        self._steps = 0  # the calls of `train_step`
        self._rates: dict[int, Any] = {}  # every rank's last learning rate, by the optimizer's id

    def train_step(self, inputs: Values, targets: Values, loss_fn: Loss, optimizer: Optimizer) -> Tensor:
        """Train on one batch, and return its mean loss on every rank. `optimizer` has this stage's weights.

        Only the first stage needs `inputs`, and only the last `targets`: the others may pass None. A tensor
        as long as the batch is split by rows, and any other goes whole to each micro-batch. `loss_fn` returns
        one of torch's mean losses, any other mean over samples, or `(mean, count)`. What the loss itself
        learns must be an `nn.Parameter`. To edit the gradients, give the optimizer a step pre-hook.
        """
        self._steps += 1
        self._clear_gradients()
        buffers = _copy_buffers(self.module)
        run = _Run(self, inputs, targets, loss_fn, optimizer)
        with ExitStack() as deferred:
            for module in self.module.modules() if self.deferred_batch_norm else []:
                if isinstance(module, _BatchNorm) and module.training and module.track_running_stats:
                    deferred.enter_context(_defer_statistics(module))
            run.execute()
        torch.clear_autocast_cache()  # its copies of the weights are about to be stale

        with _no_autocast(self.device):
            loss = self._finish_gradients(run, targets)
            if self.step_skipped:
                self._clear_gradients()
                for place, value in buffers:  # its forward may have left NaN in BatchNorm's statistics
                    getattr(*place).data = value
            else:
                optimizer.step()
        optimizer.zero_grad()
        return loss

    def _known_params(self) -> list[nn.Parameter]:
        return [*self._params, *self._loss_params, *self._foreign.values()]

    def _clear_gradients(self) -> None:
        for param in self._known_params():
            param.grad = None

    @torch.no_grad()
    def _finish_gradients(self, run: _Run, targets: Values) -> Tensor:
        """Make the gradients those of the batch's mean loss, unscaled and clipped, and return that loss."""
        sums = run.sums
        for params, holders, group in self._sync_groups:
            if holders > 1:
                sums["drift"] += _sum_copies(self, params, holders, group)
            # The loss's own parameters are not clipped. 0 * inf is NaN, so their overflow still shows.
            sums["square"] += _squared_norm(params) * (params is not self._loss_params) / holders
        sums["foreign gradients"] += len(_gradients(self._foreign.values()))
        sums[self.rank] += _checksum(targets)  # in this rank's own slot, to compare the two ends' targets
        # One all-reduce adds up the loss and the norm, and tells every rank of any fault that one has seen.
        with self.timer("wait"):  # in an ordinary step under NCCL, the only wait for the device
            totals = dict(zip(sums, self._sum(run.all_sums, self._tensor_group).tolist(), strict=True))
        _check_step(self, totals)

        share = totals["share"] or 1  # a batch of nothing but padding has the loss 0
        scale = 1 / (share * self.loss_scale)
        norm = math.sqrt(totals["square"]) * scale
        self.step_skipped = not math.isfinite(norm)
        clip = 1.0
        if self.max_grad_norm is not None:
            self.grad_norm = norm
            clip = min(1.0, self.max_grad_norm / (norm + 1e-6))
        for params, factor in (self._params, scale * clip), (self._loss_params, scale):
            for grads in _by_dtype(_gradients(params)) if factor != 1 else []:
                torch._foreach_mul_(grads, factor)
        return torch.full((), totals["loss"] / share, device=self.device)

    @torch.no_grad()
    def evaluate(self, inputs: Values, targets: Values, function: Callable[[Values, Values], Any]) -> None:
        """In eval mode, call `function(outputs, targets)` on the last stage for each micro-batch."""
        with ExitStack() as undo:
            for module in self.module.modules():
                undo.callback(setattr, module, "training", module.training)
            self.module.eval()
            _Run(self, inputs, targets, function, None).execute()

    def predict(self, inputs: Values) -> Values:
        """The model's outputs in eval mode on the last stage, and None on the others."""
        pieces: list[Values] = []
        self.evaluate(inputs, None, lambda outputs, _: pieces.append(outputs))
        return _join(pieces) if self.last else None

    def parameters(self) -> list[nn.Parameter]:
        """This stage's parameters, or a placeholder, as an optimizer refuses an empty list."""
        return list(self.module.parameters()) or [nn.Parameter(torch.zeros(1, device=self.device))]

    def describe(self) -> list[str]:
        return [f"layers in each stage: {self.balance}"]

    # Collectives.

    def _sum(self, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        dist.all_reduce(tensor := tensor.to(self._comm_device), group=group)
        return tensor

    def _broadcast(self, value: Any, source: int = 0) -> Any:
        """A copy of the source rank's value, on the CPU."""
        box = [_map(lambda tensor: tensor.to("cpu", copy=True), value)]
        dist.broadcast_object_list(box, group=self._cpu_group, group_src=source)
        return box[0]

    def _new_group(self, members: Sequence[int], backend: str | None) -> Any:
        ranks = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        local = self.group is not None  # other ranks of the world may not be here to join in
        if local and backend is None and dist.group.WORLD.bound_device_id:  # type: ignore[union-attr]
            raise ValueError(SPLIT_FROM_WORLD)
        # torch names a group by how many this rank has made, so a rank that is left out makes one too.
        members = [self.rank] if local and self.rank not in members else members
        return dist.new_group(
            [ranks[m] for m in members], self._timeout, backend, use_local_synchronization=local
        )

    # Saving and loading.

    def gather_state_dict(self) -> dict[str, Tensor]:
        """The first replica's whole state on rank 0's CPU, and {} on the other ranks."""
        own, whole = self.module.state_dict(), {}
        for stage in range(self.stages):
            for key in self._broadcast(list(own), stage):  # one at a time, so that no device holds the whole
                value = self._broadcast(own.get(key), stage)
                if self.rank == 0:
                    whole[key] = value
        return whole

    def load_state_dict(self, weights: dict[str, Tensor]) -> None:
        """Load the whole model's state, as rank 0 passes it."""
        weights = {} if self.rank else weights
        if differences := self._shapes.items() ^ self._broadcast(_shapes(weights)).items():
            raise ValueError(
                f"the state is another model's: only one of them has {min(differences, key=str)}"
            )
        own = self.module.state_dict()
        owners = dict(self.module.named_modules(remove_duplicate=False))
        for key, shape in self._shapes.items():
            value = self._broadcast(weights.get(key))
            if key in own and shape is None:
                owners[key.rpartition(".")[0]].set_extra_state(value)
            elif key in own:
                own[key].copy_(value)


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
SUMS = [
    "loss",  # of the micro-batches, each times its share
    "share",  # their shares, by which that sum and the gradients must be divided
    "square",  # of the gradients' norm
    "by rows",  # the micro-batches that were weighted by their rows, for lack of a count
    "not by rows",  # those whose loss divides by something else: it has a count, or it failed the check
    "drift",  # the sampled weights that differ between their copies
    "foreign gradients",  # the weights of other stages that got a gradient here
]


class _Run:
    """One pass of a batch through this stage: the executor of every schedule.

    Without an optimizer it only evaluates.
    """

    def __init__(
        self, pipe: Pipeline, inputs: Values, targets: Values, loss_fn: Loss, optimizer: Optimizer | None
    ) -> None:
        self.pipe = pipe
        self.loss_fn = loss_fn
        self.training = optimizer is not None
        rows, self.all_rows, self.all_labels = _agree_on_batch(pipe, inputs, targets, optimizer)
        self.sizes = _split_sizes(rows, pipe.micro_batches)
        self.inputs = pipe._split_inputs(inputs, self.sizes) if pipe.first else []
        self.targets = pipe._split_targets(targets, self.sizes) if pipe.last else []
        schedule = SCHEDULES[pipe.schedule] if self.training else forward_only
        self.actions = plan(schedule, pipe.stages, len(self.sizes), pipe._uses_gloo)[pipe.stage]
        self.links = {kind: _Link(pipe, kind) for kind in DIRECTION}
        self.held: dict[int, tuple[Values, Callable[[], Values]]] = {}  # inputs; how to get the outputs
        self.postponed: dict[int, list[Callable[[], None]]] = {}  # from each B to its G
        # What the step's all-reduce adds up. Each entry of `sums` is a view of one element of `all_sums`.
        names = [*SUMS, *pipe._ranks]  # under its rank's number, each has a checksum of its targets
        self.all_sums = torch.zeros(len(names), dtype=torch.float64, device=pipe.device)
        self.sums: dict[Any, Any] = dict(zip(names, self.all_sums, strict=True))
        self.earlier: list[Values] = []  # for `is_mean_over_rows`: some rows of the micro-batch before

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
        # False, or a function that will repeat `call` from the random state and the buffers as they are now.
        replay = self.training and pipe.recompute != "never" and not keeps_graph and _replay(pipe, call)
        outputs = call()
        if self.training:
            self.held[i] = inputs, replay or (lambda: outputs)
        elif pipe.last:
            self.loss_fn(outputs, _move(self.targets[i], pipe.device))
        return None if pipe.last else outputs

    def backward(self, i: int) -> list[Tensor | None]:
        """Carry micro-batch i's gradient back through the stage, and return that of its inputs."""
        pipe = self.pipe
        inputs, get_outputs = self.held.pop(i)
        outputs = get_outputs()  # a recomputation runs before we wait for the gradient
        grads: Any = None if pipe.last else self.links["B"].wait_receive(i)
        with pipe.timer("B"):
            if grads is None:  # the last stage starts from the loss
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
        """Micro-batch i's mean loss, times its share: its count over the batch's number of labels.

        The step later divides by the sum of the shares, so the number of labels cancels. It only keeps the
        gradients near their final size.
        """
        pipe = self.pipe
        rows = self.sizes[i]
        targets = _move(self.targets[i], pipe.device)
        with _WatchLoss(pipe) as watch:
            result = self.loss_fn(outputs, targets)
        mean, count = result if isinstance(result, tuple) else (result, watch.count_of(result))
        self.sums["by rows" if count is None else "not by rows"] += 1
        if count is None:
            count = rows * self.all_labels / self.all_rows
            # If the batch is split, check that in steps 1, 2, 4, 8 and so on.
            if _count_rows(targets) == rows < self.all_rows and pipe._steps.bit_count() == 1:
                self.sums["not by rows"] += not self.is_mean_over_rows((outputs, targets), rows)
        share = torch.as_tensor(count, dtype=torch.float64).detach() / self.all_labels
        if not share.is_cpu or not share:  # on a GPU we always do it, as reading the share would wait
            mean = _mask_if_empty(mean, share == 0, outputs)
        self.sums["loss"] += mean.detach() * share
        self.sums["share"] += share
        return mean * share

    @torch.no_grad()
    def is_mean_over_rows(self, pair: tuple[Values, Values], rows: int) -> bool:
        """Whether the loss of these outputs and targets is the weighted mean of their halves' losses.

        Half of the micro-batch before is a third part, so that even single rows are checked.
        """
        parts = _Splitter()(_map(_widen, pair), _split_sizes(rows, 2)) + self.earlier
        self.earlier = parts[:1]
        sizes = [_count_rows(targets) for _, targets in parts]
        try:
            with _fork_rng(self.pipe.device), _no_autocast(self.pipe.device):
                # Joining a single part copies it, as a loss may work in place.
                whole, *losses = (float(self.loss_fn(*_join(some))) for some in [parts, *zip(parts)])  # type: ignore[arg-type]
        except Exception:  # a mean over samples would take any of them
            return False
        mean = sum(map(operator.mul, sizes, losses)) / sum(sizes)
        return math.isclose(whole, mean, rel_tol=1e-5, abs_tol=1e-6) or not math.isfinite(whole)


# -------------------------------------------- Messages --------------------------------------------

HEADER_BYTES = 1 << 10  # a header is padded to this length, and the rest of a longer one follows apart
SENDS_IN_FLIGHT = 2  # each keeps its tensors alive


class Layout(NamedTuple):
    """What a receiver must know to allocate a tensor."""

    size: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class _Link:
    """One direction of a stage's traffic: activations ("F") or gradients ("B").

    A message is a header, which goes from host to host, then the tensors that it describes. So
    shapes may differ each time, and learning them never waits for a device. Each receive is exactly as
    long as its send, because on macOS gloo waits for ever for a buffer to fill.
    """

    def __init__(self, pipe: Pipeline, kind: str) -> None:
        self.pipe = pipe
        self.source = pipe.rank - DIRECTION[kind]
        self.destination = pipe.rank + DIRECTION[kind]
        self.sending: deque[list[dist.Work]] = deque()
        self.arriving: dict[int, Callable[[], tuple[Values, list[dist.Work]]]] = {}

    def send(self, i: int, values: Values) -> None:
        layouts = _map(lambda tensor: Layout(tensor.shape, tensor.dtype, tensor.requires_grad), values)
        _HeaderPickler(file := io.BytesIO()).dump(layouts)
        # A header is its own length in eight bytes, and then the values with a Layout for each tensor.
        data = (8 + file.tell()).to_bytes(8, "big") + file.getvalue()
        header = torch.frombuffer(bytearray(data.ljust(HEADER_BYTES)), dtype=torch.uint8)
        tensors = [tensor.to(self.pipe._comm_device).contiguous() for tensor in _tensors(values)]
        self.pipe.bytes_sent += sum(tensor.nbytes for tensor in tensors)
        works = self.post(
            dist.isend, header.tensor_split([HEADER_BYTES]), self.pipe._cpu_group, self.destination, i
        )
        works += self.post(dist.isend, tensors, self.pipe._tensor_group, self.destination, i)
        self.sending.append(works)
        self.flush(keep=SENDS_IN_FLIGHT)

    def post_receive(self, i: int) -> None:
        """Start to receive. Under gloo a thread waits for the header, and under NCCL this call does."""
        if self.pipe._uses_gloo:
            self.arriving[i] = _in_background(lambda: self.receive(i)).result
        else:
            with self.pipe.timer("wait"):
                posted = self.receive(i)
            self.arriving[i] = lambda: posted

    def receive(self, i: int) -> tuple[Values, list[dist.Work]]:
        def read(length: int) -> bytes:
            buffer = torch.empty(length, dtype=torch.uint8)
            for work in self.post(dist.irecv, [buffer], self.pipe._cpu_group, self.source, i):
                work.wait()
            return buffer.numpy().tobytes()

        header = read(HEADER_BYTES)
        header += read(max(0, int.from_bytes(header[:8], "big") - HEADER_BYTES))
        values = _map(
            lambda layout: torch.empty(**layout._asdict(), device=self.pipe._comm_device),
            pickle.loads(header[8:]),
            Layout,
        )
        return values, self.post(dist.irecv, _tensors(values), self.pipe._tensor_group, self.source, i)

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
        tensors: Sequence[Tensor],
        group: dist.ProcessGroup | None,
        peer: int,
        i: int,
    ) -> list[dist.Work]:
        """gloo matches messages by their tags. NCCL ignores those, and matches them by their order."""
        batch = [dist.P2POp(call, t.data, group=group, tag=i, group_peer=peer) for t in tensors if t.numel()]
        return dist.batch_isend_irecv(batch) if batch else []


class _HeaderPickler(pickle.Pickler):
    def persistent_id(self, value: object) -> None:
        if isinstance(value, Tensor):  # its gradient would be lost
            raise ValueError("tensors must cross a cut in tuples, lists, mappings or dataclasses")


@functools.lru_cache
def plan(schedule: Schedule, stages: int, count: int, receive_early: bool) -> list[list[Action]]:
    """Each stage's actions, with its sends and receives put in.

    We play the schedule at one action a tick. In a tick every stage first computes, and then the results
    travel, in the order of their senders. Say that stage 0 computes F2 while stage 1 computes B0:

        stage 0:  F2, send F2, receive B0
        stage 1:  B0, receive F2, send B0

    All ranks thus post their messages in one order. So none can deadlock, even if a pending message blocks
    that rank's later ones, as under NCCL. Under gloo it blocks nothing, so we `receive_early`, by 3 ticks.
    """
    queues = [deque(schedule(stage, stages, count)) for stage in range(stages)]
    allowed_orders = ["F"] if schedule is forward_only else ["FB", "FBG"]
    for queue, i in itertools.product(queues, range(count)):
        if "".join(kind for kind, number in queue if number == i) not in allowed_orders:
            raise ValueError(f"a schedule needs F, then B, then G or none, once each for micro-batch {i}")
    timed: list[list[tuple[int, int, Action]]] = [[] for _ in queues]  # tick, sender or -1, action
    arrived: set[tuple[int, Action]] = set()

    def neighbour(stage: int, action: Action, way: int) -> int | None:
        """The stage that gets this action's result (`way` 1), or that sends its input (-1)."""
        other = stage + way * DIRECTION.get(action[0], stages)  # G sends nothing, so it lands outside
        return other if 0 <= other < stages else None

    tick = 0
    while any(queues):
        heads = [(stage, queue[0]) for stage, queue in enumerate(queues) if queue]
        ready = [pair for pair in heads if neighbour(*pair, -1) is None or pair in arrived]
        if not ready:
            raise ValueError("the schedule deadlocks: every stage waits for another, so reorder its actions")
        for stage, action in ready:
            kind, i = queues[stage].popleft()
            timed[stage].append((tick, -1, action))
            if (peer := neighbour(stage, action, 1)) is not None:
                timed[stage].append((tick, stage, (f"send {kind}", i)))
                timed[peer].append((tick - 3 * receive_early, stage, (f"receive {kind}", i)))
                arrived.add((peer, action))
        tick += 1
    return [[action for _, _, action in sorted(actions)] for actions in timed]


class _SyncGroup(NamedTuple):
    """Those of this stage's parameters that the same ranks hold. Unshared ones have one holder."""

    params: list[nn.Parameter]
    holders: int  # the number of those ranks
    group: dist.ProcessGroup | None


def _find_sync_groups(pipe: Pipeline, stage_modules: list[nn.Sequential]) -> list[_SyncGroup]:
    """Sort the stage's weights by who holds them, and start each copy from its first holder's."""
    users: dict[nn.Parameter, tuple[int, ...]] = {}  # the stages that use each
    for stage, module in enumerate(stage_modules):
        for param in module.parameters():
            users[param] = (*users.get(param, ()), stage)
    found = []
    for stages in sorted({*users.values(), *((stage,) for stage in range(pipe.stages))}):
        ranks = [rank for rank in pipe._ranks if rank % pipe.stages in stages]
        group = pipe._new_group(ranks, "gloo" if pipe._uses_gloo else None) if len(ranks) > 1 else None
        if pipe.stage not in stages:
            continue
        params = [param for param in users if users[param] == stages]
        found.append(_SyncGroup(params, len(ranks), group))
        buffers = []
        if len(stages) == 1:  # only the replicas of this stage have its buffers, and the loss's weights
            buffers = list(pipe.module.buffers())
            found.append(_SyncGroup(pipe._loss_params, len(ranks), group))
        for tensor in [*params, *buffers] if group else []:
            value = tensor.detach().to(pipe._comm_device, copy=True).contiguous()
            dist.broadcast(value, group=group, group_src=0)
            if not tensor.equal(value.to(tensor)):  # a constant may be an expanded view, which is read-only
                tensor.detach().copy_(value)
    return found


def _sum_copies(pipe: Pipeline, params: list[nn.Parameter], holders: int, group: Any) -> Tensor | int:
    """Add up the copies' gradients, and return how many sampled weights differ between the copies.

    One message carries the gradients, whether each was used, and a few values of each weight.
    """
    params = [param for param in params if param.requires_grad]
    if not params:
        return 0
    grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in params]
    used = torch.tensor([param.grad is not None for param in params]).to(pipe.device, non_blocking=True)
    samples = [param.flatten()[:: 1 + param.numel() // DRIFT_SAMPLES] for param in params]
    own = _widen(torch.cat(samples))  # so that `cat` promotes the gradients to float32 too
    flat = torch.cat([*map(Tensor.flatten, grads), used, own])
    with pipe.timer("wait"):
        flat = pipe._sum(flat, group).to(pipe.device)
    pipe.bytes_sent += 2 * flat.nbytes * (holders - 1) / holders
    *totals, used, sampled = flat.split([*map(Tensor.numel, grads), len(used), len(own)])
    for param, grad, total, used_anywhere in zip(params, grads, totals, used, strict=True):
        if param.grad is not None or used_anywhere:  # or else None, so that weight decay leaves it alone
            param.grad = grad.copy_(total.view_as(grad))
    return ((own - sampled / holders).abs() > DRIFT_TOLERANCE * (own.abs() + own.abs().mean())).sum()


# --------------------------------- Zero-bubble's split backward ---------------------------------

# The backward nodes of matmuls and convolutions, which we can split. Each has the number of the edge
# that leads to its weight, and the name under which it saves its input.
PRODUCTS = {"MmBackward0": (1, "self"), "AddmmBackward0": (2, "mat1"), "ConvolutionBackward0": (1, "input")}
CONVOLUTION_SETTINGS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


def _backward_for_inputs(roots: Any, grads: Any) -> list[Callable[[], None]]:
    """Zero-bubble's B. It leaves out the weights of matmuls and convolutions, and returns G's calls.

    Forward ran untouched, so its graph shows exactly how each weight was used. A weight that another
    kind of operation uses too gets its gradient now. If the graph has a custom autograd Function, which
    may do anything, every weight does.
    """
    products: dict[Node, tuple[nn.Parameter, bool]] = {}
    nodes: set[Any] = set()  # of autograd's graph, without the paths from those products to their weights
    waiting: list[Any] = [torch.autograd.graph.get_gradient_edge(root).node for root in roots]
    while waiting:
        if (node := waiting.pop()) and node not in nodes:
            nodes.add(node)
            following = [other for other, _ in node.next_functions]
            if found := _weight_of(node):
                products[node] = found
                del following[PRODUCTS[node.name()][0]]
            waiting += following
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


def _find_balance(pipe: Pipeline, layers: nn.Sequential, sample: Values, by_size: bool) -> list[int]:
    """Rank 0 measures each layer, and all cut where the costliest stage is cheapest."""
    if pipe.stages == 1:
        return [len(layers)]
    costs = []
    if pipe.rank == 0:
        with _fork_rng(pipe.device):
            # The best of three passes over the model, against noise in the timing.
            sweeps = [measure(layers, sample, pipe.device) for _ in range(1 if by_size else 3)]
        costs = [min(trials) for trials in zip(*sweeps, strict=True)]
    costs = pipe._broadcast(costs)
    if not by_size:
        return partition([[cost.seconds for cost in costs]] * pipe.stages)
    rows = []
    for stage in range(pipe.stages):  # a weight also has a gradient and, mostly, a momentum
        actions = SCHEDULES[pipe.schedule](stage, pipe.stages, pipe.micro_batches)
        live = _most_held(actions) if pipe.recompute == "never" else 1
        rows.append([3.0 * cost.weight_bytes + live * cost.activation_bytes for cost in costs])
    return partition(rows)


def measure(layers: nn.Sequential, values: Values, device: torch.device) -> list[Cost]:
    """Run a copy of each layer, one at a time, so that the device never holds the model."""
    costs = []
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    for original in layers:
        layer = nn.Sequential(_copy_module(original))
        _materialize(layer, device, 0, nn.Module.train)  # `train` takes the place of a cast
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


def _materialize(layers: Any, device: torch.device, start: int, cast: Callable[[Any], Any]) -> None:
    """Build what is on the meta device, `cast` each layer and move it. Their numbers run from `start`."""
    seed = None
    for number, layer in enumerate(layers, start):
        tensors = dict([*layer.named_parameters(), *layer.named_buffers()])
        if any(tensor.is_meta for tensor in tensors.values()):
            seed = seed or int(torch.randint(1, 1 << 30, ()))
            with _fork_rng(device), torch.no_grad():
                torch.default_generator.manual_seed(seed + number)  # the same under any balance
                _build(layer, tensors)
        cast(layer).to(device)
    cast(layers).to(device)  # the container may have buffers of its own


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
            for place, value in buffers:
                undo.callback(setattr, *place, getattr(*place))
                setattr(*place, value)  # type: ignore[call-arg]
            return call()

    return recompute


@contextmanager
def _defer_statistics(norm: Any) -> Iterator[None]:
    """Update a BatchNorm's running statistics once, from all the micro-batches that pass within this."""
    momentum, running_mean = norm.momentum, norm.running_mean
    old_mean, old_variance, batches = [buffer.clone() for buffer in norm.buffers()]
    seen = []  # each micro-batch's count, mean and variance

    def record(_: Any, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
        if norm.running_mean is running_mean:  # a recomputation works on copies of the buffers
            seen.append((outputs[:, 0].numel(), running_mean.clone(), norm.running_var.clone()))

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
            running_mean.copy_(old_mean.lerp(mean, rate))
            norm.running_var.copy_(old_variance.lerp(squares / (total - 1), rate))


# ------------------------- Guards, cutting the model and splitting a batch -------------------------

DRIFT_SAMPLES = 16  # of each weight, at most
DRIFT_TOLERANCE = 1e-5
DRIFTED = (
    "copies of a weight, on replicas or on stages that share it, have drifted apart: give every "
    "rank's optimizer the same settings, and set rates from the loss that train_step returns"
)
SPLIT_FROM_WORLD = (
    "replicas and shared weights need process groups of their own. After init_process_group(device_id=), "
    "all ranks of the world would have to make them: leave out device_id, or leave out Pipeline's group"
)
OTHER_RATES = (
    "the stages' learning rates have changed in different ways: give every rank the same scheduler, "
    "and feed it the loss that train_step returns"
)
OTHER_BATCH = (
    "the first stage was given other targets than the last, so inputs would meet another batch's labels: "
    "give all stages the same batches, and do not let a DistributedSampler divide them"
)
OTHER_STAGE = (
    "a layer or the loss uses a weight of another stage, whose gradient would be lost: make the weight a "
    "parameter of each layer that uses it, and leave a penalty on weights to the optimizer's weight_decay"
)
UNKNOWN_COUNT = (
    "the loss is neither one of torch's means nor a mean over samples, so its micro-batches cannot be "
    "weighted: return (mean, count), with the number that it divides by. A loss that is random, or that "
    "couples samples on purpose, returns (mean, len(targets))"
)


def _default_device(layers: nn.Module, backends: dict[str, str]) -> torch.device | str:
    """This rank's accelerator, if the process group has a backend for it, or else where the layers are."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator and backends.get(accelerator.type, "gloo") != "gloo":
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return next((param.device for param in layers.parameters() if not param.is_meta), "cpu")


def _check_arguments(pipe: Pipeline, layers: nn.Module, world_size: int) -> None:
    if not isinstance(layers, nn.Sequential):
        raise TypeError(
            "give Pipeline an nn.Sequential: list the layers in one, or use fourways.cut.cut. "
            "To compile, call pipe.module.compile() afterwards"
        )
    if pipe.schedule not in SCHEDULES or pipe.recompute not in RECOMPUTE:
        raise ValueError(f"schedule must be one of {[*SCHEDULES]}, and recompute one of {RECOMPUTE}")
    if pipe.micro_batches < 1 or world_size % pipe.stages:
        raise ValueError(f"micro_batches must be positive, and stages must divide {world_size} ranks")
    if len(layers) < pipe.stages:
        raise ValueError(f"{len(layers)} layers cannot fill {pipe.stages} stages: use fewer stages")


def _check_balance(balance: Any, stages: int, layers: int) -> list[int]:
    if len(balance) != stages or min(balance) < 1 or sum(balance) != layers:
        raise ValueError(f"balance must be {stages} positive counts that add up to {layers}")
    return list(balance)


def _cut_stages(layers: nn.Sequential, balance: list[int], sample: Values) -> list[nn.Sequential]:
    """Cut `layers` into stages. Refuse a shared BatchNorm, and a container that would work once in each."""
    stage_modules = []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(balance)]):
        stage_modules.append(module := copy.copy(layers))  # slicing would call a subclass's constructor
        module._modules = dict(list(layers._modules.items())[start:stop])
    norms = [
        part for stage in stage_modules for part in stage.modules() if vars(part).get("track_running_stats")
    ]
    if len(set(norms)) < len(norms):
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
                results.append(_tensors(_copy_module(model).train()(copy.deepcopy(_move(sample, device)))))
        torch.testing.assert_close(*results, rtol=0, atol=0)
    except Exception:
        return False
    return True


def _agree_on_batch(
    pipe: Pipeline, inputs: Values, targets: Values, optimizer: Optimizer | None
) -> tuple[int, int, int]:
    """Check the ranks' settings and rates. Return this replica's rows, and all replicas' rows and labels."""
    own = (
        (not optimizer, pipe.schedule, pipe.micro_batches, pipe.loss_scale, *pipe.balance),
        _count_rows(inputs),
        _count_rows(targets),
        sum(map(Tensor.numel, _tensors(targets)[:1])) * pipe.last,
        optimizer and float(optimizer.param_groups[0]["lr"] or 0),
    )
    everyone: list[Any] = list(pipe._ranks)
    with pipe.timer("wait"):
        dist.all_gather_object(everyone, own, pipe._cpu_group)
    settings, input_rows, target_rows, labels, rates = zip(*everyone, strict=True)

    if len(set(settings)) > 1:
        raise ValueError("the ranks differ in the call, schedule, micro_batches, loss_scale or balance")
    if optimizer:
        _check_rates(pipe._rates.get(id(optimizer), rates), rates)
        pipe._rates[id(optimizer)] = rates
    all_rows = input_rows[:: pipe.stages]  # of each replica
    for rows, labelled in zip(all_rows, target_rows[pipe.stages - 1 :: pipe.stages], strict=True):
        if not rows or (rows != labelled and pipe.micro_batches > 1 and (optimizer or labelled)):
            raise ValueError(
                f"the first stage got {rows} inputs and the last {labelled} targets: "
                "the first tensor of each must have a row for each sample, unless micro_batches is 1"
            )
    return all_rows[pipe.replica], sum(all_rows), sum(labels) or 1


def _check_rates(before: Sequence[float], now: Sequence[float]) -> None:
    """Each rank's first group's rate must rise, fall or stay with the others', and equal ones stay equal."""
    changes = set(zip(before, now, strict=True))
    directions = {(new > old, new < old) for old, new in changes}
    if len(directions) > 1 or (any(before) and len(changes) > len(set(before))):  # a warm-up may start at 0
        raise ValueError(OTHER_RATES)


def _checksum(targets: Values) -> Tensor | int:
    """Of some thousand bytes of the first tensor. It is 0 only if there is none."""
    for tensor in _tensors(targets):
        data = tensor.unsqueeze(-1).view(torch.uint8).ravel()
        sample = data[:: 1 + len(data) // 8192 * 2]  # an odd stride meets every byte of an element
        return 1 + sample.cumsum(0).cumsum(0).sum()  # this weights each byte by its place
    return 0


def _check_step(pipe: Pipeline, totals: dict[Any, float]) -> None:
    """All ranks have the same `totals`, so they all refuse a step together, before a weight has moved."""
    if totals["drift"]:
        raise RuntimeError(DRIFTED)
    if totals["foreign gradients"]:
        raise ValueError(OTHER_STAGE)
    if totals["by rows"] and totals["not by rows"]:
        raise ValueError(UNKNOWN_COUNT)
    for first in pipe._ranks[:: pipe.stages]:
        if totals[first] not in (0, totals[first + pipe.stages - 1]):
            raise ValueError(OTHER_BATCH)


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


# -------------------------------------- Weighting the loss --------------------------------------


class _WatchLoss(torch.overrides.TorchFunctionMode):
    """Sees each call of torch within the loss. It notes the last of torch's own means, and any parameter."""

    def __init__(self, pipe: Pipeline) -> None:
        self.pipe = pipe
        self.last: Any = None, None, None  # that mean, its version, and the call that made it

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pipe, kwargs = self.pipe, kwargs or {}
        for value in _tensors((args, kwargs)):
            if isinstance(value, nn.Parameter) and value not in set(pipe._known_params()):
                pipe._loss_params.append(value)
        if func is nn.functional.l1_loss:  # torch forgets to pass its `weight` on to a mode
            kwargs.setdefault("weight", sys._getframe(2).f_locals.get("weight"))
        result = func(*args, **kwargs)
        # `size_average` and `reduce` are older spellings, which override `reduction`.
        if kwargs.get("reduction") in ("mean", "batchmean") and (
            kwargs.get("size_average") is kwargs.get("reduce") is None
        ):
            self.last = result, result._version, (func, args, kwargs)
        return result

    @torch.no_grad()
    def count_of(self, loss: Tensor) -> Tensor | int | None:
        """What `loss` divides by, if it is that mean and has not been edited."""
        result, version, call = self.last
        if loss is not result or loss._version != version:
            return None
        func, args, kwargs = call
        weight, labels = kwargs.get("weight"), args[-1]
        if "ignore_index" in kwargs and not labels.is_floating_point():  # cross_entropy and its kin
            kept = labels != (-100 if kwargs["ignore_index"] is None else kwargs["ignore_index"])
            return (kept if weight is None else weight[labels.long() * kept] * kept).sum()
        if weight is not None and func in (nn.functional.l1_loss, nn.functional.mse_loss):
            return weight.sum()
        if kwargs["reduction"] == "batchmean":
            return len(args[0])
        return func(*args, **kwargs | {"reduction": "none"}).numel()


def _mask_if_empty(mean: Tensor, empty: Tensor, outputs: Values) -> Tensor:
    """A micro-batch of nothing but padding has the mean 0 / 0. Its loss and gradients must be 0."""
    for tensor in _tensors(outputs):
        if tensor.grad_fn:
            tensor.register_hook(lambda grad: None if grad is None else torch.where(empty, 0, grad))
    return torch.where(empty, 0, mean)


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


def _join(pieces: Sequence[Values]) -> Values:
    """Join micro-batches. A single number, such as a loss, becomes one for each."""
    columns = zip(*map(_tensors, pieces), strict=True)
    return _fill(pieces[0], map(torch.cat, map(torch.atleast_1d, columns)))


def _move(value: Values, device: torch.device) -> Values:
    return _map(lambda tensor: tensor.to(device, non_blocking=device.type != "cpu"), value)


def _detach(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _gradients(params: Iterable[nn.Parameter]) -> list[Tensor]:
    return [param.grad for param in params if param.grad is not None]


def _squared_norm(params: list[nn.Parameter]) -> Tensor | int:
    """Of the gradients. A float16 norm could overflow although every gradient is finite."""
    grads = [grad.float() if grad.dtype == torch.float16 else grad for grad in _gradients(params)]
    return nn.utils.get_total_norm(grads).double().square()


def _copy_module(module: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses the tensors that `weight_norm` and pruning compute from the parameters."""
    values = [value for part in module.modules() for value in vars(part).values()]
    return copy.deepcopy(module, {id(v): v.detach() for v in values if getattr(v, "grad_fn", None)})


def _count_rows(batch: Values) -> int:
    return next((len(tensor) for tensor in _tensors(batch) if tensor.dim()), 0)


def _split_sizes(total: int, count: int) -> list[int]:
    return [math.ceil((total - i) / count) for i in range(min(total, count))]


def _shapes(state: Mapping[str, Any]) -> dict[str, torch.Size | None]:
    """None stands for what `get_extra_state` returns."""
    return {key: None if key.endswith("_extra_state") else value.shape for key, value in state.items()}


def _copy_buffers(model: nn.Module) -> list[tuple[tuple[nn.Module, str], Tensor]]:
    """Each buffer's module and name, with a copy of it."""
    copies: dict[Tensor | None, Tensor] = {}
    for same in _by_dtype(list(model.buffers())):
        copies.update(zip(same, torch._foreach_mul(same, True), strict=True))  # which copies them in one call
    return [
        ((module, name), copies[buffer])
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer in copies
    ]


def _by_dtype(tensors: list[Tensor]) -> list[list[Tensor]]:
    """On a GPU, a `_foreach` call is one launch only if its tensors have one dtype."""
    return [[tensor for tensor in tensors if tensor.dtype == dtype] for dtype in {t.dtype for t in tensors}]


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
