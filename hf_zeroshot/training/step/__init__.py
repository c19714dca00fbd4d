"""Turns one optimiser step's micro-batches into a gradient."""
