"""Estimated step times on other links."""

import pytest

from support import estimate


@pytest.mark.parametrize(("strategy", "sent", "expected"), [
    ("ddp", 8e6, 0.3 + 14 - 0.2), ("oss", 8e6, 14), ("dgc", 17e3, 0.3 + 7 * 0.016 + 1.75 * 0.001),
    ("pipeline", 1e6, 0.3 + 2 + 1.5 * 4),
])  # fmt: skip
def test_estimates_for_8_ranks_at_a_megabyte_a_second(strategy, sent, expected):
    args = {"micro_batches": 1, "compress_ratio": 0.001, "half_values": False, "schedule": "1f1b"}
    result = {"strategy": strategy, "args": args, "world_size": 2, "step_seconds": 0.3, "weight_bytes": 8e6}
    assert estimate.step_seconds(
        result | {"bytes_sent_per_step": sent, "balance": [1, 1]}, 8, 8e6
    ) == pytest.approx(expected)
