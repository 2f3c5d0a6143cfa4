"""Stores one worker's share of a source: its weights go to the store on threads while the phases run."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import msgspec

from ingest.errors import naming
from ingest.ir import DType, MemoryData, TensorData
from ingest.ir.watching import actual
from ingest.job.cutter import CutFile, Cutter, range_key
from ingest.job.files import SourceOpener, path_of_data
from ingest.job.graph_cache import Encoded, encoded_ir
from ingest.job.job import Job
from ingest.processes.host import Host
from ingest.progress import REPORT_SECONDS, BytesDone
from ingest.registry import policy as rules
from ingest.registry.facts import Facts
from ingest.registry.format.documents import digest_of
from ingest.registry.format.identity import ir_digest
from ingest.registry.format.manifest import File, PartManifest, own_path
from ingest.registry.format.recipe import FileRecipe, Recipe
from ingest.storage.parallel import Threads
from ingest.tensor_store.arrays import ETags
from ingest.tensor_store.tensor_writer import PendingDigest, TensorWriter
from ingest.wire.files import LocalFile, SourceFile
from ingest.wire.model import ScannedModel, read_model
from ingest.wire.tensors import RangeData, SourceData

_LARGEST_DOCUMENT = 1 << 19  # a larger one is a blob, so that a version's own object stays small
_WORTH_A_THREAD = 1 << 20


class Share(NamedTuple):
    """The files of a source that one worker stores, by path. Most sources are one share."""

    parts: tuple[str, ...]
    """Each comes with the data files that it names."""
    others: tuple[str, ...]
    number: int = 0
    version_bytes: int | None = None
    """The size of all shares together, if there are several."""


class StoredShare(msgspec.Struct):
    """What a share has put in the store, and what the version must say of it."""

    parts: dict[str, PartManifest] = {}
    facts: list[Facts] = []
    ir_digests: dict[str, str] = {}
    files: list[File] = []
    tensors: set[str] = set()
    holds: list[str] = []
    array_etags: dict[str, ETags] = {}
    documents: list[bytes] = []
    blobs: dict[str, str] = {}
    packs: list[str] = []
    source_bytes: int = 0
    new_bytes: int = 0
    local_files: list[LocalFile] = []
    refusals: list[str] = []
    """The policy's reasons against it. With any, nothing was stored, and only `parts` is filled in."""


def store_share(job: Job, lease: str, share: Share, host: Host) -> StoredShare:
    """Scan the share's files, store their weights, build their IRs, and claim it all under `lease`."""
    repository, policy = job.registry.backend.writable_repository("ingesting"), job.policy
    history = repository.history(job.name)

    def latest_arrays() -> set[str]:
        """The latest version's arrays. A small tensor among them is not packed, so damage to it is healed."""
        return (
            set(latest.holds) if (latest := history.latest_if_sound(history.in_folder().numbers)) else set()
        )

    progress = _Progress(host, share)
    writer = TensorWriter(
        repository.store, lease, compress=job.compress, never_packed=latest_arrays, on_read=progress.advance
    )
    subject = host.working_on(" or ".join(share.parts)) if job.source.is_bundle else nullcontext()
    with subject, _ShareBuilder(job, writer, host).running() as builder:
        scanned = {path: builder.scan(path) for path in share.parts}
        progress.total = size = builder.take_others(share.others)
        refusals, too_large = list[str](), [*rules.size_reasons(policy, share.version_bytes or size)]
        for path in share.parts:
            refusals += rules.of_part(path, rules.source_reasons(policy, scanned[path].skeleton))
        if not (refusals or too_large):
            builder.begin_storing(size)
        parts = {path: builder.build_ir(path, scanned.pop(path)) for path in share.parts}
        for path, part in parts.items():
            refusals += rules.of_part(path, rules.opaque_reasons(policy, part))
        refusals += too_large
        refusals += rules.signature_reasons(
            policy, history, job.labels.aliases, parts, are_all=not job.source.is_bundle
        )
        if refusals:
            builder.check_unchanged()
            return StoredShare(parts=parts, refusals=refusals)
        stored = builder.finish()
    stored.source_bytes = size
    progress.finish()
    return stored


