"""Checking, on the text itself, that a corpus is what its entry claims."""
