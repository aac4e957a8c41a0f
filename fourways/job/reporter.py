"""Where the figures of the steps and the validations go: into the log, onto the screen, into the result."""

import argparse
import math
import sys
import time
from datetime import timedelta
from typing import Any

from fourways.job import screen
from fourways.job.log import Log
from fourways.job.meter import Figures
from fourways.job.timings import Timings
from fourways.world import World


class Reporter:
    """Every rank makes each call, and rank 0 writes."""

    def __init__(
        self, args: argparse.Namespace, world: World, log: Log, steps: range, steps_per_epoch: int
    ) -> None:
        self.args = args
        self.world = world
        self.log = log
        self.last_step = steps.stop
        self.steps_per_epoch = steps_per_epoch
        self.timings = Timings(world.world_size, steps.start)
        self.scores: dict[str, Any] | None = None  # of the last validation
        self.scored_at: int | None = None  # its step
        self.shown_at = time.monotonic()

    def steps(self, arrived: list[Figures]) -> None:
        for line, timings, tally in arrived:
            scores = tally.means()  # on every rank, as it may refuse the loss
            if self.world.rank == 0:
                self.timings.add(timings, tally.tokens)
                slowest = timings[:, 0].max()
                self.log.add(line | {"loss": scores["loss"], "top1": scores["top1"], "seconds": slowest})
                self.show_progress(line["step"], scores["loss"])

    def show_progress(self, step: int, loss: float) -> None:
        """On a terminal, each line replaces the one before."""
        on_terminal = sys.stdout.isatty()
        if time.monotonic() - self.shown_at < (0.2 if on_terminal else 10):
            return
        self.shown_at = time.monotonic()
        left = timedelta(seconds=round(self.timings.recent_seconds() * (self.last_step - step)))
        self.world.say(
            f"step {step}/{self.last_step}  loss {loss:.4f}  {left} left", end="" if on_terminal else "\n"
        )

    def validation(self, step: int, scores: dict[str, Any] | None) -> None:
        self.scores = scores
        self.scored_at = step
        epoch = step / self.steps_per_epoch
        when = f"epoch {epoch:.4g}/{self.args.epochs}"
        if self.args.steps or self.args.validate_every:
            when = f"step {step}/{self.last_step}"
        if self.args.evaluate:
            when = "evaluation"
        figures = {"train_loss": self.log.recent_mean("loss")} | (scores or {})
        self.world.say(f"{when}  {screen.describe_scores(figures)}")
        if scores and self.log.lines:
            self.log.add({"step": step, "epoch": math.ceil(epoch), "validation": scores})

    def summary(self) -> dict[str, Any]:
        scores = {
            "train_loss": self.log.recent_mean("loss"),
            "train_top1": self.log.recent_mean("top1"),
            "validation": self.scores,
        }
        return scores | self.timings.summary(self.args.batch_size, self.args.skip_steps)
