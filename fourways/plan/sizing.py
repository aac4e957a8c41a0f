"""What the whole model, or each stage of it, needs for one micro-batch of any size."""

import argparse
import copy
import functools
import itertools
import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor, nn

from fourways.data.batch import call
from fourways.data.loader import Loader
from fourways.job.recipe import autocast
from fourways.models.loss import Loss, load_loss
from fourways.models.own_loss import OwnLoss
from fourways.models.precision import cast_weights
from fourways.plan import fake_model, trace
from fourways.plan.trace import LayerTrace, size_of
from fourways.world import CPU, World

# We trace batches of these two sizes. A tensor's size at any other batch lies on the line through them.
FEW_ROWS = 2
MORE_ROWS = 4
# CUDA's autocast leaves norms and softmax in float32, so its activations are up to this many times the CPU's.
CUDA_AUTOCAST = 1.28
SCAN_SECONDS = 5  # the most that we spend in looking for the longest sample
FLOAT32_BYTES = 4
HALF_BYTES = 2

Size = TypeVar("Size", float, np.ndarray)  # one size, or one for each moment


class Peak(NamedTuple):
    gradients: float
    activations: float


class Portion(NamedTuple):
    """The whole model or a run of its layers, with one micro-batch. Sizes are in bytes."""

    params: Sequence[Tensor]  # the trainable ones
    trainable: int
    weights: int  # with the frozen weights and the buffers
    masters: int  # the float32 copies of the half-precision weights; their gradients take as much again
    state: int  # of a stock optimizer, with the masters
    # These three have an entry for each moment of forward and backward.
    activations: np.ndarray  # what forward and backward have made and still hold
    complete: np.ndarray  # this micro-batch's gradients that are complete
    accumulated: np.ndarray  # the gradients in `param.grad`, with those of earlier micro-batches
    kept: float  # the activations that stay alive from forward to backward
    inputs: float
    input_gradients: float
    outputs: float  # for the next stage
    result: float  # the last stage's outputs, which a pipeline holds through backward
    flops: float  # of the matrix products and convolutions, forward and backward

    def peak(self, gradients: np.ndarray, gradients_at_step: float) -> Peak:
        """The worst moment, given the gradients at each moment of backward and in the optimizer's step."""
        totals = gradients + self.activations
        moment = np.argmax(totals)
        if gradients_at_step > totals[moment]:
            return Peak(gradients_at_step, activations=0)
        return Peak(gradients[moment], self.activations[moment])


class Measurement(NamedTuple):
    """The model at one precision. Each list has a trace for each layer, and then one for the loss."""

    weights: dict[Tensor, Tensor]  # each parameter's data, as it was cast
    few_rows: list[LayerTrace]
    more_rows: list[LayerTrace]


class ModelSizes:
    """What the strategies' formulas start from. Each method takes the flags of one setting as `args`."""

    def __init__(self, args: argparse.Namespace, world: World, loader: Loader) -> None:
        self.loader, self.samples_read = with_extreme_samples(loader)
        self.two_samples = self.loader.first(2)
        self.loss = Loss(self.loader, load_loss(args.loss), OwnLoss(), class_dimension=-1, is_split=False)
        self.model = fake_model.build(self.loader, world)
        self.built_weights = weights_of(self.model.whole)
        self.measurements: dict[tuple[str, bool], Measurement] = {}  # by --precision, and `half_weights`

    def batch_bytes(self, args: argparse.Namespace, replicas: int) -> float:
        """The inputs and targets of one replica's slice of a batch."""
        sample_bytes = size_of(self.two_samples) / 2
        return sample_bytes * math.ceil(args.batch_size / replicas)

    def whole(self, args: argparse.Namespace, replicas: int, float32_weights: bool = False) -> Portion:
        (portion,) = self.stages(args, [len(self.model.layers)], replicas, float32_weights)
        return portion

    def stages(
        self, args: argparse.Namespace, balance: list[int], replicas: int, float32_weights: bool = False
    ) -> list[Portion]:
        """With `float32_weights`, the weights are not cast to bfloat16 under any --precision."""
        half_weights = args.precision == "bf16-weights" and not float32_weights
        key = (args.precision, half_weights)
        if key not in self.measurements:
            self.measurements[key] = self.measure(args, half_weights)
        measurement = self.measurements[key]

        rows = math.ceil(args.batch_size / replicas / args.micro_batches)
        pairs = zip(measurement.few_rows, measurement.more_rows, strict=True)
        traces = [extrapolate(few, more, rows) for few, more in pairs]
        if device_kind(args) == "cuda" and args.precision != "fp32":
            traces = [under_cuda_autocast(layer) for layer in traces]
        bounds = [0, *itertools.accumulate(balance)]
        return [
            self.portion(args, measurement.weights, traces, start, stop)
            for start, stop in itertools.pairwise(bounds)
        ]

    def measure(self, args: argparse.Namespace, half_weights: bool) -> Measurement:
        """Cast the model as a script would, trace it, and undo the cast."""
        cast_weights(self.model.whole, args.precision, half_weights)
        measurement = Measurement(
            weights=weights_of(self.model.whole),
            few_rows=self.trace_batch(args, FEW_ROWS),
            more_rows=self.trace_batch(args, MORE_ROWS),
        )
        for param, data in self.built_weights.items():
            param.data = data
        return measurement

    def trace_batch(self, args: argparse.Namespace, rows: int) -> list[LayerTrace]:
        batch = self.loader.first(rows)

        def loss_of(outputs: Any) -> Tensor:
            counted, _ = self.loss.counted(outputs, batch)
            return counted.mean

        layers: Sequence[trace.Layer] = self.model.layers
        if self.model.why_uncut:
            layers = [functools.partial(call, self.model.whole)]
        params = [param for param in self.built_weights if param.requires_grad]
        attention = trace.attention_as_on_cuda() if device_kind(args) == "cuda" else nullcontext()
        with attention:
            return trace.record([*layers, loss_of], batch.inputs, params, autocast(args, CPU))

    def portion(
        self,
        args: argparse.Namespace,
        weights: dict[Tensor, Tensor],
        traces: list[LayerTrace],
        start: int,
        stop: int,
    ) -> Portion:
        """The layers from `start` up to `stop`. The portion that ends the model runs the loss too."""
        is_last = stop == len(self.model.layers)
        own_traces = traces[start:] if is_last else traces[start:stop]
        inputs = traces[start - 1].outputs if start > 0 else 0
        input_gradients = traces[start - 1].output_gradients if start > 0 else 0
        outputs = traces[stop - 1].outputs

        layers = nn.ModuleList(self.model.layers[start:stop])
        params = [param for param in layers.parameters() if param.requires_grad]
        trainable = size_of([weights[param] for param in params])
        all_weights = size_of([weights[param] for param in layers.parameters()])
        in_half = sum(param.numel() for param in params if weights[param].itemsize == HALF_BYTES)
        masters = FLOAT32_BYTES * in_half
        stepped = trainable - HALF_BYTES * in_half + masters  # the optimizer steps the masters instead

        complete = complete_gradients(own_traces)
        accumulated = np.maximum(complete, trainable) if args.micro_batches > 1 else complete
        return Portion(
            params=params,
            trainable=trainable,
            weights=all_weights + size_of(list(layers.buffers())),
            masters=masters,
            state=stepped * states_per_weight(args) + masters,
            activations=live_activations(own_traces, inputs),
            complete=complete,
            accumulated=accumulated,
            kept=inputs + sum(layer.kept for layer in own_traces),
            inputs=inputs,
            input_gradients=input_gradients,
            outputs=0 if is_last else outputs,
            result=outputs if is_last else 0,
            flops=sum(layer.flops for layer in own_traces),
        )


