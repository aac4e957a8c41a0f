"""Kill a worker at 25 seeded moments for each strategy, and compare the final weights.

python -m bench.faults [KILLS]

Two in five kills wait until a checkpoint is being written. torchrun forks its workers here, which
spares each of them the import of torch.
"""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it; once, here, is enough
from torch.distributed import run as torchrun

import common

STEPS = 24
JOB = "--dataset-size 384 --batch-size 32 --image-size 16 --epochs 2 --save-every 3 --threads 1 --device cpu"


def launch(strategy: str, out: Path) -> None:
    log = os.open(f"{out}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    launcher = "--standalone --nproc_per_node=2 --max-restarts=1 --start-method=fork --run-path"
    own = {"pipeline": "--balance 4,9", "oss": "--optimizer adam"}.get(strategy, "")
    script = str(common.HERE / f"train_{strategy}.py")
    torchrun.main([*launcher.split(), script, *f"{JOB} {own}".split(), "--out", str(out)])


def run(strategy: str, out: Path, chance: random.Random | None) -> tuple[dict | None, bool]:
    """The final weights, if the job restarted as it should, and whether the kill hit a save."""
    job = multiprocessing.get_context("fork").Process(target=launch, args=(strategy, out))
    job.start()
    saving, metrics = False, out / "metrics.jsonl"
    if chance:
        while job.is_alive() and not metrics.exists():
            time.sleep(0.001)
        workers = subprocess.check_output(["pgrep", "-P", str(job.pid)]).split()
        step, aim = chance.randrange(STEPS - 5), chance.random() < 0.4
        while job.is_alive() and metrics.read_text().count("\n") < step:
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.005))
        while job.is_alive() and not (saving := any(out.glob("checkpoints/.*.partial"))) and aim:
            time.sleep(0.0002)
        os.kill(int(chance.choice(workers[:2])), signal.SIGKILL)
    job.join(120)
    attempts = Path(f"{out}.log").read_text().count(f"{strategy}: convnet")
    if job.exitcode != 0 or attempts != (2 if chance else 1):
        job.terminate()
        print(Path(f"{out}.log").read_text())
        return None, saving
    return torch.load(out / "model.pt", weights_only=True), saving


def main() -> None:
    kills, lost = int(sys.argv[1]) if sys.argv[1:] else 25, 0
    torch.set_num_threads(1)  # a thread pool would not survive the fork
    for strategy in "ddp", "oss", "pipeline", "dgc":
        with tempfile.TemporaryDirectory() as folder:
            expected, _ = run(strategy, Path(folder, "undisturbed"), None)
            runs = [
                run(strategy, Path(folder, str(i)), random.Random(f"{strategy}{i}")) for i in range(kills)
            ]
        same = sum(
            bool(found) and all(torch.equal(found[k], v) for k, v in expected.items()) for found, _ in runs
        )
        in_saves = sum(saving for _, saving in runs)
        print(f"{strategy}: {same} of {kills} bit-identical; {in_saves} killed in a save", flush=True)
        lost += kills - same
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
