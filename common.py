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

import math
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim

from fourways import flags, machine, settings, user_code
from fourways.checkpoints import loading
from fourways.checkpoints.checkpoints import Checkpoints
from fourways.checkpoints.origin import check_job, find_origin, starting_progress
from fourways.checkpoints.run_folder import RunFolder
from fourways.checkpoints.trainee import Trainee, require_plain_extra_state
from fourways.cut.layers import in_eval_mode
from fourways.data import description
from fourways.data.batch import Batch, call
from fourways.data.loader import Loader
from fourways.errors import UserError, exit_on_mistake, explain_lack_of_memory
from fourways.files import load_mapped
from fourways.flags import Command, Parser, make_parser, number
from fourways.job import launch, recipe, screen, signals
from fourways.job.buffers import SavedBuffer, copy_buffers, restore_buffers
from fourways.job.failures import Watch
from fourways.job.log import Log
from fourways.job.masters import attach_masters
from fourways.job.meter import Meter
from fourways.job.peaks import Peaks
from fourways.job.reporter import Reporter
from fourways.job.traffic import Traffic
from fourways.models import builder, gpt, pretrained
from fourways.models.inventory import Inventory
from fourways.models.loss import Loss, load_loss
from fourways.models.outputs import find_class_dimension
from fourways.models.own_loss import OwnLoss, examine
from fourways.models.precision import cast_weights, compile_blocks
from fourways.models.scores import Tally, means_over_batches
from fourways.seeds import derive_seed, seed_all
from fourways.world import CPU, World

__all__ = ["Engine", "Job", "Parser", "make_parser", "number", "open_job"]

SHORT_VALIDATION = 2  # seconds; a signal lets such a validation finish


class Engine(Protocol):
    """What a strategy offers the job: its optimizer, or its pipeline.

    An optimizer may also have these members:

    - `inner`: the stock optimizer that it wraps. The job puts its hooks there.
    - `master_weights` and `masters`: true if it keeps float32 masters itself, and a list of those. Each
      is the entry `master` of its parameter's saved state. Otherwise the job keeps them.
    - `gathers_state`: true if `state_dict(empty_like=...)` gives rank 0 the whole state, in tensors that
      `empty_like` allocates, and `load_state_dict` takes it from rank 0.
    - `takes_tensor_scale`: true if `loss_scale` may be a tensor on the device, which saves a wait for it.
    """

    loss_scale: Any  # the job sets it, and the step divides the gradients by it
    timer: Callable[[str], AbstractContextManager[Any]]  # the job sets it; "wait" marks idle time
    bytes_sent: float  # the job zeroes it before each step
    grad_norm: float | None

    @property
    def step_skipped(self) -> bool: ...


