"""Joining the other ranks and choosing a device, under any launcher."""

import argparse
import ctypes
import json
import os
import platform
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta

import torch
import torch.distributed as dist

from fourways.errors import UserError
from fourways.job.failures import fresh_store
from fourways.world import CPU


def accelerator() -> str | None:
    """The kind of this machine's GPUs, if torch.distributed has a backend for them. Apple's have none."""
    found = torch.accelerator.current_accelerator(check_available=True) or CPU
    return None if dist.Backend.default_device_backend_map.get(found.type, "gloo") == "gloo" else found.type


def everyones_cards(store: dist.Store, rank: int, world_size: int, wanted: str) -> list[tuple[str, ...]]:
    """Each rank's machine, and then the cards that it sees: all of that machine's, or one of its own.

    They go through the store, as the choice of a backend depends on them.
    """
    own = [platform.node()]
    if wanted != "cpu" and (kind := accelerator()):
        for index in range(torch.accelerator.device_count()):
            own.append(str(getattr(torch.get_device_module(kind).get_device_properties(index), "uuid", "")))
    job = (store.add("cards", 1) - 1) // world_size  # a borrowed group may serve many
    store.set(f"cards/{job}/{rank}", json.dumps(own))
    return [tuple(json.loads(store.get(f"cards/{job}/{peer}"))) for peer in range(world_size)]


def choose_device(
    args: argparse.Namespace, seen: list[tuple[str, ...]], rank: int
) -> tuple[torch.device, str]:
    """A card each if all ranks can have one, and else the CPU for all. `seen` is what each rank sees."""
    if args.device == "cpu" and args.backend == "nccl":
        raise UserError("--backend nccl needs --device cuda")
    wanted = "cuda" if args.backend == "nccl" else args.device
    if wanted == "cpu":
        return CPU, "gloo"
    kind = accelerator()
    for (host, *names), ranks in Counter(seen).items():
        count = len(names) if wanted in ("auto", kind) else 0
        if count < ranks and wanted == "auto":
            return CPU, "gloo"
        if not count or (count < ranks and args.backend != "gloo"):
            remedy = "start fewer, or share the cards with --backend gloo" if count else "use --device cpu"
            raise UserError(f"--device {wanted}: {host} has {ranks} ranks and {count} GPUs; {remedy}")
    device = torch.device(str(kind), seen[:rank].count(seen[rank]) % (len(seen[rank]) - 1))
    torch.accelerator.set_device_index(device.index)
    return device, "gloo" if args.backend == "gloo" else dist.get_default_backend_for_device(device)


def join_group(args: argparse.Namespace, cleanup: ExitStack) -> tuple[torch.device, dist.Store | None]:
    """Choose the device, and make a process group if there is none. The store is for a `Watch`."""
    borrowed = dist.is_initialized()
    timeout = timedelta(seconds=args.timeout)
    store: dist.Store = dist.HashStore()
    rank, world_size = 0, 1
    if borrowed:
        store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif "RANK" in os.environ:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    watched = world_size > 1 and not borrowed
    if watched:
        store = fresh_store(store, rank, world_size, args.timeout)
    device, backend = choose_device(args, everyones_cards(store, rank, world_size, args.device), rank)
    if not borrowed:
        dist.init_process_group(backend, None, timeout, world_size, rank, store)
        cleanup.callback(dist.destroy_process_group)
    return device, store if watched else None


def keep_freed_pages(largest: int = 32 << 20) -> None:
    """Make glibc keep freed tensors of up to `largest` bytes, as page faults can cost a tenth of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        mallopt(-3, largest)  # M_MMAP_THRESHOLD
