"""Peak memory of the worst rank, each contender in processes of its own.

python -m bench.memory oss           ZeRO-1 and its peers: 400 MB of linear layers, Adam, with the set-up
python -m bench.memory masters       the same with bf16 weights, on bench.transformer's GPT
python -m bench.memory activations   a pipeline's live activations, as the micro-batches go from 4 to 32

With MALLOC_MMAP_THRESHOLD_=131072 in the environment, glibc keeps no holes between large tensors.
"""

import importlib
import os
import sys
import weakref
from functools import partial

import torch
import torch.distributed as dist

from bench import data_parallel, harness, transformer
from fourways.job.peaks import peak_memory
from fourways.models import named
from train_oss import ShardedOptimizer
from train_pipeline import SCHEDULES, Pipeline

SHARDERS = {
    "ours": partial(data_parallel.ours, cls=ShardedOptimizer),
    "ZeroRedundancyOptimizer": partial(data_parallel.torch_zero, views=False),
    "fairscale-OSS": data_parallel.fairscale,
    "FSDP2": partial(data_parallel.fsdp2, reshard=True),
}


def oss(name, device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(2000, 2000) for _ in range(25))).to(device)
    data = torch.randn(8, 2000, device=device), torch.zeros(8, dtype=torch.long, device=device)
    return harness.stepper(*SHARDERS[name](model), *data)


def masters(name, device):
    return transformer.step_of(transformer.RACES["masters"][name], device, length=4)


def live_bytes(device, schedule, count):
    """The most bytes that autograd's saved tensors, other than weights, keep alive at once."""
    pipe = Pipeline(
        named.cifar_resnet(20, 10),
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
        optimizer = torch.optim.SGD(pipe.parameters())
        pipe.train_step(*harness.batch(8 * count, 32, device, 0), harness.loss_fn, optimizer)
    return peak[0]


def report(label, count, device):
    dist.all_reduce(worst := torch.tensor(count, device=device), dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"{label}, {dist.get_world_size()} ranks: {worst.item() / 1e6:,.0f} MB", flush=True)


def main():
    kind, *case = sys.argv[1:] or sys.exit(__doc__)
    if "RANK" not in os.environ:
        for name in {"oss": SHARDERS, "masters": transformer.RACES["masters"], "activations": [""]}[kind]:
            harness.launch("bench.memory", 2, "none", [kind, name])
        return
    device = harness.join()
    if kind == "activations":
        for schedule, count in ((s, n) for s in SCHEDULES for n in (4, 8, 16, 32)):
            report(f"{schedule}, {count} micro-batches", live_bytes(device, schedule, count), device)
    else:
        (name,) = case
        importlib.import_module("deepspeed" if "DeepSpeed" in name else "torch.distributed.fsdp")
        bare = peak_memory(device)
        step = {"oss": oss, "masters": masters}[kind](name, device)
        for _ in range(3):
            step()
        report(f"{name}, the process", peak_memory(device), device)
        report(f"{name}, above the bare interpreter", peak_memory(device) - bare, device)
    dist.barrier()  # or a peer's last collective can outlive the interpreter, and abort it
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
