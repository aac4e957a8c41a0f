"""Models of the transformers library train as `model(**batch).loss.backward()` does in one process."""

import functools
import json

import peft
import pytest
import torch
import transformer_jobs
import user_job
from jobs import EVERY, HELPERS, assert_same
from ranks import refusal

from fourways.cut import cut
from fourways.seeds import derive_seed

FILE = HELPERS / "transformer_jobs.py"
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


@pytest.mark.parametrize(("name", "schedule"), [
    ("gpt2", "1f1b"), ("llama", "zero-bubble"), ("llama", "gpipe"), ("bert", "zero-bubble-h2"),
    ("vit", "zero-bubble"),
])  # fmt: skip
def test_each_family_in_a_pipeline(train, name, schedule):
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
    assert "with the frozen weights, is missing" in why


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


def one_step(model, batch):
    model(**batch).loss.backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    return model.state_dict()


ONE_STEP = [
    "--dataset",
    f"{FILE}:sentences",
    "--batch-size",
    24,
    "--epochs",
    1,
    "--weight-decay",
    0,
    "--device",
    "cpu",
]


@EVERY
@pytest.mark.parametrize("collate", ["packed", "doubled"])
def test_rows_that_are_not_samples_equal_one_process(train, strategy, collate):
    job = [*ONE_STEP, "--model", f"{FILE}:uncached_llama", "--collate", f"{FILE}:{collate}"]
    job += ["--micro-batches", 2]
    run = train(strategy, 3, "run", *job, *DENSE.get(strategy, []))
    torch.manual_seed(derive_seed(0, "model"))
    model, batch = (
        transformer_jobs.uncached_llama(),
        getattr(transformer_jobs, collate)(transformer_jobs.sentences()[0]),
    )
    assert_same(run.weights, one_step(model, batch), 2e-6)


def test_a_task_that_hf_cannot_guess_points_to_an_own_file(ranks, tmp_path):
    job = [
        *ONE_STEP,
        "--model",
        transformer_jobs.save_word_model(tmp_path / "hub"),
        "--collate",
        f"{FILE}:tagged",
    ]
    (message,) = ranks(1)(refusal, "ddp", *job, "--out", tmp_path / "run")
    assert "not the text's own tokens" in message and "FILE.py:function" in message


def test_several_labels_a_sample_train_a_classifier_whose_new_head_follows_the_seed(train, tmp_path):
    transformer_jobs.bert().save_pretrained(tmp_path / "hub")
    job = [*ONE_STEP, "--model", f"hf:{tmp_path / 'hub'}", "--collate", f"{FILE}:several_labels", "--lr", 0]
    one, other = (
        train("ddp", 1, str(seed), *job, "--seed", seed).weights["classifier.weight"] for seed in (0, 1)
    )
    assert len(one) == 2 and not torch.equal(one, other)


def test_a_routers_loss_is_kept_on_text(train, tmp_path):
    (tmp_path / "a.txt").write_bytes(text := bytes(range(40, 57)))
    job = [
        "--dataset",
        "text",
        "--data-dir",
        tmp_path / "a.txt",
        "--seq-length",
        8,
        "--batch-size",
        1,
        "--epochs",
        1,
    ]
    run = train("ddp", 1, "run", *job, "--model", f"{FILE}:mixtral", "--device", "cpu")
    torch.manual_seed(derive_seed(0, "model"))
    tokens = torch.tensor([list(text)])
    expected = transformer_jobs.mixtral()(tokens[:, :8], labels=tokens[:, :8], shift_labels=tokens[:, 1:9])
    assert expected.aux_loss > 1 and run.steps[0]["loss"] == pytest.approx(expected.loss.item(), rel=1e-5)


@pytest.mark.parametrize("kind", ["blocks", "traced"])
def test_a_cut_follows_the_switches_of_the_models_own_modules(kind):
    torch.manual_seed(0)
    base, targets, inputs = (
        transformer_jobs.uncached_llama(),
        ["q_proj", "lm_head", "embed_tokens"],
        torch.arange(12).view(2, 6),
    )
    if kind == "traced":
        base, targets, inputs = user_job.mlp(7), ["first", "head"], torch.randn(2, 6)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    layers = cut(base if kind == "traced" else model, sample=inputs)
    logits = [getattr(outputs, "logits", outputs) for outputs in (layers(inputs), model(inputs))]
    with model.disable_adapter():
        logits += [getattr(outputs, "logits", outputs) for outputs in (layers(inputs), model(inputs))]
    torch.testing.assert_close(logits[::2], logits[1::2])
    assert not torch.allclose(logits[0], logits[2])
