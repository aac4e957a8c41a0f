"""Checkpoints: find the newest whole one on any machine, restore it at any shape, save the next."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import shutil
import socket
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import preemption, weights
from .core import Job, Progress, UserError, write_atomically

FORMAT = 1
KEEP = 3
# The step count, the order of the data or the optimizer's state would mean something else.
FIXED_FLAGS = ["model", "dataset", "dataset_size", "image_size", "batch_size", "seed"]
FIXED_FLAGS += ["optimizer", "momentum"]
FOR_ALL_RANKS = ("step", "world_size", "strategy", "args", "layout", "samples", "loss_scale")
JOBS_IN_PROCESS = itertools.count()


def identity(job: Job) -> str:
    """A name for this job on this machine, which lasts through torchrun's restarts."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return uuid.uuid4().hex
    logs = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent  # a random name
    parts = (os.environ["TORCHELASTIC_RUN_ID"], str(logs), job.strategy, job.argv, next(JOBS_IN_PROCESS))
    return f"{socket.gethostname()}-{os.getppid()}-{zlib.crc32(repr(parts).encode()):x}"


def owners(folder: Path) -> set[str]:
    try:
        return set(json.loads((folder / ".job").read_text()))
    except (OSError, ValueError):
        return set()


def files_in(path: Path) -> list[Path]:
    """The checkpoints that a file, a run folder or its checkpoints/ offers, the newest first."""
    if path.is_file():
        return [path]
    return sorted([*path.glob("checkpoints/step-*.pt"), *path.glob("step-*.pt")], reverse=True)


