"""Finding a module's weights, and noticing when they change."""
