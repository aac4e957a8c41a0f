"""The built-in and the pretrained models, and how a model's loss is counted and scored.

`task.Task` is what the job uses."""

from .named import build, cifar_resnet, plainnet, torchvision_model
