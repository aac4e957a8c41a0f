"""The job on which lossy methods are compared: a byte-level GPT of 0.44M weights learns Python's library."""

import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist

from bench import harness
from fourways import flags
from fourways.data import text
from fourways.models import gpt

LENGTH = 64  # bytes a sample
BATCH_SIZE = 16
STEPS = 2000
LR = 6e-3  # dense training's best of 3e-3, 6e-3 and 1e-2
ADAMW = {"betas": (0.9, 0.99), "weight_decay": 0.01, "fused": True}
CLIP = 1.0
DENSE_LOSS = 1.624  # with these settings and seed 0, on the library of Python 3.11
SCORED = 2048  # validation samples


def load_text(path=None):
    """The training and validation sets, as the scripts divide them: nothing that is scored is trained on."""
    if path is None:
        path = text.cache_folder() / "library.txt"
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text.write_text(path, "".join(file.read_text() for file in files))
    parser, _ = flags.make_parser("ddp", None)
    args = flags.parse(parser, ["--dataset", "text", "--data-dir", str(path), "--seq-length", str(LENGTH)])
    sets = text.load(args, earlier={}, continues=False)
    return sets.train, sets.validation


def build(seed, device):
    torch.manual_seed(seed)
    return gpt.gpt(2, 128, 256, LENGTH).to(device)


def batches(train, steps, seed, device):
    """This rank's slice of each batch."""
    order = torch.Generator().manual_seed(seed)
    numbers = torch.cat(
        [torch.randperm(len(train), generator=order) for _ in range(steps * BATCH_SIZE // len(train) + 1)]
    )
    for batch in numbers[: steps * BATCH_SIZE].split(BATCH_SIZE):
        own = batch.tensor_split(dist.get_world_size())[dist.get_rank()]
        yield [tensor.to(device) for tensor in train.load_batch(own, None)]


def schedule(optimizer, steps):
    """A tenth of warm-up, and then a straight line to zero."""
    warmup = steps // 10
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (steps - step) / (steps - warmup))
    )


@torch.no_grad()
def validation_loss(model, validation, device):
    numbers = torch.linspace(0, len(validation) - 1, SCORED).long()
    total = torch.zeros((), device=device)
    for batch in numbers.tensor_split(dist.get_world_size())[dist.get_rank()].split(64):
        inputs, targets = (tensor.to(device) for tensor in validation.load_batch(batch, None))
        total += harness.loss_fn(model(inputs), targets) * len(batch)
    dist.all_reduce(total)
    return total.item() / SCORED
