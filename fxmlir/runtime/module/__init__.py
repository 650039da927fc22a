"""The modules that users call, and what each call checks."""
