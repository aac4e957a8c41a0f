"""`run_all.sh --plan`, against measured runs, and the count of tensors that those rest on."""

import json
import os
import re
import shlex
import sys
from unittest import mock

import pytest
import transformers
from jobs import HELPERS, ROOT, STRATEGIES, USER, run
from machines import needs_links

from fourways import compare
from fourways.compare import options, shaping
from fourways.models import gpt
from fourways.plan import sizing, trace

FILE = HELPERS / "transformer_jobs.py"
TEXT = [
    "--dataset",
    "text",
    "--data-dir",
    ROOT / "train_pipeline.py",
    "--optimizer",
    "adamw",
    "--dataset-size",
    32,
]
TEXT += ["--seq-length", 32, "--batch-size", 16]
JOBS = {
    "resnet": ["--model", "resnet20", "--dataset", "fake", "--batch-size", 16, "--image-size", 16],
    "gpt": ["--model", "gpt:2,64", *TEXT],
    "llama": ["--model", f"{FILE}:byte_llama", *TEXT],
}


def plan(out, *flags):
    for earlier in out.glob("plan.*"):
        earlier.unlink()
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
        assert row["bytes_sent_per_step"] == pytest.approx(result["bytes_sent_per_step"], rel=0.02), row


def test_it_counts_zero_1s_gradients_in_flight_when_small_buckets_follow_large_ones(train, tmp_path):
    flags = ["--model", "resnet18", "--dataset", "fake", "--dataset-size", 16, "--batch-size", 8]
    flags += ["--device", "cpu"]
    row = plan(tmp_path, *flags, "--nproc", 4, "--only", "oss")[0]
    measured = train("oss", 4, "run", *flags, "--max-steps", 2).result["peak_tensor_bytes"]
    assert row["peak_bytes"] == pytest.approx(measured, rel=0.1)
    assert measured < 0.85 * 3 * row["weight_bytes"]  # DDP holds the weights, gradients and momentum


def test_the_plan_opens_with_a_command_that_fits_or_with_what_must_change(train, tmp_path):
    flags = [*JOBS["gpt"], "--device", "cpu"]
    plain = plan(tmp_path, *flags)[0]["peak_bytes"]
    flags += ["--tflops", 0.01]
    rows = plan(tmp_path, *flags, "--memory", f"{plain / 1e6:.3f}", "MB")
    assert not rows[0]["fits"] and all(row["fits"] == (row["peak_bytes"] < 0.85 * plain) for row in rows)
    _, ranks, script, *words = shlex.split((tmp_path / "plan.md").read_text().splitlines()[4])
    strategy = script.removesuffix(".py").rpartition("train_")[2]
    assert ranks == "--nproc_per_node=2"
    assert train(strategy, 2, "run", *words).result["peak_tensor_bytes"] < 0.9 * plain
    assert not any(row["fits"] for row in plan(tmp_path, *flags, "--memory", "0.1MiB"))
    assert "Nothing fits" in (tmp_path / "plan.md").read_text().splitlines()[2]


def test_a_model_of_billions_is_planned_without_its_memory(tmp_path):
    flags = ["--plan", "--model", "gpt:4,8192", *TEXT, "--nproc", 8, "--memory", "24GB", "--out", tmp_path]
    # Not `getrusage`, whose peak begins at that of the process that started ours.
    program = "from fourways.compare import main; main(); print(open('/proc/self/status').read())"
    code, output = run([sys.executable, "-c", program, *flags], cwd=ROOT)
    assert code == 0 and "3,223," in output and int(re.search(r"VmHWM:\s*(\d+) kB", output)[1]) < 2e6, output


def test_the_plan_sizes_for_the_longest_sample(train, tmp_path, monkeypatch):
    flags = ["--model", f"{FILE}:byte_llama", "--dataset", f"{FILE}:mostly_short", "--collate", f"{FILE}:pad"]
    flags += ["--batch-size", 32, "--device", "cpu"]
    row = plan(tmp_path, *flags, "--only", "ddp")[0]
    text = (tmp_path / "plan.md").read_text()
    measured = train("ddp", 2, "run", *flags, "--max-steps", 2).result["peak_tensor_bytes"]
    assert row["peak_bytes"] == pytest.approx(measured, rel=0.1)
    assert "of the 64 that were read, of 64 samples. The longest has the shape (1, 120)" in text
    monkeypatch.setattr(sizing, "SCAN_SECONDS", 0)
    plan(tmp_path, *flags, "--only", "ddp")
    assert "of the 1 that were read, of 64" in (tmp_path / "plan.md").read_text()


LLAMA_3B = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "vocab_size": 32000}
LLAMA_3B |= {"num_attention_heads": 24, "num_key_value_heads": 8, "use_cache": False, "dtype": "bfloat16"}
FROM_PRETRAINED = """
import peft, transformers

def whole():
    return transformers.AutoModelForCausalLM.from_pretrained({0!r})

def lora():
    return peft.get_peft_model(whole(), peft.LoraConfig(r=8, target_modules=["q_proj"]))
"""


