"""Repairing and dropping pairs before they are trained on."""
