"""Reads a caller's samples, and gives each to the graphs that it fits."""

from __future__ import annotations

import io
from collections.abc import Sequence

from ingest.check.inputs import Feed, checked_feed, read_feed
from ingest.check.runner import RuntimeRefusal
from ingest.derivation import Sample
from ingest.errors import Code, IngestError, naming
from ingest.ir import Graph
from ingest.variants.meter import runner_of
from ingest.variants.signature import Signatures
from ingest.variants.weight_file import WeightFile


def feeds_by_part(
    samples: Sequence[Sample], signatures: Signatures, file: WeightFile
) -> dict[str, list[tuple[str, Feed]]]:
    """For each graph, by its path, the samples that fit it, with their labels. Each must fit some graph."""
    graphs = signatures.graphs
    feeds: dict[str, list[tuple[str, Feed]]] = {path: [] for path in graphs}
    for sample in samples:
        given, misfits = read_feed(io.BytesIO(sample.npz), sample.label), []
        for path, graph in graphs.items():
            try:
                with naming(sample.label), naming(path):
                    parents = _names(signatures.parents[path])
                    is_for_parent = given.keys() <= parents and not given.keys() <= _names(graph)
                    feed = _from_parent(given, signatures, path, file) if is_for_parent else given
                    feeds[path].append((sample.label, checked_feed(graph.inputs, feed)))
            except IngestError as error:
                misfits.append((len(_names(graph) ^ given.keys()), error))
        if len(misfits) == len(graphs):
            raise min(misfits, key=lambda misfit: misfit[0])[1]
    return feeds


def _names(graph: Graph) -> set[str]:
    return {value.name for value in graph.inputs}


def _from_parent(given: Feed, signatures: Signatures, path: str, file: WeightFile) -> Feed:
    """A feed for the parent as one for the variant. The parent computes the values at which a cut starts."""
    parent, names = signatures.parents[path], signatures.renamed.get(path, {})
    if inner := [name for name in signatures.starts.get(path, ()) if name not in _names(parent)]:
        head = parent.cut(outputs=inner)
        feed = checked_feed(head.inputs, {name: given[name] for name in given.keys() & _names(head)})
        try:
            given = given | runner_of(head, file).outputs(feed)
        except RuntimeRefusal as error:
            raise IngestError(Code.CANNOT_CHECK, f"the parent does not run on it: {error}") from None
    renamed = {
        names.get(name, name): array
        for name, array in given.items()
        if name in names or name not in names.values()
    }
    return {name: renamed[name] for name in renamed.keys() & _names(signatures.graphs[path])}
