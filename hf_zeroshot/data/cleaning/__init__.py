"""Repairing and filtering pairs of text. `cleaner.py` has the one list of steps."""
