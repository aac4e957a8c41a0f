"""The job that the scripts get if support/ is there. It follows `common.Job`, part by part."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import flags
from ..checkpoints import Checkpoints
from ..checkpoints.finding import holds_a_run
from ..checkpoints.history import merit
from ..checkpoints.weights import SavableJob, set_master
from ..core import CPU, Batch, UserError, to_json
from ..cut import Layer, Layers, blocks, cut
from ..data.loader import Loader
from ..files import write_atomically, write_text
from ..models import named, pretrained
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
        if self.task.kind == "gpt":
            named.require_room_for_gpt(args.model, world.world_size if self.strategy == "pipeline" else 1)
        self.out = self.choose_folder()
        self.checkpoints = Checkpoints(self)
        origin = self.checkpoints.origin()
        self.out = origin.out
        self.saved_layout = origin.layout
        self.resumed = origin.resumed
        self.meter = Meter(world, self.loader, origin)
        if self.watch and self.watch.lifeline:
            self.watch.clock = self.meter.clock

    def build_model(self, cast: bool = False) -> nn.Module:
        """A pretrained model stays mapped from its file until each layer is cast and moved."""
        return self.cast(self.task.build(lazy=self.task.kind in ("hf", "file")), cast, self.device)

    def cut(self, model: nn.Module, stages: int) -> nn.Sequential:
        self.world.say("cutting the model into layers, which rank 0 checks on a short sample")
        self.world.announce("cutting the model")
        sample = self.loader.short(model).inputs
        keywords = self.loader.keywords
        with self.world.first_rank_first():
            layers = cut(model, stages, sample, keywords=keywords, check=self.world.rank == 0)
        traced = isinstance(layers[0], Layer)
        if self.world.share(traced) != traced:  # the check refused the traced cut
            return Layers(*blocks.layers_of(model, sample, keywords))
        return layers

    def cast(self, model: nn.Module, halve: bool = True, device: torch.device | None = None) -> nn.Module:
        """Cast the weights to the dtype that --precision asks for. Do this before making the optimizer."""
        self.half_weights = halve and self.args.precision == "bf16-weights"
        self.task.cast(model, self.half_weights, device)
        return model

    def open_run(self) -> None:
        optimizer = self.trainee.optimizer
        if self.half_weights and not getattr(optimizer, "master_weights", False):
            Masters(optimizer)
        while self.task.unrounded:
            set_master(optimizer, *self.task.unrounded.popitem())
        if self.loader.unsplittable and self.trainee.engine is not optimizer:  # a pipeline
            raise UserError(f"{self.loader.unsplittable}: use --micro-batches 1, or another strategy")
        self.world.announce("loading the weights")
        self.checkpoints.load()
        self.checkpoints.take_folder()
        if not self.args.evaluate:
            self.checkpoints.claim()
            signals.note_signals(self.meter, self.cleanup)
            if self.world.rank == 0:
                self.meter.open(self.progress.step, self.cleanup)

    def print_header(self, own_lines: list[str]) -> None:
        args, task, loader = self.args, self.task, self.loader
        lines = [*own_lines, *getattr(loader.train, "notices", [])]
        if task.frozen:
            lines.append(
                f"{task.trainable:,} trainable parameters, {task.parameters - task.trainable:,} frozen"
            )
        if args.precision == "bf16-weights" and not self.half_weights:
            lines.append(f"{self.strategy} keeps fp32 weights, and computes in bf16 under autocast")
        if args.device == "auto" and self.device == CPU and torch.cuda.device_count():
            lines.append(launch.why_no_gpu())
        if loader.unsplittable:
            lines.append(f"warning: {loader.unsplittable}, so each rank takes its slice whole")
        if loader.text and task.is_pretrained and loader.classes == 256:
            lines.append("warning: the text is read as bytes; define tokenizer() in the model's file")
        if (task.is_pretrained or args.init_from) and not re.search(
            r"--lr\b(?!-)|--evaluate", str(self.argv)
        ):
            lines.append(
                "warning: the default --lr can ruin pretrained weights; try 1e-4 with --optimizer adamw"
            )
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
        last = self.progress.step == self.loader.last_step
        if self.progress.step % self.steps_per_epoch == 0 or self.checkpoints.due():
            self.meter.pause()
            if self.checkpoints.due():  # asked again, as the pause may have brought a signal
                self.require_finite()
                if last:  # a full disk must not cost the result
                    self.save_weights("model.pt")
                launch.keep_freed_pages(65536)  # or the temporaries of a save fragment the heap, and add up
                self.checkpoints.save()
                launch.keep_freed_pages()
            if self.meter.stopping and not last:
                signals.leave(self, self.meter.stopping)
            super().between_steps()
            self.meter.clock.restart()

    # Validation and results.

    def validate(self) -> None:
        """Keep the best weights too."""
        self.world.announce("validating")
        self.require_finite()
        super().validate()
        if scores := self.meter.scores:
            self.task.denominator.warn_once(self.world)
            if self.world.share(self.meter.best is None or merit(scores) > self.meter.best):
                self.save_weights("best.pt")
                self.meter.best = merit(scores)

    def save_weights(self, name: str) -> None:
        if self.args.evaluate:
            return
        self.world.announce(f"saving {name}")
        weights = self.weights(self.checkpoints.scratch)
        with self.world.first_rank_first():  # which may outlast --timeout
            if self.world.rank == 0:
                write_atomically(self.out / name, lambda file: torch.save(weights, file))

    def write_result(self, result: dict[str, Any]) -> None:
        result["weight_bytes"] //= 2 if self.half_weights else 1
        name, content = self.checkpoints.settle(result)
        write_text(self.out / name, to_json(content, indent=1))

    def finish(self, **own_results: Any) -> None:
        super().finish(**own_results)
        self.world.announce("exporting the model")
        with self.world.first_rank_first():
            if self.world.rank == 0 and self.task.skeleton and not self.args.evaluate:
                pretrained.export(self.task.skeleton, self.loader, self.out)

    # What earlier releases' jobs had.

    def holds_a_run(self, out: Path | None = None) -> bool:
        return holds_a_run(out or self.out)

    def prepare(self) -> None:
        """There is nothing to do, as `open_job` has loaded the data and found the folder."""

    open_data = prepare
