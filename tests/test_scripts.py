"""The scripts on a user's model and data: recipes, validation, flags and results."""

import json
import math
import re
import shlex
from argparse import Namespace
from unittest import mock

import pytest
import torch
import user_job
from jobs import ROOT, STRATEGIES, TABLE, TINY, USER, assert_same
from ranks import refusal, run_main
from torch import nn

import common

EVERY = pytest.mark.parametrize("strategy", STRATEGIES)


def plain_loop(rule, options, epochs=2):
    """The job of TABLE with clipping, warm-up and no decay on norms, with no code of the scripts."""
    torch.manual_seed(common.derive_seed(0, "model"))
    model, (inputs, labels) = user_job.mlp(7), user_job.table()[0].tensors
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == big], "weight_decay": 0.05 * big}
        for big in (True, False)
    ]
    optimizer, losses = rule(groups, **options), []
    for epoch in range(epochs):
        order = torch.randperm(
            110, generator=torch.Generator().manual_seed(common.derive_seed(0, "order", epoch))
        )
        for step, indices in enumerate(order.split(22), 5 * epoch):
            for group in optimizer.param_groups:
                factor = (step + 1) / 5 if step < 5 else (1 + math.cos(math.pi * (step - 5) / 5)) / 2
                group["lr"] = options["lr"] * factor
            optimizer.zero_grad()
            losses.append(nn.functional.cross_entropy(model(inputs[indices]), labels[indices]))
            losses[-1].backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.3) > 0.3
            optimizer.step()
    return model, [loss.item() for loss in losses]


@pytest.mark.parametrize(("strategy", "size", "own"), [
    ("ddp", 1, []), ("ddp", 3, []), ("ddp", 3, ["--stock"]), ("oss", 3, []), ("pipeline", 3, []),
    ("pipeline", 3, ["--schedule", "zero-bubble", "--recompute", "except-last"]),
    ("pipeline", 4, ["--stages", 2]), ("pipeline", 3, ["--stages", 1]),
])  # fmt: skip
@pytest.mark.parametrize(("name", "options"), [
    ("sgd", {"lr": 0.1, "momentum": 0.9}), ("adam", {"lr": 0.01}), ("adamw", {"lr": 0.01}),
    ("rmsprop", {"lr": 0.001, "momentum": 0.9}),
])  # fmt: skip
def test_model_equals_a_plain_loop(train, strategy, size, own, name, options):
    recipe = ["--clip-grad", 0.3, "--weight-decay", 0.05, "--no-decay-norm", "--warmup-epochs", 1]
    run = train(
        strategy,
        size,
        "run",
        *TABLE,
        *recipe,
        "--micro-batches",
        3,
        "--optimizer",
        name,
        "--lr",
        options["lr"],
        *own,
    )
    model, losses = plain_loop(common.OPTIMIZERS[name], options)
    assert_same(run.weights, model.state_dict(), 1e-5)
    assert [line["loss"] for line in run.steps] == pytest.approx(losses, abs=1e-5)
    assert run.result["train_loss"] == pytest.approx(sum(losses[5:]) / 5, abs=1e-5)


@EVERY
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_rescoring_model_pt_gives_the_logged_scores(train, strategy, size):
    # The last batch has one sample, so some ranks get none.
    own = ["--stages", 2] if (strategy, size) == ("pipeline", 4) else []
    run = train(strategy, size, "run", *TABLE, "--model", f"{USER}:stateful", "--batch-size", 20, *own)
    model, (inputs, labels) = user_job.stateful(7).eval(), user_job.table()[1].tensors
    for name, top1 in (
        ("best.pt", max(v["validation"]["top1"] for v in run.validations)),
        ("model.pt", run.result["validation"]["top1"]),
    ):
        model.load_state_dict(torch.load(run.out / name, weights_only=True))
        assert top1 == pytest.approx(100 * (model(inputs).argmax(1) == labels).sum().item() / 101)
    top5 = (model(inputs).argsort(1, descending=True)[:, :5] == labels[:, None]).sum().item()
    loss = nn.functional.cross_entropy(model(inputs), labels).item()
    assert run.result["validation"] == pytest.approx(
        {"top1": top1, "top5": 100 * top5 / 101, "loss": loss, "samples": 101}
    )


