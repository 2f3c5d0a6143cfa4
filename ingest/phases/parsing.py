"""From a scanned model to its IR."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

from ingest.errors import Code, IngestError, ModelWarning, tolerating
from ingest.ir import Graph, ModelInfo
from ingest.net.urls import check_local
from ingest.options import Options
from ingest.phases.annotations import metadata_of
from ingest.phases.context import NEWEST_OPSETS, Context, Origin, plain_domain
from ingest.phases.copier import Copier
from ingest.phases.edits import Edit
from ingest.phases.inlining import inline_functions
from ingest.phases.passes import active_passes, check_options, user_passes
from ingest.phases.steps import build_graph
from ingest.phases.subgraphs import Helpers
from ingest.wire.files import LocalFile, MemoryFile, OpenFile, SourceFile
from ingest.wire.model import ScannedModel, read_model
from ingest.wire.proto import ModelProto, text

_WARNINGS_PER_CODE = 10
_MOST_ROUNDS = 4  # of `infer-again`, which keeps the time linear
_NO_REPAIRS = {Code.UNUSED_DIM, Code.UNKNOWN_OPERATOR}


def parse(
    source: str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Graph,
    options: Options | None = None,
) -> Graph:
    """The IR of a model, with no registry and no event loop. Weights are read when they are asked for.

    A graph gives a new one: checked, inferred again and simplified.
    """
    options = options or Options()
    if isinstance(source, Graph):
        return _parsed_again(source, options)
    opened: SourceFile
    if isinstance(source, str | os.PathLike):
        check_local(source, "what `parse` reads")
        opened = LocalFile(Path(source))
    elif isinstance(source, bytes | bytearray | memoryview):
        opened = MemoryFile(bytes(source))
    elif hasattr(source, "read"):
        opened = OpenFile(source)
    else:
        raise TypeError(f"a source is a path, bytes, a binary file or a graph, not {type(source).__name__}")
    try:
        graph = run(read_model(opened, options), options)
    except IngestError as error:
        if isinstance(source, str | os.PathLike):
            raise IngestError(error.code, f"{os.fspath(source)}: {error.message}") from error.__cause__
        raise
    graph.note_nodes()
    return graph


def run(
    model: ScannedModel,
    options: Options,
    helpers: Helpers | None = None,
    on_phase: Callable[[str], None] | None = None,
) -> Graph:
    """Run the phases. This uses up the model's skeleton."""
    check_options(options)
    skeleton = model.skeleton
    opsets = {plain_domain(entry.domain): entry.version for entry in skeleton.opset_import} or {"": 1}
    section, origins = inline_functions(skeleton, opsets, options.limits)
    context = Context(options, active_passes(options), skeleton.ir_version, model.values)
    graph = build_graph(section, context, helpers, on_phase or (lambda phase: None))
    graph.info = _model_info(skeleton, origins)
    graph.passes = dict(graph.passes)
    graph = last_passes(graph, graph.passes, options)
    graph.warnings = _condensed(_model_warnings(skeleton, graph.info) + graph.warnings)
    _check_strict(graph.warnings, options)
    return graph


def _parsed_again(graph: Graph, options: Options) -> Graph:
    check_options(options)
    edit = Edit(graph, Copier(simplifies=True), active_passes(options), options.limits, options.dims)
    copy = edit.run()
    copy = last_passes(copy, edit.builder.counts, options)
    _check_strict([warning for warning in copy.warnings if warning not in graph.warnings], options)
    copy.note_nodes()
    return copy


def last_passes(graph: Graph, counts: Mapping[str, int], options: Options) -> Graph:
    """The passes that make a new graph of a finished one. `counts` is what the others have just done."""
    passes = active_passes(options)
    # As in the other passes, a node that only now shows that it can never run is left as it is.
    with tolerating(Code.INVALID_NODE):
        for _ in range(_MOST_ROUNDS):
            if not counts.get("infer-again"):
                break
            edit = Edit(graph, Copier(simplifies=True, trusts=True), passes, options.limits)
            graph, counts = edit.run(), edit.builder.counts
    for user_pass in user_passes(options):
        graph = user_pass(graph, options)
    return graph


def _check_strict(warnings: list[ModelWarning], options: Options) -> None:
    for warning in warnings if options.strict else ():
        if warning.code not in _NO_REPAIRS:
            raise IngestError(Code(warning.code), f"{warning.message} (refused, since `strict` is on)")


def _model_info(model: ModelProto, origins: list[Origin]) -> ModelInfo:
    opsets: dict[str, int] = {}
    for origin in origins:
        opsets |= {domain: max(version, opsets.get(domain, 1)) for domain, version in origin.opsets.items()}
    return ModelInfo(
        ir_version=model.ir_version,
        opsets=opsets,
        producer_name=text(model.producer_name),
        producer_version=text(model.producer_version),
        domain=text(model.domain),
        model_version=model.model_version,
        doc=text(model.doc_string),
        metadata=metadata_of(model),
    )


def _model_warnings(model: ModelProto, info: ModelInfo) -> list[ModelWarning]:
    warnings = [
        ModelWarning(
            Code.NEWER_OPSET.value,
            f"opset {info.opsets[domain]} of {domain or 'ai.onnx'} is read by the rules of {newest}",
        )
        for domain, newest in NEWEST_OPSETS.items()
        if info.opsets.get(domain, 0) > newest
    ]
    if model.training_info:
        warnings.append(
            ModelWarning(Code.TRAINING_DROPPED.value, "the training graphs are not part of the IR")
        )
    return warnings


def _condensed(warnings: list[ModelWarning]) -> list[ModelWarning]:
    """A stale file can give a warning for every value."""
    seen: Counter[str] = Counter()
    kept = []
    for warning in dict.fromkeys(warnings):
        seen[warning.code] += 1
        if seen[warning.code] <= _WARNINGS_PER_CODE:
            kept.append(warning)
    more = {code: count - _WARNINGS_PER_CODE for code, count in seen.items() if count > _WARNINGS_PER_CODE}
    return kept + [ModelWarning(code, f"and {count} more of this kind") for code, count in more.items()]
