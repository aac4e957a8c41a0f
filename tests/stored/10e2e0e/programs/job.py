"""Your own data, model and loss. Here: which of three topics a short list of words is about.

torchrun --nproc_per_node=2 train_oss.py --dataset examples/job.py:data --model examples/job.py:model \\
    --collate examples/job.py:collate --loss examples/job.py:loss
"""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset, default_collate

WORDS = 90  # numbered from 1; 0 is padding
LONGEST = 40


def data() -> tuple[TensorDataset, TensorDataset]:
    """The training set and the validation set. A sample is (input, target), or a dict with `labels`."""
    topics = torch.randint(3, (5000, 1))
    anything = torch.randint(WORDS, (5000, LONGEST))
    words = 1 + torch.where(torch.rand(5000, LONGEST) < 0.5, anything // 3 * 3 + topics, anything)
    words[torch.arange(LONGEST) >= torch.randint(8, LONGEST, (5000, 1))] = 0
    return TensorDataset(words[:4000], topics[:4000, 0]), TensorDataset(words[4000:], topics[4000:, 0])


def collate(samples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Optional. This one drops the padding that no sample of the batch needs."""
    words, topics = default_collate(samples)
    return words[:, words.any(0)], topics


def model(num_classes: int) -> nn.Sequential:
    mean_word = nn.EmbeddingBag(1 + WORDS, 64, padding_idx=0)
    return nn.Sequential(mean_word, nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, num_classes))


def loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Optional. It returns a mean, or (mean, count)."""
    return nn.functional.cross_entropy(outputs, targets, label_smoothing=0.1)
