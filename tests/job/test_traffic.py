"""The spans in which the network was sending."""

import socket
import sys
import time

import pytest

from fourways.job import traffic


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_counter_sees_what_a_socket_sends():
    with socket.socket(type=socket.SOCK_DGRAM) as own:
        own.bind(("127.0.0.1", 0))
        before = traffic.bytes_sent()
        own.sendto(bytes(30_000), own.getsockname())
    assert traffic.bytes_sent() - before >= 30_000


def test_busy_intervals_join_into_spans(monkeypatch):
    readings = iter([0, 10, 10_000, 20_000, 20_010, 30_000])
    watcher = traffic.Traffic()
    monkeypatch.setattr(traffic, "bytes_sent", lambda: next(readings, None) or 0)
    waits = iter([False] * 5 + [True])
    monkeypatch.setattr(watcher.done, "wait", lambda _: next(waits))
    monkeypatch.setattr(time, "perf_counter", iter(range(6)).__next__)
    watcher.run()
    monkeypatch.undo()
    assert watcher.spans == {1: 3, 4: 5}
