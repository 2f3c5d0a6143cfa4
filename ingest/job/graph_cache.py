"""Runs the phases, unless this process has just done so for the same graph with other weights.

Checkpoints and fine-tunes differ only in their weights. A graph is reused if the rest of the file is equal
byte for byte, and the new weights give every answer that the phases had from the old ones.
Small constants that inference can see count as part of the file. Nothing is reused while a user's operators
or passes are in force, or if subgraphs were offered to other workers.
"""

import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ingest import phases
from ingest.ir import MemoryData, TensorData
from ingest.ir.encode import Document, encode
from ingest.ir.watching import Watch, WatchedData
from ingest.job.manifests import Sketch, sketch_of
from ingest.ops import catalog
from ingest.options import Options
from ingest.phases.passes import user_passes
from ingest.phases.steps import PHASES
from ingest.processes.host import Host
from ingest.progress import PhaseBegun
from ingest.wire.model import ScannedModel, lift_small_weights
from ingest.wire.operators import source_operators
from ingest.wire.values import ValueReader

_MOST_GRAPHS = 16
_MOST_BYTES = 4 << 20  # of all kept graphs, as the files have them: in memory they take a few times that
_NODE_BYTES = 100  # counted for each node at least, since inlining makes more than the file has


class Encoded(NamedTuple):
    """A graph as the registry takes it."""

    sketch: Sketch
    document: Document
    weights: Sequence[TensorData] = ()
    """The model's own tensors, which those in the other two stand for by index."""


class _Known(NamedTuple):
    options: Options
    watch: Watch
    encoded: Encoded
    nbytes: int


_known: dict[Hashable, _Known] = {}
"""From the least to the most recently used."""
_lock = threading.Lock()


def encoded_ir(model: ScannedModel, options: Options, host: Host) -> Encoded:
    """The model's IR. This uses up its skeleton."""

    def on_phase(phase: str) -> None:
        host.report(PhaseBegun(phase))

    def built(weights: Sequence[TensorData]) -> Encoded:
        operators = source_operators(model.skeleton)
        graph = phases.run(model, options, host if host.is_worker else None, on_phase)
        document = encode(graph)  # first, since the sketch opens the subgraphs that are encoded already
        return Encoded(sketch_of(graph, operators), document, weights)

    has_user_code = catalog.registered() or user_passes(options)  # which may read anything
    if model.skeleton_bytes > _MOST_BYTES or has_user_code:
        return built(model.tensors)
    weights = [*model.tensors, *lift_small_weights(model)]
    key = model.skeleton.SerializeToString(), *[(data.dtype, data.shape) for data in model.tensors]
    if (known := _known.get(key)) and known.options == options and known.watch.holds_for(weights):
        _remember(key, known)
        for phase in PHASES:  # listeners hear the same of every model
            on_phase(phase)
        return known.encoded._replace(weights=weights)

    watch = Watch(weights)
    keys = [*(data.key for data in model.tensors), *map(str, range(len(model.tensors), len(weights)))]
    watched = [WatchedData(watch, index, keys[index], data.shape) for index, data in enumerate(weights)]
    model.values = ValueReader(watched, options.limits)
    encoded = built(weights)
    own = {data.base for data in _tensors_of(encoded, watch) if not isinstance(data, WatchedData)}
    if watch.is_complete and all(isinstance(data, MemoryData) for data in own):  # others read weights later
        graph_bytes = max(model.skeleton_bytes, encoded.sketch.part.nodes * _NODE_BYTES)
        if (nbytes := graph_bytes + sum(data.nbytes for data in own)) <= _MOST_BYTES:
            watch.weights = ()
            _remember(key, _Known(options, watch, encoded._replace(weights=()), nbytes))
    return encoded


def _tensors_of(encoded: Encoded, watch: Watch) -> Iterator[TensorData]:
    yield from encoded.document.tensors.values()
    for _, tensors in watch.answers:
        yield from tensors


def _remember(key: Hashable, known: _Known) -> None:
    with _lock:
        is_new = _known.pop(key, None) is not known
        _known[key] = known
        while is_new and (
            len(_known) > _MOST_GRAPHS or sum(each.nbytes for each in _known.values()) > _MOST_BYTES
        ):
            del _known[next(iter(_known))]
