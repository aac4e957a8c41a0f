"""The pipeline's pure functions: schedules, message plans and the partition."""

import itertools
import random
import re
from collections import deque

import pytest
from jobs import ROOT

from train_pipeline import SCHEDULES, forward_only, partition, plan


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("gpipe", ["F0 F1 F2 B0 B1 B2"] * 3),
        ("1f1b", ["F0 F1 F2 B0 B1 B2", "F0 F1 B0 F2 B1 B2", "F0 B0 F1 B1 F2 B2"]),
        ("zero-bubble", ["F0 F1 F2 B0 B1 B2", "F0 F1 B0 F2 B1 G0 B2 G1 G2", "F0 B0 F1 B1 F2 B2 G0 G1 G2"]),
        ("zero-bubble-h2", ["F0 F1 F2 B0 B1 B2", "F0 F1 F2 B0 B1 B2 G0 G1 G2", "F0 B0 F1 B1 F2 B2 G0 G1 G2"]),
    ],
)
def test_tables(name, rows):
    assert [" ".join(f"{k}{i}" for k, i in SCHEDULES[name](s, 3, 3)) for s in range(3)] == rows


def finishes(plans, blocking=False):
    """NCCL's rule: a rank has one queue, without tags, and its head ends only when matched.

    A computation needs its input to have arrived. With `blocking`, it needs an empty queue.
    """
    programs, queues = [deque(actions) for actions in plans], [deque() for _ in plans]
    arrived, computed, moved = set(), set(), True
    while moved:
        moved = False
        for rank, (program, queue) in enumerate(zip(programs, queues, strict=True)):
            if program and not (blocking and queue):
                verb, kind, i = program[0]
                step = 1 if kind == "F" else -1
                if verb != "compute":
                    assert verb == "receive" or (rank, kind, i) in computed
                    queue.append((verb, rank + (step if verb == "send" else -step), kind, i))
                    moved = program.popleft()
                elif kind == "G" or not 0 <= rank - step < len(plans) or (rank, kind, i) in arrived:
                    computed.add((rank, kind, i))
                    moved = program.popleft()
            if queue and queue[0][0] == "send":
                other = queues[peer := queue[0][1]]
                if other and other[0][:2] == ("receive", rank):
                    assert other[0][2:] == queue[0][2:], "a message lands in another's buffer"
                    arrived.add((peer, *other.popleft()[2:]))
                    moved = queue.popleft()
    return not any(programs) and not any(queues)


@pytest.mark.parametrize("schedule", [*SCHEDULES.values(), forward_only])
def test_no_deadlock_under_the_nccl_rule(schedule):
    for stages, count in itertools.product(range(1, 9), [*range(1, 10), 32]):
        assert finishes(plan(schedule, stages, count, False))
        assert finishes(plan(schedule, stages, count, False), blocking=True)  # a host waits for headers


def test_the_simulator_sees_that_gloos_plan_would_deadlock_nccl():
    assert not finishes(plan(SCHEDULES["1f1b"], 2, 4, True))


def test_the_manuals_own_schedule_is_planned_and_one_that_deadlocks_is_refused():
    (example,) = re.findall(r"^def pairs.*\n.*\n.*", (ROOT / "docs" / "pipeline.md").read_text(), re.M)
    exec(example, names := {})
    assert names["pairs"](0, 2, 3) == [("F", 0), ("F", 1), ("B", 0), ("B", 1), ("F", 2), ("B", 2)]
    assert finishes(plan(names["pairs"], 4, 5, False))
    with pytest.raises(ValueError, match="deadlocks"):
        plan(
            lambda stage, *rest: SCHEDULES["gpipe"](stage, *rest) if stage else names["pairs"](0, *rest),
            2,
            4,
            False,
        )


def test_under_gloo_receives_are_posted_before_the_computation_that_they_overlap():
    actions = plan(SCHEDULES["gpipe"], 2, 4, True)[1]
    assert all(actions.index(("receive", "F", i + 1)) < actions.index(("compute", "F", i)) for i in range(3))


@pytest.mark.parametrize("seed", range(30))
def test_partition_is_optimal(seed):
    chance = random.Random(seed)
    stages = chance.randint(1, 4)
    size = chance.randint(stages, 9)
    costs = [[chance.randint(0, 20) for _ in range(size)] for _ in range(stages)]

    def worst(cuts):
        return max(sum(row[a:b]) for row, (a, b) in zip(costs, itertools.pairwise(cuts), strict=True))

    balance = partition(costs)
    assert min(balance) > 0 and sum(balance) == size
    every = ([0, *inner, size] for inner in itertools.combinations(range(1, size), stages - 1))
    assert worst([0, *itertools.accumulate(balance)]) == min(map(worst, every))
