"""Joining the other ranks and choosing a device, under any launcher."""

import argparse
import ctypes
import json
import os
import platform
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from fourways.errors import UserError
from fourways.job.failures import fresh_store
from fourways.world import CPU

M_TRIM_THRESHOLD = -1  # as in glibc's malloc.h
M_MMAP_THRESHOLD = -3


def accelerator() -> str | None:
    """The kind of this machine's GPUs, if torch.distributed has a backend for them. Apple's have none."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or dist.Backend.default_device_backend_map.get(found.type, "gloo") == "gloo":
        return None
    return found.type


class Cards(NamedTuple):
    """The cards that a rank sees: all of its machine's, or one of its own."""

    host: str
    names: tuple[str, ...]
    current: int | None = None  # the one that it uses already, in a process group that we borrow


def everyones_cards(store: dist.Store, rank: int, world_size: int, wanted: str) -> list[Cards]:
    """They go through the store, as the choice of a backend depends on them."""
    names = []
    current = None
    if wanted != "cpu" and (kind := accelerator()):
        for index in range(torch.accelerator.device_count()):
            properties = torch.get_device_module(kind).get_device_properties(index)
            names.append(str(getattr(properties, "uuid", "")))
        if dist.group.WORLD is not None:
            bound = dist.group.WORLD.bound_device_id
            current = bound.index if bound else torch.accelerator.current_device_index()
    job = (store.add("cards", 1) - 1) // world_size  # a borrowed group may serve many
    store.set(f"cards/{job}/{rank}", json.dumps([platform.node(), current, *names]))
    everyone = []
    for peer in range(world_size):
        host, current, *names = json.loads(store.get(f"cards/{job}/{peer}"))
        everyone.append(Cards(host, tuple(names), current))
    return everyone


def choose_device(args: argparse.Namespace, seen: list[Cards], rank: int) -> tuple[torch.device, str]:
    """A card each if all ranks can have one, and else the CPU for all. `seen` is what each rank sees."""
    if args.device == "cpu" and args.backend == "nccl":
        raise UserError("--backend nccl needs --device cuda")
    wanted = "cuda" if args.backend == "nccl" else args.device
    if wanted == "cpu":
        return CPU, "gloo"
    kind = accelerator()
    for (host, names), ranks in Counter((cards.host, cards.names) for cards in seen).items():
        count = len(names) if wanted in ("auto", kind) else 0
        if count < ranks and wanted == "auto":
            return CPU, "gloo"
        if count == 0 or (count < ranks and args.backend != "gloo"):
            remedy = "start fewer, or share the cards with --backend gloo" if count else "use --device cpu"
            raise UserError(f"--device {wanted}: {host} has {ranks} ranks and {count} GPUs; {remedy}")
    own = seen[rank]
    sharing = [peer for peer, cards in enumerate(seen) if (cards.host, cards.names) == (own.host, own.names)]
    index = sharing.index(rank) % len(own.names)
    if own.current is not None and len({seen[peer].current for peer in sharing}) == len(sharing):
        index = own.current  # the launcher has given each rank a card
    device = torch.device(str(kind), index)
    torch.accelerator.set_device_index(device.index)
    return device, "gloo" if args.backend == "gloo" else dist.get_default_backend_for_device(device)


def join_group(args: argparse.Namespace, cleanup: ExitStack) -> tuple[torch.device, dist.Store | None]:
    """Choose the device, and make a process group if there is none. The store is for a `Watch`."""
    borrowed = dist.is_initialized()
    timeout = timedelta(seconds=args.timeout)
    store: dist.Store = dist.HashStore()
    rank, world_size = 0, 1
    if dist.group.WORLD is not None:
        store = dist.group.WORLD.get_group_store()
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif "RANK" in os.environ:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    watched = world_size > 1 and not borrowed
    if watched:
        store = fresh_store(store, rank, world_size, args.timeout)
    device, backend = choose_device(args, everyones_cards(store, rank, world_size, args.device), rank)
    if not borrowed:
        card = device if backend == "nccl" else None  # or else NCCL would guess it from LOCAL_RANK
        dist.init_process_group(
            backend, timeout=timeout, world_size=world_size, rank=rank, store=store, device_id=card
        )
        cleanup.callback(dist.destroy_process_group)
    return device, store if watched else None


def keep_freed_pages(largest: int = 32 << 20) -> None:
    """Make glibc keep freed tensors of up to `largest` bytes, as page faults can cost a tenth of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 1 << 30)
        mallopt(M_MMAP_THRESHOLD, largest)
