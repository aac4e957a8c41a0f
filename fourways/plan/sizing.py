"""What a model needs in a step, from a run on fake tensors, which have shapes and no memory."""

import argparse
import functools
import importlib.util
import itertools
import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import flop_registry

from fourways.cut import cut
from fourways.cut.traced import Layer
from fourways.data.batch import call
from fourways.data.loader import Loader
from fourways.job.memory import Extent, Tensors
from fourways.job.recipe import autocast
from fourways.models.builder import Builder
from fourways.models.loss import Loss
from fourways.nested import tensors
from fourways.world import CPU, World

ROWS = (2, 4)  # a tensor's size at any batch lies on the line through its sizes at these
CUDA_AUTOCAST = 1.28  # at most, times the CPU's activations, as it leaves norms and softmax in float32
SCAN_SECONDS = 5  # at most, are spent in looking for the longest sample
# The step time leaves attention out. torch has FLOP formulas for these kernels only in its newer versions.
ATTENTION = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward,
)


class Portion(NamedTuple):
    """The whole model or a run of its layers, with one micro-batch. All is in bytes."""

    params: Sequence[Tensor]  # the trainable ones
    trainable: int
    weights: int  # frozen ones and buffers too
    widened: int  # the float32 gradients that a stock optimizer's masters get
    state: int  # of the plain optimizer, with float32 masters behind half-precision weights
    activations: np.ndarray  # after each operation: what forward and backward have made and still hold
    complete: np.ndarray  # and the gradients that are complete by then
    accumulated: np.ndarray  # and those in `param.grad`, with earlier micro-batches'
    kept: float  # from forward to backward
    inputs: float
    returned: float  # the inputs' gradients
    outputs: float  # for the next stage
    result: float  # the last stage's outputs, which a pipeline holds through backward
    flops: float  # of the products and convolutions, forward and backward

    def worst(self, gradients: np.ndarray, at_step: float) -> tuple[float, float]:
        """Gradients and activations at the peak, given the gradients after each operation and at the step."""
        peak = np.argmax(gradients + self.activations)
        return max((gradients[peak], self.activations[peak]), (at_step, 0), key=sum)


class Trace(Tensors):
    """Forward and backward through the layers, and then the loss. A block that repeats runs only once."""

    def __init__(self, layers: Sequence[Any], inputs: Any, autocast: torch.autocast) -> None:
        super().__init__()
        self.sources: list[int] = []  # for each layer, the one that ran in its place
        # For each layer: the bytes that its forward adds, its outputs, their gradients, and its weights'.
        # Then its FLOPs.
        self.sizes = np.zeros((len(layers), 5))
        # For each operation: its layer, the bytes above those alive before that layer, and `sizes[layer, 3]`.
        self.operations: list[tuple[int, int, float]] = []
        repeatable: dict[str, int] = {}
        hooked: set[Any] = set()
        values = inputs
        with self, autocast:
            for number, layer in enumerate(layers):
                form = shapes(values)
                kind = str((form, signature(layer) or number))
                self.sources.append(repeatable.get(kind, number))
                if kind in repeatable:
                    continue
                begin = functools.partial(self.begin, number, self.live)
                begin()
                values = layer(values)
                returned = size_of([tensor for tensor in tensors(values) if tensor.requires_grad])
                self.sizes[number, :3] = self.live - self.before, size_of(values), returned
                for node in {tensor.grad_fn for tensor in tensors(values) if tensor.grad_fn} - hooked:
                    node.register_prehook(begin)  # backward reaches this layer
                    hooked.add(node)
                if shapes(values) == form:
                    repeatable[kind] = number
        self.loss = values

    def begin(self, layer: int, before: int, *_: object) -> None:
        self.layer = layer
        self.before = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = super().__torch_dispatch__(func, types, args, kwargs)
        operator = getattr(func, "overloadpacket", None)
        if operator in flop_registry and operator not in ATTENTION:
            self.sizes[self.layer, 4] += flop_registry[operator](*args, out_val=results)
        return results

    def follows(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided

    def extent(self, storage: torch.UntypedStorage, new: bool) -> Extent:
        size = storage.nbytes() if new else 0  # the weights and the inputs were there before
        self.operations.append((self.layer, self.live + size - self.before, self.sizes[self.layer, 3]))
        return Extent(0, size, False)

    def complete(self, param: Tensor) -> None:
        self.sizes[self.layer, 3] += param.nbytes
        param.grad = None


def attend_as_cuda(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0, *rest: Any, **options: Any
) -> Tensor:
    """With dropout, the CPU's attention keeps its whole matrix of scores. CUDA's fused kernels do not."""
    return torch._C._nn.scaled_dot_product_attention(query, key, value, attn_mask, 0, *rest, **options)


def shapes(values: Any) -> list[tuple[torch.Size, torch.dtype, bool]]:
    return [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors(values)]


def size_of(values: Any) -> int:
    return sum(tensor.nbytes for tensor in set(tensors(values)))


def signature(layer: Any) -> Any:
    """It is the same for blocks that are built alike. A traced layer, or one without weights, has none."""
    weights = (
        shapes(list(layer.parameters()))
        if isinstance(layer, nn.Module) and not isinstance(layer, Layer)
        else []
    )
    return weights and (weights, [(type(module), module.extra_repr()) for module in layer.modules()])


def without_weights(kind: str) -> AbstractContextManager[Any]:
    """Within this, transformers' `from_pretrained` builds a model from its config alone."""
    if kind not in ("hf", "file") or not importlib.util.find_spec("transformers"):
        return nullcontext()
    from transformers import PreTrainedModel

    def from_config(cls: Any, name: str, config: Any = None, **options: Any) -> nn.Module:
        config = config or cls.config_class.from_pretrained(name, **options)
        return cls._from_config(config, attn_implementation=options.get("attn_implementation"))

    return mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(from_config))


