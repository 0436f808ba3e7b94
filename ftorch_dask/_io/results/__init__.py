"""Writing a result, so that no output looks whole before it is."""
