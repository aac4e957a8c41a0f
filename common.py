"""What a script's `main` needs besides its strategy: the flags, `open_job` and the `Job`.

A training loop makes these calls, on every rank:

    with open_job("mine", parser, argv) as job:
        model = job.build_model()
        optimizer = ...                  # the strategy
        job.start(model, optimizer)      # resume, and take the run's folder
        for batch in job.batches():      # this rank's slice of each batch
            optimizer.zero_grad()
            for micro_batch in job.split(batch):
                job.scaled_loss(model, micro_batch).backward()
            optimizer.step()
            job.end_step()               # log, and save or validate when it is time
        job.finish()

The job decides what happens when. The work is done by its parts, which are in fourways/.
"""

from __future__ import annotations

import argparse
import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim

from fourways import flags, user_code
from fourways.checkpoints.checkpoints import Checkpoints
from fourways.checkpoints.origin import Origin
from fourways.checkpoints.run_folder import RunFolder
from fourways.checkpoints.trainee import Trainee
from fourways.data.batch import Batch, call
from fourways.data.description import describe
from fourways.data.loader import Loader
from fourways.errors import UserError, exit_on_mistake, explain_lack_of_memory
from fourways.flags import Parser, make_parser, number
from fourways.job import launch, recipe, screen, signals
from fourways.job.clock import Clock
from fourways.job.failures import Watch
from fourways.job.masters import Masters
from fourways.job.meter import Meter
from fourways.job.peaks import Peaks
from fourways.models import gpt, pretrained
from fourways.models.builder import Builder, compile_blocks
from fourways.models.inventory import Inventory
from fourways.models.loss import Loss, Tally
from fourways.seeds import derive_seed, seed_all
from fourways.world import CPU, Place, World

__all__ = ["Engine", "Job", "Parser", "make_parser", "number", "open_job"]


class Engine(Protocol):
    """What a strategy offers the job: its optimizer, or its pipeline."""

    loss_scale: float  # the job sets it, and the step divides the gradients by it
    timer: Callable[[str], AbstractContextManager[Any]]  # the job sets it; "wait" marks idle time
    bytes_sent: float  # the job zeroes it before each step
    grad_norm: float | None

    @property
    def step_skipped(self) -> bool: ...


@contextmanager
def open_job(strategy: str, parser: Parser, argv: list[str] | None) -> Iterator[Job]:
    """Join the process group, or make one. On the way out, clean up and report any error once."""
    argv = sys.argv[1:] if argv is None else argv
    # Whoever has made a process group already reports errors in their own way.
    with nullcontext() if dist.is_initialized() else exit_on_mistake(), ExitStack() as cleanup:
        args = flags.parse(parser, argv)
        cleanup.enter_context(user_code.name_set_free(__name__))
        launch.keep_freed_pages()
        device, store = launch.join_group(args, cleanup)
        with Watch(store) if store else nullcontext(), explain_lack_of_memory():
            yield Job(strategy, args, argv, World(args, device, cleanup), cleanup)


