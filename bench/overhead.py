"""What the scripts add to a step, and how the strategies' own work grows.

python -m bench.overhead script             loading, logging and bookkeeping in a ResNet-18 step
python -m bench.overhead guards             the checks for drift and misuse, in the same step
python -m bench.overhead growth --ranks 8   CPU time by tensors and micro-batches, at any size
"""

import argparse
import copy
import statistics
import tempfile
import time
from functools import partial

import torch
import torch.distributed as dist

import common
import train_ddp
import train_dgc
import train_oss
import train_pipeline
from bench import data_parallel, harness
from support import models
from support.job import Job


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

    def batches(job, original=Job.batches):
        source = original(job)
        while spent.append(0) or (batch := timed(next)(source, None)):
            yield batch

    Job.batches, Job.end_step = batches, timed(Job.end_step)
    common.Task.scores = timed(common.Task.scores)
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


def guards(device):
    """The checks of a ResNet-18 step that the algorithms could do without, each timed alone."""
    model, data = harness.build("resnet18", device), harness.batch(32, 32, device, 0)
    sharded = train_oss.ShardedOptimizer(copy.deepcopy(model), torch.optim.SGD, lr=0.1)
    trainee = common.Trainee(model, sharded, sharded, model, model, {})
    steps = {
        "floor": data_parallel.stepper(model, None, *data),
        "the replicas' fingerprint (ddp, dgc)": partial(train_dgc._fingerprint, list(model.parameters())),
        "digest and misuse (oss)": lambda: (sharded._settings_checksum(), sharded._check_before_step()),
        "copies of buffers, for a skipped step": trainee.copy_buffers,
    }
    with torch.no_grad():
        steps["floor"] = torch.enable_grad()(steps["floor"])
        times = harness.race(steps, 10, device, lead_in=0, timed=1)
    harness.show(times, "floor", "floor")


def cpu_times(steps, rounds, device):
    """Milliseconds of this process, so that more ranks than cores do not distort them."""
    times = torch.zeros(len(steps), rounds)
    for number in range(rounds):
        for row, step in zip(times, steps.values(), strict=True):
            begin = time.process_time()
            step()
            row[number] = 1e3 * (time.process_time() - begin) / dist.get_world_size()
    dist.all_reduce(times := times.to(device))
    return dict(zip(steps, times, strict=True))


def growth(rounds, device):
    lines, data = [], harness.batch(2, 8, device, 0)
    for depth in 20, 110:
        model = models.cifar_resnet(depth, 10).to(device)
        steps = {"floor": data_parallel.stepper(model, None, *data)}
        for cls in train_ddp.AllReduceOptimizer, train_oss.ShardedOptimizer, train_dgc.DGCOptimizer:
            steps[cls.__name__] = data_parallel.stepper(*data_parallel.ours(copy.deepcopy(model), cls), *data)
        times = cpu_times(steps, rounds, device)
        floor = times.pop("floor")
        extra = ", ".join(f"{name} {(row - floor).median():.1f} ms" for name, row in times.items())
        lines.append(f"ResNet-{depth}, {len(list(model.parameters()))} tensors, above the floor: {extra}")
    steps = {}
    for count in 8, 64:
        data = harness.batch(2 * count, 8, device, 0)
        pipe = train_pipeline.Pipeline(
            models.cifar_resnet(110, 10), data[0], micro_batches=count, schedule="zero-bubble", device=device
        )
        steps[count] = partial(pipe.train_step, *data, common.cross_entropy)
    for count, row in cpu_times(steps, 5, device).items():
        lines.append(f"ResNet-110, Pipeline, {count} micro-batches: {row.median() / count:.2f} ms each")
    if dist.get_rank() == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["script", "guards", "growth"])
    args, device = harness.start("bench.overhead", parser)
    {"script": script, "guards": partial(guards, device), "growth": partial(growth, args.rounds, device)}[
        args.what
    ]()
    dist.destroy_process_group()
