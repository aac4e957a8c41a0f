"""Train a small task with the scripts' `plain_loop`s. Change a loop, run this again, and see the effect.

torchrun --nproc_per_node=2 examples/plain.py ddp dgc

Every loop gets the same starting weights and the same batches. ddp is dense training, and oss and pipeline
end where it does. It runs on the CPU, in a few seconds.
"""

import argparse
import importlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # where the scripts are

STEPS = 300
BATCH_SIZE = 120  # over all ranks
LR = 0.05


def make_task() -> tuple[nn.Sequential, list[tuple[Tensor, Tensor]], tuple[Tensor, Tensor]]:
    """A model, its batches and a validation set. The labels are those that a random network gives."""
    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 10))
    inputs = 2 * torch.randn((STEPS + 50) * BATCH_SIZE, 32)
    labels = teacher(inputs).argmax(1)
    training = STEPS * BATCH_SIZE
    batches = list(zip(inputs[:training].split(BATCH_SIZE), labels[:training].split(BATCH_SIZE), strict=True))
    layers = [nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 10)]
    return nn.Sequential(*layers), batches, (inputs[training:], labels[training:])


def train(strategy: str) -> tuple[nn.Sequential, tuple[Tensor, Tensor]]:
    plain_loop = importlib.import_module(f"train_{strategy}").plain_loop
    model, batches, validation = make_task()
    if strategy == "pipeline":  # every rank gets whole batches, and trains only its own layers
        before = [param.detach().clone() for param in model.parameters()]
        plain_loop(model, batches, cross_entropy, lr=LR)
        for param, start in zip(model.parameters(), before, strict=True):
            change = param.detach() - start  # it is 0 on all ranks but one
            dist.all_reduce(change)
            param.detach().copy_(start + change)
    else:  # every rank gets its own slice of each batch
        rank, world_size = dist.get_rank(), dist.get_world_size()
        slices = [(inputs[rank::world_size], labels[rank::world_size]) for inputs, labels in batches]
        plain_loop(model, slices, cross_entropy, lr=LR)
    return model, validation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("strategies", nargs="+", choices=["ddp", "oss", "pipeline", "dgc"])
    strategies = parser.parse_args().strategies
    if not dist.is_torchelastic_launched():
        parser.error("start it with torchrun --nproc_per_node=2")
    dist.init_process_group("gloo")
    if BATCH_SIZE % dist.get_world_size():
        parser.error(f"the number of ranks must divide the batch size, {BATCH_SIZE}")
    for strategy in strategies:
        model, (inputs, labels) = train(strategy)
        outputs = model(inputs).detach()
        top1 = (outputs.argmax(1) == labels).float().mean()
        if dist.get_rank() == 0:
            print(f"{strategy:8}  validation loss {cross_entropy(outputs, labels):.4f}  top-1 {top1:.2%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
