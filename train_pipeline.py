"""Pipeline parallel: each rank holds a run of layers, its stage, and micro-batches flow through them.

A stage needs the one before it for a forward (F), and the one after it for a backward (B). With the
batch in pieces, the stages can work on different pieces at once. A schedule is the order of that work.
1F1B (one forward, one backward) takes as long as GPipe, but frees each piece's activations sooner.
Zero-bubble splits B: the input gradient goes upstream at once, and the weight gradients (G, the paper's W)
fill what would be idle time (..). Stage 0 has nothing upstream, so its B stays whole. Here is a row for each
of two stages, with four micro-batches. Time runs right, and a whole B takes two slots (B --):

    gpipe         F0 F1 F2 F3 .. .. .. B0 -- B1 -- B2 -- B3 --
                  .. F0 F1 F2 F3 B0 -- B1 -- B2 -- B3 -- .. ..
    1f1b          F0 F1 .. .. B0 -- F2 B1 -- F3 B2 -- .. B3 --
                  .. F0 B0 -- F1 B1 -- F2 B2 -- F3 B3 -- .. ..
    zero-bubble   F0 F1 .. B0 -- F2 B1 -- F3 B2 -- B3 --
                  .. F0 B0 F1 B1 G0 F2 B2 G1 F3 B3 G2 G3

A rank keeps only its stage's weights, gradients and optimizer state, and the activations of all
micro-batches (gpipe) or of at most as many as there are stages (the two others above). It sends the
activations at its cuts and their gradients. A weight's gradient travels only if that weight has copies.
Under gloo, messages travel while the stages compute. Under NCCL, a receive waits for the work before it.
Papers: Huang et al., arXiv 1811.06965; Qi et al., 2401.10241.

    torchrun --nproc_per_node=2 train_pipeline.py      # with common.py and fourways/ beside it

The class needs only torch 2.11 or later. Start the process group with "gloo" on CPUs, or with "nccl" and
`device_id=` on GPUs. Then, in your own loop, with the model as an `nn.Sequential`:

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
import pickle
import random
import sys
import threading
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _unflatten_dense_tensors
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
    schedule: str = "1f1b",
) -> None:
    """The whole algorithm. Every rank passes the same model and whole batches, and trains its own layers.

    The model is a chain of stages f_s with weights w_s. Micro-batch i has n_i of the n samples, and
    the mean loss L_i. A rank updates only its own stage, so no rank has the whole trained model.
    `SCHEDULES`, further down, gives the order of the work. Here B stays whole, so a G has nothing to do.
    """
    rank, world_size = dist.get_rank(), dist.get_world_size()
    first, last = rank == 0, rank == world_size - 1
    stage = model[len(model) * rank // world_size : len(model) * (rank + 1) // world_size]
    optimizer = torch.optim.SGD([{"params": stage.parameters()}], lr=lr, momentum=momentum)
    # Under 1F1B two neighbours send to each other at once. To avoid a deadlock, gradients have their
    # own channel, and their sender does not wait.
    backward_channel: Any = dist.new_group()

    for inputs, targets in batches:
        count = min(micro_batches, len(inputs))
        held = {}  # the input and the output of each micro-batch, from its forward to its backward
        sends: list[Any] = []
        optimizer.zero_grad()
        for kind, i in SCHEDULES[schedule](rank, world_size, count):  # such as F0 F1 B0 F2 B1 B2
            if kind == "F":
                x = inputs.tensor_split(count)[i]
                if not first:
                    header: list[Any] = [None, None]  # a receiver must know the shape and the dtype
                    dist.recv_object_list(header, rank - 1)
                    x = torch.empty(header[0], dtype=header[1], device=inputs.device, requires_grad=True)
                    dist.recv(x.detach(), rank - 1)  # x_s = y_(s-1)
                y = stage(x.clone())  # y_s = f_s(x_s; w_s), on a copy, as a layer may work in place
                if last:
                    labels = targets.tensor_split(count)[i]
                    y = loss_fn(y, labels) * len(labels) / len(targets)  # L = Σ_i (n_i / n) L_i
                else:
                    dist.send_object_list([y.shape, y.dtype], rank + 1)
                    dist.send(y.detach().contiguous(), rank + 1)
                held[i] = (x, y)
            elif kind == "B":
                x, y = held.pop(i)
                if last:
                    gradient = torch.ones_like(y)  # ∂L/∂y_s is 1 for a term of the loss
                else:
                    gradient = y.new_empty(y.shape)
                    dist.recv(gradient, rank + 1, backward_channel)  # ∂L/∂y_s = ∂L/∂x_(s+1)
                if y.requires_grad:
                    y.backward(gradient)  # ∂L/∂w_s += ∂L/∂y_s · ∂y_s/∂w_s, and ∂L/∂x_s likewise
                if not first:
                    assert x.grad is not None
                    sends.append(dist.isend(x.grad.contiguous(), rank - 1, backward_channel))
        for send in sends:
            send.wait()
        optimizer.step()  # the sum over micro-batches is the batch's gradient, so this is plain SGD


# ------------------------ The program, which needs common.py and fourways/ ------------------------


def make_parser() -> Parser:
    from fourways import flags  # imported here, so that this file alone needs only torch

    def balance(text: str) -> list[int] | str:
        return text if text == "size" else [int(count) for count in text.split(",")]

    parser, own = flags.make_parser("pipeline", __doc__)
    parser.set_defaults(micro_batches=4)
    own.add_argument("--schedule", **flags.one_of(SCHEDULES), default="1f1b", help="order of work")
    own.add_argument("--balance", type=balance, help="layers a stage, as 3,5; or size (default: by time)")
    own.add_argument(
        "--recompute", **flags.one_of(RECOMPUTE), default="never", help="repeat forwards, for memory"
    )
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
        balance = args.balance
        saved_balance = job.saved_layout.get("balance", [])
        if len(saved_balance) == stages and not isinstance(balance, list):
            balance = saved_balance  # a resumed run keeps its cuts
        with job.autocast():
            pipe = Pipeline(
                job.build_layers(stages),
                MicroBatches([job.sample(replicas=max(1, job.world_size // stages))]),
                micro_batches=args.micro_batches,
                schedule=args.schedule,
                balance=balance,
                recompute=args.recompute,
                device=job.device,
                max_grad_norm=args.clip_grad,
                stages=stages,
                deferred_batch_norm=args.deferred_batch_norm,
                timeout=timedelta(seconds=args.timeout),
                cast=job.cast,
            )
        optimizer = job.optimizer_class(job.param_groups(pipe.module), **job.optimizer_options)
        job.start(
            pipe.module,
            optimizer,
            engine=pipe,
            evaluate=lambda batch, score: pipe.evaluate(*inputs_and_targets(batch), score),
            stages=stages,
            layout={"balance": pipe.balance},
            header=pipe.describe(),
        )

        for batch in job.batches():
            with job.autocast():
                pipe.train_step(*inputs_and_targets(batch), job.counted_loss, optimizer)
            job.end_step()
        job.finish(balance=pipe.balance)


def inputs_and_targets(batch: list[Any]) -> tuple[MicroBatches, MicroBatches]:
    """The job has collated each micro-batch by itself. Its loss takes the targets with their sample count."""
    inputs = MicroBatches(micro_batch.inputs for micro_batch in batch)
    targets = MicroBatches(micro_batch.without_inputs() for micro_batch in batch)
    return inputs, targets


# -------------------------------- Schedules: what each stage computes --------------------------------

Action = tuple[str, int]  # "F", "B" or "G", and the number of a micro-batch
Schedule = Callable[[int, int, int], list[Action]]  # from a stage, the stages and the count of micro-batches


def gpipe(stage: int, stages: int, count: int) -> list[Action]:
    """All forwards, and then all backwards."""
    return [("F", i) for i in range(count)] + [("B", i) for i in range(count)]


def one_f_one_b(stage: int, stages: int, count: int) -> list[Action]:
    """Fill the pipeline with a forward for each later stage. Then alternate, and end with the last Bs."""
    warmup = min(stages - 1 - stage, count)
    actions = [("F", i) for i in range(warmup)]
    for i in range(count - warmup):
        actions += [("F", i + warmup), ("B", i)]
    return actions + [("B", i) for i in range(count - warmup, count)]


def zero_bubble(stage: int, stages: int, count: int) -> list[Action]:
    """1F1B, with the weight gradients put off by as many micro-batches as there are stages upstream."""
    if stage == 0:  # no stage waits for its B, which therefore stays whole
        return one_f_one_b(stage, stages, count)
    actions = []
    for kind, i in one_f_one_b(stage, stages, count):
        actions.append((kind, i))
        if kind == "B" and i >= stage:
            actions.append(("G", i - stage))
    return actions + [("G", i) for i in range(max(0, count - stage), count)]


def zero_bubble_h2(stage: int, stages: int, count: int) -> list[Action]:
    """ZB-H2: twice the warm-up, for less idle time. A stage holds up to 2 * stages - 1 micro-batches."""
    return zero_bubble(2 * stage, 2 * stages - 1, count)  # as if another stage lay between each two


def forward_only(stage: int, stages: int, count: int) -> list[Action]:
    return [("F", i) for i in range(count)]


SCHEDULES: dict[str, Schedule] = {
    "gpipe": gpipe,
    "1f1b": one_f_one_b,
    "zero-bubble": zero_bubble,
    "zero-bubble-h2": zero_bubble_h2,
}


# ------------------------------ The plan: a schedule with its messages ------------------------------

DIRECTION = {"F": 1, "B": -1}  # in which the result travels; G has none to send
RECEIVE_LEAD_TICKS = 3


class Task(NamedTuple):
    verb: str  # "compute", "send" or "receive"
    kind: str  # "F", "B" or "G"
    micro_batch: int


class TimedTask(NamedTuple):
    tick: int
    turn: int  # within the tick: 0 to compute, and then one for each sender
    task: Task


@functools.lru_cache
def plan(schedule: Schedule, stages: int, count: int, receive_early: bool) -> list[list[Task]]:
    """Each stage's actions, with its sends and receives put in.

    We play the schedule at one action a tick. In a tick every stage first computes, and then the results
    travel, in the order of their senders. Say that stage 0 computes F2 while stage 1 computes B1:

        stage 0:  compute F2, send F2, receive B1
        stage 1:  compute B1, receive F2, send B1

    All ranks thus post their messages in one order. So none can deadlock, even if a pending message blocks
    that rank's later ones, as under NCCL. Under gloo it blocks nothing, so there we `receive_early`.
    """
    queues = [deque(schedule(stage, stages, count)) for stage in range(stages)]
    if schedule is not forward_only:
        require_complete(queues, count)
    lead = RECEIVE_LEAD_TICKS if receive_early else 0
    timed: list[list[TimedTask]] = [[] for _ in range(stages)]
    arrived: set[tuple[int, str, int]] = set()  # a stage has got the input for this kind and micro-batch

    def can_start(stage: int, kind: str, i: int) -> bool:
        if kind == "G":
            return True
        sender = stage - DIRECTION[kind]
        return sender not in range(stages) or (stage, kind, i) in arrived

    tick = 0
    while any(queues):
        ready = [stage for stage, queue in enumerate(queues) if queue and can_start(stage, *queue[0])]
        if not ready:
            raise ValueError("the schedule deadlocks: every stage waits for another, so reorder its actions")
        for stage in ready:
            kind, i = queues[stage].popleft()
            timed[stage].append(TimedTask(tick, 0, Task("compute", kind, i)))
            if kind == "G":
                continue
            receiver = stage + DIRECTION[kind]
            if receiver in range(stages):
                timed[stage].append(TimedTask(tick, 1 + stage, Task("send", kind, i)))
                timed[receiver].append(TimedTask(tick - lead, 1 + stage, Task("receive", kind, i)))
                arrived.add((receiver, kind, i))
        tick += 1
    return [[each.task for each in sorted(tasks)] for tasks in timed]


# -------------------------------- Messages between neighbouring stages --------------------------------

Values = Any  # a tensor, or tensors and plain values inside tuples, lists, mappings and dataclasses
Timer = Callable[[str], AbstractContextManager[object]]

HEADER_BYTES = 1 << 10  # a header is padded to this length, and the rest of a longer one follows apart
SENDS_IN_FLIGHT = 2  # a further send waits for the oldest, as each keeps its tensors alive


class Groups(NamedTuple):
    """The process groups over which the stages talk."""

    cpu: dist.ProcessGroup | None  # for headers and Python values, which always go by gloo
    tensors: dist.ProcessGroup | None
    device: torch.device  # where a tensor must lie to be sent; gloo sends only from the CPU
    uses_gloo: bool  # for the tensors too


class Link:
    """The traffic with one neighbour: activations in one direction, and gradients in the other.

    A message is a header, which goes from host to host, and then the tensors that it describes. So
    shapes may differ each time, and learning them never waits for a device.
    """

    def __init__(self, groups: Groups, device: torch.device, peer: int, timer: Timer) -> None:
        self.groups = groups
        self.device = device
        self.peer = peer
        self.timer = timer
        self.bytes_sent = 0
        self.leaving: deque[list[dist.Work]] = deque()
        self.arriving: dict[int, Future[tuple[Values, list[dist.Work]]]] = {}

    def send(self, i: int, values: Values) -> None:
        """Start to send micro-batch i's values."""
        header = write_header(values)
        tensors = [tensor.to(self.groups.device).contiguous() for tensor in tensors_in(values)]
        works = self.post(dist.isend, header.tensor_split([HEADER_BYTES]), self.groups.cpu, i)
        works += self.post(dist.isend, tensors, self.groups.tensors, i)
        self.leaving.append(works)
        self.bytes_sent += sum(tensor.nbytes for tensor in tensors)
        self.finish_sends(keep=SENDS_IN_FLIGHT)

    def finish_sends(self, keep: int = 0) -> None:
        while len(self.leaving) > keep:
            with self.timer("wait"):
                wait_for(self.leaving.popleft())

    def start_receive(self, i: int) -> None:
        """Under gloo a thread waits for the header. NCCL needs the plan's order, so there this call waits."""
        if self.groups.uses_gloo:
            self.arriving[i] = in_background(lambda: self.receive(i))
        else:
            self.arriving[i] = Future()
            with self.timer("wait"):
                self.arriving[i].set_result(self.receive(i))

    def receive(self, i: int) -> tuple[Values, list[dist.Work]]:
        """Read the header, allocate what it describes, and start to receive into that."""

        def read(buffer: Tensor) -> None:
            wait_for(self.post(dist.irecv, [buffer], self.groups.cpu, i))

        values = allocate_from_header(read, self.groups.device)
        return values, self.post(dist.irecv, tensors_in(values), self.groups.tensors, i)

    def finish_receive(self, i: int) -> Values:
        with self.timer("wait"):
            values, works = self.arriving.pop(i).result()
            wait_for(works)
        return as_leaves(values, self.device)  # this rank's graph starts at them

    def post(self, call: Any, tensors: Sequence[Tensor], group: Any, i: int) -> list[dist.Work]:
        """gloo matches messages by their tags, and NCCL by their order. An empty one could hang gloo."""
        batch = [
            dist.P2POp(call, tensor.detach(), group=group, tag=i, group_peer=self.peer)
            for tensor in tensors
            if tensor.numel()
        ]
        return dist.batch_isend_irecv(batch) if batch else []


