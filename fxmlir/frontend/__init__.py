"""FX graphs into MLIR and out again."""
