"""`run_all.sh`: train one job under each strategy and link, and report which to use.

`runs` launches them, `rows` reads their folders, and `report` writes the table and the verdict."""

from . import report
from .runs import OWN_FLAGS, main, make_parser, memory, script, sort_flags, strategies
from .shaping import LINK, link, link_problem, links, torchrun

__all__ = [
    "LINK", "OWN_FLAGS", "link", "link_problem", "links", "main", "make_parser", "memory", "report", "script",
    "sort_flags", "strategies", "torchrun",
]  # fmt: skip
