"""Starting a benchmark's ranks, and letting contenders take turns inside one job."""

import argparse
import functools
import os
import queue
import statistics
import subprocess
import sys
import threading
import time
import warnings
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
import torchvision

from fourways.compare import shaping
from fourways.job.launch import join_group, keep_freed_pages

CLEANUP = ExitStack()  # never closed: each benchmark destroys its own group


def launch(module: str, ranks: int, link: str, flags: list[str]) -> None:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(shaping.torchrun(ranks, link, ["-m", module, *flags]), env=environment, check=True)


def start(module: str, parser: argparse.ArgumentParser, rounds: int = 15, ranks: int = 2):
    """Start the ranks and exit; or, in a rank, join the group and return flags and device."""
    parser.add_argument("--link", default="none")
    parser.add_argument("--ranks", type=int, default=ranks)
    parser.add_argument("--rounds", type=int, default=rounds)
    args = parser.parse_args()
    if "RANK" not in os.environ:
        launch(module, args.ranks, args.link, sys.argv[1:])
        sys.exit()
    return args, join()


def join() -> torch.device:
    torch.manual_seed(0)  # so that a pipeline's stages make up the same batches
    torch.backends.cudnn.benchmark = True
    warnings.simplefilter("ignore")  # the peers' deprecations
    return join_group(argparse.Namespace(device="auto", backend="auto", timeout=3600), CLEANUP)[0]


def build(name: str, device: torch.device) -> torch.nn.Module:
    torch.manual_seed(0)
    return torchvision.models.get_model(name, num_classes=10).to(device)


def batch(size: int, side: int, device: torch.device, seed: int):
    torch.manual_seed(seed)
    return torch.randn(size, 3, side, side).to(device), torch.randint(10, (size,)).to(device)


def stepwise(loop, model, data, loss_fn, **options):
    """A function that lets a `plain_loop` take one step. The loop waits for its batches in a thread."""
    asked, given = queue.SimpleQueue(), queue.SimpleQueue()

    def batches():
        while True:
            asked.put(None)
            yield given.get()

    def run():
        if not data[0].is_cpu:
            torch.accelerator.set_device_index(data[0].device.index)
        loop(model, batches(), loss_fn, **options)

    threading.Thread(target=run, daemon=True).start()
    asked.get()
    return lambda: (given.put(data), asked.get())


def bytes_on_link() -> int:
    """What the kernel has sent on this rank's shaped link, if it has one."""
    lines = Path("/proc/net/dev").read_text().splitlines() if "FOURWAYS_LINK" in os.environ else []
    return sum(int(line.split(":")[1].split()[8]) for line in lines if "uplink" in line)


def now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.current_stream().synchronize()
    return time.perf_counter()


def stepper(model, optimizer, inputs, targets):
    """One training step. Without an optimizer, it is only forward and backward."""

    def step():
        (optimizer or model).zero_grad()
        loss_fn(model(inputs), targets).backward()
        if optimizer:
            optimizer.bytes_sent = 0
            optimizer.step()

    return step


def loss_fn(outputs, targets):
    logits = outputs.flatten(0, -2)
    return torch.nn.functional.cross_entropy(
        logits.float() if logits.itemsize < 4 else logits, targets.flatten()
    )


def race(
    steps: dict, rounds: int, device: torch.device, lead_in: int = 1, timed: int = 2, clock=None
) -> dict:
    """Seconds a step on the slowest rank, for each contender in each round.

    A turn's lead-in is not timed: it fills the caches. `clock` replaces the wall clock.
    """
    keep_freed_pages()  # as the scripts do; otherwise one contender pays for the pages that another freed
    clock = clock or functools.partial(now, device)
    times = {name: [] for name in steps}
    for number in range(-2, rounds):
        names = list(steps)
        for name in names[number % len(names) :] + names[: number % len(names)]:
            dist.barrier()
            for _ in range(lead_in):
                steps[name]()
            begin = clock()
            for _ in range(timed):
                steps[name]()
            seconds = torch.tensor((clock() - begin) / timed, device=device)
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
            if number >= 0:
                times[name].append(seconds.item())
    return times


def show(times: dict, floor: str, ours: str, remarks: dict | None = None) -> None:
    """Medians of the rounds' paired ratios, which a drifting machine leaves alone."""

    def ratios(name, base):
        return [a / b for a, b in zip(times[name], times[base], strict=True)]

    if dist.get_rank() == 0:
        print(f"{'':44} {'ms':>7} {'/ ' + floor:>11}  / {ours} (quartiles)")
        for name, seconds in times.items():
            low, middle, high = statistics.quantiles(ratios(name, ours))
            print(
                f"{name:44} {1e3 * statistics.median(seconds):7.1f} "
                f"{statistics.median(ratios(name, floor)):11.3f}  "
                f"{middle:.3f} ({low:.2f}-{high:.2f})  {(remarks or {}).get(name, '')}"
            )
