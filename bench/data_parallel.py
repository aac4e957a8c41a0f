"""Our optimizers against the libraries': ResNet-18, 32 pixels, 32 images a rank.

python -m bench.data_parallel {ddp,oss,dgc} [--link 1gbit]
python -m bench.data_parallel plain          each class against its `plain_loop`
python -m bench.data_parallel oss-paths      ZeRO-1 against itself, with a fast path off
python -m bench.data_parallel dgc-paths      the same for DGC
"""

import argparse
import inspect
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import train_ddp
import train_dgc
import train_oss
from bench import harness
from bench.harness import stepper
from train_ddp import AllReduceOptimizer
from train_dgc import DGCOptimizer
from train_oss import ShardedOptimizer

ADAM = {"lr": 1e-3, "fused": True}
SGD = {"lr": 0.01, "momentum": 0.9, "fused": True}


def wrap(model, megabytes, **options):
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    quiet = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(
        model, gradient_as_bucket_view=True, bucket_cap_mb=megabytes, **quiet, **options
    )


def ours(model, cls, **options):
    rule, settings = (torch.optim.SGD, SGD) if cls is DGCOptimizer else (torch.optim.Adam, ADAM)
    return model, cls(model.parameters(), rule, **settings, **options)


def torch_ddp(model, megabytes):
    return wrap(model, megabytes), torch.optim.Adam(model.parameters(), **ADAM)


def torch_zero(model, megabytes=4, views=True):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.Adam, parameters_as_bucket_view=views, **ADAM
    )
    return wrap(model, megabytes), optimizer


def fairscale(model, sharded_ddp=False):
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS

    optimizer = OSS(model.parameters(), torch.optim.Adam, **ADAM)
    if sharded_ddp:
        return ShardedDataParallel(model, optimizer, broadcast_buffers=False, reduce_buffer_size=0), optimizer
    return wrap(model, 4), optimizer


def fsdp2(model, reshard=False):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for part in [*(child for child in model.children() if isinstance(child, torch.nn.Sequential)), model]:
        fully_shard(part, mesh=mesh, reshard_after_forward=reshard)
    return model, torch.optim.Adam(model.parameters(), **ADAM)


def hooked(model, hook, megabytes=4):
    wrapped = wrap(model, megabytes)
    if hook == "fp16":
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=1, start_powerSGD_iter=2)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return wrapped, torch.optim.SGD(model.parameters(), **SGD)


RACES = {
    "ddp": {
        "ours": partial(ours, cls=AllReduceOptimizer),
        **{f"torch DDP, {size} MB buckets": partial(torch_ddp, megabytes=size) for size in (1, 4, 25)},
    },
    "oss": {
        "ours": partial(ours, cls=ShardedOptimizer),
        "ZeroRedundancyOptimizer, 4 MB buckets": torch_zero,
        "ZeroRedundancyOptimizer, 25 MB buckets": partial(torch_zero, megabytes=25),
        "fairscale OSS": fairscale,
        "fairscale ShardedDDP": partial(fairscale, sharded_ddp=True),
        "FSDP2": fsdp2,
    },
    "dgc": {
        "one rank's whole step": lambda model: (model, torch.optim.SGD(model.parameters(), **SGD)),
        "ours": partial(ours, cls=DGCOptimizer, compress_ratio=0.001),
        "ours, at the class's default ratio": partial(ours, cls=DGCOptimizer),
        # In one bucket: with several, its chained collectives can deadlock gloo.
        "PowerSGD, rank 1": partial(hooked, hook="powersgd", megabytes=100),
    },
}


def race_plain_loops(args, data, device):
    """Each script's class against its `plain_loop`, with momentum SGD."""
    for script, cls in (
        (train_ddp, AllReduceOptimizer),
        (train_oss, ShardedOptimizer),
        (train_dgc, DGCOptimizer),
    ):
        bare, plain, tuned = (harness.build(args.model, device) for _ in range(3))
        paper = {"compress_ratio": 0.001, "momentum_masking": True, "dense_below": 0, "value_bits": 32}
        optimizer = cls(tuned, torch.optim.SGD, **SGD, **paper if cls is DGCOptimizer else {})
        steps = {"floor": stepper(bare, None, *data), cls.__name__: stepper(tuned, optimizer, *data)}
        steps["plain_loop"] = harness.stepwise(
            script.plain_loop, plain, data, torch.nn.functional.cross_entropy, lr=0.01
        )
        harness.show(harness.race(steps, args.rounds, device), "floor", cls.__name__)


def step_of(args, data, device, cls, **options):
    model, optimizer = ours(harness.build(args.model, device), cls, **options)
    return stepper(model, optimizer, *data), optimizer


def race_oss_paths(args, data, device):
    (sends, _), (collectives, optimizer) = (step_of(args, data, device, ShardedOptimizer) for _ in range(2))
    optimizer._use_sends = False
    steps = {"oss": sends, "the backend's collectives": collectives}
    harness.show(harness.race(steps, args.rounds, device), "oss", "oss")


def race_dgc_paths(args, data, device):
    def sparse_step():
        return step_of(args, data, device, DGCOptimizer, compress_ratio=0.01)[0]

    unfolded = mock.patch.object(train_dgc, "LINES", 1 << 60)
    steps = {"dgc": sparse_step(), "topk of whole tensors": unfolded(sparse_step())}
    with mock.patch.object(train_dgc, "BUCKET_ENTRIES", 1 << 60):
        steps["one message"] = sparse_step()
    harness.show(harness.race(steps, args.rounds, device), "dgc", "dgc")


def race_peers(args, data, device):
    contenders = {"floor": lambda model: (model, None)} | RACES[args.race]
    made = {name: make(harness.build(args.model, device)) for name, make in contenders.items()}
    times = harness.race({name: stepper(*pair, *data) for name, pair in made.items()}, args.rounds, device)
    dense = sum(p.nbytes for p in made["floor"][0].parameters()) * 2 * (1 - 1 / args.ranks)
    remarks = {
        name: f"{dense / optimizer.bytes_sent:.0f} times fewer bytes than DDP"
        for name, (_, optimizer) in made.items()
        if isinstance(optimizer, DGCOptimizer) and dense
    }
    harness.show(times, "floor", "ours", remarks)
    if args.race == "dgc":
        harness.show(times, "floor", "one rank's whole step")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    others = {"plain": race_plain_loops, "oss-paths": race_oss_paths, "dgc-paths": race_dgc_paths}
    parser.add_argument("race", choices=[*RACES, *others])
    parser.add_argument("--model", default="resnet18")
    args, device = harness.start("bench.data_parallel", parser)
    data = harness.batch(32, 32, device, dist.get_rank())
    others.get(args.race, race_peers)(args, data, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
