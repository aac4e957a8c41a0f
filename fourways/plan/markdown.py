"""Text for reports: tables, sizes, and users' words made inert."""

import re
from typing import Any


def plain(text: Any) -> str:
    """Users' text, made inert for Markdown and terminals."""
    return re.sub(r"([\\`*\[\]<>|&]|\b_|_\b)", r"\\\1", re.sub(r"[\x00-\x1f\x7f]", " ", str(text)))


def code(text: str) -> str:
    """A block of one line, which nothing in it can end."""
    return "    " + re.sub(r"[\x00-\x1f\x7f]", " ", text)


def table(cells: list[list[str]]) -> str:
    """Markdown that lines up on a terminal too. A short row's last cell is free text."""
    full = [row for row in cells if len(row) == len(cells[0])]
    widths = [max(map(len, column)) for column in zip(*full, strict=True)]
    cells = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def size(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:,.2f} GB"
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
