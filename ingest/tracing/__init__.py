"""Python functions as graphs."""

from ingest.tracing.function import trace
from ingest.tracing.traced import Traced

__all__ = ["Traced", "trace"]
