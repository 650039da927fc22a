"""Calling kernels: checking arguments, allocating results and launching."""
