"""One job's share of a version: its weights go to the store on threads while the phases run."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import msgspec

from ingest.errors import Code, IngestError, naming
from ingest.ingestion.cutting import CutFile, Cutter, Digest, range_key
from ingest.ingestion.reuse import Encoded, encoded_ir
from ingest.ir import DType, Graph, MemoryData, TensorData
from ingest.ir.watching import actual
from ingest.options import NO_POLICY, Options, Policy
from ingest.phases.subgraphs import Helpers
from ingest.registry import policy as rules
from ingest.registry.documents import digest_of
from ingest.registry.identity import ir_digest
from ingest.registry.manifest import File, PartManifest, own_path, path_in_bundle
from ingest.registry.publishing import latest_if_sound
from ingest.registry.recipe import OWN_LOCATION, Recipe
from ingest.registry.registry import Registry
from ingest.store.batch import Batch
from ingest.wire.external import DataFiles
from ingest.wire.model import ScannedModel, read_model
from ingest.wire.sources import FileSource, Source
from ingest.wire.stamp import Stamp
from ingest.wire.tensors import RangeData, SourceData

_LARGEST_DOCUMENT = 1 << 19  # a larger one is a blob, so that a version's own object stays small
_WORTH_A_THREAD = 1 << 20


class Staged(msgspec.Struct):
    """What a job has put in the store under its lease, and what the version must say of it."""

    parts: dict[str, PartManifest] = {}
    irs: dict[str, str] = {}
    """The `ir_digest` of each part."""
    files: list[File] = []
    tensors: set[str] = set()
    holds: list[str] = []
    documents: list[bytes] = []
    blobs: dict[str, str] = {}
    packs: list[str] = []
    source_bytes: int = 0
    new_bytes: int = 0
    stamps: dict[str, Stamp] = {}
    refusals: list[str] = []
    """The policy's reasons. If there are any, nothing was stored, and `parts` name no tensors."""


def stage(
    registry: Registry,
    name: str,
    options: Options,
    *,
    job: str,
    models: Mapping[str, Source | Graph],
    files: Mapping[str, Source] = {},
    compress: bool = False,
    helpers: Helpers | None = None,
    on_phase: Callable[[str], None] | None = None,
    on_bytes: Callable[[int, int], None] | None = None,
    data_files: Callable[[str, Source], DataFiles | None] = lambda path, source: None,
    policy: Policy = NO_POLICY,
    bundle_bytes: int = 0,
) -> Staged:
    """Store these `models` with their data files, and other `files`, all by their paths in a bundle.

    A lone model has the empty path. The caller holds the lease of `job` until the version is published.
    `bundle_bytes` is the size of the whole of which this is a share.
    """
    registry.check()
    history = registry.catalog.history(name)

    def loose() -> set[str]:
        """What the latest version has in arrays of their own stays there, and is healed there."""
        return set(latest.holds) if (latest := latest_if_sound(history)) else set()

    progress, refusals = _Progress(on_bytes), list[str]()
    batch = Batch(registry.catalog.store, job, compress=compress, loose=loose, on_read=progress.advance)
    with _Stager(batch, progress).running() as stager:
        scanned = {}
        for path, model in models.items():
            with naming(path):
                scanned[path] = (
                    model
                    if isinstance(model, Graph)
                    else stager.scan(path, model, options, data_files(path, model))
                )
        stager.take_others(files)
        for path, found in scanned.items():
            if isinstance(found, ScannedModel):
                refusals += rules.of_part(path, rules.source_reasons(policy, found.skeleton))
            del found
        if not (refusals or any(rules.size_reasons(policy, max(progress.total, bundle_bytes)))):
            stager.begin_cutting()
        for path in models:
            with naming(path):
                found = scanned.pop(path)
                if isinstance(found, Graph):
                    stager.add_graph(path, found)
                else:
                    stager.add_model(path, found, encoded_ir(found, options, helpers, on_phase))
                del found
        parts = stager.sketches()
        for path, part in parts.items():
            if isinstance(models[path], Graph):
                opset = part.opsets.get("", 0)
                refusals += rules.of_part(path, rules.operator_reasons(policy, opset, part.operators))
            refusals += rules.of_part(path, rules.opaque_reasons(policy, part))
        refusals += rules.size_reasons(policy, max(progress.total, bundle_bytes))
        if policy.keep_signature and (latest := latest_if_sound(history)):
            refusals += rules.signature_reasons(latest.manifest, parts, are_all=OWN_LOCATION in parts)
        if refusals:
            stager.check_sources()
            return Staged(parts=parts, refusals=refusals)
        staged = stager.finish()
    progress.advance(2 * progress.total)
    return staged


