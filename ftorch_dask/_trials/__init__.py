"""Trying a model on a few rows: to learn its outputs, refuse its faults and verify its tuning."""
