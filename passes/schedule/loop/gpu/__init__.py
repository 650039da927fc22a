"""The choices that only a GPU's loops need."""
