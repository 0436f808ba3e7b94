"""Faster ways to run a Program than the model as saved, which remains the fallback.

A backend is made from a Program, and is called in place of the function that was recorded.
"""


class UnsupportedError(Exception):
    """A backend cannot run this Program. The message names the operation at fault."""


class OutOfRangeError(Exception):
    """A sample has an index or an integer out of range, so only torch can say what it gives."""