# ------------------------------- A stage's work, and its executor --------------------------------


@dataclasses.dataclass
class Stage:
    """This rank's layers during one batch, and what they hold of each micro-batch from its F to its B."""

    module: nn.Module
    device: torch.device
    timer: Timer
    loss: Callable[[int, Values], Any] | None  # of micro-batch i's outputs; only the last stage has one
    recomputed: Collection[int] = ()  # of these micro-batches it holds only the inputs, to save memory

    def __post_init__(self) -> None:
        self.inputs: dict[int, Values] = {}
        self.roots: dict[int, Values] = {}  # where backward starts: at the outputs, or at the loss
        self.replays: dict[int, Replay] = {}  # what can repeat each forward whose graph was dropped
        self.failed_replays: Tensor | int = 0  # those that gave other outputs the second time
        self.postponed: dict[int, deque[Callable[[], None]]] = {}  # the work that B has left for G

    def run_layers(self, inputs: Values) -> Values:
        return self.module(map_nested(Tensor.clone, inputs))  # on a copy, as a layer may work in place

    def forward(self, i: int, inputs: Values) -> Values:
        """F: run micro-batch i through the layers, and return what the next stage needs."""
        with self.timer("F"):
            if i in self.recomputed:
                self.replays[i] = Replay(lambda: self.run_layers(inputs), self.module, self.device)
                outputs = self.replays[i].first_run()
            else:
                outputs = self.run_layers(inputs)
                self.hold(i, outputs)
        if torch.is_grad_enabled():
            self.inputs[i] = inputs
        return None if self.loss else outputs

    def hold(self, i: int, outputs: Values) -> None:
        roots = self.loss(i, outputs) if self.loss else outputs
        if torch.is_grad_enabled():
            self.roots[i] = roots

    def recompute(self, i: int) -> None:
        """If forward dropped its graph, run it again, just as it ran then."""
        if i in self.recomputed:
            with self.timer("F"):
                outputs, differs = self.replays.pop(i).second_run()
                self.failed_replays = self.failed_replays + differs
                self.hold(i, outputs)

    def backward(self, i: int, grads: list[Tensor | None] | None, split: bool) -> list[Tensor | None]:
        """B: carry the gradients of micro-batch i's outputs back, and return those of its inputs."""
        outputs = tensors_in(self.roots.pop(i))
        if grads is None:  # the last stage starts from the loss
            grads = [torch.ones_like(outputs[0])]
        roots = []
        root_grads = []
        for output, grad in zip(outputs, grads, strict=True):
            if output.requires_grad and grad is not None:
                roots.append(output)
                root_grads.append(grad)
        with self.timer("B"), no_autocast(self.device):
            if split:
                self.postponed[i] = backward_for_inputs(roots, root_grads)
            else:
                torch.autograd.backward(roots, root_grads)
        return [tensor.grad if tensor.is_leaf else None for tensor in tensors_in(self.inputs.pop(i))]

    def weight_gradients(self, i: int) -> None:
        """G: compute what a split B has left out."""
        calls = self.postponed.pop(i)
        with self.timer("G"), no_autocast(self.device):
            while calls:
                calls.popleft()()  # which frees that call's tensors


def execute(
    tasks: list[Task], stage: Stage, inputs: list[Values], upstream: Link | None, downstream: Link | None
) -> None:
    """Carry out one stage's plan. The first stage has `inputs` in place of an `upstream` link."""
    split = {task.micro_batch for task in tasks if task.kind == "G"}
    results = {}  # of each computation, until it is sent
    for verb, kind, i in tasks:
        match verb, kind:
            case "receive", "F" if upstream:
                upstream.start_receive(i)
            case "compute", "F" if upstream:
                results[i] = stage.forward(i, upstream.finish_receive(i))
            case "compute", "F":
                results[i] = stage.forward(i, move(inputs[i], stage.device))
            case "send", "F" if downstream:
                downstream.send(i, results.pop(i))

            case "receive", "B" if downstream:
                downstream.start_receive(i)
            case "compute", "B" if downstream:
                stage.recompute(i)  # while the gradient is still on its way
                results[i] = stage.backward(i, downstream.finish_receive(i), split=i in split)
            case "compute", "B":
                stage.recompute(i)
                results[i] = stage.backward(i, None, split=i in split)
            case "send", "B" if upstream:
                upstream.send(i, results.pop(i))

            case "compute", "G":
                stage.weight_gradients(i)
    for link in downstream, upstream:
        if link:
            link.finish_sends()


# ------------------------------------------ The class -------------------------------------------

LossFunction = Callable[[Values, Values], Tensor | tuple[Tensor, Tensor | float]]  # a mean, or (mean, count)
RECOMPUTE = ["never", "always", "except-last"]


