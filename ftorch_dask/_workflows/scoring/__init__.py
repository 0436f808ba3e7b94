"""Scores of predictions against the truth, in one pass over both."""
