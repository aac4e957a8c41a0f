"""The commands in docs/recipes.md."""

import json
import math
import re
import shlex
from unittest import mock

import pytest
from jobs import ROOT, STRATEGIES
from ranks import run_main


def recipes():
    text = (ROOT / "docs" / "recipes.md").read_text().replace("\\\n", " ")
    return re.findall(
        r"^torchrun \S+ train_(\w+)\.py (--dataset [^\n]*--epochs [^\n]*)",
        text.partition("## Recipes")[2],
        re.M,
    )


def run_unsaved(strategy, *flags):
    """VGG's files would be gigabytes."""
    with mock.patch("common.Job.save_weights"), mock.patch("support.checkpoints.Checkpoints.save"):
        run_main(strategy, *flags)


def test_the_recipes_are_found():
    assert {strategy for strategy, _ in recipes()} == set(STRATEGIES)


@pytest.mark.parametrize(("strategy", "flags"), recipes())
def test_each_documented_recipe_runs(ranks, tmp_path, strategy, flags):
    small = ["--dataset", "synthetic", "--dataset-size", 16, "--image-size", 32, "--batch-size", 8]
    small += ["--max-steps", 2, "--micro-batches", 2, "--device", "cpu", "--threads", 1, "--out", tmp_path]
    small += ["--model", "amoebanet-d:3,16"] if "amoebanet" in flags else []
    small += ["--compress-warmup-epochs", 0] if "vgg" in flags else []
    ranks(2)(run_unsaved, strategy, *shlex.split(flags.replace("docs/", f"'{ROOT}'/docs/")), *small)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["steps"] == 2 and math.isfinite(result["train_loss"])
