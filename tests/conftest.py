import functools
import os
import shutil
import signal

import jobs
import pytest
import standin
import torch
from machines import Cluster
from ranks import Ranks

# Under nohup the ranks would inherit this signal ignored.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
# The cores are shared with the ranks, so a second thread would only spin.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# With more ranks than cores, gloo's threads preempt the thread whose lock they need, and then spin.
# This policy has no preemption on waking, and the ranks inherit it.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Tokens go to a folder of the tests' own. Downloaded models stay where they are."""
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", f"{usual}/huggingface")
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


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


@pytest.fixture
def cluster(tmp_path):
    made = Cluster(tmp_path)
    yield made
    for process in *made.jobs, made.hub:
        process.terminate()
        process.communicate(timeout=40)


def pytest_runtest_teardown():
    while jobs.STARTED:
        jobs.STARTED.pop().terminate()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA card")
    if item.get_closest_marker("standin"):
        if not shutil.which("g++"):
            pytest.skip("the stand-in accelerator needs g++")
        standin.build()
