"""Watches a run through the stock callbacks: its losses, signals and progress."""
