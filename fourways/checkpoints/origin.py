"""Where a run begins: anew, at the newest whole checkpoint of any machine, or at --init-from."""

import argparse
import copy
import json
import re
from pathlib import Path
from typing import Any

from fourways import flags
from fourways.checkpoints import starting
from fourways.checkpoints.finding import files_in, read
from fourways.checkpoints.run_folder import RunFolder
from fourways.data import description
from fourways.data.loader import Loader
from fourways.errors import OTHER_DATA, UserError
from fourways.job import log
from fourways.world import World

LARGE = ("model", "optimizer", "per_rank", "lines")  # a checkpoint's entries that stay on rank 0
PLACE = re.compile("^hf:.*|.*/")  # what may change in a flag: a file's folder, or a whole hf: name
SIZES = ("image_size", "seq_length", "dataset_size")


class Origin:
    """Every rank makes each call. The constructor gives `args` the values that the earlier run hands down."""

    def __init__(self, args: argparse.Namespace, world: World, folder: RunFolder) -> None:
        self.args = args
        self.asked = vars(args).copy()
        self.world = world
        self.folder = folder
        self.saved: dict[str, Any] = {}  # on rank 0: the checkpoint, or the weights of --init-from as "model"
        self.head: dict[str, Any] = {}  # on every rank: the checkpoint's small entries

        in_place = self.search(folder.path if folder.continues else None)
        with world.first_rank_first():
            if folder.keeper:
                folder.require_ours(in_place)
        if not (in_place or self.search(folder.source)):
            if folder.source or (args.resume and args.evaluate):
                raise UserError(f"--resume: there is no checkpoint at {folder.source or folder.path}")
            with world.first_rank_first():
                if args.init_from and world.rank == 0:
                    self.saved = starting.read(args.init_from)
        self.goes_on = bool(self.head) and not args.evaluate
        # What the data must know of the earlier run. If its files lack `old_split`, an older release wrote
        # them. That held out other samples, and its weights must go on being scored on those.
        facts = self.head or world.share({key: self.saved[key] for key in self.saved.keys() & starting.FACTS})
        self.facts: dict[str, Any] = (
            {"old_split": bool(facts)} | facts | ({} if self.goes_on else {"pictures": None})
        )

        earlier = facts.get("args", facts)  # model.json has the sizes too
        if "no_momentum_masking" in earlier:  # an older release's run of DGC keeps that release's defaults
            earlier["momentum_masking"] = not earlier["no_momentum_masking"]
            earlier["dense_below"] = facts.get("layout", {}).get("dense_below", 0)
            if earlier["compress_warmup_epochs"] is None:
                earlier["compress_warmup_epochs"] = min(4, earlier["epochs"] / 4)
        for key in flags.having("inherited") if self.head or args.evaluate else []:
            if getattr(args, key, "absent") is None or (self.goes_on and key in SIZES):
                setattr(args, key, earlier.get(key))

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
        damaged = sorted(set().union(*world.everyone(damaged)))
        if max(steps) < 0:
            if damaged:
                raise UserError(
                    f"every checkpoint is damaged, {damaged}: restore a copy, or start in another --out"
                )
            return False
        for name in damaged:
            world.say(f"warning: {name} is damaged; using the checkpoint of step {max(steps)}")
        if source := steps.index(max(steps)):
            newest = world.transfer(newest, source, 0, self.folder.scratch)
        self.saved = {} if world.rank else newest
        small = {key: value for key, value in self.saved.items() if key not in LARGE}
        self.head = world.share(copy.deepcopy(small))  # a view would keep the file mapped
        return True

    def check_job(self, loader: Loader, digest: list[float]) -> None:
        """Refuse a resume that would change the saved state's meaning, and announce the other changes."""
        head = self.head
        facts = description.describe(loader) | {"dataset_size": loader.samples}
        if change := description.renamed(self.facts.get("classes"), loader):
            if head or self.args.evaluate:
                raise UserError(f"{change}: restore the names, or train anew with --init-from")
            self.world.say(f"--init-from: {change}")
        if not head:
            return
        changes = ""
        for key, new in self.asked.items():
            old = head["args"].get(key, new)
            if old == new or (key in flags.having("inherited") and new in (None, facts.get(key))):
                continue  # a default may be spelt out
            is_fixed = key == "model" or (key in flags.having("fixed") and self.goes_on)
            if is_fixed and PLACE.sub("", str(old)) != PLACE.sub("", str(new)):
                raise UserError(
                    f"--resume: the run was trained with {flags.spelling(key)} {old}, not {new}: "
                    "pass the flags that it began with, or start anew with --init-from"
                )
            if key not in flags.having("unannounced"):
                changes += f", {flags.spelling(key)} {new} (was {old})"
        if self.goes_on and (
            head["samples"] != loader.samples
            or head.get("corpus") not in (None, facts.get("corpus"))
            or description.differ(head.get("digest", []), digest)
        ):
            raise UserError(OTHER_DATA)
        if not head.get("sampled"):
            loader.chosen = None  # the run began when --dataset-size took the first samples
        self.world.say("resuming {path} at step {step}".format_map(head) + changes)

    def check_frozen(self, fingerprints: dict[str, float]) -> None:
        """An adapter is of use only on the base that it was trained on."""
        for name, before in self.head.get("frozen_digest", {}).items() if self.goes_on else []:
            if description.differ([before], [fingerprints.get(name, before)]):
                raise UserError(
                    f"--resume: the frozen weight {name} is not the one that the run began with: "
                    "give the same base model, or start anew"
                )


def past_of(checkpoint: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The log up to a checkpoint, and its best weights. The oldest lack `best` and `skipped_steps`."""
    # A checkpoint is saved before its step's validation, which runs again if that step ends an epoch.
    lines = [line for line in log.read(folder) if line["step"] + ("validation" in line) <= checkpoint["step"]]
    lines = lines or json.loads(checkpoint["metrics"])
    merits = [log.merit(line["validation"]) for line in lines if "validation" in line]
    return {
        "lines": lines,
        "best_file": folder / "best.pt",
        "best": checkpoint.get("best", max(merits, default=None)),
        "skipped_steps": checkpoint.get("skipped_steps", sum(line.get("skipped", 0) for line in lines)),
    }
