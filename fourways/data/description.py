"""model.json: what someone needs to know to use the weights."""

import itertools
from typing import Any

from fourways.data.loader import Loader
from fourways.errors import UserError


def class_names(loader: Loader) -> list[str] | None:
    classes = getattr(loader.train, "classes", None)
    return None if classes is None or isinstance(classes, range) else [str(name) for name in classes]


def describe(loader: Loader) -> dict[str, Any]:
    known = {"model": loader.args.model, "num_classes": loader.classes, "classes": class_names(loader)}
    return known | ({} if loader.own_data else getattr(loader.train, "description", {}))


def renamed(before: list[str] | None, loader: Loader) -> str:
    """The first label whose meaning has changed, in words."""
    now = class_names(loader)
    for label, (old, new) in enumerate(itertools.zip_longest(before, now) if before and now else []):
        if old != new:
            return f"class {label} was {old!r} in training and is {new!r} now"
    return ""


def require_same_classes(before: list[str] | None, loader: Loader, what: str) -> None:
    if change := renamed(before, loader):
        raise UserError(f"{what}: {change}; restore the names, or train anew with --init-from")