def drop_memory(module: nn.Module, name: str, param: nn.Parameter) -> None:
    """Put a parameter on the meta device as it is registered, before anything is written to its memory."""
    if not param.is_meta:
        torch.utils.swap_tensors(param, nn.Parameter(param.detach().to("meta"), param.requires_grad))


def keep_longest(loader: Loader) -> int:
    """Keep the longest and the shortest sample, so that batches are padded. Returns how many were read."""
    if not loader.own_data or hasattr(loader.train, "load_batch"):
        return loader.samples
    sizes = {}
    deadline = time.monotonic() + SCAN_SECONDS
    for index in map(int, np.random.default_rng(0).permutation(len(loader.train))):
        sizes[index] = size_of(loader.collate([loader.train[index]] * 2))
        if time.monotonic() > deadline:
            break
    loader.train = [loader.train[pick(sizes, key=sizes.__getitem__)] for pick in (max, min)]
    return len(sizes)


class ModelSizes:
    """What the strategies' formulas start from. `args` has the flags of the setting that is asked about."""

    def __init__(self, args: argparse.Namespace, world: World, loader: Loader) -> None:
        self.args = args
        self.kind = "cpu" if args.device == "cpu" else "cuda"  # which of a script's bucket sizes apply
        self.states = {"sgd": bool(args.momentum), "rmsprop": 1 + bool(args.momentum)}.get(args.optimizer, 2)
        self.loader = loader
        self.samples_read = keep_longest(loader)
        self.sample = loader.first(2)
        self.builder = Builder(args, world, loader)
        self.loss = Loss(args, loader)
        self.whole = self.build()
        self.built = self.weights()
        self.casts: dict[object, tuple[dict[Tensor, Tensor], list[Trace]]] = {}
        # The layers as the pipeline's script numbers them, or else the model as one layer, and why.
        self.layers: list[nn.Module] = list(self.whole._modules.values())  # type: ignore[arg-type]
        self.cannot_cut: ValueError | None = None
        try:
            if type(self.whole).forward is not nn.Sequential.forward:
                sample = loader.short(self.whole).inputs
                self.layers = list(cut(self.whole, 2, sample, keywords=loader.keywords, check=False))
        except ValueError as error:
            self.layers = [self.whole]
            self.cannot_cut = error

    def build(self) -> nn.Module:
        with (
            nn.modules.module.register_module_parameter_registration_hook(drop_memory),
            without_weights(self.builder.kind),
        ):
            model = self.builder.build(lazy=self.builder.kind != "image")
        fakes: dict[Tensor, nn.Parameter] = {}
        with FakeTensorMode(allow_non_fake_inputs=True):  # unlike meta tensors, these obey autocast
            for module in model.modules():
                for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
                    blank = torch.empty_strided(param.shape, param.stride(), dtype=param.dtype)
                    module._parameters[name] = fakes.setdefault(
                        param, nn.Parameter(blank, param.requires_grad)
                    )
        return model

    def weights(self) -> dict[Tensor, Tensor]:
        return {param: param.data for param in self.whole.parameters()}

    def cast(self, half: bool) -> list[Trace]:
        """Cast the model, and return its traces. The precision decides whether frozen weights are widened."""
        key = half, self.args.precision
        weights, traces = self.casts.get(key, (self.built, []))
        for param, data in weights.items():
            param.data = data
        if not traces:
            self.builder.args = self.args
            self.builder.cast(self.whole, half)
            traces = [self.trace(rows) for rows in ROWS]
            self.casts[key] = self.weights(), traces
        return traces

    def batch_bytes(self, replicas: int) -> float:
        return size_of(self.sample) / 2 * math.ceil(self.args.batch_size / replicas)

    def trace(self, rows: int) -> Trace:
        inputs, targets, *_ = self.loader.first(rows)
        layers = [functools.partial(call, self.whole)] if self.cannot_cut else self.layers
        with (
            nullcontext()
            if self.kind == "cpu"
            else mock.patch("torch.nn.functional.scaled_dot_product_attention", attend_as_cuda)
        ):
            trace = Trace(
                [*layers, lambda outputs: self.loss(outputs, targets, None)[0]],
                inputs,
                autocast(self.args, CPU),
            )
        hooks = [p.register_post_accumulate_grad_hook(trace.complete) for p in self.built if p.requires_grad]
        with trace:
            trace.loss.backward()
        for hook in hooks:
            hook.remove()
        return trace

    def model(self, replicas: int, half: bool = True) -> Portion:
        return self.stages([len(self.layers)], replicas, half)[0]

    def stages(self, balance: list[int], replicas: int, half: bool = True) -> list[Portion]:
        """Without `half`, the weights stay in float32 under any --precision."""
        args = self.args
        trace, larger = self.cast(half and args.precision == "bf16-weights")
        reach = (math.ceil(args.batch_size / replicas / args.micro_batches) - ROWS[0]) / (ROWS[1] - ROWS[0])
        sizes = (trace.sizes + (larger.sizes - trace.sizes) * reach)[trace.sources]
        operations = trace.operations + np.subtract(larger.operations, trace.operations) * reach
        if self.kind != "cpu" and args.precision != "fp32":
            sizes[:, 0] *= CUDA_AUTOCAST
            operations[:, 1] *= CUDA_AUTOCAST
        by_layer = [operations[operations[:, 0] == source] for source in trace.sources]
        spans = itertools.pairwise([0, *itertools.accumulate(balance)])
        return [self.portion(start, stop, sizes, by_layer) for start, stop in spans]

    def portion(self, start: int, stop: int, sizes: np.ndarray, operations: list[np.ndarray]) -> Portion:
        layers = nn.ModuleList(self.layers[start:stop])
        inputs, returned = sizes[start - 1, 1:3] if start else (0, 0)
        outputs = sizes[stop - 1, 1]
        last = stop == len(self.layers)
        stop += last  # the last layers have the loss too
        _, activations, complete = np.concatenate([
            operations[layer] + (0, inputs + sizes[start:layer, 0].sum(), sizes[layer + 1 : stop, 3].sum())
            for layer in range(start, stop)
        ]).T  # fmt: skip
        params = [param for param in layers.parameters() if param.requires_grad]
        trainable = size_of(params)
        widened = 2 * size_of([param for param in params if param.itemsize == 2])
        return Portion(
            params,
            trainable,
            size_of([*layers.parameters(), *layers.buffers()]),
            widened,
            (trainable + widened // 2) * self.states + widened,
            activations,
            complete,
            np.maximum(complete, trainable * (self.args.micro_batches > 1)),
            inputs + sizes[start:stop, 0].sum(),
            inputs,
            returned,
            0 if last else outputs,
            outputs if last else 0,
            sizes[start:stop, 4].sum(),
        )
