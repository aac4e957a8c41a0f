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

DEVIATION = 0.02  # of the starting weights
WIDEST_HEAD = 64
MOST_BLOCKS = 999
MOST_WIDTH = 16384


@torch.no_grad()
def fill_normal(weight: Tensor, deviation: float, generator: torch.Generator) -> None:
    """The numbers are drawn on the CPU, so they are the same whichever device the weight is on."""
    values = torch.randn(weight.shape, generator=generator)
    weight.copy_(values.mul_(deviation))


class Embed(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, seed: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.empty(length, width))
        self.seed = seed

    def reset_parameters(self) -> None:
        generator = torch.Generator().manual_seed(self.seed)
        fill_normal(self.tokens.weight, DEVIATION, generator)
        fill_normal(self.positions, DEVIATION, generator)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.positions[: tokens.shape[1]]


class Half(nn.Module):
    """Half a block, so that a pipeline can cut between its attention and its feed-forward part."""

    def __init__(self, width: int, blocks: int, seed: int, attends: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        if attends:
            self.up = nn.Linear(width, 3 * width, bias=False)  # it makes the queries, the keys and the values
            self.down = nn.Linear(width, width, bias=False)
        else:
            self.up = nn.Linear(width, 4 * width, bias=False)
            self.down = nn.Linear(4 * width, width, bias=False)
        self.attends = attends
        self.heads = width // math.gcd(width, WIDEST_HEAD)
        self.blocks = blocks
        self.seed = seed

    def reset_parameters(self) -> None:
        generator = torch.Generator().manual_seed(self.seed)
        fill_normal(self.up.weight, DEVIATION, generator)
        # All halves add to the residual stream, whose size should not grow with the depth.
        halves = 2 * self.blocks
        fill_normal(self.down.weight, DEVIATION / halves**0.5, generator)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.up(self.norm(x))
        if self.attends:
            return x + self.down(causal_attention(inner, self.heads))
        return x + self.down(nn.functional.gelu(inner))


def causal_attention(projections: Tensor, heads: int) -> Tensor:
    """Turn (batch, length, 3 * width) into (batch, length, width)."""
    query, key, value = projections.unflatten(2, (3, heads, -1)).unbind(2)
    # torch's attention takes (batch, heads, length, head width).
    query = query.transpose(1, 2)
    key = key.transpose(1, 2)
    value = value.transpose(1, 2)
    mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    return mixed.transpose(1, 2).flatten(2)


class Head(nn.Module):
    def __init__(self, embed: Embed) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(embed.tokens.embedding_dim)
        self.weight = embed.tokens.weight
        self.seed = embed.seed

    def reset_parameters(self) -> None:
        """A stage that has the head without the embedding draws the embedding's weights again."""
        generator = torch.Generator().manual_seed(self.seed)
        fill_normal(self.weight, DEVIATION, generator)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(self.norm(x), self.weight)


def gpt(blocks: int, width: int, vocabulary: int, length: int, lazy: bool = False) -> nn.Sequential:
    """With `lazy`, the layers stay on the meta device."""
    seed = torch.initial_seed()
    with torch.device("meta" if lazy else "cpu"):
        embed = Embed(vocabulary, length, width, seed)
        halves = [Half(width, blocks, seed + 1 + i, attends=i % 2 == 0) for i in range(2 * blocks)]
        head = Head(embed)
    if not lazy:
        embed.reset_parameters()  # the head shares this weight
        for half in halves:
            half.reset_parameters()
    return nn.Sequential(embed, *halves, head)


def size_of(name: str) -> tuple[int, int]:
    """The number of blocks and the width in gpt:L,D."""
    blocks, width = model_size(name)
    if not (0 < blocks <= MOST_BLOCKS and 0 < width <= MOST_WIDTH and width % 8 == 0):
        raise UserError(
            f"--model gpt:L,D takes up to {MOST_BLOCKS} blocks, and a width up to {MOST_WIDTH} that 8 divides"
        )
    return blocks, width


def require_room(name: str, stages: int) -> None:
    """Refuse a model if one stage's float32 weights alone exceed this machine's memory."""
    blocks, width = size_of(name)
    weights_per_block = 12 * width**2
    needed = torch.float32.itemsize * blocks * weights_per_block / stages
    machine_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > machine_memory:
        raise UserError(
            f"--model has {needed / 1e9:,.0f} GB of weights a rank, more than this machine's memory: "
            "see what it needs with `run_all.sh --plan`"
        )
