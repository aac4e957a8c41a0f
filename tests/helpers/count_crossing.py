"""Run on each of two shaped hosts: start two ranks there, and print the kernel's count of a step's bytes."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import run_main

import common
from bench.harness import bytes_on_link

counts = []
end_step = common.Job.end_step


def count_then_end_step(job):
    dist.barrier(job.world.control)
    counts.append(bytes_on_link())
    dist.barrier(job.world.control)
    end_step(job)


common.Job.end_step = count_then_end_step
child = os.fork()
local = int(not child)
os.environ.update(RANK=str(2 * int(os.environ["RANK"]) + local), WORLD_SIZE="4")
os.environ.update(LOCAL_RANK=str(local), LOCAL_WORLD_SIZE="2")
dist.init_process_group("gloo")
for number, (strategy, *flags) in enumerate(json.loads(sys.argv[2])):
    run_main(strategy, *flags, "--max-steps", 4, "--out", Path(sys.argv[1], str(number)))
    dist.all_reduce(busiest := torch.tensor((counts[-1] - counts[-3]) / 2), dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print("counted", busiest.item(), flush=True)
dist.destroy_process_group()
if child:
    os.wait()
