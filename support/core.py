"""common.py, for the files here. It is `common` in a checkout, and `fourways.common` once installed."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "support":
    from common import *  # noqa: F403
else:
    from ..common import *  # noqa: F403
