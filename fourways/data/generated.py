"""`--dataset synthetic` and `--dataset fake`, which need no download."""

import argparse

import torch
from torch import Tensor, nn

from fourways.data.sets import Sets


class Generated:
    """Images made when asked for. A learnable one is one of its class's four patterns, in noise."""

    def __init__(self, count: int, side: int, classes: int, learnable: bool, split: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self.side = side
        self.classes = range(classes)
        self.learnable = learnable
        self.patterns = torch.randn(4 * classes, 3, 6, 6, generator=generator)
        self.noise = torch.randn((1 << 18) + 3 * side * side, generator=generator)
        self.codes = torch.randint(1 << 31, (count, 3), generator=generator.manual_seed(1 + split))

    def __len__(self) -> int:
        return len(self.codes)

    def load_batch(self, indices: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        def noise(codes: Tensor, side: int) -> Tensor:
            windows = self.noise.unfold(0, 3 * side * side, 1)
            return windows[codes % (1 << 18)].view(-1, 3, side, side)

        kind, fine, coarse = self.codes[indices].T
        kind = kind % len(self.patterns)
        images = noise(fine, self.side)
        if self.learnable:  # noise at the patterns' own scale cannot be averaged away
            patterns = 0.45 * self.patterns[kind] + noise(coarse, 6)
            images = 0.5 * images + nn.functional.interpolate(patterns, self.side, mode="bilinear")
        return images, kind % len(self.classes)


def load(args: argparse.Namespace) -> Sets:
    count = args.dataset_size or 12800
    side = args.image_size or 32
    classes = args.num_classes or 10
    learnable = args.dataset == "synthetic"
    held_out = min(2000 if learnable else args.batch_size, count)
    train = Generated(count, side, classes, learnable, split=0)
    validation = Generated(held_out, side, classes, learnable, split=1)
    return Sets(train, validation, description={"image_size": side}, split={}, notices=[])
