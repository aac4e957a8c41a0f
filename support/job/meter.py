"""The full meter. It adds memory, TensorBoard and a live progress line, and never stalls a step.

A GPU's times are events, which are read a step later. The ranks' figures travel during the next step.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..checkpoints.run import Origin
from ..core import CPU, SCORES, Span, Trainee, _Clock, _Meter, peak_memory, to_json
from ..data.loader import Loader
from ..files import write_text, writing
from ..world import World
from .memory import Tensors

WATCHED_STEPS = 2  # whose tensors are counted; the first makes the optimizer's state


def reset_peak_memory(device: torch.device) -> None:
    if device != CPU:
        return torch.accelerator.reset_peak_memory_stats()
    with suppress(OSError):  # only Linux can
        Path("/proc/self/clear_refs").write_text("5")


class Clock(_Clock):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.waiting_since = math.inf  # by the host's clock, while a "wait" lasts
        super().__init__(device)

    def now(self) -> Any:
        if self.device.type == "cpu":
            return time.perf_counter()
        event = torch.Event(self.device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self.device))
        return event

    @contextmanager
    def __call__(self, label: str) -> Iterator[None]:
        self.waiting_since = time.monotonic() if label == "wait" else math.inf
        with super().__call__(label):
            yield
        self.waiting_since = math.inf

    def lap(self) -> tuple[float, list[Span]]:
        return self.end_lap()()

    def end_lap(self) -> Callable[[], tuple[float, list[Span]]]:
        """Returns the call that reads the lap, which waits for a device to have got that far."""
        start, spans = self.start, self.spans
        self.restart()
        end = self.start

        def since(mark: Any) -> float:
            return mark - start if self.device.type == "cpu" else start.elapsed_time(mark) / 1e3

        def read() -> tuple[float, list[Span]]:
            if self.device.type != "cpu":
                end.synchronize()
            return since(end), [Span(span.label, since(span.start), since(span.end)) for span in spans]

        return read


class Tally(NamedTuple):
    """The sums that `Task.counted_loss` adds to, in their order."""

    loss: float  # each mean, times its count
    counts: float
    top1: float
    top5: float
    labels: float
    samples: float
    tokens: float  # that a language model predicts
    nll_sum: float  # their negative log-likelihood, in validation

    def means(self) -> dict[str, Any]:
        language = {"perplexity": math.exp(min(700, self.nll_sum / self.tokens))} if self.tokens else {}
        return language | _Meter.mean_scores(self[: _Meter.SUMS])


class Reading(NamedTuple):
    """One rank's figures of one step."""

    line: dict[str, Any]
    bytes_sent: float
    sums: Tensor
    times: Callable[[], tuple[float, list[Span]]]


