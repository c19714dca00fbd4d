"""From any accepted dataset to the trainer's micro-batches."""
