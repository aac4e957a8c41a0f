"""run_all.sh: running every strategy, on shaped links too."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import HELPERS, ROOT, TABLE, children, family, is_running, run, steps_logged, wait_until
from machines import needs_links

from fourways import compare
from fourways.compare import job, launcher, options, rows, shaping

ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
RUN_ALL = ["bash", ROOT / "run_all.sh"]


def test_run_all_from_elsewhere_goes_on_after_a_failure(tmp_path):
    home = tmp_path / "my $work `dir`"
    home.mkdir()
    shutil.copy(HELPERS / "user_job.py", home / "my job.py")
    (home / "common.py").write_text("raise SystemExit('the user has a common.py too')")
    flags = [*TABLE, "--model", "my job.py:mlp", "--optimizer", "rmsprop", "--balance", "1,99"]
    flags += ["--only", "pipeline,oss,dgc", "--half-values", "--out", "a b"]
    code, output = run([*RUN_ALL, *flags], cwd=home, env=ENVIRONMENT)
    text = (home / "a b" / "report.md").read_text()
    assert code == 1 and "failed: balance must be 2 positive counts" in text, output
    assert "does not apply: DGC has no rule for rmsprop" in text
    alone, sharded = (row for row in rows.read([home / "a b"]) if row.results)
    assert (alone.median("world_size"), sharded.median("world_size")) == (1, 2)
    assert alone.top1 == sharded.top1
    assert f"{sharded.top1:.2f}%" in text and (home / "a b" / "step.png").stat().st_size
    with pytest.raises(SystemExit, match="must not be replaced"):
        compare.main(["--out", str(home / "a b")])


@needs_links
def test_a_shaped_link_is_slow_and_ctrl_c_leaves_nothing(tmp_path):
    flags = [
        "--link",
        "20mbit",
        "--only",
        "ddp",
        "--model",
        "convnet",
        "--image-size",
        "8",
        "--max-steps",
        "100",
    ]
    flags += ["--out", tmp_path, "--device", "cpu"]
    before = Path("/etc/hosts").read_text(), sorted(os.listdir("/sys/class/net"))
    with subprocess.Popen([*RUN_ALL, *flags], env=ENVIRONMENT, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: steps_logged(tmp_path / "ddp") >= 3)
            processes = family(process.pid)
            assert len(children(children(process.pid)[0])) == 2
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and not any(map(is_running, processes))
    assert before == (Path("/etc/hosts").read_text(), sorted(os.listdir("/sys/class/net")))
    line = json.loads((tmp_path / "ddp" / "metrics.jsonl").read_text().splitlines()[2])
    assert line["seconds"] > 0.8 * 207_258 * 4 * 8 / 20e6  # what the link allows, less a burst


def test_links_that_cannot_be_made_get_one_line(monkeypatch, tmp_path):
    monkeypatch.setattr(shaping, "LINK", ["sh", "-c", "echo tc: not found >&2; exit 127"])
    with pytest.raises(SystemExit, match="^error: --link needs .*install iproute2.*tc: not found$"):
        compare.main(["--link", "1gbit", "--out", str(tmp_path)])


@pytest.mark.parametrize("flags", [
    "--link 1gbit;ls", "--link 0mbit", "--link 100MB/s", "--only zero", "--epoch 3", "--repeat 0",
    "--resume x", "--nproc 1000",
])  # fmt: skip
def test_bad_flags_start_nothing(tmp_path, flags):
    with pytest.raises(SystemExit, match=f"^error: .*{flags.split()[0]}"):
        compare.main([*flags.split(), "--out", str(tmp_path)])
    assert not list(tmp_path.iterdir())


def test_lists_and_rates_as_people_type_them():
    words = ["--link", "1g,", "100Mbps", "2.5 Gbit/s, None", "--only", "ddp, OSS", "dgc"]
    args = options.make_parser().parse_args(words)
    assert args.link == ["1gbit", "100mbit", "2.5gbit", "none"]
    assert args.only == ["ddp", "oss", "dgc"]


def commands(monkeypatch, out, *flags, problem=None):
    """What a comparison would launch, by each run's folder."""
    launched = {}

    def note_command(command, log, environment):
        launched[str(log.parent.relative_to(out))] = " ".join(command)

    monkeypatch.setattr(launcher, "launch", note_command)
    monkeypatch.setattr(shaping, "link_problem", lambda: problem)
    parser = options.make_parser()
    args, script_flags = parser.parse_known_args([*flags, "--out", str(out)])
    launcher.run_all(options.resolve(parser, args), script_flags, baseline=[])
    return launched


def test_the_bare_job_is_a_gpt_on_two_links(monkeypatch, tmp_path):
    found = commands(monkeypatch, tmp_path / "shaped")
    assert len(found) == 9 and all("--dataset=manual" in command for command in found.values())
    assert "hub 200mbit" in found["slow-link/dgc"] and "--schedule" not in found["ddp"]
    assert len(commands(monkeypatch, tmp_path / "estimated", problem="no tc")) == 5
    assert (tmp_path / "estimated" / "slow-link").is_dir()


@pytest.mark.parametrize(("flags", "model"), [
    ("--dataset synthetic", "plainnet"), ("--image-size 8", "plainnet"), ("--dataset mnist", None),
    ("--model=resnet20", "resnet20"),
])  # fmt: skip
def test_flags_that_choose_a_job_get_no_part_of_the_bare_one(monkeypatch, tmp_path, flags, model):
    found = commands(monkeypatch, tmp_path, *flags.split())
    assert len(found) == 5 and "adamw" not in found["ddp"]
    assert re.findall(r"--model.(\w+)", found["ddp"]) == ([model] if model else [])


def test_the_default_job_gives_way_to_typed_flags_and_to_a_baseline():
    args = job.choose_job(["--steps", "7", "--warmup_epochs", "0.5", "--lr", "1e-4"], None).args
    assert (args.model, args.steps, args.warmup_steps, args.min_lr, args.clip_grad) == (
        "gpt:2,256",
        7,
        None,
        0,
        1,
    )
    earlier = vars(args) | {"lr": 5e-4, "momentum": 0.9, "clip_grad": None, "epochs": 1, "warmup_epochs": 0}
    for key in "steps", "warmup_steps", "min_lr", "beta2":
        del earlier[key]
    rows.require_same_job(earlier, vars(job.choose_job([], earlier).args), "--baseline")