class Meter(_Meter):
    SUMS = len(Tally._fields)
    world: World
    clock: Clock

    def __init__(self, world: World, loader: Loader, origin: Origin) -> None:
        super().__init__(world, loader, origin.out)
        self.history = origin.history
        self.elapsed = self.history[-1]["elapsed"] if self.history else 0.0
        self.best = origin.best  # the `merit` of best.pt
        self.clock = Clock(world.device)
        self.unread: Reading | None = None  # the last step's, which a GPU may still be working on
        self.pending: tuple[Any, Tensor, dict[str, Any]] | None = None  # the figures that are travelling
        self.tokens = 0.0  # in the timed steps
        self.signal = 0  # that this rank got
        self.stopping = 0  # that signal, once every rank knows of it
        self.peak_memory = 0  # of the training steps
        self.paused = True
        self.peak_tensors = 0  # on a CPU
        # Counting can change a kernel's rounding, so a resumed run counts only what an unbroken one would.
        self.steps_watched = origin.progress.step
        self.watching = ExitStack()
        self.counter: Tensors | None = None
        self.shown = time.monotonic()
        self.board: Any = None

    def open(self, step: int, cleanup: ExitStack) -> None:
        write_text(self.metrics_path, "".join(map(to_json, self.history)))
        if self.loader.args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(self.metrics_path.with_name("tensorboard")), purge_step=step + 1)
            cleanup.callback(self.board.close)

    def watch_memory(self, trainee: Trainee) -> None:
        """Before a step. On a CPU we count the tensors of the first ones, which slows those down."""
        self.steps_watched += 1
        if self.paused or self.steps_watched == WATCHED_STEPS:  # trying out kernels takes memory too
            self.paused = False
            self.world.announce()
            reset_peak_memory(self.world.device)
        if self.world.device == CPU and self.steps_watched <= WATCHED_STEPS:
            held = [*trainee.model.parameters(), *trainee.model.buffers(), *trainee.state()]
            self.counter = self.counter or Tensors(held)
            self.watching.enter_context(self.counter)

    def end_step(self, line: dict[str, Any], bytes_sent: float) -> None:
        self.watching.close()
        if self.counter:
            self.peak_tensors = max(self.peak_tensors, self.counter.peak)
        self.record()
        self.post()
        sums = self.sums.to(CPU, non_blocking=True, copy=True)
        self.unread = Reading(line, bytes_sent, sums, self.clock.end_lap())
        if self.world.device == CPU:
            self.post()

    def post(self) -> None:
        """Start to send the last step's figures, and with them any signal."""
        reading, self.unread = self.unread, None
        if reading:
            own = [self.signal, *self.figures(*reading.times(), reading.bytes_sent, reading.sums)]
            figures = torch.zeros(self.world.world_size, len(own), dtype=torch.float64)
            figures[self.world.rank] = figures.new_tensor(own)
            self.pending = (
                dist.all_reduce(figures, group=self.world.control, async_op=True),
                figures,
                reading.line,
            )

    def record(self) -> None:
        """Log the figures that were posted."""
        if self.pending:
            (work, figures, line), self.pending = self.pending, None
            with self.clock("wait"):
                work.wait()
            table = figures.numpy()
            self.stopping = int(table[:, 0].max())
            self.tokens += Tally(*table.sum(0)[-self.SUMS :]).tokens
            self.record_step(line, table[:, 1:])

    def flush(self) -> None:
        self.record()
        self.post()
        self.record()

    def pause(self) -> None:
        """Before saving or validating, which count neither as a step's time nor as its memory."""
        self.flush()
        self.peak_memory = max(self.peak_memory, peak_memory(self.world.device))
        self.paused = True

    @staticmethod
    def mean_scores(sums: Any) -> dict[str, Any]:
        return Tally(*sums).means()

    def show_progress(self, step: int, scores: dict[str, Any]) -> None:
        if time.monotonic() - self.shown > (0.2 if sys.stdout.isatty() else 10):
            self.shown = time.monotonic()
            pace = statistics.median(past["seconds"] for past in self.history[-20:] if "seconds" in past)
            left = timedelta(seconds=round(pace * (self.loader.last_step - step)))
            text = f"step {step}/{self.loader.last_step}  loss {scores['loss']:.4f}"
            self.world.show_progress(f"{text}  {scores['samples'] / pace:,.0f} samples/s  {left} left")

    def log(self, line: dict[str, Any]) -> None:
        with writing(self.metrics_path):
            super().log(line)
        kind, values = ("validation", line["validation"]) if "validation" in line else ("train", line)
        for key in *SCORES, "lr":
            if self.board and values.get(key) is not None:
                self.board.add_scalar(f"{kind}/{key}", values[key], line["step"])

    def peaks(self) -> dict[str, Any]:
        peak = max(self.world.everyone(self.peak_memory or peak_memory(self.world.device)))
        counted = max(self.world.everyone(self.peak_tensors)) or None
        return {"peak_memory_bytes": peak, "peak_tensor_bytes": counted if self.world.device == CPU else peak}

    def summary(self, trainee: Trainee) -> dict[str, Any]:
        summary = super().summary(trainee) | self.peaks()
        if self.tokens and self.timings:
            steps = len(self.timings) / 4 / self.world.world_size
            summary["tokens_per_second"] = self.tokens / steps / summary["step_seconds"]
        return summary

    def show_summary(self, result: dict[str, Any]) -> None:
        super().show_summary(result)
        if self.peak_tensors:
            self.world.say(f"tensors take {result['peak_tensor_bytes'] / 1e6:,.1f} MB of that peak")
        if self.tokens:
            self.world.say(f"{result['tokens_per_second']:,.0f} tokens/s")
