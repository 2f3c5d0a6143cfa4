"""Reads a caller's samples, and gives each to the graphs that it fits."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence

from ingest.check.inputs import Feed, checked_feed, read_feed
from ingest.derivation import Sample
from ingest.errors import IngestError, naming
from ingest.ir import Graph


def feeds_by_part(
    samples: Sequence[Sample], graphs: Mapping[str, Graph], new_names: Mapping[str, str], dropped: set[str]
) -> dict[str, list[tuple[str, Feed]]]:
    """For each graph, by its path, the samples that fit it, with their labels. Each must fit some graph.

    Samples for the parent will do: its inputs may have got `new_names`, or have been `dropped` by a cut.
    """
    feeds: dict[str, list[tuple[str, Feed]]] = {path: [] for path in graphs}
    for sample in samples:
        given, misfits = read_feed(io.BytesIO(sample.npz), sample.label), []
        for path, graph in graphs.items():
            names = {value.name for value in graph.inputs}
            feed = given
            if not given.keys() <= names:
                feed = {
                    new_names.get(name, name): array for name, array in given.items() if name not in dropped
                }
            try:
                with naming(sample.label), naming(path):
                    feeds[path].append((sample.label, checked_feed(graph.inputs, feed)))
            except IngestError as error:
                misfits.append((len(names ^ feed.keys()), error))
        if len(misfits) == len(graphs):
            raise min(misfits, key=lambda misfit: misfit[0])[1]
    return feeds