class Pipeline:
    """This rank's stage of `layers`. Every rank makes each call. It is `plain_loop` with these changes:

    1. A stage computes on while its messages travel, and zero-bubble puts off the weight gradients.
    2. The cuts even out the stages' measured time. `balance` may instead be "size", to even out memory,
       or the number of layers in each stage.
    3. Less memory: `recompute` keeps only a stage's input, and a layer on the meta device is built only
       where it is needed. `cast` may change each layer before it moves. Drop your own reference to `layers`.
    4. A weight may have copies: on stages that share it, and on the replicas that consecutive ranks form
       when `stages` is below the world size. Each replica takes its own batch.

    Training matches one process on the whole batch if the loss is a sum over samples or tokens divided by
    their count, the layers treat each sample on its own, and the optimizer treats each tensor on its own.
    What couples samples (BatchNorm, a contrastive loss) or changes in forward (spectral norm) sees only
    one micro-batch, as under any gradient accumulation.

    `train_step` multiplies the loss by the attribute `loss_scale`, divides the gradients by it again, and
    clips them to `max_grad_norm` by one norm over all stages. With clipping on, `grad_norm` is the norm
    before clipping. If a gradient is not finite, it changes nothing and sets `step_skipped`. `loss_scale`
    never changes by itself, so lower it then, on every rank.
    """

    module: nn.Module  # this rank's layers; the constructor, which cuts them out, is further down
    grad_norm: float | None

    # One step, in running order.

    def train_step(
        self,
        inputs: Values,
        targets: Values,
        loss_fn: LossFunction,
        optimizer: Optimizer | Sequence[Optimizer],
    ) -> Tensor:
        """Train on one batch, and return its mean loss on every rank.

        `optimizer`, or a list of them, has this stage's weights. To edit the gradients, give it a step
        pre-hook. Only the first stage needs `inputs`, and only the last `targets`: the others may pass None.
        A tensor, an array or a list that is as long as the batch is split, and any other goes whole to each
        micro-batch. To split a batch yourself, pass `MicroBatches`. `loss_fn` returns one of torch's mean
        losses, any other mean over samples, or `(mean, count)`. Any trainable tensor of its own must be an
        `nn.Parameter`.
        """
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        batch = self._split(inputs, targets, optimizers)
        self._steps += 1
        self._clear_gradients()
        buffers = copy_buffers(self.module)

        # The micro-batches' losses are weighted so that their gradients add up to the batch's.
        loss = WeightedLoss(loss_fn, batch, self.device, self.loss_scale, self._is_test_step())
        recomputed = choose_recomputed(self.recompute, batch.number)
        stage = Stage(self.module, self.device, self.timer, loss if self.last else None, recomputed)
        with (
            torch.enable_grad(),
            defer_statistics(self.module) if self.deferred_batch_norm else nullcontext(),
        ):
            self._run(SCHEDULES[self.schedule], stage, batch)
        torch.clear_autocast_cache()  # its copies of the weights are about to be stale

        with no_autocast(self.device):
            totals = self._sum_over_ranks(stage, loss, targets, optimizers)
            mean_loss = self._finish_gradients(totals)
            if self.step_skipped:
                self._clear_gradients()
                restore_buffers(buffers)
            else:
                for each in optimizers:
                    each.step()
        for each in optimizers:
            each.zero_grad()
        return mean_loss

    def _run(self, schedule: Schedule, stage: Stage, batch: SplitBatch) -> None:
        tasks = plan(schedule, self.stages, batch.number, self._groups.uses_gloo)[self.stage]
        upstream = None if self.first else Link(self._groups, self.device, self.rank - 1, self.timer)
        downstream = None if self.last else Link(self._groups, self.device, self.rank + 1, self.timer)
        execute(tasks, stage, batch.inputs, upstream, downstream)
        self.bytes_sent += sum(link.bytes_sent for link in (upstream, downstream) if link)

    @torch.no_grad()
    def _finish_gradients(self, totals: Sums) -> Tensor:
        """Make the gradients those of the batch's mean loss, unscaled and clipped, and return that loss."""
        share = totals.share or 1  # the sum of the losses' weights, which is 0 if the batch is all padding
        scale = 1 / (share * self.loss_scale)
        norm = math.sqrt(totals.squared_norm) * scale
        if self.max_grad_norm is not None:
            self.grad_norm = norm
        self.step_skipped = not math.isfinite(norm + totals.loss_squared_norm)
        if not self.step_skipped:
            scale_gradients(self._params, scale * clip_factor(norm, self.max_grad_norm))
            scale_gradients(self._loss_params, scale)  # the loss's own parameters are not clipped
        return torch.full((), totals.loss / share, device=self.device)

    # ==============================================================================================
    # That was an ordinary step, and you can stop reading here. The rest of the file is optional:
    # the step's bookkeeping, the other calls, setting up, and appendices that can each be read alone.
    # ==============================================================================================

    def _split(self, inputs: Values, targets: Values, optimizers: list[Any]) -> SplitBatch:
        """Agree on the batch with the other ranks, and cut it up. Without optimizers, it is to evaluate."""
        training = bool(optimizers)
        settings = (training, self.schedule, self.micro_batches, float(self.loss_scale), self.balance)
        own = BatchInfo(
            settings=zlib.crc32(repr(settings).encode()),
            inputs=size_of(inputs),
            targets=size_of(targets),
            labels=count_entries(targets) if self.last else 0,
            rate=float(optimizers[0].param_groups[0]["lr"] or 0) if training else 0.0,
        )
        with self.timer("wait"):
            everyone = gather_batch_info(own, self._groups.cpu)
        check_batch(everyone, self.stages, self.micro_batches, training, self._time_first)
        if training:
            rates = [info.rate for info in everyone]
            key = id(optimizers[0])
            self._first_rates[key] = check_rates(self._first_rates.get(key, rates), rates)

        rows, number = everyone[self.replica * self.stages].inputs
        sizes = split_sizes(rows, self.micro_batches)
        if number:  # they came as `MicroBatches`
            sizes = [count_rows(each) for each in targets] if self.last and targets is not None else []
            counted = [info.targets.rows for info in everyone[self.stages - 1 :: self.stages]]
        else:
            counted = [info.inputs.rows for info in everyone[:: self.stages]]
        return SplitBatch(
            number=number or len(sizes),
            inputs=self._input_splitter.split(inputs, sizes) if self.first else [],
            targets=self._target_splitter.split(targets, sizes) if self.last else [],
            sizes=sizes,
            all_rows=sum(counted),
            all_labels=sum(info.labels for info in everyone) or 1,
        )

    def _is_test_step(self) -> bool:
        """Costly checks run in steps 1, 2, 4, 8 and so on."""
        return self._steps.bit_count() == 1

    def _clear_gradients(self) -> None:
        for param in *self._params, *self._loss_params, *self._foreign.values():
            param.grad = None

    @torch.no_grad()
    def _sum_over_ranks(
        self, stage: Stage, loss: WeightedLoss, targets: Values, optimizers: list[Any]
    ) -> Sums:
        """Add up the copies' gradients. Then one all-reduce gives the loss, the norm and any faults."""
        known = {id(param) for param in (*self._params, *self._loss_params, *self._foreign.values())}
        modules = list(self.module.modules())
        added = [param for param in params_of(modules) if id(param) not in known]
        self._loss_params += [param for param in loss.params if id(param) not in known]
        known |= {id(param) for param in loss.params}
        for each in optimizers:
            added += [param for param in params_in(each.param_groups) if id(param) not in known]

        square: Tensor | float = 0.0
        drift: Tensor | float = 0.0
        for holders, params in self._copies.items():
            drift += self._sum_copies(params, holders)
            square += squared_norm(params) / holders.ranks  # as each holder adds it to the sum
        drift += self._sum_copies(self._loss_params, self._replicas)
        own = Sums(
            loss=loss.total,
            share=loss.share,
            squared_norm=square,
            loss_squared_norm=squared_norm(self._loss_params),
            drift=drift,
            foreign_gradients=len(gradients_of(self._foreign.values())),
            added_weights=len(gradients_of(added)),
            kept_numbers=0 if self.last else count_kept_numbers(modules, thoroughly=self._is_test_step()),
            failed_replays=stage.failed_replays if self._is_test_step() else 0,
        )
        with self.timer("wait"):  # in an ordinary step under NCCL, the only wait for the device
            numbers, checksums = all_reduce_numbers(
                [*own, *loss.evidence], checksum_of(targets), self._groups, self.device
            )
        totals = Sums(*numbers[: len(own)])
        check_step(totals, Evidence(*numbers[len(own) :]), checksums, self.stages)
        return totals

    def _sum_copies(self, params: list[nn.Parameter], holders: Holders) -> Tensor | float:
        """Return whether the copies have drifted apart, as a number."""
        params = [param for param in params if param.requires_grad]
        if holders.ranks == 1 or not params:
            return 0.0
        drift, size = sum_copies(params, holders, self._groups.device, self.timer)
        self.bytes_sent += 2 * size * (holders.ranks - 1) / holders.ranks
        return (drift > DRIFT).double()

    # The other calls.

    @torch.no_grad()
    def evaluate(self, inputs: Values, targets: Values, function: Callable[[Values, Values], Any]) -> None:
        """In eval mode, call `function(outputs, targets)` on the last stage for each micro-batch."""
        batch = self._split(inputs, targets, optimizers=[])

        def score(i: int, outputs: Values) -> None:
            function(outputs, None if targets is None else move(batch.targets[i], self.device))

        stage = Stage(self.module, self.device, self.timer, score if self.last else None)
        with in_eval_mode(self.module):
            self._run(forward_only, stage, batch)

    @torch.no_grad()
    def predict(self, inputs: Values) -> Values:
        """The model's outputs in eval mode on the last stage, and None on the others."""
        batch = self._split(inputs, None, optimizers=[])
        pieces: list[Values] = []
        stage = Stage(self.module, self.device, self.timer, None)
        if self.last:
            stage.loss = lambda i, outputs: pieces.append(outputs)
        with in_eval_mode(self.module):
            self._run(forward_only, stage, batch)
        unjoinable = torch.tensor([len(pieces) > 1 and not have_rows(pieces, batch.sizes)], device=CPU).int()
        dist.all_reduce(unjoinable, group=self._groups.cpu)  # so that every rank raises
        if unjoinable:
            raise ValueError(NOT_ROWS)
        if not self.last:
            return None
        return pieces[0] if len(pieces) == 1 else join_rows(pieces)

    def parameters(self) -> list[nn.Parameter]:
        """This stage's parameters, or a placeholder, as an optimizer refuses an empty list."""
        return list(self.module.parameters()) or [nn.Parameter(torch.zeros(1, device=self.device))]

    def describe(self) -> list[str]:
        return [f"layers in each stage: {self.balance}"]

    # Setting up.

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
        cast: Callable[[nn.Module], object] | None = None,  # it changes a layer's dtypes in place
    ) -> None:
        self.micro_batches = micro_batches
        self.schedule = schedule
        self.recompute = recompute
        self.max_grad_norm = max_grad_norm
        self.deferred_batch_norm = deferred_batch_norm
        self.loss_scale = 1.0
        self.step_skipped = False
        self.grad_norm = None
        self.bytes_sent = 0.0
        # Each wait runs inside `timer("wait")`, and each action inside `timer("F")` and so on.
        self.timer: Timer = nullcontext

        self.group = group
        self.rank = dist.get_rank(group)
        world_size = dist.get_world_size(group)
        self.stages = stages or world_size
        check_arguments(layers, schedule, recompute, micro_batches, self.stages, world_size)
        self.replicas = world_size // self.stages
        self.replica, self.stage = divmod(self.rank, self.stages)
        self.first = self.stage == 0
        self.last = self.stage == self.stages - 1
        self.device = default_device(layers, group) if device is None else torch.device(device)
        self._groups = make_groups(group, self.device, timeout)

        self._input_splitter = Splitter()
        self._target_splitter = Splitter()
        self._time_first = self._broadcast(
            find_time_first(layers, sample, self.device) if self.rank == 0 else ""
        )
        sizes = split_sizes(count_rows(sample) or 1, micro_batches)
        micro_batch = self._input_splitter.split(sample, sizes)[0]
        if balance is None or balance == "size":
            balance = self._find_balance(layers, micro_batch, by_size=balance == "size")
        self.balance = check_balance(balance, self.stages, len(layers))
        stage_modules = cut_stages(layers, self.balance, micro_batch)
        self._shapes = shapes_of(layers)  # of the whole model, to check a state that is loaded
        self.module = stage_modules[self.stage]
        materialize(stage_modules[self.stage], self.device, sum(self.balance[: self.stage]), cast)

        self._params = list(self.module.parameters())
        self._loss_params: list[nn.Parameter] = []  # the loss's own, such as a learnt temperature
        self._copies, self._replicas = find_copies(stage_modules, group, self._groups, timeout)
        # The other stages' weights, to catch a gradient that lands on one here. Weak, so that they are freed.
        self._foreign = weakref.WeakValueDictionary(enumerate(set(layers.parameters()) - set(self._params)))
        self._steps = 0  # the calls of `train_step`
        self._first_rates: dict[int, list[float]] = {}  # of every rank, by the optimizer's id

    def _find_balance(self, layers: nn.Sequential, sample: Values, by_size: bool) -> list[int]:
        """Rank 0 measures each layer, and all ranks cut where the costliest stage is cheapest."""
        if self.stages == 1:
            return [len(layers)]
        passes = 1 if by_size else 3  # a time is noisy, so we take the best of three
        costs = self._broadcast(lowest_costs(layers, sample, self.device, passes) if self.rank == 0 else None)
        if not by_size:
            return partition([[cost.seconds for cost in costs]] * self.stages)
        sizes = []
        for stage in range(self.stages):
            actions = SCHEDULES[self.schedule](stage, self.stages, self.micro_batches)
            held = most_held(actions) if self.recompute == "never" else 1
            # A weight also has a gradient and, mostly, a momentum.
            sizes.append([3.0 * cost.weight_bytes + held * cost.activation_bytes for cost in costs])
        return partition(sizes)

    # Saving and loading. Both go a tensor at a time, so that no device holds the whole model.

    def gather_state_dict(self) -> dict[str, Tensor]:
        """The first replica's whole state on rank 0's CPU, and {} on the other ranks."""
        own = self.module.state_dict()
        whole = {}
        for stage in range(self.stages):
            for key in self._broadcast(list(own), source=stage):
                value = self._broadcast(own.get(key), source=stage)
                if self.rank == 0:
                    whole[key] = value
        return whole

    def load_state_dict(self, weights: dict[str, Tensor]) -> None:
        """Load the whole model's state, as rank 0 passes it."""
        if self.rank != 0:
            weights = {}
        given = self._broadcast({key: getattr(value, "shape", None) for key, value in weights.items()})
        for key in self._shapes | given:
            if key not in given or key not in self._shapes or self._shapes[key] not in (None, given[key]):
                raise ValueError(f"the state is another model's: they differ in {key}")
        own = self.module.state_dict(keep_vars=True)
        modules = dict(self.module.named_modules(remove_duplicate=False))
        for key in self._shapes:
            value = self._broadcast(weights.get(key))
            if key in own and key.endswith("_extra_state"):
                modules[key.rpartition(".")[0]].set_extra_state(value)
            elif key in own:
                overwrite(own[key], value)

    def _broadcast(self, value: Any, source: int = 0) -> Any:
        """A copy of the source rank's value, on the CPU."""
        on_cpu = map_nested(lambda tensor: tensor.to("cpu", copy=True), value)
        return broadcast_object(on_cpu, source, CPU, self._groups.cpu)


