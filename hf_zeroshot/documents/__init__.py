"""Translating people's files."""
