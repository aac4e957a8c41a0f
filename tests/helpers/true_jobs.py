"""Jobs whose results depend on what no guess can tell: rows, modes, buffers, counts and dimensions."""

import os
import signal
import time

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def table():
    inputs = torch.randn(24, 6, generator=seeded(0))
    labels = inputs[:, :3].argmax(1)
    return TensorDataset(inputs[:12], labels[:12]), TensorDataset(inputs[12:], labels[12:])


def table_alone():
    return table()[0]


def around(middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), middle, nn.Tanh(), nn.Linear(8, 3))


# Frames that lie end to end.


def clips():
    return [(torch.randn(1 + n % 4, 6, generator=seeded(n)), n % 3) for n in range(12)]


def end_to_end(samples):
    frames, labels = zip(*samples, strict=True)
    return (torch.cat(frames), torch.tensor([len(own) for own in frames])), torch.tensor(labels)


def by_frame(samples):
    (frames, lengths), labels = end_to_end(samples)
    return frames, labels.repeat_interleave(lengths)


class Pool(nn.Module):
    def forward(self, inputs):
        frames, lengths = inputs
        return torch.stack([own.mean(0) for own in frames.split(lengths.tolist())])


def pooling():
    return nn.Sequential(Pool(), *plain())


def plain():
    return around(nn.Identity())


def by_hand(outputs, targets):
    return cross_entropy(outputs, targets, reduction="none").mean()


# Modes and buffers.


def fixed_statistics():
    return around(nn.BatchNorm1d(8).eval())


def wholly_in_eval_mode():
    return around(nn.BatchNorm1d(8)).eval()


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))
        self.last = 0.0

    def forward(self, inputs):
        if self.training:
            self.centre.lerp_(inputs.detach().mean(0), 0.5)
            self.last = inputs[0, 0].item()
        return (inputs - self.centre) * (1 + self.last)

    def get_extra_state(self):
        return self.last

    def set_extra_state(self, state):
        self.last = state


def centred():
    return around(Centre())


class OddBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("edges", torch.eye(8).roll(1, 0).to_sparse())
        self.register_buffer("scale", torch.full((8,), 0.5).to(torch.float8_e4m3fn))
        self.register_buffer("history", torch.zeros(0))

    def forward(self, inputs):
        if self.training:
            self.history = torch.cat([self.history, inputs.detach().mean()[None]])
        return torch.sparse.mm(self.edges, inputs.T).T * self.scale.float() + self.history.sum()


def odd_buffers():
    return around(OddBuffers())


# A model's own loss.


def tagged():
    """The first six are not padded."""
    words = torch.randint(5, (12, 7), generator=seeded(0))
    lengths = torch.tensor([7] * 6 + [1, 2, 6, 3, 1, 4])
    labels = words.flip(1).where(torch.arange(7) < lengths[:, None], -100)
    return [{"words": words[n], "labels": labels[n]} for n in range(12)]


def tagged_from_the_start():
    return tagged()[::-1]


class Tagger(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(5, 8)
        self.head = nn.Linear(8, 5)
        self.loss = loss

    def forward(self, words, labels):
        logits = self.head(self.words(words).tanh())
        if not self.training:
            return {"logits": logits}
        return {"loss": self.loss(logits.flatten(0, 1), labels.flatten())}


def masked(logits, labels):
    return cross_entropy(logits, labels, reduction="none").sum() / (labels != -100).sum()


def halved_loss():
    return Tagger(lambda *pair: cross_entropy(*pair) / 2)


def masked_loss():
    return Tagger(masked)


def two_counts():
    return Tagger(
        lambda logits, labels: cross_entropy(logits, labels) + nn.functional.mse_loss(logits, 0 * logits)
    )


def padded_only_in_validation():
    pairs = [(sample["words"], sample["labels"]) for sample in tagged()]
    return pairs[:6] * 2, pairs[6:] * 2


def word_scores():
    return nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))


def masked_by_hand(outputs, targets):
    return masked(outputs.flatten(0, 1), targets.flatten())


def boxes():
    return [
        (torch.randn(6, generator=seeded(n)), torch.randn(1 + n % 4, 3, generator=seeded(n)))
        for n in range(12)
    ]


def listed(samples):
    inputs, targets = zip(*samples, strict=True)
    return torch.stack(inputs), list(targets)


def over_pictures(outputs, targets):
    return torch.stack(
        [(own - row).square().mean() for row, own in zip(outputs, targets, strict=True)]
    ).mean()


def over_boxes(outputs, targets):
    return torch.cat([(own - row).square() for row, own in zip(outputs, targets, strict=True)]).mean()


# As many positions as classes.


def next_tokens():
    rows = (torch.arange(12)[:, None] + torch.arange(9)) % 8
    return TensorDataset(rows[:, :-1], rows[:, 1:]), TensorDataset(rows[:5, :-1], rows[:5, 1:])


class Transpose(nn.Module):
    def forward(self, inputs):
        return inputs.transpose(1, 2)


def classes_last():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))


def classes_second():
    return nn.Sequential(*classes_last(), Transpose())


def of_one_length():
    return nn.Sequential(
        nn.Embedding(8, 4), nn.Flatten(), nn.Linear(32, 64), nn.Unflatten(1, (8, 8)), nn.Linear(8, 8)
    )


# What the `datasets` library gives.


def dataset_dict():
    import datasets

    def as_dataset(rows):
        inputs, labels = rows.tensors
        columns = {"frames": inputs.view(-1, 2, 3).tolist(), "label": labels.tolist()}
        return datasets.Dataset.from_dict(columns).cast_column("label", datasets.ClassLabel(names=[*"xyz"]))

    train, validation = map(as_dataset, table())
    return datasets.DatasetDict(test=validation.select([0]), train=train, validation=validation)


def list_of_datasets():
    sets = dataset_dict()
    return [sets["train"], sets["validation"]]


class ReadsFrames(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = plain()

    def forward(self, frames, labels):
        return self.layers(frames.flatten(1))


# Data that fails, or is slow.


class Faulty(TensorDataset):
    classes = range(3)

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            raise KeyError("a bug of the user's")
        return super().__getitem__(index)


def faulty():
    return Faulty(*table()[0].tensors)


class Endless:
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if index == 30:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.01)
        return torch.zeros(6), 0


def long_validation():
    train, _ = table()
    train.classes = range(3)
    return train, Endless()


# Tokens, and sets that cannot be shuffled.


def of_512_tokens(num_classes=512):
    return nn.Sequential(nn.Embedding(num_classes, 4), nn.Linear(4, num_classes))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(table_alone())


def endless_stream():
    return Stream()


class Windows(Endless):
    def __len__(self):
        return 9 * 10**9


def every_window():
    return Windows()