# ----------------------------------- Appendix: a message's header -----------------------------------

LENGTH_BYTES = 8  # a header begins with its own length


class Layout(NamedTuple):
    """What a receiver must know to allocate a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class HeaderPickler(pickle.Pickler):
    def persistent_id(self, value: object) -> None:
        if isinstance(value, Tensor):  # `map_nested` has missed it, so its gradient would be lost
            raise ValueError("tensors must cross a cut in tuples, lists, mappings or dataclasses")


def write_header(values: Values) -> Tensor:
    """The bytes of the values, with a `Layout` in place of each tensor."""
    layouts = map_nested(lambda tensor: Layout(tensor.shape, tensor.dtype, tensor.requires_grad), values)
    file = io.BytesIO()
    HeaderPickler(file).dump(layouts)
    length = LENGTH_BYTES + file.tell()
    data = length.to_bytes(LENGTH_BYTES, "big") + file.getvalue()
    return torch.frombuffer(bytearray(data.ljust(HEADER_BYTES)), dtype=torch.uint8)


def allocate_from_header(read: Callable[[Tensor], None], device: torch.device) -> Values:
    """The values that a header describes, with empty tensors. `read` fills a buffer with its next bytes.

    Each buffer is exactly as long as what was sent, because on macOS gloo waits for ever for it to fill.
    """

    def read_bytes(count: int) -> bytearray:
        data = bytearray(count)
        read(torch.frombuffer(data, dtype=torch.uint8))
        return data

    def allocate(layout: Layout) -> Tensor:
        return torch.empty(
            layout.shape, dtype=layout.dtype, device=device, requires_grad=layout.requires_grad
        )

    header = read_bytes(HEADER_BYTES)
    length = int.from_bytes(header[:LENGTH_BYTES], "big")
    if length > HEADER_BYTES:
        header = header + read_bytes(length - HEADER_BYTES)
    return map_nested(allocate, pickle.loads(header[LENGTH_BYTES:]), Layout)


def as_leaves(values: Values, device: torch.device) -> Values:
    """The values on the device, with no graph behind their tensors."""
    values = map_nested(lambda _: device, values, torch.device)  # a traced model may pass `x.device` on
    return map_nested(lambda tensor: tensor.detach().to(device).requires_grad_(tensor.requires_grad), values)


def wait_for(works: list[dist.Work]) -> None:
    for work in works:
        work.wait()


def in_background(function: Callable[[], Any]) -> Future[Any]:
    """Call the function in a new thread. Unlike a pool's thread, it lets a rank that has failed exit."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


# ----------------------------------- Appendix: splitting a batch ------------------------------------


class MicroBatches(list[Values]):
    """Inputs or targets that you have split already, as a list with an item for each micro-batch.

    Nothing in them needs a row for each sample, so they may be packed, or have time as their first dimension.
    """


class SplitBatch(NamedTuple):
    number: int  # of micro-batches
    inputs: list[Values]  # on the first stage
    targets: list[Values]  # on the last stage
    sizes: list[int]  # the rows of each, as far as this stage needs to know
    all_rows: int  # of all replicas' batches together
    all_labels: int  # the entries of those batches' targets


class Size(NamedTuple):
    rows: int
    pieces: int  # if it is `MicroBatches`, and else 0


class BatchInfo(NamedTuple):
    """What each rank tells the others before a batch."""

    settings: int  # a checksum
    inputs: Size
    targets: Size
    labels: int
    rate: float  # the learning rate


def size_of(values: Values) -> Size:
    if isinstance(values, MicroBatches):
        return Size(sum(count_rows(piece) for piece in values), len(values))
    return Size(count_rows(values), 0)


def count_entries(targets: Values) -> int:
    """Of the first tensor, or of each micro-batch's first."""
    if isinstance(targets, MicroBatches):
        return sum(count_entries(piece) for piece in targets)
    tensors = tensors_in(targets)
    return tensors[0].numel() if tensors else 0


def gather_batch_info(own: BatchInfo, group: dist.ProcessGroup | None) -> list[BatchInfo]:
    numbers = [own.rate, own.settings, own.labels, *own.inputs, *own.targets]
    row = torch.tensor(numbers, dtype=torch.float64, device=CPU)
    rows = [torch.empty_like(row) for _ in range(dist.get_world_size(group))]
    dist.all_gather(rows, row, group=group)
    everyone = []
    for rate, *whole_numbers in torch.stack(rows).tolist():
        settings, labels, *sizes = [int(number) for number in whole_numbers]
        everyone.append(BatchInfo(settings, Size(*sizes[:2]), Size(*sizes[2:]), labels, rate))
    return everyone


class Splitter:
    """Cuts batches by rows. A column that once had no row for each sample goes whole to each micro-batch."""

    def __init__(self) -> None:
        self.unbatched_forms: dict[int, Any] = {}  # by the column's number in the batch

    def split(self, batch: Values, sizes: list[int]) -> list[Values]:
        if isinstance(batch, MicroBatches):
            return list(batch)
        unbatched = set()
        for number, column in enumerate(columns_in(batch, sum(sizes))):
            form = getattr(column, "shape", length_of(column))
            if length_of(column) != sum(sizes):
                self.unbatched_forms[number] = form
            if form == self.unbatched_forms.get(number):  # even if this batch is just as long
                unbatched.add(number)
        return split_rows(batch, sizes, unbatched)


def have_rows(pieces: list[Values], sizes: list[int]) -> bool:
    """Whether these outputs have a row for each sample in each tensor, and nothing else for each sample."""
    if len(pieces) != len(sizes):
        return False
    for piece, rows in zip(pieces, sizes, strict=True):
        for column in columns_in(piece, rows):
            if isinstance(column, Tensor) and length_of(column) not in (None, rows):
                return False
            if not isinstance(column, Tensor) and length_of(column) == rows:
                return False
    return True


def find_time_first(layers: nn.Sequential, sample: Values, device: torch.device) -> str:
    """The name of a layer that takes time as its first dimension, and gets the rows of `sample` as that."""
    rows = count_rows(sample)
    if isinstance(sample, MicroBatches) or rows < 2 or not any(map(takes_time_first, layers.modules())):
        return ""
    with fork_rng(device):
        with_one = shapes_at_sequence_layers(layers, split_rows(sample, [1, rows - 1])[0], device)
        with_two = shapes_at_sequence_layers(layers, split_rows(sample, [2, rows - 2])[0], device)
    for (name, one), (_, two) in zip(with_one, with_two, strict=False):
        if len(one) == 3 and (one[0], two[0]) == (1, 2) and one[1] == two[1]:
            return name
    return ""


def takes_time_first(module: nn.Module) -> bool:
    return getattr(module, "batch_first", None) is False


@torch.no_grad()
def shapes_at_sequence_layers(
    layers: nn.Sequential, values: Values, device: torch.device
) -> list[tuple[str, torch.Size]]:
    """The name of each layer that takes time first, and the shape that it gets, in the order of the calls."""
    seen = []

    def note(module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor):
            seen.append((type(module).__name__, args[0].shape))

    with suppress(Exception):  # the model need not take so few rows, and then we know no more
        for original in layers:
            layer = trial_copy(original, device).eval()
            for module in layer.modules():
                if takes_time_first(module):
                    module.register_forward_pre_hook(note)
            values = layer(map_nested(Tensor.clone, move(values, device)))
    return seen


# ------------------------------------ Appendix: the loss's count ------------------------------------


class WeightedLoss:
    """Weights each micro-batch's mean loss by its share of the batch, and keeps the sums of one step.

    The share is the count that the mean divides by, over the batch's number of labels. The step later
    divides by the sum of the shares, so the number of labels cancels. It only keeps the gradients near
    their final size.
    """

    def __init__(
        self, loss_fn: LossFunction, batch: SplitBatch, device: torch.device, loss_scale: float, test: bool
    ) -> None:
        """With `test`, a count that is not certain is tested on each micro-batch's halves."""
        self.loss_fn = loss_fn
        self.batch = batch
        self.device = device
        self.loss_scale = loss_scale
        self.halves = HalvesTest() if test else None
        self.total: Tensor | float = 0.0  # of the losses, each times its share
        self.share: Tensor | float = 0.0
        self.evidence = Evidence()
        self.params: dict[nn.Parameter, None] = {}  # that the loss has used, in their order

    def __call__(self, i: int, outputs: Values) -> Tensor:
        """What to call `backward` on for micro-batch i."""
        mean, count = self.mean_and_count(i, outputs)
        share = torch.as_tensor(count, dtype=torch.float64).detach() / self.batch.all_labels
        weighted = zero_if_empty(mean, share, outputs) * share
        self.total = self.total + weighted.detach()
        self.share = self.share + share
        return weighted * self.loss_scale

    def mean_and_count(self, i: int, outputs: Values) -> tuple[Tensor, Tensor | float]:
        batch = self.batch
        rows = batch.sizes[i]
        targets = move(batch.targets[i], self.device)
        result, watch = watch_loss(self.loss_fn, outputs, targets)
        self.params |= watch.params
        mean, count, evidence, is_certain = watch.counted(result, rows)
        can_halve = rows < batch.all_rows and count_rows(targets) == rows
        if (
            self.halves
            and can_halve
            and not is_certain
            and not self.halves.passes(self.loss_fn, outputs, targets)
        ):
            evidence = evidence._replace(failed_tests=1)
        self.evidence = self.evidence.plus(evidence)
        return mean, rows * batch.all_labels / batch.all_rows if count is None else count


# A loss's count is what it divides by. There is one rule for it:
#
# 1. A loss that returns `(mean, count)` is taken at its word.
# 2. One of torch's own means has a known count, also when it is multiplied or divided by a constant. So has a
#    sum of such terms, if their counts keep one proportion.
# 3. Any other loss is a mean over samples. Any of torch's means that it uses must then count samples too.
#
# Whether a factor is constant, or a proportion is kept, shows only when micro-batches are compared. So each
# gives `Evidence`, which is added up over the whole batch.


class Evidence(NamedTuple):
    """The sums from which we can tell whether two numbers were each the same in all micro-batches."""

    micro_batches: Any = 0
    per_row: Any = 0  # a number that stays the same if the loss follows rule 3
    per_row_squared: Any = 0
    per_count: Any = 0  # a number that stays the same if it follows rule 1 or 2
    per_count_squared: Any = 0
    failed_tests: Any = 0  # of the loss on a micro-batch's halves, which see what torch's means cannot

    def plus(self, other: Evidence) -> Evidence:
        return Evidence(*[own + theirs for own, theirs in zip(self, other, strict=True)])

    def is_sound(self) -> bool:
        def has_no_variance(total: float, squares: float) -> bool:
            return self.micro_batches * squares - total**2 <= 1e-12 * total**2

        follows_rows = has_no_variance(self.per_row, self.per_row_squared)
        follows_count = has_no_variance(self.per_count, self.per_count_squared)
        return (follows_rows or follows_count) and not self.failed_tests


