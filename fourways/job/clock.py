"""Timing the parts of a step. A GPU's times are events, so taking them never waits for it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fourways.world import CPU

Span = tuple[str, Any, Any]  # a label, a start and an end
Lap = Callable[[], tuple[float, list[Span]]]  # gives a step's seconds and spans, once the device is that far


class Clock:
    """Times the labelled spans of a step, as in `with clock("wait"):`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.restart()

    def restart(self) -> None:
        self.spans: list[Span] = []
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
        self.spans.append((label, start, self.now()))

    def end_lap(self) -> Lap:
        start = self.start
        spans = self.spans
        self.restart()
        end = self.start

        def since(mark: Any) -> float:
            return mark - start if self.device == CPU else start.elapsed_time(mark) / 1e3

        def read() -> tuple[float, list[Span]]:
            if self.device != CPU:
                end.synchronize()
            return since(end), [(label, since(begun), since(ended)) for label, begun, ended in spans]

        return read
