"""Classes that moved to support/ keep the methods that they had in common.py."""

import math
from unittest import mock

import pytest

import common


def test_a_tally_gives_its_means():
    means = common.Tally(6.0, 3.0, 1.0, 2.0, 4.0, 4.0, 2.0, 2.0).means()
    assert (means["loss"], means["top1"], means["perplexity"]) == pytest.approx((2.0, 25.0, math.e))


def test_a_meter_flushes_and_a_clock_reads_a_devices_events():
    meter = mock.Mock()
    common.Meter.flush(meter)
    assert [name for name, *_ in meter.method_calls] == ["record", "post", "record"]

    event = mock.Mock(**{"elapsed_time.return_value": 250.0})  # milliseconds
    with mock.patch.object(common.Clock, "now", return_value=event):
        assert common.Clock(mock.Mock(type="cuda")).lap() == (0.25, [])
