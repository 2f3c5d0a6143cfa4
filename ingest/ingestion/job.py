"""One model's way into the registry: its weights go to the store on threads while the phases run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ingest import phases
from ingest.errors import IngestError
from ingest.ingestion.cutting import Cutter, batch_key
from ingest.ingestion.describe import describe, provenance_of
from ingest.ir import Graph, TensorData
from ingest.ir.encode import Document, encode
from ingest.options import Options
from ingest.phases.subgraphs import Helpers
from ingest.registry.history import GRAPH, RECIPE, History
from ingest.registry.manifest import Outcome
from ingest.registry.names import check_name
from ingest.registry.publishing import Pending, publish, write_version
from ingest.registry.registry import Registry
from ingest.registry.staging import claim, clear, job_folder
from ingest.storage.files import writing
from ingest.store.batch import Batch
from ingest.wire.external import DataFiles
from ingest.wire.model import read_model
from ingest.wire.sources import FileSource, Source
from ingest.wire.tensors import SourceData


def prepare_model(
    registry: Registry,
    source: Source | Graph,
    name: str,
    options: Options,
    *,
    origin: str,
    job: str,
    compress: bool = False,
    helpers: Helpers | None = None,
    on_phase: Callable[[str], None] | None = None,
    on_bytes: Callable[[int, int], None] | None = None,
    files: DataFiles | None = None,
    rebuilt_from: int | None = None,
) -> tuple[Outcome, Pending | None]:
    """Store the weights and write the next version of `name`, unless the latest one has its digest.

    The caller holds the `Staging` of `job`. `origin` is recorded as the source, so it must hold no secret.
    A graph is published as it is, with no recipe. `files` finds the data files, if they are not beside it.
    """
    check_name(name)
    registry.check()
    sources: list[Source] = []
    folder, progress = job_folder(registry.path, job), _Progress(on_bytes)
    clear(folder)
    with _blaming(sources), writing(registry.path):
        with Batch(registry.store, folder, compress=compress, on_read=progress.advance) as batch:
            if isinstance(source, Graph):
                graph, document, documents = source, encode(source), {}
                tensors = document.tensors
                sources += {data.source for data in tensors.values() if isinstance(data, SourceData)}
                progress.total = len(document.text) + sum(data.nbytes for data in tensors.values())
                _add_all(batch, tensors.values())
            else:
                sources.append(source)
                model = read_model(source, options, files)
                sources += model.data_files.values()
                progress.total = sum(file.size for file in sources)
                cutter = Cutter(model, batch)
                graph = phases.run(model, options, helpers, on_phase)
                document = encode(graph)
                tensors = _own_tensors(document, model.tensors)
                _add_all(batch, tensors.values())
                documents = {RECIPE: msgspec.json.encode(cutter.recipe())}

            def address_of(data: TensorData) -> str:
                return batch.digest(batch_key(tensors[data.key]))

            documents[GRAPH] = document.bound(address_of)
            draft = describe(
                graph,
                name,
                documents,
                provenance=provenance_of(graph, options, origin, rebuilt_from),
                logical_bytes=progress.total,
                arrays=batch.digests(),
                address_of=address_of,
            )
            new_bytes = _commit(registry, folder, batch, sources)
        manifest, pending = write_version(History.of(registry.path, name), draft, documents, folder)
    progress.advance(2 * progress.total)
    stamps = {str(file.path): file.stamp for file in sources if isinstance(file, FileSource)}
    outcome = Outcome("published" if pending else "unchanged", manifest, progress.total, new_bytes, stamps)
    return outcome, pending


def publish_prepared(registry: Registry, outcome: Outcome, pending: Pending | None) -> Outcome:
    """Publish what `prepare_model` gave, on its own."""
    if pending is None:
        return outcome
    [placed] = publish(registry.path, [pending])
    if isinstance(placed, IngestError):
        raise placed
    manifest = pending.history.manifest(placed.version) or outcome.manifest
    status = "published" if placed.is_new else "unchanged"
    return msgspec.structs.replace(outcome, status=status, manifest=manifest)


def _own_tensors(document: Document, scanned: list[SourceData]) -> dict[str, TensorData]:
    """The document's tensors by key. Those that came back from another process are copies of scanned ones."""
    return {
        key: scanned[data.index] if isinstance(data, SourceData) else data
        for key, data in document.tensors.items()
    }


def _add_all(batch: Batch, tensors: Iterable[TensorData]) -> None:
    for data in tensors:
        batch.add(batch_key(data), data)


def _commit(registry: Registry, folder: Path, batch: Batch, sources: list[Source]) -> int:
    claim(registry.path, folder, batch.digests())
    batch.restage_missing()
    for source in sources:  # else what was written may not be what was hashed
        source.check_unchanged()
    return batch.commit()


@contextmanager
def _blaming(sources: list[Source]) -> Iterator[None]:
    """A source that changes under its readers can cause any error, so that is reported instead."""
    try:
        yield
    except Exception:
        for source in sources:
            source.check_unchanged()
        raise


class _Progress:
    """Turns the batch's reads, two for each byte, into bytes of the source."""

    def __init__(self, report: Callable[[int, int], None] | None) -> None:
        self.total = 0
        self._report = report
        self._read = 0
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        if self._report:
            with self._lock:
                self._read += count
                self._report(min(self._read // 2, self.total), self.total)
