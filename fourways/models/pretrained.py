"""`--model hf:NAME`: load a model of the transformers library, and leave a folder that it opens."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fourways.data import description
from fourways.data.batch import PADDING, Keywords
from fourways.data.hub import library
from fourways.data.loader import Loader
from fourways.data.tokens import find_tokenizer
from fourways.errors import UserError
from fourways.files import writing

FOLDER = "pretrained"
OWN_FILE = "build the model yourself, in --model FILE.py:function"


def task_of(loader: Loader) -> str:
    """Which of the library's AutoModelFor classes suits the data."""
    batch = loader.first(4)
    inputs, targets = batch.inputs, batch.targets
    keywords = isinstance(inputs, Keywords)
    are_images = "pixel_values" in inputs if keywords else inputs.is_floating_point()
    if are_images:
        return "ImageClassification"
    if targets.dim() < 2 or targets.is_floating_point():
        return "SequenceClassification"
    if keywords:  # the model shifts a dict's labels itself
        are_text = mostly_equal(inputs.get("input_ids", targets), targets)
    else:  # a pair's targets are already the next tokens
        are_text = mostly_equal(inputs[:, 1:], targets[:, :-1])
    if not are_text and loader.args.loss == "cross-entropy":
        raise UserError(f"--model hf: the labels are not the text's own tokens; {OWN_FILE}")
    return "CausalLM"


def mostly_equal(tokens: Tensor, labels: Tensor) -> bool:
    if tokens.shape != labels.shape:
        return False
    differences = (tokens != labels)[labels != PADDING]
    return 2 * int(differences.sum()) <= len(differences)


def load(loader: Loader, task: str) -> Any:
    """The weights are mapped from their file, and take a rank's own memory only once it changes them."""
    with library(loader.args.model) as (transformers, name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        options: dict[str, Any] = {"config": config, "trust_remote_code": False, "dtype": "auto"}
        auto = getattr(transformers, f"AutoModelFor{task}")
        if task == "CausalLM":
            return auto.from_pretrained(name, **options)

        own_names = [str(config.id2label[label]) for label in sorted(config.id2label)]
        names = description.class_names(loader)
        if names is None:  # the labels are numbers, so they are the model's own if there are as many
            names = own_names if len(own_names) == loader.classes else list(map(str, range(loader.classes)))
        config.id2label = dict(enumerate(names))
        config.label2id = {name: label for label, name in enumerate(names)}
        options["ignore_mismatched_sizes"] = True
        if task == "ImageClassification":
            options["dtype"] = torch.float32
        args = loader.args
        is_scored_as_it_is = args.evaluate and not (args.init_from or args.resume)
        if is_scored_as_it_is:
            model, report = auto.from_pretrained(name, output_loading_info=True, **options)
        else:
            model, report = auto.from_pretrained(name, **options), {}
    has_these_classes = reorder_head(model, own_names, names)
    if is_scored_as_it_is and (report["missing_keys"] or not has_these_classes):
        raise UserError(
            f"--evaluate: the model has no trained head for these classes, {names[:5]}, but has the labels "
            f"{own_names[:5]}. Give the data the model's labels, or train first"
        )
    return model


def reorder_head(model: Any, own_names: list[str], names: list[str]) -> bool:
    """Put the head's rows into the order of the data's classes. Return whether the head has those classes."""
    if own_names == names or own_names == [f"LABEL_{label}" for label in range(len(names))]:
        return True
    own_labels = {name.casefold(): label for label, name in enumerate(own_names)}
    order = [own_labels.get(name.casefold(), -1) for name in names]
    backbone = set(model.base_model.modules())
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    heads = [layer for layer in linears if layer not in backbone and layer.out_features == len(names)]
    if sorted(order) != list(range(len(own_names))) or len(heads) != 1:
        return False
    for param in heads[0].parameters():
        param.data = param.data[order]
    return True


@torch.no_grad()
def build(loader: Loader) -> nn.Module:
    """The model, once it is seen to take the data."""
    task = task_of(loader)
    model = load(loader, task)
    flag = f"--model {loader.args.model}"
    if task == "CausalLM":
        longest = getattr(model.config, "max_position_embeddings", None)
        if loader.text and longest and loader.train.length > longest:
            raise UserError(f"{flag} takes {longest} tokens at most: lower --seq-length")
        rows = len(model.get_input_embeddings().weight)
        if uses_more_tokens(loader, rows):
            raise UserError(
                f"{flag} knows {rows} tokens, and the data or its tokenizer has more. Check that they belong "
                f"together. To resize the embedding, {OWN_FILE}"
            )
        if model.device.type != "meta" and sees_ahead(model):  # a plan's model is on the meta device
            raise UserError(
                f"{flag} sees the tokens that it is to predict: give a causal model, such as GPT-2"
            )
    return model


def uses_more_tokens(loader: Loader, rows: int) -> bool:
    """A tokenizer may have more tokens than its model has rows, as long as the text uses none of those."""
    if loader.classes <= rows:
        return False
    if loader.args.dataset == "tokens":  # whose largest token is known
        return len(loader.class_names) > rows
    return not loader.text or loader.train.stream.file.read().max() >= rows


def sees_ahead(model: nn.Module) -> bool:
    """Whether the scores at the first position depend on the second token."""
    one = model(torch.tensor([[5, 6]])).logits[0, 0].float()
    other = model(torch.tensor([[5, 7]])).logits[0, 0].float()
    return not torch.allclose(one, other, rtol=0, atol=1e-4 * one.abs().max().item())


def export(skeleton: Any, weights: dict[str, Tensor], loader: Loader, out: Path) -> None:
    """Write the weights for `from_pretrained`, with its tokenizer or its preprocessing."""
    partial = out / f".{FOLDER}"
    facts = description.describe(loader)
    skeleton.load_state_dict(weights, assign=True)
    with writing(out / FOLDER):
        partial.mkdir(exist_ok=True)
        skeleton.save_pretrained(str(partial))
        if "processor" in facts:
            loader.processor.original.save_pretrained(partial)
        elif "mean" in facts and hasattr(skeleton, "name_or_path"):
            from transformers import BitImageProcessor

            BitImageProcessor(
                size={"shortest_edge": facts["resize"]},
                crop_size=facts["image_size"],
                resample=2,  # bilinear
                image_mean=facts["mean"],
                image_std=facts["deviation"],
            ).save_pretrained(partial)
        with suppress(UserError):  # a model of images has no tokenizer
            if tokenizer := find_tokenizer(loader.args.model):
                tokenizer.save_pretrained(partial)
        # File by file, as the user may have added some of their own, such as a model card.
        (out / FOLDER).mkdir(exist_ok=True)
        for file in list(partial.iterdir()):
            file.replace(out / FOLDER / file.name)
        partial.rmdir()
