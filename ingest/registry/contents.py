"""What one version holds: its documents, checked, and its tensors, wherever they lie."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from ingest.errors import Code, IngestError
from ingest.registry.format.documents import digest_of
from ingest.registry.format.history import History
from ingest.registry.format.records import Record, VersionObject
from ingest.storage.parallel import cached_property
from ingest.tensor_store.arrays import Store

if TYPE_CHECKING:
    from ingest.ir import DType
    from ingest.tensor_store.packs import Member, Pack
    from ingest.tensor_store.stored_data import StoredData


class Contents:
    """The documents and the tensors of one version. Nothing is read until it is needed."""

    def __init__(
        self, store: Store, history: History, record: Record, unpublished: VersionObject | None = None
    ) -> None:
        """The documents of a draft come from `unpublished`, since they are not in the registry yet."""
        self.store = store
        self.history = history
        self.record = record
        self._unpublished = unpublished
        # The tensors of a removed version may have been collected, which is no damage.
        self._on_damage = None if unpublished else partial(history.check_live, record.manifest.version)

    @cached_property
    def _small_documents(self) -> dict[str, bytes]:
        return (self._unpublished or self.history.read(self.record.manifest.version)).by_digest()

    def document(self, digest: str) -> bytes:
        number = self.record.manifest.version
        if (blob := self.record.blobs.get(digest)) is None:
            content = self._small_documents.get(digest)
        else:
            from ingest.tensor_store.stored_data import StoredData

            content = StoredData.open(self.store, blob, self._on_damage).tobytes()
        if content is None or (blob and digest_of(content) != digest):
            raise self.history.damaged(number, "its graph or its recipe is missing or changed")
        return content

    def problem(self) -> IngestError | None:
        """What is wrong with the documents in the version's own object, if anything."""
        try:
            for digest in (
                set(self.record.documents()) - self.record.blobs.keys() - self._small_documents.keys()
            ):
                self.document(digest)
        except IngestError as error:
            if error.code not in (Code.DAMAGED, Code.UNREADABLE, Code.UNKNOWN_MODEL):
                raise
            return error
        return None

    def packs(self) -> list[Pack]:
        from ingest.tensor_store.packs import Pack

        lists = (msgspec.json.decode(self.document(digest), type=list[Pack]) for digest in self.record.packs)
        return [pack for listed in lists for pack in listed]

    @cached_property
    def _packed(self) -> dict[str, tuple[StoredData, Member]]:
        from ingest.ir import DType
        from ingest.tensor_store.stored_data import StoredData

        found = {}
        for pack in self.packs():
            array = StoredData(self.store, pack.array, DType.UINT8, (pack.nbytes,), self._on_damage)
            found.update({member.digest: (array, member) for member in pack.members})
        return found

    def tensor(
        self, digest: str, dtype: DType | None = None, shape: tuple[int, ...] | None = None
    ) -> StoredData:
        """A stored tensor, by default with the dtype and shape under which it was stored."""
        from ingest.tensor_store.packs import PackedData
        from ingest.tensor_store.stored_data import StoredData

        if place := self._packed.get(digest):
            return PackedData(*place, shape)
        if dtype is None or shape is None:
            return StoredData.open(self.store, digest, self._on_damage)
        return StoredData(self.store, digest, dtype, shape, self._on_damage)

    @contextmanager
    def fetching(self, tensors: Iterable[str], *, pinned: bool = False) -> Iterator[None]:
        """The block reads the tensors with these digests, so a remote store may fetch their arrays ahead."""
        arrays = (place[0].address if (place := self._packed.get(each)) else each for each in tensors)
        try:
            with self.store.fetching(arrays, pinned=pinned):
                yield
        except IngestError as error:
            if error.code is Code.DAMAGED and self._on_damage:
                self._on_damage()
            raise
