"""examples/classify.py, from a spreadsheet's file to transformers' pipeline."""

import json
import os
import random
import runpy
from unittest import mock

import pytest
import torch
import transformers
from jobs import ROOT, assert_same, read_run
from ranks import run_main

EXAMPLE = ROOT / "examples" / "classify.py"
MOODS = {"None": ["dull", "poor"], "très bien": ["fine", "great"]}
FILLERS = ["the", "film", "was", "a", "very", "plot", "and", "so"]


def reviews():
    chance = random.Random(0)
    labels = chance.choices(list(MOODS), k=240)
    return [
        (" ".join([*chance.choices(FILLERS, k=chance.randint(2, 6)), chance.choice(MOODS[label])]), label)
        for label in labels
    ]


@pytest.fixture
def base(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLERS, "dull", "poor", "fine", "great"]
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(
        tmp_path / "base"
    )
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(
        tmp_path / "base"
    )
    return tmp_path / "base"


def sets_of(base, file):
    with mock.patch.dict(os.environ, MODEL=str(base), RECORDS=str(file)):
        return runpy.run_path(str(EXAMPLE))["data"]()


def as_a_spreadsheet_saves_it(file):
    lines = ["Stars;Text;Label", *(f'3;"{text}";{label} ' for text, label in reviews()), ";;"]
    file.write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    return file


def test_both_forms_give_the_same_sets_and_no_text_is_on_both_sides(base, tmp_path):
    lines = [json.dumps({"text": text, "label": label}) for text, label in reviews()]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    training, validation = sets_of(base, as_a_spreadsheet_saves_it(tmp_path / "a.csv"))
    assert [data[:] for data in sets_of(base, tmp_path / "a.jsonl")] == [training[:], validation[:]]
    assert training.features["labels"].names == list(MOODS) and len(training) + len(validation) == 240
    assert 10 < len(validation) < 40 and not any(
        row in training[:]["input_ids"] for row in validation["input_ids"]
    )


@pytest.mark.parametrize(("content", "reason"), [
    (b"text,label\nfine,good\ndull,\n", "record 2, lacks"),
    (b"review,label\nfine,good\n", "with the columns"),
    ("text,label\ncafé,good\n".encode("cp1252"), "CSV UTF-8"), (b"", "cannot read"),
    (b"text,label\n", "two or more"), (b"text,label\na,good\nb,Good.\nc,bad\n", "spelt in one way"),
])  # fmt: skip
def test_a_bad_file_is_named(base, tmp_path, content, reason):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(ValueError, match=reason):
        sets_of(base, tmp_path / "a.csv")


def fine_tune(strategy, base, file, *more):
    mock.patch.dict(os.environ, MODEL=str(base), RECORDS=str(file)).start()
    job = ["--model", f"hf:{base}", "--dataset", f"{EXAMPLE}:data", "--collate", f"{EXAMPLE}:collate"]
    return run_main(strategy, *job, "--batch-size", 16, "--device", "cpu", "--threads", 1, *more)


@pytest.mark.parametrize("strategy", ["oss", "pipeline"])
def test_the_last_and_the_best_weights_are_exported_with_the_labels_names(ranks, base, tmp_path, strategy):
    file = as_a_spreadsheet_saves_it(tmp_path / "a.csv")
    out = tmp_path / "run"
    ranks(2)(
        fine_tune, strategy, base, file, "--optimizer", "adamw", "--lr", 0.01, "--epochs", 5, "--out", out
    )
    best = read_run(out).result["best"]
    # Training goes on at a rate that spoils the weights.
    ranks(2)(
        fine_tune,
        strategy,
        base,
        file,
        "--resume",
        "--lr",
        3,
        "--epochs",
        6,
        "--lr-schedule",
        "constant",
        "--out",
        out,
    )
    assert read_run(out).result["best"] == best and best["top1"] == 100
    last = (out / "pretrained" / "model.safetensors").read_bytes()

    for folder in out / "best", out:
        ranks(2)(
            fine_tune, strategy, base, file, "--evaluate", "--init-from", out / "best.pt", "--out", folder
        )
    assert (out / "pretrained" / "model.safetensors").read_bytes() == last
    classify = transformers.pipeline("text-classification", str(out / "best" / "pretrained"), device="cpu")
    assert_same(classify.model.state_dict(), torch.load(out / "best.pt", weights_only=True))
    assert [each["label"] for each in classify(["the plot was dull", "the film was great"])] == list(MOODS)