class Job:
    """The calls that a training loop makes. Every rank makes each of them."""

    def __init__(
        self, strategy: str, args: argparse.Namespace, argv: list[str], world: World, cleanup: ExitStack
    ) -> None:
        self.strategy = strategy
        self.args = args
        self.argv = argv
        self.world = world
        self.clock = Clock(world.device)
        self.cleanup = cleanup
        world.require_same({"the script": strategy} | flags.same_everywhere(args))

        self.folder = RunFolder(strategy, args, argv, world, cleanup)
        origin = Origin(args, world, self.folder)
        self.loader = loader = Loader(args, world, origin.facts)
        self.builder = Builder(args, world, loader)
        self.loss = Loss(args, loader)
        self.checkpoints = checkpoints = Checkpoints(strategy, origin, loader)
        self.progress = checkpoints.progress
        self.meter = Meter(args, world, loader, self.clock, checkpoints.log)
        self.peaks = Peaks(world)
        self.usual_count = args.batch_size * loader.labels_a_sample  # that of a batch without padding
        self.count: Any = 0  # what this rank's losses have divided by in this step, added up

        # For the script.
        self.device = world.device
        self.world_size = world.world_size
        self.steps_per_epoch = loader.steps_per_epoch
        self.optimizer_class = flags.OPTIMIZERS[args.optimizer]
        self.optimizer_options: dict[str, Any] = {}  # filled with the model, as the rate depends on that
        self.half_weights = False  # whether `cast` has made the weights bfloat16
        self.resumed = checkpoints.head.get("strategy", "")  # the one that wrote the checkpoint, if any
        self.saved_layout = checkpoints.head.get("layout", {})  # what that passed to `start` as `layout`
        self.notes: list[str] = []  # for result.json and the report

    # Setting up.

    def build_model(self, cast: bool = False) -> nn.Module:
        """The whole model, on this rank's device. With `cast`, it has the dtype that --precision asks for."""
        return self.cast(self._build(stages=1, lazy=False), cast, self.device)

    def build_layers(self, stages: int) -> nn.Sequential:
        """The model as a sequence of layers, on the CPU or still unbuilt."""
        return self.builder.layers_of(self._build(stages, lazy=True), stages)

    def _build(self, stages: int, lazy: bool) -> nn.Module:
        if self.builder.kind == "gpt":
            gpt.require_room(self.args.model, stages)
        model: Any = self.builder.build(lazy)
        self.inventory = Inventory(model)
        if self.builder.kind == "hf":
            model.config.use_cache = False  # only now, so that the export keeps the model's own setting
        if not self.resumed:
            self.builder.require_tokenizer(model)
        if self.args.lr is None:
            self.args.lr = recipe.default_rate(self.args, self.builder.is_pretrained)
        self.optimizer_options = recipe.optimizer_options(self.args)
        if any(param.is_complex() for param in model.parameters()):
            self.optimizer_options.pop("fused", None)  # torch's fused steps take only real weights
        self.loss.examine(model)
        return model

    def cast(self, model: nn.Module, halve: bool = True, device: torch.device | None = None) -> nn.Module:
        """Cast the weights to the dtype that --precision asks for. Do this before making the optimizer."""
        self.half_weights = halve and self.args.precision == "bf16-weights"
        self.builder.cast(model, self.half_weights, device)
        return model

    def sample(self, replicas: int) -> Any:
        """The inputs of one replica's first batch."""
        return self.loader.first(math.ceil(self.args.batch_size / replicas)).inputs

    def param_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        return recipe.param_groups(self.args, model)

    def autocast(self) -> torch.autocast:
        return recipe.autocast(self.args, self.device)

    def start(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        engine: Engine | None = None,
        stages: int = 1,
        layout: dict[str, Any] | None = None,
        header: list[str] | None = None,
        evaluate: Callable[..., None] | None = None,
    ) -> None:
        """Load any saved state, take the run's folder and print the header.

        `model` is what this rank holds: one of `stages` parts. `engine` is what communicates, if the
        optimizer does not. `layout` goes into checkpoints and comes back as `saved_layout`. Validation calls
        `evaluate(inputs, targets, score)`, which must pass each micro-batch's outputs and targets to `score`.
        """
        args = self.args
        world = self.world
        self.place = place = Place(*divmod(world.rank, stages), world.world_size // stages, stages)
        if args.batch_size < place.replicas:
            raise UserError(f"--batch-size cannot feed {place.replicas} ranks: raise it")
        self.trainee = trainee = Trainee(model, optimizer, layout or {}, self.inventory, world, place)
        self.engine: Engine = engine or optimizer  # type: ignore[assignment]
        self.engine.timer = self.clock
        self.evaluate = evaluate or self._evaluate_in_pieces
        self.loss.is_split = place.replicas > 1 or args.micro_batches > 1
        # The built-in data has no padding, so only with the user's own code can the count vary.
        if not engine and (self.loader.own_data or args.collate or self.loss.own):
            optimizer.register_step_pre_hook(self._divide_by_true_count)

        if self.half_weights and not getattr(optimizer, "master_weights", False):
            Masters(optimizer)
        while self.builder.unrounded:
            trainee.set_master(*self.builder.unrounded.popitem())
        self.checkpoints.load(trainee)
        if args.optimizer == "sgd" and args.momentum:
            getattr(optimizer, "inner", optimizer).register_step_pre_hook(recipe.add_missing_momentum)
        if args.compile:
            compile_blocks(model)

        self.folder.take()
        if not args.evaluate:
            self.folder.claim(describe(self.loader))
            signals.note_signals(self.meter, self.cleanup)
            if world.rank == 0:
                self.checkpoints.recall_best()
                self.meter.log.open(self.progress.step, args.tensorboard, self.cleanup)
        lines = screen.header(self.strategy, self.loader, world, self.inventory, self.half_weights)
        world.say("\n".join(lines + (header or [])))

    # One step, in running order.

    def batches(self) -> Iterator[Batch]:
        """This rank's slice of each remaining batch, with the step's learning rate and seed set."""
        args = self.args
        progress = self.progress
        if args.evaluate:
            return
        if progress.step and progress.step % self.steps_per_epoch == 0:
            self.validate()  # the checkpoint was saved just before this epoch's validation
        source = self.loader.slices(range(progress.step, progress.last_step), self.place, training=True)
        self.cleanup.callback(source.close)  # which ends the loader's workers
        self.cleanup.enter_context(self.peaks.counting)
        self.clock.restart()
        while progress.step < progress.last_step:
            if progress.step == progress.last_step - 1:
                self.meter.traffic.start()
                self.peaks.counting.callback(self.meter.traffic.done.set)  # when the step ends
            with self.clock("data"):
                batch = next(source)
            self.lr = recipe.learning_rate(args, progress.step, self.steps_per_epoch)
            for group in self.trainee.optimizer.param_groups:
                group["lr"] = self.lr
            self.engine.loss_scale = progress.loss_scale
            self.engine.bytes_sent = self.count = 0.0
            # Seeding every step makes dropout exact after a resume, with no random state to save.
            seed_all(seed := derive_seed(args.seed, "step", progress.step, self.world.rank))
            if self.device != CPU:
                torch.get_device_module(self.device).manual_seed(seed)
            self.buffers_before = self.trainee.copy_buffers()
            self.peaks.before_step(progress.step, self.trainee.held)
            yield batch

    def split(self, batch: Batch) -> Iterator[Batch]:
        """The batch's micro-batches. The gradients need to be averaged only when `last` is set."""
        return self.loader.split(batch, self.args.micro_batches)

    def counted_loss(self, outputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
        """The mean loss and its count, for an engine that weights by it. Training's calls are logged."""
        return self.loss(outputs, targets, self.meter.sums if torch.is_grad_enabled() else None)

    def scaled_loss(self, model: nn.Module, micro_batch: Batch) -> Tensor:
        """What to call `backward()` on, so that the mean of the ranks' gradients is the whole batch's."""
        with self.autocast(), self.clock("F"):
            mean, count = self.counted_loss(call(model, micro_batch.inputs), micro_batch.targets)
        self.count = self.count + count.double()
        return mean * (count.double() / self.usual_count * self.place.replicas * self.progress.loss_scale)

    def _divide_by_true_count(self, *_: object) -> None:
        """Each loss was weighted as if the batch had `usual_count`. The step divides out the difference."""
        with self.clock("wait"):
            total = torch.as_tensor(self.count, dtype=torch.float64).cpu()
            dist.all_reduce(total, group=self.world.control)
        self.engine.loss_scale = self.progress.loss_scale * (total.item() / self.usual_count or 1)

    def end_step(self) -> None:
        """Log the step and adjust the loss scale. Save, stop for a signal or validate, when it is time."""
        progress = self.progress
        engine = self.engine
        meter = self.meter
        if engine.step_skipped:
            self.trainee.restore_buffers(self.buffers_before)
        self.peaks.counting.close()
        line = {
            "step": progress.step + 1,
            "epoch": progress.step // self.steps_per_epoch + 1,
            "lr": self.lr,
            "skipped": engine.step_skipped,
            "grad_norm": engine.grad_norm,
            "loss_scale": progress.loss_scale,
        }
        meter.end_step(line, engine.bytes_sent)
        progress.advance(engine.step_skipped)
        self.loss.checking = (progress.step + 1).bit_count() == 1  # in steps 1, 2, 4, 8 and so on

        ends_epoch = progress.step % self.steps_per_epoch == 0
        is_due = self.checkpoints.is_due()
        if ends_epoch or meter.stopping or is_due:
            meter.flush()  # which may bring word of a signal
            self.peaks.pause()
            if meter.stopping or is_due:
                self._save()
            if ends_epoch:
                self.validate()
            self.clock.restart()

    def _save(self) -> None:
        step = self.progress.step
        last = step == self.progress.last_step
        self.trainee.require_finite(step)
        if last:  # first, as a full disk must not cost the result
            self.checkpoints.save_weights(self.trainee, "model.pt")
        self.checkpoints.save(self.trainee)
        if self.meter.stopping and not last:
            resume = [] if self.args.resume is True else ["--out", str(self.folder.path), "--resume"]
            signals.leave(self.meter.stopping, step, self.strategy, self.argv + resume, self.world)

    # Validation and results.

    def validate(self) -> None:
        """Score every validation sample once, and keep the best weights."""
        trainee = self.trainee
        held_out = self.loader.held_out
        trainee.require_finite(self.progress.step)
        sums = torch.zeros_like(self.meter.sums)
        numbers = range(math.ceil(held_out / self.args.batch_size))
        trainee.model.eval()
        with trainee.averaged_buffers(), torch.no_grad():
            for batch in self.loader.slices(numbers, self.place, training=False):
                # A replica that has no sample of its own gets a stand-in, which must not count.
                score = functools.partial(self.loss, sums=sums if self.loader.slice_size else None)
                with self.autocast():
                    self.evaluate(batch.inputs, batch.targets, score)
        trainee.model.train()
        dist.all_reduce(totals := sums.cpu(), group=self.world.control)
        scores = Tally(*totals.tolist()).means() if held_out else None
        self.meter.validated(self.progress.step, scores)
        if scores:
            self.checkpoints.keep_if_best(trainee, scores)

    def _evaluate_in_pieces(self, inputs: Any, targets: Any, score: Callable[[Any, Any], Any]) -> None:
        for piece in self.loader.split(Batch(inputs, targets), self.args.micro_batches):
            score(call(self.trainee.model, piece.inputs), piece.targets)

    def finish(self, **own_results: Any) -> None:
        """Write `model.pt`, `result.json` and any export, and print the summary."""
        world = self.world
        progress = self.progress
        if not self.args.evaluate:
            progress.require_mostly_trained(is_trial=bool(self.args.max_steps))
        if self.meter.scored_at != progress.step:
            self.validate()
        self.checkpoints.save_weights(self.trainee, "model.pt")
        result = {
            "format": 1,
            "strategy": self.strategy,
            "world_size": world.world_size,
            "steps": progress.step,
            "skipped_steps": progress.skipped_steps,
            "weight_bytes": self.inventory.weight_bytes // (2 if self.half_weights else 1),
            "optimizer_state_bytes": max(world.everyone(sum(each.nbytes for each in self.trainee.state()))),
            **own_results,
            "notes": self.notes,
            "args": vars(self.args),
            "environment": world.environment,
            **self.peaks.summary(),
            **self.meter.summary(),
        }
        with world.first_rank_first():  # which may outlast --timeout
            if world.rank == 0:
                self.folder.write_result(result)
                world.say("\n".join([*screen.summary(result), f"results: {self.folder.path}"]))
                if self.inventory.skeleton and not self.args.evaluate:
                    pretrained.export(self.inventory.skeleton, self.loader, self.folder.path)
