"""Timing a user's own model and data at several worker counts."""
