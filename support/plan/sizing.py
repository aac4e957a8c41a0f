"""What a model needs in a step, from a run on fake tensors, which have shapes and no memory."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from ..core import take_rows, tensors
from ..cut import cut
from ..data.collate import call
from ..data.loader import Loader
from ..job.memory import Storages
from ..models.task import Task

ROWS = (2, 3)  # a tensor's size at any batch lies on the line through its sizes at these
PADDED_SAMPLES = 256  # at most, are collated to see how long a batch is


class Moment(NamedTuple):
    activations: float  # bytes of all that forward and backward have made and still hold
    gradients: float  # bytes of those that are complete


class Portion(NamedTuple):
    """The whole model or a run of its layers, with one micro-batch. All is in bytes."""

    params: Sequence[Tensor]  # the trainable ones
    weights: int  # frozen ones and buffers too
    state: int  # of the plain optimizer, with float32 masters behind half-precision weights
    moments: list[Moment]  # one for each operation
    kept: float  # from forward to backward
    inputs: float
    returned: float  # the inputs' gradients
    outputs: float

    @property
    def trainable(self) -> int:
        return sum(param.nbytes for param in self.params)

    @property
    def widened(self) -> int:
        """The float32 gradients that a stock optimizer's masters get."""
        return sum(2 * param.nbytes for param in self.params if param.itemsize == 2)

    def worst(self, gradients: Callable[[float], float], at_step: float) -> Moment:
        """`gradients` gives what a strategy holds once so many are complete; `at_step`, after backward."""
        moments = [Moment(moment.activations, gradients(moment.gradients)) for moment in self.moments]
        return max([*moments, Moment(0, at_step)], key=sum)


class Life(NamedTuple):
    """Of one storage. Time counts operations."""

    size: float
    born: int
    died: int


class Crossing(NamedTuple):
    """A tensor that passes from one layer to the next."""

    size: int
    returns: bool  # as a gradient
    number: int | None  # of its storage


class Trace(Storages):
    """Forward and backward through some layers: when each storage lived, and each layer ran."""

    def __init__(
        self, layers: Sequence[Callable[[Any], Any]], params: Sequence[Tensor], inputs: Any, loss: Any
    ) -> None:
        super().__init__()
        self.now = 0
        self.lives: list[Life] = []
        self.completed: dict[Tensor, int] = {}
        self.forwards = [0]  # when each layer's began, and the last one's ended
        self.backwards: dict[int, int] = {}
        self.crossing = [self.find(inputs)]  # what each layer gets
        hooks = [param.register_post_accumulate_grad_hook(self.complete) for param in params]
        with self:
            values = inputs
            seen: set[Any] = set()
            for number, layer in enumerate(layers):
                values = layer(values)
                for node in {tensor.grad_fn for tensor in tensors(values) if tensor.grad_fn} - seen:
                    node.register_prehook(functools.partial(self.begin_backward, number))
                    seen.add(node)
                self.forwards.append(self.now)
                self.crossing.append(self.find(values))
            self.backwards[len(layers) - 1] = self.now
            mean = loss(values)
            values = values if len(layers) > 1 else None  # a pipeline holds its outputs through backward
            with torch.autocast("cpu", enabled=False):
                mean.backward()
        for hook in hooks:
            hook.remove()

    def add(self, storage: torch.UntypedStorage, new: bool) -> int | None:
        """Its number in `lives`. The weights and the inputs were there before, and get none."""
        if not new:
            return None
        self.lives.append(Life(storage.nbytes(), self.now, 1 << 60))
        self.now += 1
        return self.now - 1

    def drop(self, key: int) -> None:
        if (number := self.alive.pop(key)) is not None:
            self.lives[number] = self.lives[number]._replace(died=self.now)

    def find(self, values: Any) -> list[Crossing]:
        found = dict.fromkeys(tensors(values))
        return [Crossing(t.nbytes, t.requires_grad, self.alive.get(id(t.untyped_storage()))) for t in found]

    def begin_backward(self, number: int, _: object) -> None:
        self.backwards.setdefault(number, self.now)

    def complete(self, param: Tensor) -> None:
        self.completed[param] = self.now
        param.grad = None


