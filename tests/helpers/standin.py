"""A stand-in accelerator with four cards, and a backend for it that keeps NCCL's rules.

`python standin.py SCRIPT ...` runs a script on it. The device itself is in standin.cpp.
"""

import ctypes
import functools
import hashlib
import os
import queue
import runpy
import subprocess
import sys
import tempfile
import threading
import types
from concurrent.futures import Future
from pathlib import Path

import filelock
import torch
import torch.distributed as dist

NAME = "standin"
CARDS = 4
SOURCE = Path(__file__).with_suffix(".cpp")


def build():
    """The compiled device. It takes half a minute, once for each source and version of torch."""
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    path = Path(tempfile.gettempdir(), f"fourways-standin-{os.getuid()}-{digest}.so")
    home = Path(torch.__file__).parent
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{home}/include", f"-L{home}/lib"]
            partial = path.with_suffix(".partial")
            subprocess.run(["g++", *flags, SOURCE, "-lc10", "-ltorch_cpu", "-o", partial], check=True)
            partial.replace(path)
    return path


@functools.cache
def install():
    """Make the stand-in this process's accelerator. Returns the library, which has the counters."""
    # torch 2.16 attaches its flight recorder to each new group, which fails for one written in Python.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    torch.utils.rename_privateuse1_backend(NAME)
    library = ctypes.CDLL(build())

    def manual_seed(seed):
        torch.ops.standin.set_rng_state(torch.Generator().manual_seed(seed).get_state())

    module = types.ModuleType(NAME)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: CARDS,
        current_device=torch.accelerator.current_device_index,
        synchronize=torch.accelerator.synchronize,
        get_device_name=lambda device=None: "stand-in",
        get_device_properties=lambda index: types.SimpleNamespace(uuid=f"card-{index}"),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed=manual_seed,
        manual_seed_all=manual_seed,
        get_rng_state=lambda device=None: torch.ops.standin.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.ops.standin.set_rng_state(state),
    )
    torch._register_device_module(NAME, module)
    torch.serialization.register_package(
        0, lambda s: "cpu" if s.device.type == NAME else None, lambda *_: None
    )
    dist.Backend.register_backend(NAME, Group, devices=[NAME])
    return library


def on_host(tensor):
    """The tensor's memory, which is all that NCCL knows of it."""
    if tensor.device != torch.device(NAME, torch.accelerator.current_device_index()):
        raise ValueError(f"the backend takes tensors on this rank's card, not on {tensor.device}")
    if not tensor.is_contiguous():
        raise ValueError("the backend takes dense memory, not a strided view")
    if not tensor.numel():
        return torch.empty(0, dtype=tensor.dtype)
    return torch.frombuffer(
        (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), dtype=tensor.dtype
    )


class Work(dist.Work):
    """An operation's outputs are NaN until it is waited for, so that a missing wait always shows."""

    def __init__(self, future, outputs):
        super().__init__()
        self.future = future
        self.outputs = outputs

    def wait(self, timeout=None):
        """On a card this holds up the stream, and not the host, so it is not counted."""
        if error := self.future.exception():
            raise RuntimeError("the backend's queue is stuck") from error
        while self.outputs:
            tensor, result = self.outputs.pop()
            on_host(tensor).copy_(result)
        return True


class Group(dist.ProcessGroup):
    """One queue. Each operation ends before the next begins, and tags mean nothing."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.store = store
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.queue = queue.SimpleQueue()
        threading.Thread(target=self.serve, daemon=True).start()

    _device_types = property(lambda _: [torch.device(NAME)])

    def get_group_store(self):
        return self.store

    def _get_backend(self, device):
        return self.gloo  # torch asks it about features only

    def getBackendName(self):
        return NAME

    def serve(self):
        while True:
            future, start, held = self.queue.get()
            try:
                start().wait()
                future.set_result(None)
            except RuntimeError as error:
                future.set_exception(error)
            del future, start, held

    def enqueue(self, held, start, outputs=(), results=()):
        """`start` works on `results`, which `wait` copies into `outputs`."""
        for tensor in outputs:
            on_host(tensor).view(torch.uint8).fill_(255)
        self.queue.put((future := Future(), start, [tensor.untyped_storage() for tensor in held]))
        return Work(future, list(zip(outputs, results, strict=True)))

    def allreduce(self, tensors, options):
        host = on_host(tensors[0]).clone()
        return self.enqueue(tensors, lambda: self.gloo.allreduce([host], options), tensors, [host])

    def broadcast(self, tensors, options):
        host = on_host(tensors[0]).clone()
        changed = [] if options.rootRank == self.rank() else [tensors, [host]]
        return self.enqueue(tensors, lambda: self.gloo.broadcast([host.view(torch.uint8)], options), *changed)

    def reduce(self, tensors, options):
        host = on_host(tensors[0]).clone()
        return self.enqueue(tensors, lambda: self.gloo.reduce([host], options), tensors, [host])

    def allgather(self, outputs, inputs, options=None):
        rows, own = [on_host(tensor).clone() for tensor in outputs[0]], on_host(inputs[0]).clone()
        return self.enqueue(inputs, lambda: self.gloo.allgather([rows], [own]), outputs[0], rows)

    def all_gather_single(self, output, own, options=None):
        return self.allgather([list(output.view(self.size(), -1))], [own])

    def reduce_scatter_single(self, output, whole, options):
        row, rows = on_host(output).clone(), on_host(whole)
        return self.enqueue(
            [whole], lambda: self.gloo._reduce_scatter_base(row, rows, options), [output], [row]
        )

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # until torch 2.13

    def reduce_scatter(self, outputs, inputs, options):
        return self.reduce_scatter_single(outputs[0], torch.stack(inputs[0]), options)

    def gather(self, outputs, inputs, options):
        rows, own = [[on_host(tensor) for tensor in row] for row in outputs], on_host(inputs[0])
        return self.enqueue(sum(outputs, inputs), lambda: self.gloo.gather(rows, [own], options))

    def scatter(self, outputs, inputs, options):
        own, rows = on_host(outputs[0]), [[on_host(tensor) for tensor in row] for row in inputs]
        return self.enqueue(sum(inputs, outputs), lambda: self.gloo.scatter([own], rows, options))

    def barrier(self, opts=None):
        return self.enqueue([], self.gloo.barrier)

    def send(self, tensors, peer, tag):
        host = on_host(tensors[0])

        def start():
            self.gloo.send([torch.tensor([host.nbytes])], peer, 0).wait()
            return self.gloo.send([host], peer, 0)

        return self.enqueue(tensors, start)

    def recv(self, tensors, peer, tag):
        host = on_host(tensors[0]).clone()

        def start():
            self.gloo.recv([size := torch.tensor([0])], peer, 0).wait()
            if size != host.nbytes:
                raise RuntimeError(f"{size.item()} bytes came where {host.nbytes} were expected")
            return self.gloo.recv([host], peer, 0)

        return self.enqueue(tensors, start, tensors, [host])


if __name__ == "__main__":
    install()
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
    runpy.run_path(sys.argv[0], run_name="__main__")
