"""The scripts train a user's model as a one-process loop would."""

import math

import pytest
import torch
import user_job
from jobs import NOISY, TABLE, TINY, USER, assert_same
from ranks import refusal
from references import dgc_weights, one_batch_epochs
from torch import nn, optim

from fourways.seeds import derive_seed

RULES = {"sgd": optim.SGD, "adam": optim.Adam, "adamw": optim.AdamW, "rmsprop": optim.RMSprop}


def one_process(rule, options, epochs=2):
    """The job of TABLE with clipping, warm-up and no decay on norms, with no code of the scripts."""
    torch.manual_seed(derive_seed(0, "model"))
    model, (inputs, labels) = user_job.mlp(7), user_job.table()[0].tensors
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == big], "weight_decay": 0.05 * big}
        for big in (True, False)
    ]
    optimizer, losses = rule(groups, **options), []
    for epoch in range(epochs):
        order = torch.randperm(110, generator=torch.Generator().manual_seed(derive_seed(0, "order", epoch)))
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


OPTIONS = {
    "sgd": {"lr": 0.1, "momentum": 0.9},
    "adam": {"lr": 0.01},
    "adamw": {"lr": 0.01},
    "rmsprop": {"lr": 0.001, "momentum": 0.9},
}
SHAPES = [
    ("ddp", 1, []), ("ddp", 3, ["--stock"]), ("pipeline", 4, ["--stages", 2]),
    ("pipeline", 3, ["--stages", 1]),
    ("pipeline", 3, ["--schedule", "zero-bubble", "--recompute", "except-last"]),
]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "strategy", "size", "own"),
    [(name, strategy, 3, []) for name in OPTIONS for strategy in ("ddp", "oss", "pipeline")]
    + [("sgd", *shape) for shape in SHAPES],
)
def test_model_equals_a_plain_loop(train, strategy, size, own, name):
    options = OPTIONS[name]
    recipe = ["--clip-grad", 0.3, "--weight-decay", 0.05, "--no-decay-norm", "--warmup-epochs", 1]
    recipe += ["--micro-batches", 3, "--optimizer", name, "--lr", options["lr"]]
    run = train(strategy, size, "run", *TABLE, *recipe, *own)
    model, losses = one_process(RULES[name], options)
    assert_same(run.weights, model.state_dict(), 1e-5)
    assert [line["loss"] for line in run.steps] == pytest.approx(losses, abs=1e-5)
    assert run.result["train_loss"] == pytest.approx(sum(losses[5:]) / 5, abs=1e-5)


def test_dgc_at_ratio_one_is_ddp_and_a_short_run_says_so(train):
    dense = train("dgc", 3, "dense", *TABLE, "--compress-ratio", 1, "--micro-batches", 2)
    assert_same(dense.weights, train("ddp", 1, "ddp", *TABLE).weights, 1e-5)
    short = train(
        "dgc", 2, "short", *NOISY, "--max-steps", 2, "--selection", "sampled", "--compress-warmup-epochs", 1
    )
    assert short.result["ended_in_warmup"] and not dense.result["ended_in_warmup"]
    assert "--compress-warmup-epochs 0" in short.printed


@pytest.mark.parametrize(("flags", "options"), [
    (["--clip-grad", 0.02], {"clip": 0.02 * math.sqrt(3)}), (["--momentum-masking"], {"masking": True}),
    (["--half-values"], {"half": True, "four_bits": False}),
    (["--compress-warmup-epochs", 6], {"warmup": 6}),
    (["--dense-below", 0, "--value-bits", 32], {"dense_below": 0, "four_bits": False}),
])  # fmt: skip
def test_dgcs_flags_reach_its_equations(train, flags, options):
    job = ["--dataset", f"{USER}:doubles", "--model", f"{USER}:double_mlp", "--device", "cpu"]
    job += ["--dataset-size", 24, "--batch-size", 24, "--epochs", 8, "--lr-schedule", "constant"]
    run = train("dgc", 3, "run", *job, "--save-every", 0, "--compress-ratio", 0.1, *flags)
    torch.manual_seed(derive_seed(0, "model"))
    model = user_job.double_mlp(7)
    batches = one_batch_epochs(user_job.doubles(), 24, 8)
    options = {"ratio": 0.1, "masking": False, "dense_below": 2000, "four_bits": True} | options
    assert_same(run.weights, dgc_weights(model, batches, 3, [0.05] * 8, 5e-4, **options), 1e-7)


def test_images_and_labels_pair_across_three_stages(train):
    job = ["--dataset", f"{USER}:painted", "--model", f"{USER}:reader", "--batch-size", 12]
    run = train("pipeline", 3, "run", *job, "--num-workers", 2, "--epochs", 2, "--device", "cpu")
    assert {line["top1"] for line in run.steps} == {100} == {run.result["validation"]["top1"]}


def test_no_validation_set_regression_and_a_late_layer(train):
    run = train("oss", 2, "alone", *TABLE, "--dataset", f"{USER}:table_alone", "--model", f"{USER}:late")
    assert run.result["validation"] is None and "no validation set" in run.printed
    torch.manual_seed(derive_seed(0, "model"))
    assert not torch.equal(run.weights["late.weight"], user_job.late(7).late.weight)
    alone = train("ddp", 1, "ddp", *TABLE, "--dataset", f"{USER}:table_alone", "--model", f"{USER}:late")
    assert_same(run.weights, alone.weights, 1e-5)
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


def test_synthetic_data_tells_a_good_run_from_a_bad_one(train):
    flags = ["--image-size", 12, "--epochs", 1, "--device", "cpu"]
    good, bad = train("ddp", 2, "good", *flags), train("ddp", 2, "bad", *flags, "--lr", 1e-4)
    assert bad.result["validation"]["top1"] + 20 < good.result["validation"]["top1"] < 95


@pytest.mark.parametrize(
    ("strategy", "model"), [("ddp", "convnet"), ("ddp", "resnet20"), ("pipeline", "amoebanet-d:3,16")]
)
def test_the_seed_reaches_the_weights_on_the_users_own_data(train, strategy, model):
    flags = [
        "--dataset",
        f"{USER}:pictures",
        "--model",
        model,
        "--batch-size",
        4,
        "--max-steps",
        1,
        "--lr",
        0,
    ]
    kernels = []
    for name, seed in ("first", 0), ("again", 0), ("other", 1):
        weights = train(
            strategy, 1, name, *flags, "--micro-batches", 1, "--seed", seed, "--device", "cpu"
        ).weights
        kernels.append(next(value for value in weights.values() if value.dim() == 4))
    assert torch.equal(kernels[0], kernels[1]) and not torch.equal(kernels[0], kernels[2])
