"""The IR: types, integer expressions, and the `fx` and `kernel` dialects. Imports no torch."""
