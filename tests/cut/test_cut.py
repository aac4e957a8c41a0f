"""Cutting a model into layers leaves it the same model."""

import copy

import pytest
import torch
import torch.distributed as dist
import torchvision
from jobs import TINY, assert_same
from odd_jobs import Residual
from torch import nn
from torch.nn.utils import prune

from fourways.cut import cut
from fourways.models import named
from train_pipeline import Pipeline

FAMILIES = [
    "alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "efficientnet_v2_s", "googlenet",
    "inception_v3", "maxvit_t", "mnasnet0_5", "mobilenet_v2", "mobilenet_v3_small", "regnet_y_400mf",
    "resnet18", "resnext50_32x4d", "shufflenet_v2_x0_5", "squeezenet1_1", "swin_t", "swin_v2_t",
    "vgg11_bn", "vit_b_32",
]  # fmt: skip


def test_every_family_is_covered():
    def family(name):
        return torchvision.models.get_model_builder(name).__module__

    classifiers = torchvision.models.list_models(torchvision.models)
    assert {family(name) for name in FAMILIES} == {family(name) for name in classifiers}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_cut_model_is_the_model(name):
    side = {"inception_v3": 299, "maxvit_t": 224}.get(name, 64)
    model = named.torchvision_model(name, 3, side)
    inputs = torch.randn(2, 3, side, side)
    for param in model.parameters():  # some heads start at zero, which would hide any error
        if not param.any():
            param.data += 0.01
    layers = cut(copy.deepcopy(model, {id(param): param for param in model.parameters()}))
    assert len(layers) >= 8
    for training in True, False:
        outputs = []
        for net in model, layers:
            torch.manual_seed(0)
            with torch.no_grad():
                outputs.append(net.train(training)(inputs))
        torch.testing.assert_close(*outputs)
    assert layers.state_dict().keys() == model.state_dict().keys()
    assert_same(
        layers.named_buffers(), {name: model.get_buffer(name) for name, _ in layers.named_buffers()}, 1e-5
    )
    assert dict(layers.named_parameters()).keys() == dict(model.named_parameters()).keys()


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(11, 8)
        self.places = nn.Parameter(torch.randn(1, 9, 8))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True) for _ in range(2)
        )
        self.register_buffer("future", torch.ones(9, 9).triu(1).bool(), persistent=False)
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(8, 11)

    def forward(self, tokens, mask=None):
        length = tokens.shape[1]
        x = self.tokens(tokens) + self.places[:, :length]
        for block in self.blocks:
            x = block(x, self.future[:length, :length] if mask is None else mask)
        return self.head(x * torch.tensor(0.5)).transpose(1, 2)


def transformer(schedule):
    torch.manual_seed(0)
    reference = Transformer().double()
    layers = cut(copy.deepcopy(reference))
    pipe = Pipeline(layers, torch.randint(11, (6, 9)), micro_batches=3, schedule=schedule)
    ours = torch.optim.SGD(pipe.parameters(), 0.1, momentum=0.9)
    theirs = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.9)
    for length in 9, 5, 9:
        tokens = torch.randint(11, (7, length))
        pipe.train_step(tokens, tokens.roll(-1, 1), nn.functional.cross_entropy, ours)
        nn.functional.cross_entropy(reference(tokens), tokens.roll(-1, 1)).backward()
        theirs.step()
        theirs.zero_grad()
    outputs, weights = pipe.predict(tokens), pipe.gather_state_dict()
    if pipe.last:
        torch.testing.assert_close(outputs, reference.eval()(tokens).detach())
    if dist.get_rank() == 0:
        assert_same(weights, reference.state_dict(), 1e-10)
        Transformer().load_state_dict(weights, strict=True)


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_a_transformer_on_tokens_in_three_stages(ranks, schedule):
    ranks(3)(transformer, schedule)


def test_an_untraceable_model_gets_the_remedy():
    class Moody(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(ValueError, match="Moody cannot be cut: torch.fx cannot trace .* nn.Sequential"):
        cut(Moody())


@pytest.mark.parametrize("name", ["amoebanet-d:3,16", "resnet18", "mnasnet0_5"])
def test_the_pipeline_writes_the_model_of_one_process(train, name):
    flags = [*TINY, "--model", name, "--image-size", 32, "--dataset-size", 16, "--micro-batches", 2]
    flags += ["--epochs", 1]
    piped = train("pipeline", 3, "piped", *flags, "--schedule", "zero-bubble", "--balance", "size")
    if name != "mnasnet0_5":  # it has dropout; it is here as it loads only with its version mark
        assert_same(piped.weights, train("ddp", 1, "alone", *flags).weights, 1e-5)
    if "amoebanet" not in name:
        torchvision.models.get_model(name, num_classes=10).load_state_dict(piped.weights, strict=True)


def test_an_unchecked_cut_runs_the_later_blocks_only_once():
    calls = []

    class Block(nn.Linear):
        def forward(self, x):
            calls.append(self.out_features)
            return super().forward(x)

    class Narrowing(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block(width + 1, width) for width in (6, 5, 4, 3))
            self.head = nn.Linear(3, 2)

        def forward(self, x):
            x = x if x.isfinite().all() else -x  # which cannot be traced
            for block in self.blocks:
                x = block(x)
            return self.head(x)

    model, sample = Narrowing(), torch.randn(2, 7)
    layers = cut(model, 2, sample, check=False)
    assert calls.count(4) == calls.count(3) == 1
    torch.testing.assert_close(layers(sample), model(sample))


class Penalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.first(x)) + sum(param.square().sum() for param in self.parameters())


@pytest.mark.parametrize("sample", [None, torch.ones(2, 4)])
def test_weights_that_tracing_would_freeze_into_a_constant_are_refused(sample):
    with torch.no_grad(), pytest.raises(ValueError, match="cannot be cut.*into a constant"):
        cut(Penalised(), sample=sample)


def test_a_cut_whose_check_cannot_run_is_refused():
    with pytest.raises(ValueError, match="cannot be cut.*shapes cannot be multiplied"):
        cut(Residual(4), sample=torch.ones(2, 5))


def test_a_pruned_model_is_cut():
    model, sample = Residual(4), torch.randn(3, 6)
    prune.l1_unstructured(model[1], "weight", 0.5)
    torch.testing.assert_close(cut(model, sample=sample)(sample), model(sample))


class AsksItsDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, inputs):
        return self.second(self.first(inputs).to(next(self.parameters()).device))


def test_a_traced_device_follows_its_layer():
    model = AsksItsDevice()
    layers = cut(model, 2, torch.randn(2, 3))
    assert layers.state_dict().keys() == model.state_dict().keys()
    assert layers.to("meta")(torch.randn(2, 3, device="meta")).is_meta
