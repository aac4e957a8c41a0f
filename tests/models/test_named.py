"""The named models have their published sizes."""

import pytest

from fourways.models import named
from fourways.models.amoebanet import amoebanet_d


def count(model):
    return sum(param.numel() for param in model.parameters())


@pytest.mark.parametrize(("depth", "width", "classes", "expected"), [
    (3, 16, 10, 100_886), (6, 64, 10, 2_686_346), (18, 208, 1000, 81_505_540),
    (18, 256, 1000, 122_470_120), (72, 512, 1000, 1_844_858_344),
])  # fmt: skip
def test_amoebanet_counts(depth, width, classes, expected):
    model = amoebanet_d(depth, width, classes)
    assert (count(model), len(model)) == (expected, depth + 6)


def test_cifar_resnet_counts():
    assert [count(named.cifar_resnet(depth, 10)) for depth in (20, 110)] == [269_722, 1_727_962]
