import functools

import jobs
import pytest
import torch
from ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    """ranks(3)(function, *args) runs the function on three ranks, and returns their results."""
    groups = {}

    def get(size, backend="gloo"):
        if (size, backend) not in groups or not groups[size, backend].processes:
            groups[size, backend] = Ranks(size, backend)
        return groups[size, backend]

    yield get
    for group in groups.values():
        group.close()


@pytest.fixture
def train(ranks, tmp_path):
    """train("oss", 2, "name", *flags) runs a script into tmp_path/name."""
    return functools.partial(jobs.train, ranks, tmp_path)


def pytest_runtest_teardown():
    while jobs.STARTED:
        jobs.STARTED.pop().terminate()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA card")