@EVERY
def test_evaluate_scores_and_overwrites_nothing(train, strategy):
    run = train("ddp", 1, "run", *TABLE)
    scored = train(strategy, 2, "scored", *TABLE, "--evaluate", "--init-from", run.out / "model.pt")
    assert scored.result["validation"] == pytest.approx(run.result["validation"])
    again = train(strategy, 2, "run", *TABLE, "--evaluate", "--resume")
    assert again.result == run.result and again.steps == run.steps
    assert f"top-1 {run.result['validation']['top1']:.2f}%" in again.printed


def test_dgc_at_ratio_one_is_ddp_and_a_short_run_says_so(train):
    dense = train("dgc", 3, "dense", *TABLE, "--compress-ratio", 1, "--micro-batches", 2)
    assert_same(dense.weights, train("ddp", 1, "ddp", *TABLE).weights, 1e-5)
    short = train("dgc", 2, "short", *TABLE, "--max-steps", 2, "--selection", "sampled", "--half-values")
    assert short.result["ended_in_warmup"] and not dense.result["ended_in_warmup"]
    assert "--compress-warmup-epochs 0" in short.printed


@EVERY
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_precision_follows_fp32(train, strategy, precision):
    flags = [*TABLE, *(["--compress-ratio", 1] if strategy == "dgc" else [])]
    half, full = (
        train(strategy, 2, "half", *flags, "--precision", precision),
        train(strategy, 2, "full", *flags),
    )
    assert_same(half.weights, full.weights, 0.01)
    assert not torch.equal(half.weights["head.weight"], full.weights["head.weight"])


@EVERY
def test_fp16_overflow_lowers_the_scale_and_training_goes_on(train, strategy):
    run = train(
        strategy, 3, "run", *TABLE, "--precision", "fp16", "--loss", f"{USER}:overflowing", "--lr", 0.005
    )
    assert run.steps[0]["skipped"] and not run.steps[-1]["skipped"]
    assert run.steps[-1]["loss_scale"] == 2**16 / 2 ** sum(line["skipped"] for line in run.steps)
    assert all(value.isfinite().all() for value in run.weights.values())


@EVERY
@pytest.mark.parametrize("epochs", [1, 20])
def test_a_loss_that_stays_not_finite_stops_the_run(ranks, tmp_path, strategy, epochs):
    flags = [*TABLE, "--loss", f"{USER}:never_finite", "--epochs", epochs, "--out", tmp_path]
    assert all(
        f"not finite for {min(30, 5 * epochs)} steps" in why for why in ranks(2)(refusal, strategy, *flags)
    )


def test_images_and_labels_pair_across_three_stages(train):
    job = ["--dataset", f"{USER}:painted", "--model", f"{USER}:reader", "--batch-size", 12]
    run = train("pipeline", 3, "run", *job, "--num-workers", 2, "--epochs", 2, "--device", "cpu")
    assert {line["top1"] for line in run.steps} == {100} == {run.result["validation"]["top1"]}


def test_no_validation_set_regression_and_a_late_layer(train):
    run = train("oss", 2, "alone", *TABLE, "--dataset", f"{USER}:table_alone", "--model", f"{USER}:late")
    assert run.result["validation"] is None and "no validation set" in run.printed
    run = train("pipeline", 2, "fit", *TABLE, "--dataset", f"{USER}:regression", "--loss", f"{USER}:squared")
    assert run.result["validation"]["top1"] is None and len(run.weights["head.bias"]) == 2


def test_fine_tuning_replaces_the_head_alone(train, ranks, tmp_path):
    first = train("ddp", 1, "first", *TINY, "--max-steps", 2)
    flags = [*TINY, "--init-from", first.out / "model.pt", "--lr", 0, "--max-steps", 1]
    for strategy in "oss", "pipeline":
        tuned = train(strategy, 2, strategy, *flags, "--num-classes", 2)
        assert "new head for 2 classes replaces 12.weight, 12.bias" in tuned.printed
        assert torch.equal(tuned.weights["10.weight"], first.weights["10.weight"])
    why = ranks(2)(refusal, "ddp", *flags, "--model", "resnet20", "--out", tmp_path / "other")
    assert "--init-from" in why[1] and "another model" in why[1]


