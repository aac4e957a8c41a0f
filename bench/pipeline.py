"""Our pipeline against torch's, on two stages: ResNet-50, 64 pixels, batch 64, 8 micro-batches.

python -m bench.pipeline
python -m bench.pipeline --model gpt     a GPT of 16M parameters, 16 x 128 tokens, with its head untied
python -m bench.pipeline --thread --link 100mbit     ours, with and without its receiving thread
python -m bench.pipeline --sleep         layers that only sleep, with messages posted as under NCCL
"""

import argparse
import functools
import time
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import train_pipeline
from bench import harness
from bench.harness import loss_fn
from fourways.cut import cut
from fourways.models import gpt
from train_pipeline import Pipeline, measure, partition, plain_loop

COUNT = 8


def build(name, device):
    if name != "gpt":
        return harness.build(name, device)
    torch.manual_seed(0)
    model = gpt.gpt(5, 512, 256, 128).to(device)
    model[-1].weight = nn.Parameter(model[-1].weight.detach().clone())  # torch's stages cannot share it
    return model


def layers_of(model):
    return model if isinstance(model, nn.Sequential) else cut(model)


def sgd(params):
    return torch.optim.SGD(params, lr=1e-3, momentum=0.9, fused=True)


def ours(pipe, inputs, targets):
    return functools.partial(pipe.train_step, inputs, targets, loss_fn, sgd(pipe.parameters()))


def optimize(params, backward):
    optimizer = sgd(params)

    def step():
        optimizer.zero_grad()
        backward()
        optimizer.step()

    return step


class Stage(nn.Module):
    """Gives our cut's tuples the calling convention of torch's stages."""

    def __init__(self, layers, single):
        super().__init__()
        self.layers, self.single = nn.Sequential(*layers), single

    def forward(self, *values):
        outputs = self.layers(values[0] if self.single else values)
        # Its split backward detaches outputs in place, which a ReLU's own result does not survive.
        return tuple(map(torch.clone, outputs)) if isinstance(outputs, tuple) else outputs


def peer(name, schedule, cuts, device, inputs, targets):
    layers, rank, count = list(layers_of(build(name, device))), dist.get_rank(), len(cuts) + 1
    edges = [0, *cuts, len(layers)]
    mine = {pipelining.ScheduleZBVZeroBubble: [rank, 3 - rank]}.get(schedule, range(rank, count, 2))
    modules = {i: Stage(layers[edges[i] : edges[i + 1]], i == 0 or name == "gpt") for i in mine}
    stages = [pipelining.PipelineStage(module, i, count, device) for i, module in modules.items()]
    runner = schedule(stages if count > 2 else stages[0], COUNT, loss_fn=loss_fn)
    given, wanted = [inputs] if 0 in mine else [], {"target": targets} if count - 1 in mine else {}
    params = [param for module in modules.values() for param in module.parameters()]
    return optimize(params, lambda: runner.step(*given, **wanted, return_outputs=False))


def chain(resnet):
    """`plain_loop` takes layers that pass one tensor."""
    stem = [resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool]
    blocks = [*resnet.layer1, *resnet.layer2, *resnet.layer3, *resnet.layer4]
    return nn.Sequential(*stem, *blocks, resnet.avgpool, nn.Flatten(), resnet.fc)


def post_without_a_thread(link, i):
    """The tensors can be asked for only once their header is read, so when the stage needs them."""
    link.arriving[i] = SimpleNamespace(result=functools.partial(link.receive, i))


def race_thread(args, device):
    inputs, targets = torch.randint(256, (2, 16, 128), device=device)
    model = gpt.gpt(4, 256, 256, 128)
    model[-1].weight = nn.Parameter(model[-1].weight.detach().clone())
    pipe = Pipeline(model, inputs, schedule="zero-bubble", balance=[5, 5], device=device)
    step = ours(pipe, inputs, targets)
    no_thread = mock.patch.object(train_pipeline.Link, "start_receive", post_without_a_thread)
    harness.show(
        harness.race({"ours": step, "no thread": no_thread(step)}, args.rounds, device), "ours", "ours"
    )


class Sleep(torch.autograd.Function):
    """It holds the host up, as a forward does that reads a value from the device."""

    @staticmethod
    def forward(_, values):
        time.sleep(0.01)
        return values.clone()

    @staticmethod
    def backward(_, gradient):
        time.sleep(0.02)
        return gradient


