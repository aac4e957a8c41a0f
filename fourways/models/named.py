"""The image models that --model names: two small nets, the CIFAR ResNets, AmoebaNet-D, torchvision's."""

import torch
from torch import Tensor, nn

from fourways.errors import UserError
from fourways.flags import model_size
from fourways.models.amoebanet import Seeded, amoebanet_d

CIFAR_RESNETS = {f"resnet{depth}": depth for depth in (20, 32, 44, 56, 110)}


def build(name: str, num_classes: int, sample: Tensor, lazy: bool) -> nn.Module:
    """With `lazy`, a model that can build its layers one by one is left on the meta device."""
    side = sample.shape[-1]
    if name.startswith("amoebanet"):
        return amoebanet(name, num_classes, side, lazy)
    model: nn.Module
    if name in CIFAR_RESNETS:
        model = cifar_resnet(CIFAR_RESNETS[name], num_classes)
    elif name == "convnet":
        model = convnet(num_classes)
    elif name == "plainnet":
        model = plainnet(num_classes)
    else:
        model = torchvision_model(name, num_classes, side)
    # The type hints of torch 2.11 lack this form of `to`.
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def convnet(num_classes: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1, bias=False),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(7),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, num_classes),
    )


def plainnet(num_classes: int, width: int = 22) -> nn.Sequential:
    """It costs about as much as `convnet`, but in many like layers, which a pipeline can share out evenly."""
    layers: list[nn.Module] = []
    in_channels = 3
    for stride in 2, 2, 1, 1, 1, 1:
        convolution = nn.Conv2d(in_channels, width, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width), nn.ReLU()]
        in_channels = width
    layers += [nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(width * 4 * 4, 256), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(256, num_classes))


def conv_norm(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class Block(nn.Module):
    """A residual block. One that adds channels also halves the height and the width."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.added_channels = out_channels - in_channels
        stride = 2 if self.added_channels > 0 else 1
        self.first = conv_norm(in_channels, out_channels, stride)
        self.second = conv_norm(out_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x
        if self.added_channels > 0:  # take every other pixel, and fill the new channels with zeros
            shortcut = nn.functional.pad(x[:, :, ::2, ::2], [0, 0, 0, 0, 0, self.added_channels])
        residual = self.second(self.first(x).relu())
        return (residual + shortcut).relu()


def cifar_resnet(depth: int, num_classes: int) -> nn.Sequential:
    blocks_per_width = (depth - 2) // 6
    blocks = []
    in_channels = 16
    for width in 16, 32, 64:
        for _ in range(blocks_per_width):
            blocks.append(Block(in_channels, width))
            in_channels = width
    # The order in which the layers are made decides which starting weights a seed gives.
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes))
    stem = nn.Sequential(*conv_norm(3, 16), nn.ReLU())
    return nn.Sequential(stem, *blocks, head)


def amoebanet(name: str, num_classes: int, side: int, lazy: bool) -> nn.Sequential:
    depth, width = model_size(name)
    depth_is_valid = 0 < depth <= 999 and depth % 3 == 0
    width_is_valid = 0 < width <= 8192 and width % 8 == 0
    if not (depth_is_valid and width_is_valid and side % 32 == 0):
        raise UserError(
            "--model amoebanet-d:L,D needs multiples: L of 3 up to 999, D of 8 up to 8192, and "
            "--image-size of 32"
        )
    model = amoebanet_d(depth, width, num_classes)
    if not lazy:
        for layer in model:
            assert isinstance(layer, Seeded)
            layer.to_empty(device="cpu").reset_parameters()
    return model


def torchvision_model(name: str, num_classes: int, side: int) -> nn.Module:
    from torchvision import models

    if name not in models.list_models(models):
        raise UserError(
            f"--model {name} is unknown: "
            f"try convnet, a name in torchvision.models such as resnet18, hf:{name} or FILE.py:function"
        )
    family = name.partition("_")[0]
    options: dict[str, object] = {}
    if family == "vit":
        options["image_size"] = side
    elif family == "maxvit":
        options["input_size"] = (side, side)
    elif family in ("googlenet", "inception"):
        options["init_weights"] = True  # their default, which they warn about unless it is given
    return models.get_model(name, num_classes=num_classes, **options)
