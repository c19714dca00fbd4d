"""Puts a checkpoint back into a model and its optimiser."""
