"""A registry's storage, its store and its models: what all of the registry's jobs work on."""

import bisect
import re
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Annotated, NamedTuple

import msgspec

from ingest.errors import Code, IngestError
from ingest.registry.format import format1, journal, lineage
from ingest.registry.format.history import History
from ingest.registry.format.history_writer import WritableHistory
from ingest.registry.format.names import MODELS, check_name, escaped, unescaped
from ingest.registry.format.records import Record
from ingest.storage.base import Storage
from ingest.storage.files import MARKER
from ingest.storage.leases import Lease
from ingest.tensor_store.arrays import Store, WritableStore

FORMAT = 2
_LITERAL = re.compile(r"[^*?\[]*")
_MANY_MODELS = 2000
_RECALL_SECONDS = 30


class _Marker(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


class _Names(NamedTuple):
    stamp: Hashable | None
    time: float
    folders: dict[str, str]
    """The name behind each folder."""
    ordered: list[tuple[str, str]]


class Repository:
    """Reads one registry: its format, the names of its models, and through `store` its tensors."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.storage = store.storage
        self.journal = journal.Reader(store.storage)
        self._checked = -float("inf")
        self._names = _Names(None, -float("inf"), {}, [])

    def check(self) -> None:
        """Raise unless this release can read the registry. An empty folder is one with no models."""
        if self.storage.is_remote and time.monotonic() - self._checked < _RECALL_SECONDS:
            return
        if self._format() is None and not self.storage.is_folder(""):
            raise IngestError(Code.NOT_A_REGISTRY, f"there is no registry at {self.storage.url}")
        self._checked = time.monotonic()

    def _format(self) -> int | None:
        """None for a missing or empty folder. Raises for all else that is no registry of a known format."""
        storage = self.storage
        if (text := storage.get(MARKER)) is None:
            if storage.is_unused():
                return None
            if (text := storage.get(MARKER)) is None:  # unless it was made just now
                raise self._bad_marker(
                    f"{storage.url} is neither a registry nor an empty folder: it has no {MARKER}"
                )
        try:
            version = msgspec.json.decode(text, type=_Marker).format
        except ValueError as error:
            raise self._bad_marker(f"{storage.url}/{MARKER} is invalid: {error}") from None
        if version > FORMAT:
            message = f"{storage.url} has format {version}, and this release reads up to {FORMAT}"
            raise IngestError(Code.NEWER_FORMAT, f"the registry {message}: upgrade onnx-ingest")
        return version

    def _bad_marker(self, problem: str) -> IngestError:
        """Only a registry has a journal, so with one this is damage, and no mistaken path."""
        if not self.journal.snapshot().names():
            return IngestError(Code.NOT_A_REGISTRY, problem)
        problem = f"{self.storage.url}/{MARKER} is missing or damaged"
        return IngestError(Code.DAMAGED, f'{problem}: write it anew, with the text {{"format": {FORMAT}}}')

    def history(self, name: str) -> History:
        return History(self.storage, name, self.journal.extent)

    def histories(self, pattern: str | None = None, after: str = "") -> Iterator[History]:
        """The models whose names match the shell-style `pattern` and sort `after` that one, lost ones too."""
        pattern = "*" if pattern is None else pattern
        start = _LITERAL.findall(pattern)[0]
        if start == pattern:
            with suppress(IngestError):
                check_name(pattern)
                return iter([self.history(pattern)] if pattern > after else [])
            return iter(())
        snapshot = self.journal.snapshot()
        ordered = self._ordered(is_continued=bool(after))
        if lost := snapshot.names().difference(name for name, _ in ordered):
            names = {folder: name for name, folder in ordered} | {escaped(name): name for name in lost}
            ordered = sorted((name, folder) for folder, name in names.items())
        lowest = max(start, f"{after}\0") if after else start
        first = bisect.bisect_left(ordered, (lowest, ""))
        found = takewhile(
            lambda entry: entry[0].startswith(start), map(ordered.__getitem__, range(first, len(ordered)))
        )
        return (
            History(self.storage, name, snapshot.extent, folder)
            for name, folder in found
            if fnmatchcase(name, pattern)
        )

    def _ordered(self, *, is_continued: bool) -> list[tuple[str, str]]:
        """Every name with its folder, sorted. Later pages of a large listing reuse a recent result."""
        known, stamp = self._names, self.storage.stamp(MODELS)
        is_recent = len(known.ordered) > _MANY_MODELS and time.monotonic() - known.time < _RECALL_SECONDS
        if (stamp is not None and stamp == known.stamp) or (is_continued and is_recent):
            return known.ordered
        folders = {
            folder: known.folders.get(folder) or unescaped(folder) or self._long_name(folder)
            for folder in self.storage.names(MODELS)
        }
        ordered = sorted((name or folder, folder) for folder, name in folders.items())
        if not all(folders.values()):  # a long name's first version may be about to appear
            stamp = None
        self._names = _Names(stamp, time.monotonic(), folders, ordered)
        return ordered

    def _long_name(self, folder: str) -> str:
        """The name of a model whose folder name is hashed, read from a version. Empty if none has it."""
        history = History(self.storage, folder, self.journal.extent, folder)
        for number in history.in_folder().numbers:
            with suppress(IngestError):
                head = history.head(number)
                if head and (name := head.manifest.name if isinstance(head, Record) else head.name) != folder:
                    return name
        return ""


class WritableRepository(Repository):
    """The repository of a registry whose objects this process may write."""

    store: WritableStore
    storage: Storage

    def __init__(self, store: WritableStore) -> None:
        super().__init__(store)
        self._is_created = self._has_lineage = False

    def history(self, name: str, snapshot: journal.Snapshot | None = None) -> WritableHistory:
        """With a `snapshot`, it does not read the journal again."""
        return WritableHistory(self.storage, name, (snapshot or self.journal).extent)

    def prepare(self) -> None:
        """Before any write: make the registry, or raise its format, so that older releases keep out."""
        if self._is_created and self.storage.is_remote:
            return self.check()
        version = self._format()
        if not self._is_created:
            self.storage.check_conditions()
        if version != FORMAT:
            if lost := self.lost_models():
                raise lost
            self.storage.put(MARKER, msgspec.json.encode(_Marker(FORMAT)))
            listings = ((history.name, history.listing()) for history in self.histories())
            extents = {
                name: journal.Extent(max(found.numbers, default=0), found.has_labels)
                for name, found in listings
            }
            journal.note(self.storage, extents)
        self._is_created = True
        return None

    def begin_lineage(self) -> None:
        """Call this after a publication. The version is there already, so a failure is ignored."""
        if not self._has_lineage:
            with suppress(IngestError):
                lineage.begin(self.storage)
                self._has_lineage = True

    def lost_models(self) -> IngestError | None:
        """The error for a registry that has lost all its models without a trace in the journal."""
        return format1.lost_models(self.storage, self._format)

    @contextmanager
    def lease(self) -> Iterator[Lease]:
        self.prepare()
        with self.storage.leases.take() as lease:
            yield lease