class Sleeper(nn.Linear):
    def forward(self, values):
        return Sleep.apply(super().forward(values))


def race_sleepers(args, device):
    inputs, targets = torch.randn(COUNT, 8, device=device), torch.arange(COUNT, device=device)
    steps = {"in series": lambda: time.sleep(2 * COUNT * 0.03)}
    for name, uses_gloo in ("as under gloo", True), ("as under NCCL", False):
        pipe = Pipeline(nn.Sequential(Sleeper(8, 8), Sleeper(8, 8)), inputs, balance=[1, 1], device=device)
        if not uses_gloo:
            pipe._groups = pipe._groups._replace(uses_gloo=False)
        steps[name] = ours(pipe, inputs, targets)
    harness.show(harness.race(steps, args.rounds, device, lead_in=0, timed=1), "in series", "as under gloo")


def race_peers(args, device):
    inputs, targets = harness.batch(64, 64, device, seed=0)
    if args.model == "gpt":
        inputs, targets = torch.randint(256, (2, 16, 128), device=device)
    whole = build(args.model, device)

    def alone():
        for piece, labels in zip(inputs.chunk(COUNT), targets.chunk(COUNT), strict=True):
            (loss_fn(whole(piece), labels) / COUNT).backward()

    steps = {"one rank": optimize(whole.parameters(), alone) if dist.get_rank() == 0 else lambda: None}
    plain = build(args.model, device) if args.model == "gpt" else chain(build(args.model, device))
    options = {"lr": 1e-3, "micro_batches": COUNT}
    steps["plain_loop"] = harness.stepwise(plain_loop, plain, (inputs, targets), loss_fn, **options)
    remarks = {}
    costs = [measure(layers_of(whole), inputs.chunk(COUNT)[0], device) for _ in range(3)]
    dist.broadcast_object_list(seconds := [min(trials).seconds for trials in zip(*costs, strict=True)])
    for name in "zero-bubble-h2", "zero-bubble", "1f1b":
        pipe = Pipeline(
            layers_of(build(args.model, device)), inputs, micro_batches=COUNT, schedule=name, device=device
        )
        steps[f"ours, {name}"] = ours(pipe, inputs, targets)
        first = sum(seconds[: pipe.balance[0]])
        remarks[f"ours, {name}"] = f"cut {pipe.balance[0]}, stages {first / (sum(seconds) - first):.2f} to 1"

    # A short race finds torch's best schedules and cuts. It may use our fine layers and our measurements.
    middle, quarters = pipe.balance[0], partition([seconds] * 4)
    quarters = [sum(quarters[: i + 1]) for i in range(3)]
    shifts = (-1, 0, 1) if args.model == "gpt" else (-2, 0, 2)
    entries = [(pipelining.Schedule1F1B, [middle + shift]) for shift in shifts]
    entries += [(pipelining.ScheduleGPipe, [middle]), (pipelining.ScheduleZBVZeroBubble, quarters)]
    entries += [
        (pipelining.ScheduleInterleaved1F1B, quarters),
        (pipelining.ScheduleInterleavedZeroBubble, quarters),
    ]
    peers = {
        f"torch {kind.__name__[8:]} {cuts}": peer(args.model, kind, cuts, device, inputs, targets)
        for kind, cuts in entries
    }
    trial = harness.race(peers | {"one rank": steps["one rank"]}, 3, device, lead_in=0, timed=1)
    ranking = sorted(peers, key=lambda name: sorted(trial[name])[1])
    finalists = [*ranking[: args.finalists], next(name for name in ranking if name.startswith("torch 1F1B"))]
    times = harness.race(
        steps | {name: peers[name] for name in finalists}, args.rounds, device, lead_in=0, timed=1
    )
    harness.show(times, "one rank", "ours, zero-bubble", remarks)
    harness.show(times, "one rank", "ours, 1f1b")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--finalists", type=int, default=1, help="of torch's schedules and cuts, besides its 1F1B"
    )
    parser.add_argument("--model", choices=["resnet50", "gpt"], default="resnet50")
    parser.add_argument("--thread", action="store_true")
    parser.add_argument("--sleep", action="store_true")
    args, device = harness.start("bench.pipeline", parser)
    (race_thread if args.thread else race_sleepers if args.sleep else race_peers)(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
