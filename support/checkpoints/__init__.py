"""Checkpoints: find the newest whole one on any machine, restore it at any shape, and save the next.

Starting weights are here too."""

from .run import Checkpoints
