"""Translates people's files: lines of text, and the units of every format in `formats`."""
