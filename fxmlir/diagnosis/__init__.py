"""Explaining, verifying and reproducing what the compiler does. docs/debugging.md is the manual."""
