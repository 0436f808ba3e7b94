"""Stepping a model along a dim, with its state carried from each step to the next."""
