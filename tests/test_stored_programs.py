"""Programs that follow the docs of a release still work. stored/ has them unchanged: do not edit."""

import contextlib
import io
import re
import runpy

import pytest
import torch
from jobs import FORK_WORKERS, NOISY, STORED, Forked, assert_same, read_run
from references import dense_weights

PROGRAMS = STORED / "10e2e0e" / "programs"


def test_the_readmes_loop_trains_as_one_process_does(tmp_path):
    start = ["torchrun", "--standalone", "--nproc_per_node=2", *FORK_WORKERS, PROGRAMS / "readme_loop.py"]
    code, output = Forked(tmp_path, *start, environment={"CUDA_VISIBLE_DEVICES": ""}).wait()
    assert code == 0, output
    setup = re.search(r"^torch.manual_seed.*?^batches = .*?$", start[-1].read_text(), re.M | re.S)[0]
    exec(setup, names := {"torch": torch, "nn": torch.nn, "device": "cpu"})
    model = names["model"]
    expected = dense_weights(model, names["batches"], torch.optim.AdamW(model.parameters(), lr=1e-3))
    assert_same(torch.load(tmp_path / "model.pt", weights_only=True), expected, 1e-5)


def run_the_copy(script, *flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(script))["main"]([str(flag) for flag in flags])
    return output.getvalue()


def test_a_copy_of_train_ddp_trains_and_resumes_as_the_script_does(ranks, train, tmp_path):
    script = PROGRAMS / "train_ddp.py"
    flags = [*NOISY, "--clip-grad", 1, "--no-decay-norm", "--threads", 1]
    ranks(2)(run_the_copy, script, *flags, "--out", tmp_path / "copy", "--max-steps", 4)
    printed, _ = ranks(2)(run_the_copy, script, *flags, "--out", tmp_path / "copy", "--resume")
    ranks(2)(run_the_copy, script, *flags, "--out", tmp_path / "whole")
    old, new = read_run(tmp_path / "copy"), train("ddp", 2, "current", *flags)
    assert "at step 4" in printed
    assert_same(old.weights, read_run(tmp_path / "whole").weights)
    assert_same(old.weights, new.weights, 1e-6)  # the two classes round the clipped gradient differently
    assert old.result["validation"] == pytest.approx(new.result["validation"])


def last_checkpoint(out):
    return torch.load(max(out.glob("checkpoints/step-*.pt")), weights_only=True)


def masters_in(checkpoint):
    return {name: state["master"] for name, state in checkpoint["optimizer"].items() if "master" in state}


@pytest.mark.parametrize(("strategy", "own_flags"), [
    ("ddp", []),
    ("oss", ["--optimizer", "adamw"]),
    ("oss", ["--optimizer", "adamw", "--precision", "bf16-weights"]),
    ("dgc", []),
    ("dgc", ["--optimizer", "adamw"]),
])  # fmt: skip
def test_a_script_of_23a7db0_trains_saves_and_resumes_bit_for_bit(
    ranks, train, tmp_path, strategy, own_flags
):
    script = STORED / "23a7db0" / "programs" / f"train_{strategy}.py"
    flags = [*NOISY, *own_flags, "--clip-grad", 1, "--threads", 1]
    ranks(2)(run_the_copy, script, *flags, "--out", tmp_path / "resumed", "--max-steps", 4)
    printed, _ = ranks(2)(run_the_copy, script, *flags, "--out", tmp_path / "resumed", "--resume")
    ranks(2)(run_the_copy, script, *flags, "--out", tmp_path / "whole")
    resumed = read_run(tmp_path / "resumed")
    whole = read_run(tmp_path / "whole")
    assert "at step 4" in printed
    assert [line["step"] for line in resumed.steps] == [*range(1, 11)]
    assert_same(resumed.weights, whole.weights)

    # The classes add up a norm in different orders, so they are compared without clipping.
    unclipped = [*NOISY, *own_flags, "--threads", 1]
    ranks(2)(run_the_copy, script, *unclipped, "--out", tmp_path / "old")
    old_values = ["--value-bits", 32, "--residual-decay", 0, "--dense-below", 2000] * (strategy == "dgc")
    old_values += ["--compress-ratio", 0.028] * (strategy == "dgc" and not own_flags)
    whole_old = read_run(tmp_path / "old")
    assert_same(whole_old.weights, train(strategy, 2, "current", *unclipped, *old_values).weights)
    ranks(2)(run_the_copy, script, *unclipped, "--out", tmp_path / "begun", "--max-steps", 4)
    assert_same(whole_old.weights, train(strategy, 2, "begun", "--resume", "--device", "cpu").weights)

    if "bf16-weights" in own_flags:
        masters = masters_in(last_checkpoint(resumed.out))
        assert_same(masters, masters_in(last_checkpoint(whole.out)))
        assert len(masters) == 6
        for master in masters.values():  # each has digits that its bfloat16 weight lacks
            assert master.dtype == torch.float32
            assert not torch.equal(master, master.bfloat16().float())


def test_the_example_job_learns_the_same_on_any_number_of_ranks(train):
    functions = {"--dataset": "data", "--model": "model", "--collate": "collate", "--loss": "loss"}
    flags = [word for flag, name in functions.items() for word in (flag, f"{PROGRAMS}/job.py:{name}")]
    alone, sharded = (train("oss", size, str(size), *flags, "--device", "cpu") for size in (1, 2))
    assert_same(sharded.weights, alone.weights, 1e-4)
    assert sharded.result["validation"]["top1"] > 85