def read(path: Path) -> dict[str, Any] | None:
    """A checkpoint, mapped into memory; None if it is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not look at the checksums
                return None
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception:
        return None
    if not isinstance(saved, dict) or not isinstance(saved.get("format"), int):
        raise UserError(f"--resume: {path} is not a checkpoint; load plain weights with --init-from")
    if saved["format"] > FORMAT:
        raise UserError(f"--resume: {path} has format {saved['format']}; update fourways to read it")
    return saved


class Origin(NamedTuple):
    """Where a job begins."""

    out: Path
    progress: Progress
    layout: dict[str, Any]
    history: list[dict[str, Any]]


class Checkpoints:
    """Every rank makes each call. The first rank of each machine minds that machine's disk."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.out = job.out
        self.keeper = job.world.local_rank == 0
        self.mirrors: list[int] = []  # the ranks that keep copies
        # Of the checkpoint that was found: its file, its content on rank 0, and what all ranks know of it.
        self.path = Path()
        self.saved: dict[str, Any] = {}
        self.head: dict[str, Any] = {}
        args = job.args
        self.names = set(job.world.everyone(identity(job)))
        if not args.out:  # a restart finds the default folder of its first attempt
            folders = Path("runs").glob(f"{job.strategy}-*") if self.keeper else []
            mine = next((folder for folder in folders if owners(folder) & self.names), None)
            self.out = next(filter(None, job.world.everyone(mine)), self.out)
        own = self.keeper and bool(owners(self.out) & self.names)
        path = Path(args.resume).expanduser() if isinstance(args.resume, str) else None
        local = files_in(self.out) if self.keeper else []
        in_place = args.resume is True or (path is not None and path.resolve() == self.out.resolve())
        in_place |= bool(path and local and local[0].resolve() in map(Path.resolve, files_in(path)[:1]))
        if self.keeper and job.holds_a_run(self.out) and not (own or in_place or args.evaluate):
            remedy = "continue it with a bare --resume, or give another folder"
            raise UserError(f"--out {self.out} holds an earlier run: {remedy}")

        self.found = self.search(local if own or in_place else [])
        if not self.found and path:
            self.found = self.search(files_in(path) if self.keeper else [])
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
        job, damaged, newest = self.job, [], None
        for path in candidates:
            if newest := read(path):
                break
            damaged.append(str(path))
        offers = job.world.everyone((newest["step"] if newest else -1, damaged))
        damaged = sorted({name for _, names in offers for name in names})
        source = max(range(job.world_size), key=lambda rank: offers[rank][0])
        if offers[source][0] < 0:
            if damaged:
                remedy = "restore a copy, or start in another --out"
                raise UserError(f"every checkpoint is damaged ({', '.join(damaged)}): {remedy}")
            return False
        for name in damaged:
            job.world.say(f"warning: {name} is damaged; using the checkpoint of step {offers[source][0]}")
        self.path = job.world.share(path if newest else None, source)
        if source:
            temporary = self.out / f".received-{uuid.uuid4().hex}"
            self.copy(self.path, source, temporary, [0])
            if job.world.rank == 0:
                newest = read(temporary)
                temporary.unlink()  # the mapping keeps it readable
        self.saved = newest if newest and job.world.rank == 0 else {}
        self.head = job.world.share(
            {key: self.saved.get(key) for key in (*FOR_ALL_RANKS, "optimizer_extras")}
        )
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
        for key in ["model"] if job.args.evaluate else FIXED_FLAGS:
            old, new = before[key], getattr(job.args, key)
            if Path(str(old)).name != Path(str(new)).name:
                raise UserError(
                    f"--resume: {self.path} was trained with --{key.replace('_', '-')} {old}, "
                    f"not {new}; pass that, or start anew with --init-from"
                )
        if self.head["samples"] != job.loader.samples and not job.args.evaluate:
            raise UserError(
                f"--resume: the data had {self.head['samples']} samples and now has {job.loader.samples}; "
                "start anew with --init-from"
            )
        changes = [
            f"--{key.replace('_', '-')} {new} (was {before[key]})"
            for key, new in vars(job.args).items()
            if before.get(key, new) != new and key not in ("resume", "out", "max_steps", "evaluate")
        ]
        changed = f" with {', '.join(changes)}" if changes else ""
        job.world.say(f"resuming {self.path} at step {self.head['step']}{changed}")

    def parameter_names(self) -> list[str]:
        """In the order in which the optimizer's state_dict numbers them."""
        names = {param: name for name, param in self.job.trainee.model.named_parameters()}
        return [
            names[param] for group in self.job.trainee.optimizer.param_groups for param in group["params"]
        ]

    def own_buffers(self) -> dict[str, torch.Tensor]:
        state = self.job.trainee.model.state_dict()
        return {name: buffer for name, buffer in self.job.trainee.model.named_buffers() if name in state}

    def origin(self) -> Origin:
        job, head = self.job, self.head
        if not self.found:
            return Origin(self.out, job.progress, {}, [])
        progress = dataclasses.replace(job.progress, step=head["step"])
        if head["args"]["precision"] == job.args.precision:
            progress = Progress(head["step"], *head["loss_scale"])
        history = [] if job.args.evaluate else json.loads(self.saved.get("metrics", "[]"))
        return Origin(self.out, progress, head["layout"], history)

    def start(self) -> None:
        """Load the checkpoint or --init-from, and get ready to save."""
        job, args = self.job, self.job.args
        if self.found:
            self.restore()
        elif args.init_from:
            found = weights.read(args.init_from) if job.world.rank == 0 else {}
            weights.load(job, found, f"--init-from {args.init_from}", new_head=not args.evaluate)
        if not args.evaluate:
            self.claim()
            job.cleanup.enter_context(preemption.noting_signals(job.meter))

    def restore(self) -> None:
        job, head, saved = self.job, self.head, self.saved
        weights.load(job, saved.get("model", {}), f"--resume {self.path}", new_head=False)
        if job.args.evaluate:
            return
        if (head["world_size"], head["layout"]) == (job.world_size, job.trainee.layout):
            box: list[Any] = [None]
            dist.scatter_object_list(box, saved.get("per_rank"), 0, group=job.world.control)
            for name, buffer in self.own_buffers().items():
                buffer.copy_(box[0]["buffers"][name])

        # An optimizer that gathers its state on rank 0 gives the others {}, and loads from there.
        template = job.trainee.optimizer.state_dict()
        if not job.world.share(head["optimizer_extras"].keys() <= template.keys()):
            raise UserError(
                f"--resume: {self.path} holds updates that {head['strategy']} has not sent yet, and "
                f"{job.strategy} would lose them; continue with train_{head['strategy']}.py, "
                "or take the weights with --init-from"
            )
        numbers = {name: i for i, name in enumerate(self.parameter_names())} if template else {}
        params, states = dict(job.trainee.model.named_parameters()), {}
        for name, state in weights.scatter(job, saved.get("optimizer", {})):
            if name in numbers:  # fused optimizers need their state laid out as the parameter is
                states[numbers[name]] = {
                    key: torch.empty_like(params[name], device="cpu").copy_(value)
                    if getattr(value, "shape", None) == params[name].shape
                    else value
                    for key, value in state.items()
                }
        job.trainee.optimizer.load_state_dict(
            template and template | head["optimizer_extras"] | {"state": states}
        )
        self.saved = {}

    def claim(self) -> None:
        """Mark the folder as this job's, and find the machines that need copies of checkpoints."""
        job, attempt = self.job, self.job.world.share(uuid.uuid4().hex)

        def mark() -> None:
            (self.out / "checkpoints").mkdir(parents=True, exist_ok=True)
            write_atomically(
                self.out / ".job", lambda file: file.write(json.dumps([attempt, *self.names]).encode())
            )

        if job.world.rank == 0:
            for partial in [*self.out.glob(".*.partial"), *self.out.glob("checkpoints/.*.partial")]:
                partial.unlink()
            mark()
            best = self.path.parent.parent / "best.pt" if self.found else None
            if best and best.exists() and not (self.out / "best.pt").exists():
                with best.open("rb") as source:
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

    def save_if_due(self) -> None:
        if self.due():
            self.save()
        if self.job.meter.stopping and self.job.progress.step < self.job.loader.last_step:
            preemption.leave(self.job)

    def keeps_result(self) -> bool:
        """Whether a run that trained nothing new should leave result.json as it is."""
        job, path = self.job, self.out / "result.json"
        if job.meter.timings or not path.exists():
            return False
        return job.args.evaluate or json.loads(path.read_text())["steps"] == job.progress.step

    def save(self) -> None:
        job = self.job
        buffers = {name: buffer.to("cpu", copy=True) for name, buffer in self.own_buffers().items()}
        per_rank: list[Any] = [None] * job.world_size
        dist.gather_object(
            {"buffers": buffers}, None if job.world.rank else per_rank, 0, group=job.world.control
        )
        state, names = job.trainee.optimizer.state_dict(), self.parameter_names()
        saved = {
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
            "metrics": json.dumps(job.meter.history),
            "layout": job.trainee.layout,
            "per_rank": per_rank,
        }
        path = self.out / "checkpoints" / f"step-{job.progress.step:09d}.pt"
        if job.world.rank == 0:
            write_atomically(path, lambda file: torch.save(saved, file))
        self.copy(path, 0, path, self.mirrors)
        if job.world.rank in (0, *self.mirrors):  # any later step here was found to be damaged
            for old in [file for file in files_in(self.out) if file <= path][KEEP:]:
                old.unlink(missing_ok=True)
        dist.barrier(job.world.control)
