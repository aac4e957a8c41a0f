"""SIGTERM, Ctrl-C and a closed terminal. Ranks see a signal at different steps, so it only sets a flag.

`meter.signal` travels with each step's figures, and all ranks save at the step at which they learn of it.
"""

import os
import signal
import sys
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import torch.distributed as dist

from fourways import scripts
from fourways.job.meter import Meter
from fourways.world import World


def note_signals(meter: Meter, cleanup: ExitStack) -> None:
    def note(number: int, _: Any) -> None:
        if meter.signal == signal.SIGINT:  # a second Ctrl-C; schedulers may send SIGTERM twice
            os._exit(130)
        meter.signal = number

    with suppress(ValueError):  # only the main thread may set handlers
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                cleanup.callback(signal.signal, number, signal.signal(number, note))


def leave(number: int, step: int, strategy: str, flags: list[str], world: World) -> NoReturn:
    """Print the command that continues with these flags, and exit as the signal would have."""
    words = (
        scripts.program(strategy) if scripts.INSTALLED else sys.argv[:1]
    )  # it may be the user's own script
    command = scripts.command(words + flags, world.world_size, int(os.environ.get("GROUP_WORLD_SIZE", 1)))
    world.say(f"Saved at step {step}. To continue:\n{command}")
    dist.barrier(world.control)
    raise SystemExit(128 + number)
