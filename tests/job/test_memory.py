"""The count of live tensors on a CPU."""

import torch

from fourways.job import memory


def test_tensors_are_counted_once_and_while_they_live():
    flat = torch.zeros(1000)
    piece = torch.empty(0).set_(flat.untyped_storage()[400:800])
    with memory.Tensors([piece]) as counter:
        assert counter.live == 400
        flat[:10].add_(1)
        assert counter.live == 4000
        (flat * 2).view(10, 100).sum()
    assert (counter.live, counter.peak) == (4000, 8004)
