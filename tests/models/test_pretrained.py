"""Starting and exporting models of the kind that need several cards."""

import random
from unittest import mock

import peft
import pytest
import torch
import transformer_jobs
import transformers
from jobs import EVERY, HELPERS, TABLE, assert_same
from ranks import refusal, run_main
from torch.utils._python_dispatch import TorchDispatchMode

from common import Job
from fourways.cut import checked
from fourways.cut.traced import Layer

FILE = HELPERS / "transformer_jobs.py"
ADAPTED = """
import peft, transformers

def tokenizer():
    return transformers.AutoTokenizer.from_pretrained({0!r})

def model():
    base = transformers.AutoModelForCausalLM.from_pretrained({0!r}, use_cache=False)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
"""


@pytest.fixture
def job(tmp_path):
    """A Llama in a bfloat16 file, LoRA on it in lora.py, and a text."""
    transformer_jobs.save_word_model(tmp_path / "hub")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hub").bfloat16().save_pretrained(
        tmp_path / "hub"
    )
    (tmp_path / "lora.py").write_text(ADAPTED.format(str(tmp_path / "hub")))
    (tmp_path / "book.txt").write_text(" ".join(random.Random(0).choices(["w3", "w4", "w5", "w9"], k=400)))
    flags = ["--dataset", "text", "--data-dir", tmp_path / "book.txt", "--seq-length", 32, "--batch-size", 4]
    return [*flags, "--max-steps", 2, "--device", "cpu", "--lr", 0.1]


class Widenings(TorchDispatchMode):
    """Notes which of the feed-forward layers' matrices are cast to float32."""

    def __init__(self):
        super().__init__()
        self.sources = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and (result.shape, result.dtype) == (
            (24, 16),
            torch.float32,
        ):
            self.sources.add(args[0].data_ptr())
        return result


def widenings_before_the_optimizer(strategy, *flags):
    mode = Widenings()

    def watched(method):
        def call(*args, **options):
            with mode:
                return method(*args, **options)

        return call

    for name in "build_model", "build_layers", "cast":
        mock.patch.object(Job, name, watched(getattr(Job, name))).start()
    run_main(strategy, *flags)
    return len(mode.sources)


@EVERY
def test_a_frozen_base_is_never_widened_and_lora_leaves_its_adapter(ranks, job, tmp_path, strategy):
    flags = [
        *job,
        "--model",
        f"{tmp_path}/lora.py:model",
        "--precision",
        "bf16-weights",
        "--out",
        tmp_path / "run",
    ]
    assert ranks(2)(widenings_before_the_optimizer, strategy, *flags) == [0, 0]
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hub")
    opened = peft.PeftModel.from_pretrained(base, tmp_path / "run" / "pretrained").state_dict()
    weights = torch.load(tmp_path / "run" / "model.pt", weights_only=True)
    assert_same({key: value.to(weights[key]) for key, value in opened.items()}, weights)
    assert all(value.any() for key, value in weights.items() if "lora_B" in key)
    assert {value.dtype for key, value in weights.items() if "norm" in key} == {torch.bfloat16}
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "run" / "pretrained")) == 30


@pytest.mark.parametrize(("precision", "expected"), [("bf16-weights", 0), ("fp32", 6)])
def test_a_bf16_file_is_widened_only_if_the_precision_asks(ranks, job, tmp_path, precision, expected):
    flags = [*job, "--model", f"hf:{tmp_path}/hub", "--precision", precision, "--out", tmp_path / "run"]
    assert ranks(1)(widenings_before_the_optimizer, "oss", *flags) == [expected]
    assert transformers.AutoConfig.from_pretrained(tmp_path / "run" / "pretrained").use_cache


def checked_shapes(*flags):
    with mock.patch.object(checked, "require_same", wraps=checked.require_same) as check:
        printed = run_main("pipeline", *flags)
    return [tuple(call.args[2].shape) for call in check.call_args_list], "on a short sample" in printed


def test_a_cut_is_checked_on_a_short_sample_and_on_one_rank(ranks, job, tmp_path):
    found = ranks(2)(checked_shapes, *job, "--model", f"hf:{tmp_path}/hub", "--out", tmp_path / "run")
    assert found == [([(2, 16)], True), ([], False)]


def refusing_the_traced_cut(*flags):
    def check(model, layers, *_):
        assert not isinstance(layers[0], Layer)

    mock.patch.object(checked, "require_same", check).start()
    run_main("pipeline", *flags)


def test_all_ranks_take_the_cut_that_passed_the_check(ranks, train, tmp_path):
    flags = [*TABLE, "--model", f"{FILE}:Stacked", "--max-steps", 2]
    ranks(2)(refusing_the_traced_cut, *flags, "--out", tmp_path / "cut")
    assert_same(
        torch.load(tmp_path / "cut" / "model.pt", weights_only=True),
        train("ddp", 1, "one", *flags).weights,
        1e-6,
    )


def test_a_gpt_beyond_the_machine_is_refused_at_once(ranks, job, tmp_path):
    why = ranks(1)(refusal, "ddp", *job, "--model", "gpt:999,16384", "--out", tmp_path / "run")[0]
    assert "12,872 GB" in why and "--plan" in why
