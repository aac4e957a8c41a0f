"""This rank among the others, and the small messages by which they agree."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fourways.errors import UserError, is_explained

CPU = torch.device("cpu")
CLEAR_LINE = "\r\033[K"


class Place(NamedTuple):
    """A rank holds one stage of one replica. Without a pipeline, there is one stage."""

    replica: int
    stage: int
    replicas: int
    stages: int


class World:
    """Every rank makes each call."""

    def __init__(self, device: torch.device, timeout: float, cleanup: ExitStack) -> None:
        self.device = device
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        # Bookkeeping has its own groups, on the CPU, so that it never queues behind gradients.
        self.control: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        self.long_timeout_group: Any = dist.new_group(backend="gloo", timeout=timedelta(hours=6))
        cleanup.callback(self.close)

        # Launchers other than torchrun may not say which ranks share a machine.
        host = platform.node()
        hosts = self.everyone(host)
        self.local_rank = int(os.environ.get("LOCAL_RANK", hosts[: self.rank].count(host)))
        self.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", hosts.count(host)))

    def close(self) -> None:
        dist.destroy_process_group(self.long_timeout_group)
        dist.destroy_process_group(self.control)
        del self.control, self.long_timeout_group  # a group's sockets stay open while anything refers to it

    def place(self, stages: int) -> Place:
        replica, stage = divmod(self.rank, stages)
        return Place(replica, stage, self.world_size // stages, stages)

    def say(self, text: str, end: str = "\n") -> None:
        if self.rank != 0:
            return
        with suppress(OSError):  # a closed terminal must not stop the run from saving
            if sys.stdout.isatty():
                text = CLEAR_LINE + text
            print(text, end=end, flush=True)

    def everyone(self, value: Any) -> list[Any]:
        """All-gather a Python value."""
        values = [None] * self.world_size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def share(self, value: Any) -> Any:
        """Broadcast rank 0's Python value."""
        box = [value]
        dist.broadcast_object_list(box, 0, group=self.control)
        return box[0]

    def require_same(self, facts: dict[str, Any]) -> None:
        first, *others = self.everyone(facts)
        for rank, other in enumerate(others, 1):
            for key, value in first.items():
                if value != other.get(key):
                    raise UserError(
                        f"{key} is {value} on rank 0 but {other.get(key)} on rank {rank}: start all alike"
                    )

    @contextmanager
    def first_rank_first(self) -> Iterator[None]:
        """One rank a machine runs the block before the others do, in case it downloads.

        This may outlast --timeout. If the block raises a `UserError` on any rank, all raise it.
        """
        goes_first = self.local_rank == 0
        if not goes_first:
            self.end_turn()  # that of the ranks that go first
        try:
            yield
        except Exception as error:
            if not is_explained(error):
                raise
            self.end_turn(problem=str(error))
        self.end_turn()
        if goes_first:
            self.end_turn()  # that of the other ranks

    def end_turn(self, problem: str = "") -> None:
        problems = [""] * self.world_size
        dist.all_gather_object(problems, problem, group=self.long_timeout_group)
        for message in problems:
            if message:
                raise UserError(message)
