"""A script's weights are a plain loop's, and the scores that it reports are those of what it saves."""

import json
from unittest import mock

import pytest
import torch
import true_jobs
from jobs import EVERY, HELPERS, Torchrun, assert_same
from ranks import refusal, run_main
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

from fourways.checkpoints.checkpoints import Checkpoints
from fourways.job.progress import Progress
from fourways.models.scores import merit

TWO = pytest.mark.parametrize("strategy", ["oss", "pipeline"])


def job(model, data, **functions):
    flags = ["--batch-size", 12, "--epochs", 3, "--lr", 0.1, "--lr-schedule", "constant", "--weight-decay", 0]
    for flag, name in {"model": model, "dataset": data, **functions}.items():
        flags += [f"--{flag}", f"{HELPERS}/true_jobs.py:{name}"]
    return [*flags, "--device", "cpu"]


def plainly_trained(model, data, collate=default_collate, loss=cross_entropy):
    batch = collate([data[number] for number in range(12)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for _ in range(3):
        optimizer.zero_grad()
        (model(**batch)["loss"] if isinstance(batch, dict) else loss(model(batch[0]), batch[1])).backward()
        optimizer.step()
    return model.state_dict()


@TWO
@pytest.mark.parametrize(("model", "collate"), [("pooling", "end_to_end"), ("plain", "by_frame")])
def test_frames_that_lie_end_to_end_go_with_their_own_micro_batch(train, strategy, model, collate):
    run = train(strategy, 3, "run", *job(model, "clips", collate=collate), "--micro-batches", 3)
    expected = plainly_trained(getattr(true_jobs, model)(), true_jobs.clips(), getattr(true_jobs, collate))
    assert_same(run.weights, expected, 1e-6)


def test_a_loss_on_packed_targets_must_give_its_count(ranks, tmp_path):
    flags = job("plain", "clips", collate="by_frame", loss="by_hand")
    assert "(mean, count)" in ranks(2)(refusal, "ddp", *flags, "--out", tmp_path)[0]


@TWO
def test_a_layer_that_was_left_in_eval_mode_stays_so(train, strategy):
    run = train(strategy, 2, "run", *job("fixed_statistics", "table"))
    assert_same(run.weights, plainly_trained(true_jobs.fixed_statistics(), true_jobs.table()[0]), 1e-6)


def test_a_model_that_came_wholly_in_eval_mode_trains(train):
    run = train("ddp", 1, "run", *job("wholly_in_eval_mode", "table"))
    model = true_jobs.wholly_in_eval_mode().train()
    assert_same(run.weights, plainly_trained(model, true_jobs.table()[0]), 1e-6)


@pytest.mark.parametrize(
    ("strategy", "size", "own"), [("ddp", 3, []), ("pipeline", 4, ["--stages", 2, "--balance", "1,3"])]
)
def test_what_is_scored_is_what_is_saved(train, strategy, size, own):
    run = train(strategy, size, "run", *job("centred", "table"), *own)
    model = true_jobs.centred().eval()
    model.load_state_dict(run.weights)
    inputs, labels = true_jobs.table()[1].tensors
    assert run.result["validation"]["loss"] == pytest.approx(cross_entropy(model(inputs), labels).item())
    # Validation gives each replica its own state back.
    assert_same(run.weights, train(strategy, size, "unscored", *job("centred", "table_alone"), *own).weights)


@EVERY
@pytest.mark.filterwarnings("ignore:Validating sparse", "ignore:Sparse invariant checks")
def test_sparse_float8_and_growing_buffers_are_saved_and_resumed(train, strategy):
    flags = [*job("odd_buffers", "table"), *(["--balance", "1,3"] if strategy == "pipeline" else [])]
    whole = train(strategy, 2, "whole", *flags)
    train(strategy, 2, "run", *flags, "--max-steps", 2)
    resumed = train(strategy, 2, "run", "--resume", "--device", "cpu")
    assert len(whole.weights["1.history"]) >= 3
    assert_same(resumed.weights, whole.weights)


@TWO
@pytest.mark.parametrize(
    ("model", "data"), [("halved_loss", "tagged"), ("masked_loss", "tagged_from_the_start")]
)
def test_a_models_own_loss_is_weighted_by_its_count(train, strategy, model, data):
    run = train(strategy, 2, "run", *job(model, data), "--micro-batches", 3)
    assert_same(run.weights, plainly_trained(getattr(true_jobs, model)(), true_jobs.tagged()), 1e-6)


@TWO
@pytest.mark.parametrize("model", ["two_counts", "masked_loss"])
def test_an_own_loss_is_refused_once_its_counts_part(ranks, tmp_path, strategy, model):
    """The samples that it is tried on have no padding."""
    for why in ranks(2)(refusal, strategy, *job(model, "tagged"), "--micro-batches", 3, "--out", tmp_path):
        assert "(mean, count)" in why


@TWO
def test_a_count_that_differs_only_in_validation_is_refused(ranks, tmp_path, strategy):
    flags = job("word_scores", "padded_only_in_validation", loss="masked_by_hand")
    for why in ranks(2)(refusal, strategy, *flags, "--out", tmp_path):
        assert "(mean, count)" in why
    assert (tmp_path / "checkpoints/step-000000001.pt").exists() and not (tmp_path / "best.pt").exists()


@TWO
@pytest.mark.parametrize("micro_batches", [2, 12])
def test_a_loss_on_listed_targets_is_a_mean_over_samples_or_refused(
    ranks, train, tmp_path, strategy, micro_batches
):
    flags = [*job("plain", "boxes", collate="listed", loss="over_pictures"), "--micro-batches", micro_batches]
    expected = plainly_trained(
        true_jobs.plain(), true_jobs.boxes(), true_jobs.listed, true_jobs.over_pictures
    )
    assert_same(train(strategy, 2, "run", *flags).weights, expected, 1e-6)
    flags += ["--loss", f"{HELPERS}/true_jobs.py:over_boxes", "--out", tmp_path / "refused"]
    assert "(mean, count)" in ranks(2)(refusal, strategy, *flags)[0]


@TWO
@pytest.mark.parametrize("model", ["classes_last", "classes_second"])
def test_positions_are_not_taken_for_classes(train, strategy, model):
    run = train(strategy, 2, "run", *job(model, "next_tokens"))

    def loss(outputs, targets):
        return cross_entropy(outputs.flatten(0, 1), targets.flatten())

    assert_same(
        run.weights, plainly_trained(true_jobs.classes_last(), true_jobs.next_tokens()[0], loss=loss), 1e-6
    )


def test_a_model_that_cannot_show_where_its_classes_are_is_refused(ranks, tmp_path):
    for why in ranks(2)(refusal, "ddp", *job("of_one_length", "next_tokens"), "--out", tmp_path):
        assert "as many positions as classes" in why and "--loss" in why


@pytest.mark.parametrize("data", ["dataset_dict", "list_of_datasets"])
def test_what_the_datasets_library_gives_works_as_it_comes(train, data):
    run = train("oss", 2, "run", *job("ReadsFrames", data))
    weights = {key.removeprefix("layers."): value for key, value in run.weights.items()}
    assert_same(weights, plainly_trained(true_jobs.plain(), true_jobs.table()[0]), 1e-6)
    assert run.result["validation"]["samples"] == 12
    assert json.loads((run.out / "model.json").read_text())["classes"] == [*"xyz"]


def test_best_weights_only_improve(train, tmp_path):
    trial = train(
        "ddp", 1, "run", *job("plain", "table"), "--batch-size", 2, "--max-steps", 11, "--momentum", 0
    )
    best = (trial.out / "best.pt").read_bytes()
    assert merit(trial.result["validation"]) > merit(trial.validations[0]["validation"])
    # A resume drops the trial's score from the log, and may then be killed before it saves.
    log = trial.out / "metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    worse = train("ddp", 1, "run", "--resume", "--lr", 0.01, "--weight-decay", 3, "--max-steps", 12)
    first, best_scores = trial.validations[0]["validation"], trial.result["validation"]
    assert merit(first) < merit(worse.result["validation"]) < merit(best_scores)
    assert (trial.out / "best.pt").read_bytes() == best
    true_jobs.plain().load_state_dict(torch.load(trial.out / "best.pt", weights_only=True))
    assert merit({"top1": 50.0, "loss": 1.0}) > merit({"top1": 50.0, "loss": 2.0})


def test_a_flag_that_is_not_typed_is_the_runs_own(train):
    flags = [*job("plain", "table"), "--epochs", 5, "--lr-schedule", "step", "--lr-milestones", 4]
    flags += ["--nesterov", "--clip-grad", 0.1, "--balance", "1,3"]
    whole = train("pipeline", 2, "whole", *flags)
    train("pipeline", 2, "run", *flags, "--max-steps", 2)
    train("pipeline", 3, "run", "--resume", "--max-steps", 3)  # the balance was for two stages
    resumed = train("oss", 2, "run", "--resume")
    assert resumed.result["steps"] == 5
    assert_same(resumed.weights, whole.weights, 1e-6)
    # A flag that is typed wins, even if it has the default's value.
    changed = train("oss", 2, "run", "--resume", "--epochs", 6, "--lr-schedule", "cosine")
    assert "--lr-schedule cosine (was step)" in changed.printed


def test_flags_as_people_type_them(train):
    flags = [
        "--batch_size",
        "4",
        "--max_steps=1",
        "--dataset_size",
        "1e1",
        "--model",
        "ResNet20",
        "--dataset",
        "Fake",
    ]
    flags += [
        "--device",
        "CPU",
        "--loss",
        "Cross_Entropy",
        "--schedule",
        "1F1B",
        "--recompute",
        "except_last",
    ]
    args = train("pipeline", 1, "my_run", *flags).result["args"]
    expected = {"batch_size": 4, "dataset_size": 10, "model": "resnet20", "dataset": "fake", "device": "cpu"}
    expected |= {"loss": "cross-entropy", "schedule": "1f1b", "recompute": "except-last"}
    assert expected.items() <= args.items() and args["out"].endswith("my_run")


def test_a_run_may_skip_a_tenth_of_its_steps_and_no_more():
    Progress(20, scaling=False, loss_scale=1.0, step=20, skipped_steps=2).require_mostly_trained(False)
    with pytest.raises(ValueError, match="3 of 20 steps"):
        Progress(20, scaling=True, loss_scale=64.0, step=20, skipped_steps=3).require_mostly_trained(False)


def weights_written(*flags):
    spy = mock.patch.object(Checkpoints, "save_weights", autospec=True, side_effect=Checkpoints.save_weights)
    calls = spy.start()
    run_main("ddp", *flags)
    return [call.args[1] for call in calls.call_args_list]


def test_the_last_weights_are_written_once(ranks, tmp_path):
    assert ranks(1)(weights_written, *job("plain", "table"), "--out", tmp_path)[0].count("model.pt") == 1


def test_an_error_in_a_loader_worker_ends_the_process(tmp_path):
    start = Torchrun(tmp_path, 1, "ddp", *job("plain", "faulty"), "--num-workers", 2)
    code, output = start.wait(40)
    assert code and "a bug of the user's" in output


@TWO
def test_a_signal_ends_a_long_validation_with_a_checkpoint(tmp_path, strategy):
    flags = [*job("plain", "long_validation"), "--save-every", 0, "--out", "run"]
    _, output = Torchrun(tmp_path, 2, strategy, *flags).wait(40)
    assert "Saved at step 1" in output
    assert torch.load(tmp_path / "run/checkpoints/step-000000001.pt", weights_only=True)["step"] == 1
