"""Run behind shaped links: print each script's reported bytes a step, and the kernel's count."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from jobs import STRATEGIES
from ranks import run_main

import common

counts = []
end_step = common.Job.end_step


def count_then_end_step(job):
    if job.progress.step in (4, 14):
        # Nothing may be in flight, or it would count in one reading and not in the other.
        dist.barrier(job.world.control)
        line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "uplink" in line)
        counts.append(int(line.split(":")[1].split()[8]))
    end_step(job)


common.Job.end_step = count_then_end_step
dist.init_process_group("gloo")
for strategy in STRATEGIES:
    counts.clear()
    out = Path(sys.argv[1], strategy)
    own = ["--compress-ratio", 0.1] if strategy == "dgc" else []
    job = ["--dataset", "fake", "--max-steps", 15, "--image-size", 16, "--device", "cpu"]
    run_main(strategy, *job, *own, "--out", out)
    dist.all_reduce(mean := torch.tensor((counts[1] - counts[0]) / 10 / dist.get_world_size()))
    if dist.get_rank() == 0:
        reported = json.loads((out / "result.json").read_text())["bytes_sent_per_step"]
        print(f"{strategy} reported {reported} counted {mean.item()}")
dist.destroy_process_group()