class Counted(NamedTuple):
    mean: Tensor
    divisor: Any  # the count, or None under rule 3
    evidence: Evidence
    is_certain: bool  # whether the count was given, or the loss is just one of torch's means


def given_count(mean: Tensor, count: Any) -> Counted:
    return Counted(mean, count, Evidence(1, per_count=1, per_count_squared=1), is_certain=True)


class Term(NamedTuple):
    """A call of one of torch's own mean losses, and what its result has been multiplied by."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    factor: Any = None

    def times(self, factor: Any) -> Term:
        if isinstance(factor, Tensor):
            factor = factor.detach().reshape(()).double()
        return self._replace(factor=factor if self.factor is None else self.factor * factor)

    @torch.no_grad()
    def divisor(self) -> Tensor | int:
        """The number that the mean divides by."""
        weight = self.kwargs.get("weight")
        targets = self.args[-1]
        if "ignore_index" in self.kwargs and not targets.is_floating_point():  # cross-entropy and its kin
            return count_labels(targets, weight, self.kwargs["ignore_index"])
        if weight is not None and self.function in (nn.functional.l1_loss, nn.functional.mse_loss):
            return weight.sum()
        if self.kwargs["reduction"] == "batchmean":
            return len(self.args[0])
        return self.function(*self.args, **self.kwargs | {"reduction": "none"}).numel()


def count_labels(labels: Tensor, weight: Tensor | None = None, ignore_index: int | None = None) -> Tensor:
    """What cross-entropy divides by: the labels that are not padding, each with its class's `weight`."""
    kept = labels != (-100 if ignore_index is None else ignore_index)
    if weight is None:
        return kept.sum()
    weights = weight.to(labels.device, non_blocking=True)[labels.long().where(kept, 0)]
    return weights.where(kept, 0).sum()


class Derived(NamedTuple):
    """A tensor that was computed from torch's means."""

    tensor: Tensor  # it is kept, so that its id is not used again
    terms: list[Term]
    is_sum: bool  # whether it is just the sum of the terms


class WatchLoss(torch.overrides.TorchFunctionMode):
    """Within this, it follows torch's own mean losses through all that is computed from them."""

    def __init__(self) -> None:
        super().__init__()
        self.derived: dict[int, Derived] = {}  # by the tensor's id
        self.params: dict[nn.Parameter, None] = {}  # that were used, in their order

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.l1_loss and "weight" not in kwargs:
            # torch leaves this argument out when it calls a mode, so we read it from the frame of `l1_loss`.
            kwargs["weight"] = sys._getframe(2).f_locals.get("weight")
        result = func(*args, **kwargs)
        self.note(func, args, kwargs, result)
        return result

    def note(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        tensors = tensors_in((args, kwargs))
        self.params |= {tensor: None for tensor in tensors if isinstance(tensor, nn.Parameter)}
        sources = [self.derived[id(tensor)] for tensor in tensors if id(tensor) in self.derived]
        if is_torch_mean(kwargs):
            self.derived[id(result)] = Derived(result, [Term(func, args, kwargs)], is_sum=True)
        elif sources:
            terms = self.sum_of_terms(func.__name__.strip("_"), args, kwargs)
            is_sum = terms is not None and all(source.is_sum for source in sources)
            if terms is None:
                terms = [term for source in sources for term in source.terms]
            for tensor in tensors_in(args[0] if func is Tensor.__setitem__ else result):
                self.derived[id(tensor)] = Derived(tensor, terms, is_sum and tensor.numel() == 1)

    def sum_of_terms(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Term] | None:
        """The terms of an operation's result, if that is a sum of means times factors."""
        if not args or "alpha" in kwargs or kwargs.get("rounding_mode"):
            return None
        left = self.terms_of(args[0])
        if left and name in ("to", "float", "double", "clone", "squeeze", "view", "reshape", "mean", "sum"):
            return left
        if left and name == "neg":
            return [term.times(-1) for term in left]
        if len(args) != 2 or any(tensor.numel() != 1 for tensor in tensors_in(args)):
            return None
        right = self.terms_of(args[1])
        if name in ("mul", "rmul", "imul") and not (left and right):
            factor = args[1] if left else args[0]
            return [term.times(factor) for term in left + right]
        if name in ("div", "truediv", "itruediv") and not right:
            return [term.times(torch.as_tensor(args[1], dtype=torch.float64).reciprocal()) for term in left]
        adds_only_means = bool(left and right) or isinstance(args[1], int | float)
        if name in ("add", "radd", "iadd") and adds_only_means:
            return left + right
        if name in ("sub", "isub") and adds_only_means:
            return left + [term.times(-1) for term in right]
        return None

    def terms_of(self, value: Any) -> list[Term]:
        return self.derived[id(value)].terms if id(value) in self.derived else []

    def counted(self, result: Any, rows: int) -> Counted:
        """Apply the rule to what a loss function has returned for this many samples."""
        if isinstance(result, tuple | list):
            return given_count(*result)
        _, terms, is_sum = self.derived.get(id(result), Derived(result, [], is_sum=False))
        counts = [torch.as_tensor(term.divisor(), dtype=torch.float64) for term in terms]
        if is_sum and len(terms) == 1 and terms[0].factor is None:
            return given_count(result, counts[0])

        # Each number mixes what must stay the same, with irrational weights, so that changes do not cancel.
        weights = [math.pi ** (1 / (number + 1)) for number in range(len(terms))]
        per_row = 1 + sum(weight * count / rows for weight, count in zip(weights, counts, strict=True))
        if not is_sum:
            evidence = Evidence(1, -per_row, per_row**2, -per_row, per_row**2)
            return Counted(result, None, evidence, is_certain=False)
        per_count: Any = 1
        for weight, term, count in zip(weights, terms, counts, strict=True):
            proportion = torch.where(count == counts[0], 1, count / counts[0])  # both may be 0
            factor = 1 if term.factor is None else term.factor
            per_count = per_count + weight * (proportion + math.e * factor)
        return Counted(result, counts[0], Evidence(1, per_row, per_row**2, per_count, per_count**2), False)


def is_torch_mean(kwargs: dict[str, Any]) -> bool:
    """`size_average` and `reduce` are older spellings, which override `reduction`."""
    is_overridden = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
    return kwargs.get("reduction") in ("mean", "batchmean") and not is_overridden


def watch_loss(loss_fn: Callable[..., Any], outputs: Any, targets: Any) -> tuple[Any, WatchLoss]:
    """The function's result, and what was seen of it. Compiled code would hide that, so it runs eagerly."""
    with torch.compiler.set_stance("force_eager"), WatchLoss() as watch:
        return loss_fn(outputs, targets), watch


class HalvesTest:
    """Tests a count that is not certain, by calling the loss again on the halves of a micro-batch."""

    def __init__(self) -> None:
        self.earlier: Any = None  # half of the micro-batch before, so that even single rows are tested

    @torch.no_grad()
    def passes(self, loss_fn: Callable[..., Any], outputs: Any, targets: Any) -> bool:
        """Whether the whole's loss is the mean of its parts' losses, each weighted by its count."""
        whole = map_nested(lambda tensor: widen(tensor.detach()), (outputs, targets))
        parts = split_rows(whole, split_sizes(count_rows(targets), 2))
        earlier = self.earlier
        self.earlier = parts[0]
        if earlier is not None and can_join(whole, earlier):
            whole = join_rows([whole, earlier])
            parts.append(earlier)

        def loss_and_count(pair: Any) -> tuple[float, float]:
            result, watch = watch_loss(loss_fn, *map_nested(Tensor.clone, pair))  # it may work in place
            rows = count_rows(pair[1])
            mean, count, _, _ = watch.counted(result, rows)
            return float(mean), float(rows if count is None else count)

        device = tensors_in(whole)[0].device
        try:
            with fork_rng(device), torch.autocast(device.type, enabled=False):
                expected, _ = loss_and_count(whole)
                found = [loss_and_count(part) for part in parts]
        except Exception:  # a mean over samples would have taken any number of rows
            return False
        if not math.isfinite(expected):
            return True
        total = sum(loss * count for loss, count in found if count)
        return math.isclose(expected * sum(count for _, count in found), total, rel_tol=1e-5, abs_tol=1e-6)


def can_join(one: Any, other: Any) -> bool:
    """Whether two batches differ only in the rows of their tensors."""
    rows = count_rows(one)
    if not all(isinstance(column, Tensor) and length_of(column) == rows for column in columns_in(one, rows)):
        return False
    forms = [repr(map_nested(lambda tensor: tensor.shape[1:], batch)) for batch in (one, other)]
    return forms[0] == forms[1]


def zero_if_empty(mean: Tensor, count: Tensor, outputs: Any) -> Tensor:
    """A micro-batch of nothing but padding has the mean 0 / 0. Make its loss and its gradients 0."""
    if count.is_cpu and count != 0:  # to read a count on a GPU, we would have to wait for it
        return mean
    is_empty = (count == 0).to(mean.device)
    for tensor in tensors_in(outputs):
        if tensor.grad_fn:
            tensor.register_hook(lambda grad: None if grad is None else torch.where(is_empty, 0, grad))
    return torch.where(is_empty, 0, mean)


# ------------------------------ Appendix: zero-bubble's split backward ------------------------------


class Product(NamedTuple):
    """How a kind of node in autograd's graph refers to the two factors of its product."""

    weight_edge: int  # the edge before this one leads to the input
    saved_input: str  # the name under which the node saves its input


# The backward nodes of matmuls and convolutions, which we can split.
PRODUCTS = {
    "MmBackward0": Product(1, "self"),
    "AddmmBackward0": Product(2, "mat1"),
    "ConvolutionBackward0": Product(1, "input"),
}


class WeightUse(NamedTuple):
    weight: nn.Parameter
    transposed: bool


def backward_for_inputs(roots: list[Tensor], grads: list[Tensor]) -> deque[Callable[[], None]]:
    """Zero-bubble's B. It leaves out the weights of matmuls and convolutions, and returns G's calls.

    Forward ran untouched, so its graph shows exactly how each weight was used. A weight that another
    kind of operation uses too gets its gradient now. If the graph has a custom autograd Function, which
    may do anything, every weight does.
    """
    postponed: deque[Callable[[], None]] = deque()
    nodes, uses = walk_graph(roots)
    if not uses or any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes):
        torch.autograd.backward(roots, grads)
        return postponed

    def postpone(add: Callable[[Tensor], None], node_grads: tuple[Tensor | None, ...]) -> None:
        if node_grads[0] is not None:
            postponed.append(functools.partial(add, node_grads[0]))

    immediate = {node.variable for node in nodes if hasattr(node, "variable")}  # the leaves of the graph
    for node, use in uses.items():
        if use.weight not in immediate:
            node.register_prehook(functools.partial(postpone, weight_gradient_of(node, use)))
    torch.autograd.backward(roots, grads, inputs=list(immediate))
    return postponed


def walk_graph(roots: list[Tensor]) -> tuple[set[Any], dict[Any, WeightUse]]:
    """The graph's nodes, without those on the paths from products to their weights, and those weights."""
    nodes = set()
    uses = {}
    waiting: list[Any] = [torch.autograd.graph.get_gradient_edge(root).node for root in roots]
    while waiting:
        node = waiting.pop()
        if node is None or node in nodes:
            continue
        nodes.add(node)
        following = [other for other, _ in node.next_functions]
        if use := weight_use_of(node):
            uses[node] = use
            del following[PRODUCTS[node.name()].weight_edge]
        waiting += following
    return nodes, uses


