"""Where a step's time is reported to go."""

import pytest
from jobs import TABLE, USER


@pytest.mark.parametrize("strategy", ["ddp", "oss", "dgc"])
def test_planted_delays_show_in_the_right_place(train, strategy):
    """The three parts add up to the step, so a sleep that is counted in the wrong one misses its bound."""
    split = train(strategy, 2, "data", *TABLE, "--dataset", f"{USER}:slow_data", "--epochs", 1).result[
        "by_rank"
    ]
    assert min(split["data_seconds"]) > 0.055
    split = train(strategy, 2, "rank", *TABLE, "--loss", f"{USER}:slow_on_rank_1", "--epochs", 1).result[
        "by_rank"
    ]
    assert split["compute_seconds"][1] > 0.1 and split["wait_seconds"][0] > 0.06


def test_the_pipeline_reports_its_stages(train):
    run = train("pipeline", 2, "run", *TABLE, "--loss", f"{USER}:slow_on_rank_1", "--max-steps", 3)
    assert f"layers in each stage: {run.result['balance']}" in run.printed
    split = run.result["by_rank"]
    assert split["wait_seconds"][0] > 0.3 and split["compute_seconds"][1] > 0.4  # four micro-batches sleep


def test_the_steps_in_which_memory_is_counted_are_never_timed(train):
    short = train("ddp", 2, "short", *TABLE, "--max-steps", 2, "--skip-steps", 0).result
    assert short["step_seconds"] is None and short["bytes_sent_per_step"] and short["peak_tensor_bytes"]
    run = train("ddp", 2, "run", *TABLE, "--max-steps", 3, "--skip-steps", 0)
    assert run.result["step_seconds"] == run.steps[2]["seconds"]
