"""Data parallel: each rank holds the whole model and trains it on a slice of the batch.

Gradients are packed into flat buckets. Backward finishes the last layers first, so their bucket
is already being averaged while the earlier layers are still computed.

    compute   forward | backward: layer 3  layer 2  layer 1 |       | step
    network                                [ all-reduce 3 ][ 2 ][ 1 ]

With S bytes of weights on W ranks, a rank keeps the weights, the gradients and all of the
optimizer's state, and sends 2S(W-1)/W bytes a step. Paper: Li et al., arXiv 2006.15704.

    torchrun --nproc_per_node=2 train_ddp.py      # with common.py and fourways/ beside it

The class needs only torch 2.11 or later. Start the process group with "gloo" on CPUs, or with "nccl" and
`device_id=` on GPUs. Then, in your own loop:

    from train_ddp import AllReduceOptimizer

    optimizer = AllReduceOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
    for inputs, targets in batches:  # this rank's slice of each batch
        optimizer.zero_grad()
        loss_fn(model(inputs), targets).backward()
        optimizer.step()
"""

from __future__ import annotations

import io
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim.optimizer import Optimizer, ParamsT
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

    w is a weight, u its velocity, and g_r the gradient of rank r's mean loss. The mean of the
    g_r is the whole batch's gradient. All ranks apply that to equal weights, so they stay equal.
    Each rank keeps its own buffers, such as BatchNorm's statistics.
    """
    world_size = dist.get_world_size()
    for param in model.parameters():
        dist.broadcast(param.detach(), src=0)  # all start from rank 0's weights
    params = [param for param in model.parameters() if param.requires_grad]
    velocities = [torch.zeros_like(param) for param in params]

    for inputs, targets in batches:
        gradients = torch.autograd.grad(loss_fn(model(inputs), targets), params)  # g_r
        for param, gradient, velocity in zip(params, gradients, velocities, strict=True):
            mean = gradient / world_size
            dist.all_reduce(mean)  # g = (g_0 + ... + g_W-1) / W
            velocity.mul_(momentum).add_(mean)  # u = momentum * u + g
            param.detach().sub_(velocity, alpha=lr)  # w = w - lr * u


# ------------------------ The program, which needs common.py and fourways/ ------------------------


def make_parser() -> Parser:
    from fourways import flags  # imported here, so that this file alone needs only torch

    parser, own = flags.make_parser("ddp", __doc__)
    own.add_argument("--stock", action="store_true", help="use torch's DistributedDataParallel")
    return parser


def main(argv: list[str] | None = None) -> None:
    if TYPE_CHECKING or not __package__:
        import common
    else:  # as pip installs it
        from . import common

    with common.open_job("ddp", make_parser(), argv) as job:
        model = job.build_model(cast=True)
        strategy = StepForTorchDDP if job.args.stock else AllReduceOptimizer
        optimizer = strategy(
            job.param_groups(model),
            job.optimizer_class,
            model=model,
            max_grad_norm=job.args.clip_grad,
            **job.optimizer_options,
        )
        forward = model
        no_sync = optimizer.no_sync
        if job.args.stock:
            optimizer.close()  # so that it only clips and steps, and does not average a second time
            forward = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
            no_sync = forward.no_sync
        job.start(model, optimizer)

        for batch in job.batches():
            optimizer.zero_grad()
            for micro_batch in job.split(batch):
                with nullcontext() if micro_batch.last else no_sync():
                    job.scaled_loss(forward, micro_batch).backward()
            optimizer.step()
            job.end_step()
        job.finish()


# ------------------------------------------ The class -------------------------------------------


class Bucket:
    """Parameters whose gradients travel as one flat tensor."""

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        self.ids = {id(param) for param in params}  # an id is quicker to look up than a tensor
        self.places: list[Place] = []
        self.size = 0
        for param in params:
            self.places.append(Place(param.shape, dense_strides(param), self.size))
            self.size += param.numel()


class Place(NamedTuple):
    """Where a gradient lies in its bucket's flat tensor."""

    shape: torch.Size
    strides: tuple[int, ...]
    start: int


class Reduction:
    """The state of one backward's all-reduces. It knows each parameter by its id."""

    def __init__(self, buckets: list[Bucket]) -> None:
        self.unsent = list(buckets)  # they leave from the end of this list
        self.ready: set[int] = set()  # the parameters whose gradient is complete
        self.unused: dict[int, Tensor] = {}  # those that had no gradient on this rank, which sent zeros
        self.flats: list[Tensor] = []  # the flat tensor of each bucket that was sent
        self.views: dict[int, Tensor | None] = {}  # each parameter's part of those
        self.works: list[dist.Work] = []
        self.drift = torch.zeros(())  # between the ranks' weights
        self.finished = False


