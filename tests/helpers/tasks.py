"""Jobs of eight samples that are not plain classification, each with the loss that its author means."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.data import TensorDataset, default_collate, random_split

WEIGHT = torch.tensor([0.2, 1, 3, 8])


class Task(NamedTuple):
    model: Any
    data: Any
    loss: Any = None  # for --loss
    meant: Any = F.cross_entropy
    collate: Any = None


def table(rows=8):
    features = torch.randn(rows, 6, generator=torch.Generator().manual_seed(0))
    return TensorDataset(features, features[:, :4].argmax(1))


def with_targets(target_of):
    return [(features, target_of(features, label)) for features, label in table()]


def mlp(num_classes=4):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, num_classes))


def four_outputs():
    return mlp()


def one_output():
    return mlp(1)


def asks_for_classes(num_classes):
    return mlp(num_classes)


def amounts():
    return with_targets(lambda features, _: features.sum().double())


def yes_or_no():
    return with_targets(lambda _, label: label % 2)


def tags():
    return with_targets(lambda features, _: (features[:4] > 0).float())


def split_in_three():
    return random_split(table(14), [8, 3, 3], torch.Generator().manual_seed(0))


def two_targets():
    return with_targets(lambda features, label: {"kind": label, "size": features.sum()})


def two_losses(outputs, targets):
    return F.cross_entropy(outputs, targets["kind"]) + F.mse_loss(outputs[:, 0], targets["size"])


def boxes():
    return with_targets(lambda features, label: {"boxes": features[:4].expand(int(label), 4)})


def as_a_list(samples):
    return torch.stack([features for features, _ in samples]), [target for _, target in samples]


def box_loss(outputs, targets):
    pairs = zip(outputs, targets, strict=True)
    return torch.stack([(row - target["boxes"]).square().sum() for row, target in pairs]).mean()


def in_pairs(samples):
    """As Mixup does, it needs an even number of samples and makes the labels soft."""
    assert len(samples) % 2 == 0
    features, labels = default_collate(samples)
    return features, 0.9 * F.one_hot(labels, 4) + 0.025


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, 5, dtype=torch.cfloat) / 3)

    def forward(self, inputs):
        return torch.fft.irfft(torch.fft.rfft(inputs) @ self.weight)


def fourier():
    return mlp().insert(1, Spectral())


class NamesItsOutput(nn.Sequential):
    def forward(self, inputs):
        return {"out": super().forward(inputs)}


def named_output():
    return NamesItsOutput(*mlp())


def sentences():
    """Each has from two to six labels."""
    tokens = torch.randint(4, (8, 6), generator=torch.Generator().manual_seed(1))
    labels = [row.masked_fill(torch.arange(6) > 1 + 3 * i % 5, -100) for i, row in enumerate(tokens)]
    return [{"tokens": row, "labels": own} for row, own in zip(tokens, labels, strict=True)]


class WithLoss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.embed, self.head, self.loss = nn.Embedding(4, 8), nn.Linear(8, 4), loss
        prune.l1_unstructured(self.head, "weight", 0.25)

    def forward(self, tokens, labels):
        return self.loss(self.head(self.embed(tokens)).transpose(1, 2), labels)


def each(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


def own_weights():
    return WithLoss(lambda logits, labels: F.cross_entropy(logits, labels, WEIGHT))


def own_ignore_index():
    return WithLoss(lambda logits, labels: F.cross_entropy(logits, labels, ignore_index=3) * 2)


def own_shift():
    return WithLoss(
        lambda logits, labels: each(logits[..., :-1], labels[:, 1:]).sum() / (labels[:, 1:] >= 0).sum()
    )


def own_by_sample():
    return WithLoss(lambda logits, labels: each(logits, labels).sum(1).mean())


def own_sum():
    return WithLoss(lambda logits, labels: each(logits, labels).sum())


def marked_sentences():
    """Here class 3 stands for "not labelled"."""
    return [
        sample | {"labels": sample["labels"].masked_fill(sample["labels"] < 0, 3)} for sample in sentences()
    ]


RIGHT = {
    "mse": Task(one_output, amounts, "mse", lambda o, t: F.mse_loss(o[:, 0], t.float())),
    "yes or no": Task(
        one_output,
        yes_or_no,
        "binary-cross-entropy",
        lambda o, t: F.binary_cross_entropy_with_logits(o[:, 0], t.float()),
    ),
    "tags": Task(mlp, tags, "binary-cross-entropy", F.binary_cross_entropy_with_logits),
    "random_split": Task(four_outputs, split_in_three),
    "two targets": Task(mlp, two_targets, two_losses, two_losses),
    "boxes": Task(four_outputs, boxes, box_loss, box_loss, as_a_list),
    "even batches": Task(mlp, table, collate=in_pairs),
    "complex weights": Task(fourier, table),
    "own class weights": Task(own_weights, sentences),
    "own ignore_index": Task(own_ignore_index, marked_sentences),
    "own shift": Task(own_shift, sentences),
    "own mean over samples": Task(own_by_sample, sentences),
}
REFUSED = {
    "one output": (Task(one_output, yes_or_no), "--loss"),
    "amounts": (Task(four_outputs, amounts), "--loss"),
    "tags": (Task(mlp, tags), "--loss"),
    "named output": (Task(named_output, table), "--loss"),
    "mse of labels": (Task(four_outputs, table, "mse"), "one output for each target"),
    "own sum": (Task(own_sum, sentences), "(mean, count)"),
    "classes": (Task(asks_for_classes, two_targets, two_losses), "--num-classes"),
}
