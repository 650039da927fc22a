"""Rewrites among native ops. Each runs after `effects`, and before fusion hides their operands."""
