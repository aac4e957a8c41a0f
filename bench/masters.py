"""ZeRO-1 with bf16 weights and fp32 masters: a GPT of 16M parameters, AdamW, 4 x 128 tokens a rank.

python -m bench.masters speed --link 500mbit     against FSDP2 and, if it is installed, DeepSpeed
python -m bench.masters memory --ranks 4 --only ours
"""

import argparse
import importlib.util
import os

import torch
import torch.distributed as dist
from torch import nn

import common
from bench import harness
from support.job import memory
from support.models import gpt
from train_oss import ShardedOptimizer

ADAMW = {"lr": 1e-4, "fused": True}
ROWS, LENGTH = 4, 128


def loss_of(model, tokens):
    return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())


def stepper(model, optimizer, tokens):
    def step():
        (optimizer or model).zero_grad()
        loss_of(model, tokens).backward()
        if optimizer:
            optimizer.step()

    step.drain = getattr(optimizer, "wait", lambda: None)
    step.held = lambda: [*model.parameters(), *common.Trainee(model, optimizer, *[None] * 4).state()]
    return step


def ours(model, tokens):
    model.bfloat16()
    optimizer = ShardedOptimizer(model, torch.optim.AdamW, master_weights=True, free_gradients=True, **ADAMW)
    optimizer.overlap_forward(model)
    return stepper(model, optimizer, tokens)


def fsdp2(model, tokens):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh(tokens.device.type, (dist.get_world_size(),))
    for part in *model[1:-1], model:  # the embedding and its tied head stay with the root
        fully_shard(
            part, mesh=mesh, reshard_after_forward=False, mp_policy=MixedPrecisionPolicy(torch.bfloat16)
        )
    return stepper(model, torch.optim.AdamW(model.parameters(), **ADAMW), tokens)


def deepspeed(model, tokens, overlap=False, bucket=5e8):
    if tokens.is_cpu:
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
        engine.backward(loss_of(engine, tokens))
        engine.step()

    return step


CONTENDERS = {
    "floor": lambda model, tokens: stepper(model.bfloat16(), None, tokens),
    "ours": ours,
    "FSDP2": fsdp2,
}
if importlib.util.find_spec("deepspeed"):
    CONTENDERS["DeepSpeed"] = deepspeed
    CONTENDERS["DeepSpeed-small-buckets"] = lambda model, tokens: deepspeed(model, tokens, True, 2e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--only", choices=CONTENDERS, default="ours", help="whose memory")
    args, device = harness.start("bench.masters", parser, rounds=10)
    tokens = torch.randint(256, (ROWS, LENGTH + 1), device=device)

    def make(name):
        torch.manual_seed(0)
        return CONTENDERS[name](gpt.gpt(5, 512, 256, LENGTH).to(device), tokens)

    if args.what == "speed":
        steps, sent = {name: make(name) for name in CONTENDERS}, {}
        for name, step in steps.items():
            before = harness.bytes_on_link()
            step()
            getattr(step, "drain", lambda: None)()
            dist.barrier()
            sent[name] = f"{(harness.bytes_on_link() - before) / 1e6:.1f} MB on the link"
        harness.show(harness.race(steps, args.rounds, device), "floor", "ours", sent)
    else:
        importlib.import_module("deepspeed" if "DeepSpeed" in args.only else "torch.distributed.fsdp")
        bare, step = common.peak_memory(device), make(args.only)
        for _ in range(3):
            step()
        figures = [common.peak_memory(device) - bare, 0]
        if args.only == "ours" and device.type == "cpu":
            tokens.resize_(1, 2)  # so that activations are nothing
            with memory.Tensors(step.held()) as counter:
                step()
            figures[1] = counter.peak / sum(
                param.numel() for param in gpt.gpt(5, 512, 256, LENGTH, True).parameters()
            )
        getattr(step, "drain", lambda: None)()
        dist.all_reduce(worst := torch.tensor(figures, device=device), dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            each = f"; without activations, {worst[1]:.2f} bytes a parameter" if worst[1] else ""
            print(f"{args.only}, {args.ranks} ranks: {worst[0] / 1e6:.0f} MB above the interpreter{each}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
