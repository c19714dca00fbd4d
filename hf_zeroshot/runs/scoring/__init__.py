"""Scoring a model on a recipe, and comparing the results."""
