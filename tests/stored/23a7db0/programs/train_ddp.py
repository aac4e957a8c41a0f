"""Data parallel: each rank holds the whole model and trains it on a slice of the batch.

Gradients are packed into flat buckets. Backward finishes the last layers first, so their bucket
is already being averaged while the earlier layers are still computed.

    compute   forward | backward: layer 3  layer 2  layer 1 |       | step
    network                                [ all-reduce 3 ][ 2 ][ 1 ]

With S bytes of weights on W ranks, a rank keeps the weights, the gradients and all of the
optimizer's state, and sends 2S(W-1)/W bytes a step. Paper: Li et al., arXiv 2006.15704.

    torchrun --nproc_per_node=2 train_ddp.py      # with common.py and fourways/ beside it

The class needs only torch 2.11 or later. In your own loop, after `dist.init_process_group()`:

    from train_ddp import AllReduceOptimizer

    optimizer = AllReduceOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
    for inputs, targets in batches:  # this rank's slice of each batch
        optimizer.zero_grad()
        loss_fn(model(inputs), targets).backward()
        optimizer.step()
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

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
        optimizer = (_StepForTorchDDP if job.args.stock else AllReduceOptimizer)(
            job.param_groups(model),
            job.optimizer_class,
            model=model,
            max_grad_norm=job.args.clip_grad,
            **job.optimizer_options,
        )
        forward, no_sync = model, optimizer.no_sync
        if job.args.stock:
            optimizer.close()  # its hooks would average a second time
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


BUCKET_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}  # "cuda" stands for any accelerator
FIRST_BUCKET_BYTES = 1 << 19
DRIFT = 1e-5  # the replicas' fingerprints may differ by this much, to allow for rounding
DRIFTED = (
    "the ranks' weights have drifted apart: give every rank the same learning rate, as many "
    "backwards, and the same edits of weights and gradients; "
    "if a rank can skip backward, clip with max_grad_norm= and not with clip_grad_norm_"
)

# These methods of the class are the inner optimizer's own, if it has them.
_DELEGATED = (
    "train eval state_dict register_state_dict_pre_hook register_state_dict_post_hook "
    "register_load_state_dict_pre_hook register_load_state_dict_post_hook"
)
_after_backward = torch.autograd.Variable._execution_engine.queue_callback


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

    Every rank builds it, runs backward and steps. The constructor broadcasts `params` from rank 0. Given
    the model, as `params` or as `model`, it broadcasts all of the model's parameters and buffers.

    If you multiply the loss by a factor, set the attribute `loss_scale` to it. `step` divides it out, and
    then clips to `max_grad_norm`, unless that is None. With clipping on, `grad_norm` is the norm before
    clipping. If a gradient is not finite, `step` updates nothing and sets `step_skipped`.
    """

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
            model, params = params, params.parameters()
        self.inner = optimizer_class(params, **options)
        if isinstance(self.inner, torch.optim.LBFGS):
            raise ValueError("LBFGS would search on each rank's own loss: use another optimizer")
        self.group = group
        self.world_size = dist.get_world_size(group)
        self.max_grad_norm = max_grad_norm
        self.loss_scale = 1.0
        self.step_skipped = False
        self.grad_norm: float | None = None
        self.bytes_sent = 0.0
        # Each wait runs inside `timer("wait")`, for a loop that wants to time it.
        self.timer: Callable[[str], AbstractContextManager[Any]] = nullcontext

        self._params: list[Tensor] = []  # the frozen ones too
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._buckets: list[_Bucket] = []
        self._layout: list[tuple[bool, int]] = []  # each parameter's requires_grad and address, as bucketed
        self._sync = True  # false inside `no_sync`
        self._reduction: _Reduction | None = None  # in flight, or finished and not yet stepped
        self._fingerprint = torch.zeros(())  # of the weights as the last step left them
        super().__init__(self.inner.param_groups, self.inner.defaults)  # calls add_param_group
        # They are the same objects, so a scheduler's changes reach the inner optimizer.
        self.param_groups, self.state = self.inner.param_groups, self.inner.state
        for name in _DELEGATED.split():
            if hasattr(self.inner, name):
                setattr(self, name, getattr(self.inner, name))
        if model is not None:
            _broadcast_from_rank_0(list(model.parameters()), list(model.buffers()), group)

    # One step, in running order.

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._reduction = None
        super().zero_grad(set_to_none)

    def _on_gradient(self, param: Tensor) -> None:
        """Backward calls this as it completes each gradient."""
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True would differentiate one rank's gradient: use autograd.grad")
        if not self._sync:
            self._reduction = None  # param.grad has changed, so any earlier average is stale
            return
        reduction = self._reduction
        if not reduction or reduction.finished:  # this is the first gradient of a backward
            reduction = self._reduction = _Reduction(self._current_buckets())
            _after_backward(lambda: self._finish_reduction(reduction))
            _after_backward(self._queue_check_for_torch_ddp)
        if id(param) in reduction.sent_grads:
            raise RuntimeError(
                "a gradient accumulated after it was sent: checkpoint with use_reentrant=False"
            )
        reduction.ready.add(id(param))
        # All ranks must send in the same order, so a full bucket may wait its turn.
        while reduction.unsent and reduction.unsent[-1].members.keys() <= reduction.ready:
            self._send_bucket(reduction)

    def _send_bucket(self, reduction: _Reduction) -> None:
        """Pack the next bucket's gradients, make them views of the pack, and start to average it."""
        bucket = reduction.unsent.pop()
        flat, grads, views = bucket.columns[0].new_empty(bucket.size), [], []
        for key, (param, place) in bucket.members.items():
            if (grad := param.grad) is None:
                reduction.unused[key] = param
                grad = torch.zeros_like(param)
            grads.append(grad)
            param.grad = reduction.sent_grads[key] = view = flat.as_strided(*place)
            views.append(view)
        torch._foreach_copy_(views, grads)
        reduction.flat_grads.append(flat.div_(self.world_size))
        self._all_reduce(reduction, flat, dist.ReduceOp.SUM)

    def _all_reduce(self, reduction: _Reduction, tensor: Tensor, op: dist.ReduceOp.RedOpType) -> None:
        reduction.works.append(dist.all_reduce(tensor, op, group=self.group, async_op=True))
        self.bytes_sent += 2 * tensor.nbytes * (self.world_size - 1) / self.world_size

    def _finish_reduction(self, reduction: _Reduction) -> None:
        """When backward ends, send the buckets that it left incomplete, and wait for all of them."""
        while reduction.unsent:
            self._send_bucket(reduction)
        # With this rank's fingerprint f, a MAX all-reduce of [f, -f, used] gives max(f), -min(f), and
        # whether any rank used each parameter.
        used = torch.tensor([key not in reduction.unused for key in reduction.sent_grads])
        fingerprint = self._fingerprint.to(self._params[0].device)
        step_info = torch.hstack([fingerprint, -fingerprint, used.to(fingerprint, non_blocking=True)])
        self._all_reduce(reduction, step_info, dist.ReduceOp.MAX)
        with self.timer("wait"):
            for work in reduction.works:
                work.wait()
        reduction.finished = True
        reduction.drift = step_info[:2].sum()  # max(f) - min(f)
        if reduction.unused:  # `tolist` waits for the device, so we read the flags only if we must
            for key, used_anywhere in zip(reduction.sent_grads, step_info[2:].tolist(), strict=True):
                if not used_anywhere:  # None, as in one process, so that weight decay leaves it alone
                    reduction.unused[key].grad = reduction.sent_grads[key] = None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure:  # the inner optimizer decides at which weights to call it, and how often
            loss = self.inner.step(lambda: self._evaluate(closure))
        elif self._unscale_and_clip():
            self.inner.step()
        if buckets := self._current_buckets():
            self._fingerprint = _fingerprint(buckets)
        return loss

    def _unscale_and_clip(self) -> bool:
        """Make the averaged gradients ready for the update, and return whether they are finite."""
        reduction = self._reduction or _Reduction(self._current_buckets())
        self._reduction = None
        if not reduction.finished:  # no backward has averaged them
            self._finish_reduction(reduction)
        grads = reduction.flat_grads  # the same memory as each `param.grad`, unless one has been replaced
        if any(param.grad is not reduction.sent_grads.get(id(param)) for param in self._params):
            grads = [param.grad for param in self._params if param.grad is not None]

        # Every rank holds the same gradients, so all get the same norm without communicating.
        norms = [grad.norm(dtype=torch.promote_types(grad.dtype, torch.float32)) for grad in grads]
        total = nn.utils.get_total_norm(norms) / self.loss_scale
        with self.timer("wait"):  # an ordinary step's only wait for the device
            norm, drift = torch.stack([total, reduction.drift.to(total)]).tolist()
        if drift > DRIFT:
            raise RuntimeError(DRIFTED)
        self.step_skipped = not math.isfinite(norm)
        divisor = self.loss_scale
        if self.max_grad_norm is not None:
            self.grad_norm = norm
            divisor *= max(1, (norm + 1e-6) / self.max_grad_norm)
        if grads and divisor != 1:
            torch._foreach_div_(grads, divisor)
        return not self.step_skipped

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        if not self._unscale_and_clip():
            self.zero_grad()  # an optimizer leaves a parameter alone if it has no gradient
        return loss

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients without communicating."""
        before, self._sync = self._sync, False
        try:
            yield
        finally:
            self._sync = before

    # Guards.

    def _queue_check_for_torch_ddp(self) -> None:
        """Raise if a later callback of this backward, as DistributedDataParallel's, rewrites a gradient."""

        def versions() -> list[tuple[int, int]]:
            return [(id(grad), grad._version) for param in self._params if (grad := param.grad) is not None]

        before = versions()

        def check() -> None:
            if versions() != before:
                raise RuntimeError(
                    "the model is wrapped in DistributedDataParallel, or has a second optimizer that "
                    "averages its gradients: use the model unwrapped, and close() the other optimizer"
                )

        _after_backward(check)  # queued from within a callback, it runs after all the others

    # Setting up, saving and loading.

    def _current_buckets(self) -> list[_Bucket]:
        """The buckets, made anew if a parameter has been frozen, unfrozen or moved."""
        now = [(param.requires_grad, param.data_ptr()) for param in self._params]
        if now != self._layout:
            self._layout = now
            self._buckets = _make_buckets([param for param in self._params if param.requires_grad])
        return self._buckets

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every rank calls this: the new parameters take rank 0's values."""
        super().add_param_group(param_group)
        _broadcast_from_rank_0(param_group["params"], [], self.group)
        owner = weakref.ref(self)  # the hooks must not keep a dropped optimizer alive

        def hook(param: Tensor) -> None:
            if optimizer := owner():
                optimizer._on_gradient(param)

        for param in param_group["params"]:
            if param.is_floating_point() or param.is_complex():
                trainable = param.requires_grad
                param.requires_grad_()  # a frozen parameter gets a hook too, in case it is unfrozen later
                self._hooks.append(param.register_post_accumulate_grad_hook(hook))
                param.requires_grad_(trainable)
                self._params.append(param)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """This and `state_dict()` do not communicate. The dict is the inner optimizer's."""
        self.inner.load_state_dict(state_dict)
        self.param_groups, self.state = self.inner.param_groups, self.inner.state

    def sync_buffers(self, model: nn.Module) -> None:
        """Average the model's BatchNorm statistics. Every rank calls this."""
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                dist.all_reduce(buffer.div_(self.world_size), group=self.group)

    def close(self) -> None:
        """Remove the hooks from the parameters."""
        for hook in self._hooks:
            hook.remove()


