"""Resuming from the newest whole checkpoint, and saving the next on each machine that needs a copy."""

import argparse
import itertools
import json
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fourways import flags
from fourways.checkpoints import frozen, starting
from fourways.checkpoints.finding import files_in, read
from fourways.checkpoints.run_folder import RunFolder
from fourways.checkpoints.trainee import EXTRA, Trainee, require_plain_extra_state
from fourways.data import description
from fourways.data.loader import Loader
from fourways.errors import UserError
from fourways.files import write_atomically
from fourways.job import log
from fourways.job.launch import keep_freed_pages
from fourways.job.progress import Progress
from fourways.models.inventory import Inventory
from fourways.nested import each_tensor
from fourways.world import World

KEEP = 3
LINES_SAVED = 100  # of the log, for a checkpoint that travels without its folder
LARGE = ("model", "optimizer", "per_rank", "lines")  # the entries that stay on rank 0


class Checkpoints:
    """Every rank makes each call. The constructor finds where the run begins: anew, or at a checkpoint."""

    def __init__(
        self, strategy: str, args: argparse.Namespace, world: World, loader: Loader, folder: RunFolder
    ) -> None:
        self.strategy = strategy
        self.args = args
        self.world = world
        self.loader = loader
        self.folder = folder
        self.saved: dict[str, Any] = {}  # the checkpoint that was found, on rank 0
        self.head: dict[str, Any] = {}  # its small entries, on every rank
        self.best: float | None = None  # the `merit` of best.pt
        scaling = args.precision == "fp16"
        self.progress = Progress(loader.last_step, scaling, loss_scale=65536.0 if scaling else 1.0)

        if self.search(folder.path if folder.continues else None) or self.search(folder.source):
            self.check_flags()
            self.recall_progress()
        elif folder.source or (args.resume and args.evaluate):
            raise UserError(f"--resume: there is no checkpoint at {folder.source or folder.path}")
        elif args.resume and not folder.restarted and (folder.path / "model.pt").exists():
            raise UserError(
                f"--resume: {folder.path} holds weights but no checkpoint; use --init-from and another --out"
            )
        self.log = log.Log(folder.path, [] if args.evaluate else self.saved.get("lines", []))

    # Resuming.

    def search(self, place: Path | None) -> bool:
        """Bring the newest whole checkpoint of all machines to rank 0, if there is one."""
        world = self.world
        damaged = []
        newest: Any = None
        with world.first_rank_first():
            for path in files_in(place) if place and self.folder.keeper else []:
                if newest := read(path):
                    newest |= past_of(newest, place) | {"path": path}  # type: ignore[arg-type]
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
        if source := steps.index(max(steps)):
            newest = world.transfer(newest, source, 0, self.folder.scratch)
        self.saved = {} if world.rank else newest
        self.head = world.share({key: value for key, value in self.saved.items() if key not in LARGE})
        return True

    def check_flags(self) -> None:
        """Refuse a resume that would change the saved state's meaning, and announce the other changes."""
        args = self.args
        loader = self.loader
        head = self.head
        path = head["path"]
        changes = []
        for key, new in vars(args).items():
            old = head["args"].get(key, new)
            if key == "model" or (key in flags.having("fixed") and not args.evaluate):
                moved = str(old).startswith("hf:") and str(new).startswith("hf:")  # the shapes will tell
                if Path(str(old)).name != Path(str(new)).name and not moved:
                    raise UserError(
                        f"--resume: {path} was trained with {flags.spelling(key)} {old}, "
                        f"not {new}; pass that, or start anew with --init-from"
                    )
            if old != new and key not in flags.having("unannounced"):
                changes.append(f"{flags.spelling(key)} {new} (was {old})")
        if head["samples"] != loader.samples and not args.evaluate:
            raise UserError(
                f"--resume: the data had {head['samples']} samples and now has {loader.samples}; "
                "start anew with --init-from"
            )
        description.require_same_classes(head.get("classes"), loader, f"--resume: {path}")
        if head.get("corpus") not in (None, description.describe(loader).get("corpus")):
            self.world.say(f"warning: the text or its tokenizer has changed since {path} was saved")
        changed = f" with {', '.join(changes)}" if changes else ""
        self.world.say(f"resuming {path} at step {head['step']}{changed}")

    def recall_progress(self) -> None:
        head = self.head
        progress = self.progress
        if not head.get("sampled"):
            self.loader.chosen = None  # the run began when --dataset-size took the first samples
        progress.step = head["step"]
        progress.skipped_steps = head["skipped_steps"]
        if head["args"]["precision"] == self.args.precision:
            progress.loss_scale, progress.steps_at_scale = head["loss_scale"]

    def load(self, trainee: Trainee) -> None:
        """Load the checkpoint or --init-from."""
        self.world.announce("loading the weights")
        with self.world.first_rank_first():
            require_plain_extra_state(trainee.model)
        if self.head:
            self.restore(trainee)
        elif self.args.init_from:
            starting.initialize(self.args, trainee, self.loader)

    def restore(self, trainee: Trainee) -> None:
        head = self.head
        saved, self.saved = self.saved, {}
        whole_state = saved.get("optimizer", {})
        masters = {name: state.pop("master") for name, state in whole_state.items() if "master" in state}
        whole = trainee.inventory.untied(saved.get("model", {})) | masters  # whichever precision is next
        trainee.load(whole, f"--resume {head['path']}")
        if self.args.evaluate:
            return
        if (head["world_size"], head["layout"]) == (self.world.world_size, trainee.layout):
            box: list[Any] = [None]
            dist.scatter_object_list(box, saved.get("per_rank"), 0, group=self.world.control)
            trainee.put(box[0]["buffers"].items())

        optimizer = trainee.optimizer
        extras = head["optimizer_extras"]
        if head["strategy"] != self.strategy and not all(hasattr(optimizer, key) for key in extras):
            raise UserError(
                f"--resume: {head['path']} holds updates that {head['strategy']} has not sent yet, and "
                f"{self.strategy} would lose them; continue with train_{head['strategy']}.py, "
                "or take the weights with --init-from"
            )
        params = named_params(trainee)
        if not hasattr(optimizer, "_empty_like"):  # ZeRO-1 and DGC deal rank 0's state out themselves
            entries = self.world.scatter(whole_state)
            whole_state = {name: laid_out(state, params[name]) for name, state in entries if name in params}
        states = {number: whole_state[name] for number, name in enumerate(params) if name in whole_state}
        numbers = itertools.count()
        groups = [
            group | {"params": [next(numbers) for _ in group["params"]]} for group in optimizer.param_groups
        ]
        optimizer.load_state_dict(extras | {"state": states, "param_groups": groups})

    def recall_best(self) -> None:
        """On rank 0, bring the resumed run's best.pt into this run's folder."""
        target = self.folder.path / "best.pt"
        if self.head and not target.exists() and self.head["best_file"].is_file():
            with self.head["best_file"].open("rb") as source:
                write_atomically(target, lambda file: shutil.copyfileobj(source, file))
        if target.exists():
            self.best = self.head.get("best")

    # Saving.

    def is_due(self) -> bool:
        step = self.progress.step
        every = self.loader.steps_per_epoch if self.args.save_every is None else self.args.save_every
        return step == self.loader.last_step or (every > 0 and step % every == 0)

    def save(self, trainee: Trainee) -> None:
        world = self.world
        progress = self.progress
        scratch = self.folder.scratch
        world.announce("saving a checkpoint")
        keep_freed_pages(65536)  # or the temporaries of a save fragment the heap, and add up
        if world.rank == 0:  # ZeRO-1 and DGC gather their state into what this allocates
            trainee.optimizer._empty_like = scratch  # type: ignore[attr-defined]
        state = trainee.optimizer.state_dict()
        names = list(named_params(trainee))
        states = {names[number]: value for number, value in state.get("state", {}).items()}
        per_rank = world.gather({world.rank: {"buffers": own_state(trainee.model)}}, scratch)
        saved: dict[str, Any] = {
            "format": 1,
            "step": progress.step,
            "strategy": self.strategy,
            "world_size": world.world_size,
            "args": vars(self.args),
            "samples": self.loader.samples,
            "model": trainee.gather(scratch),
            "optimizer": world.gather(states, scratch),
            "optimizer_extras": {k: v for k, v in state.items() if k not in ("state", "param_groups")},
            "loss_scale": [progress.loss_scale, progress.steps_at_scale],
            "metrics": json.dumps(self.log.lines[-LINES_SAVED:]),
            "best": self.best,
            "skipped_steps": progress.skipped_steps,
            "classes": description.class_names(self.loader),
            "corpus": description.describe(self.loader).get("corpus"),
            "sampled": self.loader.chosen is not None,
            "layout": trainee.layout,
            "per_rank": list(per_rank.values()),
        }
        for mirror in self.folder.mirrors:
            saved = world.transfer(saved, 0, mirror, scratch)
        with world.first_rank_first():  # which may outlast --timeout
            if world.rank in (0, *self.folder.mirrors):
                write(saved, self.folder.path, trainee.inventory)
        keep_freed_pages()

    def save_weights(self, trainee: Trainee, name: str) -> None:
        if self.args.evaluate:
            return
        self.world.announce(f"saving {name}")
        weights = trainee.gather(self.folder.scratch)
        with self.world.first_rank_first():  # which may outlast --timeout
            if self.world.rank == 0:
                write_atomically(self.folder.path / name, lambda file: torch.save(weights, file))

    def keep_if_best(self, trainee: Trainee, scores: dict[str, Any]) -> None:
        if self.world.share(self.best is None or log.merit(scores) > self.best):
            self.save_weights(trainee, "best.pt")
            self.best = log.merit(scores)