def weight_use_of(node: Any) -> WeightUse | None:
    """The node's weight, if it has one whose gradient can wait."""
    product = PRODUCTS.get(node.name())
    if product is None or getattr(node, "_saved_alpha", 1) != 1:
        return None
    if getattr(node, f"_raw_saved_{product.saved_input}").unpack_hook is not None:
        return None  # under checkpointing the saved input can be unpacked only once, and B needs it
    if node.next_functions[product.weight_edge - 1][0] is None:
        return None  # the input needs no gradient, so B may not run this node
    source = node.next_functions[product.weight_edge][0]
    transposed = False
    while source is not None and source.name() in ("TBackward0", "ToCopyBackward0"):  # autocast copies
        if source.name() == "TBackward0":
            transposed = not transposed
        source = source.next_functions[0][0]
    weight = getattr(source, "variable", None)
    if isinstance(weight, nn.Parameter) and weight.is_floating_point():
        return WeightUse(weight, transposed)
    return None


def weight_gradient_of(node: Any, use: WeightUse) -> Callable[[Tensor], None]:
    """Zero-bubble's G for one product: a function that adds the weight's gradient, given the output's."""
    weight = use.weight
    inputs = getattr(node, f"_saved_{PRODUCTS[node.name()].saved_input}").detach()

    def of_matmul(grad: Tensor) -> None:
        term = grad.T @ inputs if use.transposed else inputs.T @ grad
        weight.backward(term.to(weight))

    if node.name() != "ConvolutionBackward0":
        return of_matmul
    settings = {
        "stride": node._saved_stride,
        "padding": node._saved_padding,
        "dilation": node._saved_dilation,
        "transposed": node._saved_transposed,
        "output_padding": node._saved_output_padding,
        "groups": node._saved_groups,
    }

    def of_convolution(grad: Tensor) -> None:
        _, term, _ = torch.ops.aten.convolution_backward(
            grad, inputs, weight.detach().to(grad), None, output_mask=[False, True, False], **settings
        )
        weight.backward(term.to(weight))

    return of_convolution


# ------------------------------- Appendix: recomputing, and BatchNorm -------------------------------


def choose_recomputed(recompute: str, count: int) -> range:
    """The last micro-batch's backward may follow its forward at once, so "except-last" spares that one."""
    return {"never": range(0), "always": range(count), "except-last": range(count - 1)}[recompute]


class Replay:
    """Runs a forward twice, from the same random state and the same buffers."""

    def __init__(self, forward: Callable[[], Values], module: nn.Module, device: torch.device) -> None:
        self.forward = forward
        self.device = device
        self.buffers = copy_buffers(module)
        self.random_state = RandomState(device)
        self.sample = torch.zeros(())  # of the first run's outputs

    def first_run(self) -> Values:
        outputs = self.forward()
        self.sample = sample_of(outputs, self.device)
        return outputs

    def second_run(self) -> tuple[Values, Tensor]:
        """The outputs, and whether they are far from the first run's. It leaves no trace in any state."""
        copies = {saved.value: saved.value.clone() for saved in self.buffers}  # shared buffers stay shared
        with ExitStack() as undo:
            undo.callback(RandomState(self.device).restore)
            self.random_state.restore()
            for module, name, value in self.buffers:
                undo.callback(setattr, module, name, module.get_buffer(name))
                setattr(module, name, copies[value])
            outputs = self.forward()
        difference = sample_of(outputs, self.device) - self.sample
        return outputs, difference.norm() > 0.05 * self.sample.norm()  # a GPU's kernels may round differently


