"""`run_all.sh`: train one job under each strategy and link, and report which to use.

`runs` launches them, `rows` reads their folders, and `report` writes the table and the verdict."""

from fourways.compare.runs import main