@pytest.fixture
def llama(tmp_path):
    """Flags for a model of which only the config exists, so no weights can be read."""
    transformers.LlamaConfig(**LLAMA_3B).save_pretrained(tmp_path / "hub")
    (tmp_path / "llama.py").write_text(FROM_PRETRAINED.format(str(tmp_path / "hub")))
    flags = [*TEXT, "--seq-length", 512, "--batch-size", 32, "--nproc", 8, "--memory", "24GB"]
    return lambda name: [*flags, "--model", f"{tmp_path}/llama.py:{name}", "--precision", "bf16-weights"]


def test_gradients_stay_off_a_slow_link_between_machines(llama, tmp_path):
    rows = plan(tmp_path, *llama("whole"), "--nnodes", 2, "--link", "10gbit", "--memory", "12GB")
    lines = (tmp_path / "plan.md").read_text().splitlines()
    assert "--nproc_per_node=4 --nnodes=2" in lines[4] and "train_pipeline.py" in lines[4]
    assert "--stages" not in lines[4]
    assert any(row["bytes_between_machines"] > 1e10 for row in rows if row["strategy"] == "oss")
    assert any("of host memory" in line and "of disk" in line for line in lines)
    # Forward and backward take 6 FLOPs a weight and a token. The embedding is no product.
    one_machine = plan(tmp_path, *llama("whole"), "--only", "ddp", "--tflops", 100)[0]
    weights = one_machine["weight_bytes"] / 2 - 32000 * 3072
    assert one_machine["step_seconds"] == pytest.approx(6 * weights * 512 * 32 / 8 / 100e12, rel=0.02)


def test_lora_is_planned_from_the_config_alone(llama, tmp_path):
    row = plan(tmp_path, *llama("lora"), "--only", "ddp")[0]
    assert row["optimizer_state_bytes"] == 28 * 2 * 8 * 3072 * 12 and 6e9 < row["weight_bytes"] < 6.1e9


def test_a_frozen_bf16_base_is_widened_in_every_row_of_fp32(llama, tmp_path):
    for row in plan(tmp_path, *llama("lora"), "--precision", "fp32", "--only", "ddp,oss,dgc"):
        expected = 6.03e9 if "bf16-weights" in row["flags"] else 12.06e9
        assert row["weight_bytes"] == pytest.approx(expected, rel=0.01), row


def test_a_pipeline_with_room_is_cut_for_time(tmp_path):
    flags = [*JOBS["gpt"], "--model", "gpt:16,64", "--only", "pipeline", "--nproc", 4, "--stages", 4]
    for_memory, best, *_ = plan(tmp_path, *flags, "--memory", "80GB")
    assert best["flags"][:2] == ["--balance", "9,8,8,9"] != for_memory["flags"][:2]


def test_identical_blocks_run_once(tmp_path):
    calls = []
    for blocks in 2, 6:
        with mock.patch.object(gpt.Half, "forward", autospec=True, side_effect=gpt.Half.forward) as forward:
            plan(tmp_path, *JOBS["gpt"], "--model", f"gpt:{blocks},64", "--nproc", blocks)
        calls.append(forward.call_count)
    assert 0 < calls[0] == calls[1]


def test_the_plan_allows_for_cudas_autocast(tmp_path):
    flags = [*JOBS["gpt"], "--only", "ddp", "--precision", "bf16"]
    cpu = plan(tmp_path, *flags, "--device", "cpu")[0]["activation_bytes"]
    card = plan(tmp_path, *flags, "--device", "auto")[0]["activation_bytes"]
    assert card == pytest.approx(1.28 * cpu, rel=0.01)


RESNET = ["--model", "resnet20", "--image-size", 224, "--dataset-size", 512, "--batch-size", 256]


def answer(out, *flags):
    plan(out, *flags)
    _title, advice, command, *_ = (out / "plan.md").read_text().split("\n\n")
    return advice, command


def test_one_machine_is_advised_where_a_slow_link_would_cost_more_than_it_brings(tmp_path):
    advice, command = answer(
        tmp_path, *RESNET, "--nproc", 4, "--nnodes", 2, "--link", "10mbit", "--memory", "80GB"
    )
    assert advice.startswith("**Run ddp on 2 cards.**") and "--nnodes" not in command


def test_one_card_is_advised_for_a_tiny_job(tmp_path):
    advice, command = answer(tmp_path, *JOBS["gpt"], "--nproc", 8)
    assert advice.startswith("**Run ddp on one card.**") and command.split()[0] == "python"


def test_a_much_faster_way_that_changes_the_result_is_named(tmp_path):
    job = [
        "--model",
        "gpt:2,1024",
        *TEXT,
        "--seq-length",
        64,
        "--batch-size",
        32,
        "--tflops",
        1,
        "--only",
        "ddp,dgc",
    ]
    advice, _ = answer(tmp_path, *job, "--nproc", 4, "--nnodes", 4, "--link", "1gbit")
    assert re.search(r"Run ddp on one card.* dgc on 4 cards could be .* but DGC compresses", advice)
    assert "--compress-ratio 0.02`" in next(tmp_path.rglob("plan.md")).read_text()
    assert not [
        row for row in plan(tmp_path, *job) if row["strategy"] == "dgc" and "--precision" in row["flags"]
    ]


