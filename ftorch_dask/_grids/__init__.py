"""Horizontal grids: boundaries, staggering, folds, faces, and what labels say of an axis."""
