"""A run that trained little or nothing is no success, and one that runs out of memory says what to do."""

import pytest
from jobs import TABLE, TINY, USER
from ranks import refusal

from fourways.job.progress import Progress


def test_a_run_that_skipped_most_of_its_steps_ends_with_an_error(ranks, tmp_path):
    for why in ranks(2)(refusal, "oss", *TINY, "--lr", 1e18, "--out", tmp_path):
        assert "in 11 of 12 steps" in why and "lower --lr" in why
    assert not (tmp_path / "result.json").exists()


def test_only_a_trial_may_end_while_the_loss_scale_is_still_falling():
    progress = Progress(last_step=3, scaling=True, loss_scale=65536.0)
    for _ in range(3):
        progress.advance(skipped=True)
    progress.require_mostly_trained(is_trial=True)
    with pytest.raises(ValueError, match="3 of 3 steps"):
        progress.require_mostly_trained(is_trial=False)


@pytest.mark.parametrize("flag", ["--model", "--loss"])
def test_a_lack_of_memory_points_to_the_plan(ranks, tmp_path, flag):
    (why,) = ranks(1)(refusal, "ddp", *TABLE, flag, f"{USER}:greedy", "--out", tmp_path)
    assert why.startswith("out of memory") and "--plan" in why