class _Reduction:
    """The state of one backward's all-reduces. A parameter's key is its `id`, which is quicker to hash."""

    def __init__(self, buckets: list[_Bucket]) -> None:
        self.unsent = list(buckets)  # they leave from the end of this list
        self.ready: set[int] = set()  # parameters whose gradient is complete
        self.unused: dict[int, Tensor] = {}  # parameters that this rank sent as zeros, for lack of a gradient
        self.sent_grads: dict[int, Tensor | None] = {}  # each sent parameter's part of `flat_grads`
        self.flat_grads: list[Tensor] = []  # the flat gradients of each sent bucket
        self.drift = torch.zeros(())  # the largest difference between two ranks' fingerprints
        self.works: list[dist.Work] = []
        self.finished = False


class _StepForTorchDDP(AllReduceOptimizer):
    """For --stock. DistributedDataParallel averages the gradients, so this only clips, skips and steps."""

    def _finish_reduction(self, reduction: _Reduction) -> None:
        size = sum(param.nbytes for param in self._params if param.requires_grad)
        self.bytes_sent += 2 * size * (self.world_size - 1) / self.world_size


# ------------------------------------------ Buckets ------------------------------------------


class _Bucket:
    """Parameters whose gradients travel as one flat tensor."""

    def __init__(self, params: list[Tensor]) -> None:
        self.columns = list(map(_middle_column, params))  # for the fingerprint, and for their dtype
        self.members = {}  # by its `id`: each parameter, and its gradient's place in the flat tensor
        self.size = 0
        for param in params:  # fused optimizers need a gradient in its parameter's memory order
            place = param.shape, torch.empty_like(param, device="meta").stride(), self.size
            self.members[id(param)] = param, place
            self.size += param.numel()


