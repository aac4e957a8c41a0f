"""Timing the parts of a step. A GPU's times are events, so taking them never waits for it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fourways.world import CPU


class Span(NamedTuple):
    label: str
    start: Any  # seconds, or an event until it has been read
    end: Any


Lap = Callable[[], tuple[float, list[Span]]]  # gives a step's seconds and spans, once the device is that far


class Clock:
    """Times the labelled spans of a step, as in `with clock("wait"):`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.spans: list[Span] = []
        self.start = self.now()

    def restart(self) -> None:
        self.spans = []
        self.start = self.now()

    def now(self) -> Any:
        if self.device == CPU:
            return time.perf_counter()
        event = torch.Event(self.device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self.device))
        return event

    @contextmanager
    def __call__(self, label: str) -> Iterator[None]:
        start = self.now()
        yield
        self.spans.append(Span(label, start, self.now()))

    def end_lap(self) -> Lap:
        start = self.start
        spans = self.spans
        self.restart()
        end = self.start

        def seconds_to(mark: Any) -> float:
            return mark - start if self.device == CPU else start.elapsed_time(mark) / 1e3

        def read() -> tuple[float, list[Span]]:
            if self.device != CPU:
                end.synchronize()
            return seconds_to(end), [
                Span(span.label, seconds_to(span.start), seconds_to(span.end)) for span in spans
            ]

        return read
