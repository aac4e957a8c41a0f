"""`--dataset text`, the built-in GPT, pretrained language models and the examples."""

import argparse
import ast
import contextlib
import json
import math
import os
import random
import re
import runpy
import shlex
import shutil
import sys
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import transformer_jobs
import transformers
from jobs import EVERY, ROOT, assert_same, read_run
from ranks import refusal, run_main
from torch.nn.functional import cross_entropy

from common import Job
from fourways.data import text
from fourways.data import tokens as token_files
from fourways.errors import UserError, is_explained
from fourways.models import gpt
from fourways.seeds import derive_seed

WORDS = ["a", "bad", "cafe", "had", "faded.", "big", "jade", "hid", "each", "cabbage."]
BOOK = " ".join(random.Random(0).choices(WORDS, k=150)).replace(". ", ".\n")
LENGTH = 16
RECIPE = [
    "--batch-size",
    12,
    "--epochs",
    1,
    "--lr-schedule",
    "constant",
    "--weight-decay",
    0,
    "--device",
    "cpu",
]


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_text(BOOK)
    return ["--dataset", "text", "--data-dir", tmp_path / "book.txt", "--seq-length", LENGTH, *RECIPE]


def plain_loop(model, tokens, forward):
    """Returns the perplexity on the last tenth."""
    runs = torch.tensor(tokens).unfold(0, LENGTH + 1, LENGTH)
    train, held_out = runs[: -(len(runs) // 10)], runs[-(len(runs) // 10) :]

    def loss(rows):
        return cross_entropy(forward(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(derive_seed(0, "order", 0)))
    for indices in order.split(12)[: len(train) // 12]:
        optimizer.zero_grad()
        loss(train[indices]).backward()
        optimizer.step()
    return math.exp(loss(held_out).item())


@EVERY
def test_the_gpt_on_bytes_equals_a_plain_loop(train, book, strategy):
    dense = ["--compress-ratio", 1] if strategy == "dgc" else []
    run = train(strategy, 3, "run", *book, "--model", "gpt:2,16", "--micro-batches", 2, *dense)
    torch.manual_seed(derive_seed(0, "model"))
    model = gpt.gpt(2, 16, 256, LENGTH)
    perplexity = plain_loop(model, list(BOOK.encode()), model)
    assert_same(run.weights, model.state_dict(), 1e-6)
    assert run.result["validation"]["perplexity"] == pytest.approx(perplexity, rel=1e-5)
    assert run.result["tokens_per_second"] == pytest.approx(LENGTH * run.result["samples_per_second"])
    assert json.loads((run.out / "model.json").read_text())["tokenizer"] == "bytes"


def test_the_gpt_cannot_see_ahead():
    model, tokens = gpt.gpt(2, 16, 10, 6), torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, 9, 9, 9]])
    one, other = model(tokens)
    assert torch.allclose(one[:3], other[:3], atol=1e-6) and not torch.allclose(one[3:], other[3:], atol=1e-3)


@pytest.mark.parametrize("strategy", ["oss", "pipeline"])
def test_a_pretrained_model_equals_a_plain_loop_and_opens_again(train, book, tmp_path, strategy):
    transformer_jobs.save_language_model(hub := tmp_path / "my model")
    run = train(strategy, 3, "run", *book, "--model", f"hf:{hub}", "--lr", 0.05)
    model = transformers.AutoModelForCausalLM.from_pretrained(hub)
    tokens = transformers.AutoTokenizer.from_pretrained(run.out / "pretrained").encode(BOOK)
    perplexity = plain_loop(model, tokens, lambda rows: model(rows).logits)
    assert run.result["validation"]["perplexity"] == pytest.approx(perplexity, rel=1e-5)
    opened = transformers.AutoModelForCausalLM.from_pretrained(run.out / "pretrained")
    assert_same(opened.state_dict(), model.state_dict(), 1e-6)


def load(path, model="gpt:1,8"):
    args = argparse.Namespace(
        dataset="text", data_dir=str(path), model=model, seq_length=2, dataset_size=None
    )
    return text.load(args, {}, continues=False)


def tokens_of(path, model="gpt:1,8"):
    sets = load(path, model)
    return sets.train.stream.file.path.read_bytes(), sets.notices


def sides(path):
    """The bytes that training sees, and those that validation predicts."""
    train, validation = (part.load_batch(torch.arange(len(part)), None) for part in load(path)[:2])
    return bytes(torch.cat(train).flatten().tolist()), bytes(validation[1].flatten().tolist())


@pytest.mark.parametrize("names", [
    ("train.txt", "valid.txt", "test.txt"), ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
    ("Train/1.txt", "Val/1.txt", "test/2.txt"), ("book.txt", "book_dev.txt", "book-Test2.txt"),
])  # fmt: skip
def test_files_that_are_named_for_a_split_are_honoured(tmp_path, names):
    for name, letter in zip(names, "abc", strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(letter * 101)
    trained, held_out = sides(tmp_path)
    assert set(trained) - set(b"\n") == set(b"a") and set(held_out) == set(b"bc\n")


def test_the_cache_is_private_and_follows_the_content(tmp_path):
    (path := tmp_path / "diary.txt").write_text("nobody else may read this")
    first = load(path)[0].stream.file.path
    stamp = path.stat()
    path.touch()
    assert load(path)[0].stream.file.path == first and first.parent.stat().st_mode & 0o077 == 0
    path.write_text("NOBODY ELSE MAY READ THIS")
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert tokens_of(path)[0] == b"NOBODY ELSE MAY READ THIS"


def test_a_plan_json_does_not_hide_its_folder(tmp_path):
    (tmp_path / "trip").mkdir()
    (tmp_path / "trip" / "plan.json").write_text("{}")
    (tmp_path / "trip" / "diary.txt").write_text("we left at dawn")
    assert tokens_of(tmp_path)[0] == b"we left at dawn"


def test_the_manual_is_pythons_own(train):
    job = [
        "--dataset",
        "manual",
        "--model",
        "gpt:1,8",
        "--seq-length",
        256,
        "--max-steps",
        1,
        "--device",
        "cpu",
    ]
    tokens = len("\n".join(topics.values()).encode())
    assert f"{tokens:,} tokens (bytes)" in train("ddp", 1, "run", *job).printed


def test_a_pretrained_model_from_a_function_needs_its_tokenizer_and_gets_a_lower_rate(
    ranks, train, book, tmp_path
):
    transformer_jobs.save_language_model(hub := tmp_path / "hub")
    hub = train("ddp", 1, "base", *book, "--model", f"hf:{hub}").out / "pretrained"
    start = "import transformers as t\n"
    start += f"def model(): return t.AutoModelForCausalLM.from_pretrained({str(hub)!r})\n"
    (tmp_path / "bare.py").write_text(start)
    (tmp_path / "whole.py").write_text(
        f"{start}def tokenizer(): return t.AutoTokenizer.from_pretrained({str(hub)!r})"
    )
    (why,) = ranks(1)(refusal, "ddp", *book, "--model", f"{tmp_path}/bare.py:model", "--out", tmp_path / "no")
    assert "define tokenizer()" in why
    job = [*book, "--model", f"{tmp_path}/whole.py:model"]
    run = train("ddp", 1, "run", *job, "--max-steps", 1)
    assert run.steps[0]["lr"] == 0.005
    (run.out / "pretrained" / "README.md").write_text("my model card")
    train("ddp", 1, "run", *job, "--resume")
    assert (run.out / "pretrained" / "README.md").read_text() == "my model card"


@pytest.mark.parametrize("saved", ["café\r\nau lait\r\n".encode(), "café\nau lait\n".encode("utf-8-sig")])
def test_line_ends_and_byte_order_marks_make_no_difference(tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved)
    assert tokens_of(tmp_path / "a.txt")[0] == "café\nau lait\n".encode()


def test_a_folder_is_read_in_order_without_what_is_not_text(tmp_path):
    files = {"b.md": "second", "a/1.TXT": "first", ".git/x": "no", ".DS_Store": "\0", "cover.jpg": "\0"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    tokens, notices = tokens_of(tmp_path)
    assert tokens == b"first\nsecond" and "1, such as" in notices[-1]
    (tmp_path / "b.md").write_text("edited!")
    assert tokens_of(tmp_path)[0] == b"first\nedited!"


@pytest.mark.parametrize(("saved", "why"), [
    ("some text".encode("utf-16"), "a.txt is not UTF-8"), ("café au lait".encode("latin-1"), "not UTF-8"),
    (b"", "0 tokens, too few"), (None, "No such file .*a.txt"),
])  # fmt: skip
def test_text_that_cannot_be_used_is_named(tmp_path, saved, why):
    if saved is not None:
        (tmp_path / "a.txt").write_bytes(saved)
    with pytest.raises((UserError, OSError), match=why) as caught:
        tokens_of(tmp_path / "a.txt")
    assert is_explained(caught.value)


def test_text_is_tokenized_in_pieces_as_if_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "PIECE", 20)
    (tmp_path / "a.txt").write_text(BOOK)
    pieces = list(token_files.pieces(tmp_path / "a.txt"))
    assert "".join(pieces) == BOOK and max(map(len, pieces)) < 40
    assert sum(len(piece.split()) for piece in pieces) == len(BOOK.split())


@pytest.mark.parametrize(("words", "why"), [
    ([], "gpt:4,256"), (["--model", "gpt:2"], "gpt:L,D"), (["--model", "resnet18"], "for images"),
    (["--model", "gpt2"], "hf:gpt2"), (["--model", "hf:/nowhere"], "a folder from save_pretrained"),
])  # fmt: skip
def test_a_model_that_does_not_suit_text_is_refused(ranks, book, tmp_path, words, why):
    assert why in ranks(1)(refusal, "ddp", *book, *words, "--out", tmp_path / "run")[0]


def test_without_transformers_the_error_is_one_line(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="transformers") as caught:
        tokens_of(ROOT / "LICENSE", "hf:gpt2")
    assert is_explained(caught.value)


def example_flags(name):
    doc = ast.get_docstring(ast.parse((ROOT / "examples" / name).read_text()))
    command = re.search(r"train_\w+\.py (.*)", doc, re.S)[1]
    return [
        word.replace("examples/", f"{ROOT}/examples/") for word in shlex.split(command.replace("\\\n", ""))
    ]


def test_the_job_example_learns_the_same_in_a_pipeline(train):
    sharded = train("oss", 2, "oss", *example_flags("job.py"), "--device", "cpu")
    staged = train("pipeline", 3, "pipeline", *example_flags("job.py"), "--device", "cpu")
    assert_same(staged.weights, sharded.weights, 1e-4)
    assert sharded.result["validation"]["top1"] > 85


def test_the_lora_example_lowers_distilgpt2s_perplexity(train, book):
    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    job = [*example_flags("lora.py"), *book, "--batch-size", 2, "--seq-length", 8, "--epochs", 2]
    run = train("pipeline", 2, "run", *job, "--micro-batches", 1, "--lr", 3e-3, "--balance", "5,3")
    first, second = (line["validation"]["perplexity"] for line in run.validations)
    assert second < first and "147,456 trainable" in run.printed
    assert all(os.path.getsize(path) < 3e6 for path in run.out.glob("checkpoints/step-*.pt"))


@pytest.mark.parametrize(("name", "saved"), [
    ("a.jsonl", b'{"id": 1, "text": "caf\\u00e9\\nau"}\n{"text": "lait"}'),
    ("a.json", b'{"text": "caf\\u00e9\\nau"}\n{"text": "lait"}\n'),
    ("A.JSONL", '\ufeff{"text": "café\\nau"}\r\n \r\n{"text": ""}\r\n{"text": "lait"}\r\n'.encode()),
])  # fmt: skip
def test_each_record_of_json_lines_is_a_document(tmp_path, name, saved):
    (tmp_path / name).write_bytes(saved)
    assert tokens_of(tmp_path / name)[0] == tokens_of(tmp_path)[0] == "café\nau\nlait".encode()


@pytest.mark.parametrize(("line", "why"), [
    (b'{"text": "cut', "JSONDecodeError"), (b'{"text": "caf\xe9"}', "in UTF-8"),
    (b'{"text": "half \\ud83d"}', "UnicodeEncodeError"),
    (b'{"prompt": "a", "answer": "b"}', "examples/instructions.py"),
    (b'["text"]', "examples/instructions.py"),
])  # fmt: skip
def test_a_bad_record_is_named_by_its_line(tmp_path, line, why):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(UserError, match=f"a.jsonl, line 3, .*{why}"):
        tokens_of(tmp_path)


def test_runs_are_never_part_of_the_corpus_and_another_corpus_is_refused(train, ranks, book, tmp_path):
    job = [*book, "--data-dir", tmp_path, "--model", "gpt:1,8", "--max-steps", 1]
    runs = [train("ddp", 1, f"runs/{name}", *job) for name in "ab"]
    assert all(f"{len(BOOK)} tokens" in run.printed for run in runs)
    assert "resuming" in train("ddp", 1, "runs/a", *job, "--resume").printed
    (tmp_path / "book.txt").write_text(BOOK[:-1] + "?")
    assert "the data is not" in ranks(1)(refusal, "ddp", *job, "--resume", "--out", runs[0].out)[0]


def test_a_resume_notices_one_changed_token_of_a_long_text(train, ranks, book, tmp_path):
    long = " ".join(random.Random(0).choices(WORDS, k=45_000))
    (path := tmp_path / "long.txt").write_text(long)
    job = [*book, "--data-dir", path, "--model", "gpt:1,8", "--max-steps", 1, "--dataset-size", 64]
    run = train("ddp", 1, "run", *job)
    path.write_text(long[0] + "?" + long[2:])
    assert "the data is not" in ranks(1)(refusal, "ddp", *job, "--resume", "--out", run.out)[0]


def test_when_nothing_is_left_the_files_are_named(tmp_path):
    (tmp_path / "book.pdf").write_text("%PDF")
    with pytest.raises(UserError, match="0 tokens.*book.pdf"):
        tokens_of(tmp_path)


def test_runs_start_with_the_first_token_and_the_cache_follows_the_normaliser(tmp_path):
    (tmp_path / "a.txt").write_text("W5 W6 W7 W8 W9")
    for lowercase, expected in (False, [0, 0]), (True, [6, 7]):
        model = transformer_jobs.save_word_model(tmp_path / "hub", lowercase=lowercase)
        data, *_ = load(tmp_path / "a.txt", model)
        inputs, targets = data.load_batch(torch.tensor([0]), None)
        assert (inputs.tolist(), targets.tolist()) == ([[1, expected[0]]], [expected])


def test_a_token_beyond_the_embedding_is_refused_only_if_it_occurs(train, ranks, book, tmp_path):
    job = [*book, "--model", transformer_jobs.save_word_model(tmp_path / "hub", words=32), "--batch-size", 2]
    words = " ".join(f"w{number}" for number in random.Random(0).choices(range(20, 30), k=60))
    (tmp_path / "book.txt").write_text(words)
    assert train("ddp", 1, "run", *job, "--max-steps", 1).result["steps"] == 1
    (tmp_path / "book.txt").write_text(words + " w30")
    assert "knows 30 tokens" in ranks(1)(refusal, "ddp", *job, "--out", tmp_path / "no")[0]


def run_while_moving(hub, *flags):
    validate = Job.validate
    mock.patch.object(Job, "validate", lambda job: (shutil.move(hub, f"{hub}-moved"), validate(job))).start()
    with contextlib.suppress(UserError):  # of the export, which comes last
        run_main("ddp", *flags)


def test_a_pretrained_folder_may_move_and_its_float32_weights_reach_the_masters(train, ranks, book, tmp_path):
    transformer_jobs.save_language_model(hub := tmp_path / "hub")
    job = [*book, "--precision", "bf16-weights", "--lr", 0]
    ranks(1)(run_while_moving, hub, *job, "--model", f"hf:{hub}", "--max-steps", 1, "--out", tmp_path / "run")
    assert (tmp_path / "run" / "result.json").exists()
    run = train("oss", 2, "run", *job, "--model", f"hf:{hub}-moved", "--resume")
    saved = torch.load(max(run.out.glob("checkpoints/step-*.pt")), weights_only=True)["optimizer"]
    original = transformers.AutoModelForCausalLM.from_pretrained(f"{hub}-moved").state_dict()
    masters = {name: state["master"] for name, state in saved.items() if "master" in state}
    assert len(masters) > 20
    assert_same(masters, {name: original[name] for name in masters})


def run_with_environment(values, *flags):
    with mock.patch.dict(os.environ, values):
        run_main(*flags)


@EVERY
def test_the_instructions_example_learns_from_the_answers_alone(ranks, tmp_path, strategy):
    hub = transformer_jobs.save_word_model(tmp_path / "hub")
    chat = [{"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w7"}]
    records = [{"prompt": "w3", "answer": "w8 w9"}] * 4 + [{"messages": chat * 2}] * 5
    records += [{"prompt": "w3", "answer": "w4", "id": 1}]  # its hash puts this one alone into validation
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, records)))
    environment = {"INSTRUCTIONS": str(tmp_path / "own.jsonl"), "MODEL": hub[3:]}
    job = [*example_flags("instructions.py"), "--model", hub, "--batch-size", 9, "--device", "cpu"]
    ranks(2)(run_with_environment, environment, strategy, *job, "--max-steps", 1, "--out", tmp_path / "run")
    run = read_run(tmp_path / "run")
    # This tokenizer reads "user", "assistant" and ":" as w0. w1 starts a text, and w2 ends an answer.
    pair, turn = [1, 0, 0, 3, 0, 0, 8, 9, 2], [0, 0, 5, 6, 0, 0, 7, 2]
    tokens = torch.tensor([pair + [0] * 8] * 4 + [[1, *turn, *turn]] * 5)
    labels = tokens.where(torch.isin(tokens, torch.tensor([2, 7, 8, 9])), -100)
    expected = transformers.AutoModelForCausalLM.from_pretrained(hub[3:])(tokens, labels=labels).loss
    assert run.steps[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_the_instructions_example_names_an_empty_file(tmp_path, monkeypatch):
    (tmp_path / "own.jsonl").write_text("\n")
    monkeypatch.setenv("INSTRUCTIONS", str(tmp_path / "own.jsonl"))
    monkeypatch.setenv("MODEL", transformer_jobs.save_word_model(tmp_path / "hub").removeprefix("hf:"))
    with pytest.raises(UserError, match=r"own\.jsonl is empty"):
        runpy.run_path(str(ROOT / "examples" / "instructions.py"))["data"]()
