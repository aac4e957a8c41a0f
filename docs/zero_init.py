"""The ResNet-50 of the ImageNet recipe, in which each block's last scale starts at 0."""

import torch
import torchvision


def resnet50(num_classes: int) -> torch.nn.Module:
    model = torchvision.models.resnet50(num_classes=num_classes, zero_init_residual=True)
    return model.to(memory_format=torch.channels_last)
