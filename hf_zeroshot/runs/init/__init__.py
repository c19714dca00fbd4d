"""Writing a recipe that suits the files, the model and the machine."""