def test_micro_batches_that_starve_batch_norm_change_the_result(tmp_path):
    job = [*RESNET, "--batch-size", 64, "--only", "ddp", "--nproc", 1]
    whole = plan(tmp_path, *job)[0]["peak_bytes"]
    assert "changes" not in answer(tmp_path, *job, "--memory", f"{whole / 2e6:.0f}MB")[0]
    assert "starve BatchNorm" in answer(tmp_path, *job, "--memory", f"{whole / 9e6:.0f}MB")[0]


def test_a_padded_batch_is_sized_with_its_mask(train, tmp_path):
    flags = ["--model", f"{FILE}:byte_llama", "--dataset", f"{FILE}:mostly_short", "--collate", f"{FILE}:pad"]
    with mock.patch.object(trace, "record", wraps=trace.record) as record:
        plan(tmp_path, *flags, "--batch-size", 32, "--only", "ddp")
    assert record.called
    for call in record.call_args_list:
        inputs = call.args[1]
        assert not inputs["attention_mask"].all()


def test_attention_dropout_costs_a_card_no_matrix_of_scores(tmp_path):
    (tmp_path / "job.py").write_text(
        "import transformers as t\n"
        "def make(p):\n"
        "    config = t.GPT2Config(vocab_size=256, n_embd=32, n_layer=2, n_head=8, attn_pdrop=p)\n"
        "    return t.GPT2LMHeadModel(config)\n"
        "def dropping(): return make(0.1)\ndef plain(): return make(0.0)\n"
    )

    def activations(name, device):
        flags = [*TEXT, "--seq-length", 512, "--model", f"{tmp_path}/job.py:{name}", "--device", device]
        return plan(tmp_path, *flags, "--only", "ddp")[0]["activation_bytes"]

    assert (
        activations("dropping", "auto") == activations("plain", "auto") < activations("dropping", "cpu") / 3
    )


@needs_links
def test_the_traffic_between_machines_agrees_with_the_kernel(tmp_path):
    job = [*map(str, JOBS["gpt"]), "--model", "gpt:2,128", "--dataset-size", "64", "--device", "cpu"]
    own = {"dgc": ["--compress-ratio", "0.2"]}  # so that its messages outweigh the packets' headers
    machines = [*job, "--nproc", 4, "--nnodes", 2, "--link", "1gbit"]
    rows = [plan(tmp_path, *machines, "--only", name, *own.get(name, []))[0] for name in STRATEGIES]
    jobs = [[row["strategy"], *job, *own.get(row["strategy"], []), *row["flags"]] for row in rows]
    rows.append(plan(tmp_path, *machines, "--only", "pipeline", "--stages", 2)[0])
    jobs.append(["pipeline", *job, *rows[-1]["flags"]])
    program = [str(HELPERS / "count_crossing.py"), str(tmp_path), json.dumps(jobs)]
    code, output = run(shaping.torchrun(2, "1gbit", program), env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert code == 0, output
    for row, counted in zip(rows, re.findall(r"^counted (\S+)", output, re.M), strict=True):
        assert row["bytes_between_machines"] == pytest.approx(float(counted), rel=0.1), row


@pytest.mark.parametrize(("text", "count"), [
    ("24GB", 24e9), ("24 gb", 24e9), ("80G", 80e9), ("1.5GiB", 1.5 * 2**30), ("11,264 MiB", 11264 * 2**20),
])  # fmt: skip
def test_memory_as_people_type_it(text, count):
    assert options.memory(text) == count


@pytest.mark.parametrize(("flags", "why"), [
    (["--memory", "24"], "its unit"), (["--memory", "1,5GB"], "its unit"), (["--nproc", 10**6], "--nproc"),
    (["--nproc", 256, "--only", "ddp"], "cannot feed 256 ranks"), (["--model", "resnet19"], "resnet18"),
    (["--model", f"{FILE}:Relaying", "--dataset", f"{USER}:table", "--batch-size", 8], "on shapes alone"),
    (["--link", "1gbit"], "--nnodes together with one --link"), (["--nnodes", 2], "with one --link"),
    (["--nnodes", 2, "--link", "1gbit,2gbit"], "one --link"),
    (["--nproc", 2, "--nnodes", 3, "--link", "1g"], "divide"),
    (["--repeat", 2], "--repeat has no use with --plan"), (["--resume", "a"], "--resume"),
    (["--only", "ddp", "--schedule", "gpipe"], "--schedule is for pipeline"),
])  # fmt: skip
def test_what_cannot_be_planned_says_why(tmp_path, flags, why):
    with pytest.raises(SystemExit, match=f"^error: .*{why}"):
        plan(tmp_path, *flags)
