"""Our pipeline against torch's, on two stages: ResNet-50, 64 pixels, batch 64, 8 micro-batches.

python -m bench.pipeline
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

from bench import harness
from support.cut import cut
from train_pipeline import Pipeline, partition, plain_loop

COUNT = 8
LOSS = nn.functional.cross_entropy


def optimize(params, backward):
    optimizer = torch.optim.SGD(params, lr=1e-3, momentum=0.9, fused=True)

    def step():
        optimizer.zero_grad()
        backward()
        optimizer.step()

    return step


class Stage(nn.Module):
    """Gives our cut's tuples the calling convention of torch's stages."""

    def __init__(self, layers, first):
        super().__init__()
        self.layers, self.first = nn.Sequential(*layers), first

    def forward(self, *values):
        outputs = self.layers(values[0] if self.first else values)
        # Its split backward detaches outputs in place, which a ReLU's own result does not survive.
        return tuple(map(torch.clone, outputs)) if isinstance(outputs, tuple) else outputs


def peer(schedule, cuts, device, inputs, targets):
    layers, rank, count = list(cut(harness.build("resnet50", device))), dist.get_rank(), len(cuts) + 1
    edges = [0, *cuts, len(layers)]
    mine = {pipelining.ScheduleZBVZeroBubble: [rank, 3 - rank]}.get(schedule, range(rank, count, 2))
    modules = {i: Stage(layers[edges[i] : edges[i + 1]], i == 0) for i in mine}
    stages = [pipelining.PipelineStage(module, i, count, device) for i, module in modules.items()]
    runner = schedule(stages if count > 2 else stages[0], COUNT, loss_fn=LOSS)
    given, wanted = [inputs] if 0 in mine else [], {"target": targets} if count - 1 in mine else {}
    params = [param for module in modules.values() for param in module.parameters()]
    return optimize(params, lambda: runner.step(*given, **wanted, return_outputs=False))


def chain(resnet):
    """`plain_loop` takes layers that pass one tensor."""
    stem = [resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool]
    blocks = [*resnet.layer1, *resnet.layer2, *resnet.layer3, *resnet.layer4]
    return nn.Sequential(*stem, *blocks, resnet.avgpool, nn.Flatten(), resnet.fc)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--finalists", type=int, default=3, help="of torch's schedules and cuts")
    args, device = harness.start("bench.pipeline", parser)
    inputs, targets = harness.batch(64, 64, device, seed=0)
    whole = harness.build("resnet50", device)

    def alone():
        for piece, labels in zip(inputs.chunk(COUNT), targets.chunk(COUNT), strict=True):
            (LOSS(whole(piece), labels) / COUNT).backward()

    steps = {"one rank": optimize(whole.parameters(), alone) if dist.get_rank() == 0 else lambda: None}
    plain = chain(harness.build("resnet50", device))
    steps["plain_loop"] = lambda: plain_loop(plain, [(inputs, targets)], LOSS, lr=1e-3, micro_batches=COUNT)
    remarks = {}
    for name in "zero-bubble-h2", "zero-bubble", "1f1b":
        pipe = Pipeline(
            cut(harness.build("resnet50", device)), inputs, micro_batches=COUNT, schedule=name, device=device
        )
        steps[f"ours, {name}"] = optimize(
            pipe.parameters(), lambda pipe=pipe: pipe.train_step(inputs, targets, LOSS)
        )
        seconds = [cost.seconds for cost in pipe.costs]
        first = sum(seconds[: pipe.balance[0]])
        remarks[f"ours, {name}"] = f"cut {pipe.balance[0]}, stages {first / (sum(seconds) - first):.2f} to 1"

    # A heat picks torch's best. It may use our fine layers, and our measurements, to cut.
    middle, quarters = pipe.balance[0], partition([seconds] * 4)
    quarters = [sum(quarters[: i + 1]) for i in range(3)]
    entries = [(pipelining.Schedule1F1B, [middle + shift]) for shift in (-4, -2, -1, 0, 1, 2, 4)]
    entries += [(pipelining.ScheduleGPipe, [middle]), (pipelining.ScheduleZBVZeroBubble, quarters)]
    entries += [
        (pipelining.ScheduleInterleaved1F1B, quarters),
        (pipelining.ScheduleInterleavedZeroBubble, quarters),
    ]
    peers = {
        f"torch {kind.__name__[8:]} {cuts}": peer(kind, cuts, device, inputs, targets)
        for kind, cuts in entries
    }
    heat = harness.race(steps | peers, 4, device, lead_in=0, timed=1)
    harness.show(heat, "one rank", "ours, zero-bubble")
    finalists = sorted(peers, key=lambda name: sorted(heat[name])[1])[: args.finalists]
    times = harness.race(
        steps | {name: peers[name] for name in finalists}, args.rounds, device, lead_in=0, timed=1
    )
    harness.show(times, "one rank", "ours, zero-bubble", remarks)
    harness.show(times, "one rank", "ours, zero-bubble-h2")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
