"""One file for each thing that turns source ids into target ids."""
