"""This machine's cores, and what a result records of the hardware and the software."""

import os
import platform
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

MOST_THREADS = 16


def count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # on Linux, a job may be allowed only some of the cores
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map` on several cores, for work that numpy or the kernel does."""
    with ThreadPoolExecutor(min(count_cores(), MOST_THREADS)) as threads:
        yield from threads.map(function, items)


def environment(device: torch.device) -> dict[str, Any]:
    if device.type == "cpu":
        device_name = f"{platform.machine()} CPU"
    else:
        device_name = torch.get_device_module(device).get_device_name()
    machines = int(os.environ.get("GROUP_WORLD_SIZE", 1))  # as torchrun counts them
    return {
        "torch": str(torch.__version__),
        "device": device_name,
        "backend": dist.get_backend(),
        "threads": torch.get_num_threads(),
        "link": os.environ.get("FOURWAYS_LINK", "none"),
        "machines": machines,
        "master_addr": os.environ.get("MASTER_ADDR") if machines > 1 else None,
    }