def without_weights(kind: str) -> AbstractContextManager[Any]:
    """Within this, transformers' `from_pretrained` builds a model from its config alone."""
    if kind not in ("hf", "file") or not importlib.util.find_spec("transformers"):
        return nullcontext()
    from transformers import PreTrainedModel

    def from_config(cls: Any, name: str, config: Any = None, **options: Any) -> nn.Module:
        config = config or cls.config_class.from_pretrained(name, **options)
        return cls._from_config(config, attn_implementation=options.get("attn_implementation"))

    return mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(from_config))


class ModelSizes:
    """What the strategies' formulas start from. `args` has the flags of the setting that is asked about."""

    def __init__(self, args: argparse.Namespace, loader: Loader) -> None:
        self.args = args
        self.kind = "cpu" if args.device == "cpu" else "cuda"  # which of a script's bucket sizes apply
        self.loader = loader
        self.fewest_rows = 0  # that a micro-batch may have
        self.task = Task(args, loader)
        self.task.denominator.examined = True  # examining it would need the loss's value
        count = min(args.batch_size, PADDED_SAMPLES) if args.collate else 0
        self.length = max(*ROWS, count)
        self.batch = loader.first(self.length)
        self.sample_bytes = sum(tensor.nbytes for tensor in set(tensors(self.batch))) / self.length
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.whole = self.build()
        self.dtypes = {param: param.dtype for param in self.whole.parameters()}
        self.half: bool | None = None  # as the weights are cast now
        self.traces: dict[object, list[Trace]] = {}
        probe = torch.zeros(2, requires_grad=True)
        probe.grad = torch.zeros(2)
        (optimizer := self.task.optimizer_class([probe], **self.task.optimizer_options)).step()
        self.states = sum(getattr(value, "ndim", 0) for value in optimizer.state[probe].values())

    def build(self) -> nn.Module:
        """Each parameter turns fake as it is registered, before anything is written to its memory."""
        fakes: dict[int, tuple[weakref.ref[Tensor], nn.Parameter]] = {}

        def hollow(module: nn.Module, name: str, param: nn.Parameter) -> Any:
            if param.is_meta:
                return None
            if id(param) not in fakes or fakes[id(param)][0]() is not param:
                fakes[id(param)] = weakref.ref(param), nn.Parameter(param.to("meta"), param.requires_grad)
            return fakes[id(param)][1]

        with (
            nn.modules.module.register_module_parameter_registration_hook(hollow),
            without_weights(self.task.kind),
        ):
            model = self.task.build(lazy=self.task.kind == "gpt")
        made: dict[Tensor, nn.Parameter] = {}
        for module in model.modules():
            for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
                with self.fake:
                    blank = torch.empty_strided(param.shape, param.stride(), dtype=param.dtype)
                module._parameters[name] = made.setdefault(param, nn.Parameter(blank, param.requires_grad))
        return model

    @functools.cached_property
    def layers(self) -> nn.Sequential:
        """As the pipeline's script numbers them. A model that cannot be cut raises ValueError."""
        if type(self.whole).forward is nn.Sequential.forward:
            return self.whole  # type: ignore[return-value]
        self.cast(half=False)
        sample = take_rows(self.batch.inputs, self.length, slice(2))
        return cut(self.whole, 2, sample, keywords=self.loader.keywords, check=False)

    def cast(self, half: bool) -> None:
        if half == self.half:
            return
        self.half = half
        for param, dtype in self.dtypes.items():
            param.data = param.data.to(dtype)
        self.task.cast(self.whole, half)

    def rows(self, replicas: int) -> int:
        """Of the largest micro-batch."""
        return math.ceil(math.ceil(self.args.batch_size / replicas) / self.args.micro_batches)

    def divides(self, replicas: int) -> bool:
        """Whether the batch has enough rows for the setting."""
        if self.args.batch_size < replicas:
            raise ValueError(f"--batch-size {self.args.batch_size} cannot feed {replicas} ranks")
        return self.args.batch_size // replicas // self.args.micro_batches >= self.fewest_rows

    def batch_bytes(self, replicas: int) -> float:
        return self.sample_bytes * math.ceil(self.args.batch_size / replicas)

    def trace(self, in_layers: bool, half: bool) -> list[Trace]:
        layers: Any = list(self.layers) if in_layers else [functools.partial(call, self.whole)]
        self.cast(half)
        params = [param for param in self.whole.parameters() if param.requires_grad]
        self.task.args = self.args

        def run(rows: int) -> Trace:
            inputs, targets = take_rows(self.batch[:2], self.length, slice(rows))
            with self.task.autocast():
                return Trace(
                    layers, params, inputs, lambda out: self.task.counted_loss(out, targets, None)[0]
                )

        if (key := (in_layers, half, self.args.precision)) not in self.traces:
            self.traces[key] = [run(rows) for rows in ROWS]
        return self.traces[key]

    def model(self, replicas: int, half: bool = True) -> Portion:
        """Without `half`, the weights stay in float32 under any --precision."""
        half &= self.args.precision == "bf16-weights"
        return self.part([self.whole], 0, self.trace(False, half), self.rows(replicas))

    def stages(self, balance: list[int], replicas: int) -> list[Portion]:
        traces, layers = self.trace(True, self.args.precision == "bf16-weights"), list(self.layers)
        spans = itertools.pairwise([0, *itertools.accumulate(balance)])
        return [self.part(layers[start:stop], start, traces, self.rows(replicas)) for start, stop in spans]

    def part(self, layers: list[nn.Module], start: int, traces: list[Trace], rows: int) -> Portion:
        (trace, larger), stop = traces, start + len(layers)
        if len(trace.lives) != len(larger.lives):
            raise ValueError("the model's operations change with the size of the batch")

        def at_rows(small: float, large: float) -> float:
            return max(0, small + (large - small) * (rows - ROWS[0]))

        def crossing(place: int, back: bool = False) -> float:
            return at_rows(*(sum(c.size for c in t.crossing[place] if c.returns or not back) for t in traces))

        def backward_begins(layer: int) -> int:
            return min(
                (time for number, time in trace.backwards.items() if number <= layer), default=trace.now
            )

        forward = range(trace.forwards[start], trace.forwards[stop])
        backward = range(backward_begins(stop - 1), backward_begins(start - 1))
        given = {each.number for each in trace.crossing[start] if each.number is not None}
        held = {each.number for each in trace.crossing[stop]} if stop < len(trace.forwards) - 1 else set()

        def place(time: int) -> int:
            """Among this part's own operations."""
            return sum(min(max(0, time - span.start), len(span)) for span in (forward, backward))

        changes, kept = [0.0] * (place(trace.now) + 1), 0.0
        for number in (*given, *forward, *backward):  # a storage's number is also its time of birth
            size = at_rows(trace.lives[number].size, larger.lives[number].size)
            died = trace.now if number in held else trace.lives[number].died
            changes[place(number)] += size
            changes[place(died)] -= size
            kept += size if number < backward.start <= died else 0

        params = list(dict.fromkeys(param for layer in layers for param in layer.parameters()))
        buffers = {buffer for layer in layers for buffer in layer.buffers()}
        trainable = [param for param in params if param.requires_grad]
        completions = [0] * len(changes)
        for param in (param for param in trainable if param in trace.completed):
            completions[place(trace.completed[param])] += param.nbytes
        moments = map(Moment, itertools.accumulate(changes), itertools.accumulate(completions))
        return Portion(
            params=trainable,
            weights=sum(tensor.nbytes for tensor in (*params, *buffers)),
            state=sum(p.numel() * max(4, p.itemsize) * (self.states + (p.itemsize == 2)) for p in trainable),
            moments=list(moments),
            kept=kept,
            inputs=crossing(start) if start else 0,
            returned=crossing(start, back=True) if start else 0,
            outputs=crossing(stop) if held else 0,
        )
