"""Language codes, and directions between languages."""
