"""run_all.sh, the report and the regression gate."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import ROOT, STRATEGIES, TABLE, children, is_running, run, steps_logged, wait_until
from test_launch import family, needs_links

from support import compare, estimate, report

ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
RUN_ALL = ["bash", ROOT / "run_all.sh"]


def test_run_all_from_elsewhere_goes_on_after_a_failure(tmp_path):
    (home := tmp_path / "my $work `dir`").mkdir()
    shutil.copy(ROOT / "tests" / "user_job.py", home / "my job.py")
    (home / "common.py").write_text("raise SystemExit('the user has a common.py too')")
    flags = [*TABLE, "--model", "my job.py:mlp", "--optimizer", "adam", "--balance", "1,99"]
    flags += ["--only", "pipeline,oss,dgc", "--half-values", "--out", "a b"]
    code, output = run([*RUN_ALL, *flags], cwd=home, env=ENVIRONMENT)
    text = (home / "a b" / "report.md").read_text()
    assert code == 1 and "failed: balance must be 2 positive counts" in text, output
    assert "does not apply: DGC's momentum correction needs sgd, not adam" in text
    alone, sharded = (row for row in report.read([home / "a b"]) if row.results)
    assert (alone["world_size"], sharded["world_size"]) == (1, 2) and alone.top1 == sharded.top1
    assert f"{sharded.top1:.2f}%" in text and (home / "a b" / "accuracy.png").stat().st_size
    with pytest.raises(SystemExit, match="not empty"):
        compare.main(["--out", str(home / "a b")])


@needs_links
def test_a_shaped_link_is_slow_and_ctrl_c_leaves_nothing(tmp_path):
    flags = ["--link", "20mbit", "--only", "ddp", "--image-size", "8", "--max-steps", "100"]
    flags += ["--out", tmp_path, "--device", "cpu"]
    before = Path("/etc/hosts").read_text(), sorted(os.listdir("/sys/class/net"))
    with subprocess.Popen([*RUN_ALL, *flags], env=ENVIRONMENT, stdout=subprocess.DEVNULL) as job:
        try:
            wait_until(lambda: steps_logged(tmp_path / "ddp") >= 3)
            processes = family(job.pid)
            assert len(children(children(job.pid)[0])) == 2
        finally:
            job.send_signal(signal.SIGINT)
    assert job.returncode == 130 and not any(map(is_running, processes))
    assert before == (Path("/etc/hosts").read_text(), sorted(os.listdir("/sys/class/net")))
    line = json.loads((tmp_path / "ddp" / "metrics.jsonl").read_text().splitlines()[2])
    assert line["seconds"] > 0.8 * 207_258 * 4 * 8 / 20e6  # what the link allows, less a burst


def test_links_that_cannot_be_made_get_one_line(monkeypatch, tmp_path):
    monkeypatch.setattr(compare, "LINK", ["sh", "-c", "echo tc: not found >&2; exit 127"])
    with pytest.raises(SystemExit, match="^error: --link needs .*install iproute2.*tc: not found$"):
        compare.main(["--link", "1gbit", "--out", str(tmp_path)])


@pytest.mark.parametrize(
    "flags", ["--link 1gbit;ls", "--link 0mbit", "--only zero", "--epoch 3", "--repeat 0", "--resume x"]
)
def test_bad_flags_start_nothing(tmp_path, flags):
    with pytest.raises(SystemExit, match=f"^error: .*{flags.split()[0]}"):
        compare.main([*flags.split(), "--out", str(tmp_path)])
    assert not list(tmp_path.iterdir())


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
    monkeypatch.setattr(report.importlib.util, "find_spec", lambda _: None)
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
    monkeypatch.setattr(report.importlib.util, "find_spec", lambda _: None)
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


@pytest.mark.parametrize(("strategy", "sent", "expected"), [
    ("ddp", 8e6, 0.3 + 14 - 0.2), ("oss", 8e6, 14), ("dgc", 17e3, 0.3 + 7 * 0.016 + 1.75 * 0.001),
    ("pipeline", 1e6, 0.3 + 2 + 1.5 * 4),
])  # fmt: skip
def test_estimates_for_8_ranks_at_a_megabyte_a_second(strategy, sent, expected):
    args = {"micro_batches": 1, "compress_ratio": 0.001, "half_values": False, "schedule": "1f1b"}
    result = {"strategy": strategy, "args": args, "world_size": 2, "step_seconds": 0.3, "weight_bytes": 8e6}
    assert estimate.step_seconds(
        result | {"bytes_sent_per_step": sent, "balance": [1, 1]}, 8, 8e6
    ) == pytest.approx(expected)
