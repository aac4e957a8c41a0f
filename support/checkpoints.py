"""Checkpoints: find the newest whole one on any machine, restore it at any shape, save the next."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import socket
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from . import weights

if TYPE_CHECKING:
    from common import Job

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
        raise ValueError(f"--resume: {path} is not a checkpoint; load plain weights with --init-from")
    if saved["format"] > FORMAT:
        raise ValueError(f"--resume: {path} has format {saved['format']}; update fourways to read it")
    return saved


class Checkpoints:
    """Every rank makes each call. The first rank of each machine minds that machine's disk."""

    def __init__(self, job: Job, write: Callable[[Path, Callable[[IO[bytes]], Any]], None]) -> None:
        self.job, self.write, self.keeper = job, write, job.local_rank == 0
        args = job.args
        self.names = set(job.everyone(identity(job)))
        if not args.out:  # a restart finds the default folder of its first attempt
            folders = Path("runs").glob(f"{job.strategy}-*") if self.keeper else []
            mine = next((folder for folder in folders if owners(folder) & self.names), None)
            job.out = next(filter(None, job.everyone(mine)), job.out)
        own = self.keeper and bool(owners(job.out) & self.names)
        path = Path(args.resume).expanduser() if isinstance(args.resume, str) else None
        local = files_in(job.out) if self.keeper else []
        in_place = args.resume is True or (path is not None and path.resolve() == job.out.resolve())
        in_place |= bool(path and local and local[0].resolve() in map(Path.resolve, files_in(path)[:1]))
        if self.keeper and job.holds_a_run() and not (own or in_place or args.evaluate):
            remedy = "continue it with a bare --resume, or give another folder"
            raise ValueError(f"--out {job.out} holds an earlier run: {remedy}")

        self.saved: dict[str, Any] = {}
        self.found = self.search(local if own or in_place else [])
        if not self.found and path:
            self.found = self.search(files_in(path) if self.keeper else [])
        if not self.found and (path or (args.resume and args.evaluate)):
            raise ValueError(f"--resume: there is no checkpoint at {path or job.out}")
        if not self.found and in_place and not own and (job.out / "model.pt").exists():
            raise ValueError(
                f"--resume: {job.out} holds weights but no checkpoint; use --init-from and another --out"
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
        offers = job.everyone((newest["step"] if newest else -1, damaged))
        damaged = sorted({name for _, names in offers for name in names})
        source = max(range(job.world_size), key=lambda rank: offers[rank][0])
        if offers[source][0] < 0:
            if damaged:
                remedy = "restore a copy, or start in another --out"
                raise ValueError(f"every checkpoint is damaged ({', '.join(damaged)}): {remedy}")
            return False
        for name in damaged:
            job.say(f"warning: {name} is damaged; using the checkpoint of step {offers[source][0]}")
        self.path = job.share(path if newest else None, source)
        if source:
            temporary = job.out / f".received-{uuid.uuid4().hex}"
            self.copy(self.path, source, temporary, [0])
            if job.rank == 0:
                newest = read(temporary)
                temporary.unlink()  # the mapping keeps it readable
        self.saved = newest if newest and job.rank == 0 else {}
        self.head = job.share({key: self.saved.get(key) for key in (*FOR_ALL_RANKS, "optimizer_extras")})
        job.saved_layout = self.head["layout"]
        return True

    def copy(self, path: Path, source: int, target: Path, receivers: list[int]) -> None:
        """Stream a file from one rank's disk to the disks of others."""
        job = self.job

        def chunks() -> Iterator[bytes]:
            box: list[Any] = [None]
            while box[0] != b"":
                dist.recv_object_list(box, source, group=job.control)
                yield box[0]

        if job.rank in receivers:
            target.parent.mkdir(parents=True, exist_ok=True)
            self.write(target, lambda file: file.writelines(chunks()))
        elif job.rank == source and receivers:
            with path.open("rb") as file:
                for chunk in itertools.chain(iter(lambda: file.read(16 << 20), b""), [b""]):
                    for rank in receivers:
                        dist.send_object_list([chunk], rank, group=job.control)

    def check_flags(self) -> None:
        job, before = self.job, self.head["args"]
        for key in ["model"] if job.args.evaluate else FIXED_FLAGS:
            old, new = before[key], getattr(job.args, key)
            if Path(str(old)).name != Path(str(new)).name:
                raise ValueError(
                    f"--resume: {self.path} was trained with --{key.replace('_', '-')} {old}, "
                    f"not {new}; pass that, or start anew with --init-from"
                )
        if self.head["samples"] != job.samples and not job.args.evaluate:
            raise ValueError(
                f"--resume: the data had {self.head['samples']} samples and now has {job.samples}; "
                "start anew with --init-from"
            )
        changes = [
            f"--{key.replace('_', '-')} {new} (was {before[key]})"
            for key, new in vars(job.args).items()
            if before.get(key, new) != new and key not in ("resume", "out", "max_steps", "evaluate")
        ]
        changed = f" with {', '.join(changes)}" if changes else ""
        job.say(f"resuming {self.path} at step {self.head['step']}{changed}")

    def parameter_names(self) -> list[str]:
        """In the order in which the optimizer's state_dict numbers them."""
        names = {param: name for name, param in self.job.model.named_parameters()}
        return [names[param] for group in self.job.optimizer.param_groups for param in group["params"]]  # type: ignore[index]

    def own_buffers(self) -> dict[str, torch.Tensor]:
        state = self.job.model.state_dict()
        return {name: buffer for name, buffer in self.job.model.named_buffers() if name in state}

    def restore(self) -> None:
        job, head, saved = self.job, self.head, self.saved
        weights.load(job, saved.get("model", {}), f"--resume {self.path}", new_head=False)
        job.step = head["step"]
        if job.args.evaluate:
            return
        job.history = json.loads(saved.get("metrics", "[]"))
        if head["args"]["precision"] == job.args.precision:
            job.loss_scale, job.steps_at_scale = head["loss_scale"]
        if (head["world_size"], head["layout"]) == (job.world_size, job.layout):
            box: list[Any] = [None]
            dist.scatter_object_list(box, saved.get("per_rank"), 0, group=job.control)
            for name, buffer in self.own_buffers().items():
                buffer.copy_(box[0]["buffers"][name])

        # An optimizer that gathers its state on rank 0 gives the others {}, and loads from there.
        template = job.optimizer.state_dict()
        if not job.share(head["optimizer_extras"].keys() <= template.keys()):
            raise ValueError(
                f"--resume: {self.path} holds updates that {head['strategy']} has not sent yet, and "
                f"{job.strategy} would lose them; continue with train_{head['strategy']}.py, "
                "or take the weights with --init-from"
            )
        numbers = {name: i for i, name in enumerate(self.parameter_names())} if template else {}
        params, states = dict(job.model.named_parameters()), {}
        for name, state in weights.scatter(job, saved.get("optimizer", {})):
            if name in numbers:  # fused optimizers need their state laid out as the parameter is
                states[numbers[name]] = {
                    key: torch.empty_like(params[name], device="cpu").copy_(value)
                    if getattr(value, "shape", None) == params[name].shape
                    else value
                    for key, value in state.items()
                }
        job.optimizer.load_state_dict(template and template | head["optimizer_extras"] | {"state": states})
        self.saved = {}

    def claim(self) -> None:
        """Mark the folder as this job's, and find the machines that need copies of checkpoints."""
        job, attempt = self.job, self.job.share(uuid.uuid4().hex)

        def mark() -> None:
            (job.out / "checkpoints").mkdir(parents=True, exist_ok=True)
            self.write(job.out / ".job", lambda file: file.write(json.dumps([attempt, *self.names]).encode()))

        if job.rank == 0:
            for partial in [*job.out.glob(".*.partial"), *job.out.glob("checkpoints/.*.partial")]:
                partial.unlink()
            mark()
            best = self.path.parent.parent / "best.pt" if self.found else None
            if best and best.exists() and not (job.out / "best.pt").exists():
                with best.open("rb") as source:
                    self.write(job.out / "best.pt", lambda file: shutil.copyfileobj(source, file))
        dist.barrier(job.control)
        # A job that torchrun may restart can lose any machine, so each disk gets the checkpoints.
        restartable = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0
        apart = job.everyone(self.keeper and restartable and attempt not in owners(job.out))
        self.mirrors = [rank for rank, wanted in enumerate(apart) if wanted]
        if job.rank in self.mirrors:
            mark()

    def save(self) -> None:
        job = self.job
        buffers = {name: buffer.to("cpu", copy=True) for name, buffer in self.own_buffers().items()}
        per_rank: list[Any] = [None] * job.world_size
        dist.gather_object({"buffers": buffers}, None if job.rank else per_rank, 0, group=job.control)
        state, names = job.optimizer.state_dict(), self.parameter_names()
        saved = {
            "format": FORMAT,
            "step": job.step,
            "strategy": job.strategy,
            "world_size": job.world_size,
            "args": vars(job.args),
            "samples": job.samples,
            "model": job.weights(),
            "optimizer": job.gather({names[i]: value for i, value in state.get("state", {}).items()}),
            "optimizer_extras": {k: v for k, v in state.items() if k not in ("state", "param_groups")},
            "loss_scale": [job.loss_scale, job.steps_at_scale],
            "metrics": json.dumps(job.history),
            "layout": job.layout,
            "per_rank": per_rank,
        }
        path = job.out / "checkpoints" / f"step-{job.step:09d}.pt"
        if job.rank == 0:
            self.write(path, lambda file: torch.save(saved, file))
        self.copy(path, 0, path, self.mirrors)
        if job.rank in (0, *self.mirrors):  # any later step here was found to be damaged
            for old in [file for file in files_in(job.out) if file <= path][KEEP:]:
                old.unlink(missing_ok=True)
        dist.barrier(job.control)
