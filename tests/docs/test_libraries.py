"""The recipes of docs/libraries.md, applied to the programs in stock/, against those programs as they are."""

import functools
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from jobs import FORK_WORKERS, HELPERS, ROOT, Forked, assert_same
from torch import nn
from torch.utils.data import TensorDataset

from train_ddp import AllReduceOptimizer
from train_dgc import DGCOptimizer
from train_oss import ShardedOptimizer

PROGRAMS = ["nanogpt", "with_accelerate", "with_lightning", "with_trainer"]
NEVER_BITES = 1e6


def stock(name):
    return (Path(__file__).parent / "stock" / f"{name}.py").read_text()


def ported(name):
    section = (ROOT / "docs" / "libraries.md").read_text().split("\n## ")[1 + PROGRAMS.index(name)]
    program = stock(name).replace("= transformers.Trainer(", "= ShardedTrainer(")
    for diff in re.findall(r"```diff\n(.*?)```", section, re.S):
        for hunk in diff.split("\n\n"):
            old, new = ("\n".join(re.findall(rf"^[{sign}](.*)", hunk, re.M)) for sign in "-+")
            assert program.count(old) == 1, old
            program = program.replace(old, new)
    classes = "".join(re.findall(r"```python\n(.*?)```", section, re.S))
    return program.replace("from task import", classes + "from task import")


class Net(nn.Module):
    def __init__(self, dtypes):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 4))
        self.layers.register_forward_hook(lambda *args: dtypes.add(args[-1].dtype))

    def forward(self, inputs, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(inputs).float(), labels)}


def run(program, folder, stop, clip, cls=None):
    """The model's weights after the program, and the bytes that its optimizer has sent."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(128, 8, generator=generator)
    dtypes, optimizers = set(), []
    model = Net(dtypes)

    def make_optimizer(*args, **kwargs):
        optimizers.append(cls(*args, **kwargs))
        return optimizers[0]

    folder.mkdir(exist_ok=True)
    rows = TensorDataset(inputs, inputs[:, :4].argmax(1))
    options = {"STOP": stop, "accumulation": 3, "clip": clip, "folder": folder, "lr": 0.02, "rows": rows}
    sys.modules["task"] = SimpleNamespace(make_model=lambda: model, **options)
    exec(program, {"ShardedOptimizer": make_optimizer, "__name__": "program"})
    dist.barrier()
    assert dtypes and torch.float32 not in dtypes
    return model.state_dict(), sum(optimizer.bytes_sent for optimizer in optimizers)


def compare(name, folder):
    """DGC clips each rank's own gradient, so it can equal the stock run only if clipping never bites."""
    expected = {clip: run(stock(name), folder / str(clip), 4, clip)[0] for clip in (0.3, NEVER_BITES)}
    assert (expected[0.3]["layers.0.weight"] - expected[NEVER_BITES]["layers.0.weight"]).abs().max() > 2e-3
    size = sum(weight.nbytes for weight in expected[0.3].values())
    exact_dgc = functools.partial(DGCOptimizer, compress_ratio=1)
    for number, (cls, clip) in enumerate(
        [(AllReduceOptimizer, 0.3), (ShardedOptimizer, 0.3), (exact_dgc, NEVER_BITES)]
    ):
        program = ported(name)
        if cls is exact_dgc:
            program = program.replace("gradient_clip_val=clip,", "")  # Lightning refuses that
        for stop in 2, 4:
            weights, sent = run(program, folder / f"ours-{number}", stop, clip, cls)
            assert sent == pytest.approx(2 * size, rel=0.05), (cls, sent / size)
        assert_same(weights, expected[clip], 1e-4)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_recipe_equals_the_stock_run_across_a_resume_and_sends_once_a_step(tmp_path, name):
    start = ["torchrun", "--standalone", "--nproc_per_node=2", *FORK_WORKERS, __file__, name, tmp_path]
    code, output = Forked(
        tmp_path, *start, path=[ROOT, HELPERS], environment={"CUDA_VISIBLE_DEVICES": ""}
    ).wait(150)
    assert code == 0, output[-6000:]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    compare(sys.argv[1], Path(sys.argv[2]))
