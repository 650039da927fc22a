"""The `matmul` kind: contractions, each with a prologue on its operands, and their epilogue."""
