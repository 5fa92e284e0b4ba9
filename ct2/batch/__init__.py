"""Colorizes many files: plans, writes and records. `ct2 colorize` and `infer` both use it."""
