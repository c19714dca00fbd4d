"""Turns any accepted dataset into the trainer's micro-batches."""
