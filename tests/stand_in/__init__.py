"""A stand-in for two GPUs. `run.py` says how to use it."""