def past_of(checkpoint: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The log up to a checkpoint, and where its best weights are. The oldest checkpoints lack two entries."""
    # A checkpoint is saved before its step's validation, which therefore runs again.
    lines = [line for line in log.read(folder) if line["step"] + ("validation" in line) <= checkpoint["step"]]
    lines = lines or json.loads(checkpoint["metrics"])
    merits = [log.merit(line["validation"]) for line in lines if "validation" in line]
    return {
        "lines": lines,
        "best_file": folder / "best.pt",
        "best": checkpoint.get("best", max(merits, default=None)),
        "skipped_steps": checkpoint.get("skipped_steps", sum(line.get("skipped", 0) for line in lines)),
    }


def write(saved: dict[str, Any], folder: Path, inventory: Inventory) -> None:
    path = folder / "checkpoints" / f"step-{saved['step']:09d}.pt"
    if 2 * inventory.trainable < inventory.parameters:
        frozen.set_apart(saved, inventory.frozen, path.parent)
    write_atomically(path, lambda file: torch.save(saved, file))
    for old in [file for file in files_in(folder) if file <= path][KEEP:]:  # any later one is damaged
        old.unlink(missing_ok=True)
    frozen.keep_newest(path.parent, KEEP)


def named_params(trainee: Trainee) -> dict[str, Tensor]:
    """The optimizer's, in the order in which its state_dict numbers them, by the model's first names."""
    names = {
        param: trainee.inventory.ties.get(name, name) for name, param in trainee.model.named_parameters()
    }
    return {names[param]: param for group in trainee.optimizer.param_groups for param in group["params"]}


def own_state(model: nn.Module) -> dict[str, Any]:
    """What may differ between replicas: buffers, and what `get_extra_state` gives."""
    buffers = dict(model.named_buffers())
    return {
        name: value for name, value in model.state_dict().items() if name in buffers or name.endswith(EXTRA)
    }


def laid_out(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
    """Fused optimizers need their state on the parameter's device, and in its memory order."""
    return each_tensor(
        lambda value: (
            torch.empty_like(param, dtype=value.dtype).copy_(value) if value.shape == param.shape else value
        ),
        state,
    )
