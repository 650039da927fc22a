"""The GPU back end: Triton source, compiled for a GPU or run by Triton's interpreter."""
