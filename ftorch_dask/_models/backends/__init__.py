"""Faster ways to run a Program than the model as saved, which remains the fallback.

A backend is made from a Program and the function that it records, and is called in its place.
"""


class UnsupportedError(Exception):
    """A backend cannot run this Program. The message names the operation at fault."""
