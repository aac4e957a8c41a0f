"""What a run records of its data: for model.json, and so that a resume can tell other data from it."""

import itertools
import math
import zlib
from collections.abc import Iterable
from typing import Any

from fourways.data.loader import Loader
from fourways.nested import fingerprint, tensors

PAIRS_READ = 16  # of samples, for a digest


def class_names(loader: Loader) -> list[str] | None:
    classes = getattr(loader.train, "classes", None)
    return None if classes is None or isinstance(classes, range) else [str(name) for name in classes]


def describe(loader: Loader) -> dict[str, Any]:
    return {
        "model": loader.args.model,
        "num_classes": loader.classes,
        "classes": class_names(loader),
        "old_split": loader.old_split,
        **({} if loader.own_data else loader.train.description),
    }


def digest(loader: Loader) -> list[float]:
    """Of all of a text, or else of samples from all over the training set. Pictures have their own list."""
    numbers: list[float] = []
    if loader.text or loader.args.dataset == "folder":
        return [zlib.crc32(loader.train.tokens())] if loader.text else numbers
    for start in range(0, len(loader.train), 1 + len(loader.train) // PAIRS_READ):
        once, again = (list(map(fingerprint, tensors(loader.first(2, start)))) for _ in range(2))
        # What is augmented by a generator that we do not seed cannot be compared.
        numbers += [one if one == other else math.nan for one, other in zip(once, again, strict=False)]
    return numbers


def differ(before: Iterable[float], now: Iterable[float]) -> bool:
    """Of two digests. Another machine may round differently, and NaN is equal to anything."""
    return any(abs(old - new) > 1e-5 for old, new in zip(before, now, strict=False))


def renamed(before: list[str] | None, loader: Loader) -> str:
    """The first label whose meaning has changed, in words."""
    now = class_names(loader)
    for label, (old, new) in enumerate(itertools.zip_longest(before, now) if before and now else []):
        if old != new:
            return f"class {label} was {old!r} in training and is {new!r} now"
    return ""
