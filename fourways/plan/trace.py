"""Record the memory and the FLOPs of one forward and backward pass, operation by operation."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import flop_registry

from fourways.cut import traced
from fourways.job.memory import Extent, Tensors
from fourways.nested import tensors_in

# The step time leaves attention out. torch has FLOP formulas for these kernels only in its newer versions.
ATTENTION = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward,
)

Layer = Callable[[Any], Any]  # a module, or the loss


class LayerTrace(NamedTuple):
    """What one layer needs for one micro-batch. Everything but `flops` is in bytes."""

    kept: float  # what its forward adds to the live tensors
    outputs: float
    output_gradients: float
    weight_gradients: float
    flops: float  # of the matrix products and convolutions, forward and backward
    # These have an entry for each new tensor that the layer makes, in forward and then in backward.
    live: np.ndarray  # the live tensors at that moment, less those that were alive before the layer
    complete: np.ndarray  # the layer's weight gradients that are complete at that moment


class Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool


def record(
    layers: Sequence[Layer], inputs: Any, trainable: list[Tensor], autocast: torch.autocast
) -> list[LayerTrace]:
    """Run forward and backward. The last of the layers must return the loss."""
    recorder = Recorder()
    with recorder, autocast:
        loss = recorder.forward(layers, inputs)
    hooks = [param.register_post_accumulate_grad_hook(recorder.note_gradient) for param in trainable]
    with recorder:
        loss.backward()
    for hook in hooks:
        hook.remove()
    return [tally.as_trace() for tally in recorder.tallies]


@dataclass
class Tally:
    """A `LayerTrace` while it is being recorded."""

    live_before: int
    kept: int = 0
    outputs: int = 0
    output_gradients: int = 0
    weight_gradients: int = 0
    flops: int = 0
    live: list[int] = field(default_factory=list)
    complete: list[int] = field(default_factory=list)

    def as_trace(self) -> LayerTrace:
        return LayerTrace(
            kept=self.kept,
            outputs=self.outputs,
            output_gradients=self.output_gradients,
            weight_gradients=self.weight_gradients,
            flops=self.flops,
            live=np.array(self.live, dtype=float),
            complete=np.array(self.complete, dtype=float),
        )


class Recorder(Tensors):
    """Charges each operation that runs within it to the layer that is in forward or in backward."""

    def __init__(self) -> None:
        super().__init__()
        self.tallies: list[Tally] = []  # one for each layer; layers that are built alike share one
        self.current = Tally(live_before=0)

    def forward(self, layers: Sequence[Layer], values: Any) -> Any:
        """Of several blocks that are built alike and keep the form of their inputs, only the first runs."""
        repeatable: dict[tuple[object, ...], Tally] = {}
        hooked_nodes: set[torch.autograd.graph.Node] = set()
        for layer in layers:
            input_forms = forms(values)
            layer_structure = structure(layer)
            key = (input_forms, layer_structure)
            if key in repeatable:
                self.tallies.append(repeatable[key])
                continue

            tally = Tally(live_before=self.live)
            self.tallies.append(tally)
            self.current = tally
            values = layer(values)  # this frees the inputs, unless the layer has saved them
            tally.kept = self.live - tally.live_before
            tally.outputs = size_of(values)
            tally.output_gradients = size_of(
                [tensor for tensor in tensors_in(values) if tensor.requires_grad]
            )

            # Backward enters the layer at the nodes that made its outputs.
            nodes = {tensor.grad_fn for tensor in tensors_in(values) if tensor.grad_fn}
            for node in nodes - hooked_nodes:
                node.register_prehook(functools.partial(self.enter_backward, tally))
                hooked_nodes.add(node)
            if layer_structure is not None and forms(values) == input_forms:
                repeatable[key] = tally
        return values

    def enter_backward(self, tally: Tally, output_gradients: object) -> None:
        self.current = tally

    def note_gradient(self, param: Tensor) -> None:
        """Count a finished gradient and free it, as each strategy keeps gradients in its own way."""
        self.current.weight_gradients += param.nbytes
        param.grad = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = super().__torch_dispatch__(func, types, args, kwargs)
        operator = getattr(func, "overloadpacket", None)  # a higher-order operator has none
        if operator in flop_registry and operator not in ATTENTION:
            count_flops = flop_registry[operator]
            self.current.flops += count_flops(*args, out_val=results)
        return results

    def follows(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided

    def extent(self, storage: torch.UntypedStorage, new: bool) -> Extent:
        size = storage.nbytes() if new else 0  # the weights and the inputs were there before
        tally = self.current
        tally.live.append(self.live + size - tally.live_before)
        tally.complete.append(tally.weight_gradients)
        return Extent(start=0, size=size, borrowed=False)


def size_of(values: object) -> int:
    """The bytes of the tensors in a nested value. A tensor that occurs twice counts once."""
    return sum(tensor.nbytes for tensor in set(tensors_in(values)))


def forms(values: object) -> tuple[Form, ...]:
    return tuple(Form(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors_in(values))


def structure(layer: Layer) -> tuple[object, ...] | None:
    """A value that is equal for blocks that are built alike, or None if we cannot tell how one is built."""
    if not isinstance(layer, nn.Module) or isinstance(layer, traced.Layer):
        return None
    weight_forms = forms(list(layer.parameters()))
    if not weight_forms:
        return None
    modules = tuple((type(module), module.extra_repr()) for module in layer.modules())
    return weight_forms, modules


def attention_as_on_cuda() -> AbstractContextManager[object]:
    """Within this context, attention has no dropout.

    With dropout, the CPU's attention keeps its whole matrix of scores. CUDA's fused kernels do not.
    """

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *rest: Any,
        **options: Any,
    ) -> Tensor:
        return scaled_dot_product_attention(query, key, value, attn_mask, 0.0, *rest, **options)

    return mock.patch("torch.nn.functional.scaled_dot_product_attention", attend)
