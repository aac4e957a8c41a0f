"""Models of the transformers library train as `model(**batch).loss.backward()` does in one process."""

import functools
import json

import pytest
import torch
import transformer_jobs
from jobs import EVERY, ROOT, assert_same
from pipelines import EVERY_SCHEDULE
from ranks import refusal

from common import derive_seed
from support.cut import cut

FILE = ROOT / "tests" / "transformer_jobs.py"
DATA = {"bert": ("sentences", "pad_with_a_class"), "vit": ("pictures", "stack")}
DENSE = {"dgc": ["--compress-ratio", 1]}


def flags(model):
    data, collate = DATA.get(model, ("sentences", "pad"))
    words = ["--model", f"{FILE}:{model}", "--dataset", f"{FILE}:{data}", "--device", "cpu", "--epochs", 2]
    words += [] if collate == "stack" else ["--collate", f"{FILE}:{collate}"]
    return [*words, "--batch-size", 8, "--micro-batches", 3, "--lr-schedule", "constant", "--weight-decay", 0]


@functools.cache
def one_process(name):
    data, collate = (getattr(transformer_jobs, part) for part in DATA.get(name, ("sentences", "pad")))
    torch.manual_seed(derive_seed(0, "model"))
    model, (train, validation) = getattr(transformer_jobs, name)().train(), data()
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05, 0.9), []
    for epoch in range(2):
        generator = torch.Generator().manual_seed(derive_seed(0, "order", epoch))
        for indices in torch.randperm(24, generator=generator).split(8):
            optimizer.zero_grad()
            losses.append(model(**collate([train[i] for i in indices])).loss)
            losses[-1].backward()
            optimizer.step()
    return model.state_dict(), [loss.item() for loss in losses], model.eval()(**collate(validation)).loss


def assert_as_one_process(run, name):
    weights, losses, validation = one_process(name)
    assert_same(run.weights, weights, 2e-6)
    assert [line["loss"] for line in run.steps] == pytest.approx(losses, abs=2e-6)
    scores = run.result["validation"]
    assert scores["loss"] == pytest.approx(validation.item(), abs=2e-6)
    if name in DATA:
        assert scores["top1"] is not None and scores["top5"] is None and "perplexity" not in scores
    else:
        assert scores["perplexity"] == pytest.approx(validation.exp().item(), rel=1e-5)
        assert run.result["tokens_per_second"] > 0
    assert "warning" not in run.printed


@EVERY_SCHEDULE
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "vit"])
def test_each_family_under_each_schedule(train, name, schedule):
    assert_as_one_process(train("pipeline", 3, "run", *flags(name), "--schedule", schedule), name)


@EVERY
@pytest.mark.parametrize("name", ["gpt2", "lora", "reentrant"])
def test_padding_lora_and_checkpointing_in_all_four(train, strategy, name):
    own = ["--schedule", "zero-bubble"] if strategy == "pipeline" else DENSE.get(strategy, [])
    assert_as_one_process(train(strategy, 3, "run", *flags(name), *own), name)


def test_tied_weights_on_replicas_of_a_pipeline_are_stored_once(train):
    run = train("pipeline", 4, "run", *flags("gpt2"), "--stages", 2)
    assert_as_one_process(run, "gpt2")
    assert run.weights["lm_head.weight"].data_ptr() == run.weights["transformer.wte.weight"].data_ptr()


@pytest.mark.parametrize(("first", "second"), [("oss", "pipeline"), ("pipeline", "ddp")])
def test_frozen_weights_are_counted_and_saved_once(train, first, second):
    early = train(first, 3, "run", *flags("lora"), "--save-every", 1, "--max-steps", 4)
    assert "336 trainable" in early.printed and "frozen" in early.printed
    (frozen,) = (early.out / "checkpoints").glob("frozen-*.pt")
    saved = torch.load(early.out / "checkpoints" / "step-000000004.pt", weights_only=True)
    assert saved["frozen"] == frozen.name and all("lora_" in name for name in saved["model"])
    assert_as_one_process(train(second, 3, "run", *flags("lora"), "--resume"), "lora")


def test_a_checkpoint_without_its_frozen_weights_says_so(ranks, train):
    out = train("ddp", 1, "run", *flags("lora"), "--max-steps", 1).out
    next(out.glob("checkpoints/frozen-*.pt")).unlink()
    (why,) = ranks(1)(refusal, "ddp", *flags("lora"), "--out", out, "--resume")
    assert "put that file beside it" in why


def test_a_cut_that_would_differ_is_refused():
    with pytest.raises(ValueError, match="Relaying cannot be cut.*at its blocks.*nn.Sequential"):
        cut(transformer_jobs.Relaying(), sample=torch.randn(2, 4))


def test_samples_that_need_collate_say_so(ranks, tmp_path):
    words = [
        "--model",
        f"{FILE}:gpt2",
        "--dataset",
        f"{FILE}:sentences",
        "--batch-size",
        8,
        "--out",
        tmp_path,
    ]
    assert "--collate" in ranks(1)(refusal, "ddp", *words)[0]


def test_a_pretrained_image_model_gets_a_new_head_and_its_preprocessing(train, tmp_path):
    import transformers

    transformer_jobs.vit().save_pretrained(tmp_path / "hub")
    job = ["--model", f"hf:{tmp_path / 'hub'}", "--image-size", 8, "--dataset-size", 32, "--batch-size", 16]
    run = train("pipeline", 3, "run", *job, "--epochs", 1, "--device", "cpu")
    opened = transformers.AutoModelForImageClassification.from_pretrained(run.out / "pretrained")
    assert_same(opened.state_dict(), run.weights)
    assert opened.config.num_labels == json.loads((run.out / "model.json").read_text())["num_classes"] == 10
