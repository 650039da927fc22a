"""What all dialects share: the bindings, integer expressions, types, attributes and targets."""
