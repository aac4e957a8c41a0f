"""Disturb each strategy at 25 seeded moments, let it continue, and compare the final weights.

python -m bench.faults [TIMES]                        kill a worker
unshare -rm python -m bench.faults [TIMES] --disk     let the disk fill up, then make room and resume

Two in five kills wait until a checkpoint is being written. torchrun forks its workers here, which
spares each of them the import of torch.
"""

import argparse
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it; once, here, is enough
from torch.distributed import run as torchrun

from fourways import scripts

STEPS = 24
JOB = "--dataset-size 384 --batch-size 32 --image-size 16 --epochs 2 --save-every 3 --threads 1 --device cpu"


def launch(strategy: str, out: Path, log_path: str, restarts: int, *flags: str) -> None:
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    launcher = f"--standalone --nproc_per_node=2 --max-restarts={restarts} --start-method=fork --run-path"
    own = {"pipeline": "--balance 4,9", "oss": "--optimizer adam"}.get(strategy, "")
    script = str(scripts.FOLDER / f"train_{strategy}.py")
    torchrun.main([*launcher.split(), script, *f"{JOB} {own}".split(), "--out", str(out), *flags])


def start(*arguments: object) -> multiprocessing.Process:
    job = multiprocessing.get_context("fork").Process(target=launch, args=arguments)
    job.start()
    return job


def fill_disk(strategy: str, disk: Path, chance: random.Random) -> tuple[dict | None, bool]:
    """The final weights, if the full disk gave one short error, and whether that came in a checkpoint."""
    disk.mkdir()
    log, size = Path(f"{disk}.log"), chance.randrange(100, 6000)  # kB; a run needs more
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}k", "none", disk], check=True)
    start(strategy, disk / "run", log, 0).join(120)
    said = log.read_text()
    short = said.count("error: cannot write") == 1 and "common.py" not in said
    subprocess.run(["mount", "-o", "remount,size=200m", disk], check=True)
    (job := start(strategy, disk / "run", log, 0, "--resume")).join(120)
    whole = short and job.exitcode == 0 and not any(disk.rglob("*.partial"))
    weights = torch.load(disk / "run" / "model.pt", weights_only=True) if whole else None
    if not whole:
        print(said, log.read_text())
    subprocess.run(["umount", disk], check=True)
    return weights, "best.pt" not in said


def is_saving(workers: list[bytes]) -> bool:
    """A checkpoint has no name until it is whole, but Linux shows its folder among a process's files."""
    with suppress(OSError):  # a file was closed as we looked
        files = [file for worker in workers for file in Path(f"/proc/{int(worker)}/fd").iterdir()]
        return any("/checkpoints/" in os.readlink(file) for file in files)
    return False


def run(strategy: str, out: Path, chance: random.Random | None) -> tuple[dict | None, bool]:
    """The final weights, if the kill left no scratch file and the job restarted, and if it hit a save."""
    job = start(strategy, out, f"{out}.log", 1)
    saving, left, metrics = False, [], out / "metrics.jsonl"
    if chance:
        while job.is_alive() and not metrics.exists():
            time.sleep(0.001)
        workers = subprocess.check_output(["pgrep", "-P", str(job.pid)]).split()
        step, aim = chance.randrange(STEPS - 5), chance.random() < 0.4
        while job.is_alive() and metrics.read_text().count("\n") < step:
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.005))
        while job.is_alive() and not (saving := is_saving(workers[:2])) and aim:
            time.sleep(0.0002)
        os.kill(int(chance.choice(workers[:2])), signal.SIGKILL)
        while any(Path(f"/proc/{int(worker)}").exists() for worker in workers[:2]):
            time.sleep(0.001)
        left = list(out.rglob("*.partial"))  # before the restart can remove them
    job.join(120)
    attempts = Path(f"{out}.log").read_text().count(f"{strategy}: convnet")
    if left or job.exitcode != 0 or attempts != (2 if chance else 1):
        job.terminate()
        print(*left, Path(f"{out}.log").read_text())
        return None, saving
    return torch.load(out / "model.pt", weights_only=True), saving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=int, nargs="?", default=25)
    parser.add_argument("--disk", action="store_true")
    args, lost = parser.parse_args(), 0
    disturb = fill_disk if args.disk else run
    torch.set_num_threads(1)  # a thread pool would not survive the fork
    for strategy in "ddp", "oss", "pipeline", "dgc":
        with tempfile.TemporaryDirectory() as folder:
            expected, _ = run(strategy, Path(folder, "undisturbed"), None)
            runs = [
                disturb(strategy, Path(folder, str(i)), random.Random(f"{strategy}{i}"))
                for i in range(args.times)
            ]
        same = sum(
            bool(found) and all(torch.equal(found[k], v) for k, v in expected.items()) for found, _ in runs
        )
        in_saves = sum(saving for _, saving in runs)
        print(f"{strategy}: {same} of {args.times} bit-identical; {in_saves} stopped in a save", flush=True)
        lost += args.times - same
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