def _make_buckets(params: list[Tensor]) -> list[_Bucket]:
    """Group the parameters: biases and norms first, and then the rest in the order of forward."""
    # Buckets are reduced in reverse order, so bucket 0 leaves when backward ends and overlaps nothing.
    # Hence the first buckets are small. Biases and norms go into them too: they come from every layer,
    # so their bucket fills last, and anywhere else it would hold up the rest.
    buckets: list[list[Tensor]] = []
    # They grow fourfold, up to BUCKET_BYTES, or to about an eighth of the model so that there are several.
    eighth = FIRST_BUCKET_BYTES + sum(param.nbytes for param in params) // 8
    bytes_left = 0
    kind = None
    for param in sorted(params, key=lambda param: (param.dim() > 1, str(param.dtype))):
        if param.nbytes > bytes_left or kind != (param.dtype, param.device):
            bytes_left = min(
                FIRST_BUCKET_BYTES * 4 ** len(buckets),
                eighth,
                BUCKET_BYTES["cpu" if param.is_cpu else "cuda"],
            )
            kind = param.dtype, param.device
            buckets.append([])
        buckets[-1].append(param)
        bytes_left -= param.nbytes
    return list(map(_Bucket, buckets))


# ---------------------------------- Keeping the replicas equal ----------------------------------


@torch.no_grad()
def _broadcast_from_rank_0(
    params: list[Tensor], buffers: list[Tensor], group: dist.ProcessGroup | None
) -> None:
    for param in params:
        value = param.contiguous()
        dist.broadcast(value, group=group, group_src=0)
        param.copy_(value)
    if buffers:  # pickled, because a backend cannot send every dtype and layout
        values = [buffer.cpu() for buffer in buffers]
        dist.broadcast_object_list(values, group=group, group_src=0)
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(value)


def _fingerprint(buckets: list[_Bucket]) -> Tensor:
    """A checksum of the weights, apart from their scale. To be cheap, it reads one column of each tensor."""
    device = buckets[0].columns[0].device
    sample = torch.cat([torch.cat(bucket.columns).to(device) for bucket in buckets]).real.float()
    projection = torch.ones_like(sample).cumsum(0).cos()  # in a plain sum, changes often cancel
    return (sample * projection).sum() / (sample.norm() + 1e-30)


def _middle_column(param: Tensor) -> Tensor:
    while param.dim() > 1 and param.numel():
        param = param.select(1, param.shape[1] // 2)
    return param.flatten()


if __name__ == "__main__":
    main()
