"""Holds a version's IR against its original, with onnxruntime as the judge."""

from ingest.check.inputs import read_feed
from ingest.check.report import Report
from ingest.check.trial import check_model

__all__ = ["Report", "check_model", "read_feed"]
