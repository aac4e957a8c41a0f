"""From --model to a module: making it, cutting it into layers, casting it and compiling it."""

import argparse
import inspect
from collections import Counter
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fourways.cut import blocks, cut
from fourways.cut.layers import Layers
from fourways.cut.traced import Layer
from fourways.data.batch import are_labels
from fourways.data.loader import Loader
from fourways.errors import UserError
from fourways.flags import model_kind
from fourways.models import gpt, named, pretrained
from fourways.nested import tensors
from fourways.seeds import derive_seed, seed_all
from fourways.user_code import load_function
from fourways.world import World

NO_CLASSES = "--model needs --num-classes, as the targets are not a tensor of labels"
HALF = (torch.bfloat16, torch.float16)
# On a CPU, their kernels reject a half-precision weight beside float32 inputs or statistics.
FLOAT32_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)


class Builder:
    def __init__(self, args: argparse.Namespace, world: World, loader: Loader) -> None:
        self.args = args
        self.world = world
        self.loader = loader
        self.kind = model_kind(args.model)
        self.is_pretrained = False
        self.unrounded: dict[Tensor, Tensor] = {}  # pretrained float32 weights, until their masters take them

    def build(self, lazy: bool) -> nn.Module:
        """The whole model. With `lazy`, one that can do so leaves its layers to be built by a stage."""
        with self.world.first_rank_first() if self.kind == "hf" else nullcontext():
            seed_all(derive_seed(self.args.seed, "model"))
            model = self.make(lazy).train()
        self.is_pretrained = bool(getattr(model, "name_or_path", ""))  # as transformers marks its models
        # A language model can run in its file's dtype, so it stays mapped from there until it is cast.
        if not (self.is_pretrained and all(map(are_labels, tensors(self.loader.first(2).inputs)))):
            self.cast(model, half=False)
        return model

    def require_tokenizer(self, model: Any) -> None:
        """Bytes are not a pretrained model's tokens, unless it has just as many."""
        if (
            self.is_pretrained
            and self.loader.text
            and self.loader.train.description["tokenizer"] == "bytes"
            and getattr(model.config, "vocab_size", 0) != 256
        ):
            raise UserError(
                "--model is pretrained, and its text would be read as bytes: define tokenizer() in "
                "its file, as examples/lora.py does"
            )

    def make(self, lazy: bool) -> nn.Module:
        name = self.args.model
        classes = self.loader.classes
        if self.kind == "file":
            make = load_function("--model", name)
            wanted = inspect.signature(make).parameters.values()
            required = any(one.default is one.empty and one.kind is not one.VAR_KEYWORD for one in wanted)
            if required and not classes:
                raise UserError(NO_CLASSES)
            if classes and any(one.name == "num_classes" or one.kind is one.VAR_KEYWORD for one in wanted):
                return make(num_classes=classes)
            return make(classes) if required else make()
        if not classes:
            raise UserError(NO_CLASSES)
        if self.kind == "hf":
            return pretrained.build(self.loader)
        sample = self.loader.first(2).inputs
        if getattr(sample, "ndim", 0) != (2 if self.kind == "gpt" else 4):
            raise UserError(
                f"--model {name} cannot take this data: give an image model for images, gpt:4,256 or "
                "a pretrained model such as hf:gpt2 for text, or else FILE.py:function"
            )
        if self.kind == "image":
            return named.build(name, classes, sample, lazy)
        return gpt.gpt(*gpt.size_of(name), classes, self.args.seq_length or sample.shape[1], lazy)

    def layers_of(self, model: Any, stages: int) -> nn.Sequential:
        """The model as a sequence of at least `stages` layers, if it has that many."""
        if type(model).forward is nn.Sequential.forward and len(model) >= stages:
            return model
        world = self.world
        world.say("cutting the model into layers, which rank 0 checks on a short sample")
        sample = self.loader.short(model).inputs
        with world.first_rank_first():
            layers = cut(model, stages, sample, keywords=self.loader.keywords, check=world.rank == 0)
        traced = isinstance(layers[0], Layer)
        if world.share(traced) != traced:  # the check refused the traced cut
            return Layers(*blocks.layers_of(model, sample, self.loader.keywords))
        return layers

    def cast(self, model: nn.Module, half: bool, device: torch.device | None = None) -> None:
        """Cast the weights to bfloat16 if `half`, and else widen any that are in half precision.

        A layer without a weight matrix, such as a norm, stays in float32, as it computes under autocast.
        Under bf16-weights a frozen weight is not widened, except in `FLOAT32_NORMS`.
        """
        for module in reversed(list(model.modules())):  # each moves to the device before the next is cast
            params = list(module.parameters(recurse=False))
            has_matrix = any(param.dim() > 1 for param in params)
            for tensor in *params, *module.buffers(recurse=False):
                is_weight = isinstance(tensor, nn.Parameter) and not isinstance(module, FLOAT32_NORMS)
                may_stay = is_weight and not tensor.requires_grad and self.args.precision == "bf16-weights"
                if half and is_weight and has_matrix and tensor.is_floating_point():
                    if self.is_pretrained and tensor.requires_grad and tensor.dtype == torch.float32:
                        self.unrounded[tensor] = tensor.data
                    tensor.data = tensor.data.bfloat16()
                elif tensor.dtype in HALF and not may_stay:
                    tensor.data = tensor.data.float()
            if device:
                module.to(device)


def compile_blocks(model: nn.Module) -> None:
    """Block by block. A model compiled whole completes all gradients at once, so nothing overlaps."""
    torch._dynamo.config.recompile_limit = 64  # blocks of one class may have many shapes
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    blocks = [block for blocks in lists for block in blocks if block._modules]
    kinds = Counter(map(type, blocks))
    for part in [block for block in blocks if kinds[type(block)] > 1] or [model]:
        part.compile()
