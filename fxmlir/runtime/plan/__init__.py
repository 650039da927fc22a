"""Running a plan: its native calls, and the Python between and behind them."""
