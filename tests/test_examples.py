"""The examples in the README and the docstrings, from copied files, against one process."""

import ast
import re
import shutil
import textwrap

import pytest
import torch
from jobs import EVERY, FORK_WORKERS, ROOT, STRATEGIES, Forked, assert_same
from references import dense_weights, dgc_weights, slices, small_net, whole_batches

# It gives the example what that takes for granted, and can import no other file of ours.
PROGRAM = """
import sys, torch, torch.distributed as dist
sys.modules.update(torchvision=None, filelock=None, common=None, support=None)
dist.init_process_group("gloo")
model, batches = torch.load(f"given-{{dist.get_rank()}}.pt", weights_only=False)
loss_fn, sample = torch.nn.functional.cross_entropy, batches[0][0]
{example}
weights = pipe.gather_state_dict() if "pipe" in globals() else model.state_dict()
torch.save(weights, f"trained-{{dist.get_rank()}}.pt")
dist.destroy_process_group()
"""


def readme_example(strategy):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert all(re.search(f"from train_({'|'.join(STRATEGIES)}) import", block) for block in blocks)
    (example,) = (block for block in blocks if f"from train_{strategy} import" in block)
    loop = blocks[0][blocks[0].index("for inputs") :]  # the next ones show only what changes
    return example if "for inputs" in example else example + loop


def docstring_example(strategy):
    doc = ast.get_docstring(ast.parse((ROOT / f"train_{strategy}.py").read_text()))
    indented = re.search(r"^    from train_.*(\n(    .*)?$)*", doc, re.M)
    return textwrap.dedent(indented[0])


def promised_weights(strategy, example):
    """What one process reaches with the rule and the settings that the example names."""
    line = re.search(r"^optimizer = (.*)", example, re.M)[1]
    keywords = ast.parse(line, mode="eval").body.keywords
    options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
    model, batches = small_net(), whole_batches()
    if strategy != "dgc":
        rule = getattr(torch.optim, re.search(r"torch\.optim\.(\w+)", line)[1])
        return dense_weights(model, batches, rule(model.parameters(), **options))
    rates = [options.pop("lr")] * len(batches)
    ratio, warmup = options.pop("compress_ratio", 0.001), options.pop("warmup_steps", 0)
    return dgc_weights(model, batches, 2, rates, ratio=ratio, warmup=warmup, **options)


@EVERY
@pytest.mark.parametrize("find", [readme_example, docstring_example])
def test_an_example_trains_as_one_process_does(tmp_path, strategy, find):
    example = find(strategy)
    shutil.copy(ROOT / f"train_{strategy}.py", tmp_path)
    (tmp_path / "loop.py").write_text(PROGRAM.format(example=example))
    for rank in range(2):
        own = small_net(seed=rank), slices(whole_batches(), rank, 2)
        shared = small_net(), whole_batches()
        torch.save(shared if strategy == "pipeline" else own, tmp_path / f"given-{rank}.pt")
    torchrun = ["torchrun", "--standalone", "--nproc_per_node=2", *FORK_WORKERS]
    code, output = Forked(tmp_path, *torchrun, "loop.py", path=[tmp_path]).wait()
    assert code == 0, output
    for rank in [0] if strategy == "pipeline" else [0, 1]:
        trained = torch.load(tmp_path / f"trained-{rank}.pt", weights_only=True)
        assert_same(trained, promised_weights(strategy, example), 1e-9)


@EVERY
def test_no_script_imports_another(strategy):
    assert not re.search(r"^(from|import) train_", (ROOT / f"train_{strategy}.py").read_text(), re.M)
