"""Each step's times, traffic and scores: gathered from the ranks, logged, shown and summed up.

It never stalls a step. The ranks' figures travel during the next one, and a GPU's are read a step later.
"""

import argparse
import array
import math
import statistics
import sys
import time
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fourways.data.loader import Loader
from fourways.job.clock import Clock, Lap, Span
from fourways.job.log import Log
from fourways.job.peaks import COUNTED_STEPS
from fourways.job.traffic import Traffic
from fourways.models.loss import Tally
from fourways.world import CPU, World

SCORES = {
    "loss": "validation loss {:.4f}",
    "top1": "top-1 {:.2f}%",
    "top5": "top-5 {:.2f}%",
    "perplexity": "perplexity {:,.2f}",
}


class Meter:
    def __init__(
        self, args: argparse.Namespace, world: World, loader: Loader, clock: Clock, log: Log
    ) -> None:
        self.args = args
        self.world = world
        self.loader = loader
        self.clock = clock
        self.log = log
        self.sums = torch.zeros(len(Tally._fields), dtype=torch.float64, device=world.device)  # of this step
        # The last step's figures, while a GPU may still be working on it, and those that are on their way.
        self.unread: tuple[dict[str, Any], float, Tensor, Lap] | None = None
        self.travelling: tuple[dict[str, Any], Tensor, Any] | None = None
        self.signal = 0  # that this rank got
        self.stopping = 0  # that signal, once every rank knows of it
        # For each step and rank: the total, loading and waiting seconds, and the bytes sent. It is one
        # array, because many small tensors would fragment the heap between the large ones.
        self.timings = array.array("d")
        self.tokens = 0.0  # in those steps
        self.timeline: list[Span] = []  # of the last step
        self.traffic = Traffic()  # in the last step
        self.scores: dict[str, Any] | None = None  # of the last validation
        self.scored_at = -1
        self.shown_at = time.monotonic()

    def end_step(self, line: dict[str, Any], bytes_sent: float) -> None:
        """`line` is the start of the step's line in the log."""
        self.record()
        self.post()
        self.unread = line, bytes_sent, self.sums.to(CPU, non_blocking=True, copy=True), self.clock.end_lap()
        self.sums.zero_()
        if self.world.device == CPU:
            self.post()

    def post(self) -> None:
        """Start to send the last step's figures, and with them any signal."""
        if self.unread:
            (line, bytes_sent, sums, lap), self.unread = self.unread, None
            seconds, self.timeline = lap()
            data, wait = (
                sum(end - start for label, start, end in self.timeline if label == kind)
                for kind in ("data", "wait")
            )
            own = [self.signal, seconds, data, wait, bytes_sent, *sums.tolist()]
            table = torch.zeros(self.world.world_size, len(own), dtype=torch.float64)
            table[self.world.rank] = table.new_tensor(own)
            self.travelling = line, table, dist.all_reduce(table, group=self.world.control, async_op=True)

    def record(self) -> None:
        """Log the figures that were posted."""
        if not self.travelling:
            return
        (line, table, work), self.travelling = self.travelling, None
        with self.clock("wait"):
            work.wait()
        signals, timings, sums = np.hsplit(table.numpy(), [1, 5])
        self.stopping = int(signals.max())
        tally = Tally(*sums.sum(0).tolist())
        scores = tally.means()  # on every rank, as it may refuse the loss
        if self.world.rank == 0:
            self.timings.extend(timings.flat)
            self.tokens += tally.tokens
            self.log.add(
                line | {"loss": scores["loss"], "top1": scores["top1"], "seconds": timings[:, 0].max()}
            )
            self.show_progress(line["step"], scores["loss"])

    def flush(self) -> None:
        self.record()
        self.post()
        self.record()

    def show_progress(self, step: int, loss: float) -> None:
        """On a terminal, each line replaces the one before."""
        if time.monotonic() - self.shown_at > (0.2 if sys.stdout.isatty() else 10):
            self.shown_at = time.monotonic()
            last = self.loader.last_step
            left = timedelta(seconds=round(statistics.median(self.timings[-80::4]) * (last - step)))
            self.world.say(
                f"step {step}/{last}  loss {loss:.4f}  {left} left", "" if sys.stdout.isatty() else "\n"
            )

    def validated(self, step: int, scores: dict[str, Any] | None) -> None:
        self.scores = scores
        self.scored_at = step
        epoch = step / self.loader.steps_per_epoch
        shown = [f"epoch {epoch:.4g}/{self.args.epochs}", f"train loss {self.log.epoch_mean('loss'):.4f}"]
        shown += [form.format(scores[key]) for key, form in SCORES.items() if scores and key in scores]
        self.world.say("  ".join(part for part in shown if "nan" not in part))
        if scores and self.log.lines:
            self.log.add({"step": step, "epoch": math.ceil(epoch), "validation": scores})

    def summary(self) -> dict[str, Any]:
        """Its part of result.json. Each step is timed at its slowest rank."""
        sending = [("send", *span) for span in self.traffic.spans.items()]
        steps = np.reshape(self.timings, (-1, self.world.world_size, 4))
        summary = {
            "train_loss": self.log.epoch_mean("loss"),
            "train_top1": self.log.epoch_mean("top1"),
            "validation": self.scores,
            "timeline": self.world.everyone(self.timeline + sending),
            "bytes_sent_per_step": statistics.median_high(steps[-3:, :, 3].mean(1).tolist() or [None]),
            "samples_per_second": None,
            "step_seconds": None,
        }
        # The first steps, in which memory is counted or kernels are tried out, are never timed.
        counted = COUNTED_STEPS + len(steps) - self.scored_at  # a resumed run began later
        timed = steps[max(counted, min(self.args.skip_steps, len(steps) // 2)) :]
        if not len(timed):
            return summary
        total, data, wait, _ = timed.transpose(2, 0, 1)
        fast, median, slow = np.quantile(total.max(1), [0.25, 0.5, 0.75]).tolist()
        split = {"data_seconds": data, "compute_seconds": total - data - wait, "wait_seconds": wait}
        by_rank = {key: np.median(values, 0).tolist() for key, values in split.items()}
        samples = self.args.batch_size
        return summary | {
            "samples_per_second": samples / median,
            "samples_per_second_quartiles": [samples / slow, samples / fast],
            **({"tokens_per_second": self.tokens / len(steps) / median} if self.tokens else {}),
            "step_seconds": median,
            "step_seconds_quartiles": [fast, slow],
            **{key: statistics.fmean(values) for key, values in by_rank.items()},
            "by_rank": by_rank,
        }
