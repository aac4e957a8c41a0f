"""What each fast path buys: the step without it, over the step with it.

python -m bench.fast_paths {dgc,oss,pipeline} [--link 100mbit]
"""

import argparse
import pickle
from unittest import mock

import torch
import torch.distributed as dist

import train_dgc
import train_oss
import train_pipeline
from bench import data_parallel, harness, pipeline


def patched(step, owner, name, value):
    def run():
        with mock.patch.object(owner, name, value):
            step()

    return run


def resnet_step(device, cls, **options):
    model, optimizer = data_parallel.ours(harness.build("resnet18", device), cls, **options)
    return data_parallel.stepper(model, optimizer, *harness.batch(32, 32, device, dist.get_rank())), optimizer


def dgc(device):
    def step():
        return resnet_step(device, train_dgc.DGCOptimizer, compress_ratio=0.01)[0]

    def top_k(rows, k):
        return rows.topk(k, sorted=False).indices

    with mock.patch.object(train_dgc, "MESSAGE_ENTRIES", 1 << 60):
        one_message = step()
    one_level = patched(step(), train_dgc, "_top_k", top_k)
    return {"ours": step(), "one level of selection": one_level, "one message": one_message}


def oss(device):
    (ours, _), (collectives, optimizer) = (resnet_step(device, train_oss.ShardedOptimizer) for _ in range(2))
    optimizer._use_sends = False
    return {"ours": ours, "the backend's collectives": collectives}


def post_header_only(link, i):
    """Without a thread, the tensors can be asked for only when the stage needs them."""
    header = torch.empty(train_pipeline.HEADER_BYTES, dtype=torch.uint8)
    (work,) = link.post(dist.irecv, [header], link.network.cpu_group, link.source, i)

    def receive():
        work.wait()
        layouts = pickle.loads(header.numpy().data)
        values = train_pipeline._map(
            lambda it: torch.empty(it.shape, dtype=it.dtype).requires_grad_(it.requires_grad),
            layouts,
            train_pipeline.Layout,
        )
        buffers = [tensor.detach() for tensor in train_pipeline._tensors(values)]
        return values, link.post(dist.irecv, buffers, link.group, link.source, i)

    link.arriving[i] = receive


def staged(device):
    inputs, targets = torch.randint(256, (2, 16, 128), device=device)
    model = pipeline.gpt.gpt(4, 256, 256, 128)
    model[-1].weight = torch.nn.Parameter(model[-1].weight.detach().clone())
    pipe = train_pipeline.Pipeline(model, inputs, schedule="zero-bubble", balance=[5, 5], device=device)
    step = pipeline.optimize(pipe.parameters(), lambda: pipe.train_step(inputs, targets, pipeline.loss_fn))
    return {"ours": step, "no thread": patched(step, train_pipeline._Link, "post_receive", post_header_only)}


if __name__ == "__main__":
    races = {"dgc": dgc, "oss": oss, "pipeline": staged}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", choices=races)
    args, device = harness.start("bench.fast_paths", parser, rounds=21)
    harness.show(harness.race(races[args.race](device), args.rounds, device), "ours", "ours")
    dist.destroy_process_group()
