"""Calling one kernel: its op, the checks of its arguments, its results and its launch."""