def sample_of(values: Values, device: torch.device) -> Tensor:
    """Some hundred entries of the first tensor that needs a gradient."""
    for tensor in tensors_in(values):
        if tensor.requires_grad:
            stride = 1 + 2 * (tensor.numel() // 500)
            return widen(tensor.detach().flatten()[::stride]).clone()
    return torch.zeros((), device=device)


class RandomState:
    """That of torch on the CPU and on the device, of Python, and of numpy if the program uses it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.of_cpu = torch.get_rng_state()
        self.of_device = None if device == CPU else torch.get_device_module(device).get_rng_state(device)
        self.of_python = random.getstate()
        self.numpy = sys.modules.get("numpy")
        self.of_numpy = self.numpy.random.get_state() if self.numpy else None

    def restore(self) -> None:
        torch.set_rng_state(self.of_cpu)
        if self.of_device is not None:
            torch.get_device_module(self.device).set_rng_state(self.of_device, self.device)
        random.setstate(self.of_python)
        if self.numpy:
            self.numpy.random.set_state(self.of_numpy)


class SavedBuffer(NamedTuple):
    module: nn.Module
    name: str
    value: Tensor


@torch.no_grad()
def copy_buffers(model: nn.Module) -> list[SavedBuffer]:
    """Dense buffers of one kind are copied end to end, as that takes a GPU only one launch."""
    originals = [
        SavedBuffer(module, name, buffer)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]
    copies: dict[Tensor, Tensor] = {}
    for buffers in group_by_kind({each.value for each in originals}):
        dense = [buffer for buffer in buffers if buffer.layout == torch.strided]
        copies |= {buffer: buffer.clone() for buffer in buffers if buffer.layout != torch.strided}
        if dense:
            flat = torch.cat([buffer.flatten() for buffer in dense])
            copies |= zip(dense, _unflatten_dense_tensors(flat, dense), strict=True)
    return [SavedBuffer(module, name, copies[buffer]) for module, name, buffer in originals]


def restore_buffers(saved: list[SavedBuffer]) -> None:
    """Call this after a skipped step, whose forward may have left NaN in BatchNorm's statistics."""
    for module, name, value in saved:
        module.get_buffer(name).data = value.clone()


@contextmanager
def defer_statistics(model: nn.Module) -> Iterator[None]:
    """Update each BatchNorm's running statistics once, from all the micro-batches that pass within this."""
    with ExitStack() as norms:
        for module in model.modules():
            if isinstance(module, _BatchNorm) and module.training and module.track_running_stats:
                norms.enter_context(pool_statistics(module))
        yield


class Moments(NamedTuple):
    size: int  # the number of values in each channel
    mean: Tensor
    variance: Tensor  # unbiased, as torch stores it


@contextmanager
def pool_statistics(norm: Any) -> Iterator[None]:
    momentum = norm.momentum
    running_mean = norm.running_mean
    old_mean, old_variance, old_batches = [buffer.clone() for buffer in norm.buffers()]
    seen: list[Moments] = []

    def record(module: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
        if norm.running_mean is running_mean:  # a recomputation works on copies of the buffers
            seen.append(Moments(outputs[:, 0].numel(), running_mean.clone(), norm.running_var.clone()))

    norm.momentum = 1.0  # so that the buffers hold each micro-batch's own statistics
    try:
        with norm.register_forward_hook(record):
            yield
    finally:
        norm.momentum = momentum
        if total := sum(part.size for part in seen):
            mean = sum(part.size * part.mean for part in seen) / total
            squares = sum(
                (part.size - 1) * part.variance + part.size * (part.mean - mean) ** 2 for part in seen
            )
            norm.num_batches_tracked.copy_(old_batches + 1)
            rate = 1 / norm.num_batches_tracked if momentum is None else momentum
            running_mean.copy_(old_mean.lerp(mean, rate))
            norm.running_var.copy_(old_variance.lerp(squares / (total - 1), rate))


# ----------------------------- Appendix: shared weights, and replicas ------------------------------


class Holders(NamedTuple):
    """The ranks that hold copies of the same weights."""

    stages: tuple[int, ...]
    ranks: int  # how many there are
    group: dist.ProcessGroup | None  # of just those ranks, if there are several


def find_copies(
    stage_modules: list[nn.Sequential],
    parent: dist.ProcessGroup | None,
    groups: Groups,
    timeout: timedelta | None,
) -> tuple[dict[Holders, list[nn.Parameter]], Holders]:
    """This stage's parameters by their holders, and its replicas. Copies start from their first holder's."""
    stage_count = len(stage_modules)
    own_stage = dist.get_rank(parent) % stage_count
    stages_of: dict[nn.Parameter, tuple[int, ...]] = {}
    for stage, module in enumerate(stage_modules):
        for param in module.parameters():
            stages_of[param] = (*stages_of.get(param, ()), stage)

    copies = {}
    single_stages = {(stage,) for stage in range(stage_count)}
    for stages in sorted(single_stages.union(stages_of.values())):  # all ranks make all groups, in one order
        ranks = [rank for rank in range(dist.get_world_size(parent)) if rank % stage_count in stages]
        backend = "gloo" if groups.uses_gloo else None
        group = new_group(ranks, backend, parent, timeout) if len(ranks) > 1 else None
        if own_stage in stages:
            params = [param for param in stages_of if stages_of[param] == stages]
            copies[Holders(stages, len(ranks), group)] = params
            copy_from_first(params, group, groups.device)

    (replicas,) = [holders for holders in copies if holders.stages == (own_stage,)]
    if replicas.group is not None:
        copy_buffers_from_first(list(stage_modules[own_stage].buffers()), groups.device, replicas.group)
    return copies, replicas


@torch.no_grad()
def copy_from_first(tensors: Sequence[Tensor], group: dist.ProcessGroup | None, device: torch.device) -> None:
    if group is None:
        return
    for tensor in tensors:
        value = tensor.to(device, copy=True).contiguous()
        dist.broadcast(value, group=group, group_src=0)
        tensor.copy_(value)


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


def sum_copies(
    params: Sequence[Tensor], holders: Holders, send_from: torch.device, timer: Timer
) -> tuple[Tensor, int]:
    """Add up the copies' gradients. Return the drift between the copies, and the message's size in bytes.

    One message carries the gradients, a count of the holders that used each, and the weights' fingerprints.
    """
    device = params[0].device
    kinds = group_by_kind(params)
    params = [param for same in kinds for param in same]
    grads = {param: torch.zeros_like(param) if param.grad is None else param.grad for param in params}
    used_here = torch.tensor([param.grad is not None for param in params]).to(device, non_blocking=True)
    fingerprints = fingerprint_row(columns_of(params), dist.get_rank(holders.group), holders.ranks)
    # A GPU joins tensors in one launch only if they have one dtype. The whole has at least float32.
    flats = [torch.cat([grads[param].flatten() for param in same]) for same in kinds]
    message = torch.cat([*flats, used_here, fingerprints]).to(send_from)
    with timer("wait"):
        dist.all_reduce(message, group=holders.group)
    sizes = [param.numel() for param in params]
    *totals, users, fingerprints = message.to(device).split([*sizes, len(params), holders.ranks])
    for (param, grad), total, count in zip(grads.items(), totals, users, strict=True):
        if param.grad is not None or count != 0:  # or else it stays None, so weight decay leaves it alone
            param.grad = grad.copy_(total.view_as(grad))
    return drift_of(fingerprints.real), message.nbytes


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


# ------------------------------------ Appendix: the step's sums -------------------------------------


class Sums(NamedTuple):
    """What the step's all-reduce adds up. A rank's own terms may be tensors, and the totals are floats."""

    loss: Any  # of the micro-batches, each times its share
    share: Any  # their shares, by which that sum and the gradients must be divided
    squared_norm: Any  # of the gradients
    loss_squared_norm: Any  # the same for the loss's own parameters
    drift: Any  # the sets of copies that have drifted apart
    foreign_gradients: Any  # the weights of other stages that got a gradient here
    added_weights: Any  # those that got a gradient, and that the pipeline was not built with
    kept_numbers: Any  # with a graph, on layers before the last stage
    failed_replays: Any


def all_reduce_numbers(
    own: list[Any], checksum: Tensor | int, groups: Groups, device: torch.device
) -> tuple[list[float], list[float]]:
    """The totals of these numbers over all ranks, and each rank's checksum."""
    checksums: list[Any] = [0] * dist.get_world_size(groups.tensors)
    checksums[dist.get_rank(groups.tensors)] = checksum
    terms = own + checksums
    on_host = [0 if isinstance(term, Tensor) else term for term in terms]
    message = torch.tensor(on_host, dtype=torch.float64, device=CPU).to(device, non_blocking=True)
    for place, term in enumerate(terms):
        if isinstance(term, Tensor):  # reading it would wait for the device
            message[place].add_(term)
    message = message.to(groups.device)
    dist.all_reduce(message, group=groups.tensors)
    numbers = message.tolist()
    return numbers[: len(own)], numbers[len(own) :]


def params_in(param_groups: list[dict[str, Any]]) -> list[Tensor]:
    return [param for settings in param_groups for param in settings["params"]]


def params_of(modules: list[nn.Module]) -> list[Tensor]:
    return [param for module in modules for param in module._parameters.values() if param is not None]


def gradients_of(params: Iterable[Tensor]) -> list[Tensor]:
    grads = [param.grad for param in params]
    return [grad for grad in grads if grad is not None]


def squared_norm(params: list[nn.Parameter]) -> Tensor | float:
    """Of the gradients. A float16 norm could overflow although every gradient is finite."""
    grads = [grad.float() if grad.dtype == torch.float16 else grad for grad in gradients_of(params)]
    return nn.utils.get_total_norm(grads).double().square() if grads else 0.0


def scale_gradients(params: list[nn.Parameter], factor: float) -> None:
    if factor != 1:
        for grads in group_by_kind(gradients_of(params)):
            torch._foreach_mul_(grads, factor)


def clip_factor(norm: float, max_norm: float | None) -> float:
    """What to multiply gradients of this norm by. It is the rule of torch's `clip_grad_norm_`."""
    if max_norm is None:
        return 1.0
    if max_norm <= 0:
        raise ValueError(f"gradients cannot be clipped to a norm of {max_norm}: pass None for no clipping")
    return min(1.0, max_norm / (norm + 1e-6))


# ----------------------------------------- Appendix: guards -----------------------------------------

DRIFTED = (
    "copies of a weight, on replicas or on stages that share it, have drifted apart: give every "
    "rank's optimizer the same settings, and set rates from the loss that train_step returns"
)
OTHER_RATES = (
    "learning rates that began equal on two ranks now differ: give every rank the same scheduler, "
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
ADDED_WEIGHTS = "weights were added or replaced after the pipeline was built: build a new Pipeline with them"
KEPT_NUMBER = (
    "a layer before the last stage keeps a number with a graph, such as a penalty, which the loss cannot "
    "reach across the cut: pass it on with the layer's outputs, or detach() it if it is only for a log"
)
FAILED_REPLAY = (
    "recompute ran a forward again and got other outputs, so the gradients would be wrong: draw random "
    'numbers from the global generators, keep any other state in buffers, or pass recompute="never"'
)
NOT_ROWS = (
    "predict cannot join outputs that are not tensors with a row for each sample: use evaluate, which hands "
    "over each micro-batch's own"
)


def check_arguments(
    layers: nn.Module, schedule: str, recompute: str, micro_batches: int, stages: int, world_size: int
) -> None:
    if not isinstance(layers, nn.Sequential):
        raise TypeError(
            "give Pipeline an nn.Sequential: list the layers in one, or use fourways.cut.cut. "
            "To compile, call pipe.module.compile() afterwards"
        )
    if schedule not in SCHEDULES or recompute not in RECOMPUTE:
        raise ValueError(f"schedule must be one of {list(SCHEDULES)}, and recompute one of {RECOMPUTE}")
    if micro_batches < 1 or world_size % stages != 0:
        raise ValueError(f"micro_batches must be positive, and stages must divide {world_size} ranks")
    if len(layers) < stages:
        raise ValueError(f"{len(layers)} layers cannot fill {stages} stages: use fewer stages")


def check_balance(balance: Any, stages: int, layers: int) -> list[int]:
    if len(balance) != stages or min(balance) < 1 or sum(balance) != layers:
        raise ValueError(f"balance must be {stages} positive counts that add up to {layers}")
    return list(balance)


def require_complete(actions_by_stage: Iterable[Iterable[Action]], count: int) -> None:
    for actions in actions_by_stage:
        for i in range(count):
            kinds = [kind for kind, micro_batch in actions if micro_batch == i]
            if kinds not in (["F", "B"], ["F", "B", "G"]):
                raise ValueError(f"a schedule needs F, then B, then G or none, once each for micro-batch {i}")


def check_batch(
    everyone: list[BatchInfo], stages: int, micro_batches: int, training: bool, time_first: str
) -> None:
    if len({info.settings for info in everyone}) > 1:
        raise ValueError("the ranks differ in the call, schedule, micro_batches, loss_scale or balance")
    for first, last in zip(everyone[::stages], everyone[stages - 1 :: stages], strict=True):
        inputs, targets = first.inputs, last.targets
        has_targets = training or targets != Size(0, 0)
        if has_targets and inputs.pieces != targets.pieces:
            raise ValueError("the inputs and the targets must both be whole, or be as many MicroBatches")
        if inputs.pieces:
            continue
        if inputs.rows == 0 or (has_targets and micro_batches > 1 and inputs.rows != targets.rows):
            raise ValueError(
                f"the first stage got {inputs.rows} inputs and the last {targets.rows} targets: the first "
                "tensor of each must have a row for each sample, or else pass them as MicroBatches"
            )
        if time_first and micro_batches > 1:
            raise ValueError(
                f"{time_first} takes the inputs' first dimension for time, so micro-batches would cut the "
                "sequences apart: use batch_first=True, or split the batch yourself and pass MicroBatches"
            )


def check_rates(first: list[float], now: list[float]) -> list[float]:
    """Return each rank's first rate that was not 0. Ranks that began at one rate must still agree."""
    first = [began or rate for began, rate in zip(first, now, strict=True)]
    if len(set(zip(first, now, strict=True))) > len(set(first)):
        raise ValueError(OTHER_RATES)
    return first


def count_kept_numbers(modules: list[nn.Module], thoroughly: bool) -> int:
    """The single numbers with a graph in the layers' attributes. Only a hook puts one on torch's layers."""
    values: list[Any] = []
    for module in modules:
        if thoroughly or not type(module).__module__.startswith("torch.nn."):
            values += vars(module).values()
    inside: list[Any] = []
    for value in values:
        if type(value) in (list, tuple, dict) and 0 < len(value) < 1000:  # a long one is a table of some kind
            inside += value.values() if isinstance(value, dict) else value
    tensors = [value for value in values + inside if isinstance(value, Tensor)]
    return len([tensor for tensor in tensors if tensor.grad_fn and tensor.numel() == 1])


def checksum_of(targets: Values) -> Tensor | int:
    """Of some thousand bytes of the first tensor. It is 0 only if there is no tensor."""
    tensors = tensors_in(targets)
    if not tensors:
        return 0
    data = tensors[0].unsqueeze(-1).view(torch.uint8).ravel()
    stride = 1 + 2 * (len(data) // 8192)  # an odd stride meets every byte of an element
    return 1 + data[::stride].cumsum(0).cumsum(0).sum()  # which weights each byte by its place


def check_step(totals: Sums, evidence: Evidence, checksums: list[float], stages: int) -> None:
    """All ranks have the same totals, so they all refuse a step together, before a weight has moved."""
    if totals.drift:
        raise RuntimeError(DRIFTED)
    if totals.foreign_gradients:
        raise ValueError(OTHER_STAGE)
    if totals.added_weights:
        raise ValueError(ADDED_WEIGHTS)
    if totals.kept_numbers:
        raise ValueError(KEPT_NUMBER)
    if totals.failed_replays:
        raise ValueError(FAILED_REPLAY)
    if not evidence.is_sound():
        raise ValueError(UNKNOWN_COUNT)
    for first, last in zip(checksums[::stages], checksums[stages - 1 :: stages], strict=True):
        if first not in (0, last):  # the first stage need not be given any targets
            raise ValueError(OTHER_BATCH)


# ----------------------------------- Appendix: the process groups -----------------------------------

CPU = torch.device("cpu")
SPLIT_FROM_WORLD = (
    "replicas and shared weights need process groups of their own, which NCCL would have all ranks of the "
    "world make together: leave out Pipeline's group. Up to torch 2.14, you may leave out device_id instead"
)


def backends_of(group: dist.ProcessGroup | None) -> dict[str, str]:
    """By the type of device. `get_backend` would say "undefined" after a bare `init_process_group()`."""
    backends = {}
    for pair in dist.get_backend_config(group).split(","):
        device_type, backend = pair.split(":")
        backends[device_type] = backend
    return backends


def default_device(layers: nn.Module, group: dist.ProcessGroup | None) -> torch.device:
    """This rank's accelerator, if the process group has a backend for it, or else where the layers are."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator and backends_of(group).get(accelerator.type, "gloo") != "gloo":
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return next((param.device for param in layers.parameters() if not param.is_meta), CPU)


def make_groups(parent: dist.ProcessGroup | None, device: torch.device, timeout: timedelta | None) -> Groups:
    backends = backends_of(parent)
    cpu_group = parent
    if backends.get("cpu") != "gloo":
        cpu_group = new_group(range(dist.get_world_size(parent)), "gloo", parent, timeout)
    if device.type == "cpu" or backends.get(device.type, "gloo") == "gloo":
        groups = Groups(cpu_group, cpu_group, CPU, uses_gloo=True)
    else:
        groups = Groups(cpu_group, parent, device, uses_gloo=False)
    # Under NCCL, all ranks must take part in a group's first call.
    dist.all_reduce(torch.zeros(1, device=groups.device), group=groups.tensors)
    return groups


def new_group(
    members: Sequence[int], backend: str | None, parent: dist.ProcessGroup | None, timeout: timedelta | None
) -> Any:
    """A group of these ranks of `parent`. All ranks of `parent` call this."""
    if parent is None:
        return dist.new_group(list(members), timeout, backend)
    # The world's other ranks may not be here, so the members make the group among themselves.
    world = dist.group.WORLD
    if backend is None and world is not None and world.bound_device_id is not None:
        raise ValueError(SPLIT_FROM_WORLD)
    if dist.get_rank(parent) not in members:
        members = [dist.get_rank(parent)]  # torch names a group by how many this rank has made, so make one
    ranks = [dist.get_global_rank(parent, member) for member in members]
    return dist.new_group(ranks, timeout, backend, use_local_synchronization=True)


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


# ---------------------------------- Appendix: balancing the stages ----------------------------------


class Cost(NamedTuple):
    seconds: float  # of forward and backward, for one micro-batch
    weight_bytes: int
    activation_bytes: int  # what forward keeps for backward


def lowest_costs(layers: nn.Sequential, sample: Values, device: torch.device, passes: int) -> list[Cost]:
    with fork_rng(device):
        measurements = [measure(layers, sample, device) for _ in range(passes)]
    return [min(trials) for trials in zip(*measurements, strict=True)]


def measure(layers: nn.Sequential, values: Values, device: torch.device) -> list[Cost]:
    """Run a copy of each layer, one at a time, so that the device never holds the model."""
    costs = []
    saved: dict[int, int] = {}  # the size of each storage that forward keeps, by its address

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    for original in layers:
        layer = trial_copy(original, device).train()
        for _ in range(2):  # the first pass allocates the gradients and picks the kernels
            saved.clear()
            inputs = map_nested(Tensor.clone, as_leaves(values, device))
            start = now(device)
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                outputs = layer(inputs)
            roots = [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]
            torch.autograd.backward(roots, [root.detach() for root in roots])
            seconds = now(device) - start
        torch.clear_autocast_cache()  # which would keep every copy alive
        for param in layer.parameters():
            saved.pop(param.untyped_storage().data_ptr(), None)
        weight_bytes = sum(param.nbytes for param in layer.parameters())
        costs.append(Cost(seconds, weight_bytes, sum(saved.values())))
        values = as_leaves(outputs, device)
    return costs


def trial_copy(layer: nn.Module, device: torch.device) -> nn.Module:
    trial = nn.Sequential(copy.deepcopy(layer, computed_tensors(layer)))
    materialize(trial, device, start=0, cast=None)
    return trial


def now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def most_held(actions: list[Action]) -> int:
    """The most micro-batches whose activations a stage holds at once."""
    releases = "G" if any(kind == "G" for kind, _ in actions) else "B"
    held = 0
    most = 0
    for kind, _ in actions:
        if kind == "F":
            held += 1
        elif kind == releases:
            held -= 1
        most = max(most, held)
    return most


def partition(costs: list[list[float]]) -> list[int]:
    """The layers in each stage that make the costliest stage cheapest. Layer i costs `costs[stage][i]`."""
    layer_count = len(costs[0])
    # For each number of layers that the stages so far hold: the cost of their costliest, and their balance.
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for stage, row in enumerate(costs):
        cost_before = [0.0, *itertools.accumulate(row)]
        extended = {}
        for stop in range(stage + 1, layer_count + 1):
            extended[stop] = min(
                (max(worst, cost_before[stop] - cost_before[start]), [*balance, stop - start])
                for start, (worst, balance) in best.items()
                if start < stop
            )
        best = extended
    _, balance = best[layer_count]
    return balance


# ------------------------------- Appendix: cutting and building a stage -------------------------------


def cut_stages(layers: nn.Sequential, balance: list[int], sample: Values) -> list[nn.Sequential]:
    """Cut `layers` into stages. Refuse a shared BatchNorm, and a container that would work once in each."""
    named_layers = list(layers._modules.items())  # `named_children` would drop a layer's second use
    stage_modules = []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(balance)]):
        module = copy.copy(layers)  # slicing would call a subclass's constructor
        module._modules = dict(named_layers[start:stop])
        stage_modules.append(module)
    if len(stage_modules) == 1:
        return stage_modules

    parts = [part for module in stage_modules for part in module.modules()]
    norms = [part for part in parts if getattr(part, "track_running_stats", False)]
    if len(set(norms)) < len(norms):
        raise ValueError("two stages share a BatchNorm layer: give a balance that keeps its uses together")

    has_own_forward = type(layers).forward is not nn.Sequential.forward or "forward" in vars(layers)
    if has_own_forward or layers._forward_hooks or layers._forward_pre_hooks:
        has_own_weights = bool(list(layers.parameters(recurse=False)))
        if has_own_weights or not compute_alike(layers, nn.Sequential(*stage_modules), sample):
            raise ValueError(
                f"{type(layers).__name__} has a forward or hooks of its own, and `sample` does not show "
                "that they can be cut: make that work a layer, or use fourways.cut.cut"
            )
    return stage_modules


@torch.no_grad()
def compute_alike(one: nn.Module, other: nn.Module, sample: Values) -> bool:
    device = next((param.device for param in one.parameters()), CPU)

    def outputs_of(model: nn.Module) -> list[Tensor]:
        trial = copy.deepcopy(model, computed_tensors(model)).train()
        with fork_rng(device):
            return tensors_in(trial(copy.deepcopy(move(sample, device))))

    try:
        torch.testing.assert_close(outputs_of(one), outputs_of(other), rtol=0, atol=0)
    except Exception:
        return False
    return True


def materialize(
    layers: nn.Sequential, device: torch.device, start: int, cast: Callable[[nn.Module], object] | None
) -> None:
    """Build what is on the meta device, `cast` each layer and move it. Their numbers run from `start`."""
    seed = None
    for number, layer in enumerate(layers, start):
        if any(tensor.is_meta for tensor in [*layer.parameters(), *layer.buffers()]):
            if seed is None:
                seed = int(torch.randint(1, 1 << 30, ()))
            with fork_rng(device):
                torch.default_generator.manual_seed(seed + number)  # the same under any balance
                build_from_meta(layer)
        if cast:
            cast(layer)
        layer.to(device)
    if cast:  # the container may have buffers of its own
        cast(layers)
    layers.to(device)


@torch.no_grad()
def build_from_meta(layer: nn.Module) -> None:
    """Fill the layer's meta tensors by `reset_parameters()`. Its real ones keep their values."""
    tensors = dict([*layer.named_parameters(), *layer.named_buffers()])
    real = {tensor: tensor.clone() for tensor in tensors.values() if not tensor.is_meta}
    unbuilt = [name for name, tensor in tensors.items() if tensor.is_meta]
    for name in unbuilt:
        tensor = tensors[name]
        blank = torch.full_like(tensor, math.nan if tensor.is_floating_point() else -1, device=CPU)
        if isinstance(tensor, nn.Parameter):
            blank = nn.Parameter(blank, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, blank)  # in place, so that ties hold

    def reset(module: Any) -> None:
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()

    layer.apply(reset)  # children go first, as they do when constructors run
    for tensor, value in real.items():
        tensor.copy_(value)

    tensors = dict(
        [*layer.named_parameters(remove_duplicate=False), *layer.named_buffers(remove_duplicate=False)]
    )
    for name in unbuilt:
        if is_blank(tensors[name]):
            raise ValueError(
                f"{type(layer).__name__}.{name} is on the meta device and no reset_parameters() fills it: "
                "add one that does, or make that tensor on the CPU"
            )


def is_blank(tensor: Tensor) -> bool:
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((tensor == -1).all())


def computed_tensors(model: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`, which refuses what `weight_norm` and pruning compute from the parameters."""
    values = [value for module in model.modules() for value in vars(module).values()]
    return {id(value): value.detach() for value in values if isinstance(value, Tensor) and value.grad_fn}


def shapes_of(model: nn.Module) -> dict[str, torch.Size | None]:
    """Only a parameter's shape is fixed. A buffer may learn its own, and extra state may be anything."""
    state = model.state_dict(keep_vars=True)
    return {key: value.shape if isinstance(value, nn.Parameter) else None for key, value in state.items()}


# ------------------------------ Appendix: nested values, and small helpers ------------------------------


def map_nested(function: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """A copy of `value` in which each tensor is replaced by what `function` gives for it.

    `kind` may name another class than tensors, or be a function that says which values to replace.
    """
    matches = isinstance(value, kind) if isinstance(kind, type) else kind(value)
    if matches:
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_nested(function, item, kind) for item in value]
        if hasattr(value, "_make"):  # a named tuple
            return value._make(items)
        return type(value)(items)
    if isinstance(value, Mapping):
        entries = {key: map_nested(function, item, kind) for key, item in value.items()}
        make: Callable[..., Any] = type(value)
        try:
            return make(entries)
        except TypeError:  # not every mapping can be made from a dict
            return entries
    if names := field_names(value):
        value = copy.copy(value)
        for name in names:  # `object` can set the fields of a frozen dataclass too
            object.__setattr__(value, name, map_nested(function, getattr(value, name), kind))
    return value


def field_names(value: Any) -> list[str]:
    """The fields of a dataclass, or of an object that holds a model's `logits`. Other values have none."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    attributes = getattr(value, "__dict__", {})
    return list(attributes) if "logits" in attributes else []


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_nested(found.append, value)
    return found


def fill_in(like: Any, values: Iterable[Any], kind: Any = Tensor) -> Any:
    """A copy of `like` that has these values in place of its tensors, or of its values of that `kind`."""
    source = iter(values)
    return map_nested(lambda _: next(source), like, kind)


def count_rows(batch: Any) -> int:
    """The length of the first tensor that has one."""
    for tensor in tensors_in(batch):
        if tensor.dim():
            return len(tensor)
    return 0


def split_sizes(rows: int, count: int) -> list[int]:
    """The sizes of `count` nearly equal pieces, or of fewer if there are fewer rows."""
    return [math.ceil((rows - i) / count) for i in range(min(rows, count))]


def columns_in(batch: Any, rows: int) -> list[Any]:
    """What might have an item for each of `rows` samples: the batch's tensors, its arrays and some lists."""
    found: list[Any] = []
    map_nested(found.append, batch, column_test(batch, rows))
    return found


def column_test(batch: Any, rows: int) -> Callable[[Any], bool]:
    """A list or a tuple may have an item for each sample, or else hold several parts of the batch."""
    first = tensors_in(batch)[:1]

    def is_column(value: Any) -> bool:
        if isinstance(value, Tensor) or hasattr(value, "__array_interface__"):
            return True
        if type(value) not in (list, tuple):
            return False
        if len(value) != rows:
            return all(isinstance(item, str | int | float) for item in value)
        tensors = [tensor for tensor in tensors_in(value) if tensor.dim()]
        with_rows = [tensor for tensor in tensors if len(tensor) == rows]
        if not with_rows:
            return True
        is_ragged = isinstance(value, list) and len(with_rows) < len(tensors)
        return is_ragged and tensors[0] is not first[0]  # the batch's first tensor always has its rows

    return is_column


def length_of(column: Any) -> int | None:
    is_number = getattr(column, "ndim", None) == 0
    return None if is_number else len(column)


def split_rows(batch: Any, sizes: list[int], unbatched: Collection[int] = ()) -> list[Any]:
    """Cut a batch into pieces of these sizes. A column of another length goes whole into each piece.

    So do those whose numbers, in the order of `columns_in`, are in `unbatched`.
    """
    rows = sum(sizes)
    columns = columns_in(batch, rows)
    is_column = column_test(batch, rows)
    pieces = []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        parts = []
        for number, column in enumerate(columns):
            has_rows = length_of(column) == rows and number not in unbatched
            parts.append(column[start:stop] if has_rows else column)
        pieces.append(fill_in(batch, parts, is_column))
    return pieces


def join_rows(pieces: Sequence[Any]) -> Any:
    """Join the pieces' tensors. A single number, such as a loss, becomes one for each piece."""
    joined = []
    for parts in zip(*[tensors_in(piece) for piece in pieces], strict=True):
        joined.append(torch.cat([torch.atleast_1d(part) for part in parts]))
    return fill_in(pieces[0], joined)


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def move(value: Values, device: torch.device) -> Values:
    return map_nested(lambda tensor: tensor.to(device, non_blocking=device.type != "cpu"), value)


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    """Leaving this context restores the random state of the CPU and of the device."""
    devices = [] if device.type == "cpu" else [device]
    return torch.random.fork_rng(devices, device_type=device.type)


def no_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    with modes_restored(model):
        model.eval()
        yield
        model.train(was_training)  # as a layer's own `train` may do more than set its mode


@contextmanager
def modes_restored(model: nn.Module) -> Iterator[None]:
    """Afterwards, each module has the mode that it had before."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


if __name__ == "__main__":
    main()
