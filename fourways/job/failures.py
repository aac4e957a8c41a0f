"""When a rank fails: end the whole job promptly, name the real cause once, and restart cleanly."""

import os
import sys
import threading
import time
import traceback
import uuid
from contextlib import suppress

import torch.distributed as dist

from fourways.errors import UserError, is_explained


def fresh_store(store: dist.Store, rank: int, world_size: int, timeout: float) -> dist.Store:
    """A part of the store that only this attempt uses.

    torchrun's store outlives a restart with the dead workers' addresses in it, and its restart
    count differs between machines. So rank 0 names the attempt, in reply to fresh greetings.
    """
    if rank != 0:
        greeting = uuid.uuid4().hex
        store.set(f"greeting/{rank}", greeting)
        attempt = store.get(f"reply/{greeting}").decode()
        store.add(f"{attempt}/joined", 1)
        return dist.PrefixStore(attempt, store)

    store.delete_key("exception_dump")  # torch leaves it after an NCCL error, and aborts on seeing it
    attempt = uuid.uuid4().hex
    deadline = time.monotonic() + timeout
    while store.add(f"{attempt}/joined", 0) < world_size - 1:
        for peer in range(1, world_size):
            greeting = store.get(f"greeting/{peer}").decode()
            store.set(f"reply/{greeting}", attempt)
        if time.monotonic() > deadline:
            raise UserError("some ranks did not start within --timeout: see their machines' logs")
        time.sleep(0.01)
    return dist.PrefixStore(attempt, store)


def blame(store: dist.Store, error: Exception) -> None:
    """Put the job's first error into the store. A broken link may be a symptom: find who is absent."""
    rank = dist.get_rank()
    if is_explained(error):
        message = f"error: {error}"
    else:
        message = f"rank {rank} failed:\n" + "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/" in str(error)):
        store.set(f"present/{rank}", "")
        time.sleep(2)
        if absent := [peer for peer in range(dist.get_world_size()) if not store.check([f"present/{peer}"])]:
            message = f"error: rank {absent[0]} died (out of memory?) or stalled for longer than --timeout"
            if "gloo/" not in str(error):  # gloo's says no more than that, but NCCL's may have the real cause
                message += f"\nThe first error was rank {rank}'s: {error}"
    store.compare_set("error", "", message)


class Watch:
    """Within it, an error on any rank ends this process, whatever it is blocked in.

    A peer that dies or stalls makes gloo raise an error. NCCL's own watchdog ends the process instead.
    """

    def __init__(self, store: dist.Store) -> None:
        self.store = store
        self.done = threading.Event()
        self.watcher = threading.Thread(target=self.exit_on_error, daemon=True)

    def __enter__(self) -> None:
        self.watcher.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception):
            with suppress(dist.DistError):
                blame(self.store, error)
                self.watcher.join()
            print(f"error: lost the other machines: {error}", file=sys.stderr, flush=True)
            os._exit(1)
        self.done.set()
        self.watcher.join()

    def exit_on_error(self) -> None:
        """One rank a machine says why."""
        with suppress(dist.DistError):  # the store's machine is gone; our next message will say so
            while not self.store.check(["error"]):
                if self.done.wait(0.5):
                    return
            if self.store.add(f"told/{os.environ.get('GROUP_RANK')}", 1) == 1:
                print("\n" + self.store.get("error").decode(), file=sys.stderr, flush=True)
            time.sleep(0.6)  # until the others have seen it: once we exit, torchrun ends them
            os._exit(1)
