"""Which errors are a user's mistake, to be shown as one line, and which keep their traceback."""

import pytest
from jobs import TABLE, USER
from ranks import run_main

import common


def kind_of_error(strategy, *flags):
    with pytest.raises(ValueError) as caught:
        run_main(strategy, *flags)
    return type(caught.value).__name__


@pytest.mark.parametrize(("strategy", "flags", "kind"), [
    ("ddp", ["--batch-size", 0], "UserError"),
    ("pipeline", ["--balance", "1,99"], "UserError"),
    ("ddp", ["--model", f"{USER}:buggy"], "ValueError"),
    ("ddp", ["--loss", f"{USER}:buggy"], "ValueError"),
    ("ddp", ["--dataset", f"{USER}:buggy"], "ValueError"),
])  # fmt: skip
def test_a_bug_in_the_users_code_is_not_taken_for_a_bad_flag(ranks, tmp_path, strategy, flags, kind):
    assert ranks(1)(kind_of_error, strategy, *TABLE, *flags, "--out", tmp_path) == [kind]
    assert common.is_explained(common.UserError()) and not common.is_explained(ValueError())
