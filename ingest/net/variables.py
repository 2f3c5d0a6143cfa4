"""Reads the clouds' environment variables the way that obstore does."""

import os


def is_true(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


def first_set(*variables: str) -> str | None:
    """The value of the first of these variables that is not empty."""
    return next(filter(None, map(os.environ.get, variables)), None)
