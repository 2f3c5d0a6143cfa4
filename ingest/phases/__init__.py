"""The phases that turn a scanned model into IR. `steps.py` lists them."""

from ingest.phases.parsing import parse, run
from ingest.phases.passes import check_options

__all__ = ["check_options", "parse", "run"]
