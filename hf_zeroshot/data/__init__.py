"""Reading, cleaning, sampling and batching parallel text."""
