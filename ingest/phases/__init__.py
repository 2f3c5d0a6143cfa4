"""The phases that turn a scanned model into IR. `subgraphs.build_graph` lists them."""

from ingest.phases.model import parse, run
from ingest.phases.passes import check_options

__all__ = ["check_options", "parse", "run"]
