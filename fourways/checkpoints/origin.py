"""Where a run begins: anew, at the newest whole checkpoint of any machine, or at --init-from."""

import argparse
import copy
import json
from pathlib import Path
from typing import Any, NamedTuple

from fourways import flags, settings
from fourways.checkpoints import finding, starting, upgrade
from fourways.checkpoints.run_folder import RunFolder
from fourways.checkpoints.transfer import transfer
from fourways.data import description
from fourways.data.loader import Loader
from fourways.data.sets import Split
from fourways.errors import OTHER_DATA, UserError
from fourways.flags import Command
from fourways.job import log
from fourways.job.progress import FIRST_LOSS_SCALE, Progress
from fourways.world import World

LARGE = ("model", "optimizer", "per_rank", "lines")  # a checkpoint's entries that stay on rank 0


class Origin(NamedTuple):
    args: argparse.Namespace  # the run's settings, with those that the earlier run hands down
    split: Split  # of the earlier run, whose checkpoint or weights this one starts from
    classes: list[str] | None  # their names in that run
    resumed: dict[str, Any]  # the small entries of the checkpoint of --resume, if there is one
    state: dict[str, Any]  # on rank 0: its large entries, or the weights of --init-from as "model"

    @property
    def continues(self) -> bool:
        """Whether the checkpoint's training goes on."""
        return bool(self.resumed) and not self.args.evaluate


def find_origin(strategy: str, command: Command, world: World, folder: RunFolder) -> Origin:
    """Every rank calls this."""
    typed = command.args
    record = find_checkpoint(folder.path if folder.resumes_here else None, world, folder)
    with world.first_rank_first():
        if folder.keeper:
            folder.require_ours(resumed=record is not None)
    if record is None and folder.source:
        record = find_checkpoint(folder.source, world, folder)
    is_resumed = record is not None
    if record is None:
        if folder.source or (typed.resume and typed.evaluate):
            raise UserError(f"--resume: there is no checkpoint at {folder.source or folder.path}")
        record = {"args": {}, "classes": None, "split": {}}
        with world.first_rank_first():
            if typed.init_from and world.rank == 0:
                record = starting.read(typed.init_from)

    state = {key: value for key, value in record.items() if key in LARGE}
    small = {key: value for key, value in record.items() if key not in LARGE}
    small = world.share(copy.deepcopy(small))  # a view would keep the file mapped

    handed_down = {}
    if is_resumed:
        layout = {"strategy": strategy, "world_size": world.world_size}
        handed_down = settings.handed_down(
            command, small["args"] | {key: small[key] for key in layout}, layout
        )
    elif typed.evaluate:
        handed_down = {key: small["args"].get(key) for key in settings.SIZES}
    args = settings.resolve(command, handed_down, continues=is_resumed and not typed.evaluate)
    flags.check(args)
    with world.first_rank_first():
        split = upgrade.split_of(small, args)
    return Origin(args, split, small["classes"], small if is_resumed else {}, state)


def find_checkpoint(place: Path | None, world: World, folder: RunFolder) -> dict[str, Any] | None:
    """The newest whole checkpoint in any machine's `place`, or None. The ranks other than 0 get {} for it."""
    newest = None
    damaged = []
    with world.first_rank_first():
        if folder.keeper and place:
            for path in finding.files_in(place):
                newest = read_with_log(path, place)
                if newest:
                    break
                damaged.append(str(path))
    steps = world.everyone(newest["step"] if newest else -1)
    damaged = sorted({name for names in world.everyone(damaged) for name in names})
    if max(steps) < 0:
        if damaged:
            raise UserError(
                f"every checkpoint is damaged, {damaged}: restore a copy, or start in another --out"
            )
        return None

    for name in damaged:
        world.say(f"warning: {name} is damaged; using the checkpoint of step {max(steps)}")
    source = steps.index(max(steps))
    if source != 0:
        newest = transfer(world, newest, source, 0, folder.scratch)
    return newest if world.rank == 0 else {}


def read_with_log(path: Path, place: Path) -> dict[str, Any] | None:
    """The checkpoint, with the log up to it and the paths that go with it. None if it is damaged."""
    saved = finding.read(path)
    if saved is None:
        return None
    whole_log = log.read(place)
    lines = log.lines_before(saved["step"], whole_log) or json.loads(saved["metrics"])
    saved = upgrade.checkpoint(saved, lines)
    best = {"best_file": place / "best.pt", "best_in_log": upgrade.scores_of_best(saved, whole_log + lines)}
    return saved | best | {"lines": lines, "path": path}


def check_job(origin: Origin, command: Command, loader: Loader, digest: list[float]) -> list[str]:
    """Refuse a job that would change the saved state's meaning. Return what to say of its other changes."""
    resumed = origin.resumed
    if change := description.renamed(origin.classes, description.class_names(loader)):
        if resumed or origin.args.evaluate:
            raise UserError(f"{change}: restore the names, or train anew with --init-from")
        return [f"--init-from: {change}"]
    if not resumed:
        return []

    sizes = loader.description | {"dataset_size": loader.samples}
    changes = settings.check_changes(command, origin.args, resumed["args"], sizes, origin.continues)
    if origin.continues:
        same_corpus = resumed["corpus"] in (None, loader.description.get("corpus"))
        if (
            resumed["samples"] != loader.samples
            or not same_corpus
            or description.differ(resumed["digest"], digest)
        ):
            raise UserError(OTHER_DATA)
    return [", ".join([f"resuming {resumed['path']} at step {resumed['step']}", *changes])]


def starting_progress(origin: Origin, last_step: int) -> Progress:
    scaling = origin.args.precision == "fp16"
    progress = Progress(last_step, scaling, loss_scale=FIRST_LOSS_SCALE if scaling else 1.0)
    if resumed := origin.resumed:
        progress.step = resumed["step"]
        progress.skipped_steps = resumed["skipped_steps"]
        if resumed["args"]["precision"] == origin.args.precision:
            progress.loss_scale, progress.steps_at_scale = resumed["loss_scale"]
    return progress
