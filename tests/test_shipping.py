"""Copying one file, and installing the wheel."""

import ast
import os
import re
import shutil
import subprocess
import sys
import textwrap
import zipfile

import pytest
from jobs import ROOT, STRATEGIES, TINY, read_run, run

from support import report

# What the examples take for granted, and a check that they trained.
BEFORE = """
import torch, torch.distributed as dist
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
loss_fn, sample = torch.nn.functional.cross_entropy, torch.randn(16, 4)
labels = (sample[:, 0] > 0).long()
batches, before = [(sample, labels)] * 30, loss_fn(model(sample), labels).item()
"""
AFTER = """
if "pipe" in globals():
    weights = [pipe.gather_state_dict()]
    dist.broadcast_object_list(weights)
    model.load_state_dict(weights[0])
assert loss_fn(model(sample), labels).item() < before - 0.005
"""


def run_examples(folder, examples):
    """In one pair of processes that can import nothing of ours but the files in `folder`."""
    lines = ["import sys, torch.distributed", "torch.distributed.init_process_group('gloo')"]
    lines += ["sys.modules.update(torchvision=None, filelock=None, common=None, support=None)"]
    lines += [f"exec({BEFORE + example + AFTER!r}, {{}})" for example in examples]
    (folder / "loop.py").write_text("\n".join([*lines, "torch.distributed.destroy_process_group()"]))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "loop.py"]
    code, output = run(command, cwd=folder)
    assert code == 0, output


def test_the_docstrings_and_the_readme_run_from_copied_files(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert len(examples) >= 4
    loop = examples[0][examples[0].index("for inputs") :]  # the next ones show only what changes
    examples = [example if "for inputs" in example else example + loop for example in examples]
    for strategy in STRATEGIES:
        path = ROOT / f"train_{strategy}.py"
        shutil.copy(path, tmp_path)
        assert not re.search(r"^(from|import) train_", path.read_text(), re.M)
        doc = ast.get_docstring(ast.parse(path.read_text()))
        examples.append(textwrap.dedent(doc[doc.index("    from train_") :]) + "\n")
    run_examples(tmp_path, examples)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_script_and_common_are_a_whole_program(tmp_path, strategy):
    for name in f"train_{strategy}.py", "common.py":
        shutil.copy(ROOT / name, tmp_path)
    code, output = run([sys.executable, f"train_{strategy}.py", *TINY, "--out", "run"], cwd=tmp_path)
    assert code == 0 and output.count("checkpoints are off") == 1, output
    assert read_run(tmp_path / "run").result["steps"] == 12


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
    options = {"cwd": home, "env": os.environ | {"PYTHONPATH": str(site)}}
    (home / "each.py").write_text(
        "import sys, torch.distributed as dist\nfrom fourways.__main__ import main\n"
        "from fourways.train_oss import ShardedOptimizer\ndist.init_process_group('gloo')\n"
        f"for name in {STRATEGIES}:\n    sys.argv[1] = name\n    main()\ndist.destroy_process_group()\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    for command in [
        [*torchrun, "-m", "fourways", "oss", *TINY, "--model", "resnet20"],
        [*torchrun, "each.py", "-", *TINY],
        [site / "bin" / "fourways", "compare", *TINY, "--only", "dgc", "--out", "compared"],
    ]:
        code, output = run(command, **options)
        assert code == 0, output
    assert len(list(home.glob("runs/*/checkpoints"))) == 5
    assert [row.name for row in report.read([home / "compared"])] == ["one-process", "dgc"]