@contextmanager
def open_job(strategy: str, parser: Parser, argv: list[str] | None) -> Iterator[Job]:
    """Join the process group, or make one. On the way out, clean up and report any error once."""
    if argv is None:
        argv = sys.argv[1:]
    # Whoever has made a process group already reports errors in their own way.
    with nullcontext() if dist.is_initialized() else exit_on_mistake(), ExitStack() as cleanup:
        command = flags.read(parser, argv)
        typed = command.args
        cleanup.enter_context(user_code.name_set_free(__name__))
        launch.keep_freed_pages()
        device, store = launch.join_group(typed, cleanup)
        with Watch(store) if store else nullcontext(), explain_lack_of_memory():
            world = World(device, typed.timeout, cleanup)
            torch.set_num_threads(typed.threads or max(1, machine.count_cores() // world.local_world_size))
            yield Job(strategy, command, argv, world, cleanup)


class Built(NamedTuple):
    """What building the model has shown of it."""

    inventory: Inventory
    own_loss: OwnLoss
    class_dimension: int | None  # of a sequence model's scores
    is_trained: bool


class Training(NamedTuple):
    """What `Job.start` puts together."""

    trainee: Trainee
    engine: Engine
    loss: Loss
    evaluate: Callable[..., None]
    checkpoints: Checkpoints


@dataclass
class Step:
    """What the job keeps of a step, from its batch to its `end_step`."""

    lr: float = 0.0
    buffers: list[SavedBuffer] = field(default_factory=list)  # as they were before it
    count: Tensor | float = 0.0  # what this rank's losses have divided by, added up


class Job:
    """The calls that a training loop makes. Every rank makes each of them."""

    def __init__(
        self, strategy: str, command: Command, argv: list[str], world: World, cleanup: ExitStack
    ) -> None:
        self.strategy = strategy
        self.argv = argv
        self.world = world
        self.cleanup = cleanup
        world.require_same({"the script": strategy} | settings.same_everywhere(command.args))

        # Where the run begins decides its settings and its held-out samples.
        self.folder = RunFolder(strategy, command.args, argv, world, cleanup)
        self.origin = find_origin(strategy, command, world, self.folder)
        self.args = self.origin.args
        world.require_same(settings.same_everywhere(self.args))
        self.loader = Loader(self.args, world, self.origin.split, self.origin.continues)
        self.loss_function = load_loss(self.args.loss)
        self.digest = description.digest(self.loader)
        for line in check_job(self.origin, command, self.loader, self.digest):
            world.say(line)
        self.progress = starting_progress(self.origin, self.loader.last_step)
        # cuDNN searches for the fastest kernel at each new shape, and --collate may give many shapes.
        torch.backends.cudnn.benchmark = not self.args.collate

        # For the script.
        self.device = world.device
        self.world_size = world.world_size
        self.steps_per_epoch = self.loader.steps_per_epoch
        self.total_steps = self.loader.total_steps  # of the schedule, which --max-steps may cut short
        self.optimizer_class = flags.OPTIMIZERS[self.args.optimizer]
        self.optimizer_options: dict[str, Any] = {}  # `build_model` fills it, as the rate needs the model
        self.half_weights = False  # whether `cast` has made the weights bfloat16
        self.resumed = self.origin.resumed.get("strategy", "")  # the one that wrote the checkpoint, if any
        self.saved_layout = self.origin.resumed.get("layout", {})  # what that passed to `start` as `layout`
        self.notes: list[str] = []  # for result.json and the report

        # For measuring the steps.
        log = Log(self.folder.path, self.origin.state.get("lines", []) if self.origin.continues else [])
        steps = range(self.progress.step, self.progress.last_step)
        self.reporter = Reporter(self.args, world, log, steps, self.steps_per_epoch)
        self.meter = Meter(world)
        self.peaks = Peaks(world)
        self.traffic = Traffic()  # in the last step
        self.signals = signals.Signals()

        self.step = Step()
        self.unrounded: dict[Tensor, Tensor] = {}  # pretrained float32 weights, until their masters take them
        self._built: Built | None = None
        self._training: Training | None = None

    @property
    def built(self) -> Built:
        if self._built is None:
            raise RuntimeError("call job.build_model() or job.build_layers() first")
        return self._built

    @property
    def training(self) -> Training:
        if self._training is None:
            raise RuntimeError("call job.start() first")
        return self._training

    # Setting up.

    def build_model(self, cast: bool = False) -> nn.Module:
        """The whole model, on this rank's device. With `cast`, it has the dtype that --precision asks for."""
        return self.cast(self._build(stages=1, lazy=False), halve=cast, device=self.device)

    def build_layers(self, stages: int) -> nn.Sequential:
        """The model as a sequence of layers, on the CPU or still unbuilt."""
        return builder.layers_of(self._build(stages, lazy=True), stages, self.loader, self.world)

    def _build(self, stages: int, lazy: bool) -> nn.Module:
        args = self.args
        kind = flags.model_kind(args.model)
        if kind == "gpt":
            gpt.require_room(args.model, stages)
        model: Any = builder.build(self.loader, self.world, lazy)
        inventory = Inventory(model)
        if kind == "hf":
            model.config.use_cache = False  # only now, so that the export keeps the model's own setting
        if not self.resumed:
            builder.require_tokenizer(model, self.loader)
        is_trained = kind == "hf" or builder.is_trained(model)
        own_loss = examine(model, self.loader)
        self._built = Built(inventory, own_loss, find_class_dimension(model, self.loader), is_trained)

        if args.lr is None:  # the one setting that has to wait for the model
            args.lr = recipe.default_rate(args, is_trained)
        self.optimizer_options = recipe.optimizer_options(args, model)
        return model

    def cast(self, model: nn.Module, halve: bool = True, device: torch.device | None = None) -> nn.Module:
        """Cast the weights to the dtype that --precision asks for. Do this before making the optimizer."""
        precision = self.args.precision
        self.half_weights = halve and precision == "bf16-weights"
        self.unrounded |= cast_weights(model, precision, self.half_weights, device, self.built.is_trained)
        return model

    def sample(self, replicas: int) -> Any:
        """The inputs of one replica's first micro-batch."""
        return self.loader.first(math.ceil(self.args.batch_size / replicas / self.args.micro_batches)).inputs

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
        `evaluate(batch, score)`, which must call `score(outputs, micro_batch)` for each micro-batch.
        """
        args = self.args
        world = self.world
        inventory = self.built.inventory
        place = world.place(stages)
        if args.batch_size < place.replicas:
            raise UserError(f"--batch-size cannot feed {place.replicas} ranks: raise it")
        with world.first_rank_first():
            self.loader.require_unseen_samples()
            require_plain_extra_state(model)

        masters = self._prepare_optimizer(optimizer, communicates=engine is None)
        trainee = Trainee(model, optimizer, self.half_weights, masters, layout or {}, inventory, world, place)
        is_split = place.replicas > 1 or args.micro_batches > 1
        loss = Loss(
            self.loader, self.loss_function, self.built.own_loss, self.built.class_dimension, is_split
        )
        if loss.may_be_own and place.stage == stages - 1:
            loss.watcher.attach(model)
        the_engine: Any = engine or optimizer
        the_engine.timer = self.meter.clock
        self._training = Training(
            trainee,
            the_engine,
            loss,
            evaluate or self._evaluate_in_micro_batches,
            Checkpoints(
                self.strategy, args, self.folder, trainee, description.record(self.loader, self.digest)
            ),
        )
        self._load(trainee)
        if args.compile:
            compile_blocks(model)
        self._take_folder()
        lines = screen.header(self.strategy, self.loader, world, inventory, self.half_weights)
        world.say("\n".join(lines + (header or [])))

    def _prepare_optimizer(self, optimizer: Any, communicates: bool) -> list[Tensor]:
        """Give the optimizer the job's hooks, and return its masters."""
        # The built-in data has no padding, so only with the user's own code can a batch's count vary.
        if communicates and (self.loader.own_data or self.args.collate or self.loss_function):
            optimizer.register_step_pre_hook(self._divide_by_true_count)
        masters = []
        if getattr(optimizer, "master_weights", False):
            masters = optimizer.masters
        elif self.half_weights:
            masters = attach_masters(optimizer)
        if self.args.optimizer == "sgd" and self.args.momentum:
            stock = getattr(optimizer, "inner", optimizer)
            stock.register_step_pre_hook(recipe.add_missing_momentum)
        return masters

    def _load(self, trainee: Trainee) -> None:
        """Load what the run starts from, and then let go of it."""
        if self.unrounded:
            loading.load_masters(trainee, self.unrounded)
            self.unrounded = {}
        loading.load(trainee, self.origin, self.strategy, self.loader.classes)
        self.origin = self.origin._replace(state={})

    def _take_folder(self) -> None:
        self.folder.take()
        if self.args.evaluate:
            return
        self.folder.claim(description.describe(self.loader), self.loader.split)
        self.signals.listen(self.cleanup)
        if self.world.rank == 0:
            if self.origin.resumed:
                self.training.checkpoints.recall_best(self.origin.resumed)
            self.reporter.log.open(self.progress.step, self.args.tensorboard, self.cleanup)

    # One step, in running order.

    def batches(self) -> Iterator[list[Batch]]:
        """This rank's slice of each remaining batch, with the seed and every group's learning rate set."""
        return self.cleanup.enter_context(closing(self._batches()))  # in case the loop stops early

    def _batches(self) -> Generator[list[Batch]]:
        progress = self.progress
        if self.args.evaluate:
            return
        if progress.step > 0 and self._validation_is_due():
            self.validate()  # the checkpoint was saved just before this validation
        self.meter.clock.restart()
        with closing(self.loader.training_batches(progress.step, self.training.trainee.place)) as source:
            try:
                while progress.step < progress.last_step:
                    if progress.step == progress.last_step - 1:
                        self.traffic.start()
                    with self.meter.clock("data"):
                        batch = next(source)
                    self._begin_step()
                    yield batch
            finally:
                self._stop_measuring()

    def _begin_step(self) -> None:
        trainee, engine = self.training.trainee, self.training.engine
        step = self.progress.step
        lr = recipe.learning_rate(self.args, step, self.steps_per_epoch, self.total_steps)
        for group in trainee.optimizer.param_groups:
            group["lr"] = lr
        engine.loss_scale = self.progress.loss_scale
        engine.bytes_sent = 0.0
        # Seeding every step makes dropout exact after a resume, with no random state to save.
        seed = derive_seed(self.args.seed, "step", step, self.world.rank)
        seed_all(seed)
        if self.device != CPU:
            torch.get_device_module(self.device).manual_seed(seed)
        self.step = Step(lr, copy_buffers(trainee.model))
        self.peaks.begin_step(step, trainee.held)

    def split(self, batch: list[Batch]) -> Iterator[Batch]:
        """The batch's micro-batches. The gradients need to be averaged only when `last` is set."""
        return iter(batch)

    def scaled_loss(self, model: nn.Module, micro_batch: Batch) -> Tensor:
        """What to call `backward()` on, so that the mean of the ranks' gradients is the whole batch's.

        It is the mean loss, times its share of a batch without padding, the number of replicas and the loss
        scale. If the batch turns out to have another count, `_divide_by_true_count` corrects for that.
        """
        with self.autocast(), self.meter.clock("F"):
            mean, count = self.counted_loss(call(model, micro_batch.inputs), micro_batch)
        self.step.count = self.step.count + count.double()
        share = count.double() / self._usual_count()
        return mean * (share * self.training.trainee.place.replicas * self.progress.loss_scale)

    def counted_loss(self, outputs: Any, micro_batch: Batch) -> tuple[Tensor, Tensor]:
        """The mean loss and its count, for an engine that weights by it. Training's calls are logged."""
        mean, count, tally = self.training.loss(outputs, micro_batch, self._tests_loss_on_halves())
        if torch.is_grad_enabled():
            tally.add_to(self.meter.sums)
        return mean, count

    def _tests_loss_on_halves(self) -> bool:
        return (self.progress.step + 1).bit_count() == 1  # in steps 1, 2, 4, 8 and so on

    def _usual_count(self) -> int:
        """That of a whole batch without padding."""
        return self.args.batch_size * self.loader.labels_a_sample

    def _divide_by_true_count(self, *_: object) -> None:
        """Each loss was weighted as if the batch had the usual count. The step divides out the difference."""
        engine = self.training.engine
        total = torch.as_tensor(self.step.count, dtype=torch.float64).to(self.device, non_blocking=True)
        with self.meter.clock("wait"):
            dist.all_reduce(total)
        correction = torch.where(total != 0, total / self._usual_count(), 1)
        engine.loss_scale = self.progress.loss_scale * correction
        if not getattr(engine, "takes_tensor_scale", False):
            engine.loss_scale = engine.loss_scale.item()

    def end_step(self) -> None:
        """Log the step and adjust the loss scale. Save, stop for a signal or validate, when it is time."""
        progress = self.progress
        engine = self.training.engine
        if engine.step_skipped:
            restore_buffers(self.step.buffers)
        self._stop_measuring()
        line = {
            "step": progress.step + 1,
            "epoch": progress.step // self.steps_per_epoch + 1,
            "lr": self.step.lr,
            "skipped": engine.step_skipped,
            "grad_norm": engine.grad_norm,
            "loss_scale": progress.loss_scale,
        }
        self.reporter.steps(self.meter.end_step(line, engine.bytes_sent, self.signals.received))
        progress.advance(engine.step_skipped)

        if self._validation_is_due() or self._save_is_due():
            self.reporter.steps(self.meter.flush(self.signals.received))  # which may bring word of a signal
            self.peaks.pause()
            if self._save_is_due():
                self._save()
            if self._validation_is_due():
                self.validate()
            self.meter.clock.restart()

    def _stop_measuring(self) -> None:
        self.peaks.end_step()
        if self.traffic.is_alive():
            self.traffic.done.set()

    def _validation_is_due(self) -> bool:
        step = self.progress.step
        every = self.args.validate_every
        return step % self.steps_per_epoch == 0 or (every is not None and step % every == 0)

    def _save_is_due(self) -> bool:
        step = self.progress.step
        if self.meter.stop_signal or step == self.progress.last_step:
            return True
        every = self.args.save_every
        if every is None:
            return self._validation_is_due()
        return every > 0 and step % every == 0

    def _save(self) -> None:
        step = self.progress.step
        is_last = step == self.progress.last_step
        self.training.trainee.require_finite(step)
        if is_last:  # first, as a full disk must not cost the result
            self.training.checkpoints.save_last(step)
        self.training.checkpoints.save(self.progress, self.reporter.log.lines)
        if self.meter.stop_signal and not is_last:
            self._leave(self.meter.stop_signal)

    def _leave(self, signal: int) -> NoReturn:
        words = list(self.argv)
        if not self.args.out:
            words += ["--out", str(self.folder.path)]
        if self.args.resume is not True:
            words.append("--resume")
        signals.leave(signal, self.progress.step, self.strategy, words, self.world)

    # Validation and results.

    def validate(self) -> None:
        """Score every validation sample once, and keep the best weights."""
        trainee = self.training.trainee
        trainee.require_finite(self.progress.step)
        with trainee.as_saved(), in_eval_mode(trainee.model), torch.no_grad():
            sums, signal = self._score_batches()
        if signal:  # a resume repeats this validation
            self.training.checkpoints.save(self.progress, self.reporter.log.lines)
            self._leave(signal)

        scores = None
        if sums:
            table = torch.stack(sums).cpu()
            dist.all_reduce(table, group=self.world.control)
            scores = means_over_batches(table)
        self.reporter.validation(self.progress.step, scores)
        if scores:
            self.training.checkpoints.keep_if_best(self.progress.step, scores)

    def _score_batches(self) -> tuple[list[Tensor], int]:
        """This rank's sums for each batch. A signal to any rank ends a long validation, and is returned."""
        sums: list[Tensor] = []

        def score(outputs: Any, micro_batch: Batch) -> None:
            _, _, tally = self.training.loss(outputs, micro_batch, test=True)
            if micro_batch.samples > 0:  # or else it is a stand-in
                tally.add_to(sums[-1])

        patient_until = time.monotonic() + SHORT_VALIDATION
        with closing(self.loader.validation_batches(self.training.trainee.place)) as batches:
            for batch in batches:
                sums.append(Tally.zeros(self.device))
                with self.autocast():
                    self.training.evaluate(batch, score)
                signal = torch.tensor(self.signals.received if time.monotonic() > patient_until else 0)
                dist.all_reduce(signal, dist.ReduceOp.MAX, group=self.world.control)
                if signal:
                    return sums, int(signal)
        return sums, 0

    def _evaluate_in_micro_batches(self, batch: list[Batch], score: Callable[[Any, Batch], None]) -> None:
        for micro_batch in batch:
            score(call(self.training.trainee.model, micro_batch.inputs), micro_batch)

    def finish(self, **own_results: Any) -> None:
        """Write `model.pt`, `result.json` and any export, and print the summary."""
        world = self.world
        progress = self.progress
        inventory = self.built.inventory
        if not self.args.evaluate:
            progress.require_mostly_trained(is_trial=progress.step < self.total_steps)
        if self.reporter.scored_at != progress.step:
            self.validate()
        self.training.checkpoints.save_last(progress.step)

        state_bytes = sum(tensor.nbytes for tensor in self.training.trainee.optimizer_state())
        sending = [("send", start, end) for start, end in self.traffic.spans.items()]
        result = {
            "format": 1,
            "strategy": self.strategy,
            "world_size": world.world_size,
            "steps": progress.step,
            "skipped_steps": progress.skipped_steps,
            "weight_bytes": inventory.weight_bytes // 2 if self.half_weights else inventory.weight_bytes,
            "optimizer_state_bytes": max(world.everyone(state_bytes)),
            **own_results,
            "notes": self.notes,
            "args": vars(self.args),
            "environment": machine.environment(self.device),
            **self.peaks.summary(),
            **self.reporter.summary(),
            "best": self.training.checkpoints.best,
            "timeline": world.everyone([*self.meter.timeline, *sending]),
        }
        with world.first_rank_first():  # which may outlast --timeout
            if world.rank == 0:
                self.folder.write_result(result)
                world.say("\n".join([*screen.summary(result), f"results: {self.folder.path}"]))
        if inventory.skeleton is not None:
            self._export(inventory.skeleton)

    def _export(self, skeleton: Any) -> None:
        """Write the weights for `from_pretrained`. --evaluate writes those of --init-from to a new --out."""
        args = self.args
        weights = None
        if args.evaluate:
            has_own_weights = args.init_from and not self.resumed
            if not (has_own_weights and args.out and self.world.share(self.folder.is_new)):
                return
            weights = self.training.trainee.gather_weights(self.folder.scratch)
        with self.world.first_rank_first():
            if self.world.rank == 0:
                weights = weights or load_mapped(self.folder.path / "model.pt")
                pretrained.export(skeleton, weights, self.loader, self.folder.path)
