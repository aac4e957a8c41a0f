"""Copying a script with common.py, and installing the wheel."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from jobs import FORK_WORKERS, NOISY, ROOT, STRATEGIES, TINY, Forked, assert_same, read_run

from support.compare import report


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_script_and_common_are_a_whole_program(tmp_path, strategy):
    for name in f"train_{strategy}.py", "common.py":
        shutil.copy(ROOT / name, tmp_path)
    code, output = Forked(tmp_path, f"train_{strategy}.py", *TINY, "--out", "run", path=[tmp_path]).wait()
    assert code == 0 and output.count("checkpoints are off") == 1, output
    assert read_run(tmp_path / "run").result["steps"] == 12


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_two_files_train_the_users_model_as_the_whole_repository_does(train, tmp_path, strategy):
    for name in f"train_{strategy}.py", "common.py":
        shutil.copy(ROOT / name, tmp_path)
    flags = [*NOISY, "--threads", 1, *(["--balance", "3,4"] if strategy == "pipeline" else [])]
    start = ["torchrun", "--standalone", "--nproc_per_node=2", *FORK_WORKERS, f"train_{strategy}.py", *flags]
    code, output = Forked(tmp_path, *start, "--out", "run", path=[tmp_path]).wait()
    assert code == 0 and output.count("checkpoints are off") == 1, output
    small, full = read_run(tmp_path / "run"), train(strategy, 2, "full", *flags)
    assert_same(small.weights, full.weights, 1e-6)
    assert small.result["validation"] == pytest.approx(full.result["validation"])
    assert [row.name for row in report.read([small.out])] == [strategy]
    code, output = Forked(tmp_path, *start, "--out", "run", path=[tmp_path]).wait()
    assert code and output.count("holds an earlier run") == 1, output


def test_the_wheel_works_beside_a_users_own_common(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"fourways"}
    site, home = tmp_path / "site", tmp_path / "home"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--target", site, wheel],
        check=True,
    )
    home.mkdir()
    for name in "common", "support":
        (home / f"{name}.py").write_text("raise SystemExit('this belongs to the user')")
    environment = {"PYTHONPATH": str(site)}
    (home / "each.py").write_text(
        "import sys, torch.distributed as dist\nfrom fourways.__main__ import main\n"
        "from fourways.train_oss import ShardedOptimizer\ndist.init_process_group('gloo')\n"
        f"for name in {STRATEGIES}:\n    sys.argv[1] = name\n    main()\ndist.destroy_process_group()\n"
    )
    torchrun = ["torchrun", "--standalone", "--nproc_per_node=2"]
    options = {"environment": environment, "path": [home, site]}
    jobs = [
        Forked(home, *torchrun, "-m", "fourways", "oss", *TINY, "--model", "resnet20", **options),
        Forked(home, *torchrun, *FORK_WORKERS, "each.py", "-", *TINY, **options),
        Forked(
            home, site / "bin" / "fourways", "compare", *TINY, "--only", "dgc", "--out", "compared", **options
        ),
    ]
    for job in jobs:
        code, output = job.wait(timeout=150)
        assert code == 0, output
    assert len(list(home.glob("runs/*/checkpoints"))) == 5
    assert [row.name for row in report.read([home / "compared"])] == ["one-process", "dgc"]
