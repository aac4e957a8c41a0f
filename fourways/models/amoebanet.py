"""AmoebaNet-D (L, D), as L + 6 layers that each can be built alone."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Term(NamedTuple):
    operation: str
    state: int  # the one that the operation reads


# A cell's states 0 and 1 are its inputs. Each row makes the next state, as the sum of two terms.
NORMAL = [
    (Term("conv 1x1", 1), Term("max 3x3", 1)),
    (Term("identity", 1), Term("conv 1x7 7x1", 0)),
    (Term("conv 1x1", 0), Term("conv 1x7 7x1", 0)),
    (Term("max 3x3", 2), Term("identity", 2)),
    (Term("average 3x3", 1), Term("conv 1x1", 5)),
]
REDUCTION = [
    (Term("max 2x2", 0), Term("max 3x3", 0)),
    (Term("identity", 2), Term("conv 3x3", 1)),
    (Term("conv 1x7 7x1", 2), Term("max 3x3", 2)),
    (Term("identity", 3), Term("max 2x2", 1)),
    (Term("average 3x3", 2), Term("conv 1x1", 3)),
]
# The states that a cell concatenates as its output.
NORMAL_OUTPUTS = [0, 3, 4, 6]
REDUCTION_OUTPUTS = [4, 5, 6]


def relu_conv_norm(
    in_channels: int, out_channels: int, kernel: tuple[int, int] = (1, 1), stride: int = 1
) -> nn.Module:
    padding = (kernel[0] // 2, kernel[1] // 2)
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, bias=False)
    return nn.Sequential(nn.ReLU(), convolution, nn.BatchNorm2d(out_channels))


def bottleneck(width: int, kernels: list[tuple[int, int]], stride: int) -> nn.Module:
    narrow = width // 4
    middle = [relu_conv_norm(narrow, narrow, kernel, stride) for kernel in kernels]
    return nn.Sequential(relu_conv_norm(width, narrow), *middle, relu_conv_norm(narrow, width))


def make_operation(name: str, width: int, stride: int) -> nn.Module:
    match name:
        case "identity":
            return nn.Identity()
        case "conv 1x1":
            return relu_conv_norm(width, width)
        case "conv 3x3":
            return bottleneck(width, [(3, 3)], stride)
        case "conv 1x7 7x1":
            return bottleneck(width, [(1, 7), (7, 1)], stride)
        case "average 3x3":
            return nn.AvgPool2d(3, stride, padding=1, count_include_pad=False)
        case "max 3x3":
            return nn.MaxPool2d(3, stride, padding=1)
        case "max 2x2":
            return nn.MaxPool2d(2, stride)
    raise AssertionError(f"no operation is called {name}")


class Halve(nn.Module):
    """Halves the height and the width. One convolution reads the even pixels, and another the odd ones."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.even = nn.Conv2d(in_channels, out_channels // 2, 1, stride=2, bias=False)
        self.odd = nn.Conv2d(in_channels, out_channels // 2, 1, stride=2, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        shifted = nn.functional.pad(x[:, :, 1:, 1:], [0, 1, 0, 1])
        return self.norm(torch.cat([self.even(x), self.odd(shifted)], dim=1))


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
        convolution = nn.Conv2d(3, width, 3, stride=2, padding=1, bias=False)
        self.body = nn.Sequential(convolution, nn.BatchNorm2d(width))

    def forward(self, images: Tensor) -> Tensor:
        return self.body(images)


class Cell(Seeded):
    """Reads the outputs of the two layers before it, the near one and the far one.

    It returns its own output with the near one, so that a pipeline has no skip connection to carry.
    """

    def __init__(
        self, near_width: int, far_width: int, width: int, reduces: bool, after_reduction: bool
    ) -> None:
        super().__init__()
        self.table = REDUCTION if reduces else NORMAL
        self.outputs = REDUCTION_OUTPUTS if reduces else NORMAL_OUTPUTS
        self.near = relu_conv_norm(near_width, width)
        self.far = Halve(far_width, width) if after_reduction else relu_conv_norm(far_width, width)
        self.terms = nn.ModuleList()  # two for each row of the table
        for row in self.table:
            for term in row:
                reads_an_input = term.state < 2
                stride = 2 if reduces and reads_an_input else 1
                self.terms.append(make_operation(term.operation, width, stride))

    def forward(self, inputs: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        if not isinstance(inputs, tuple):  # the first cell has only the stem before it
            inputs = (inputs, inputs)
        near, far = inputs
        states = [self.near(near), self.far(far)]
        for row, (left, right) in enumerate(self.table):
            left_operation = self.terms[2 * row]
            right_operation = self.terms[2 * row + 1]
            states.append(left_operation(states[left.state]) + right_operation(states[right.state]))
        output = torch.cat([states[state] for state in self.outputs], dim=1)
        return output, near


class Head(Seeded):
    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, num_classes)

    def forward(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        features, _far = inputs
        return self.linear(features.mean(dim=(2, 3)))


class CellShape(NamedTuple):
    width: int
    reduces: bool


def cell_shapes(depth: int, width: int) -> list[CellShape]:
    """After a first reduction come three groups, each with a reduction and a third of the normal cells."""
    shapes = [CellShape(width // 2, reduces=True)]
    for group_width in width, 2 * width, 4 * width:
        shapes.append(CellShape(group_width, reduces=True))
        shapes += [CellShape(group_width, reduces=False)] * (depth // 3)
    return shapes


def amoebanet_d(depth: int, width: int, num_classes: int) -> nn.Sequential:
    """The model on the meta device. Build a layer with `layer.to_empty(device="cpu").reset_parameters()`."""
    stem_width = width // 4
    near_width = stem_width
    far_width = stem_width
    after_reduction = False
    with torch.device("meta"):
        layers: list[nn.Module] = [Stem(stem_width)]
        for shape in cell_shapes(depth, width):
            cell = Cell(near_width, far_width, shape.width, shape.reduces, after_reduction)
            layers.append(cell)
            far_width = near_width
            near_width = len(cell.outputs) * shape.width
            after_reduction = shape.reduces
        return nn.Sequential(*layers, Head(near_width, num_classes))
