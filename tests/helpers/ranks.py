"""Ranks for the tests. They are forked from a server that has imported the libraries, so they start fast."""

import contextlib
import gc
import io
import multiprocessing
import os
import pickle
import tempfile
import traceback
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import standin
import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
LIBRARIES = ["torch", "torchvision", "torch.distributed.run", "torch._dynamo", "pytest", "peft"]
LIBRARIES += [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "bert", "vit")]
CONTEXT.set_forkserver_preload(LIBRARIES)
TIMEOUT = 90


def serve(connection, rank, size, backend, folder):
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    os.fsync = lambda _: None  # only a power cut would show the difference
    # Loader workers would otherwise start a fork server for each rank, and it would import torch again.
    multiprocessing.set_start_method("fork", force=True)
    # A worker that collected an earlier job's process group would wait for threads that it lacks.
    os.register_at_fork(after_in_child=gc.freeze)
    warnings.simplefilter("error")  # a good run has no warnings, deprecations included
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    # torch says these of any sparse tensor that is loaded, and of any profile.
    warnings.filterwarnings("ignore", "Validating sparse|Sparse invariant checks|.*Profiler clears events")
    if backend == "standin":
        standin.install()
    if backend != "gloo":
        torch.accelerator.set_device_index(rank)
    torch.backends.cudnn.allow_tf32 = False
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60))
    gc.freeze()  # so that a collection need not look through all of torch
    while True:
        function, args, kwargs = pickle.loads(connection.recv_bytes())
        try:
            reply = True, function(*args, **kwargs)
        except BaseException:
            reply = False, traceback.format_exc()
        mock.patch.stopall()
        for group in list(dist.distributed_c10d._world.pg_map) if backend == "gloo" else []:
            if group is not dist.group.WORLD:  # each has a thread that polls
                dist.destroy_process_group(group)
        connection.send_bytes(pickle.dumps(reply))


class Ranks:
    """A process group that lasts for many tests. Calling it runs a function on every rank."""

    def __init__(self, size, backend):
        self.folder = tempfile.TemporaryDirectory()
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            self.connections.append(ours)
            self.processes.append(
                CONTEXT.Process(target=serve, args=(theirs, rank, size, backend, self.folder.name))
            )
            self.processes[-1].start()

    def __call__(self, function, *args, **kwargs):
        try:
            replies = {}
            for connection in self.connections:
                connection.send_bytes(pickle.dumps((function, args, kwargs)))
            while waiting := [c for c in self.connections if c not in replies]:
                ready = multiprocessing.connection.wait(waiting, TIMEOUT)
                assert ready, "the ranks hang"
                ok, replies[ready[0]] = pickle.loads(ready[0].recv_bytes())
                if not ok:
                    pytest.fail(replies[ready[0]], pytrace=False)
            return [replies[connection] for connection in self.connections]
        except BaseException:
            self.close()
            raise

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
        self.folder.cleanup()


def run_main(strategy, *flags):
    """On a rank: run a script, and return what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        __import__(f"train_{strategy}").main([str(flag) for flag in flags])
    return output.getvalue()


def refusal(strategy, *flags):
    """On a rank: run a script that must refuse, and return why."""
    with pytest.raises(ValueError) as caught:
        run_main(strategy, *flags)
    return str(caught.value)
