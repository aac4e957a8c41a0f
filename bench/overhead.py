"""What the scripts add to a step, and how the strategies' own work grows.

python -m bench.overhead script             loading, logging and bookkeeping in a ResNet-18 step
python -m bench.overhead growth --ranks 8   CPU time by tensors and micro-batches, at any size
"""

import argparse
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import common
import train_ddp
import train_dgc
import train_oss
import train_pipeline
from bench import data_parallel, harness
from support import models


def script():
    """Times all that the loop asks of `common`, less any wait for the other rank."""
    spent = []

    def timed(function):
        def call(*arguments):
            begin = time.thread_time()
            result = function(*arguments)
            spent[-1] += time.thread_time() - begin
            return result

        return call

    def batches(job, original=common.Job.batches):
        source = original(job)
        while spent.append(0) or (batch := timed(next)(source, None)):
            yield batch

    common.Job.batches, common.Job.end_step = batches, timed(common.Job.end_step)
    common.score, common.Job.split = (
        timed(common.score),
        timed(lambda *a, split=common.Job.split: list(split(*a))),
    )
    job = "--model resnet18 --dataset fake --batch-size 64 --max-steps 30 --threads 1"
    for module in train_ddp, train_oss, train_pipeline, train_dgc:
        spent.clear()
        with tempfile.TemporaryDirectory() as out:
            module.main(
                [
                    *job.split(),
                    "--out",
                    out,
                    "--epochs",
                    "1",
                    *["--compress-warmup-epochs", "0"] * (module is train_dgc),
                ]
            )
            if dist.get_rank() == 0:
                step = common.json.loads(common.Path(out, "result.json").read_text())["step_seconds"]
                chores = statistics.median(spent)
                print(f"=> {module.__name__}: {chores * 1e3:.1f} ms, {chores / step:.1%} of a step")


def cpu_time(step, device):
    """Of this process, so that more ranks than cores do not distort it."""
    seconds = []
    for _ in range(7):
        begin = time.process_time()
        step()
        seconds.append(time.process_time() - begin)
    dist.all_reduce(mean := torch.tensor(statistics.median(seconds), device=device))
    return 1e3 * mean.item() / dist.get_world_size()


def growth(device):
    lines = []
    for depth in 20, 110:
        costs = {}
        for cls in None, train_ddp.AllReduceOptimizer, train_oss.ShardedOptimizer, train_dgc.DGCOptimizer:
            model = models.cifar_resnet(depth, 10).to(device)
            pair = data_parallel.ours(model, cls) if cls else (model, None)
            costs[cls.__name__ if cls else "floor"] = cpu_time(
                data_parallel.stepper(*pair, *harness.batch(2, 8, device, 0)), device
            )
        lines.append(
            f"ResNet-{depth}, {len(list(model.parameters()))} tensors: "
            + ", ".join(f"{k} {v:.1f} ms" for k, v in costs.items())
        )
    for count in 8, 64:
        data = harness.batch(2 * count, 8, device, 0)
        pipe = train_pipeline.Pipeline(
            models.cifar_resnet(110, 10), data[0], micro_batches=count, schedule="zero-bubble", device=device
        )
        cost = cpu_time(lambda: pipe.train_step(*data, common.cross_entropy), device)  # noqa: B023
        lines.append(f"ResNet-110, Pipeline, {count} micro-batches: {cost / count:.2f} ms each")
    if dist.get_rank() == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["script", "growth"])
    args, device = harness.start("bench.overhead", parser)
    script() if args.what == "script" else growth(device)
    dist.destroy_process_group()
