"""--init-from takes weights as people save them, and never unpickles."""

import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import odd_jobs
import pytest
import torch
from jobs import HELPERS, STORED, TABLE, assert_same
from ranks import refusal

JOB = [*TABLE, "--model", f"{HELPERS}/odd_jobs.py:tied", "--lr", 0, "--max-steps", 1]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


FORMS = {
    "compiled": lambda state, _: under("module._orig_mod.", state),
    "compiled blocks": lambda state, _: {key.replace(".", "._orig_mod."): v for key, v in state.items()},
    "tutorial": lambda state, _: {"epoch": 3, "model_state_dict": state, "loss": torch.ones(())},
    "any key": lambda state, _: {"generator": state, "epoch": 3},
    "objects": lambda state, trap: {
        "model": state,
        "args": Namespace(at=Path()),
        "top1": np.float64(1),
        "": trap,
    },
    "first tied name": lambda state, _: {key: value for key, value in state.items() if key != "1.weight"},
    "second tied name": lambda state, _: {key: value for key, value in state.items() if key != "0.weight"},
}


@pytest.mark.parametrize("form", FORMS)
def test_weights_as_people_save_them(train, tmp_path, form):
    state = odd_jobs.tied(7).state_dict()
    torch.save(FORMS[form](state, Trap(tmp_path / "sprung")), tmp_path / "theirs.pth")
    assert_same(train("oss", 2, "run", *JOB, "--init-from", tmp_path / "theirs.pth").weights, state)
    assert not (tmp_path / "sprung").exists()


def test_safetensors_without_the_tied_copy(train, tmp_path):
    model = odd_jobs.tied(7)
    pytest.importorskip("safetensors.torch").save_model(model, tmp_path / "model.safetensors")
    run = train("ddp", 2, "run", *JOB, "--init-from", tmp_path / "model.safetensors")
    assert_same(run.weights, model.state_dict())


def test_a_file_that_will_not_do_is_named_with_the_cause(ranks, tmp_path):
    model = odd_jobs.tied(7)
    torch.save(model, tmp_path / "pickled.pt")
    torch.save({"one": model.state_dict(), "two": model.state_dict()}, tmp_path / "two.pt")
    torch.save({"state_dict": under("model.", model.state_dict())}, tmp_path / "trainer.pt")
    (tmp_path / "page.pt").write_text("<html>")
    for name, reason in [
        ("pickled.pt", "not a state_dict"),
        ("gone.pt", "No such file"),
        ("two.pt", "several: one, two"),
        ("page.pt", "torch.save did not write it"),
        ("trainer.pt", "The file's keys begin with ['model.0.weight', 'model.0.bias'"),
    ]:
        for why in ranks(2)(refusal, "ddp", *JOB, "--init-from", tmp_path / name, "--out", tmp_path / "run"):
            assert name in why and reason in why and "\n" not in why


@pytest.mark.parametrize("strategy", ["ddp", "oss", "pipeline"])
def test_masters_start_from_the_files_float32_weights(train, tmp_path, strategy):
    torch.save(state := odd_jobs.tied(7).state_dict(), tmp_path / "start.pt")
    run = train(strategy, 2, "run", *JOB, "--init-from", tmp_path / "start.pt", "--precision", "bf16-weights")
    saved = torch.load(next(run.out.glob("checkpoints/*.pt")), weights_only=True)["optimizer"]
    assert_same(
        {name: saved[name]["master"] for name in saved}, {k: v for k, v in state.items() if k != "1.weight"}
    )


def test_the_default_rate_on_starting_weights_is_a_tenth(train, tmp_path):
    torch.save(odd_jobs.tied(7).state_dict(), tmp_path / "start.pt")
    job = [*JOB[:-4], "--max-steps", 1, "--init-from", tmp_path / "start.pt"]
    for name, more, rate in (
        ("sgd", [], 0.005),
        ("adam", ["--optimizer", "adam"], 1e-4),
        ("given", ["--lr", 1], 1),
    ):
        assert train("ddp", 1, name, *job, *more).steps[0]["lr"] == pytest.approx(rate)


@pytest.mark.parametrize(
    "source", ["--init-from best.pt", "--init-from checkpoints/step-000000002.pt", "--resume ."]
)
def test_an_evaluation_takes_the_runs_image_size(train, source):
    job = ["--dataset-size", 32, "--batch-size", 16, "--epochs", 1, "--device", "cpu"]
    run = train("ddp", 1, "run", *job, "--image-size", 8)
    flag, name = source.split()
    assert (
        train("ddp", 1, "scored", *job, "--evaluate", flag, run.out / name).result["validation"]
        == run.result["validation"]
    )


def test_a_damaged_file_of_frozen_weights_is_refused(ranks, tmp_path):
    stored = shutil.copytree(STORED / "91d1286/frozen/checkpoints", tmp_path / "stored")
    (frozen,), (checkpoint,) = stored.glob("frozen-*.pt"), stored.glob("step-*.pt")
    weight = torch.load(frozen, weights_only=True)["0.weight"].numpy().tobytes()
    frozen.write_bytes(frozen.read_bytes().replace(weight[:8], bytes(8)))  # it still loads
    job = [*TABLE, "--model", f"{HELPERS}/odd_jobs.py:mostly_frozen", "--out", tmp_path / "run"]
    for flag in "--init-from", "--resume":
        assert "missing or damaged" in ranks(1)(refusal, "ddp", *job, flag, checkpoint)[0]
