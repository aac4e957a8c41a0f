"""What a run records of its data: for model.json, and so that a resume can tell other data from it."""

import itertools
import math
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fourways.data.loader import Loader
from fourways.nested import tensors_in

PAIRS_READ = 16  # of samples, for a digest


def class_names(loader: Loader) -> list[str] | None:
    if not loader.class_names or isinstance(loader.class_names, range):
        return None
    return [str(name) for name in loader.class_names]


def describe(loader: Loader) -> dict[str, Any]:
    about = {"model": loader.args.model, "num_classes": loader.classes, "classes": class_names(loader)}
    return about | loader.description


def record(loader: Loader, digest: list[float]) -> dict[str, Any]:
    """A checkpoint's entries on the data."""
    return {
        "samples": loader.samples,
        "classes": class_names(loader),
        "corpus": loader.description.get("corpus"),
        "digest": digest,
        "split": loader.split,
    }


def digest(loader: Loader) -> list[float]:
    """Of all of a text, or else of samples from all over the training set."""
    if loader.args.dataset in ("folder", "tokens"):  # their splits have checksums
        return []
    if loader.text:
        return [zlib.crc32(loader.train.stream.file.read())]
    numbers = []
    for start in range(0, len(loader.train), 1 + len(loader.train) // PAIRS_READ):
        once = [fingerprint(tensor) for tensor in tensors_in(loader.first(2, start))]
        again = [fingerprint(tensor) for tensor in tensors_in(loader.first(2, start))]
        # What is augmented by a generator that we do not seed cannot be compared.
        numbers += [one if one == other else math.nan for one, other in zip(once, again, strict=False)]
    return numbers


def fingerprint(tensor: Tensor) -> float:
    """A number that changes with the values, their order and their scale, but hardly with their rounding."""
    values = tensor.detach().to_dense().cpu().real.double().flatten().nan_to_num(0, 0, 0)
    scale = 1e-30 + values.norm()
    projection = torch.arange(len(values)).double().cos()
    return float(values @ projection / scale + scale.log())


def differ(before: Iterable[float], now: Iterable[float]) -> bool:
    """Whether two digests differ. Another machine may round differently, and NaN is equal to anything."""
    return any(abs(old - new) > 1e-5 for old, new in zip(before, now, strict=False))


def renamed(before: list[str] | None, now: list[str] | None) -> str:
    """The first label whose meaning has changed, in words."""
    if before and now:
        for label, (old, new) in enumerate(itertools.zip_longest(before, now)):
            if old != new:
                return f"class {label} was {old!r} in training and is {new!r} now"
    return ""
