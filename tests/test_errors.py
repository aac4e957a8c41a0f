"""Which errors are a user's mistake, to be shown as one line, and which keep their traceback."""

import gc
import os
from unittest import mock

import pytest
from jobs import EVERY, TABLE, USER, Torchrun
from ranks import run_main

from fourways.errors import UserError, is_explained


def kind_of_error(strategy, *flags):
    with pytest.raises(ValueError) as caught:
        run_main(strategy, *flags)
    return "one line" if is_explained(caught.value) else "traceback"


@pytest.mark.parametrize(
    ("strategy", "flags"), [("ddp", ["--batch-size", 0]), ("pipeline", ["--balance", "1,99"])]
)
def test_a_bad_flag_is_one_line(ranks, tmp_path, strategy, flags):
    assert ranks(1)(kind_of_error, strategy, *TABLE, *flags, "--out", tmp_path) == ["one line"]
    assert is_explained(UserError()) and not is_explained(ValueError())


@pytest.mark.parametrize(
    ("module", "file", "explained"),
    [
        ("__main__", "mine.py", False),
        ("train_mine", "train_mine.py", False),
        ("__main__", "train_oss.py", True),
    ],
)
def test_a_script_of_ones_own_keeps_its_traceback(module, file, explained):
    with pytest.raises(ValueError) as caught:
        exec(compile("int('one')", f"fourways/{file}", "exec"), {"__name__": module})
    assert is_explained(caught.value) == explained


@EVERY
@pytest.mark.parametrize(
    ("flag", "function"),
    [("--model", "buggy"), ("--model", "buggy_forward"), ("--loss", "buggy"), ("--dataset", "buggy")],
)
def test_a_bug_in_the_users_code_keeps_its_traceback(ranks, tmp_path, strategy, flag, function):
    flags = [*TABLE, flag, f"{USER}:{function}", "--out", tmp_path]
    assert ranks(1)(kind_of_error, strategy, *flags) == ["traceback"]


@pytest.mark.parametrize(("flag", "function", "line"), [
    ("--model", "buggy_forward", 'return int("one")'), ("--dataset", "missing_file", 'open("no such file")'),
])  # fmt: skip
def test_the_users_line_is_shown_under_torchrun(tmp_path, flag, function, line):
    """The pipeline runs the model while it is set up, and the data loads on one rank first."""
    code, output = Torchrun(tmp_path, 2, "pipeline", *TABLE, flag, f"{USER}:{function}").wait()
    assert code and line in output, output


def descriptors_after_each_run(strategy, out):
    counts = []
    gc.disable()
    for number in range(3):
        run_main(strategy, *TABLE, "--max-steps", 1, "--out", out / str(number))
        counts.append(len(os.listdir("/proc/self/fd")))
    gc.enable()
    return counts


@EVERY
def test_a_run_leaves_no_descriptor_open(ranks, tmp_path, strategy):
    for _, second, third in ranks(2)(descriptors_after_each_run, strategy, tmp_path):
        assert third == second


def with_an_old_driver(*flags):
    mock.patch("torch.cuda.device_count", return_value=8).start()
    mock.patch("fourways.job.launch.accelerator", return_value=None).start()
    return run_main("ddp", *flags)


def test_the_header_says_why_gpus_are_not_used_and_a_loss_of_0_is_shown(ranks, tmp_path):
    flags = [*TABLE, "--device", "auto", "--loss", f"{USER}:zero", "--out", tmp_path]
    (printed,) = ranks(1)(with_an_old_driver, *flags)
    assert "driver is too old" in printed and "train loss 0.0000" in printed
