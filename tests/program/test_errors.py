"""Which errors are a user's mistake, to be shown as one line, and which keep their traceback."""

import pytest
from jobs import EVERY, TABLE, USER
from ranks import run_main

import common


def kind_of_error(strategy, *flags):
    with pytest.raises(ValueError) as caught:
        run_main(strategy, *flags)
    return type(caught.value).__name__


@pytest.mark.parametrize(
    ("strategy", "flags"), [("ddp", ["--batch-size", 0]), ("pipeline", ["--balance", "1,99"])]
)
def test_a_bad_flag_is_one_line(ranks, tmp_path, strategy, flags):
    assert ranks(1)(kind_of_error, strategy, *TABLE, *flags, "--out", tmp_path) == ["UserError"]
    assert common.is_explained(common.UserError()) and not common.is_explained(ValueError())


@EVERY
@pytest.mark.parametrize(
    ("flag", "function"),
    [("--model", "buggy"), ("--model", "buggy_forward"), ("--loss", "buggy"), ("--dataset", "buggy")],
)
def test_a_bug_in_the_users_code_keeps_its_traceback(ranks, tmp_path, strategy, flag, function):
    flags = [*TABLE, flag, f"{USER}:{function}", "--out", tmp_path]
    assert ranks(1)(kind_of_error, strategy, *flags) == ["ValueError"]
