"""The examples in the README and the docstrings, from copied files, against one process."""

import ast
import contextlib
import math
import re
import runpy
import shlex
import shutil
import textwrap

import pytest
import standin
import torch
from dgc_equations import AdamTranscription
from jobs import EVERY, FORK_WORKERS, ROOT, STRATEGIES, Forked, assert_same, read_run
from ranks import refusal, run_main
from references import dense_weights, dgc_weights, slices, small_net, whole_batches
from torch.nn.functional import cross_entropy

# It gives the example what that takes for granted, and can import no other file of ours.
PROGRAM = """
import sys, torch, torch.distributed as dist
sys.modules.update(torchvision=None, filelock=None, common=None, fourways=None)


def no_numpy(*args, **kwargs):
    raise RuntimeError("Numpy is not available")


torch.Tensor.numpy = no_numpy
dist.init_process_group({backend})
device = torch.device("cpu")
if dist.get_backend() != "gloo":
    torch.accelerator.set_device_index(dist.get_rank())
    device = torch.accelerator.current_accelerator()
model, batches = torch.load(f"given-{{dist.get_rank()}}.pt", weights_only=False)
model, batches = model.to(device), [[tensor.to(device) for tensor in batch] for batch in batches]
loss_fn, sample = torch.nn.functional.cross_entropy, batches[0][0]
{example}
if "pipe" not in globals():
    optimizer.sync_buffers(model)
    optimizer.load_state_dict(optimizer.state_dict())
weights = pipe.gather_state_dict() if "pipe" in globals() else model.state_dict()
torch.save({{key: value.cpu() for key, value in weights.items()}}, f"trained-{{dist.get_rank()}}.pt")
dist.destroy_process_group()
"""


WHERE = pytest.mark.parametrize(
    "where",
    ["cpu", pytest.param("standin", marks=pytest.mark.standin), pytest.param("cuda", marks=pytest.mark.gpu)],
)
CLASSES = {"ddp": "AllReduceOptimizer", "oss": "ShardedOptimizer", "dgc": "DGCOptimizer"}


def launch(folder, strategy, program, where, *arguments):
    """Run it beside a copy of the script alone, and return the number of ranks."""
    size = min(2, torch.cuda.device_count()) if where == "cuda" else 2
    shutil.copy(ROOT / f"train_{strategy}.py", folder)
    (folder / "loop.py").write_text(program)
    start = ["torchrun", "--standalone", f"--nproc_per_node={size}", *FORK_WORKERS]
    start += [standin.__file__] if where == "standin" else []
    hidden = {} if where == "cuda" else {"CUDA_VISIBLE_DEVICES": ""}
    code, output = Forked(folder, *start, "loop.py", *arguments, path=[folder], environment=hidden).wait()
    assert code == 0, output
    return size


def whole_program(strategy):
    """As printed. For the other two optimizers, it has the change of name that the page describes."""
    (sharded,) = re.findall(r"```python\n(import os.*?)```", (ROOT / "docs" / "porting.md").read_text(), re.S)
    return sharded.replace("train_oss", f"train_{strategy}").replace(CLASSES["oss"], CLASSES[strategy])


@pytest.mark.parametrize("strategy", CLASSES)
@WHERE
def test_the_manuals_whole_program_trains_as_one_process_does(tmp_path, strategy, where):
    example = whole_program(strategy)
    if strategy == "dgc":  # in float32, Adam's first updates tie, and either may be chosen
        example = example.replace(".to(device)\nbatches", ".to(device).double()\nbatches")
        example = example.replace("48, 20)", "48, 20).double()").replace("64", "128")
    size = launch(tmp_path, strategy, example, where)
    names = {"torch": torch, "nn": torch.nn, "device": "cpu"}
    exec(re.search(r"^torch.manual_seed.*?^batches = .*?$", example, re.M | re.S)[0], names)
    model, batches = names["model"], names["batches"]
    if strategy == "dgc":
        shares = [slices(batches, rank, size) for rank in range(size)]
        rule = AdamTranscription(
            model, size, 0.02, dense_below=None, four_bits=True, rate_and_decay=lambda *_: (1e-3, 0.01)
        )
        rule.forgotten = 0.04
        rule.loss = lambda model, step, rank: cross_entropy(
            model(shares[rank][step][0]), shares[rank][step][1]
        )
        for step in range(len(batches)):
            rule.step(step)
    else:
        dense_weights(model, batches, torch.optim.AdamW(model.parameters(), lr=1e-3))
    assert_same(torch.load(tmp_path / "model.pt", "cpu", weights_only=True), model.state_dict(), 1e-5)


def ported(strategy):
    """examples/torch_ddp.py, with the diffs of docs/porting.md that lead to this strategy."""
    diffs = re.findall(r"```diff\n(.*?)```", (ROOT / "docs" / "porting.md").read_text(), re.S)
    program = (ROOT / "examples" / "torch_ddp.py").read_text()
    for number in [1] if strategy == "pipeline" else [0]:
        for hunk in diffs[number].split("\n\n"):
            old, new = ("\n".join(re.findall(rf"^[{sign}](.*)", hunk, re.M)) for sign in "-+")
            assert program.count(old) == 1, old
            program = program.replace(old, new)
    if strategy in CLASSES:
        program = program.replace("train_oss", f"train_{strategy}").replace(CLASSES["oss"], CLASSES[strategy])
    return program


