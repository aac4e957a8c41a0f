"""Joining the other ranks and choosing a device, under any launcher."""

import argparse
import ctypes
import json
import os
import platform
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from typing import NamedTuple, cast

import torch
import torch.distributed as dist

from fourways.errors import UserError
from fourways.job.failures import fresh_store
from fourways.world import CPU


def accelerator() -> str | None:
    """The kind of this machine's GPUs, if torch.distributed has a backend for them. Apple's have none."""
    found = torch.accelerator.current_accelerator(check_available=True) or CPU
    return None if dist.Backend.default_device_backend_map.get(found.type, "gloo") == "gloo" else found.type


def why_no_gpu() -> str:
    if accelerator():
        return (
            "on the CPU, as there are more ranks than GPUs; to share those, pass --device cuda --backend gloo"
        )
    return f"on the CPU, as torch cannot start CUDA {torch.version.cuda}: the driver may be too old for it"


class Cards(NamedTuple):
    """What one rank sees. Ranks may see all of their machine's cards, or one each."""

    host: str
    names: list[str]
    current: int


def visible_cards(wanted: str) -> Cards:
    if wanted == "cpu" or not (kind := accelerator()):
        return Cards(platform.node(), [], 0)
    cards = map(torch.get_device_module(kind).get_device_properties, range(torch.accelerator.device_count()))
    names = [str(getattr(card, "uuid", "")) for card in cards]
    return Cards(platform.node(), names, torch.accelerator.current_device_index())


def everyones_cards(store: dist.Store, rank: int, world_size: int, own: Cards) -> list[Cards]:
    """Through the store, as the choice of a backend depends on it."""
    job = (store.add("cards", 1) - 1) // world_size  # a borrowed group may serve many
    store.set(f"cards/{job}/{rank}", json.dumps(own))
    return [Cards(*json.loads(store.get(f"cards/{job}/{peer}"))) for peer in range(world_size)]


def choose_device(args: argparse.Namespace, seen: list[Cards], rank: int) -> tuple[torch.device, str]:
    """A card each if all ranks can have one, and else the CPU for all. `seen` is what each rank sees."""
    if args.device == "cpu" and args.backend == "nccl":
        raise UserError("--backend nccl needs --device cuda")
    wanted = "cuda" if args.backend == "nccl" else args.device
    if wanted == "cpu":
        return CPU, "gloo"
    kind = accelerator()
    sharers = Counter((cards.host, *cards.names) for cards in seen)
    for (host, *names), ranks in sharers.items():
        count = len(names) if wanted in ("auto", kind) else 0
        if count < ranks and wanted == "auto":
            return CPU, "gloo"
        if not count or (count < ranks and args.backend != "gloo"):
            remedy = "start fewer, or share the cards with --backend gloo" if count else "use --device cpu"
            raise UserError(f"--device {wanted}: {host} has {ranks} ranks and {count} GPUs; {remedy}")
    own = seen[rank]
    peers = [peer for peer, cards in enumerate(seen) if (cards.host, cards.names) == (own.host, own.names)]
    placed = len({seen[peer].current for peer in peers}) == len(peers)  # by a launcher, such as Ray
    device = torch.device(str(kind), own.current if placed else peers.index(rank) % len(own.names))
    torch.accelerator.set_device_index(device.index)
    torch.backends.cudnn.benchmark = True
    return device, "gloo" if args.backend == "gloo" else dist.get_default_backend_for_device(device)


def join_group(args: argparse.Namespace, cleanup: ExitStack) -> tuple[torch.device, dist.Store | None]:
    """Choose the device, and make a process group if there is none. The store is for a `Watch`."""
    borrowed = dist.is_initialized()
    timeout = timedelta(seconds=args.timeout)
    store: dist.Store = dist.HashStore()
    rank, world_size = 0, 1
    if borrowed:
        store = cast(dist.ProcessGroup, dist.group.WORLD).get_group_store()
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif "RANK" in os.environ:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    watched = world_size > 1 and not borrowed
    if watched:
        store = fresh_store(store, rank, world_size, args.timeout)
    device, backend = choose_device(
        args, everyones_cards(store, rank, world_size, visible_cards(args.device)), rank
    )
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
