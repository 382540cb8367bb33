"""Data sets for the built-in problems."""