def of_inner(name: str) -> Any:
    """An attribute that is the inner optimizer's, so that a scheduler's or a loop's changes reach that."""
    return property(
        lambda self: getattr(self.inner, name), lambda self, value: setattr(self.inner, name, value)
    )


class AllReduceOptimizer(Optimizer):
    """A stock optimizer whose gradients are averaged over the ranks when `backward()` returns.

    It is `plain_loop` with three changes:

    - Buckets. Many gradients share one message, so the link's latency is paid a few times a step.
    - Overlap. A hook sends each bucket once backward has filled it, and backward goes on.
    - Any update rule. `optimizer_class` steps, and gets the keywords that are not named here.

    Training matches one process on the whole batch if the loss is a sum over samples or tokens divided by
    their count, the layers treat each sample on its own, and the optimizer treats each tensor on its own.
    What couples samples (BatchNorm, a contrastive loss) or changes in forward (spectral norm) sees only
    this rank's slice, as under any gradient accumulation.
    The ranks' gradients are averaged, as in torch's DDP. If their counts differ, weight each loss yourself.

    The replicas must stay equal. So the ranks exchange fingerprints, which are checksums of a few columns of
    their weights. If those differ, the weights have drifted apart, and `step` raises an error.

    Every rank builds it, runs backward and steps. The constructor broadcasts `params` from rank 0. Given
    the model, as `params` or as `model`, it broadcasts all of the model's parameters and buffers.

    If you multiply the loss by a factor, set the attribute `loss_scale` to it. `step` divides it out, and
    then clips to `max_grad_norm`, unless that is None. With clipping on, `grad_norm` is the norm before
    clipping. If a gradient is not finite, `step` updates nothing and sets `step_skipped`.
    """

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
        **options: Any,
    ) -> None:
        if isinstance(params, nn.Module):
            model = params
            params = model.parameters()
        self.inner = optimizer_class(params, **options)
        if isinstance(self.inner, torch.optim.LBFGS):
            raise ValueError("LBFGS would search on each rank's own loss: use another optimizer")
        self.group = group
        self.rank = dist.get_rank(group)
        self.world_size = dist.get_world_size(group)
        self.max_grad_norm = max_grad_norm
        self.loss_scale: Tensor | float = 1.0
        self.step_skipped = False
        self.grad_norm: float | None = None
        self.bytes_sent = 0.0
        # Each wait runs inside `timer("wait")`, for a loop that wants to time it.
        self.timer: Callable[[str], AbstractContextManager[Any]] = nullcontext

        self._params: list[Tensor] = []  # the frozen ones too
        self._layout: list[tuple[object, ...]] = []  # of the parameters, when they were put into buckets
        self._buckets: list[Bucket] = []
        self._sync = True  # false inside `no_sync`
        self._reduction: Reduction | None = None  # in flight, or finished and not yet stepped
        self._columns: list[list[Tensor]] = []  # what the fingerprint reads of the weights
        self._fingerprints = torch.zeros(self.world_size)  # of the weights, as the last step left them
        self._hooks = GradientHooks(self)  # which make backward call `_on_gradient`

        state = self.inner.state  # torch's constructor would empty it
        super().__init__(self.inner.param_groups, self.inner.defaults)  # this calls `add_param_group`
        self.state = state
        for name in INNER_METHODS:
            if hasattr(self.inner, name):
                setattr(self, name, getattr(self.inner, name))
        if model is not None:
            copy_from_rank_0(list(model.parameters()), group)
            copy_buffers_from_first(list(model.buffers()), self._params[0].device, group)

    # One step, in running order. First, during backward, the gradients are averaged.

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._reduction = None
        self._hooks.follow(params_in(self.param_groups))
        super().zero_grad(set_to_none)

    def _on_gradient(self, param: Tensor) -> None:
        """Backward calls this as it completes each gradient."""
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True would differentiate one rank's gradient: use autograd.grad")
        if not self._sync:
            self._reduction = None  # param.grad has changed, so any earlier average is stale
            return
        reduction = self._reduction
        if reduction is None or reduction.finished:  # this is the first gradient of a backward
            self._hooks.require_alone()
            self._update_buckets()
            reduction = Reduction(self._buckets)
            self._reduction = reduction
            after_backward(lambda: self._finish_reduction(reduction))
            after_backward(lambda: refuse_torch_ddp(self._params))
        if id(param) in reduction.views:
            raise RuntimeError("a gradient grew after it was sent: checkpoint with use_reentrant=False")
        reduction.ready.add(id(param))
        # All ranks must send in the same order, so a full bucket may have to wait for its turn.
        while reduction.unsent and reduction.unsent[-1].ids.issubset(reduction.ready):
            self._send_bucket(reduction)

    def _send_bucket(self, reduction: Reduction) -> None:
        """Move the next bucket's gradients into one flat tensor, and start to average that."""
        bucket = reduction.unsent.pop()
        flat = bucket.params[0].new_empty(bucket.size)
        grads = []
        views = []
        for param, place in zip(bucket.params, bucket.places, strict=True):
            grad = param.grad
            if grad is None:
                reduction.unused[id(param)] = param
                grad = torch.zeros_like(param)
            view = flat.as_strided(*place)
            param.grad = view  # so the mean will arrive in `param.grad`
            reduction.views[id(param)] = view
            grads.append(grad)
            views.append(view)
        torch._foreach_copy_(views, grads)
        flat /= self.world_size
        reduction.flats.append(flat)
        reduction.works.append(self._all_reduce(flat))

    def _all_reduce(self, tensor: Tensor) -> dist.Work:
        self.bytes_sent += 2 * tensor.nbytes * (self.world_size - 1) / self.world_size
        return dist.all_reduce(tensor, group=self.group, async_op=True)

    def _finish_reduction(self, reduction: Reduction) -> None:
        """When backward ends, send the buckets that it left incomplete, and wait for all of them."""
        while reduction.unsent:
            self._send_bucket(reduction)

        # One more message collects the ranks' fingerprints, and counts the ranks that used each parameter.
        device = self._params[0].device
        used_here = torch.tensor([key not in reduction.unused for key in reduction.views])
        step_info = torch.cat([self._fingerprints.to(device), used_here.to(device, non_blocking=True)])
        reduction.works.append(self._all_reduce(step_info))
        with self.timer("wait"):
            for work in reduction.works:
                work.wait()
        reduction.finished = True

        fingerprints, users = step_info.tensor_split([self.world_size])
        reduction.drift = drift_of(fingerprints)
        if reduction.unused:  # `tolist` waits for the device, so we read the counts only if we must
            for key, count in zip(reduction.views, users.tolist(), strict=True):
                if count == 0:  # as in one process, it has no gradient, so weight decay leaves it alone
                    reduction.unused[key].grad = None
                    reduction.views[key] = None

    # Then every rank takes the same step.

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is None:
            self._unscale_and_clip()
            if not self.step_skipped:
                self.inner.step()
        else:  # the inner optimizer decides at which weights to call the closure, and how often
            loss = self.inner.step(lambda: self._run_closure(closure))
        self._update_buckets()  # the inner optimizer may have moved the weights
        if self._buckets:
            self._fingerprints = fingerprint_row(self._columns, self.rank, self.world_size)
        return loss

    def _unscale_and_clip(self) -> None:
        """Make the averaged gradients ready for the update, or set `step_skipped`."""
        reduction = self._reduction
        self._reduction = None
        if reduction is None:  # after `no_sync`, or on a rank that ran no backward
            self._hooks.require_attached()
            self._update_buckets()
            reduction = Reduction(self._buckets)
        if not reduction.finished:
            self._finish_reduction(reduction)
        if all(param.grad is reduction.views.get(id(param)) for param in self._params):
            grads = reduction.flats  # the same memory as each `param.grad`, in far fewer tensors
        else:  # the loop has replaced a gradient
            grads = [param.grad for param in self._params if param.grad is not None]

        # Every rank holds the same gradients, so all get the same norm without communicating.
        total = nn.utils.get_total_norm([float32_norm(grad) for grad in grads])
        with self.timer("wait"):  # an ordinary step's only wait for the device
            scaled_norm, drift, loss_scale = read_numbers(total, reduction.drift, self.loss_scale)
        if drift > DRIFT:
            raise RuntimeError(DRIFTED)
        norm = scaled_norm / loss_scale
        if self.max_grad_norm is not None:
            self.grad_norm = norm
        self.step_skipped = not math.isfinite(norm)
        if self.step_skipped:
            return
        divisor = loss_scale / clip_factor(norm, self.max_grad_norm)
        if grads and divisor != 1:
            torch._foreach_div_(grads, divisor)

    # ==============================================================================================
    # That was an ordinary step, and you can stop reading here. The rest of the file is optional:
    # the other calls, setting up, and then appendices that can each be read alone.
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

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._unscale_and_clip()
        if self.step_skipped:
            self.zero_grad()  # an optimizer leaves a parameter alone if it has no gradient
        return loss

    def sync_buffers(self, model: nn.Module) -> None:
        """Average BatchNorm's statistics, and copy rank 0's other buffers. Every rank calls this."""
        sync_buffers_of(model, self._params[0].device, self.group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """This and `state_dict()` do not communicate. The dict is the inner optimizer's."""
        self.inner.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "this optimizer cannot be copied or pickled: build a new one, and load a state_dict()"
        )

    def close(self) -> None:
        """Remove the hooks from the parameters."""
        self._hooks.close()

    # Setting up.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every rank calls this, and the new parameters take rank 0's values."""
        super().add_param_group(param_group)
        copy_from_rank_0(param_group["params"], self.group)
        self._update_buckets()
        self._hooks.follow(self._params)

    def _update_buckets(self) -> None:
        """Make the buckets anew if a parameter has changed in more than its values."""
        self._params = params_in(self.param_groups)
        layout = layout_of(self._params)
        if layout != self._layout:
            self._layout = layout
            trainable = [param for param in self._params if param.requires_grad]
            self._buckets = make_buckets(trainable)
            self._columns = columns_of(trainable)


