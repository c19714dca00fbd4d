"""What a model's folder or Hub repository holds, and what may be wrong with it."""
