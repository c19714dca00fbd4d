"""Proposing a recipe's entries from a user's files."""
