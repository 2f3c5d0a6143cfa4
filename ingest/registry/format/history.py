"""The folder of one model: its versions, and their aliases and tags."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from ingest.errors import Code, IngestError, tolerating
from ingest.registry.format import format1
from ingest.registry.format.documents import unsealed
from ingest.registry.format.labels import Labels
from ingest.registry.format.manifest import Manifest
from ingest.registry.format.names import MODELS, escaped
from ingest.registry.format.records import (
    CutShort,
    Record,
    Tombstone,
    VersionObject,
    decode_head,
    encode_tombstone,
)
from ingest.storage.base import ObjectReader

_LABELS = "labels.json"
_HEAD_BYTES = 1 << 16


class Listing(NamedTuple):
    """What a model's folder has."""

    numbers: list[int]
    """The numbers of all versions, removed ones too, in order."""
    has_labels: bool


@lru_cache(4)  # a client tends to ask for one tensor of a version after the other
def _long_head(storage: ObjectReader, key: str, start: bytes) -> Record | Tombstone:
    return decode_head(storage.get(key) or b"")


class History:
    """Reads the versions and the labels of one model. Making one touches nothing."""

    def __init__(self, storage: ObjectReader, name: str, folder: str | None = None) -> None:
        self.storage = storage
        self.name = name
        self._folder = folder or escaped(name)
        self.labels_key = self.key(_LABELS)

    @property
    def is_named(self) -> bool:
        """False if the folder's name is hashed or stray, and the model's real name could not be found."""
        return escaped(self.name) == self._folder

    def key(self, number: int | str) -> str:
        return f"{MODELS}/{self._folder}/{number}"

    def listing(self) -> Listing:
        names = self.storage.names(f"{MODELS}/{self._folder}")
        numbers = (int(name) for name in names if name.isascii() and name.isdigit() and name[0] != "0")
        return Listing(sorted(numbers), _LABELS in names)

    def numbers(self) -> list[int]:
        return self.listing().numbers

    def head(self, number: int) -> Record | Tombstone | None:
        """None if there is no trace of such a version."""
        key = self.key(number)
        head: Record | Tombstone | None
        try:
            if (start := self.storage.get(key, 0, _HEAD_BYTES)) is not None:
                try:
                    head = decode_head(start)
                except CutShort:
                    head = _long_head(self.storage, key, start)
            elif not isinstance(head := format1.read_head(self.storage, key, self.name, number), Record):
                return head
        except ValueError as error:
            raise self.damaged(number, str(error)) from None
        owner = head.manifest if isinstance(head, Record) else head
        if (escaped(owner.name), owner.version) != (self._folder, number):
            raise self.damaged(number, f"it belongs to {owner.name}@{owner.version}")
        return head

    def record(self, number: int) -> Record | None:
        """None if there is no such version, or no longer."""
        return head if isinstance(head := self.head(number), Record) else None

    def manifest(self, number: int) -> Manifest | None:
        return record.manifest if (record := self.record(number)) else None

    def is_live(self, number: int) -> bool:
        """Whether the version exists and is not removed. It may be damaged."""
        with tolerating(Code.DAMAGED):
            return self.record(number) is not None
        return True

    def check_live(self, number: int) -> None:
        if not self.is_live(number):
            raise self.removed(number) from None

    def latest(self, numbers: list[int] | None = None) -> Record | None:
        return next(
            filter(None, map(self.record, reversed(self.numbers() if numbers is None else numbers))), None
        )

    def latest_if_sound(self, numbers: list[int] | None = None) -> Record | None:
        """A damaged version counts as none, so that a sound one can follow it."""
        with tolerating(Code.DAMAGED):
            return self.latest(numbers)
        return None

    def read(self, number: int) -> VersionObject:
        """A version with its small documents, which are not checked against their digests."""
        try:
            if (content := self.storage.get(self.key(number))) is not None:
                return VersionObject.decode(content)
            if record := self.record(number):
                return VersionObject.of(record, format1.read_documents(self.storage, self.key(number)))
        except ValueError as error:
            if self.is_live(number):
                raise self.damaged(number, str(error)) from None
        raise self.removed(number)

    def read_checked(self, number: int) -> VersionObject:
        """A version with exactly the documents that belong in its object, each checked against its digest."""
        found = (content := self.read(number)).by_digest()
        wanted = [digest for digest in content.record.documents() if digest not in content.record.blobs]
        if not found.keys() >= set(wanted):
            raise self.damaged(number, "its graph or its recipe is missing or changed")
        return VersionObject.of(content.record, [found[digest] for digest in wanted])

    def read_bytes(self, number: int) -> bytes:
        """The object of a version or of its tombstone, not unpacked."""
        if (content := self.storage.get(self.key(number))) is not None:
            return content
        return (
            encode_tombstone(head)
            if isinstance(head := self.head(number), Tombstone)
            else self.read(number).encode()
        )

    def damaged(self, number: int, problem: str) -> IngestError:
        return IngestError(Code.DAMAGED, f"{self.name}@{number} ({self.key(number)}) is damaged: {problem}")

    def lost(self, number: int, aliases: Iterable[str] = ()) -> IngestError:
        """The error for a version that was published, and of which there is no trace."""
        refs = ", ".join(f"{self.name}@{which}" for which in (number, *aliases))
        problem = f"{refs} ({self.key(number)}) is missing: restore it, or remove the version"
        return IngestError(Code.DAMAGED, problem)

    def lost_labels(self) -> IngestError:
        remedy = "restore it, or set any of them again"
        problem = f"the aliases and tags of {self.name} ({self.labels_key}) are missing: {remedy}"
        return IngestError(Code.DAMAGED, problem)

    def removed(self, number: int) -> IngestError:
        return IngestError(Code.UNKNOWN_MODEL, f"{self.name}@{number} has been removed")

    def labels(self) -> Labels:
        return self.decode_labels(self.storage.get(self.labels_key))

    def decode_labels(self, text: bytes | None) -> Labels:
        try:
            return Labels() if text is None else format1.decode_labels(text) or unsealed(text, Labels)
        except ValueError as error:
            message = f"{self.labels_key} is damaged ({error}): restore it, or delete it and set them again"
            raise IngestError(Code.DAMAGED, f"the aliases and tags of {self.name}: {message}") from None
