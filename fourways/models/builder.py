"""From --model to a module, and from that to a sequence of layers."""

import inspect
from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from fourways.cut import blocks, cut
from fourways.cut.layers import in_modes_of
from fourways.cut.traced import Layer
from fourways.data.batch import are_labels
from fourways.data.loader import Loader
from fourways.errors import UserError
from fourways.flags import model_kind
from fourways.models import gpt, named, pretrained
from fourways.models.precision import cast_weights
from fourways.nested import tensors_in
from fourways.seeds import derive_seed, seed_all
from fourways.user_code import load_function
from fourways.world import World

NO_CLASSES = "--model needs --num-classes, as the targets are not a tensor of labels"


def build(loader: Loader, world: World, lazy: bool) -> nn.Module:
    """The whole model. With `lazy`, one that can do so leaves its layers to be built by a stage."""
    args = loader.args
    with world.first_rank_first() if model_kind(args.model) == "hf" else nullcontext():
        seed_all(derive_seed(args.seed, "model"))
        model = in_train_mode(make(loader, lazy))
    if args.dataset == "tokens":
        require_vocabulary(model, largest=loader.class_names[-1])
    # A language model can run in its file's dtype, so it stays mapped from there until it is cast.
    if not (is_mapped(model) and takes_tokens(loader)):
        cast_weights(model, args.precision, half=False)
    return model


def in_train_mode(model: nn.Module) -> nn.Module:
    """Layers that the user has left in eval mode stay so, unless the whole model came in eval mode.

    `from_pretrained` gives its model in eval mode unasked. Within another, it trains unless it is frozen.
    """
    left_in_eval = {module for module in model.modules() if model.training and not module.training}
    for module in model.modules():
        is_loaded = module in left_in_eval and hasattr(module, "save_pretrained")
        if is_loaded and any(param.requires_grad for param in module.parameters()):
            left_in_eval -= set(module.modules())
    model.train()
    for module in left_in_eval:
        module.training = False
    return model


def is_mapped(model: nn.Module) -> bool:
    """Whether its weights may still lie in their file, as transformers leaves them."""
    return bool(getattr(model, "name_or_path", ""))


def is_trained(model: nn.Module) -> bool:
    """A new normalisation layer has one value in all its weights or all its biases. Training ends that."""
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    vectors = [list(norm.parameters(recurse=False)) for norm in norms]
    vectors = [own for own in vectors if own and not any(param.is_meta or is_lazy(param) for param in own)]
    if not vectors:  # the weights cannot tell
        return any(is_mapped(module) for module in model.modules())
    return any(all(param.min() < param.max() for param in own) for own in vectors)


def require_vocabulary(model: nn.Module, largest: int) -> None:
    """A GPU would meet a token that no embedding has with an error that names neither."""
    sizes = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
    if sizes and max(sizes) <= largest:
        raise UserError(
            f"the data has the token {largest}, and --model's vocabulary has only {max(sizes)}: "
            "make the files with that model's tokenizer"
        )


def takes_tokens(loader: Loader) -> bool:
    return all(are_labels(tensor) for tensor in tensors_in(loader.first(2).inputs))


def require_tokenizer(model: Any, loader: Loader) -> None:
    """Bytes are not a pretrained model's tokens, unless it has just as many."""
    if loader.description.get("tokenizer") != "bytes":
        return
    parts = [module for module in model.modules() if hasattr(module, "save_pretrained")]
    if any(
        getattr(getattr(part, "config", None), "vocab_size", 256) != 256 and is_trained(part)
        for part in parts
    ):
        raise UserError(
            "--model is pretrained, and its text would be read as bytes: define tokenizer() in "
            "its file, as examples/lora.py does"
        )


def make(loader: Loader, lazy: bool) -> nn.Module:
    name = loader.args.model
    kind = model_kind(name)
    if kind == "file":
        # The data's largest token only bounds the vocabulary, so a function's own default comes first.
        may_keep_own = loader.args.dataset == "tokens" and not loader.args.num_classes
        return call_model_function(load_function("--model", name), loader.classes, may_keep_own)
    if not loader.classes:
        raise UserError(NO_CLASSES)
    if kind == "hf":
        return pretrained.build(loader)
    sample = loader.first(2).inputs
    if getattr(sample, "ndim", 0) != (2 if kind == "gpt" else 4):
        raise UserError(
            f"--model {name} cannot take this data: give an image model for images, gpt:4,256 or "
            "a pretrained model such as hf:gpt2 for text, or else FILE.py:function"
        )
    if kind == "image":
        return named.build(name, loader.classes, sample, lazy)
    depth, width = gpt.size_of(name)
    return gpt.gpt(depth, width, loader.classes, loader.args.seq_length or sample.shape[1], lazy)


def call_model_function(function: Any, classes: int, may_keep_own: bool = False) -> nn.Module:
    """It gets the number of classes if it has `num_classes`, takes any keyword, or needs an argument."""
    parameters = inspect.signature(function).parameters.values()
    takes_keyword = any(one.name == "num_classes" or one.kind is one.VAR_KEYWORD for one in parameters)
    needs_argument = any(one.default is one.empty and one.kind is not one.VAR_KEYWORD for one in parameters)
    if may_keep_own and not needs_argument:
        return function()
    if needs_argument and not classes:
        raise UserError(NO_CLASSES)
    if takes_keyword and classes:
        return function(num_classes=classes)
    return function(classes) if needs_argument else function()


def layers_of(model: Any, stages: int, loader: Loader, world: World) -> nn.Sequential:
    """The model as a sequence of at least `stages` layers, if it has that many."""
    is_plain_sequence = type(model).forward is nn.Sequential.forward and type(model).train is nn.Module.train
    if is_plain_sequence and len(model) >= stages:
        return model
    world.say("cutting the model into layers, which rank 0 checks on a short sample")
    sample = loader.short(model).inputs
    with world.first_rank_first():
        layers = cut(model, stages, sample, keywords=loader.keywords, check=world.rank == 0)
    is_traced = isinstance(layers[0], Layer)
    if world.share(is_traced) != is_traced:  # rank 0's check refused the traced cut
        return in_modes_of(model, blocks.layers_of(model, sample, loader.keywords))
    return layers
