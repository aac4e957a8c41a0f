"""This rank among the others, under any launcher."""

import argparse
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fourways.errors import UserError, is_explained
from fourways.nested import each_tensor, tensors

CPU = torch.device("cpu")


class Place(NamedTuple):
    """A rank holds one stage of one replica. Without a pipeline, there is one stage."""

    replica: int
    stage: int
    replicas: int
    stages: int


def describe(value: Any) -> Any:
    """The value with meta tensors, which tell a receiver what to allocate."""
    return each_tensor(lambda tensor: tensor.new_empty(tensor.shape, device="meta"), value, lists=list)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class World:
    """Every rank makes each call."""

    def __init__(self, args: argparse.Namespace, device: torch.device, cleanup: ExitStack) -> None:
        self.device = device
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        # Bookkeeping has its own groups, on the CPU, so that it never queues behind gradients.
        self.control: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=args.timeout))
        self.long_timeout_group: Any = dist.new_group(backend="gloo", timeout=timedelta(hours=6))
        cleanup.callback(self.close)

        hosts = self.everyone(host := platform.node())  # launchers other than torchrun may not say
        self.local_rank = int(os.environ.get("LOCAL_RANK", hosts[: self.rank].count(host)))
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", hosts.count(host)))
        torch.set_num_threads(args.threads or max(1, count_cores() // local_world_size))
        self.environment = {
            "torch": str(torch.__version__),
            "device": f"{platform.machine()} CPU"
            if device == CPU
            else torch.get_device_module(device).get_device_name(),
            "backend": dist.get_backend(),
            "threads": torch.get_num_threads(),
            "link": os.environ.get("FOURWAYS_LINK", "none"),
        }

    def close(self) -> None:
        dist.destroy_process_group(self.long_timeout_group)
        dist.destroy_process_group(self.control)
        del self.control, self.long_timeout_group  # a group's sockets stay open while anything refers to it

    def say(self, text: str, end: str = "\n") -> None:
        if self.rank == 0:
            with suppress(OSError):  # a closed terminal must not stop the run from saving
                print("\r\033[K" * sys.stdout.isatty() + text, end=end, flush=True)

    def everyone(self, value: Any) -> list[Any]:
        """All-gather a Python value."""
        values = [None] * self.world_size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def share(self, value: Any, source: int = 0) -> Any:
        """Broadcast a Python value."""
        box = [value]
        dist.broadcast_object_list(box, source, group=self.control)
        return box[0]

    def transfer(self, value: Any, source: int, target: int, empty_like: Callable[..., Tensor]) -> Any:
        """Send a nested value, a tensor at a time. The target gets it in `empty_like`; others keep theirs."""
        group = self.long_timeout_group

        def receive(form: Tensor) -> Tensor:
            tensor = empty_like(form, device="cpu")
            if tensor.numel():  # an empty message can hang gloo
                dist.recv(tensor, source, group)
            return tensor

        if self.rank == source:
            dist.send_object_list([describe(value)], target, group)
            for tensor in filter(Tensor.numel, tensors(value)):
                dist.send(tensor.cpu().contiguous(), target, group)
        elif self.rank == target:
            dist.recv_object_list(box := [None], source, group)
            return each_tensor(receive, box[0], lists=list)
        return value

    def gather(self, own: dict[Any, Any], scratch: Callable[..., Tensor]) -> dict[Any, Any]:
        """The union of the ranks' dicts, on rank 0's CPU, to be written to a file.

        `scratch` allocates the copies. Rank 0 does not copy what it can save as it is.
        """

        def keep(tensor: Tensor) -> Tensor:
            ready = tensor.is_cpu and tensor.is_contiguous()
            return tensor if ready else scratch(describe(tensor), device="cpu").copy_(tensor)

        seen, *others = self.everyone(set(own))
        whole = {} if self.rank else each_tensor(keep, own, lists=list)
        for source, keys in enumerate(others, 1):
            if new := keys - seen:
                whole |= self.transfer({key: own[key] for key in own if key in new}, source, 0, scratch)
                seen |= new
        dist.barrier(self.long_timeout_group)
        return {} if self.rank else whole

    def scatter(self, whole: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """Rank 0's entries, one at a time, on every rank. Each rank hands them on to the next."""
        for key in self.share(list(whole)):
            value = whole.get(key)
            for rank in range(1, self.world_size):
                value = self.transfer(value, rank - 1, rank, torch.empty_like)
            yield key, value

    def require_same(self, facts: dict[str, Any]) -> None:
        first, *others = self.everyone(facts)
        for rank, other in enumerate(others, 1):
            for key, value in first.items():
                if value != (theirs := other.get(key)):
                    raise UserError(
                        f"{key} is {value} on rank 0 but {theirs} on rank {rank}: start all alike"
                    )

    @contextmanager
    def first_rank_first(self) -> Iterator[None]:
        """One rank a machine runs the block before the others do, in case it downloads.

        This may outlast --timeout. If the block raises a `UserError` on any rank, all raise it.
        """

        def end_turn(problem: str = "") -> None:
            problems = [""] * self.world_size
            dist.all_gather_object(problems, problem, group=self.long_timeout_group)
            if any(problems):
                raise UserError(next(filter(None, problems)))

        if self.local_rank:
            end_turn()
        try:
            yield
        except Exception as error:
            if not is_explained(error):
                raise
            end_turn(str(error))
        for _ in range(1 if self.local_rank else 2):
            end_turn()
