"""`run_all.sh`: train one job under each strategy and link, and report which to use.

`runs` launches them, `rows` reads their folders, and `report` writes the table and the verdict."""

from . import report
from .runs import OWN_FLAGS, main, make_parser, memory, script, sort_flags
from .shaping import LINK, link, link_problem, torchrun
