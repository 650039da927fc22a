"""The passes. Each takes a module and changes it in place; `manager` lists and runs them."""
