"""Saving checkpoints, on each machine that needs a copy, and the last and the best weights."""

import argparse
import json
import shutil
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from fourways.checkpoints import frozen
from fourways.checkpoints.finding import files_in
from fourways.checkpoints.run_folder import RunFolder
from fourways.checkpoints.trainee import Trainee
from fourways.checkpoints.transfer import gather, transfer
from fourways.files import load_mapped, write_atomically
from fourways.job.launch import keep_freed_pages
from fourways.job.progress import Progress
from fourways.models.inventory import Inventory
from fourways.models.scores import merit

KEEP = 3
SCORES = "validation scores"
LINES_SAVED = 100  # of the log, for a checkpoint that travels without its folder


class Checkpoints:
    """Every rank makes each call."""

    def __init__(
        self,
        strategy: str,
        args: argparse.Namespace,
        folder: RunFolder,
        trainee: Trainee,
        data: dict[str, Any],
    ) -> None:
        """`data` has the entries by which a resume knows the data."""
        self.strategy = strategy
        self.args = args
        self.folder = folder
        self.trainee = trainee
        self.world = trainee.world
        self.data = data
        self.best: dict[str, Any] | None = None  # the step and the scores of best.pt
        self.checkpoint_step: int | None = None  # of the newest one
        self.weights_step: int | None = None  # of model.pt

    def save(self, progress: Progress, lines: list[dict[str, Any]]) -> None:
        """`lines` are those of the log."""
        if progress.step == self.checkpoint_step:
            return
        self.checkpoint_step = progress.step
        world = self.world
        trainee = self.trainee
        scratch = self.folder.scratch
        keep_freed_pages(largest=1 << 16)  # or the temporaries of a save fragment the heap, and add up
        states, extras = trainee.gather_optimizer(scratch)
        per_rank = gather(world, {world.rank: {"buffers": trainee.own_state()}}, scratch)
        saved: dict[str, Any] = {
            "format": 1,
            "step": progress.step,
            "strategy": self.strategy,
            "world_size": world.world_size,
            "args": vars(self.args),
            "model": trainee.gather_weights(scratch),
            "optimizer": states,
            "optimizer_extras": extras,
            "loss_scale": [progress.loss_scale, progress.steps_at_scale],
            "metrics": json.dumps(lines[-LINES_SAVED:]),
            "best": merit(self.best)[0] if self.best else None,
            "skipped_steps": progress.skipped_steps,
            "frozen_digest": trainee.inventory.frozen,
            "layout": trainee.layout,
            "per_rank": list(per_rank.values()),
            **self.data,
        }
        for mirror in self.folder.mirrors:
            saved = transfer(world, saved, 0, mirror, scratch)
        with world.first_rank_first():  # which may outlast --timeout
            if world.rank == 0 or world.rank in self.folder.mirrors:
                write(saved, self.folder.path, trainee.inventory)
        keep_freed_pages()

    def save_last(self, step: int) -> None:
        if step != self.weights_step:
            self.save_weights("model.pt")
            self.weights_step = step

    def keep_if_best(self, step: int, scores: dict[str, Any]) -> None:
        if not self.args.evaluate and self.world.share(self.best is None or merit(scores) > merit(self.best)):
            self.best = {"step": step} | scores
            self.save_weights("best.pt", self.best)

    def save_weights(self, name: str, scores: dict[str, Any] | None = None) -> None:
        """The scores go among the state_dict's metadata, so that no crash can part them from the weights."""
        if self.args.evaluate:
            return
        weights: Any = self.trainee.gather_weights(self.folder.scratch)
        with self.world.first_rank_first():  # which may outlast --timeout
            if self.world.rank == 0:
                if scores:
                    metadata = getattr(weights, "_metadata", {})
                    weights = OrderedDict(weights)
                    weights._metadata = metadata | {SCORES: scores}
                write_atomically(self.folder.path / name, lambda file: torch.save(weights, file))

    def recall_best(self, resumed: dict[str, Any]) -> None:
        """On rank 0, bring the resumed run's best.pt into this run's folder."""
        source = resumed["best_file"]
        target = self.folder.path / "best.pt"
        if source.is_file() and not target.exists():
            with source.open("rb") as original:
                write_atomically(target, lambda file: shutil.copyfileobj(original, file))
        if target.exists():
            self.best = scores_in(target) or resumed["best_in_log"]


def scores_in(path: Path) -> dict[str, Any] | None:
    try:
        weights = torch.load(path, "meta", weights_only=True)
    except NotImplementedError:  # a sparse tensor cannot be loaded without its data
        weights = load_mapped(path)
    return getattr(weights, "_metadata", {}).get(SCORES)


def write(saved: dict[str, Any], folder: Path, inventory: Inventory) -> None:
    path = folder / "checkpoints" / f"step-{saved['step']:09d}.pt"
    is_mostly_frozen = 2 * inventory.trainable < inventory.parameters
    if is_mostly_frozen:
        saved = frozen.set_apart(saved, inventory.frozen, path.parent)
    write_atomically(path, lambda file: torch.save(saved, file))
    up_to_this = [file for file in files_in(path.parent) if file <= path]  # any later one is damaged
    for old in up_to_this[KEEP:]:
        old.unlink(missing_ok=True)
    frozen.keep_newest(path.parent, KEEP)
