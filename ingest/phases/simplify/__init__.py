"""Rewrites of a typed graph. Each module has a list of `RULES`, which `driver` applies."""

from ingest.phases.simplify.driver import simplify

__all__ = ["simplify"]
