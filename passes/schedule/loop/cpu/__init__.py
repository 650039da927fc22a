"""The choices that only a CPU's loops need."""
