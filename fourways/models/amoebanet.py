"""AmoebaNet-D (L, D), as L + 6 layers that each can be built alone."""

from typing import Any

import torch
from torch import Tensor, nn

# Each state from h2 on is the sum of two terms. A term is an operation, and the state that it reads.
# A reduction cell reads its inputs, h0 and h1, with a stride of 2.
NORMAL = [
    {"c1": 1, "max3": 1},
    {"same": 1, "c17": 0},
    {"c1": 0, "c17": 0},
    {"max3": 2, "same": 2},
    {"avg3": 1, "c1": 5},
]
REDUCTION = [
    {"max2": 0, "max3": 0},
    {"same": 2, "c3": 1},
    {"c17": 2, "max3": 2},
    {"same": 3, "max2": 1},
    {"avg3": 2, "c1": 3},
]


def unit(before: int, after: int, kernel: tuple[int, int] = (1, 1), stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(before, after, kernel, stride, (kernel[0] // 2, kernel[1] // 2), bias=False)
    return nn.Sequential(nn.ReLU(), convolution, nn.BatchNorm2d(after))


def operation(name: str, width: int, stride: int) -> nn.Module:
    if name in ("c3", "c17"):
        narrow = width // 4
        kernels = [(3, 3)] if name == "c3" else [(1, 7), (7, 1)]
        middle = [unit(narrow, narrow, kernel, stride) for kernel in kernels]
        return nn.Sequential(unit(width, narrow), *middle, unit(narrow, width))
    return {
        "c1": unit(width, width),
        "same": nn.Identity(),
        "avg3": nn.AvgPool2d(3, stride, 1, count_include_pad=False),
        "max3": nn.MaxPool2d(3, stride, 1),
        "max2": nn.MaxPool2d(2, stride),
    }[name]


class Halve(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.even = nn.Conv2d(before, after // 2, 1, 2, bias=False)
        self.odd = nn.Conv2d(before, after // 2, 1, 2, bias=False)
        self.norm = nn.BatchNorm2d(after)

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        shifted = nn.functional.pad(x[:, :, 1:, 1:], [0, 1, 0, 1])
        return self.norm(torch.cat([self.even(x), self.odd(shifted)], 1))


class Seeded(nn.Module):
    """A layer whose starting weights do not depend on which other layers were built."""

    def __init__(self) -> None:
        super().__init__()
        self.seed = int(torch.randint(1 << 31, (), device="cpu"))

    def reset_parameters(self) -> None:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.seed)
            for module in self.modules():
                if isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.Linear):
                    module.reset_parameters()


class Stem(Seeded):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width))

    def forward(self, images: Tensor) -> Tensor:
        return self.body(images)


class Cell(Seeded):
    def __init__(self, widths: tuple[int, int], width: int, reduces: bool, after_reduction: bool) -> None:
        super().__init__()
        self.table, self.outputs = (REDUCTION, [4, 5, 6]) if reduces else (NORMAL, [0, 3, 4, 6])
        self.near = unit(widths[0], width)
        self.far = Halve(widths[1], width) if after_reduction else unit(widths[1], width)
        self.terms = nn.ModuleList(
            operation(name, width, 2 if reduces and state < 2 else 1)
            for row in self.table
            for name, state in row.items()
        )

    def forward(self, inputs: Any) -> tuple[Tensor, Tensor]:
        x, y = inputs if isinstance(inputs, tuple) else (inputs, inputs)
        states = [self.near(x), self.far(y)]
        terms = iter(self.terms)
        for left, right in map(dict.values, self.table):
            states.append(next(terms)(states[left]) + next(terms)(states[right]))
        return torch.cat([states[i] for i in self.outputs], 1), x


class Head(Seeded):
    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, num_classes)

    def forward(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        return self.linear(inputs[0].mean((2, 3)))


def amoebanet_d(depth: int, width: int, num_classes: int) -> nn.Sequential:
    """On the meta device. Build a layer with `layer.to_empty(device="cpu").reset_parameters()`."""
    cells = [(width // 2, True)]
    for factor in 1, 2, 4:
        cells += [(factor * width, True)] + [(factor * width, False)] * (depth // 3)
    widths = (width // 4, width // 4)
    after_reduction = False
    with torch.device("meta"):
        layers: list[nn.Module] = [Stem(width // 4)]
        for cell_width, reduces in cells:
            layers.append(cell := Cell(widths, cell_width, reduces, after_reduction))
            widths = (len(cell.outputs) * cell_width, widths[0])
            after_reduction = reduces
        return nn.Sequential(*layers, Head(widths[0], num_classes))
