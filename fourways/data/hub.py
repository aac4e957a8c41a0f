"""The transformers library, which is optional, and its tokenizers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fourways.errors import UserError, first_line


@contextmanager
def library(model: str) -> Iterator[tuple[Any, str]]:
    """transformers, and the name that it knows the model by."""
    import transformers

    transformers.logging.disable_progress_bar()
    if int(os.environ.get("LOCAL_RANK", 0)):
        transformers.logging.set_verbosity_error()
    try:
        yield transformers, os.path.expanduser(model.removeprefix("hf:"))
    except (OSError, ValueError) as error:
        raise UserError(
            f"--model: {first_line(error)}; "
            "give a model's name on the hub, or a folder from save_pretrained()"
        ) from None


def tokenizer(model: str) -> Any:
    with library(model) as (transformers, name):
        found = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(found) <= len(found.all_special_ids):  # without its files, the library makes an empty one
            raise ValueError("it has no tokenizer")
        return found
