"""Markdown for the plan and the report: tables, sizes, and users' text with its markup escaped."""

import re

CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
MARKUP = re.compile(r"[\\`*\[\]<>|&]|\b_|_\b")  # an underscore inside a word means nothing to Markdown


def plain(text: str) -> str:
    """Escape a user's text, so that neither Markdown nor a terminal acts on it."""
    printable = CONTROL_CHARACTER.sub(" ", text)
    return MARKUP.sub(r"\\\g<0>", printable)


def code(text: str) -> str:
    """A code block of one line. It is indented and not fenced, so that nothing in the text can end it."""
    return "    " + CONTROL_CHARACTER.sub(" ", text)


def table(rows: list[list[str]]) -> str:
    """A table that lines up on a terminal too. The first row has the headings.

    A row with fewer cells ends in free text, and does not widen any column.
    """
    headings, *body = rows
    full_rows = [row for row in rows if len(row) == len(headings)]
    widths = [max(len(cell) for cell in column) for column in zip(*full_rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = []
    for row in [headings, rule, *body]:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=False)]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def size(byte_count: float) -> str:
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:,.2f} GB"
    if byte_count >= 1e6:
        return f"{byte_count / 1e6:.1f} MB"
    return f"{byte_count / 1e3:.1f} kB"
