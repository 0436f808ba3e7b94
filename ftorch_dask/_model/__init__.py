"""A model in memory: loading it once, calling it, and watching its state."""
