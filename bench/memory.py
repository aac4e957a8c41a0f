"""Peak memory of the worst rank, each contender in processes of its own.

python -m bench.memory oss           ZeRO-1 and its peers: Adam, 32 pixels, 32 images a rank; add vgg16, say
python -m bench.memory amoebanet     AmoebaNet-D (18, 256) at 224 pixels on 1, 2 and 4 stages
python -m bench.memory activations   live activations as the micro-batches go from 4 to 32
"""

import os
import sys
import weakref
from functools import partial

import torch
import torch.distributed as dist

import common
from bench import data_parallel, harness
from support import models
from support.models.amoebanet import amoebanet_d
from train_oss import ShardedOptimizer
from train_pipeline import SCHEDULES, Pipeline

SHARDERS = {
    "ours": partial(data_parallel.ours, cls=ShardedOptimizer),
    "ours-free_gradients": partial(data_parallel.ours, cls=ShardedOptimizer, free_gradients=True),
    "ZeroRedundancyOptimizer": partial(data_parallel.torch_zero, views=False),
    "fairscale-OSS": data_parallel.fairscale,
    "FSDP2": partial(data_parallel.fsdp2, reshard=True),
}
SETTINGS = [("1f1b", "never"), ("1f1b", "always"), ("gpipe", "never")]


def oss(device, model, name):
    step = data_parallel.stepper(
        *SHARDERS[name](harness.build(model, device)), *harness.batch(32, 32, device, 0)
    )
    for _ in range(3):
        step()


def amoebanet(device, schedule, recompute):
    inputs, targets = harness.batch(16, 224, device, 0)
    pipe = Pipeline(
        amoebanet_d(18, 256, 1000),
        inputs,
        micro_batches=8,
        schedule=schedule,
        balance="size",
        recompute=recompute,
        device=device,
    )
    optimizer = torch.optim.SGD(pipe.parameters(), lr=0.01, momentum=0.9, fused=True)
    for _ in range(2):
        optimizer.zero_grad()
        pipe.train_step(inputs, targets, torch.nn.functional.cross_entropy)
        optimizer.step()


def live_bytes(device, schedule, count):
    """The most bytes that autograd's saved tensors, other than weights, keep alive at once."""
    pipe = Pipeline(
        models.cifar_resnet(20, 10),
        None,
        micro_batches=count,
        schedule=schedule,
        balance=[5, 6],
        device=device,
    )
    known, live, peak = {param.data_ptr() for param in pipe.parameters()}, {}, [0]

    def note(tensor):
        storage = tensor.untyped_storage()
        if (address := storage.data_ptr()) not in known and address not in live:
            live[address] = storage.nbytes()
            weakref.finalize(storage, live.pop, address)
            peak[0] = max(peak[0], sum(live.values()))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        pipe.train_step(*harness.batch(8 * count, 32, device, 0), torch.nn.functional.cross_entropy)
    return peak[0]


def report(label, count, device):
    dist.all_reduce(worst := torch.tensor(count, device=device), dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"{label}, {dist.get_world_size()} ranks: {worst.item() / 1e6:,.0f} MB", flush=True)


def main():
    kind, *case = sys.argv[1:] or sys.exit(__doc__)
    if "RANK" not in os.environ:
        for ranks, *flags in {
            "oss": [(n, model, name) for model in case or ["resnet50"] for n in (2, 4) for name in SHARDERS],
            "amoebanet": [(n, *setting) for setting in SETTINGS for n in (1, 2, 4)],
            "activations": [(2,)],
        }[kind]:
            harness.launch("bench.memory", ranks, "none", [kind, *flags])
        return
    device = harness.join()
    if kind == "activations":
        for schedule, count in ((s, n) for s in SCHEDULES for n in (4, 8, 16, 32)):
            report(f"{schedule}, {count} micro-batches", live_bytes(device, schedule, count), device)
    else:
        bare = common.peak_memory(device)
        {"oss": oss, "amoebanet": amoebanet}[kind](device, *case)
        report(f"{' '.join(case)}, above the bare interpreter", common.peak_memory(device) - bare, device)
    dist.barrier()  # or a peer's last collective can outlive the interpreter, and abort it
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
