"""DGC's accuracy against data parallel's: convnet, Fashion-MNIST, 10 epochs, 3 seeds.

torchrun --nproc_per_node=2 -m bench.accuracy --data-dir DIR [flags for both scripts]
"""

import json
import statistics
import sys
import uuid
from pathlib import Path

import torch.distributed as dist

import train_ddp
import train_dgc


def main() -> None:
    dist.init_process_group("gloo")
    folder = [f"runs/accuracy-{uuid.uuid4().hex[:6]}"]
    dist.broadcast_object_list(folder)
    scores: dict[str, list[float]] = {"ddp": [], "dgc": []}
    for seed in range(3):
        for name, script in ("ddp", train_ddp), ("dgc", train_dgc):
            out = Path(folder[0], f"{name}-{seed}")
            job = ["--dataset", "fashion-mnist", "--epochs", "10", "--seed", str(seed)]
            script.main([*job, "--device", "cpu", "--out", str(out), *sys.argv[1:]])
            scores[name].append(json.loads((out / "result.json").read_text())["validation"]["top1"])
    for name, values in scores.items() if dist.get_rank() == 0 else []:
        each = ", ".join(f"{value:.2f}" for value in values)
        print(f"{name} at {dist.get_world_size()} ranks: {statistics.fmean(values):.2f}% ({each})")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
