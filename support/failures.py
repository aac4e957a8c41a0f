"""When a rank fails: end the whole job promptly, name the real cause once, and restart cleanly."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from .core import UserError, is_explained


def fresh_store(store: dist.Store, rank: int, world_size: int, timeout: float) -> dist.Store:
    """A part of the store that only this attempt uses.

    torchrun's store outlives a restart with the dead workers' addresses in it, and its restart
    count differs between machines. So rank 0 names the attempt, in reply to fresh greetings.
    """
    name, deadline = uuid.uuid4().hex, time.monotonic() + timeout
    if rank:
        store.set(f"greeting/{rank}", name)
        name = store.get(f"reply/{name}").decode()
        store.add(f"{name}/joined", 1)
    while rank == 0 and store.add(f"{name}/joined", 0) < world_size - 1:
        for peer in range(1, world_size):
            store.set(f"reply/{store.get(f'greeting/{peer}').decode()}", name)
        if time.monotonic() > deadline:
            raise UserError("some ranks did not start within --timeout: see their machines' logs")
        time.sleep(0.01)
    return dist.PrefixStore(name, store)


def blame(store: dist.Store, error: Exception, rank: int, world_size: int) -> None:
    """Put the job's first error into the store. A broken link is a symptom: find who is absent."""
    message = f"error: {error}"
    if not is_explained(error):
        message = f"rank {rank} failed:\n" + "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/" in str(error)):
        store.set(f"present/{rank}", "")
        time.sleep(2)
        if absent := [peer for peer in range(world_size) if not store.check([f"present/{peer}"])]:
            who = ", ".join(map(str, absent))
            message = f"error: rank {who} died (out of memory?) or stalled for longer than --timeout"
    store.compare_set("error", "", message)


def exit_on_error(store: dist.Store, done: threading.Event) -> None:
    """End this process, whatever it is blocked in, when any rank fails. One a machine says why."""
    with suppress(dist.DistError):  # the store's machine is gone; our next message will say so
        while not store.check(["error"]):
            if done.wait(0.5):
                return
        if store.add(f"told/{os.environ.get('GROUP_RANK')}", 1) == 1:
            print("\n" + store.get("error").decode(), file=sys.stderr, flush=True)
        time.sleep(0.6)  # until the others have seen it: once we exit, torchrun ends them
        os._exit(1)


@contextmanager
def reported_once(store: dist.Store, rank: int, world_size: int) -> Iterator[None]:
    done = threading.Event()
    watcher = threading.Thread(target=exit_on_error, args=(store, done), daemon=True)
    watcher.start()
    try:
        yield
    except Exception as error:
        with suppress(dist.DistError):
            blame(store, error, rank, world_size)
            watcher.join()
        print(f"error: lost the other machines: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    finally:
        done.set()
        watcher.join()
