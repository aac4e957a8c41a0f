"""Validation, --evaluate and what is logged."""

from unittest import mock

import pytest
import torch
import user_job
from jobs import EVERY, TABLE, USER
from ranks import run_main
from torch import nn

from fourways.models.loss import Loss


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


def test_tensorboard(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train("ddp", 2, "run", *TABLE, "--tensorboard")
    logged = EventAccumulator(str(run.out / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in logged] == pytest.approx([line["loss"] for line in run.steps])


def largest_validated(strategy, *flags):
    rows, scores = [0], Loss.scores

    def noting(loss, outputs, targets):
        rows.append(0 if torch.is_grad_enabled() else len(targets))
        return scores(loss, outputs, targets)

    mock.patch.object(Loss, "scores", noting).start()
    run_main(strategy, *flags)
    return max(rows)


@EVERY
def test_validation_honours_micro_batches(ranks, tmp_path, strategy):
    assert ranks(1)(largest_validated, strategy, *TABLE, "--micro-batches", 4, "--out", tmp_path) == [6]
