"""The parts of `ZeroShotTrainer`."""
