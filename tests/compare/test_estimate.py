"""Estimated step times, against a simulation that sends every message over its link."""

import itertools

import pytest
from jobs import STRATEGIES

from fourways.compare import estimate
from train_pipeline import SCHEDULES

MODEL_ERROR = 0.2  # the share by which an estimate may miss the simulation
COMPUTE, WEIGHTS, BIASES, RATIO = 0.3, 8e6, 1e3, 0.001  # seconds, bytes, bytes, a share
ACTIVATIONS, STAGES, MICRO_BATCHES = 2e6, 2, 4  # bytes that cross the cut in a step, each way
BUCKETS = 50
UPDATE = 0.15 * COMPUTE  # the optimizer's step, of data parallel and ZeRO-1
PASSES = COMPUTE - UPDATE
RATES = [1e5, 1e6, 1e7, 3e7, 1e8, 1e9]  # bytes a second


class Link:
    """It sends one message at a time, in order."""

    def __init__(self, rate):
        self.rate, self.free, self.sent = rate, 0.0, 0.0

    def send(self, ready, size):
        self.free = max(self.free, ready) + size / self.rate
        self.sent += size
        return self.free

    def go_round(self, ready, size, ranks):
        """A ring's reduce-scatter or all-gather: each part is passed on until all have seen it."""
        for _ in range(ranks - 1):
            ready = self.send(ready, size / ranks)
        return ready

    def all_reduce(self, ready, size, ranks):
        return self.go_round(self.go_round(ready, size, ranks), size, ranks)


def bucket_ends():
    """When backward, which is twice as long as forward, finishes each bucket."""
    return [PASSES / 3 * (1 + 2 * (bucket + 1) / BUCKETS) for bucket in range(BUCKETS)]


def ddp(link, ranks):
    return UPDATE + max(link.all_reduce(ready, WEIGHTS / BUCKETS, ranks) for ready in bucket_ends())


def oss(link, ranks):
    """The next forward starts once the weights have gone round."""
    stepped = UPDATE + max(link.go_round(ready, WEIGHTS / BUCKETS, ranks) for ready in bucket_ends())
    return link.go_round(stepped, WEIGHTS, ranks)


def dgc(link, ranks):
    entries = WEIGHTS / 4 * RATIO  # each is a float32 and an int32
    return link.all_reduce(link.go_round(COMPUTE, 8 * entries * ranks, ranks), BIASES, ranks)


def pipeline(schedule, rate, ranks):
    forward = COMPUTE / 3 / (MICRO_BATCHES + STAGES - 1)
    links = {(stage, kind): Link(rate) for stage in range(STAGES) for kind in "FB"}
    programs = [list(SCHEDULES[schedule](stage, STAGES, MICRO_BATCHES)) for stage in range(STAGES)]
    clocks, arrivals = [0.0] * STAGES, {}
    while any(programs):
        for stage in (stage for stage in range(STAGES) if programs[stage]):
            kind, number = programs[stage][0]
            way = 1 if kind == "F" else -1
            if 0 <= stage - way < STAGES and (stage, kind, number) not in arrivals:
                continue
            start = max(clocks[stage], arrivals.get((stage, kind, number), 0))
            clocks[stage] = start + forward * (1 if kind == "F" else 2)
            if 0 <= stage + way < STAGES:
                arrival = links[stage, kind].send(clocks[stage], ACTIVATIONS / MICRO_BATCHES)
                arrivals[stage + way, kind, number] = arrival
            del programs[stage][0]
    averaged = links[0, "F"].all_reduce(max(clocks), WEIGHTS / STAGES, ranks // STAGES)
    return averaged, links[0, "F"].sent


def simulate(name, ranks, rate):
    """The seconds of a step, and the bytes that a rank sends in it."""
    if name in SCHEDULES:
        return pipeline(name, rate, ranks)
    link = Link(rate)
    return {"ddp": ddp, "oss": oss, "dgc": dgc}[name](link, ranks), link.sent


def estimated(name, ranks, rate):
    """From the result of a simulated run on two ranks with no limit."""
    seconds, sent = simulate(name, 2, float("inf"))
    strategy = "pipeline" if name in SCHEDULES else name
    args = {"compress_ratio": RATIO, "half_values": False, "schedule": name}
    args["micro_batches"] = MICRO_BATCHES if strategy == "pipeline" else 1
    result = {"strategy": strategy, "args": args, "world_size": 2, "balance": [1] * STAGES}
    result |= {"step_seconds": seconds, "bytes_sent_per_step": sent, "weight_bytes": WEIGHTS}
    return estimate.step_seconds(result, ranks, 8 * rate)


EVERY_KIND = pytest.mark.parametrize("name", ["ddp", "oss", "dgc", "gpipe", "1f1b"])


@EVERY_KIND
def test_an_estimate_is_near_the_simulation(name):
    for ranks, rate in itertools.product([2, 8, 64], RATES):
        seconds, _ = simulate(name, ranks, rate)
        assert estimated(name, ranks, rate) == pytest.approx(seconds, rel=MODEL_ERROR), (ranks, rate)


@EVERY_KIND
def test_no_estimate_beats_its_link_or_gains_from_a_slower_one(name):
    for ranks in 2, 8, 64:
        times = [estimated(name, ranks, rate) for rate in RATES]
        assert all(slower >= faster - 1e-12 for slower, faster in itertools.pairwise(times))
        for rate, seconds in zip(RATES, times, strict=True):
            _, sent = simulate(name, ranks, rate)
            assert seconds >= 0.999 * sent / rate


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_traffic_grows_with_the_ranks_as_estimated(train, strategy):
    """On a link so slow that nothing else counts, an estimate is the bytes over the rate."""
    flags = ["--dataset", "fake", "--image-size", 8, "--max-steps", 1, "--save-every", 0, "--device", "cpu"]
    flags += {"dgc": ["--compress-warmup-epochs", 0], "pipeline": ["--stages", 2, "--balance", "4,9"]}.get(
        strategy, []
    )
    two, *more = (train(strategy, n, str(n), *flags, "--batch-size", 4 * n).result for n in (2, 4, 8))
    for result in more:
        seconds = estimate.step_seconds(two, result["world_size"], 8 / estimate.EFFICIENCY)
        assert seconds == pytest.approx(result["bytes_sent_per_step"], rel=0.05)
