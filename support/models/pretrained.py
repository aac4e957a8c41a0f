"""`--model hf:NAME`: load a model of the transformers library, and leave a folder that it opens."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core import UserError
from ..data import description
from ..data.collate import Keywords, call
from ..data.hub import library, tokenizer
from ..data.loader import Loader
from ..files import writing

FOLDER = "pretrained"


def takes_images(loader: Loader) -> bool:
    inputs = loader.first(1).inputs
    return "pixel_values" in inputs if isinstance(inputs, Keywords) else inputs.is_floating_point()


def load(loader: Loader, lazy: bool = False, weights: bool = True) -> nn.Module:
    """A causal model for targets that are sequences, and otherwise a classifier.

    The weights are mapped from their file, and take a rank's own memory only once it changes them.
    So a `lazy` causal model keeps the file's dtype: a stage casts its own part.
    """
    causal = not takes_images(loader) and loader.first(1).targets.dim() > 1
    with library(loader.args.model) as (transformers, name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        auto = transformers.AutoModelForCausalLM
        if not causal:
            names = description.class_names(loader) or [str(label) for label in range(loader.classes)]
            config.id2label = dict(enumerate(names))
            config.label2id = {name: label for label, name in enumerate(names)}
            kind = "Image" if takes_images(loader) else "Sequence"
            auto = getattr(transformers, f"AutoModelFor{kind}Classification")
        dtype = "auto" if lazy and causal else torch.float32
        if not weights:
            return auto.from_config(config, dtype=torch.float32)
        options = {"ignore_mismatched_sizes": not causal, "trust_remote_code": False}
        return auto.from_pretrained(name, config=config, dtype=dtype, **options)


def build(loader: Loader, lazy: bool, weights: bool = True) -> nn.Module:
    model: Any = load(loader, lazy, weights)
    model.config.use_cache = False
    flag, first = f"--model {loader.args.model}", loader.first(1)
    side = getattr(model.config, "image_size", None)
    longest = getattr(model.config, "max_position_embeddings", None)
    if loader.text and longest and first.inputs.shape[1] > longest:
        raise UserError(f"{flag} takes {longest} tokens at most: lower --seq-length")
    if weights and takes_images(loader):
        try:
            with torch.no_grad():
                call(model, first.inputs)
        except (ValueError, RuntimeError):
            raise UserError(f"{flag} cannot take these images: try --image-size {side or 224}") from None
    elif weights and first.targets.dim() > 1 and sees_ahead(model):
        raise UserError(f"{flag} sees the tokens that it is to predict: give a causal model, such as GPT-2")
    return model


@torch.no_grad()
def sees_ahead(model: nn.Module) -> bool:
    one, other = (model(torch.tensor([[5, last]])).logits[0, 0].float() for last in (6, 7))
    return not torch.allclose(one, other, rtol=0, atol=1e-4 * one.abs().max().item())


def export(loader: Loader, weights: dict[str, Tensor], out: Path) -> None:
    """Write the trained model, with its tokenizer or its preprocessing, for `from_pretrained`."""
    partial, facts = out / f".{FOLDER}", description.describe(loader)
    with library(loader.args.model) as (transformers, _):
        transformers.logging.set_verbosity_error()  # it has had its say about the new head
    model: Any = load(loader, lazy=True)
    model.load_state_dict(weights, assign=True)
    model.tie_weights()
    with writing(out / FOLDER):
        model.save_pretrained(partial)
        if "mean" in facts:
            transformers.BitImageProcessor(
                size={"shortest_edge": facts["resize"]},
                crop_size=facts["image_size"],
                resample=2,  # bilinear
                image_mean=facts["mean"],
                image_std=facts["deviation"],
            ).save_pretrained(partial)
        elif not takes_images(loader):
            try:
                tokenizer(loader.args.model).save_pretrained(partial)
            except UserError:
                print(f"{out / FOLDER} gets no tokenizer, as {loader.args.model} has none")
        shutil.rmtree(out / FOLDER, ignore_errors=True)
        partial.replace(out / FOLDER)
