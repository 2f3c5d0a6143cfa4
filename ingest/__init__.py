"""Stream ONNX models into a typed, opset-unified IR and a zarr-backed registry."""

from typing import TYPE_CHECKING, Any

from ingest.lazy import load

if TYPE_CHECKING:
    from ingest import codegen as codegen
    from ingest import ir as ir
    from ingest import ops as ops
    from ingest import testing as testing
    from ingest.check.report import Report as Report
    from ingest.cost import Cost as Cost
    from ingest.errors import Code as Code
    from ingest.errors import IngestError as IngestError
    from ingest.errors import ModelWarning as ModelWarning
    from ingest.options import Limits as Limits
    from ingest.options import Options as Options
    from ingest.options import Policy as Policy
    from ingest.phases import parse as parse
    from ingest.pipeline import events as events
    from ingest.pipeline.events import Result as Result
    from ingest.pipeline.pipeline import Pipeline as Pipeline
    from ingest.registry import Manifest as Manifest
    from ingest.registry import MirrorStep as MirrorStep
    from ingest.registry import Model as Model
    from ingest.registry import Registry as Registry
    from ingest.registry.accounts import Problem as Problem
    from ingest.registry.collection import Collection as Collection
    from ingest.registry.compaction import Compaction as Compaction
    from ingest.registry.difference import Change as Change
    from ingest.registry.labels import Labels as Labels
    from ingest.registry.log import LogEntry as LogEntry
    from ingest.registry.original import OriginalFile as OriginalFile
    from ingest.registry.part import Part as Part
    from ingest.registry.usage import Usage as Usage
    from ingest.registry.verification import Verification as Verification
    from ingest.tracing import Traced as Traced
    from ingest.tracing import trace as trace

# Names load on first use, so that a program pays only for the parts it touches.
_HOMES = {
    "ir": "ingest.ir",
    "ops": "ingest.ops",
    "IngestError": "ingest.errors",
    "ModelWarning": "ingest.errors",
    "Limits": "ingest.options",
    "Options": "ingest.options",
    "Policy": "ingest.options",
    "parse": "ingest.phases",
    "events": "ingest.pipeline.events",
    "Result": "ingest.pipeline.events",
    "Pipeline": "ingest.pipeline.pipeline",
    "Model": "ingest.registry",
    "Registry": "ingest.registry",
    "Code": "ingest.errors",
    "Manifest": "ingest.registry",
    "Collection": "ingest.registry.collection",
    "Compaction": "ingest.registry.compaction",
    "Verification": "ingest.registry.verification",
    "Problem": "ingest.registry.accounts",
    "Change": "ingest.registry.difference",
    "MirrorStep": "ingest.registry",
    "LogEntry": "ingest.registry.log",
    "Usage": "ingest.registry.usage",
    "Part": "ingest.registry.part",
    "Report": "ingest.check.report",
    "Cost": "ingest.cost",
    "OriginalFile": "ingest.registry.original",
    "Labels": "ingest.registry.labels",
    "trace": "ingest.tracing",
    "Traced": "ingest.tracing",
    "codegen": "ingest.codegen",
    "testing": "ingest.testing",
}
__all__ = list(_HOMES)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        return load(__name__, _HOMES, name)

    def __dir__() -> list[str]:
        return __all__
