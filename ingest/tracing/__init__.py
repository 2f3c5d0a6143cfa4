"""Python functions as graphs, and as rewrites of graphs."""

from ingest.tracing.function import trace
from ingest.tracing.rewrites import register_pass, rewrite
from ingest.tracing.traced import Traced

__all__ = ["Traced", "register_pass", "rewrite", "trace"]
