"""The full task: named and pretrained models, half precision, dict batches and language scores."""

import argparse
import math
from collections import Counter
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..core import PADDING, UserError, _Task, are_labels, cross_entropy, length, tensors
from ..cut.layers import twin
from ..data.loader import Loader
from ..flags import model_kind
from ..neighbours import load_function
from . import named, pretrained
from .denominator import Denominator, entry, own_loss
from .gpt import gpt

HALF = (torch.bfloat16, torch.float16)
# On a CPU, their kernels reject a half-precision weight beside float32 inputs or statistics.
FLOAT32_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)


class Task(_Task):
    loader: Loader
    load_function = staticmethod(load_function)

    def __init__(self, args: argparse.Namespace, loader: Loader) -> None:
        super().__init__(args, loader)
        self.kind = model_kind(args.model)
        self.denominator = Denominator()
        self.unrounded: dict[Tensor, Tensor] = {}  # pretrained float32 weights, until their masters take them

    def build(self, lazy: bool) -> nn.Module:
        self.loader.world.announce("building the model")
        with self.loader.world.first_rank_first() if self.kind == "hf" else nullcontext():
            model = super().build(lazy)
        self.is_pretrained = bool(getattr(model, "name_or_path", ""))  # as transformers marks its models
        # A language model can run in its file's dtype, so it stays mapped from there until it is cast.
        if not (lazy and self.is_pretrained and all(map(are_labels, tensors(self.loader.first(1).inputs)))):
            self.cast(model, half=False)
        self.skeleton = (
            twin(model).to("meta") if hasattr(model, "save_pretrained") else None
        )  # for the export
        if self.kind == "hf":
            model.config.use_cache = False  # type: ignore[union-attr]
        self.router_weight = getattr(getattr(model, "config", None), "router_aux_loss_coef", 0)
        self.trainable = sum(param.numel() for param in model.parameters() if param.requires_grad)
        self.frozen = {k for k, v in model.named_parameters(remove_duplicate=False) if not v.requires_grad}
        self.shapes = model.state_dict(keep_vars=True)  # some models load only with this dict's version marks
        names = {value: key for key, value in reversed(self.shapes.items()) if isinstance(value, Tensor)}
        # From each further name of a tied tensor to its first.
        self.ties = {k: names[v] for k, v in self.shapes.items() if isinstance(v, Tensor) and names[v] != k}
        self.shapes.update({key: getattr(value, "shape", None) for key, value in self.shapes.items()})
        if self.loader.keywords and not self.denominator.examined:
            self.denominator.examine_model(model, self.loader)
        return model

    def make_model(self, lazy: bool) -> nn.Module:
        name, loader = self.args.model, self.loader
        if self.kind == "hf":
            return pretrained.build(loader)
        if self.kind == "file":
            return super().make_model(lazy)
        sample = loader.first(1).inputs
        if getattr(sample, "ndim", 0) != (2 if self.kind == "gpt" else 4):
            raise UserError(
                f"--model {name} cannot take this data: give an image model for images, gpt:4,256 or "
                "a pretrained model such as hf:gpt2 for text, or else FILE.py:function"
            )
        if self.kind == "gpt":
            return gpt(*named.gpt_size(name), loader.classes, self.args.seq_length or sample.shape[1], lazy)
        return (
            super().make_model(lazy) if name == "convnet" else named.build(name, loader.classes, sample, lazy)
        )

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

    def compile(self, model: nn.Module) -> None:  # type: ignore[override]
        """Block by block. A model compiled whole completes all gradients at once, so nothing overlaps."""
        torch._dynamo.config.recompile_limit = 64  # blocks of one class may have many shapes
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
        blocks = [block for blocks in lists for block in blocks if block._modules]
        kinds = Counter(map(type, blocks))
        for part in [block for block in blocks if kinds[type(block)] > 1] or [model]:
            part.compile()

    def mean_loss(self, outputs: Any, targets: Any) -> Any:
        if self.loss_fn is not cross_entropy:
            return self.loss_fn(
                outputs.float() if getattr(outputs, "dtype", None) in HALF else outputs, targets
            )
        loss = own_loss(outputs) if self.loader.keywords else None
        if loss is None:
            loss = super().mean_loss(outputs, targets)
            # Given no labels, a mixture of experts leaves its balancing loss for us to add.
            if self.router_weight and (balancing := entry(outputs, "aux_loss")) is not None:
                loss = loss + self.router_weight * balancing
        return loss

    def count(self, outputs: Any, targets: Any) -> Tensor | int:
        if self.loss_fn is not cross_entropy and not self.denominator.examined:
            self.denominator.examine(f"--loss {self.args.loss}", self.loss_fn, outputs, targets)
        if not self.denominator.examined:
            return super().count(outputs, targets)
        if self.denominator.shift is None:
            return length(targets) * self.loader.labels_a_sample
        return (targets[..., self.denominator.shift :] != PADDING).sum()

    def scores(self, outputs: Any, targets: Any) -> list[Any]:
        """A language model has tokens and their negative log-likelihood in place of hits."""
        shift = self.denominator.shift or 0
        if not (self.loader.text or shift):
            return [*super().scores(outputs, targets), 0, 0]
        nll_sum: Any = 0
        if not torch.is_grad_enabled():
            following = nn.functional.pad(targets[..., shift:], (0, shift), value=PADDING)
            logits, labels = self.by_label(outputs, following)
            scored = isinstance(logits, Tensor) and logits.dim() > 1
            nll_sum = (
                nn.functional.cross_entropy(logits.float(), labels, reduction="sum") if scored else math.nan
            )
        return [0, 0, 0, length(targets), (targets[..., shift:] != PADDING).sum(), nll_sum]

    def by_label(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        """Outputs may name their `logits`. Those and a language model's always have their classes last."""
        found = None if isinstance(outputs, tuple) and not self.loader.keywords else entry(outputs, "logits")
        logits = outputs if found is None else found
        of_tokens = found is not None or self.loader.text or self.kind == "gpt"
        if (
            of_tokens
            and isinstance(logits, Tensor)
            and are_labels(targets)
            and logits.shape[:-1] == targets.shape
        ):
            return logits.flatten(0, -2), targets.flatten()
        return super().by_label(logits, targets)
