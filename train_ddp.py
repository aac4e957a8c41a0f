"""Data parallel: each rank holds the whole model and trains it on a slice of the batch.

Gradients are packed into flat buckets. Backward finishes the last layers first, so their bucket
is already being averaged while the earlier layers are still computed.

    compute   forward | backward: layer 3  layer 2  layer 1 |       | step
    network                                [ all-reduce 3 ][ 2 ][ 1 ]

With S bytes of weights on W ranks, a rank keeps the weights, the gradients and all of the
optimizer's state, and sends 2S(W-1)/W bytes a step. Paper: Li et al., arXiv 2006.15704.

    torchrun --nproc_per_node=2 train_ddp.py

In your own loop, after `dist.init_process_group()`, one line changes:

    from train_ddp import AllReduceOptimizer

    optimizer = AllReduceOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
    for inputs, targets in batches:  # this rank's slice of each batch
        optimizer.zero_grad()
        loss_fn(model(inputs), targets).backward()
        optimizer.step()
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

if TYPE_CHECKING:
    from common import Parser

BUCKET_BYTES = {"cpu": 8 << 20, "cuda": 32 << 20}


class AllReduceOptimizer(Optimizer):
    """A stock optimizer whose gradients are averaged over the ranks when `backward()` returns.

    Every rank builds it (which copies rank 0's weights), runs backward and steps. `state_dict()`
    is local. A step with a gradient that is not finite changes nothing and sets `step_skipped`.
    Gradients are divided by `loss_scale`, then clipped to `max_grad_norm`; `grad_norm` is the
    norm before clipping. Other keywords go to `optimizer_class`.
    """

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: Callable[..., Optimizer],
        *,
        group: dist.ProcessGroup | None = None,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        self.inner = optimizer_class(params, **options)
        if isinstance(self.inner, torch.optim.LBFGS):
            raise ValueError("LBFGS would search on each rank's own loss: use another optimizer")
        self.group, self.world_size = group, dist.get_world_size(group)
        self.max_grad_norm, self.loss_scale = max_grad_norm, 1.0
        self.step_skipped, self.bytes_sent = False, 0.0
        self.grad_norm: float | None = None
        self.timer: Callable[[str], AbstractContextManager[Any]] = nullcontext
        self._params: list[Tensor] = []
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._trainable: list[bool] = []
        self._buckets: list[list[Tensor]] = []
        self._flats: list[Tensor] = []
        self._views: dict[Tensor, Tensor] = {}
        self._sync, self._averaged = True, False
        self._works: list[Any] | None = None  # a list only while a backward is being averaged
        super().__init__(self.inner.param_groups, self.inner.defaults)
        self.inner.param_groups, self.inner.state = self.param_groups, self.state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every rank calls this: the new parameters take rank 0's values."""
        super().add_param_group(param_group)
        owner = weakref.ref(self)

        def hook(param: Tensor) -> None:
            if (optimizer := owner()) is not None:
                optimizer._on_gradient(param)

        for param in param_group["params"]:
            value = param.detach().contiguous()
            dist.broadcast(value, group=self.group, group_src=0)
            param.detach().copy_(value)
            if param.is_floating_point() or param.is_complex():
                trainable = param.requires_grad  # frozen ones get a hook too: they may thaw
                self._hooks.append(param.requires_grad_().register_post_accumulate_grad_hook(hook))
                self._params.append(param.requires_grad_(trainable))

    def _begin(self) -> None:
        if self._trainable != (trainable := [param.requires_grad for param in self._params]):
            self._trainable, self._buckets = trainable, _make_buckets(self._params)
        self._works, self._flats, self._views = [], [], {}
        self._unused: set[Tensor] = set()
        self._bucket_of = {param: i for i, bucket in enumerate(self._buckets) for param in bucket}
        self._waiting = [set(bucket) for bucket in self._buckets]

    def _on_gradient(self, param: Tensor) -> None:
        self._averaged = False
        if not self._sync:
            return
        if self._works is None:
            self._begin()
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)
        if param in self._views:
            raise RuntimeError("a gradient grew after it was sent: pass use_reentrant=False")
        self._waiting[self._bucket_of[param]].discard(param)
        # Collectives match by order, so a full bucket waits for those before it.
        while (i := len(self._flats)) < len(self._buckets) and not self._waiting[i]:
            self._launch(self._buckets[i])

    @torch.no_grad()
    def _launch(self, bucket: list[Tensor]) -> None:
        """Pack a bucket's gradients, make them views of the pack, and start to average it."""
        assert self._works is not None
        self._unused.update(param for param in bucket if param.grad is None)
        pieces = [_flat_gradient(param) for param in bucket]
        if bucket is self._buckets[-1]:  # it also says which parameters this rank used
            used = torch.tensor([param not in self._unused for param in self._bucket_of])
            pieces.append(used.to(pieces[0], non_blocking=True))
        flat = (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).div_(self.world_size)
        start = flat.storage_offset()
        for param in bucket:
            dense = param if param.is_contiguous() else torch.empty_like(param, device="meta")
            param.grad = self._views[param] = flat.as_strided(param.shape, dense.stride(), start)
            start += param.numel()
        self._flats.append(flat)
        self._works.append(dist.all_reduce(flat, group=self.group, async_op=True))
        self.bytes_sent += 2 * flat.nbytes * (self.world_size - 1) / self.world_size

    def _finish(self) -> None:
        """Send the buckets that backward left incomplete, and wait for all."""
        for bucket in self._buckets[len(self._flats) :]:
            self._launch(bucket)
        self._wait()
        if self._flats:
            self._flats[-1], used = self._flats[-1].tensor_split([-len(self._bucket_of)])
        if self._unused:  # no gradient on any rank is None, not zero: weight decay must skip it
            for param, anywhere in zip(self._bucket_of, used.tolist(), strict=True):
                if not anywhere:
                    param.grad = None
                    del self._views[param]
        self._averaged = True

    def _wait(self) -> None:
        works, self._works = self._works or [], None
        with self.timer("wait"):
            for work in works:
                work.wait()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if not self._averaged:  # this rank's backward reached none of our parameters
            self._begin()
            self._finish()
        self._averaged = False
        grads = [param.grad for param in self._params if param.grad is not None]
        if all(param.grad is self._views.get(param) for param in self._params):
            grads = self._flats  # the same memory, in a few large pieces
        if self.loss_scale != 1:
            for grad in grads:
                grad.div_(self.loss_scale)
        # Every rank holds the same gradients, so all decide alike without talking.
        norm = nn.utils.get_total_norm(grads)
        self.step_skipped = not norm.isfinite()
        if self.max_grad_norm is not None:
            self.grad_norm = norm.item()
            nn.utils.clip_grads_with_norm_(self._params, self.max_grad_norm, norm)
        if not self.step_skipped:
            self.inner.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._wait()  # something is in flight only if a backward raised
        self._flats, self._views, self._averaged = [], {}, False
        super().zero_grad(set_to_none)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients without communicating."""
        before, self._sync = self._sync, False
        try:
            yield
        finally:
            self._sync = before

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.inner.__setstate__({"state": self.state, "param_groups": self.param_groups})

    def sync_buffers(self, model: nn.Module) -> None:
        """Average the model's BatchNorm statistics. Every rank calls this."""
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                dist.all_reduce(buffer.div_(self.world_size), group=self.group)

    def close(self) -> None:
        """Remove the hooks from the parameters."""
        for hook in self._hooks:
            hook.remove()


