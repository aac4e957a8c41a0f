"""The job that the scripts get if support/ is there. It follows `common.Job`, part by part."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import flags
from ..checkpoints import Checkpoints
from ..checkpoints.finding import holds_a_run
from ..checkpoints.history import merit
from ..checkpoints.weights import SavableJob
from ..core import Batch, to_json
from ..cut import cut
from ..data.loader import Loader
from ..files import write_atomically, write_text
from ..models import pretrained
from ..models.task import Task
from ..world import World
from . import launch, signals
from .failures import Watch
from .masters import Masters
from .meter import Meter


class FullJob(SavableJob):
    meter: Meter

    # Setting up.

    def join(self) -> tuple[torch.device, Watch | None]:
        flags.check(self.args)
        launch.keep_freed_pages()
        device, self.watch = launch.join_group(self.args, self.cleanup)
        return device, self.watch

    def set_up(self, device: torch.device) -> None:
        args = self.args
        self.world = world = World(args, device, self.cleanup)
        shared = {
            flags.spelling(key): value
            for key, value in vars(args).items()
            if key not in flags.PER_MACHINE_FLAGS
        }
        world.require_same({"the script": self.strategy, "--resume": bool(args.resume)} | shared)
        self.loader = Loader(args, world)
        self.task = Task(args, self.loader)
        self.out = self.choose_folder()
        self.checkpoints = Checkpoints(self)
        origin = self.checkpoints.origin()
        self.out = origin.out
        self.progress = origin.progress
        self.saved_layout = origin.layout
        self.resumed = origin.resumed
        self.meter = Meter(world, self.loader, origin)
        if self.watch:
            self.watch.follow(self.meter.clock)

    def build(self, lazy: bool) -> nn.Module:
        with self.world.first_rank_first() if self.task.kind == "hf" else nullcontext():
            model = super().build(lazy)
        if self.loader.keywords:
            self.task.denominator.examine_model(model, self.loader)
        if self.loader.text and getattr(model, "name_or_path", "") and self.loader.classes == 256:
            self.world.say("warning: the text is read as bytes; define tokenizer() in the model's file")
        return model

    def cut(self, model: nn.Module, stages: int) -> nn.Sequential:
        return cut(model, stages, self.loader.first(2).inputs, keywords=self.loader.keywords)

    def cast(self, model: nn.Module) -> nn.Module:
        """Cast the weights to the dtype that --precision asks for. Do this before making the optimizer."""
        self.half_weights = self.args.precision == "bf16-weights"
        self.task.cast(model, self.half_weights)
        return model

    def open_run(self) -> None:
        if self.half_weights and not getattr(self.trainee.optimizer, "master_weights", False):
            Masters(self.trainee.optimizer)
        self.checkpoints.load()
        self.checkpoints.take_folder()
        if not self.args.evaluate:
            self.checkpoints.claim()
            self.cleanup.enter_context(signals.noting_signals(self.meter))
            if self.world.rank == 0:
                self.meter.open(self.progress.step, self.cleanup)

    def print_header(self, own_lines: list[str]) -> None:
        task, lines = self.task, [*own_lines, *getattr(self.loader.train, "notices", [])]
        if task.frozen:
            lines.insert(
                0, f"{task.trainable:,} trainable parameters, {task.parameters - task.trainable:,} frozen"
            )
        if self.args.precision == "bf16-weights" and not self.half_weights:
            lines.append(f"{self.strategy} keeps fp32 weights, and computes in bf16 under autocast")
        super().print_header(lines)

    # One step.

    def batches(self) -> Iterator[Batch]:
        if self.args.evaluate:
            return
        if self.progress.step and self.progress.step % self.steps_per_epoch == 0:
            self.validate()  # the checkpoint was saved just before this epoch's validation
        self.cleanup.enter_context(self.meter.watching)
        for batch in super().batches():
            self.meter.watch_memory(self.trainee)
            yield batch

    def between_steps(self) -> None:
        """Save, stop for a signal, or validate, when it is time."""
        self.task.denominator.warn_once(self.world)
        if self.progress.step % self.steps_per_epoch == 0 or self.checkpoints.due():
            self.meter.pause()
            if self.checkpoints.due():  # asked again, as the pause may have brought a signal
                self.checkpoints.save()
            if self.meter.stopping and self.progress.step < self.loader.last_step:
                signals.leave(self, self.meter.stopping)
            super().between_steps()
            self.meter.clock.restart()

    # Validation and results.

    def validate(self) -> None:
        """Keep the best weights too."""
        self.require_finite()
        super().validate()
        if scores := self.meter.scores:
            self.task.denominator.warn_once(self.world)
            if self.world.share(self.meter.is_best(scores)):
                self.save_weights("best.pt")
                self.meter.best = merit(scores)

    def save_weights(self, name: str) -> None:
        if self.args.evaluate:
            return
        weights = self.weights()
        if self.world.rank == 0:
            write_atomically(self.out / name, lambda file: torch.save(weights, file))
            if name == "model.pt" and self.task.kind == "hf":
                pretrained.export(self.loader, weights, self.out)

    def write_result(self, result: dict[str, Any]) -> None:
        result["weight_bytes"] //= 2 if self.half_weights else 1
        name, content = self.checkpoints.settle(result)
        write_text(self.out / name, to_json(content, indent=1))

    # What earlier releases' jobs had.

    def holds_a_run(self, out: Path | None = None) -> bool:
        return holds_a_run(out or self.out)

    def prepare(self) -> None:
        """There is nothing to do, as `open_job` has loaded the data and found the folder."""

    open_data = prepare
