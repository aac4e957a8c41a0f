"""The image models that --model names: two small nets, the CIFAR ResNets, AmoebaNet-D, torchvision's."""

from typing import Any

import torch
from torch import Tensor, nn

from fourways.errors import UserError
from fourways.flags import model_size
from fourways.models.amoebanet import amoebanet_d

CIFAR_RESNETS = {f"resnet{depth}": depth for depth in (20, 32, 44, 56, 110)}


def convolve(before: int, after: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.added = after - before
        self.first = convolve(before, after, 2 if self.added else 1)
        self.second = convolve(after, after)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = nn.functional.pad(x[:, :, ::2, ::2], [0, 0, 0, 0, 0, self.added]) if self.added else x
        return (self.second(self.first(x).relu()) + shortcut).relu()


def cifar_resnet(depth: int, num_classes: int) -> nn.Sequential:
    widths = [width for width in (16, 32, 64) for _ in range((depth - 2) // 6)]
    blocks = [Block(before, after) for before, after in zip([16, *widths], widths, strict=False)]
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes))
    return nn.Sequential(convolve(3, 16).append(nn.ReLU()), *blocks, head)


def convnet(num_classes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in (3, 16), (16, 32):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(7), nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(128, num_classes))


def plainnet(num_classes: int, width: int = 22) -> nn.Sequential:
    """About as costly as `convnet`, but in many like layers, which a pipeline can share out evenly."""
    layers: list[nn.Module] = []
    for before, stride in (3, 2), (width, 2), *[(width, 1)] * 4:
        layers += [nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(width * 4 * 4, 256), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(256, num_classes))


def torchvision_model(name: str, num_classes: int, side: int) -> nn.Module:
    from torchvision import models

    if name not in models.list_models(models):
        raise UserError(
            f"--model {name} is unknown: "
            f"try convnet, a name in torchvision.models such as resnet18, hf:{name} or FILE.py:function"
        )
    special: dict[str, dict[str, Any]] = {"vit": {"image_size": side}, "maxvit": {"input_size": (side, side)}}
    special["googlenet"] = special["inception"] = {"init_weights": True}
    options = special.get(name.split("_")[0], {})
    return models.get_model(name, num_classes=num_classes, **options)


def build(name: str, num_classes: int, sample: Any, lazy: bool) -> nn.Module:
    """With `lazy`, a model that can build its layers one by one is left on the meta device."""
    side = sample.shape[-1]
    if name.startswith("amoebanet"):
        depth, width = model_size(name)
        if depth not in range(3, 1000, 3) or width not in range(8, 8193, 8) or side % 32:
            raise UserError(
                "--model amoebanet-d:L,D needs multiples: L of 3 up to 999, D of 8 up to 8192, and "
                "--image-size of 32"
            )
        model: Any = amoebanet_d(depth, width, num_classes)
        for layer in [] if lazy else model:
            layer.to_empty(device="cpu").reset_parameters()
        return model
    if name in CIFAR_RESNETS:
        model = cifar_resnet(CIFAR_RESNETS[name], num_classes)
    elif name == "convnet":
        model = convnet(num_classes)
    elif name == "plainnet":
        model = plainnet(num_classes)
    else:
        model = torchvision_model(name, num_classes, side)
    return model.to(memory_format=torch.channels_last)
