"""The job's model with fake tensors for weights. A fake tensor has a shape and a dtype, but no memory."""

import importlib.util
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.modules.module import register_module_parameter_registration_hook

from fourways.cut import cut
from fourways.data.loader import Loader
from fourways.flags import model_kind
from fourways.models import builder
from fourways.world import World


class FakeModel(NamedTuple):
    whole: nn.Module
    layers: list[nn.Module]  # as the pipeline's script numbers them; a model that cannot be cut is one layer
    why_uncut: str | None
    is_mapped: bool


def build(loader: Loader, world: World) -> FakeModel:
    kind = model_kind(loader.args.model)
    with register_module_parameter_registration_hook(move_to_meta), without_pretrained_weights(kind):
        model = builder.build(loader, world, lazy=kind != "image")
    make_parameters_fake(model)
    try:
        layers = layers_of(model, loader)
    except ValueError as error:
        return FakeModel(model, [model], str(error), builder.is_mapped(model))
    return FakeModel(model, layers, None, builder.is_mapped(model))


def move_to_meta(module: nn.Module, name: str, param: nn.Parameter) -> None:
    """Put a parameter on the meta device as it is registered, before anything is written to its memory."""
    if not param.is_meta:
        on_meta = nn.Parameter(param.detach().to("meta"), param.requires_grad)
        torch.utils.swap_tensors(param, on_meta)


def without_pretrained_weights(kind: str) -> AbstractContextManager[object]:
    """Within this context, transformers' `from_pretrained` builds a model from its config alone."""
    if kind not in ("hf", "file") or not importlib.util.find_spec("transformers"):
        return nullcontext()
    from transformers import PreTrainedModel

    def from_config(cls: Any, name: str, config: Any = None, **options: Any) -> nn.Module:
        if config is None:
            config = cls.config_class.from_pretrained(name, **options)
        return cls._from_config(config, attn_implementation=options.get("attn_implementation"))

    return mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(from_config))


def make_parameters_fake(model: nn.Module) -> None:
    """Replace each meta parameter with a fake one, because only those obey autocast. Tied ones stay tied."""
    fakes: dict[nn.Parameter, nn.Parameter] = {}
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, param in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if param not in fakes:
                    blank = torch.empty_strided(param.shape, param.stride(), dtype=param.dtype)
                    fakes[param] = nn.Parameter(blank, param.requires_grad)
                module.register_parameter(name, fakes[param])


def layers_of(model: nn.Module, loader: Loader) -> list[nn.Module]:
    if isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward:
        return list(model)
    sample = loader.short(model).inputs
    # Fake tensors have no values, so the cut's results cannot be checked.
    return list(cut(model, 2, sample, keywords=loader.keywords, check=False))
