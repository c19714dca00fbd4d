"""Work on strings alone: masking, splitting, checking and restoring them."""