def test_auxiliary_outputs_train(train):
    flags = [*TINY, "--model", "googlenet", "--image-size", 32, "--dataset-size", 8, "--batch-size", 8]
    flags += ["--epochs", 1]
    run = train("pipeline", 2, "run", *flags, "--micro-batches", 2, "--weight-decay", 0, "--balance", "30,34")
    assert run.steps[0]["loss"] == pytest.approx(1.6 * math.log(10), rel=0.05)
    assert run.weights["aux1.conv.bn.bias"].any()


def test_tensorboard(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train("ddp", 2, "run", *TABLE, "--tensorboard")
    logged = EventAccumulator(str(run.out / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in logged] == pytest.approx([line["loss"] for line in run.steps])


def test_tensorboard_missing(monkeypatch):
    monkeypatch.setattr(common.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ValueError, match="pip install tensorboard"):
        common.parse(common.make_parser("", "")[0], ["--tensorboard"])


@pytest.mark.parametrize(("strategy", "flags", "reason"), [
    ("ddp", ["--batch-size", 0], "--batch-size"),
    ("ddp", ["--lr", "nan"], "--lr"),
    ("ddp", ["--batch-size", 500], "exceeds the 96 training samples"),
    ("ddp", ["--batch-size", 1], "cannot feed 2 ranks"),
    ("ddp", ["--image-size", 100000], "at most 4096"),
    ("ddp", ["--model", "resnet19"], "resnet18"),
    ("ddp", ["--model", "alexnet"], "--image-size 224"),
    ("ddp", ["--model", "amoebanet-d:4,16"], "L of 3"),
    ("ddp", ["--model", "gone.py:make"], "no such file"),
    ("ddp", ["--model", f"{USER}:gone"], "no function called 'gone'"),
    ("ddp", ["--dataset", "imagenet"], "--dataset imagenet is unknown"),
    ("ddp", ["--optimizer", "adam", "--nesterov"], "--nesterov"),
    ("ddp", ["--evaluate"], "--init-from"),
    ("ddp", ["--schedule", "gpipe"], "unrecognized"),
    ("dgc", ["--optimizer", "adam"], "SGD only"),
    ("pipeline", ["--balance", "1,2"], "add up to 13"),
    ("pipeline", ["--stages", 3], "must divide 2"),
])  # fmt: skip
def test_bad_flags_are_named_and_leave_nothing(ranks, tmp_path, strategy, flags, reason):
    for why in ranks(2)(refusal, strategy, *TINY, *flags, "--out", tmp_path / "run"):
        assert reason in why and "\n" not in why
    assert not (tmp_path / "run").exists()


def test_a_file_that_is_no_state_dict_is_named(ranks, tmp_path):
    torch.save(user_job.mlp(2), tmp_path / "pickled.pt")
    for name, reason in ("pickled.pt", "not a state_dict"), ("gone.pt", "No such file"):
        (why,) = ranks(1)(refusal, "ddp", *TINY, "--init-from", tmp_path / name, "--out", tmp_path)
        assert name in why and reason in why


def test_more_ranks_than_cards(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert common.choose_device(Namespace(device="auto", backend="auto")) == (torch.device("cpu"), "gloo")
    with pytest.raises(ValueError, match="4 ranks and 2 GPUs; start fewer"):
        common.choose_device(Namespace(device="cuda", backend="auto"))


def test_step_schedule():
    args = Namespace(lr=1, epochs=4, warmup_epochs=1, lr_schedule="step", lr_milestones=[2, 3.5])
    rates = [common.learning_rate(args, step, 2) for step in range(8)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 0.1, 0.1, 0.1, 0.01])


def test_max_steps_keeps_the_schedule(train):
    short, whole = train("ddp", 1, "short", *TABLE, "--max-steps", 7), train("ddp", 1, "whole", *TABLE)
    assert [(line["lr"], line["loss"]) for line in short.steps] == [
        (line["lr"], line["loss"]) for line in whole.steps[:7]
    ]


def test_synthetic_data_tells_a_good_run_from_a_bad_one(train):
    flags = ["--image-size", 12, "--epochs", 1, "--device", "cpu"]
    good, bad = train("ddp", 2, "good", *flags), train("ddp", 2, "bad", *flags, "--lr", 1e-4)
    assert bad.result["validation"]["top1"] + 20 < good.result["validation"]["top1"] < 95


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
