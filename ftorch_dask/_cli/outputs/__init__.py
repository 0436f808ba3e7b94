"""Writing the command's result, so that no output looks whole before it is."""
