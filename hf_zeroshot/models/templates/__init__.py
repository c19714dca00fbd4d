"""Where language tags, a task prefix or a prompt go in a row of ids."""
