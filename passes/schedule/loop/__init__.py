"""Schedules loops over pointwise ops, reductions, scans and scatters."""
