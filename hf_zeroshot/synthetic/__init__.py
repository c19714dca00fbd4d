"""Training pairs that a model generates during a run. Nothing here knows the `Trainer`."""
