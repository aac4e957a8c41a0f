"""Loading a checkpoint into any strategy, and saving the next on each machine that needs a copy."""

import itertools
import json
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fourways.checkpoints import frozen, starting
from fourways.checkpoints.finding import files_in
from fourways.checkpoints.origin import Origin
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

KEEP = 3
LINES_SAVED = 100  # of the log, for a checkpoint that travels without its folder


class Checkpoints:
    """Every rank makes each call."""

    def __init__(self, strategy: str, origin: Origin, loader: Loader) -> None:
        self.strategy = strategy
        self.origin = origin
        self.args = args = origin.args
        self.world = origin.world
        self.folder = origin.folder
        self.head = head = origin.head
        self.loader = loader
        self.digest = description.digest(loader)
        origin.check_job(loader, self.digest)
        self.best: float | None = None  # the `merit` of best.pt
        self.log = log.Log(self.folder.path, [] if args.evaluate else origin.saved.get("lines", []))
        scaling = args.precision == "fp16"
        self.progress = progress = Progress(loader.last_step, scaling, loss_scale=65536.0 if scaling else 1.0)
        if head:
            progress.step = head["step"]
            progress.skipped_steps = head["skipped_steps"]
            if head["args"]["precision"] == args.precision:
                progress.loss_scale, progress.steps_at_scale = head["loss_scale"]

    # Loading.

    def load(self, trainee: Trainee) -> None:
        """Load the checkpoint or --init-from."""
        with self.world.first_rank_first():
            require_plain_extra_state(trainee.model)
        saved, self.origin.saved = self.origin.saved, {}
        if self.head:
            self.origin.check_frozen(trainee.inventory.frozen)
            self.restore(trainee, saved)
        elif self.args.init_from:
            weights = starting.unwrap(saved.get("model", {}), trainee.inventory.shapes)
            classes = None if self.args.evaluate else self.loader.classes
            trainee.load(weights, f"--init-from {self.args.init_from}", classes)

    def restore(self, trainee: Trainee, saved: dict[str, Any]) -> None:
        head = self.head
        whole_state = saved.get("optimizer", {})
        masters = {name: state.pop("master") for name, state in whole_state.items() if "master" in state}
        whole = trainee.inventory.untied(saved.get("model", {})) | masters  # whichever precision is next
        trainee.load(whole, "--resume")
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
                "--resume: the run has updates that were not sent yet, and this strategy would lose them: "
                f"continue with train_{head['strategy']}.py, or take the weights with --init-from"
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
        keep_freed_pages(65536)  # or the temporaries of a save fragment the heap, and add up
        if world.rank == 0:  # ZeRO-1 and DGC gather their state into what this allocates
            trainee.optimizer._empty_like = scratch  # type: ignore[attr-defined]
        state = trainee.optimizer.state_dict()
        names = list(named_params(trainee))
        states = {names[number]: value for number, value in state.get("state", {}).items()}
        per_rank = world.gather({world.rank: {"buffers": own_state(trainee.model)}}, scratch)
        facts = description.describe(self.loader)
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
            **{key: facts.get(key) for key in ("classes", "corpus", "old_split")},
            "digest": self.digest,
            "pictures": self.loader.train.pictures if self.args.dataset == "folder" else None,
            "frozen_digest": trainee.inventory.frozen,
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
        weights = trainee.gather(self.folder.scratch)
        with self.world.first_rank_first():  # which may outlast --timeout
            if self.world.rank == 0:
                write_atomically(self.folder.path / name, lambda file: torch.save(weights, file))

    def keep_if_best(self, trainee: Trainee, scores: dict[str, Any]) -> None:
        if self.world.share(self.best is None or log.merit(scores) > self.best):
            self.save_weights(trainee, "best.pt")
            self.best = log.merit(scores)


def write(saved: dict[str, Any], folder: Path, inventory: Inventory) -> None:
    path = folder / "checkpoints" / f"step-{saved['step']:09d}.pt"
    if 2 * inventory.trainable < inventory.parameters:
        frozen.set_apart(saved, inventory.frozen, path.parent)
    write_atomically(path, lambda file: torch.save(saved, file))
    for old in [file for file in files_in(path.parent) if file <= path][KEEP:]:  # any later one is damaged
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
    """A copy. Fused optimizers need their state on the parameter's device, and in its memory order."""
    return each_tensor(
        lambda value: (
            torch.empty_like(param, dtype=value.dtype).copy_(value)
            if value.shape == param.shape
            else value.clone()
        ),
        state,
    )