def _make_buckets(params: list[Tensor]) -> list[list[Tensor]]:
    """Group the trainable parameters, in the order in which backward should finish them."""
    buckets: list[list[Tensor]] = []
    room = 0
    # Biases and norms go with the first layer, so that a parameter group of their own cannot
    # hold up the rest. Nothing hides the first layers' buckets, so those are small.
    for param in sorted((p for p in params if p.requires_grad), key=lambda p: p.dim() > 1):
        last = buckets[-1][-1] if buckets else param
        if not buckets or param.nbytes > room or (param.dtype, param.device) != (last.dtype, last.device):
            room = min(BUCKET_BYTES["cpu" if param.is_cpu else "cuda"], 1 << 19 + 2 * len(buckets))
            buckets.append([])
        buckets[-1].append(param)
        room -= param.nbytes
    return buckets[::-1]


def _flat_gradient(param: Tensor) -> Tensor:
    """The gradient in the parameter's memory order, which fused optimizers rely on."""
    if param.grad is None:
        return param.new_zeros(param.numel())
    if param.grad.is_sparse:
        raise ValueError("sparse gradients are not supported: build the layer with sparse=False")
    if param.is_contiguous():
        return param.grad.ravel()
    return param.grad.permute(sorted(range(param.dim()), key=param.stride, reverse=True)).ravel()


# ---------------------------------------- The program ----------------------------------------


class _StockOptimizer(AllReduceOptimizer):
    """For --stock: DistributedDataParallel averages, so only clipping and skipping remain."""

    def _begin(self) -> None:
        pass

    def _finish(self) -> None:
        size = sum(param.nbytes for param in self._params if param.requires_grad)
        self.bytes_sent += 2 * size * (self.world_size - 1) / self.world_size


def make_parser() -> Parser:
    if TYPE_CHECKING or not __package__:
        import common
    else:
        from . import common

    parser, own = common.make_parser("ddp", __doc__)
    own.add_argument("--stock", action="store_true", help="use torch's DistributedDataParallel")
    return parser


def main(argv: list[str] | None = None) -> None:
    if TYPE_CHECKING or not __package__:
        import common
    else:
        from . import common

    with common.open_job("ddp", make_parser(), argv) as job:
        args = job.args
        model = job.build_model()
        optimizer = (_StockOptimizer if args.stock else AllReduceOptimizer)(
            job.param_groups(model),
            job.optimizer_class,
            max_grad_norm=args.clip_grad,
            **job.optimizer_options,
        )
        forward, no_sync = model, optimizer.no_sync
        if args.stock:
            optimizer.close()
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


if __name__ == "__main__":
    main()
