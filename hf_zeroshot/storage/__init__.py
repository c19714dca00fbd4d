"""Folders that we share with the user: which files are ours, and who is writing."""
