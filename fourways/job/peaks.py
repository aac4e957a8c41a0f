"""The peak memory of the training steps, without that of saving and validating."""

import resource
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fourways.job.memory import Tensors
from fourways.world import CPU, World

COUNTED_STEPS = 2  # whose tensors a CPU counts; the first makes the optimizer's state


def peak_memory(device: torch.device) -> int:
    if device != CPU:
        return torch.accelerator.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def reset_peak_memory(device: torch.device) -> None:
    if device != CPU:
        torch.accelerator.reset_peak_memory_stats()
        return
    with suppress(OSError):  # only Linux can
        Path("/proc/self/clear_refs").write_text("5")


class Peaks:
    def __init__(self, world: World) -> None:
        self.world = world
        self.peak = 0  # until the last pause
        self.paused = True
        self.counter = Tensors()
        self.counting = ExitStack()  # it holds the counter during a step

    def begin_step(self, step: int, held: Callable[[], list[Tensor]]) -> None:
        """Counting is slow and can change a kernel's rounding, so a resumed run does not count again."""
        if self.paused or step == COUNTED_STEPS - 1:  # trying out kernels takes memory too
            self.paused = False
            reset_peak_memory(self.world.device)
        if self.world.device == CPU and step < COUNTED_STEPS:
            self.counter.note(held(), new=False)
            self.counting.enter_context(self.counter)

    def end_step(self) -> None:
        self.counting.close()

    def pause(self) -> None:
        self.peak = max(self.peak, peak_memory(self.world.device))
        self.paused = True

    def summary(self) -> dict[str, Any]:
        """The worst rank's."""
        peak = max(self.world.everyone(self.peak or peak_memory(self.world.device)))
        counted = max(self.world.everyone(self.counter.peak))
        tensors = counted if self.world.device == CPU else peak  # a GPU's allocator sees only tensors
        return {"peak_memory_bytes": peak, "peak_tensor_bytes": tensors or None}
