"""What DGC selects and sends, and what it keeps."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from train_dgc import DGCOptimizer, select_exact, select_sampled


def conservation(half, selection):
    torch.manual_seed(dist.get_rank())
    weights = [nn.Parameter(torch.zeros(50, 61, dtype=torch.float64)) for _ in range(2)]
    optimizer = DGCOptimizer(weights, lr=1.0, compress_ratio=0.01, half_values=half, selection=selection)
    total = torch.zeros(2, 50, 61, dtype=torch.float64)
    for step in range(8):
        grads = torch.randn_like(total) * (1e6 if step == 3 else 1)  # beyond float16's range
        total += grads
        optimizer.zero_grad()
        (torch.stack(weights) * grads).sum().backward()
        optimizer.step()
    unsent = torch.stack([optimizer.state[weight]["residual"] for weight in weights])
    assert unsent.count_nonzero() > 0.9 * unsent.numel() and weights[0].count_nonzero() > 30
    dist.all_reduce(sent := total - unsent)
    torch.testing.assert_close(-torch.stack(weights), sent / dist.get_world_size(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("selection", ["exact", "sampled"])
def test_sent_plus_residual_is_the_summed_gradient(ranks, size, half, selection):
    ranks(size)(conservation, half, selection)


def same_index(half):
    weight, bias = nn.Parameter(torch.zeros(30, 100)), nn.Parameter(torch.zeros(10))
    optimizer = DGCOptimizer([weight, bias], lr=1.0, compress_ratio=0.001, half_values=half)
    size = dist.get_world_size()
    (weight[4, 7] * (dist.get_rank() + 1) + bias.sum()).backward()
    optimizer.step()
    assert weight[4, 7].item() == pytest.approx(-(size + 1) / 2) and weight.count_nonzero() == 1
    facts = 3 + size  # an overflow, who used each of two tensors, and each rank's fingerprint
    sparse, dense = 3 * (6 if half else 8) * (size - 1), (10 + facts) * 4 * 2 * (size - 1) / size
    assert optimizer.bytes_sent == pytest.approx(sparse + dense)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("half", [False, True])
def test_repeated_indices_add_and_traffic_is_counted(ranks, size, half):
    ranks(size)(same_index, half)


@pytest.mark.parametrize("seed", range(20))
def test_selection(seed):
    torch.manual_seed(seed)
    rows = torch.randn(3, 64 * int(torch.randint(50, 450, ()))) ** 3
    rows = rows.double() if seed % 3 == 0 else rows
    rows[1, :40] *= 1000  # the largest share a block
    k = int(torch.randint(1, 120, ()))
    expected = rows.abs().sort(descending=True).indices[:, :k]
    assert torch.equal(select_exact(rows, k).sort().values, expected.sort().values)
    for row, best in zip(rows, expected, strict=True):
        found = select_sampled(row, k, 0.01, seed)
        assert len(found) and set(found.tolist()) == set(best[: len(found)].tolist())
