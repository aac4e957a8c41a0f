"""This rank among the others, under any launcher."""

import argparse
import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .core import UserError, _World, each_tensor, is_explained, tensors

QUIET_SECONDS = 3  # between two reports of progress


def to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True).contiguous()


def describe(value: Any) -> Any:
    """The value with meta tensors, which tell a receiver what to allocate."""
    return each_tensor(lambda tensor: tensor.new_empty(tensor.shape, device="meta"), value, lists=list)


class World(_World):
    def __init__(self, args: argparse.Namespace, device: torch.device, cleanup: ExitStack) -> None:
        super().__init__(args, device, cleanup)
        self.long_timeout_group: Any = dist.new_group(backend="gloo", timeout=timedelta(hours=6))
        cleanup.callback(dist.destroy_process_group, self.long_timeout_group)
        # A group's sockets stay open while anything refers to it.
        cleanup.callback(vars(self).update, control=None, long_timeout_group=None)
        self.done = threading.Event()  # with what was last announced
        cleanup.callback(self.announce)

    def find_local_rank(self) -> tuple[int, int]:  # type: ignore[override]
        """Launchers other than torchrun may not say."""
        hosts = self.everyone(host := platform.node())
        local_rank = os.environ.get("LOCAL_RANK", hosts[: self.rank].count(host))
        return int(local_rank), int(os.environ.get("LOCAL_WORLD_SIZE", hosts.count(host)))

    def say(self, text: str, end: str = "\n") -> None:
        super().say("\r\033[K" * sys.stdout.isatty() + text, end)

    def show_progress(self, text: str) -> None:
        """On a terminal, the next line replaces this one."""
        self.say(text, "" if sys.stdout.isatty() else "\n")

    def announce(self, doing: str = "") -> None:
        """Say what we are doing every few seconds, until the next call."""
        self.done.set()
        self.done = done = threading.Event()
        start = time.monotonic()

        def report() -> None:
            while doing and not done.wait(QUIET_SECONDS):
                self.show_progress(f"{doing}: {time.monotonic() - start:.0f} s")

        threading.Thread(target=report, daemon=True).start()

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

    def gather(self, own: dict[Any, Any], scratch: Callable[..., Tensor] | None = None) -> dict[Any, Any]:
        """The union of the ranks' dicts, on rank 0's CPU.

        `scratch` allocates what is only to be written to a file. Rank 0 then does not copy what it can keep.
        """
        empty_like = scratch or torch.empty_like

        def keep(tensor: Tensor) -> Tensor:
            ready = scratch and tensor.is_cpu and tensor.is_contiguous()
            return tensor if ready else empty_like(describe(tensor), device="cpu").copy_(tensor)

        seen, *others = self.everyone(set(own))
        whole = {} if self.rank else each_tensor(keep, dict(own), lists=list)
        for source, keys in enumerate(others, 1):
            if new := keys - seen:
                whole |= self.transfer({key: own[key] for key in own if key in new}, source, 0, empty_like)
                seen |= new
        dist.barrier(self.long_timeout_group)
        return {} if self.rank else whole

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
        """This may outlast --timeout. If the block raises a `UserError` on any rank, all raise it."""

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
