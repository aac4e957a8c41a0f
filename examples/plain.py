"""Train a small task with the scripts' `plain_loop`s. Change a loop, run this again, and see the effect.

torchrun --nproc_per_node=2 examples/plain.py ddp oss pipeline dgc
torchrun --nproc_per_node=2 examples/plain.py pipeline --schedule gpipe

Every loop gets the same starting weights and the same batches. ddp is dense training, and oss and pipeline
end where it does. Beside its loss, each shows the most memory that a rank kept above the weights and the
data, and the bytes that a rank sent in a step, on average. It runs on the CPU, in a few seconds.
"""

import argparse
import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # where the scripts are
from fourways.job.memory import Tensors  # noqa: E402
from fourways.nested import tensors_in  # noqa: E402

STEPS = 300
BATCH_SIZE = 120  # over all ranks
LR = 0.05

Batch = tuple[Tensor, Tensor]
Loop = Callable[[nn.Sequential, list[Batch]], None]


def make_data() -> tuple[list[Batch], Batch]:
    """The batches and a validation set. The labels are those that a random network gives."""
    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 10))
    inputs = 2 * torch.randn((STEPS + 50) * BATCH_SIZE, 32)
    labels = teacher(inputs).argmax(1)
    training = STEPS * BATCH_SIZE
    batches = list(zip(inputs[:training].split(BATCH_SIZE), labels[:training].split(BATCH_SIZE), strict=True))
    return batches, (inputs[training:], labels[training:])


def make_model() -> nn.Sequential:
    torch.manual_seed(1)
    layers = [nn.Linear(32, 128), nn.Tanh()]
    for _ in range(3):
        layers += [nn.Linear(128, 128), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(128, 10))


def train(loop: Loop, batches: list[Batch], in_stages: bool) -> nn.Sequential:
    model = make_model()
    loop(model, batches)
    if in_stages:  # each rank has trained only its own layers, so add up the ranks' changes
        for param, start in zip(model.parameters(), make_model().parameters(), strict=True):
            change = (param - start).detach()
            dist.all_reduce(change)
            param.detach().copy_(start.detach() + change)
    return model


def bytes_kept(loop: Loop, batches: list[Batch]) -> float:
    model = make_model()
    counter = Tensors(held=[*model.parameters(), *batches])
    weights_and_data = counter.live
    with counter:
        loop(model, batches[:3])
    kept = torch.tensor(float(counter.peak - weights_and_data))
    dist.all_reduce(kept, dist.ReduceOp.MAX)
    return kept.item()


class Traffic(TorchDispatchMode):
    """Adds up the least that this rank's messages and collectives must send, on average over the ranks."""

    def __init__(self) -> None:
        super().__init__()
        others = dist.get_world_size() - 1
        share = others / dist.get_world_size()
        # For each operation: the number of the argument that has its input, and how often that is sent.
        self.costs = {
            "c10d::send": (0, 1),
            "c10d::reduce_": (0, share),
            "c10d::broadcast_": (0, share),
            "c10d::allreduce_": (0, 2 * share),
            "c10d::allgather_": (1, others),
            "c10d::reduce_scatter_": (1, share),
        }
        self.sent = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.name() in self.costs:
            argument, times = self.costs[func.name()]
            self.sent += times * sum(tensor.nbytes for tensor in tensors_in(args[argument]))
        return func(*args, **(kwargs or {}))


def bytes_sent(loop: Loop, batches: list[Batch]) -> float:
    """Two steps less one, so that what the loop sends at its start does not count."""
    with Traffic() as one_step:
        loop(make_model(), batches[:1])
    with Traffic() as two_steps:
        loop(make_model(), batches[:2])
    sent = torch.tensor(two_steps.sent - one_step.sent)
    dist.all_reduce(sent)
    return sent.item() / dist.get_world_size()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("strategies", nargs="+", choices=["ddp", "oss", "pipeline", "dgc"])
    parser.add_argument("--schedule", choices=["1f1b", "gpipe"], default="1f1b", help="the pipeline's")
    args = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start it with torchrun --nproc_per_node=2")
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if BATCH_SIZE % world_size:
        parser.error(f"the number of ranks must divide the batch size, {BATCH_SIZE}")

    whole_batches, (inputs, labels) = make_data()
    for strategy in args.strategies:
        plain_loop = importlib.import_module(f"train_{strategy}").plain_loop
        loop = functools.partial(plain_loop, loss_fn=cross_entropy, lr=LR)
        if strategy == "pipeline":  # every rank gets whole batches
            loop = functools.partial(loop, schedule=args.schedule)
            batches = whole_batches
        else:  # every rank gets its own slice of each batch
            batches = [(x[rank::world_size], y[rank::world_size]) for x, y in whole_batches]

        outputs = train(loop, batches, in_stages=strategy == "pipeline")(inputs).detach()
        loss = cross_entropy(outputs, labels)
        top1 = (outputs.argmax(1) == labels).float().mean()
        kept = bytes_kept(loop, batches)
        sent = bytes_sent(loop, batches)
        if rank == 0:
            print(
                f"{strategy:8}  validation loss {loss:.4f}  top-1 {top1:.2%}  "
                f"kept {kept / 1e3:5.0f} kB  sent {sent / 1e3:5.1f} kB a step"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
