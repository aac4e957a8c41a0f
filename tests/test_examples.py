"""The examples in the README and the docstrings, from copied files."""

import ast
import re
import shutil
import sys
import textwrap

from jobs import ROOT, STRATEGIES, run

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