# The class offers these methods of the inner optimizer as its own. A schedule-free one has the first two.
INNER_METHODS = (
    "train",
    "eval",
    "state_dict",
    "register_state_dict_pre_hook",
    "register_state_dict_post_hook",
    "register_load_state_dict_pre_hook",
    "register_load_state_dict_post_hook",
)


class StepForTorchDDP(AllReduceOptimizer):
    """For --stock. DistributedDataParallel averages the gradients, so this only clips, skips and steps."""

    def _finish_reduction(self, reduction: Reduction) -> None:
        size = sum(param.nbytes for param in self._params if param.requires_grad)
        self.bytes_sent += 2 * size * (self.world_size - 1) / self.world_size


# ----------------------------------- Appendix: sizing the buckets -----------------------------------

FIRST_BUCKET_BYTES = 1 << 19
BUCKET_BYTES = {"cpu": 16 << 20, "cuda": 32 << 20}  # at most; "cuda" stands for any accelerator


def make_buckets(params: list[Tensor]) -> list[Bucket]:
    """A bucket holds at most about a quarter of the model, so that even a small model has several."""
    quarter = FIRST_BUCKET_BYTES + sum(param.nbytes for param in params) // 4
    kind = "cpu" if all(param.is_cpu for param in params) else "cuda"
    groups = fill_buckets(params, FIRST_BUCKET_BYTES, most_bytes=min(quarter, BUCKET_BYTES[kind]))
    return [Bucket(members) for members in groups]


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


