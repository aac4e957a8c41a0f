"""Launching, failures, signals, the optimizer's settings, timing and the log."""
