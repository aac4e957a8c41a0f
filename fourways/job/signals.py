"""SIGTERM, Ctrl-C and a closed terminal. Ranks see a signal at different steps, so it is only noted.

It then travels with a step's figures, and all ranks save at the step at which they learn of it.
"""

import os
import signal
import sys
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import torch.distributed as dist

from fourways import scripts
from fourways.world import World


class Signals:
    def __init__(self) -> None:
        self.received = 0

    def listen(self, cleanup: ExitStack) -> None:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            numbers.append(signal.SIGHUP)
        with suppress(ValueError):  # only the main thread may set handlers
            for number in numbers:
                earlier_handler = signal.signal(number, self.note)
                cleanup.callback(signal.signal, number, earlier_handler)

    def note(self, number: int, frame: Any) -> None:
        if self.received == signal.SIGINT:  # a second Ctrl-C; schedulers may send SIGTERM twice
            os._exit(130)
        self.received = number


def leave(number: int, step: int, strategy: str, flags: list[str], world: World) -> NoReturn:
    """Print the command that continues with these flags, and exit as the signal would have."""
    program = scripts.program(strategy) if scripts.INSTALLED else sys.argv[:1]  # maybe the user's own script
    machines = int(os.environ.get("GROUP_WORLD_SIZE", 1))
    world.say(
        f"Saved at step {step}. To continue:\n{scripts.command(program + flags, world.world_size, machines)}"
    )
    dist.barrier(world.control)
    raise SystemExit(128 + number)
