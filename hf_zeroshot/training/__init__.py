"""Holds the parts of `ZeroShotTrainer`."""
