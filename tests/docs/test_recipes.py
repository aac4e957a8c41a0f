"""The commands in docs/recipes.md.

No recipe can run whole here, so each runs twice: its whole schedule on a tiny model, and two steps
of its own model on tiny images.
"""

import json
import math
import re
import shlex
from unittest import mock

import pytest
import torch
import user_job
from jobs import ROOT, STRATEGIES, USER, assert_same, read_run
from ranks import run_main
from references import dense_weights, dgc_weights, one_batch_epochs

from fourways.checkpoints.checkpoints import Checkpoints
from fourways.seeds import derive_seed


def recipes():
    text = (ROOT / "docs" / "recipes.md").read_text().replace("\\\n", " ").partition("## Recipes")[2]
    found = re.findall(r"^torchrun \S+ train_(\w+)\.py (.*)", text, re.M)
    assert len(found) == text.count("torchrun")
    return [(strategy, shlex.split(flags.replace("docs/", f"'{ROOT}'/docs/"))) for strategy, flags in found]


def said(flags):
    """The flags as a dict of text, read without the product's parser."""
    values = [True if following.startswith("--") else following for following in [*flags[1:], "--"]]
    return {flag: value for flag, value in zip(flags, values, strict=True) if flag.startswith("--")}


EVERY_RECIPE = pytest.mark.parametrize(
    ("strategy", "flags"),
    recipes(),
    ids=[f"{strategy}-{said(flags)['--model'].rpartition('/')[2]}" for strategy, flags in recipes()],
)
DEFAULTS = {"--optimizer": "sgd", "--lr": 0.05, "--momentum": 0.9, "--weight-decay": 5e-4}
DEFAULTS |= {"--lr-schedule": "cosine", "--warmup-epochs": 0}


def promised_rates(recipe):
    """From torch's own schedulers, at one step an epoch."""
    lr, epochs, warmup = float(recipe["--lr"]), int(recipe["--epochs"]), int(recipe["--warmup-epochs"])
    optimizer, schedulers = torch.optim.SGD([torch.zeros(1)], lr), torch.optim.lr_scheduler
    if recipe["--lr-schedule"] == "cosine":
        scheduler = schedulers.CosineAnnealingLR(optimizer, epochs - warmup)
    elif recipe["--lr-schedule"] == "step":
        milestones = [int(epoch) - warmup for epoch in recipe["--lr-milestones"].split(",")]
        scheduler = schedulers.MultiStepLR(optimizer, milestones)
    else:
        scheduler = schedulers.ConstantLR(optimizer, 1.0)
    rates = [lr * step / warmup for step in range(1, warmup + 1)]
    while len(rates) < epochs:
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return rates


def promised_weights(strategy, recipe, rates):
    torch.manual_seed(derive_seed(0, "model"))
    model = user_job.double_mlp(int(recipe.get("--num-classes", 7)))
    batches = one_batch_epochs(user_job.doubles(), int(recipe["--batch-size"]), len(rates))
    decay = float(recipe["--weight-decay"])
    if strategy == "dgc":
        return dgc_weights(model, batches, 2, rates, decay, ratio=0.001, warmup=4, dense_below=0)
    groups = [
        {"params": [param], "weight_decay": 0 if "--no-decay-norm" in recipe and param.dim() < 2 else decay}
        for param in model.parameters()
    ]
    momentum = float(recipe["--momentum"])
    rule, options = {
        "sgd": (torch.optim.SGD, {"momentum": momentum, "nesterov": "--nesterov" in recipe}),
        "adam": (torch.optim.Adam, {"betas": (momentum, 0.999)}),
        "rmsprop": (torch.optim.RMSprop, {"momentum": momentum}),
    }[recipe["--optimizer"]]
    return dense_weights(model, batches, rule(groups, **options), rates)


def test_every_strategy_has_a_recipe():
    assert {strategy for strategy, _ in recipes()} == set(STRATEGIES)


@EVERY_RECIPE
def test_a_recipes_whole_schedule_equals_one_process(train, strategy, flags):
    recipe, flags = DEFAULTS | said(flags), list(flags)
    if "--image-size" in flags:  # a table has none
        place = flags.index("--image-size")
        del flags[place : place + 2]
    flags += ["--dataset", f"{USER}:doubles", "--model", f"{USER}:double_mlp"]
    flags += [
        "--dataset-size",
        recipe["--batch-size"],
        "--save-every",
        0,
        "--data-dir",
        "data",
        "--device",
        "cpu",
    ]
    run = train(strategy, 2, "run", *flags)
    rates = promised_rates(recipe)
    assert [line["lr"] for line in run.steps] == pytest.approx(rates)
    assert_same(run.weights, promised_weights(strategy, recipe, rates), 1e-7)


def run_unsaved(strategy, *flags):
    """VGG's files would be gigabytes."""
    with mock.patch.object(Checkpoints, "save_weights"), mock.patch.object(Checkpoints, "save"):
        run_main(strategy, *flags)


@EVERY_RECIPE
def test_a_recipes_own_model_trains(ranks, tmp_path, strategy, flags):
    model = said(flags)["--model"]
    small = ["--dataset", "synthetic", "--dataset-size", 16, "--image-size", 32, "--batch-size", 8]
    small += ["--max-steps", 2, "--data-dir", "data", "--device", "cpu", "--threads", 1]
    small += ["--model", "amoebanet-d:3,16", "--micro-batches", 2] if "amoebanet" in model else []
    small += ["--compress-warmup-epochs", 0] if "vgg" in model else []
    size = 1 if "vgg" in model else 2  # each of its ranks takes 3 GB
    ranks(size)(run_unsaved, strategy, *flags, *small, "--out", tmp_path)
    if size == 1:
        ranks(size).close()
    result = json.loads((tmp_path / "result.json").read_text())
    recipe, run = DEFAULTS | said(flags), read_run(tmp_path, weights=False)
    assert run.steps[0]["lr"] == pytest.approx(
        float(recipe["--lr"]) / max(1, 2 * int(recipe["--warmup-epochs"]))
    )
    assert result["steps"] == 2 and math.isfinite(result["train_loss"])