class _Stager:
    """The state of one call of `stage`: its files, the graphs made so far, and their cutting."""

    def __init__(self, batch: Batch, progress: _Progress) -> None:
        self._batch = batch
        self._progress = progress
        self._threads = ThreadPoolExecutor(2, "cut")
        self._sources: list[Source] = []
        self._files: dict[str, Source] = {}
        """Each file once, by its location in the recipe."""
        self._locations: dict[int, str] = {}
        """By the identity of a source: parts that share a file each have one of their own for it."""
        self._tensors: dict[str, list[SourceData]] = defaultdict(list)
        self._with_graphs: set[str] = set()
        self._cutting: Future[dict[str, CutFile]] = Future()
        self._encoded: dict[str, Encoded] = {}
        self._data_files: dict[str, list[str]] = {}
        self._staged = Staged()

    @contextmanager
    def running(self) -> Iterator[_Stager]:
        """A source that changes under its readers can cause any error, so that is reported instead."""
        try:
            with self._batch, self._threads:
                try:
                    yield self
                finally:
                    self._batch.abandon()
        except Exception:
            self.check_sources()
            raise

    def check_sources(self) -> None:
        for source in self._sources:
            source.check_unchanged()

    def _take(self, location: str, file: Source) -> None:
        self._sources.append(file)
        self._files.setdefault(location, file)
        self._locations[id(file)] = location

    def scan(self, path: str, source: Source, options: Options, files: DataFiles | None) -> ScannedModel:
        self._take(path, source)
        self._with_graphs.add(path)
        model = read_model(source, options, files)
        for location, file in sorted(model.data_files.items()):
            self._take(_beside(path, location), file)
        for data in model.tensors:
            self._tensors[self._locations[id(data.source)]].append(data)
        return model

    def take_others(self, others: Mapping[str, Source]) -> None:
        for path, file in others.items():
            self._take(path, file)
        self._progress.total = sum(file.size for file in self._files.values())

    def begin_cutting(self) -> None:
        if self._progress.total < _WORTH_A_THREAD:
            self._cutting.set_result(self._cut())
        else:
            self._cutting = self._threads.submit(self._cut)

    def _cut(self) -> dict[str, CutFile]:
        cutter = Cutter(self._batch, self._threads)
        return {
            location: cutter.cut(file, self._tensors[location], has_graph=location in self._with_graphs)
            for location, file in self._files.items()
        }

    def add_graph(self, path: str, graph: Graph) -> None:
        encoded = self._encoded[path] = Encoded.of(graph)
        tensors = encoded.document.tensors.values()
        self._sources += {data.source for data in tensors if isinstance(data, SourceData)}
        self._progress.total += len(encoded.document.bound(lambda data: data.key))
        self._progress.total += sum(data.nbytes for data in tensors)

    def add_model(self, path: str, model: ScannedModel, encoded: Encoded) -> None:
        self._encoded[path] = encoded
        self._data_files[path] = sorted({_beside(path, location) for location in model.data_files})

    def sketches(self) -> dict[str, PartManifest]:
        return {path: encoded.sketch.part for path, encoded in self._encoded.items()}

    def finish(self) -> Staged:
        cut, staged = self._cutting.result(), self._staged
        digests = {
            path: {key: self._digest(_own(data, weights), cut) for key, data in document.tensors.items()}
            for path, (_, document, weights) in self._encoded.items()
        }
        self._batch.close_pack()
        own = own_path(cut)
        for path, (sketch, document, weights) in self._encoded.items():
            stored = {key: digest() for key, digest in digests[path].items()}
            staged.tensors.update(stored.values())
            text = document.bound(written := partial(_written, stored, weights))
            staged.irs[path or own] = ir_digest(text)
            staged.parts[path or own] = sketch.described(
                self._keep(text), self._data_files.get(path, []), stored.__getitem__, written
            )
        if cut:
            recipe = Recipe([file.recipe(location) for location, file in cut.items()])
            staged.tensors.update(part.array for file in recipe.files for part in file.segments if part.array)
            digest = self._keep(msgspec.json.encode(recipe))
            staged.files = [
                File(location or own, file.size, file.digest, digest) for location, file in cut.items()
            ]
        if self._batch.packs:
            staged.packs = [self._keep(msgspec.json.encode(self._batch.packs))]
        staged.holds = self._batch.secure()
        self.check_sources()  # else the version might be of no one state of its files
        staged.new_bytes = self._batch.commit()
        staged.source_bytes = self._progress.total
        staged.stamps = {str(file.path): file.stamp for file in self._sources if isinstance(file, FileSource)}
        return staged

    def _digest(self, data: TensorData, cut: dict[str, CutFile]) -> Digest:
        if isinstance(data, RangeData) and (location := self._locations.get(id(data.source))) is not None:
            known, key = cut[location].tensors, range_key(data)
            return known.get(key) or known.setdefault(key, self._batch.add(data))
        return self._batch.add(data)

    def _keep(self, document: bytes) -> str:
        digest = digest_of(document)
        if len(document) <= _LARGEST_DOCUMENT:
            self._staged.documents.append(document)
        else:
            self._staged.blobs[digest] = self._batch.add(
                MemoryData(DType.UINT8, (len(document),), document)
            )()
        return digest


def _own(data: TensorData, weights: Sequence[TensorData]) -> TensorData:
    """The model's tensor for one of its graph's. One that came back from another process is a copy."""
    return weights[data.index] if weights and isinstance(data, SourceData) else actual(data, weights)


def _written(stored: Mapping[str, str], weights: Sequence[TensorData], data: TensorData) -> str | bytes:
    """The digest of a tensor that is `stored`, by key, and else its bytes."""
    return stored.get(data.key) or actual(data, weights).tobytes()


def _beside(path: str, location: str) -> str:
    """Where a data file of the model at `path` stands in the recipe."""
    if path == OWN_LOCATION:
        return location
    if (joined := path_in_bundle(path, location)) is None:
        raise IngestError(Code.DATA_OUTSIDE, f"the data file {location!r} lies outside the bundle")
    return joined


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
