"""What a run takes from trained weights: a lower rate, and a classifier's labels and preprocessing."""

import json

import pytest
import torch
import torchvision
import transformer_jobs
import transformers
from photos import tree
from PIL import Image
from ranks import refusal
from torch import nn
from torch.nn.functional import cross_entropy

from fourways.models.builder import in_train_mode, is_trained

LABELS = ["Dog", "owl", "cat"]


def test_the_weights_show_whether_they_were_trained():
    resnet = torchvision.models.resnet18(zero_init_residual=True)
    resnet(torch.randn(2, 3, 32, 32))  # which moves only the statistics
    named = transformer_jobs.llama()
    named.name_or_path = "from/its-config"
    drawn = nn.BatchNorm1d(8)
    nn.init.normal_(drawn.weight, 1, 0.02)
    for model in resnet, nn.Sequential(named), drawn:
        assert not is_trained(model)
        for param in model.parameters():
            param.detach().add_(torch.randn_like(param), alpha=1e-3)
        assert is_trained(model)


def test_a_loaded_backbone_trains_unless_it_is_frozen():
    model = nn.Sequential(
        transformer_jobs.gpt2().eval(), transformer_jobs.gpt2().eval().requires_grad_(False)
    )
    in_train_mode(model)
    assert [{module.training for module in part.modules()} for part in model] == [{True}, {False}]


def save_classifier(path):
    torch.manual_seed(0)
    model = transformer_jobs.vit().eval()
    nn.init.normal_(model.classifier.weight)
    nn.init.normal_(model.classifier.bias)
    model.config.id2label = dict(enumerate(LABELS))
    model.save_pretrained(path)
    processor = transformers.ViTImageProcessor(size={"height": 8, "width": 8}, image_mean=[0.1, 0.7, 0.5])
    processor.save_pretrained(path)
    return model, processor


def own_loss(model, processor, root):
    paths = sorted(root.glob("val/*/*.png"))
    labels = {name.lower(): label for label, name in model.config.id2label.items()}
    pixels = processor([Image.open(path) for path in paths], return_tensors="pt")["pixel_values"]
    return cross_entropy(
        model(pixels).logits, torch.tensor([labels[path.parent.name] for path in paths])
    ).item()


def job(tmp_path, classes):
    flags = ["--dataset", "folder", "--data-dir", tree(tmp_path / "photos", classes=classes)]
    return [*flags, "--model", f"hf:{tmp_path}/vit", "--batch-size", 6, "--num-workers", 0, "--device", "cpu"]


def test_a_classifier_is_scored_and_exported_with_its_own_labels_and_preprocessing(train, tmp_path):
    model, processor = save_classifier(tmp_path / "vit")
    flags = job(tmp_path, ["cat", "dog", "owl"])
    scored = train("ddp", 2, "scored", *flags, "--evaluate").result["validation"]["loss"]
    assert scored == pytest.approx(own_loss(model, processor, tmp_path / "photos"), rel=1e-5)

    run = train("oss", 2, "run", *flags, "--epochs", 1)
    model = transformers.AutoModelForImageClassification.from_pretrained(run.out / "pretrained")
    processor = transformers.AutoImageProcessor.from_pretrained(run.out / "pretrained")
    assert run.result["validation"]["loss"] == pytest.approx(
        own_loss(model, processor, tmp_path / "photos"), rel=1e-5
    )
    assert json.loads((run.out / "model.json").read_text())["image_size"] == 8


def test_an_earlier_releases_run_keeps_its_preprocessing(train, tmp_path):
    save_classifier(tmp_path / "vit")
    flags = [*job(tmp_path, ["cat", "dog", "owl"]), "--image-size", 8]
    (path,) = (train("ddp", 1, "run", *flags, "--max-steps", 1).out / "checkpoints").iterdir()
    saved = torch.load(path, weights_only=True)
    split = saved.pop("split")
    torch.save(saved | {"pictures": [split[key] for key in ("trained", "held_out", "marks")]}, path)
    out = train("ddp", 1, "run", "--resume").out
    assert json.loads((out / "model.json").read_text())["mean"] == [0.485, 0.456, 0.406]


@pytest.mark.parametrize("classes", [["cat", "dog", "emu"], ["cat", "dog"]])
def test_a_classifier_is_not_scored_on_other_classes(ranks, tmp_path, classes):
    save_classifier(tmp_path / "vit")
    (why,) = ranks(1)(refusal, "ddp", *job(tmp_path, classes), "--evaluate", "--out", tmp_path / "run")
    assert "has the labels ['Dog', 'owl', 'cat']" in why