def dense_strides(param: Tensor) -> tuple[int, ...]:
    """The strides of a tensor in the parameter's memory order, which fused optimizers rely on."""
    return torch.empty_like(param, device="meta").stride()


# ------------------------------- Appendix: keeping the replicas equal -------------------------------

DRIFTED = (
    "the ranks' weights have drifted apart: give every rank the same learning rate, as many "
    "backwards, and the same edits of weights and gradients; "
    "if a rank can skip backward, clip with max_grad_norm= and not with clip_grad_norm_"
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


WRAPPED = "the model is wrapped in DistributedDataParallel, which averages too: use it unwrapped"


def refuse_torch_ddp(params: list[Tensor]) -> None:
    """Raise if a later callback of this backward, such as DistributedDataParallel's, rewrites a gradient."""

    def versions() -> list[tuple[int, int]]:
        grads = [param.grad for param in params]
        return [(id(grad), grad._version) for grad in grads if grad is not None]

    before = versions()

    def check() -> None:
        if versions() != before:
            raise RuntimeError(WRAPPED)

    after_backward(check)  # queued from within a callback, it runs after all the others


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


def params_in(param_groups: list[dict[str, Any]]) -> list[Tensor]:
    return [param for settings in param_groups for param in settings["params"]]


def layout_of(params: list[Tensor]) -> list[tuple[object, ...]]:
    """This changes when a parameter is replaced, frozen, unfrozen, moved, cast or resized."""
    return [(id(param), param.requires_grad, param.data_ptr(), param.shape) for param in params]


def float32_norm(tensor: Tensor) -> Tensor:
    """The norm in at least float32. In float16 it could overflow although every entry is finite."""
    return tensor.norm(dtype=torch.promote_types(tensor.dtype, torch.float32))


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


if __name__ == "__main__":
    main()
