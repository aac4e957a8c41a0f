"""FILE.py:function, and what such a file can import."""

import sys

import pytest
from jobs import TABLE, Torchrun, read_run

JOB = """
from common import WIDTH

def bare():
    from neighbour.models import Linear
    return Linear(WIDTH, 9)

def named(outputs, hidden=3):
    import common
    return type(bare())(common.WIDTH, outputs)
"""


@pytest.fixture(params=["common.py", "common/__init__.py"])
def file(request, tmp_path):
    for name, text in (request.param, "WIDTH = 6"), ("neighbour/models.py", "from torch.nn import Linear"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "beside.py").write_text(JOB)
    return tmp_path / "beside.py"


def common_is_ours():
    return hasattr(sys.modules["common"], "open_job")


def test_a_job_file_gets_the_users_own_common_and_ours_comes_back(train, ranks, file):
    run = train("ddp", 2, "run", *TABLE, "--model", f"{file}:bare")
    assert run.weights["weight"].shape == (9, 6) and all(ranks(2)(common_is_ours))


def test_a_function_can_import_it_later_and_takes_the_number_of_classes(tmp_path, file):
    code, output = Torchrun(tmp_path, 1, "ddp", *TABLE, "--model", f"{file}:named", "--out", "run").wait()
    assert code == 0, output
    assert read_run(tmp_path / "run").weights["weight"].shape == (7, 6)
