"""Where a step's time is reported to go."""

import re

import pytest
from jobs import TABLE, USER


@pytest.mark.parametrize("strategy", ["ddp", "oss", "dgc"])
def test_planted_delays_show_in_the_right_place(train, strategy):
    """Sleeps give lower bounds, so a slow machine cannot fail this."""
    split = train(strategy, 2, "data", *TABLE, "--dataset", f"{USER}:slow_data", "--epochs", 1).result[
        "by_rank"
    ]
    assert min(split["data_seconds"]) > 0.055 > max(split["compute_seconds"])
    split = train(strategy, 2, "rank", *TABLE, "--loss", f"{USER}:slow_on_rank_1", "--epochs", 1).result[
        "by_rank"
    ]
    assert split["compute_seconds"][1] > 0.1 and split["wait_seconds"][0] > 0.06 > split["compute_seconds"][0]


def test_the_pipeline_reports_its_stages(train):
    run = train("pipeline", 2, "run", *TABLE, "--loss", f"{USER}:slow_on_rank_1", "--max-steps", 3)
    assert len(re.findall(r"stage \d: layers \d to \d, [\d,]+ parameters, [\d.]+ ms", run.printed)) == 2
    idle = run.result["by_rank"]["idle_share"]
    assert idle[0] > 0.7 and idle[1] < 0.3
