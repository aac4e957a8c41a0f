"""The report's verdict and the regression gate."""

import json
import shutil

import pytest
from jobs import STRATEGIES, TABLE

from support import compare, report


@pytest.fixture
def runs(train, tmp_path):
    """Real run folders, with speeds and memory set to known values."""
    for strategy, speed, memory in zip(STRATEGIES, (100, 200, 50, 190), (900, 800, 400, 950), strict=True):
        train(strategy, 2, f"runs/{strategy}", *TABLE)
        edit(tmp_path / "runs" / strategy, speed, peak_memory_bytes=memory * 1e6)
    return tmp_path / "runs"


def edit(folder, speed=None, args=(), **changes):
    result = json.loads((folder / "result.json").read_text()) | changes
    result["args"].update(args)
    if speed:
        result |= {"samples_per_second": speed, "samples_per_second_quartiles": [speed - 6, speed + 6]}
    (folder / "result.json").write_text(json.dumps(result))


def make_report(runs, *flags):
    compare.main(["--report", str(runs), "--out", str(runs.parent / "out"), *map(str, flags)])
    return (runs.parent / "out" / "report.md").read_text()


def test_the_verdict_follows_the_figures(runs, monkeypatch):
    text = make_report(runs)
    assert "too close to call: oss, dgc." in text and "pipeline is leanest: 400.0 MB" in text
    assert all(f"({name}.png)" in text for name in ("speed", "accuracy", "memory", "timeline"))
    edit(runs / "dgc", 150)
    for strategy in STRATEGIES:
        edit(runs / strategy, args={"dataset": "fake", "model": "<b>|[x](y)\n"})
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    text = make_report(runs)
    assert "oss is fastest: 1.33 times dgc, 2.00 times ddp, 4.00 times pipeline" in text
    assert "accuracy is not ranked" in text and "points of top-1" not in text and ".png" not in text
    assert r"\<b\>\|\[x\](y)  on fake" in text


def test_repeats_give_the_median_and_the_spread(runs):
    for name, speed in ("second", 130), ("third", 90):
        edit(shutil.copytree(runs / "ddp", runs / name / "ddp"), speed)
    row = report.read([runs])[0]
    assert (row["samples_per_second"], row.spread) == (100, [90, 130])


def test_the_gate(runs, monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    baseline = shutil.copytree(runs, runs.parent / "baseline")
    edit(runs / "ddp", 90, peak_memory_bytes=940e6)
    assert "Nothing is worse" in make_report(runs, "--baseline", baseline)
    for change, complaint in [
        ({"speed": 80}, "speed fell from 100.0 to 80.0"),
        ({"peak_memory_bytes": 950e6}, "memory grew"),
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
