"""What one forward pass does, as plain data: recording it, and reading it."""
