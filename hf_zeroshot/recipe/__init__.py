"""The typed recipe, and its YAML file."""
