"""Copying a script with common.py and fourways/, and installing the wheel."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile

from jobs import (
    EVERY,
    FORK_WORKERS,
    ROOT,
    SLOW,
    STRATEGIES,
    TINY,
    USER,
    Forked,
    assert_same,
    read_run,
    steps_logged,
    wait_until,
)


@EVERY
def test_a_script_with_common_and_the_package_trains_survives_ctrl_c_and_resumes(train, tmp_path, strategy):
    for name in f"train_{strategy}.py", "common.py":
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "fourways", tmp_path / "fourways")
    flags = [*SLOW, "--epochs", 4, *(["--balance", "3,4"] if strategy == "pipeline" else [])]
    start = ["torchrun", "--standalone", "--nproc_per_node=2", *FORK_WORKERS, f"train_{strategy}.py", *flags]
    job = Forked(tmp_path, *start, "--out", "run", path=[tmp_path])
    wait_until(lambda: steps_logged(tmp_path / "run") >= 2)
    os.kill(job.process.pid, signal.SIGINT)
    assert "Saved at step" in job.wait()[1]
    code, output = Forked(tmp_path, *start, "--out", "run", "--resume", path=[tmp_path]).wait()
    assert code == 0 and "resuming" in output, output
    whole = train(strategy, 2, "whole", *flags, "--dataset", f"{USER}:jittered")
    assert_same(read_run(tmp_path / "run").weights, whole.weights)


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
    (home / "common.py").write_text("from torchvision.models import resnet18 as model")
    (home / "job.py").write_text("from common import model")
    environment = {"PYTHONPATH": str(site)}
    (home / "each.py").write_text(
        "import sys, torch.distributed as dist\nfrom fourways.__main__ import main\n"
        "from fourways.train_oss import ShardedOptimizer\ndist.init_process_group('gloo')\n"
        f"for name in {STRATEGIES}:\n    sys.argv[1] = name\n    main()\ndist.destroy_process_group()\n"
    )
    torchrun = ["torchrun", "--standalone", "--nproc_per_node=2"]
    options = {"environment": environment, "path": [home, site]}
    jobs = [
        Forked(home, *torchrun, "-m", "fourways", "oss", *TINY, "--model", "job.py:model", **options),
        Forked(home, *torchrun, *FORK_WORKERS, "each.py", "-", *TINY, **options),
        Forked(home, site / "bin" / "fourways", "compare", "--plan", "--out", "planned", **options),
    ]
    for job in jobs:
        code, output = job.wait(timeout=150)
        assert code == 0, output
    assert len(list(home.glob("runs/*/checkpoints"))) == 5
    assert "-m fourways ddp" in (home / "planned" / "plan.md").read_text()
