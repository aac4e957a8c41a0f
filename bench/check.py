"""Check fourways on your cards in a few minutes, and print a report to paste.

python -m bench.check        one rank a card; without cards, two on the CPU
"""

import argparse
import contextlib
import copy
import io
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

import train_dgc
from bench import data_parallel, harness
from fourways import scripts
from fourways.cut import cut
from fourways.job.launch import accelerator
from fourways.world import CPU
from train_ddp import AllReduceOptimizer
from train_oss import ShardedOptimizer
from train_pipeline import SCHEDULES, Pipeline

SGD = {"lr": 0.1, "momentum": 0.9}
TOLERANCE = 1e-9  # in float64
RESUME_TOLERANCE = 5e-5  # of a tensor's mean; a card's kernels do not repeat exactly, and a step is 1e-3


def differences(device):
    """The largest difference in any weight, after five steps, from one process or from DGC's plain loop."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    start = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2 * ranks)))
    start.to(device, torch.float64)
    batches = [
        (torch.randn(4 * ranks, 16).double().to(device), torch.randint(16, (4 * ranks,)).to(device))
        for _ in range(5)
    ]
    slices = [[tensor.chunk(ranks)[rank] for tensor in batch] for batch in batches]

    def train(make, data):
        optimizer = make(model := copy.deepcopy(start))
        for batch in data:
            harness.stepper(model, optimizer, *batch)()
        return model.state_dict()

    def staged(schedule):
        pipe = Pipeline(
            copy.deepcopy(start), batches[0][0], micro_batches=3, schedule=schedule, device=device
        )
        optimizer = torch.optim.SGD(pipe.parameters(), **SGD)
        for batch in batches:
            pipe.train_step(*batch, cross_entropy, optimizer)
        return pipe.module.state_dict()

    dense = train(lambda model: torch.optim.SGD(model.parameters(), **SGD), batches)
    train_dgc.plain_loop(sparse := copy.deepcopy(start), slices, cross_entropy, compress_ratio=0.05, **SGD)
    paper = {"compress_ratio": 0.05, "momentum_masking": True, "dense_below": 0, "value_bits": 32}
    pairs = {
        "ddp": (train(lambda model: AllReduceOptimizer(model, torch.optim.SGD, **SGD), slices), dense),
        "oss": (train(lambda model: ShardedOptimizer(model, torch.optim.SGD, **SGD), slices), dense),
        **{f"pipeline, {schedule}": (staged(schedule), dense) for schedule in SCHEDULES},
        "dgc": (
            train(lambda model: train_dgc.DGCOptimizer(model, **paper, **SGD), slices),
            sparse.state_dict(),
        ),
    }
    for name, (found, right) in pairs.items():
        worst = torch.stack([(found[key] - right[key]).abs().max() for key in found]).max().nan_to_num(1)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        yield name, worst.item()


def resumes(device):
    """Each script's `main` under autocast: a run that stops and resumes, against one that does not."""
    job = ["--model", "gpt:4,32", "--dataset", "text", "--data-dir", __file__, "--seq-length", "16"]
    job += ["--optimizer", "adamw", "--precision", "bf16", "--batch-size", "32"]
    for strategy in "ddp", "oss", "pipeline", "dgc":
        main = scripts.load(strategy).main
        flags = [*job, "--device", device.type, *["--balance", "size"] * (strategy == "pipeline")]
        with tempfile.TemporaryDirectory() as own, contextlib.redirect_stdout(io.StringIO()):
            dist.broadcast_object_list(folder := [own])
            for name, steps in ("whole", "4"), ("resumed", "2"), ("resumed", "4"):
                main([*flags, "--max-steps", steps, "--out", f"{folder[0]}/{name}", "--resume"])
            whole, resumed = (
                torch.load(f"{folder[0]}/{name}/model.pt", weights_only=True) for name in ("whole", "resumed")
            )
            dist.barrier()
        yield f"train_{strategy}.py", max((whole[key] - resumed[key]).abs().mean().item() for key in whole)


def costs(args, device):
    side, rows = args.image_size or (32 if device.type == "cpu" else 224), args.batch_size
    data = harness.batch(rows, side, device, dist.get_rank())
    steps = {"bare step": harness.stepper(harness.build(args.model, device), None, *data)}
    for name, cls in ("ddp", AllReduceOptimizer), ("oss", ShardedOptimizer), ("dgc", train_dgc.DGCOptimizer):
        optimizer = cls(model := harness.build(args.model, device), torch.optim.SGD, **data_parallel.SGD)
        steps[name] = harness.stepper(model, optimizer, *data)
    whole = harness.batch(rows * args.ranks, side, device, 0)
    layers = cut(harness.build(args.model, CPU), args.ranks)
    pipe = Pipeline(layers, whole[0], micro_batches=2 * args.ranks, schedule="zero-bubble", device=device)
    staged = torch.optim.SGD(pipe.parameters(), **data_parallel.SGD)
    steps["pipeline"] = lambda: pipe.train_step(*whole, cross_entropy, staged)
    if dist.get_rank() == 0:
        print(f"\n{args.model}, {side} pixels, {rows} images a rank, momentum SGD:")
    harness.show(harness.race(steps, args.rounds, device), "bare step", "ddp")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--image-size", type=int, help="(default: 224 on cards, else 32)")
    parser.add_argument("--batch-size", type=int, default=32, help="a rank")
    cards = torch.accelerator.device_count() if accelerator() else 0
    args, device = harness.start("bench.check", parser, rounds=7, ranks=cards or 2)
    say = print if dist.get_rank() == 0 else id
    name = "CPU" if device.type == "cpu" else torch.get_device_module(device).get_device_name()
    say(f"```\nfourways on {args.ranks} x {name}, {dist.get_backend()}, torch {torch.__version__}\n")
    passed = True
    for check, tolerance in (differences, TOLERANCE), (resumes, RESUME_TOLERANCE):
        for name, difference in check(device):
            passed &= (right := difference < tolerance)
            say(f"{name:26} {'ok' if right else 'WRONG':5} difference {difference:.1e}")
    costs(args, device)
    say("```")
    dist.destroy_process_group()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
