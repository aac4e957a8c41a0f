"""The machines of one comparison. They agree on each run through a store that machine 0 holds."""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from fourways.errors import UserError, first_line

POLL = 0.1  # seconds between two looks at the store
FAREWELL = 10  # seconds for which machine 0 keeps the store, so that the others can read its last entries


class Address(NamedTuple):
    """Where this machine is in its cluster."""

    machines: int
    node_rank: int
    master_addr: str
    master_port: int


class Machines:
    """Every machine makes each `gather`."""

    def __init__(self, address: Address, store: dist.Store, timeout: float) -> None:
        self.address = address
        self.store = store
        self.timeout = timeout
        self.round = 0  # the gathers so far

    def ask(self, call: Callable[..., Any], *args: Any) -> Any:
        """A store's calls have no timeout of their own once its machine has lost its power or its network."""
        answer: Future[Any] = Future()

        def work() -> None:
            try:
                answer.set_result(call(*args))
            except dist.DistError as error:
                answer.set_exception(error)

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        thread.join(self.timeout)
        if not answer.done():
            raise dist.DistError(f"no answer in {self.timeout:g} s")
        return answer.result()

    def has(self, key: str) -> bool:
        return self.ask(self.store.check, [key])

    def gather(self, value: Any, patient_with: int | None = None) -> list[Any]:
        """Every machine's value. The machine that we are `patient_with` may take any time."""
        self.round += 1
        self.ask(self.store.set, f"{self.round}/{self.address.node_rank}", json.dumps(value))
        deadline = time.monotonic() + self.timeout
        values = []
        for machine in range(self.address.machines):
            key = f"{self.round}/{machine}"
            while not self.has(key):
                is_late = machine != patient_with and time.monotonic() > deadline
                if is_late or (self.has_left(machine) and not self.has(key)):
                    raise UserError(self.describe_absence(machine))
                time.sleep(POLL)
            values.append(json.loads(self.ask(self.store.get, key)))
        return values

    def describe_absence(self, machine: int) -> str:
        if self.round > 1:
            return f"machine {machine} has left the comparison. --report compares the runs that have finished"
        return (
            f"machine {machine} did not come within {self.timeout:g} s: start the same command there with "
            f"--node-rank {machine}, or raise --timeout"
        )

    def has_left(self, machine: int) -> bool:
        return self.has(f"left/{machine}")

    def torchrun_flags(self) -> list[str]:
        """Each run meets on a free port of machine 0, so that nothing of an earlier run is in its way."""
        with socket.socket() as probe:
            probe.bind(("", 0))
            port = self.gather(probe.getsockname()[1])[0]
        machines, node_rank, master_addr, _ = self.address
        return [
            f"--nnodes={machines}",
            f"--node-rank={node_rank}",
            f"--master-addr={master_addr}",
            f"--master-port={port}",
        ]

    def report_failure(self) -> None:
        self.ask(self.store.set, f"failed/{self.round}", "")

    def any_has_failed(self) -> bool:
        """Whether the present run has failed on any machine."""
        return self.has(f"failed/{self.round}")

    def leave(self) -> None:
        self.report_failure()  # of a run that may still be going on
        self.ask(self.store.set, f"left/{self.address.node_rank}", "")
        if self.address.node_rank == 0:
            present = [number for number in range(self.address.machines) if self.has(f"1/{number}")]
            deadline = time.monotonic() + FAREWELL
            while not all(map(self.has_left, present)) and time.monotonic() < deadline:
                time.sleep(POLL)


@contextmanager
def meet(address: Address, timeout: float, settings: dict[str, Any]) -> Iterator[Machines]:
    """Wait for the other machines, which must have the same `settings`."""
    _, node_rank, host, port = address
    try:
        store = dist.TCPStore(host, port, is_master=node_rank == 0, timeout=timedelta(seconds=timeout))
    except dist.DistError as error:
        remedy = (
            "give another --master-port" if node_rank == 0 else "start machine 0, and check --master-addr"
        )
        raise UserError(f"machine 0 cannot be met at {host}:{port} ({first_line(error)}): {remedy}") from None
    if store.add(f"arrivals/{node_rank}", 1) > 1:
        raise UserError(f"another machine has --node-rank {node_rank} too: give each its own")

    machines = Machines(address, store, timeout)
    try:
        everyone = machines.gather(settings)
        for flag in settings:
            if any(theirs[flag] != everyone[0][flag] for theirs in everyone):
                raise UserError(f"the machines differ in {flag}: start the same command on each")
        yield machines
    except dist.DistError as error:
        raise UserError(f"machine 0 is out of reach ({first_line(error)}): see its output") from None
    finally:
        with suppress(dist.DistError):
            machines.leave()
