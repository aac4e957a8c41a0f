"""A run's folder: choosing it, keeping other jobs out, and writing the result into it."""

import argparse
import functools
import itertools
import json
import os
import socket
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filelock
import torch
import torch.distributed as dist

from fourways.checkpoints.finding import files_in
from fourways.data.sets import Split
from fourways.errors import UserError
from fourways.files import MARK, require_free, scratch_like, to_json, write_atomically, write_text
from fourways.world import World

PARTIAL = ".*.????????????????????????????????.partial"  # what a kill can leave of `write_atomically`
SPLIT_FILE = "model.split"
JOBS_IN_PROCESS = itertools.count()


class RunFolder:
    """Every rank makes each call. The first rank of each machine looks after that machine's disk."""

    def __init__(
        self, strategy: str, args: argparse.Namespace, argv: list[str], world: World, cleanup: ExitStack
    ) -> None:
        self.args = args
        self.world = world
        self.cleanup = cleanup
        self.keeper = world.local_rank == 0
        self.names = set(world.everyone(identity(strategy, argv)))  # of this job
        self.path = Path(args.out).expanduser() if args.out else self.default_path(strategy)
        self.scratch = functools.partial(scratch_like, self.path)
        self.source = Path(args.resume).expanduser() if isinstance(args.resume, str) else None
        self.mirrors: list[int] = []  # the ranks that keep copies of the checkpoints
        with world.first_rank_first():
            self.locked = world.rank == 0 and self.path.is_dir()  # a new folder is locked when it is made
            if self.locked:
                self.lock()
            self.restarted = self.is_ours(self.path)
            self.resumes_here = self.restarted or self.resumes_in_place()  # on this machine
        has_run = self.holds("result.json") or self.holds("metrics.jsonl")
        self.is_new = not (has_run or self.holds("pretrained"))
        self.result = self.path / ("evaluation.json" if args.evaluate and has_run else "result.json")

    def default_path(self, strategy: str) -> Path:
        """A new folder under runs/, unless this is a restart, which finds that of its first attempt."""
        new = Path(f"runs/{strategy}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")
        earlier = [path for path in Path("runs").glob(f"{strategy}-*") if self.is_ours(path)]
        for paths in self.world.everyone(earlier):
            if paths:
                return paths[0]
        return self.world.share(new)

    def holds(self, name: str) -> bool:
        return (self.path / name).exists()

    def is_ours(self, path: Path) -> bool:
        return self.keeper and not self.names.isdisjoint(owners(path))

    def resumes_in_place(self) -> bool:
        here = self.path.resolve()
        if self.source:
            return self.source.resolve() in [here, here / "checkpoints", *files_in(here)[:1]]
        return bool(self.args.resume)

    def require_ours(self, resumed: bool = False) -> None:
        """Refuse to replace what this run did not write. `resumed` says if it continues a checkpoint here."""
        require_free(self.path, self.files_of_others(resumed))

    def files_of_others(self, resumed: bool) -> list[str]:
        """The files that this job will write, and that cannot be its own if they are there already."""
        if self.args.evaluate:
            return [self.result.name]
        has_run_here = resumed and self.holds("metrics.jsonl")  # or else the checkpoint was only copied in
        if self.restarted or (has_run_here and self.result.exists()):
            return []
        names = ["pretrained/*"]  # a run writes it after result.json, so until then it is the user's
        if has_run_here:
            return names
        names += ["model.pt", "best.pt", "result.json"]
        if not resumed:
            names.append("checkpoints/*.pt")
        # An attempt that ended before its first checkpoint has left these behind.
        is_marked = bool(owners(self.path))
        if not is_marked:
            names += [MARK, "model.json", SPLIT_FILE]
        if not (is_marked and self.resumes_here):
            names.append("metrics.jsonl")
        return names

    def lock(self) -> None:
        """Keep other jobs out. The system frees the lock when this process ends, however it does."""
        lock = self.path / ".lock"
        try:
            self.cleanup.enter_context(filelock.FileLock(lock).acquire(timeout=2))
        except filelock.Timeout:
            raise UserError(
                "--out is in use by a running job: "
                f"end that, or give another folder. If none is running, delete {lock}"
            ) from None

    def take(self) -> None:
        """Make the folder if it is new."""
        with self.world.first_rank_first():
            if self.world.rank == 0 and not self.locked:
                self.path.mkdir(parents=True, exist_ok=True)
                self.lock()
                self.require_ours()  # a job that began at the same time may have been quicker

    def claim(self, description: dict[str, Any], split: Split) -> None:
        """Mark the folder as this job's, and find the machines that need copies of checkpoints."""
        world = self.world
        attempt = world.share(uuid.uuid4().hex)

        def mark() -> None:
            (self.path / "checkpoints").mkdir(parents=True, exist_ok=True)
            write_text(self.path / MARK, json.dumps([attempt, *self.names]))

        if world.rank == 0:
            for partial in [*self.path.glob(PARTIAL), *self.path.glob(f"checkpoints/{PARTIAL}")]:
                partial.unlink()
            mark()
            write_atomically(self.path / SPLIT_FILE, lambda file: torch.save(split, file))
            write_text(self.path / "model.json", to_json(description | {"split": SPLIT_FILE}, indent=1))
        dist.barrier(world.control)
        # A job that torchrun may restart can lose any machine, so each disk gets the checkpoints.
        is_restartable = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0
        needs_copy = self.keeper and is_restartable and attempt not in owners(self.path)
        self.mirrors = [rank for rank, needs in enumerate(world.everyone(needs_copy)) if needs]
        if world.rank in self.mirrors:
            mark()

    def write_result(self, result: dict[str, Any]) -> None:
        """On rank 0. A run that trains nothing new does not replace the training's measurements."""
        if result["bytes_sent_per_step"] is None and self.result.exists():
            earlier = json.loads(self.result.read_text())
            if earlier["steps"] == result["steps"]:
                result = earlier | {"validation": result["validation"], "best": result["best"]}
        write_text(self.result, to_json(result, indent=1))


def identity(strategy: str, argv: list[str]) -> str:
    """A name for this job on this machine, which lasts through torchrun's restarts."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return uuid.uuid4().hex
    logs = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent  # a random name
    launcher = socket.gethostname(), os.getppid(), os.environ["TORCHELASTIC_RUN_ID"], logs
    return repr((launcher, strategy, argv, next(JOBS_IN_PROCESS)))


def owners(folder: Path) -> set[str]:
    try:
        return set(json.loads((folder / MARK).read_text()))
    except (OSError, ValueError):
        return set()
