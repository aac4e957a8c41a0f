"""What data parallel alone does. tests/optimizers/ has what it shares with ZeRO-1 and DGC."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from data_parallel import loss_of, our_step, pair
from torch import nn

import train_ddp
from bench import host
from train_ddp import AllReduceOptimizer


def bare_zero_misses_clipping():
    model, optimizer, _, _ = pair(AllReduceOptimizer)
    if dist.get_rank() == 0:
        loss_of(model, 0, 0).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    with pytest.raises(RuntimeError, match="max_grad_norm="):
        our_step(model, optimizer, 1)


def test_a_rank_that_misses_stock_clipping_is_an_error(ranks):
    ranks(2)(bare_zero_misses_clipping)


def all_reduces_of_mixed_dtypes():
    model = host.gpt()
    for layer in model.modules():
        layer.to(torch.bfloat16) if isinstance(layer, nn.Linear) else None
    optimizer = train_ddp.AllReduceOptimizer(model, torch.optim.SGD)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        sum(param.sum() for param in model.parameters()).backward()
    optimizer.close()
    return all_reduce.call_count


def test_buckets_do_not_multiply_with_the_dtypes(ranks):
    """Vectors and matrices of two dtypes make four buckets. The step's own message is the fifth."""
    assert ranks(1)(all_reduces_of_mixed_dtypes) == [5]
