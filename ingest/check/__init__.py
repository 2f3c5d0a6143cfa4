"""Holds a version's IR against its original or another version, with onnxruntime as the judge."""

from ingest.check.inputs import read_feed
from ingest.check.pairs import Side, check_pair
from ingest.check.report import Report
from ingest.check.trial import check_model

__all__ = ["Report", "Side", "check_model", "check_pair", "read_feed"]