def live_activations(traces: list[LayerTrace], inputs: float) -> np.ndarray:
    """While a layer runs, in forward or in backward, the layers before it hold what they have kept."""
    moments = []
    kept_before = inputs
    for layer in traces:
        moments.append(layer.live + kept_before)
        kept_before += layer.kept
    return np.concatenate(moments)


def complete_gradients(traces: list[LayerTrace]) -> np.ndarray:
    """While a layer runs in backward, the gradients of the layers after it are complete."""
    moments = []
    complete_after = sum(layer.weight_gradients for layer in traces)
    for layer in traces:
        complete_after -= layer.weight_gradients
        moments.append(layer.complete + complete_after)
    return np.concatenate(moments)


def extrapolate(few: LayerTrace, more: LayerTrace, rows: int) -> LayerTrace:
    """A layer's trace for a batch of `rows`, from its traces at two sizes. The weights do not grow."""
    reach = (rows - FEW_ROWS) / (MORE_ROWS - FEW_ROWS)

    def on_line(at_few: Size, at_more: Size) -> Size:
        return at_few + (at_more - at_few) * reach

    return few._replace(
        kept=on_line(few.kept, more.kept),
        outputs=on_line(few.outputs, more.outputs),
        output_gradients=on_line(few.output_gradients, more.output_gradients),
        flops=on_line(few.flops, more.flops),
        live=on_line(few.live, more.live),
    )


def under_cuda_autocast(layer: LayerTrace) -> LayerTrace:
    return layer._replace(kept=layer.kept * CUDA_AUTOCAST, live=layer.live * CUDA_AUTOCAST)


def weights_of(model: nn.Module) -> dict[Tensor, Tensor]:
    return {param: param.data for param in model.parameters()}


def device_kind(args: argparse.Namespace) -> str:
    """A plan is for CUDA cards unless --device cpu is given, whatever this machine has."""
    return "cpu" if args.device == "cpu" else "cuda"


def states_per_weight(args: argparse.Namespace) -> int:
    """How many numbers a stock optimizer keeps for each weight."""
    momentum_buffers = 1 if args.momentum else 0
    if args.optimizer == "sgd":
        return momentum_buffers
    if args.optimizer == "rmsprop":
        return 1 + momentum_buffers
    return 2


def with_overrides(args: argparse.Namespace, **overrides: object) -> argparse.Namespace:
    """A copy of `args`, in which some flags have other values."""
    return argparse.Namespace(**(vars(args) | overrides))


def with_extreme_samples(loader: Loader) -> tuple[Loader, int]:
    """A loader of only the longest and the shortest sample, and the number of samples that were read.

    Its batches are as large as any can be, and they are padded, so the model has to use its mask.
    """
    if not loader.own_data or hasattr(loader.train, "load_batch"):
        return loader, loader.samples  # all samples have one size
    sizes: dict[int, int] = {}
    deadline = time.monotonic() + SCAN_SECONDS
    for drawn in np.random.default_rng(0).permutation(len(loader.train)):
        index = int(drawn)
        sample = loader.train[index]
        sizes[index] = size_of(loader.collate([sample, sample]))
        if time.monotonic() > deadline:
            break
    longest = max(sizes, key=lambda index: sizes[index])
    shortest = min(sizes, key=lambda index: sizes[index])
    extremes = copy.copy(loader)
    extremes.train = [loader.train[longest], loader.train[shortest]]
    return extremes, len(sizes)