class _ShareBuilder:
    """The state of one call of `store_share`: its files, the IRs built so far, and the storing of weights."""

    def __init__(self, job: Job, writer: TensorWriter, host: Host) -> None:
        self._options = job.options
        self._opener = SourceOpener(job.source, job.options.data_roots, mapped=host.is_worker)
        self._writer = writer
        self._host = host
        self._threads = Threads(2, "cut")
        self._opened: list[SourceFile] = []
        self._files: dict[str, SourceFile] = {}
        """Each file once, by its path in the source."""
        self._paths: dict[int, str] = {}
        """By the identity of an open file: a part may open a data file that is among the others too."""
        self._tensors: dict[str, list[SourceData]] = defaultdict(list)
        self._data_files: dict[str, list[str]] = {}
        """The paths of each part's data files."""
        self._cutting: Future[dict[str, CutFile]] = Future()
        self._uncut: dict[Hashable, PendingDigest] = {}
        """The ranges that are no segments of their files, as when they overlap. Each is read once."""
        self._encoded: dict[str, Encoded] = {}
        self._stored = StoredShare()

    @contextmanager
    def running(self) -> Iterator[_ShareBuilder]:
        """A file that changes under its readers can cause any error, so that change is reported instead."""
        try:
            with self._writer, self._threads:
                try:
                    yield self
                finally:
                    self._writer.abandon()
        except Exception:
            self.check_unchanged()
            raise

    def check_unchanged(self) -> None:
        for file in self._opened:
            file.check_unchanged()

    def _take(self, path: str, file: SourceFile) -> SourceFile:
        if path not in self._files:
            file.check_intact()  # damage must not be published as a new source
            self._files[path] = file
        if id(file) not in self._paths:
            self._opened.append(file)
        self._paths[id(file)] = path
        return file

    def scan(self, part: str) -> ScannedModel:
        file = self._opener.open(part)
        with naming(part):
            model = read_model(self._take(part, file), self._options, self._opener.data_files(part))
            paths = {location: path_of_data(part, location) for location in sorted(model.data_files)}
            for location, path in paths.items():
                self._take(path, model.data_files[location])
        self._data_files[part] = sorted({*paths.values()})
        for data in model.tensors:
            self._tensors[self._paths[id(data.source)]].append(data)
        return model

    def take_others(self, paths: Sequence[str]) -> int:
        """Returns the size of all files that the share has."""
        for path in paths:
            self._take(path, self._opener.open(path))
        return sum(file.size for file in self._files.values())

    def begin_storing(self, size: int) -> None:
        if size < _WORTH_A_THREAD:
            self._cutting.set_result(self._cut())
        else:
            self._cutting = self._threads.submit(self._cut)

    def _cut(self) -> dict[str, CutFile]:
        cutter = Cutter(self._writer, self._threads)
        return {
            path: cutter.cut(file, self._tensors[path], has_graph=path in self._data_files)
            for path, file in self._files.items()
        }

    def build_ir(self, part: str, model: ScannedModel) -> PartManifest:
        """Run the phases. The result describes the part, but does not yet name its stored tensors."""
        with naming(part):
            self._encoded[part] = encoded_ir(model, self._options, self._host)
        return self._encoded[part].sketch.part

    def finish(self) -> StoredShare:
        """Wait for the weights, write the documents that name them, and have all arrays enter the store."""
        cut, stored = self._cutting.result(), self._stored
        pending = {
            part: {
                key: self._digest(_scanned_tensor(data, weights), cut)
                for key, data in document.tensors.items()
            }
            for part, (_, document, weights) in self._encoded.items()
        }
        self._writer.close_pack()
        own = own_path(cut)
        for part, (sketch, document, weights) in self._encoded.items():
            digests = {key: digest() for key, digest in pending[part].items()}
            stored.tensors.update(digests.values())
            text = document.bound(written := partial(_written, digests, weights))
            stored.ir_digests[part or own] = ir_digest(text)
            stored.facts.append(facts := sketch.facts(part, digests, written))
            stored.parts[part or own] = sketch.described(
                self._store_document(text), self._data_files[part], digests, facts
            )
        recipe = Recipe([FileRecipe(path, file.size, file.segments) for path, file in cut.items()])
        stored.tensors.update(each.array for file in recipe.files for each in file.segments if each.array)
        recipe_digest = self._store_document(msgspec.json.encode(recipe))
        stored.files = [
            File(path or own, file.size, file.digest, recipe_digest) for path, file in cut.items()
        ]
        if self._writer.packs:
            stored.packs = [self._store_document(msgspec.json.encode(self._writer.packs))]
        stored.holds = self._writer.claim()
        stored.array_etags = self._writer.etags()
        self.check_unchanged()  # or the version could mix old and new bytes
        stored.new_bytes = self._writer.enter()
        stored.local_files = [file for file in self._opened if isinstance(file, LocalFile)]
        return stored

    def _digest(self, data: TensorData, cut: dict[str, CutFile]) -> PendingDigest:
        if isinstance(data, RangeData) and (path := self._paths.get(id(data.source))) is not None:
            if known := cut[path].tensors.get(range_key(data)):
                return lambda: known
            key = path, range_key(data)
            return self._uncut.get(key) or self._uncut.setdefault(key, self._writer.add(data))
        return self._writer.add(data)

    def _store_document(self, document: bytes) -> str:
        """Put a document in the version's object or, if it is large, in the store. Returns its digest."""
        digest = digest_of(document)
        if len(document) <= _LARGEST_DOCUMENT:
            self._stored.documents.append(document)
        else:
            blob = MemoryData(DType.UINT8, (len(document),), document)
            self._stored.blobs[digest] = self._writer.add(blob)()
        return digest


def _scanned_tensor(data: TensorData, weights: Sequence[TensorData]) -> TensorData:
    """The scanned model's tensor that `data` stands for. A cached or unpickled graph has stand-ins."""
    return weights[data.index] if weights and isinstance(data, SourceData) else actual(data, weights)


def _written(digests: Mapping[str, str], weights: Sequence[TensorData], data: TensorData) -> str | bytes:
    """What the IR's JSON has for a tensor: its digest if it is stored, and else its bytes."""
    return digests.get(data.key) or actual(data, weights).tobytes()


class _Progress:
    """Reports how many bytes of a share are stored. The writer counts each twice: hashed and written."""

    def __init__(self, host: Host, share: Share) -> None:
        self.total = 0
        self._host, self._share = host, share
        self._counted = 0
        self._next_report = 0.0
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        with self._lock:
            self._counted += count
            if (now := time.monotonic()) >= self._next_report:
                self._next_report = now + REPORT_SECONDS
                self._report(min(self._counted // 2, self.total))

    def finish(self) -> None:
        self._report(self.total)

    def _report(self, done: int) -> None:
        self._host.report(BytesDone(done, self._share.version_bytes or self.total, self._share.number))
