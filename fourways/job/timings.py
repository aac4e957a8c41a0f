"""The times and the traffic of all steps, and their summary for result.json."""

import array
import statistics
from typing import Any, NamedTuple

import numpy as np

from fourways.job.peaks import COUNTED_STEPS


class Timing(NamedTuple):
    """One rank's, in one step."""

    seconds: float
    data_seconds: float
    wait_seconds: float
    bytes_sent: float


class Timings:
    def __init__(self, world_size: int, first_step: int) -> None:
        self.world_size = world_size
        self.first_step = first_step  # a resumed run begins later than 0
        # One array holds them all, because many small tensors would fragment the heap between the large ones.
        self.values = array.array("d")
        self.tokens = 0.0  # in those steps

    def add(self, timings: np.ndarray, tokens: float) -> None:
        self.values.extend(timings.flat)
        self.tokens += tokens

    def recent_seconds(self) -> float:
        """The median of the last twenty."""
        fields = len(Timing._fields)
        return statistics.median(self.values[-20 * fields :: fields])

    def summary(self, batch_size: int, skip_steps: int) -> dict[str, Any]:
        """Each step is timed at its slowest rank."""
        steps = np.reshape(self.values, (-1, self.world_size, len(Timing._fields)))
        seconds, data, wait, sent = steps.transpose(
            2, 0, 1
        )  # each has a row for a step, and a column for a rank
        summary: dict[str, Any] = {
            "bytes_sent_per_step": None,
            "samples_per_second": None,
            "step_seconds": None,
        }
        if len(steps):
            summary["bytes_sent_per_step"] = statistics.median_high(sent[-3:].mean(1).tolist())

        # A run's first steps, in which memory is counted or kernels are tried out, are never timed.
        untimed = max(COUNTED_STEPS - self.first_step, min(skip_steps, len(steps) // 2))
        if untimed >= len(steps):
            return summary
        fast, median, slow = np.quantile(seconds[untimed:].max(1), [0.25, 0.5, 0.75]).tolist()
        summary["samples_per_second"] = batch_size / median
        summary["samples_per_second_quartiles"] = [batch_size / slow, batch_size / fast]
        if self.tokens:
            summary["tokens_per_second"] = self.tokens / len(steps) / median
        summary["step_seconds"] = median
        summary["step_seconds_quartiles"] = [fast, slow]

        parts = {"data_seconds": data, "compute_seconds": seconds - data - wait, "wait_seconds": wait}
        by_rank = {key: np.median(values[untimed:], 0).tolist() for key, values in parts.items()}
        summary |= {key: statistics.fmean(values) for key, values in by_rank.items()}
        summary["by_rank"] = by_rank
        return summary
