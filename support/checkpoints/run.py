"""A run's checkpoints: where it begins, and saving it on each machine that needs a copy."""

import dataclasses
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from .. import flags
from ..core import CPU, Progress, UserError, summarize_timings, to_json
from ..data import description
from ..files import lock_folder, write_atomically, write_text
from . import frozen, history, starting, weights
from .finding import files_in, holds_a_run, identity, owners, read
from .weights import SavableJob

FORMAT = 1
KEEP = 3
FOR_ALL_RANKS = ["step", "world_size", "strategy", "args", "layout", "samples", "loss_scale"]
FOR_ALL_RANKS += ["optimizer_extras", "classes", "sampled", "skipped_steps", "corpus"]


class Origin(NamedTuple):
    """Where a job begins: anew, or at a checkpoint."""

    out: Path
    progress: Progress
    layout: dict[str, Any]
    history: list[dict[str, Any]]
    best: float | None
    resumed: str = ""  # the strategy that wrote the checkpoint
    peak_tensors: int | None = None  # of its job, if that is this one


class Checkpoints:
    """Every rank makes each call. The first rank of each machine looks after that machine's disk."""

    def __init__(self, job: SavableJob) -> None:
        self.job = job
        self.out = job.out
        self.keeper = job.world.local_rank == 0
        self.mirrors: list[int] = []  # the ranks that keep copies
        self.mirrored = 0  # lines of the history that they have
        self.mirrored_frozen = ""  # the file of frozen weights that they have
        # Of the checkpoint that was found: its file, its content on rank 0, and what all ranks know of it.
        self.path = Path()
        self.saved: dict[str, Any] = {}
        self.head: dict[str, Any] = {}
        self.past = history.Past([], None, None)
        self.measured: dict[str, Any] = {}

        args, world = job.args, job.world
        self.names = set(world.everyone(identity(job)))
        if not args.out:  # a restart finds the default folder of its first attempt
            folders = Path("runs").glob(f"{job.strategy}-*") if self.keeper else []
            mine = next((folder for folder in folders if owners(folder) & self.names), None)
            self.out = next(filter(None, world.everyone(mine)), self.out)
        path = Path(args.resume).expanduser() if isinstance(args.resume, str) else None
        with world.first_rank_first():
            self.locked = world.rank == 0 and self.out.is_dir()  # a new folder is locked when it is made
            if self.locked:
                lock_folder(self.out, job.cleanup)
            own = self.keeper and bool(owners(self.out) & self.names)
            local = files_in(self.out) if self.keeper else []
            given = files_in(path) if self.keeper and path else []
            in_place = args.resume is True or (path is not None and path.resolve() == self.out.resolve())
            in_place |= bool(local and given and local[0].resolve() == given[0].resolve())
            if self.keeper and holds_a_run(self.out) and not (own or in_place or args.evaluate):
                remedy = "continue it with a bare --resume, or give another folder"
                raise UserError(f"--out {self.out} holds an earlier run: {remedy}")

        self.found = self.search(local if own or in_place else []) or self.search(given)
        if not self.found and (path or (args.resume and args.evaluate)):
            raise UserError(f"--resume: there is no checkpoint at {path or self.out}")
        if not self.found and in_place and not own and (self.out / "model.pt").exists():
            raise UserError(
                f"--resume: {self.out} holds weights but no checkpoint; use --init-from and another --out"
            )
        if self.found:
            self.check_flags()

    def search(self, candidates: list[Path]) -> bool:
        """Bring the newest whole checkpoint of all machines to rank 0, if there is one."""
        world, damaged, newest = self.job.world, [], None
        with world.first_rank_first():
            for path in candidates:
                if newest := read(path):
                    self.past = history.recall(newest, path, self.out)
                    break
                damaged.append(str(path))
        steps = world.everyone(newest["step"] if newest else -1)
        damaged = sorted({name for names in world.everyone(damaged) for name in names})
        if max(steps) < 0:
            if damaged:
                remedy = "restore a copy, or start in another --out"
                raise UserError(f"every checkpoint is damaged ({', '.join(damaged)}): {remedy}")
            return False
        for name in damaged:
            world.say(f"warning: {name} is damaged; using the checkpoint of step {max(steps)}")
        source = steps.index(max(steps))
        self.path = world.share(path if newest else None, source)
        if source:
            self.past = world.share(self.past, source)._replace(best_file=self.out / "best.pt")
            temporary = self.out / f".received-{uuid.uuid4().hex}"
            self.copy(self.path, source, temporary, [0])
            if name := world.share(newest and newest.get("frozen"), source):
                self.copy(self.path.with_name(name), source, temporary.with_name(name), [0])
            if world.rank == 0:
                newest = read(temporary)
                for file in [temporary, temporary.with_name(name)] if name else [temporary]:
                    file.unlink()  # the mapping keeps it readable
        self.saved = newest if newest and world.rank == 0 else {}
        self.head = world.share({key: self.saved.get(key) for key in FOR_ALL_RANKS})
        self.measured = self.saved.get("measured", {})
        return True

    def copy(self, path: Path, source: int, target: Path, receivers: list[int]) -> None:
        """Stream a file from one rank's disk to the disks of others."""
        job = self.job

        def chunks() -> Iterator[bytes]:
            box: list[Any] = [None]
            while box[0] != b"":
                dist.recv_object_list(box, source, group=job.world.control)
                yield box[0]

        if job.world.rank in receivers:
            target.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(target, lambda file: file.writelines(chunks()))
        elif job.world.rank == source and receivers:
            with path.open("rb") as file:
                for chunk in itertools.chain(iter(lambda: file.read(16 << 20), b""), [b""]):
                    for rank in receivers:
                        dist.send_object_list([chunk], rank, group=job.world.control)

    def check_flags(self) -> None:
        job, before = self.job, self.head["args"]
        for key in ["model"] if job.args.evaluate else flags.having("fixed"):
            old, new = before.get(key), getattr(job.args, key)
            moved = key == "model" and {flags.model_kind(old), flags.model_kind(new)} == {"hf"}  # perhaps
            if Path(str(old)).name != Path(str(new)).name and not moved:
                raise UserError(
                    f"--resume: {self.path} was trained with {flags.spelling(key)} {old}, "
                    f"not {new}; pass that, or start anew with --init-from"
                )
        if self.head["samples"] != job.loader.samples and not job.args.evaluate:
            raise UserError(
                f"--resume: the data had {self.head['samples']} samples and now has {job.loader.samples}; "
                "start anew with --init-from"
            )
        description.require_same_classes(self.head["classes"], job.loader, f"--resume: {self.path}")
        if self.head["corpus"] not in (None, description.describe(job.loader).get("corpus")):
            job.world.say(f"warning: the text or its tokenizer has changed since {self.path} was saved")
        changes = [
            f"{flags.spelling(key)} {getattr(job.args, key)} (was {before[key]})" for key in self.changes()
        ]
        changed = f" with {', '.join(changes)}" if changes else ""
        job.world.say(f"resuming {self.path} at step {self.head['step']}{changed}")

    def changes(self) -> list[str]:
        before, quiet = self.head["args"], flags.having("unannounced")
        return [
            key
            for key, new in vars(self.job.args).items()
            if before.get(key, new) != new and key not in quiet
        ]

    def parameter_names(self) -> list[str]:
        """In the order in which the optimizer's state_dict numbers them."""
        names = {param: name for name, param in self.parameters().items()}
        groups = self.job.trainee.optimizer.param_groups
        return [names[param] for group in groups for param in group["params"]]

    def parameters(self) -> dict[str, Any]:
        """A stage may know a tied weight by another name than the model's first."""
        ties = self.job.task.ties
        return {ties.get(name, name): param for name, param in self.job.trainee.model.named_parameters()}

    def own_state(self) -> dict[str, Any]:
        """What may differ between replicas: buffers, and what `get_extra_state` gives."""
        model = self.job.trainee.model
        buffers = dict(model.named_buffers())
        return {
            name: value.to("cpu", copy=True) if name in buffers else value
            for name, value in model.state_dict().items()
            if name in buffers or name.endswith(weights.EXTRA)
        }

    def origin(self) -> Origin:
        job, head, past = self.job, self.head, self.past
        if not self.found:
            return Origin(self.out, job.progress, {}, [], None)
        if not head["sampled"]:
            job.loader.chosen = None  # the run began when --dataset-size took the first samples
        skipped = head["skipped_steps"]
        if skipped is None:
            skipped = job.world.share(sum(line.get("skipped", 0) for line in past.lines))
        progress = dataclasses.replace(job.progress, step=head["step"], skipped_steps=skipped)
        if head["args"]["precision"] == job.args.precision:
            progress.loss_scale, progress.steps_at_scale = head["loss_scale"]
        # Counting tensors can change a kernel's rounding, so the same job is not counted a second time.
        same = (head["strategy"], head["world_size"]) == (job.strategy, job.world_size)
        same &= set(self.changes()) <= set(flags.having("harmless")) and job.world.device == CPU
        peak = job.world.share((self.measured.get("peak_tensor_bytes") or 0) if same else None)
        origin = Origin(self.out, progress, head["layout"], [], None, head["strategy"], peak)
        if job.args.evaluate or job.world.rank:
            return origin
        if past.lines and past.lines[0]["step"] > 1:
            job.world.say(
                f"the run's metrics.jsonl is not at hand: the log starts at step {past.lines[0]['step']}"
            )
        best = past.best if past.best_file and past.best_file.exists() else None
        if best is None and past.best is not None:
            job.world.say(
                "the best weights up to this step are not at hand: best.pt is the best from here on"
            )
        return origin._replace(history=past.lines, best=best)

    def load(self) -> None:
        """Load the checkpoint or --init-from."""
        job = self.job
        with job.world.first_rank_first():
            weights.require_plain_extra_state(job.trainee.model)
        if self.found:
            self.restore()
        elif job.args.init_from:
            starting.initialize(job)

    def restore(self) -> None:
        job, head, saved = self.job, self.head, self.saved
        whole, whole_state = saved.get("model", {}), saved.get("optimizer", {})
        for name, state in whole_state.items():  # the weight at its best, whichever precision is next
            whole[name] = state.pop("master", whole[name])
        whole.update({name: whole[first] for name, first in job.task.ties.items() if first in whole_state})
        weights.load(job, whole, f"--resume {self.path}", new_head=False)
        if job.args.evaluate:
            return
        if (head["world_size"], head["layout"]) == (job.world_size, job.trainee.layout):
            box: list[Any] = [None]
            dist.scatter_object_list(box, saved.get("per_rank"), 0, group=job.world.control)
            weights.put(job.trainee, box[0]["buffers"].items())

        # An optimizer that gathers its state on rank 0 gives the others {}, and loads from there.
        template = job.trainee.optimizer.state_dict()
        if not job.world.share(head["optimizer_extras"].keys() <= template.keys()):
            raise UserError(
                f"--resume: {self.path} holds updates that {head['strategy']} has not sent yet, and "
                f"{job.strategy} would lose them; continue with train_{head['strategy']}.py, "
                "or take the weights with --init-from"
            )
        numbers = {name: i for i, name in enumerate(self.parameter_names())} if template else {}
        params, states = self.parameters(), {}
        for name, state in weights.scatter(job, whole_state):
            if name in numbers:  # fused optimizers need their state laid out as the parameter is
                states[numbers[name]] = {
                    key: torch.empty_like(params[name], device="cpu", dtype=value.dtype).copy_(value)
                    if getattr(value, "shape", None) == params[name].shape
                    else value
                    for key, value in state.items()
                }
        try:
            job.trainee.optimizer.load_state_dict(
                template and template | head["optimizer_extras"] | {"state": states}
            )
        except ValueError as error:
            raise UserError(f"--resume {self.path}: {error}") from None
        self.saved = {}

    def take_folder(self) -> None:
        """Make the run's folder if it is new, and keep other jobs out of it."""
        with self.job.world.first_rank_first():
            if self.job.world.rank == 0 and not self.locked:
                self.out.mkdir(parents=True, exist_ok=True)
                lock_folder(self.out, self.job.cleanup)
                if holds_a_run(self.out):  # a job that began at the same time was quicker
                    raise UserError(f"--out {self.out} holds an earlier run: give another folder")

    def claim(self) -> None:
        """Mark the folder as this job's, and find the machines that need copies of checkpoints."""
        job, attempt = self.job, self.job.world.share(uuid.uuid4().hex)

        def mark() -> None:
            (self.out / "checkpoints").mkdir(parents=True, exist_ok=True)
            write_text(self.out / ".job", json.dumps([attempt, *self.names]))

        if job.world.rank == 0:
            for partial in [*self.out.glob(".*.partial"), *self.out.glob("checkpoints/.*.partial")]:
                partial.unlink()
            mark()
            write_text(self.out / "model.json", to_json(description.describe(job.loader), indent=1))
            if self.past.best_file and job.meter.best is not None and not (self.out / "best.pt").exists():
                with self.past.best_file.open("rb") as source:
                    write_atomically(self.out / "best.pt", lambda file: shutil.copyfileobj(source, file))
        dist.barrier(job.world.control)
        # A job that torchrun may restart can lose any machine, so each disk gets the checkpoints.
        restartable = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0
        apart = job.world.everyone(self.keeper and restartable and attempt not in owners(self.out))
        self.mirrors = [rank for rank, wanted in enumerate(apart) if wanted]
        if job.world.rank in self.mirrors:
            mark()

    def due(self) -> bool:
        job = self.job
        every = job.steps_per_epoch if job.args.save_every is None else job.args.save_every
        return bool(
            job.progress.step == job.loader.last_step
            or job.meter.stopping
            or (every and job.progress.step % every == 0)
        )

    def settle(self, result: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The name and content of the result's file. A run that trains nothing new loses no measurement."""
        job, path = self.job, self.out / "result.json"
        if job.args.evaluate and (self.out / "metrics.jsonl").exists():
            job.world.say("the scores are in evaluation.json, as result.json is the training's")
            return "evaluation.json", result
        if job.args.evaluate or job.meter.timings:
            return path.name, result
        earlier = json.loads(path.read_text()) if path.exists() else {}
        if earlier.get("steps") == job.progress.step and earlier["samples_per_second"]:
            return path.name, earlier | {"validation": result["validation"]}
        if self.measured and (self.head["strategy"], self.head["world_size"]) == (
            job.strategy,
            job.world_size,
        ):
            timings = np.reshape(self.measured.pop("timings"), (-1, job.world_size, 4))
            return path.name, result | summarize_timings(timings, job.args) | self.measured
        return path.name, result

    def save(self) -> None:
        job = self.job
        job.require_finite()
        per_rank: list[Any] = [None] * job.world_size
        dist.gather_object(
            {"buffers": self.own_state()}, None if job.world.rank else per_rank, 0, group=job.world.control
        )
        state, names = job.trainee.optimizer.state_dict(), self.parameter_names()
        saved: dict[str, Any] = {
            "format": FORMAT,
            "step": job.progress.step,
            "strategy": job.strategy,
            "world_size": job.world_size,
            "args": vars(job.args),
            "samples": job.loader.samples,
            "model": job.weights(),
            "optimizer": job.world.gather({names[i]: value for i, value in state.get("state", {}).items()}),
            "optimizer_extras": {k: v for k, v in state.items() if k not in ("state", "param_groups")},
            "loss_scale": [job.progress.loss_scale, job.progress.steps_at_scale],
            "metrics": json.dumps(job.meter.history[-history.LINES_SAVED :]),
            "best": job.meter.best,
            "skipped_steps": job.progress.skipped_steps,
            "classes": description.class_names(job.loader),
            "corpus": description.describe(job.loader).get("corpus"),
            "sampled": job.loader.chosen is not None,
            "measured": job.meter.measured(),
            "layout": job.trainee.layout,
            "per_rank": per_rank,
        }
        path = self.out / "checkpoints" / f"step-{job.progress.step:09d}.pt"
        if job.world.rank == 0:
            if 2 * job.task.trainable < job.task.parameters:
                frozen.set_apart(saved, job.task.frozen & saved["model"].keys(), path.parent)
            write_atomically(path, lambda file: torch.save(saved, file))
        if self.mirrors:
            if (name := job.world.share(saved.get("frozen"))) and name != self.mirrored_frozen:
                self.copy(path.with_name(name), 0, path.with_name(name), self.mirrors)
                self.mirrored_frozen = name
            news = job.world.share(job.meter.history[self.mirrored :])
            if job.world.rank in self.mirrors:
                history.extend(self.out, news, anew=not self.mirrored)
            self.mirrored += len(news)
        self.copy(path, 0, path, self.mirrors)
        if job.world.rank in (0, *self.mirrors):  # any later step here was found to be damaged
            for old in [file for file in files_in(self.out) if file <= path][KEEP:]:
                old.unlink(missing_ok=True)
            frozen.keep_newest(path.parent, KEEP)
        dist.barrier(job.world.control)
