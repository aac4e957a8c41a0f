"""`--model hf:NAME`: load a model of the transformers library, and leave a folder that it opens."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core import PADDING, UserError, first_line
from ..data import description
from ..data.collate import Keywords, call
from ..data.hub import library, tokenizer
from ..data.loader import Loader
from ..files import writing

FOLDER = "pretrained"


OWN_FILE = "build the model yourself, in --model FILE.py:function"


def task_of(loader: Loader) -> str:
    """Which of the library's AutoModelFor classes suits the data."""
    inputs, targets, *_ = loader.first(4)
    keywords = isinstance(inputs, Keywords)
    if "pixel_values" in inputs if keywords else inputs.is_floating_point():
        return "ImageClassification"
    if targets.dim() < 2 or targets.is_floating_point():
        return "SequenceClassification"
    # The model shifts a dict's labels itself. A pair's targets are already the next tokens.
    tokens, labels = (
        (inputs.get("input_ids", targets), targets) if keywords else (inputs[:, 1:], targets[:, :-1])
    )
    are_text = tokens.shape == labels.shape and not (tokens != labels)[labels != PADDING].float().mean() > 0.5
    if not are_text and loader.args.loss == "cross-entropy":
        raise UserError(f"--model {loader.args.model}: the labels are not the text's own tokens; {OWN_FILE}")
    return "CausalLM"


def load(loader: Loader, task: str) -> Any:
    """The weights are mapped from their file, and take a rank's own memory only once it changes them."""
    with library(loader.args.model) as (transformers, name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        options: dict[str, Any] = {"dtype": "auto"}
        if task != "CausalLM":
            names = description.class_names(loader) or [str(label) for label in range(loader.classes)]
            config.id2label = dict(enumerate(names))
            config.label2id = {name: label for label, name in enumerate(names)}
            options = {"dtype": torch.float32, "ignore_mismatched_sizes": True}
        auto = getattr(transformers, f"AutoModelFor{task}")
        return auto.from_pretrained(name, config=config, trust_remote_code=False, **options)


@torch.no_grad()
def build(loader: Loader) -> nn.Module:
    """The model, once it is seen to take the data."""
    model = load(loader, task := task_of(loader))
    model.config.use_cache = False
    flag, first = f"--model {loader.args.model}", loader.first(2)
    if task == "CausalLM":
        longest = getattr(model.config, "max_position_embeddings", None)
        if loader.text and longest and first.inputs.shape[1] > longest:
            raise UserError(f"{flag} takes {longest} tokens at most: lower --seq-length")
        rows = len(model.get_input_embeddings().weight)
        if loader.classes > rows and (not loader.text or loader.train.tokens().max() >= rows):
            raise UserError(
                f"{flag} knows {rows} tokens, and the data has more. To resize its embedding, {OWN_FILE}"
            )
    if model.device.type == "meta":  # for a plan
        return model
    if task == "CausalLM" and sees_ahead(model):
        raise UserError(f"{flag} sees the tokens that it is to predict: give a causal model, such as GPT-2")
    try:
        if task != "CausalLM":
            call(model, first.inputs)
    except (ValueError, RuntimeError) as error:
        side = getattr(model.config, "image_size", 224)
        remedy = f"try --image-size {side}, or {OWN_FILE}" if task == "ImageClassification" else OWN_FILE
        raise UserError(f"{flag} cannot take this data ({first_line(error)}): {remedy}") from None
    return model


def sees_ahead(model: nn.Module) -> bool:
    one, other = (model(torch.tensor([[5, last]])).logits[0, 0].float() for last in (6, 7))
    return not torch.allclose(one, other, rtol=0, atol=1e-4 * one.abs().max().item())


def export(loader: Loader, weights: dict[str, Tensor], out: Path) -> None:
    """Write the trained model, with its tokenizer or its preprocessing, for `from_pretrained`."""
    partial, facts = out / f".{FOLDER}", description.describe(loader)
    with library(loader.args.model) as (transformers, _):
        transformers.logging.set_verbosity_error()  # it has had its say about the new head
    model = load(loader, task := task_of(loader))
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
        elif task != "ImageClassification":
            try:
                tokenizer(loader.args.model).save_pretrained(partial)
            except UserError:
                print(f"{out / FOLDER} gets no tokenizer, as {loader.args.model} has none")
        shutil.rmtree(out / FOLDER, ignore_errors=True)
        partial.replace(out / FOLDER)
