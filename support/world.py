"""This rank among the others, under any launcher."""

import argparse
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .core import UserError, _World, each_tensor, is_explained


def to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True).contiguous()


class World(_World):
    def __init__(self, args: argparse.Namespace, device: torch.device, cleanup: ExitStack) -> None:
        super().__init__(args, device, cleanup)
        self.long_timeout_group: Any = dist.new_group(backend="gloo", timeout=timedelta(hours=6))
        cleanup.callback(dist.destroy_process_group, self.long_timeout_group)
        # A group's sockets stay open while anything refers to it.
        cleanup.callback(vars(self).update, control=None, long_timeout_group=None)

    def find_local_rank(self) -> tuple[int, int]:  # type: ignore[override]
        """Launchers other than torchrun may not say."""
        hosts = self.everyone(host := platform.node())
        local_rank = os.environ.get("LOCAL_RANK", hosts[: self.rank].count(host))
        return int(local_rank), int(os.environ.get("LOCAL_WORLD_SIZE", hosts.count(host)))

    def say(self, text: str, end: str = "\n") -> None:
        """On a terminal, this replaces the progress line."""
        if self.rank == 0:
            print(("\r\033[K" if sys.stdout.isatty() else "") + text, end=end, flush=True)

    def gather(self, own: dict[str, Any]) -> dict[str, Any]:
        """The union of the ranks' dicts, on rank 0's CPU. It travels an entry at a time."""
        whole: dict[str, Any] = {}
        for source, keys in enumerate(self.everyone(list(own))):
            for key in [key for key in keys if key not in whole]:
                box = [each_tensor(to_host, own[key], lists=list) if self.rank == source else None]
                if source and self.rank == source:
                    dist.send_object_list(box, 0, group=self.control)
                elif source and self.rank == 0:
                    dist.recv_object_list(box, source, group=self.control)
                whole[key] = None if self.rank else box[0]
        return {} if self.rank else whole

    def require_same(self, facts: dict[str, Any]) -> None:
        first, *others = self.everyone(facts)
        for rank, other in enumerate(others, 1):
            for key in (key for key in first if first[key] != other.get(key)):
                difference = f"{key} is {first[key]} on rank 0 but {other.get(key)} on rank {rank}"
                raise UserError(f"{difference}: start all alike")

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
