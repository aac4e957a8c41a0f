"""When in a step the network was sending, by Linux's own counters. It is for the report's picture."""

import threading
import time
from contextlib import suppress
from pathlib import Path

INTERVAL = 0.001  # seconds between two readings
BUSY = 4000  # bytes in an interval; acknowledgements are fewer


def bytes_sent() -> int:
    """By all of this machine's interfaces. NVLink and shared memory are none."""
    interfaces = Path("/proc/net/dev").read_text().splitlines()[2:]
    return sum(int(line.split()[9]) for line in interfaces)


class Traffic(threading.Thread):
    """It watches from `start()` until `done` is set."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.done = threading.Event()
        self.spans: dict[float, float] = {}  # each one's end, by its start, in seconds since `start()`

    def run(self) -> None:
        zero = time.perf_counter()
        idle_until = 0.0
        with suppress(OSError):
            before = bytes_sent()
            while not self.done.wait(INTERVAL):
                sent = bytes_sent()
                now = time.perf_counter() - zero
                if sent - before > BUSY:
                    self.spans[idle_until] = now
                else:
                    idle_until = now
                before = sent
