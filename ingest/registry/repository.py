"""A registry's storage, its store and its models: what all of the registry's jobs work on."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import msgspec

from ingest.errors import Code, IngestError
from ingest.registry.format import format1, journal, lineage
from ingest.registry.format.history import History
from ingest.registry.format.history_writer import WritableHistory
from ingest.registry.format.survey import histories
from ingest.storage.base import Storage
from ingest.storage.files import MARKER
from ingest.storage.leases import Lease
from ingest.tensor_store.arrays import Store, WritableStore

FORMAT = 2
_RECALL_SECONDS = 30


class _Marker(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


_MARKER_TEXT = msgspec.json.encode(_Marker(FORMAT))


class Repository:
    """Reads one registry: its format, the names of its models, and through `store` its tensors."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.storage = store.storage
        self.journal = journal.Reader(store.storage)
        self._checked = -float("inf")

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
        if not self.journal.snapshot().extents():
            return IngestError(Code.NOT_A_REGISTRY, problem)
        problem = f"{self.storage.url}/{MARKER} is missing or damaged"
        return IngestError(Code.DAMAGED, f'{problem}: write it anew, with the text {{"format": {FORMAT}}}')

    def history(self, name: str) -> History:
        return History(self.storage, name, self.journal.extent)

    def histories(self, pattern: str | None = None) -> list[History]:
        """The models whose names match the shell-style `pattern`, by name, lost ones too."""
        return histories(self.storage, self.journal, pattern)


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
        if version is None:
            self.storage.put(MARKER, _MARKER_TEXT)
        elif version != FORMAT:
            self._upgrade_format()
        self._is_created, self._checked = True, time.monotonic()
        return None

    def _upgrade_format(self) -> None:
        if lost := self.lost_models():
            raise lost
        self.storage.put(MARKER, _MARKER_TEXT)
        listings = ((history.name, history.listing()) for history in self.histories())
        extents = {
            name: journal.Extent(max(found.numbers, default=0), found.has_labels) for name, found in listings
        }
        journal.note(self.storage, extents)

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
