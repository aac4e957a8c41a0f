"""ZeRO-1 with an optimizer that needs whole tensors: Muon, with AdamW for the other weights, on the GPT.

python -m bench.muon [--link 250mbit]
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from bench import data_parallel, harness
from bench.masters import loss_of
from support.models import gpt
from train_oss import ShardedOptimizer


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


def ours(model):
    optimizer = ShardedOptimizer(groups(model), MuonAndAdamW, lr=1e-3, free_gradients=True)
    return model, optimizer


def torch_zero(model, megabytes):
    optimizer = ZeroRedundancyOptimizer(groups(model), MuonAndAdamW, parameters_as_bucket_view=True, lr=1e-3)
    return data_parallel.wrap(model, megabytes), optimizer


def stepper(model, optimizer, tokens):
    def step():
        optimizer.zero_grad()
        loss_of(model, tokens).backward()
        optimizer.step()

    return step


def main():
    args, device = harness.start("bench.muon", argparse.ArgumentParser(description=__doc__), rounds=5)
    contenders = {
        "ours": ours,
        "ZeroRedundancyOptimizer, 4 MB buckets": lambda model: torch_zero(model, 4),
        "the same, 1 MB buckets": lambda model: torch_zero(model, 1),
    }
    tokens = torch.randint(256, (4, 129), device=device)
    steps, remarks = {}, {}
    for name, make in contenders.items():
        steps[name] = stepper(*make(gpt.gpt(5, 512, 256, 128).to(device)), tokens)
        before = harness.bytes_on_link()
        steps[name]()
        dist.barrier()
        remarks[name] = f"{(harness.bytes_on_link() - before) / 1e6:.0f} MB on the link"
    harness.show(harness.race(steps, args.rounds, device, lead_in=0, timed=1), "ours", "ours", remarks)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
