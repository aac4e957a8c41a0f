"""What DGC selects and sends, and what it keeps."""

import pytest
import torch
import torch.distributed as dist
from dgc_equations import in_four_bits
from torch import nn

from train_dgc import DGCOptimizer, Format, decode, encode, select_exact, select_sampled


def conservation(bits, selection):
    torch.manual_seed(dist.get_rank())
    weights = [nn.Parameter(torch.zeros(50, 61, dtype=torch.float64)) for _ in range(2)]
    optimizer = DGCOptimizer(weights, lr=1.0, compress_ratio=0.01, value_bits=bits, selection=selection)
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
@pytest.mark.parametrize("bits", [4, 16, 32])
@pytest.mark.parametrize("selection", ["exact", "sampled"])
def test_sent_plus_residual_is_the_summed_gradient(ranks, size, bits, selection):
    ranks(size)(conservation, bits, selection)


def same_index(bits):
    weight, bias = nn.Parameter(torch.zeros(30, 100)), nn.Parameter(torch.zeros(10))
    optimizer = DGCOptimizer([weight, bias], lr=1.0, compress_ratio=0.001, value_bits=bits)
    size = dist.get_world_size()
    (7 * weight[4, 7] * (dist.get_rank() + 1) + bias.sum()).backward()
    optimizer.step()
    assert weight[4, 7].item() == pytest.approx(-7 * (size + 1) / 2) and weight.count_nonzero() == 1
    facts = 3 + size  # an overflow, who used each of two tensors, and each rank's fingerprint
    message = 3 * 2 + {4: 2, 16: 3 * 2, 32: 3 * 4}[bits]  # three words, and the floats
    sparse, dense = message * (size - 1), (10 + facts) * 4 * 2 * (size - 1) / size
    assert optimizer.bytes_sent == pytest.approx(sparse + dense)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("bits", [4, 16, 32])
def test_repeated_indices_add_and_traffic_is_counted(ranks, size, bits):
    ranks(size)(same_index, bits)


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


@pytest.mark.parametrize("seed", range(60))
def test_a_message_decodes_to_its_indices_and_their_rounded_values(seed):
    torch.manual_seed(seed)
    size = [1, 4096, 4097, 50_000, 3_000_000][seed % 5]
    found = size if seed % 7 == 0 and size < 10**6 else int(torch.randint(1, min(size, 300) + 1, ()))
    missing = [0, 0, 5, 40_000][seed % 4]  # as after a sampled selection
    dtype = torch.float64 if seed % 3 == 0 else torch.float32
    indices = torch.randperm(size)[:found]
    values = torch.randn(found, dtype=dtype) ** 3 * 10.0 ** int(torch.randint(-20, 20, ())) * (seed % 11 > 0)
    in_order = torch.cat([values[indices.argsort()], values.new_zeros(missing)])
    expected = {4: in_four_bits(in_order), 16: in_order.clamp(-65504, 65504).half().to(dtype), 32: in_order}
    for bits, rounded in expected.items():
        form = Format(size, found + missing, bits, dtype)
        payload = encode(indices, values, form)
        their_indices, their_values = decode(payload, form)
        assert their_indices[:found].tolist() == sorted(indices.tolist()) and their_indices.max() < size
        assert torch.equal(their_values, rounded)
        assert len(payload) == len(encode(indices[:1], values[:1], form))


def test_an_entry_takes_about_16_bits_and_an_index_may_exceed_32():
    size = 2**33
    form = Format(size, size // 200, 4, torch.float32)
    indices = torch.empty(form.entries, dtype=torch.int64, device="meta")  # which could not be read
    assert 16 < 8 * len(encode(indices, indices.float(), form)) / form.entries < 17.5
    form = form._replace(entries=1)
    assert decode(encode(torch.tensor([size - 1]), torch.ones(1), form), form)[0].item() == size - 1


def rounded_step():
    torch.manual_seed(0)
    grads = torch.randn(dist.get_world_size(), 9000, dtype=torch.float64)
    weight = nn.Parameter(torch.zeros(90, 100, dtype=torch.float64))
    optimizer = DGCOptimizer([weight], lr=1.0, compress_ratio=0.01)
    (weight.flatten() @ grads[dist.get_rank()]).backward()
    optimizer.step()
    sent = torch.zeros_like(grads)
    for grad, row in zip(grads, sent, strict=True):
        top = grad.abs().topk(90).indices.sort().values
        row[top] = in_four_bits(grad[top])
    torch.testing.assert_close(-weight.flatten(), sent.mean(0))
    torch.testing.assert_close(optimizer.state[weight]["residual"].flatten(), (grads - sent)[dist.get_rank()])


def test_by_default_values_have_four_bits_and_the_residual_keeps_the_rest(ranks):
    ranks(3)(rounded_step)
