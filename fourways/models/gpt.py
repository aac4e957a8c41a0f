"""`--model gpt:L,D`: a small GPT as a Sequential, with its head tied to its embedding.

Each layer draws its weights from a seed of its own. So a stage that builds only its layers gets the
weights that the whole model would have.
"""

import math
import os

import torch
from torch import Tensor, nn

from fourways.errors import UserError
from fourways.flags import model_size

DEVIATION = 0.02
HEAD_WIDTH = 64  # at most


def fill(seed: int, *weights: tuple[Tensor, float]) -> None:
    generator = torch.Generator().manual_seed(seed)
    for weight, deviation in weights:
        weight.detach().copy_(torch.randn(weight.shape, generator=generator).mul_(deviation))


class Embed(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, seed: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.empty(length, width))
        self.seed = seed

    def reset_parameters(self) -> None:
        fill(self.seed, (self.tokens.weight, DEVIATION), (self.positions, DEVIATION))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.positions[: tokens.shape[1]]


class Half(nn.Module):
    """Half a block, so that a pipeline can cut between its attention and its feed-forward part."""

    def __init__(self, width: int, blocks: int, seed: int, attends: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, (3 if attends else 4) * width, bias=False)
        self.down = nn.Linear((1 if attends else 4) * width, width, bias=False)
        self.heads = width // math.gcd(width, HEAD_WIDTH) if attends else 0
        self.blocks = blocks
        self.seed = seed

    def reset_parameters(self) -> None:
        # All halves add to one stream, whose size should not grow with the depth.
        fill(self.seed, (self.up.weight, DEVIATION), (self.down.weight, DEVIATION / (2 * self.blocks) ** 0.5))

    def forward(self, x: Tensor) -> Tensor:
        inner = self.up(self.norm(x))
        if not self.heads:
            return x + self.down(nn.functional.gelu(inner))
        query, key, value = (
            part.transpose(1, 2) for part in inner.unflatten(2, (3, self.heads, -1)).unbind(2)
        )
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return x + self.down(mixed.transpose(1, 2).flatten(2))


class Head(nn.Module):
    def __init__(self, embed: Embed) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(embed.tokens.embedding_dim)
        self.weight = embed.tokens.weight
        self.seed = embed.seed

    def reset_parameters(self) -> None:
        fill(self.seed, (self.weight, DEVIATION))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(self.norm(x), self.weight)


def gpt(blocks: int, width: int, vocabulary: int, length: int, lazy: bool = False) -> nn.Sequential:
    """With `lazy`, the layers stay on the meta device."""
    seed = torch.initial_seed()
    with torch.device("meta" if lazy else "cpu"):
        embed = Embed(vocabulary, length, width, seed)
        halves = [Half(width, blocks, seed + 1 + i, attends=i % 2 == 0) for i in range(2 * blocks)]
        head = Head(embed)
    for layer in [] if lazy else [embed, *halves]:
        layer.reset_parameters()  # type: ignore[operator]
    return nn.Sequential(embed, *halves, head)


def size_of(name: str) -> tuple[int, int]:
    blocks, width = model_size(name)
    if not 0 < blocks <= 999 or width not in range(8, 16385, 8):
        raise UserError("--model gpt:L,D takes up to 999 blocks, and a width up to 16384 that 8 divides")
    return blocks, width


def require_room(name: str, stages: int) -> None:
    blocks, width = size_of(name)
    needed = 48 * blocks * width**2 / stages  # bytes
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise UserError(
            f"--model has {needed / 1e9:,.0f} GB of weights a rank, more than this machine's memory: "
            "see what it needs with `run_all.sh --plan`"
        )
