"""Changing a checkpoint before it is trained or shipped."""
