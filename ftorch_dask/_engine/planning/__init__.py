"""Matching labelled data to a spec, which gives a job and the labels of its result."""
