"""The commands: `fxmlir-opt` and `fxmlir`."""
