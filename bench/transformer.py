"""ZeRO-1 on a GPT of 16M parameters, with 4 x 128 tokens a rank.

python -m bench.transformer masters --link 250mbit    bf16 weights, against FSDP2 and DeepSpeed if installed
python -m bench.transformer muon --link 250mbit       whole tensors, against ZeroRedundancyOptimizer

A CPU without bf16 instructions needs many seconds for a step. Give it a small `--length`.
"""

import argparse
import importlib.util
import os

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from bench import data_parallel, harness
from bench.harness import stepper
from fourways.models import gpt
from train_oss import ShardedOptimizer

ADAMW = {"lr": 1e-4, "fused": True}
ROWS, LENGTH = 4, 128


def masters(model, data):
    model.bfloat16()
    optimizer = ShardedOptimizer(model, torch.optim.AdamW, master_weights=True, **ADAMW)
    return stepper(model, optimizer, *data)


def fsdp2(model, data):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh(data[0].device.type, (dist.get_world_size(),))
    for part in *model[1:-1], model:  # the embedding and its tied head stay with the root
        fully_shard(
            part, mesh=mesh, reshard_after_forward=False, mp_policy=MixedPrecisionPolicy(torch.bfloat16)
        )
    return stepper(model, torch.optim.AdamW(model.parameters(), **ADAMW), *data)


def deepspeed(model, data, overlap=False, bucket=5e8):
    if data[0].is_cpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    zero = {
        "stage": 1,
        "overlap_comm": overlap,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
    }
    config = {"train_micro_batch_size_per_gpu": ROWS, "bf16": {"enabled": True}, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step():
        engine.backward(harness.loss_fn(engine(data[0]), data[1]))
        engine.step()

    return step


class MuonAndAdamW(torch.optim.Optimizer):
    """Muon steps the blocks' matrices. AdamW steps the embeddings and the norms."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "muon": False})

    def step(self, closure=None):
        for group in self.param_groups:
            if params := [param for param in group["params"] if param.grad is not None]:
                rule = (torch.optim.Muon if group["muon"] else torch.optim.AdamW)(params, lr=group["lr"])
                rule.state = self.state
                rule.step()


def groups(model):
    matrices = [param for param in model[1:-1].parameters() if param.dim() == 2]
    others = [param for param in model.parameters() if param not in set(matrices)]
    return [{"params": others}, {"params": matrices, "muon": True}]  # in the order of forward


def muon(model, data):
    return stepper(model, ShardedOptimizer(groups(model), MuonAndAdamW, lr=1e-3), *data)


def torch_zero(model, data, megabytes):
    optimizer = ZeroRedundancyOptimizer(groups(model), MuonAndAdamW, parameters_as_bucket_view=True, lr=1e-3)
    return stepper(data_parallel.wrap(model, megabytes), optimizer, *data)


RACES = {
    "masters": {"ours": masters, "FSDP2": fsdp2},
    "muon": {
        "ours": muon,
        "ZeroRedundancyOptimizer, 4 MB buckets": lambda model, data: torch_zero(model, data, 4),
        "ZeroRedundancyOptimizer, 1 MB buckets": lambda model, data: torch_zero(model, data, 1),
    },
}
if importlib.util.find_spec("deepspeed"):
    RACES["masters"]["DeepSpeed"] = deepspeed
    RACES["masters"]["DeepSpeed, small buckets"] = lambda model, data: deepspeed(model, data, True, 2e6)


def step_of(make, device, length):
    torch.manual_seed(0)
    return make(gpt.gpt(5, 512, 256, LENGTH).to(device), torch.randint(256, (2, ROWS, length), device=device))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", choices=RACES)
    parser.add_argument("--length", type=int, default=LENGTH, help="of each of a rank's 4 sequences")
    args, device = harness.start("bench.transformer", parser, rounds=10)
    steps = {name: step_of(make, device, args.length) for name, make in RACES[args.race].items()}
    sent = {}
    for name, step in steps.items():
        before = harness.bytes_on_link()
        step()
        dist.barrier()
        sent[name] = f"{(harness.bytes_on_link() - before) / 1e6:.1f} MB on the link"
    harness.show(harness.race(steps, args.rounds, device, timed=1), "ours", "ours", sent)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
