"""The report's verdict and the regression gate."""

import json
import shlex
import shutil

import pytest
from jobs import ROOT, STRATEGIES, TABLE

import train_dgc
from fourways import compare
from fourways.compare import rows
from fourways.flags import parse

SCORES = {"top1": 70.0, "loss": 1.0}


@pytest.fixture
def runs(train, tmp_path):
    """Real run folders, with speeds and memory set to known values."""
    for strategy, speed, memory in zip(STRATEGIES, (100, 200, 50, 190), (900, 800, 400, 950), strict=True):
        train(strategy, 2, f"runs/{strategy}", *TABLE)
        edit(tmp_path / "runs" / strategy, speed, peak_tensor_bytes=memory * 1e6, validation=SCORES)
    return tmp_path / "runs"


def edit(folder, speed=None, args=(), **changes):
    result = json.loads((folder / "result.json").read_text()) | changes
    result["args"].update(args)
    if speed:
        result |= {"samples_per_second": speed, "samples_per_second_quartiles": [speed - 6, speed + 6]}
    (folder / "result.json").write_text(json.dumps(result))


def make_report(runs, *flags):
    shutil.rmtree(runs.parent / "out", ignore_errors=True)
    compare.main(["--report", str(runs), "--out", str(runs.parent / "out"), *map(str, flags)])
    return (runs.parent / "out" / "report.md").read_text()


def test_the_verdict_weighs_speed_then_simplicity_and_names_the_lean(runs):
    edit(runs / "dgc", 205)
    text = make_report(runs)
    assert (
        "run oss.** It is level with dgc within the spread, and simpler. It is 2.00 times as fast as ddp"
        in text
    )
    assert "If memory is short, pipeline needs 400.0 MB a rank" in text
    assert "(step.png)" in text and (runs.parent / "out" / "step.png").stat().st_size


def test_the_verdict_weighs_accuracy_memory_and_one_process(runs, train, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    edit(runs / "dgc", 400, args={"value_bits": 16})
    text = make_report(runs)
    command = shlex.split(text.partition("run dgc.**")[2].split("\n")[2])
    assert command[:2] == ["torchrun", "--nproc_per_node=2"] and (ROOT / command[2]).name == "train_dgc.py"
    given = parse(train_dgc.make_parser(), [*map(str, TABLE), "--half-values", "--device", "auto"])
    vars(given).update(lr=0.05, compress_ratio=0.03, dense_below=2000)  # the defaults that the run took
    assert parse(train_dgc.make_parser(), command[3:]) == given
    text = make_report(runs, "--memory", "0.9GB")
    assert "run pipeline.**" in text
    assert "oss is 4.00 times as fast as pipeline, and was dropped because it does not fit" in text
    edit(runs / "dgc", validation=SCORES | {"top1": 58.0})
    assert (
        "dgc is 2.00 times as fast as oss, and was dropped because it scored 12.0 points less"
        in make_report(runs)
    )
    for strategy in STRATEGIES:
        edit(runs / strategy, validation={"top1": None, "loss": 1.5 if strategy == "dgc" else 1.0})
    text = make_report(runs)
    assert "run oss.**" in text
    assert "a loss of 1.5, against 1 for ddp" in text
    edit(train("ddp", 1, "runs/alone", *TABLE).out, 198, validation={"top1": None, "loss": 1.0})
    assert "run one-process.** It is level with oss" in make_report(runs)


def test_a_trial_judges_only_speed_and_memory_and_its_command_runs_the_whole_job(runs, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    edit(runs / "dgc", 400, validation=SCORES | {"top1": 20.0})
    for strategy in STRATEGIES:
        edit(runs / strategy, args={"max_steps": 10, "epochs": 20})
    text = make_report(runs)
    assert "run dgc.**" in text and "cannot judge quality" in text
    command = text.partition("run dgc.**")[2].split("\n")[2]
    assert "--epochs 20" in command and "--max-steps" not in command


def test_noise_is_not_ranked_and_users_text_stays_text(runs, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    for strategy in STRATEGIES:
        edit(runs / strategy, args={"dataset": "fake", "model": "<b>|[x](y)\n"}, peak_tensor_bytes=None)
    text = make_report(runs)
    assert "accuracy is not ranked" in text and "top-1" not in text and ".png" not in text
    assert r"\<b\>\|\[x\](y)  on fake" in text and "--model '<b>|[x](y) '" in text and "peak memory" in text


def test_repeats_give_the_median_and_the_spread(runs):
    for name, speed in ("second", 130), ("third", 90):
        edit(shutil.copytree(runs / "ddp", runs / name / "ddp"), speed)
    row = rows.read([runs])[0]
    assert (row.speed, row.spread) == (100, (90, 130))


def test_the_gate(runs, monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    baseline = shutil.copytree(runs, runs.parent / "baseline")
    edit(runs / "ddp", 90, peak_tensor_bytes=940e6)
    assert "Nothing is worse" in make_report(runs, "--baseline", baseline)
    for change, complaint in [
        ({"speed": 80}, "speed fell from 100.0 to 80.0"),
        ({"peak_tensor_bytes": 950e6}, "memory grew"),
        ({"validation": {"top1": 1.0}}, "top-1 dropped"),
        ({"args": {"stock": True}}, "another job (--stock"),
    ]:
        shutil.copy(baseline / "ddp" / "result.json", runs / "ddp")
        edit(runs / "ddp", **change)
        with pytest.raises(SystemExit, match="1"):
            make_report(runs, "--baseline", baseline)
        assert complaint in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--baseline is of another job"):
        compare.main(["--baseline", str(baseline), "--out", str(runs.parent / "new")])


def test_no_run_vanishes_and_other_data_is_another_job(runs, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    baseline = shutil.copytree(runs, runs.parent / "baseline")
    edit(runs / "oss", samples_per_second=None)
    assert "oss timed no step" in make_report(runs)
    for strategy in STRATEGIES:
        edit(baseline / strategy, args={"dataset": "folder", "data_dir": "cats"})
    flags = ["--dataset", "folder", "--data-dir", "dogs", *map(str, TABLE[2:]), "--baseline", str(baseline)]
    with pytest.raises(SystemExit, match="another job .--data-dir cats against dogs"):
        compare.main([*flags, "--out", str(runs.parent / "new")])


def test_the_slow_link_is_measured_or_else_called_an_estimate(runs, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    for strategy, sent in zip(STRATEGIES, (25e6, 25e6, 1e6, 0.25e6), strict=True):
        edit(runs / strategy, step_seconds=0.1, bytes_sent_per_step=sent)
    (runs / rows.TIMED).mkdir()
    text = make_report(runs)
    assert "At 200mbit, estimated, run dgc" in text
    assert "| 20.0 (20.0-20.0)" in text  # 22 samples in 0.1 + 1 seconds
    for strategy, speed in zip(STRATEGIES, (10, 10, 40, 20), strict=True):
        timed = shutil.copytree(runs / strategy, runs / rows.TIMED / strategy)
        edit(timed, speed, args={"max_steps": 3}, validation={"top1": 1.0, "loss": 9.0})
    text = make_report(runs)
    assert "At 200mbit, run pipeline" in text and "estimated" not in text and "1.00%" not in text
    assert "--max-steps" not in text
