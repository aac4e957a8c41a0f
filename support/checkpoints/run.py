"""A run's checkpoints: where it begins, and saving it on each machine that needs a copy."""

import functools
import itertools
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import flags
from ..core import Progress, UserError, each_tensor, to_json
from ..data import description
from ..files import lock_folder, scratch_like, write_atomically, write_text
from . import frozen, history, starting, weights
from .finding import files_in, holds_a_run, identity, owners, read
from .weights import SavableJob

KEEP = 3
LARGE = ("model", "optimizer", "per_rank")  # the entries that stay on rank 0


class Origin(NamedTuple):
    """Where a job begins: anew, or at a checkpoint."""

    out: Path
    progress: Progress
    layout: dict[str, Any]
    history: list[dict[str, Any]]
    best: float | None
    resumed: str = ""  # the strategy that wrote the checkpoint


def laid_out(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
    """Fused optimizers need their state on the parameter's device, and in its memory order."""
    return each_tensor(
        lambda value: (
            torch.empty_like(param, dtype=value.dtype).copy_(value) if value.shape == param.shape else value
        ),
        state,
    )


class Checkpoints:
    """Every rank makes each call. The first rank of each machine looks after that machine's disk."""

    def __init__(self, job: SavableJob) -> None:
        self.job = job
        self.world = world = job.world
        self.out = job.out
        self.keeper = world.local_rank == 0
        self.mirrors: list[int] = []  # the ranks that keep copies
        self.mirrored = 0  # lines of the history that they have
        # Of the checkpoint that was found: its file, its content on rank 0, and what all ranks know of it.
        self.path: Path
        self.saved: dict[str, Any] = {}
        self.head: dict[str, Any] = {}  # it stays empty if none was found
        self.past = history.Past([], None, None)

        args = job.args
        self.names = set(world.everyone(identity(job)))
        if not args.out:  # a restart finds the default folder of its first attempt
            folders = Path("runs").glob(f"{job.strategy}-*") if self.keeper else []
            mine = next((folder for folder in folders if owners(folder) & self.names), None)
            self.out = next(filter(None, world.everyone(mine)), self.out)
        self.scratch = functools.partial(scratch_like, self.out)
        path = Path(args.resume).expanduser() if isinstance(args.resume, str) else None
        with world.first_rank_first():
            self.locked = world.rank == 0 and self.out.is_dir()  # a new folder is locked when it is made
            if self.locked:
                lock_folder(self.out, job.cleanup)
            own = self.keeper and owners(self.out) & self.names
            local = files_in(self.out) if self.keeper else []
            given = files_in(path) if self.keeper and path else []
            in_place = args.resume is True or (path and path.resolve() == self.out.resolve())
            in_place = in_place or (local and given and local[0].samefile(given[0]))  # type: ignore[assignment]
            if self.keeper and holds_a_run(self.out) and not (own or in_place or args.evaluate):
                remedy = "continue it with a bare --resume, or give another folder"
                raise UserError(f"--out {self.out} holds an earlier run: {remedy}")

        if self.search(local if own or in_place else [], self.out) or self.search(given, path):
            self.check_flags()
        elif path or (args.resume and args.evaluate):
            raise UserError(f"--resume: there is no checkpoint at {path or self.out}")
        elif in_place and not own and (self.out / "model.pt").exists():
            raise UserError(
                f"--resume: {self.out} holds weights but no checkpoint; use --init-from and another --out"
            )

    def search(self, candidates: list[Path], folder: Any) -> bool:
        """Bring the newest whole checkpoint of all machines to rank 0, if there is one."""
        world, damaged, newest = self.world, [], None
        with world.first_rank_first():
            for path in candidates:
                if newest := read(path):
                    self.past = history.recall(newest, folder)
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
            newest, past = world.transfer((newest, self.past), source, 0, self.scratch)
            self.past = past._replace(best_file=self.out / "best.pt")
        self.saved = newest if newest and world.rank == 0 else {}
        self.head = world.share({key: value for key, value in self.saved.items() if key not in LARGE})
        return True

    def check_flags(self) -> None:
        """Refuse a resume that would change the saved state's meaning, and announce the other changes."""
        args, loader, head = self.job.args, self.job.loader, self.head
        changes = []
        for key, new in vars(args).items():
            old = head["args"].get(key, new)
            if key == "model" or (key in flags.having("fixed") and not args.evaluate):
                moved = str(old).startswith("hf:") and str(new).startswith("hf:")  # the shapes will tell
                if Path(str(old)).name != Path(str(new)).name and not moved:
                    raise UserError(
                        f"--resume: {self.path} was trained with {flags.spelling(key)} {old}, "
                        f"not {new}; pass that, or start anew with --init-from"
                    )
            if old != new and key not in flags.having("unannounced"):
                changes.append(f"{flags.spelling(key)} {new} (was {old})")
        if head["samples"] != loader.samples and not args.evaluate:
            raise UserError(
                f"--resume: the data had {head['samples']} samples and now has {loader.samples}; "
                "start anew with --init-from"
            )
        description.require_same_classes(head.get("classes"), loader, f"--resume: {self.path}")
        if head.get("corpus") not in (None, description.describe(loader).get("corpus")):
            self.world.say(f"warning: the text or its tokenizer has changed since {self.path} was saved")
        changed = f" with {', '.join(changes)}" if changes else ""
        self.world.say(f"resuming {self.path} at step {head['step']}{changed}")

    def parameters(self) -> dict[str, Tensor]:
        """The optimizer's, in the order in which its state_dict numbers them, by the model's first names."""
        trainee, ties = self.job.trainee, self.job.task.ties
        names = {param: ties.get(name, name) for name, param in trainee.model.named_parameters()}
        return {names[param]: param for group in trainee.optimizer.param_groups for param in group["params"]}

    def own_state(self) -> dict[str, Any]:
        """What may differ between replicas: buffers, and what `get_extra_state` gives."""
        model = self.job.trainee.model
        buffers = dict(model.named_buffers())
        return {
            name: value
            for name, value in model.state_dict().items()
            if name in buffers or name.endswith(weights.EXTRA)
        }

    def origin(self) -> Origin:
        job, head, past = self.job, self.head, self.past
        progress = job.progress
        if not head:
            return Origin(self.out, progress, {}, [], None)
        if not head.get("sampled"):
            job.loader.chosen = None  # the run began when --dataset-size took the first samples
        progress.step = head["step"]
        logged = self.world.share(sum(line.get("skipped", 0) for line in past.lines))
        progress.skipped_steps = head.get("skipped_steps", logged)
        if head["args"]["precision"] == job.args.precision:
            progress.loss_scale, progress.steps_at_scale = head["loss_scale"]
        origin = Origin(self.out, progress, head["layout"], [], None, head["strategy"])
        if job.args.evaluate or self.world.rank:
            return origin
        if past.lines and past.lines[0]["step"] > 1:
            self.world.say(
                f"the run's metrics.jsonl is not at hand: the log starts at step {past.lines[0]['step']}"
            )
        best = past.best if past.best_file and past.best_file.exists() else None
        if best is None and past.best is not None:
            self.world.say(
                "the best weights up to this step are not at hand: best.pt is the best from here on"
            )
        return origin._replace(history=past.lines, best=best)

    def load(self) -> None:
        """Load the checkpoint or --init-from."""
        with self.world.first_rank_first():
            weights.require_plain_extra_state(self.job.trainee.model)
        if self.head:
            self.restore()
        elif self.job.args.init_from:
            starting.initialize(self.job)

    def restore(self) -> None:
        job, head, saved = self.job, self.head, self.saved
        whole_state = saved.get("optimizer", {})
        masters = {name: state.pop("master") for name, state in whole_state.items() if "master" in state}
        whole = weights.untied(saved.get("model", {}), job.task.ties) | masters  # whichever precision is next
        weights.load(job, whole, f"--resume {self.path}", new_head=False)
        if job.args.evaluate:
            return
        if (head["world_size"], head["layout"]) == (job.world_size, job.trainee.layout):
            box: list[Any] = [None]
            dist.scatter_object_list(box, saved.get("per_rank"), 0, group=self.world.control)
            weights.put(job, box[0]["buffers"].items())

        optimizer = job.trainee.optimizer
        extras = head["optimizer_extras"]
        if head["strategy"] != job.strategy and not all(hasattr(optimizer, key) for key in extras):
            raise UserError(
                f"--resume: {self.path} holds updates that {head['strategy']} has not sent yet, and "
                f"{job.strategy} would lose them; continue with train_{head['strategy']}.py, "
                "or take the weights with --init-from"
            )
        params = self.parameters()
        if not hasattr(optimizer, "_empty_like"):  # ZeRO-1 and DGC deal rank 0's state out themselves
            entries = weights.scatter(self.world, whole_state)
            whole_state = {name: laid_out(state, params[name]) for name, state in entries if name in params}
        states = {number: whole_state[name] for number, name in enumerate(params) if name in whole_state}
        numbers = itertools.count()
        groups = [
            group | {"params": [next(numbers) for _ in group["params"]]} for group in optimizer.param_groups
        ]
        optimizer.load_state_dict(extras | {"state": states, "param_groups": groups})
        self.saved = {}

    def take_folder(self) -> None:
        """Make the run's folder if it is new, and keep other jobs out of it."""
        with self.world.first_rank_first():
            if self.world.rank == 0 and not self.locked:
                self.out.mkdir(parents=True, exist_ok=True)
                lock_folder(self.out, self.job.cleanup)
                if holds_a_run(self.out):  # a job that began at the same time was quicker
                    raise UserError(f"--out {self.out} holds an earlier run: give another folder")

    def claim(self) -> None:
        """Mark the folder as this job's, and find the machines that need copies of checkpoints."""
        job, world = self.job, self.world
        attempt = world.share(uuid.uuid4().hex)

        def mark() -> None:
            (self.out / "checkpoints").mkdir(parents=True, exist_ok=True)
            write_text(self.out / ".job", json.dumps([attempt, *self.names]))

        if world.rank == 0:
            for partial in [*self.out.glob(".*.partial"), *self.out.glob("checkpoints/.*.partial")]:
                partial.unlink()
            mark()
            write_text(self.out / "model.json", to_json(description.describe(job.loader), indent=1))
            if job.meter.best is not None and not (self.out / "best.pt").exists():
                with self.past.best_file.open("rb") as source:  # type: ignore[union-attr]
                    write_atomically(self.out / "best.pt", lambda file: shutil.copyfileobj(source, file))
        dist.barrier(world.control)
        # A job that torchrun may restart can lose any machine, so each disk gets the checkpoints.
        restartable = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
        apart = world.everyone(self.keeper and restartable and attempt not in owners(self.out))
        self.mirrors = [rank for rank, wanted in enumerate(apart) if wanted]
        if world.rank in self.mirrors:
            mark()

    def due(self) -> object:
        job, step = self.job, self.job.progress.step
        every = job.steps_per_epoch if job.args.save_every is None else job.args.save_every
        return step == job.loader.last_step or job.meter.stopping or (every and step % every == 0)

    def settle(self, result: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The name and content of the result's file. A run that trains nothing new loses no measurement."""
        job = self.job
        path = self.out / "result.json"
        if job.args.evaluate and (self.out / "metrics.jsonl").exists():
            self.world.say("the scores are in evaluation.json, as result.json is the training's")
            return "evaluation.json", result
        if job.args.evaluate or job.meter.timings:
            return "result.json", result
        earlier = json.loads(path.read_text()) if path.exists() else {}
        if earlier.get("steps") == job.progress.step and earlier["samples_per_second"]:
            return "result.json", earlier | {"validation": result["validation"]}
        return "result.json", result

    def save(self) -> None:
        job, world = self.job, self.world
        world.announce("saving a checkpoint")
        optimizer = job.trainee.optimizer
        names = list(self.parameters())
        if world.rank == 0:  # ZeRO-1 and DGC gather their state into what this allocates
            optimizer._empty_like = self.scratch  # type: ignore[attr-defined]
        state = optimizer.state_dict()
        states = {names[number]: value for number, value in state.get("state", {}).items()}
        per_rank = world.gather({world.rank: {"buffers": self.own_state()}}, self.scratch)
        saved: dict[str, Any] = {
            "format": 1,
            "step": job.progress.step,
            "strategy": job.strategy,
            "world_size": job.world_size,
            "args": vars(job.args),
            "samples": job.loader.samples,
            "model": job.weights(self.scratch),
            "optimizer": world.gather(states, self.scratch),
            "optimizer_extras": {k: v for k, v in state.items() if k not in ("state", "param_groups")},
            "loss_scale": [job.progress.loss_scale, job.progress.steps_at_scale],
            "metrics": json.dumps(job.meter.history[-history.LINES_SAVED :]),
            "best": job.meter.best,
            "skipped_steps": job.progress.skipped_steps,
            "classes": description.class_names(job.loader),
            "corpus": description.describe(job.loader).get("corpus"),
            "sampled": job.loader.chosen is not None,
            "layout": job.trainee.layout,
            "per_rank": list(per_rank.values()),
        }
        news = job.meter.history[self.mirrored :]
        for mirror in self.mirrors:
            saved, news = world.transfer((saved, news), 0, mirror, self.scratch)
        with world.first_rank_first():  # which may outlast --timeout
            if world.rank in self.mirrors:
                with job.meter.metrics_path.open("a" if self.mirrored else "w") as file:
                    file.writelines(map(to_json, news))
            if world.rank in (0, *self.mirrors):
                self.write(saved)
        self.mirrored += len(news)

    def write(self, saved: dict[str, Any]) -> None:
        task = self.job.task
        path = self.out / "checkpoints" / f"step-{saved['step']:09d}.pt"
        if 2 * task.trainable < task.parameters:
            frozen.set_apart(saved, task.frozen, path.parent)
        write_atomically(path, lambda file: torch.save(saved, file))
        for old in [file for file in files_in(self.out) if file <= path][KEEP:]:  # any later one is damaged
            old.unlink(missing_ok=True)
        frozen.keep_newest(path.parent, KEEP)
