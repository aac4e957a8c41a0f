"""Measuring each step on every rank, and bringing the ranks' figures together.

It never stalls a step. The ranks' figures travel during the next one, and a GPU's are read a step later.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fourways.job.clock import Clock, Lap, Span
from fourways.job.timings import Timing
from fourways.models.scores import Tally
from fourways.world import CPU, World


class Figures(NamedTuple):
    """One step's, from all ranks."""

    line: dict[str, Any]  # the start of the step's line in the log
    timings: np.ndarray  # a row for each rank, with the fields of a `Timing`
    tally: Tally


class Unread(NamedTuple):
    """This rank's figures of a step that a GPU may still be working on."""

    line: dict[str, Any]
    bytes_sent: float
    sums: Tensor
    lap: Lap


class Travelling(NamedTuple):
    line: dict[str, Any]
    table: Tensor  # a row for each rank: its signal, its `Timing` and its `Tally`
    work: Any


class Meter:
    """A signal travels with the figures, so that all ranks learn of it at the same step."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.clock = Clock(world.device)
        self.sums = Tally.zeros(world.device)  # the loss adds to them during a step
        self.unread: Unread | None = None
        self.travelling: Travelling | None = None
        self.timeline: list[Span] = []  # of the last step that was read
        self.stop_signal = 0  # that any rank has got

    def end_step(self, line: dict[str, Any], bytes_sent: float, signal: int) -> list[Figures]:
        """Take this step's figures, and return those of any earlier step that have arrived."""
        arrived = self.receive()
        self.send(signal)
        sums = self.sums.to(CPU, non_blocking=True, copy=True)
        self.unread = Unread(line, bytes_sent, sums, self.clock.end_lap())
        self.sums.zero_()
        if self.world.device == CPU:  # which has finished the step already
            self.send(signal)
        return arrived

    def flush(self, signal: int) -> list[Figures]:
        """Wait for the figures of all steps so far."""
        arrived = self.receive()
        self.send(signal)
        return arrived + self.receive()

    def send(self, signal: int) -> None:
        if self.unread is None:
            return
        line, bytes_sent, sums, lap = self.unread
        self.unread = None
        seconds, self.timeline = lap()
        timing = Timing(seconds, self.seconds_in("data"), self.seconds_in("wait"), bytes_sent)
        row = torch.tensor([signal, *timing, *sums.tolist()], dtype=torch.float64)
        table = row.new_zeros(self.world.world_size, len(row))
        table[self.world.rank] = row
        work = dist.all_reduce(table, group=self.world.control, async_op=True)
        self.travelling = Travelling(line, table, work)

    def seconds_in(self, label: str) -> float:
        return sum(span.end - span.start for span in self.timeline if span.label == label)

    def receive(self) -> list[Figures]:
        if self.travelling is None:
            return []
        line, table, work = self.travelling
        self.travelling = None
        with self.clock("wait"):
            work.wait()
        signals, timings, sums = np.hsplit(table.numpy(), [1, 1 + len(Timing._fields)])
        self.stop_signal = int(signals.max())
        return [Figures(line, timings, Tally.of(sums.sum(0).tolist()))]
