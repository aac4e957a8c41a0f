"""`run_all.sh --plan`, against measured runs, and the count of tensors that those rest on."""

import json
import re
import shlex
import sys

import pytest
import torch
from jobs import ROOT, STRATEGIES, USER, run

from support import compare
from support.job import memory

FILE = ROOT / "tests" / "transformer_jobs.py"
TEXT = ["--dataset", "text", "--data-dir", ROOT / "common.py", "--optimizer", "adamw", "--dataset-size", 32]
TEXT += ["--seq-length", 32, "--batch-size", 16]
JOBS = {
    "resnet": ["--model", "resnet20", "--dataset", "fake", "--batch-size", 16, "--image-size", 16],
    "gpt": ["--model", "gpt:2,64", *TEXT],
    "llama": ["--model", f"{FILE}:byte_llama", *TEXT],
}


def plan(out, *flags):
    compare.main(["--plan", "--out", str(out), *map(str, flags)])
    return json.loads((out / "plan.json").read_text())["rows"]


@pytest.mark.parametrize(("job", "size"), [("resnet", 2), ("gpt", 4), ("llama", 2)])
def test_the_plan_is_within_a_tenth_of_the_measured_peak(train, tmp_path, job, size):
    flags = [*JOBS[job], "--device", "cpu"]
    rows = plan(tmp_path, *flags, "--nproc", size)
    for strategy in STRATEGIES:
        row = next(row for row in rows if row["strategy"] == strategy)
        result = train(strategy, size, strategy, *flags, *row["flags"], "--max-steps", 2).result
        assert row["peak_bytes"] == pytest.approx(result["peak_tensor_bytes"], rel=0.1), row
        if strategy != "dgc":  # which is still in its warm-up
            assert row["bytes_sent_per_step"] == pytest.approx(result["bytes_sent_per_step"], rel=0.02), row


def test_the_plan_ends_with_a_command_that_fits_or_with_what_must_change(train, tmp_path, capsys):
    flags = [*JOBS["gpt"], "--device", "cpu"]
    plain = plan(tmp_path, *flags)[0]["peak_bytes"]
    rows = plan(tmp_path, *flags, "--memory", f"{plain / 1e6:.3f}", "MB")
    assert not rows[0]["fits"] and all(row["fits"] == (row["peak_bytes"] < 0.85 * plain) for row in rows)
    _, ranks, script, *words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    strategy = script.removesuffix(".py").rpartition("train_")[2]
    assert ranks == "--nproc_per_node=2"
    assert train(strategy, 2, "run", *words).result["peak_tensor_bytes"] < 0.9 * plain
    assert not any(row["fits"] for row in plan(tmp_path, *flags, "--memory", "0.1MiB"))
    assert "Nothing fits in 104.9 kB" in capsys.readouterr().out.splitlines()[-1]


def test_a_model_of_billions_is_planned_without_its_memory(tmp_path):
    flags = ["--plan", "--model", "gpt:4,8192", *TEXT, "--nproc", 8, "--memory", "24GB", "--out", tmp_path]
    # Not `getrusage`, whose peak begins at that of the process that started ours.
    program = "from support.compare import main; main(); print(open('/proc/self/status').read())"
    code, output = run([sys.executable, "-c", program, *flags], cwd=ROOT)
    assert code == 0 and "3,223," in output and int(re.search(r"VmHWM:\s*(\d+) kB", output)[1]) < 2e6, output


@pytest.mark.parametrize(("text", "count"), [
    ("24GB", 24e9), ("24 gb", 24e9), ("80G", 80e9), ("1.5GiB", 1.5 * 2**30), ("11,264 MiB", 11264 * 2**20),
])  # fmt: skip
def test_memory_as_people_type_it(text, count):
    assert compare.memory(text) == count


@pytest.mark.parametrize(("flags", "why"), [
    (["--memory", "24"], "its unit"), (["--memory", "1,5GB"], "its unit"), (["--nproc", 10**6], "--nproc"),
    (["--nproc", 256, "--only", "ddp"], "cannot feed 256 ranks"), (["--model", "resnet19"], "resnet18"),
    (["--model", f"{FILE}:Relaying", "--dataset", f"{USER}:table", "--batch-size", 8], "on shapes alone"),
])  # fmt: skip
def test_what_cannot_be_planned_says_why(tmp_path, flags, why):
    with pytest.raises(SystemExit, match=f"^error: .*{why}"):
        plan(tmp_path, *flags)


def test_tensors_are_counted_once_and_while_they_live():
    flat = torch.zeros(1000)
    piece = torch.empty(0).set_(flat.untyped_storage()[400:800])
    with memory.Tensors([piece]) as counter:
        assert counter.live == 400
        flat[:10].add_(1)
        assert counter.live == 4000
        (flat * 2).view(10, 100).sum()
    assert (counter.live, counter.peak) == (4000, 8004)