def weights_of_ported(folder, strategy, program, where, *stops):
    folder.mkdir()
    for epoch in stops:
        launch(folder, strategy, program, where, epoch)
    stages = [torch.load(path, "cpu", weights_only=True)["model"] for path in folder.glob("checkpoint*.pt")]
    return {key.removeprefix("module."): value for stage in stages for key, value in stage.items()}


@pytest.fixture(scope="module")
def torchs_weights(tmp_path_factory):
    program = (ROOT / "examples" / "torch_ddp.py").read_text().replace("float16", "float16, enabled=False")
    return weights_of_ported(tmp_path_factory.mktemp("torch") / "run", "ddp", program, "cpu", 2)


@EVERY
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_ported_loop_resumes_and_equals_torchs(tmp_path, torchs_weights, strategy, where):
    program = ported(strategy).replace("float16", "float16, enabled=False")
    if strategy == "dgc":  # it changes the result, so it is held to its own uninterrupted run
        torchs_weights = weights_of_ported(tmp_path / "whole", strategy, program, where, 2)
    assert_same(weights_of_ported(tmp_path / "run", strategy, program, where, 1, 2), torchs_weights, 1e-5)


@EVERY
def test_a_ported_loop_halves_a_loss_scale_that_overflows(tmp_path, strategy):
    program = ported(strategy).replace("65536.0", "2.0**24")
    program = program.replace("GradScaler(device.type", "GradScaler(device.type, 2.0**24")
    launch(tmp_path, strategy, program, "cpu", 2)
    saved = torch.load(min(tmp_path.glob("checkpoint*.pt")), weights_only=True)
    assert 2**14 <= (saved["scale"] if strategy == "pipeline" else saved["scale"]["scale"]) <= 2**20
    assert saved["optimizer"]["state"][0]["step"] >= 10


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
    return dgc_weights(
        model, batches, 2, rates, ratio=0.03, masking=False, dense_below=2000, four_bits=True, **options
    )


@EVERY
@pytest.mark.parametrize("where", ["cpu", pytest.param("standin", marks=pytest.mark.standin)])
def test_a_docstrings_example_trains_as_one_process_does(tmp_path, strategy, where):
    example = docstring_example(strategy)
    for rank in range(2):
        own = small_net(seed=rank), slices(whole_batches(), rank, 2)
        shared = small_net(), whole_batches()
        torch.save(shared if strategy == "pipeline" else own, tmp_path / f"given-{rank}.pt")
    program = PROGRAM.format(example=example, backend='"gloo"' if where == "cpu" else "")  # a bare call
    launch(tmp_path, strategy, program, where)
    for rank in [0] if strategy == "pipeline" else [0, 1]:
        trained = torch.load(tmp_path / f"trained-{rank}.pt", weights_only=True)
        assert_same(trained, promised_weights(strategy, example), 1e-9)


def test_the_readme_shows_the_real_plain_loop():
    shown = re.search(r"```python\n(def plain_loop.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    body = shown.partition("\n")[2]
    assert len(body.splitlines()) > 10 and body in (ROOT / "train_ddp.py").read_text()


def test_the_plain_example_compares_the_four_loops(tmp_path):
    start = ["torchrun", "--standalone", "--nproc_per_node=2", *FORK_WORKERS, ROOT / "examples" / "plain.py"]
    code, output = Forked(tmp_path, *start, *STRATEGIES, path=[]).wait()
    *dense, sparse = map(float, re.findall(r"validation loss (\S+)", output))
    assert code == 0 and dense == pytest.approx([dense[0]] * 3, abs=2e-4), output
    assert dense[0] < sparse < math.log(10) / 2
    kept = dict(zip(STRATEGIES, map(float, re.findall(r"kept +(\S+)", output)), strict=True))
    sent = dict(zip(STRATEGIES, map(float, re.findall(r"sent +(\S+)", output)), strict=True))
    weights = 4 * (33 * 128 + 3 * 129 * 128 + 129 * 10) / 1e3
    assert kept["ddp"] - kept["oss"] == pytest.approx(weights / 2, rel=0.1)  # half of the velocities
    assert sent["ddp"] == sent["oss"] == pytest.approx(weights, abs=0.1) and sent["dgc"] < weights / 30
    assert sent["pipeline"] == pytest.approx(4 * 120 * 128 / 1e3, rel=0.01)  # the activations at the cut


def in_folder(folder, function, *args):
    with contextlib.chdir(folder):
        return function(*args)


def test_the_table_example_fits_its_table_and_names_a_bad_line(ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(ROOT / "examples" / "table.py"), run_name="__main__")
    command = re.search(r"train_oss.py (.*?)\n\n", example["__doc__"].replace("\\\n", ""), re.S)[1]
    flags = [word.replace("examples/", f"{ROOT}/examples/") for word in shlex.split(command)]
    flags += ["--device", "cpu", "--threads", 1, "--epochs", 2]
    ranks(2)(in_folder, tmp_path, run_main, "oss", *flags, "--out", "run")
    assert read_run(tmp_path / "run").result["validation"]["loss"] < 0.02
    (price,) = example["predict"]("run/model.pt", [[100.0, 40.0, 15.0]])
    assert price == pytest.approx(350 * 0.75 - 40 + 5, rel=0.1)
    with open("table.csv", "a") as file:
        file.write("1,2,many,4\n")
    assert "line 2002" in ranks(2)(in_folder, tmp_path, refusal, "oss", *flags, "--out", "other")[1]
