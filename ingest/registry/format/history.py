"""The folder of one model: its versions, and their aliases and tags."""

import shlex
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import NamedTuple

from ingest.errors import Code, IngestError, tolerating
from ingest.registry.format import format1, lineage
from ingest.registry.format.documents import unsealed
from ingest.registry.format.journal import Extent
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

LABELS = "labels.json"
_HEAD_BYTES = 1 << 16
_MOST_LOST = 1000  # of one model: a number that is further off may be a stray file's, such as a date


class Removed(IngestError):
    """A version was removed while it was in use. The ref that named it may name another by now."""


class Listing(NamedTuple):
    """What a model has, or should have."""

    numbers: list[int]
    """The numbers of all versions, removed ones too, in order."""
    has_labels: bool

    @classmethod
    def of(cls, names: Collection[str]) -> "Listing":
        """From the names in a model's folder."""
        numbers = [int(name) for name in names if name.isascii() and name.isdigit() and name[0] != "0"]
        return cls(sorted(numbers), LABELS in names)


@lru_cache(4)  # a client tends to ask for one tensor of a version after the other
def _long_head(storage: ObjectReader, key: str, start: bytes) -> Record | Tombstone:
    return decode_head(storage.get(key) or b"")


class History:
    """Reads the versions and the labels of one model. Making one touches nothing.

    What the model is known to have had, and has no longer, is lost. Reading it raises `damaged`.
    `journaled` tells what the journal knows of a model.
    """

    def __init__(
        self, storage: ObjectReader, name: str, journaled: Callable[[str], Extent], folder: str | None = None
    ) -> None:
        self.storage = storage
        self.name = name
        self._read_journal = journaled
        self.folder = folder or escaped(name)
        self._journaled: Extent | None = None  # no `cached_property`: a list would pay for it at each model

    @property
    def is_named(self) -> bool:
        """False if the folder's name is hashed or stray, and the model's real name could not be found."""
        return escaped(self.name) == self.folder

    @property
    def journaled(self) -> Extent:
        """Use it before reading what it is held against, so that it never runs ahead of that."""
        if self._journaled is None:
            self._journaled = self._read_journal(self.name)
        return self._journaled

    @property
    def labels_key(self) -> str:
        return self.key(LABELS)

    def key(self, number: int | str) -> str:
        return f"{MODELS}/{self.folder}/{number}"

    def in_folder(self) -> Listing:
        """What the model's folder has now, and so nothing that is lost."""
        return Listing.of(self.storage.names(f"{MODELS}/{self.folder}"))

    def listing(self, in_folder: Listing | None = None) -> Listing:
        """What the model should have: all that is `in_folder`, and all that is lost."""
        journaled, (present, has_labels) = self.journaled, in_folder or self.in_folder()
        if present and len(present) == present[-1] == journaled.highest:  # the usual case: none is lost
            return Listing(present, has_labels or journaled.has_labels)
        reach = len(present) + _MOST_LOST
        if journaled.highest:
            present = [number for number in present if number <= journaled.highest + reach]
            last = max([journaled.highest, *present[-1:]])
        else:  # as in format 1, where only the labels can tell of a lost latest version
            last = self.last_number(Listing(present, has_labels))
        numbers = sorted({*present, *range(1, min(last, reach)), last} - {0})
        return Listing(numbers, has_labels or journaled.has_labels)

    def numbers(self) -> list[int]:
        return self.listing().numbers

    def last_number(self, listing: Listing) -> int:
        """The last number that was given out, by `listing` or by a label."""
        labelled = self.labels_if_sound().versions() if listing.has_labels else ()
        return max([*listing.numbers[-1:], *labelled], default=0)

    def head(self, number: int) -> Record | Tombstone | None:
        """None if this number has not been given out."""
        if (head := self._stored_head(number)) or not 0 < number <= self.last_number(self.listing()):
            return head
        if head := self._stored_head(number):  # it was published just now
            return head
        aliases = self.labels_if_sound().aliases_of(number)
        raise self._broken(number, "is missing" + "".join(f", and so is {self.name}@{a}" for a in aliases))

    def head_or_damage(self, number: int) -> Record | Tombstone | IngestError | None:
        """`head`, but the error of a damaged or lost version is returned and not raised."""
        try:
            return self.head(number)
        except IngestError as error:
            if error.code is not Code.DAMAGED:
                raise
            return error

    def _stored_head(self, number: int) -> Record | Tombstone | None:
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
        if (escaped(owner.name), owner.version) != (self.folder, number):
            raise self.damaged(number, f"it belongs to {owner.name}@{owner.version}")
        return head

    def record(self, number: int) -> Record | None:
        """None if there is no such version, or it has been removed."""
        return head if isinstance(head := self.head(number), Record) else None

    def manifest(self, number: int) -> Manifest | None:
        return record.manifest if (record := self.record(number)) else None

    def is_live(self, number: int) -> bool:
        """Whether the version was published and not removed. It may be damaged or lost."""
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
        """A damaged or lost version counts as none, so that a sound one can follow it."""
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
        return self._broken(number, f"is damaged, since {problem}")

    def _broken(self, number: int, state: str) -> IngestError:
        ref = f"{self.name}@{number}"
        return self._with_remedies(f"{ref} ({self.key(number)}) {state}", f"rm --force {shlex.quote(ref)}")

    def _broken_labels(self, state: str) -> IngestError:
        problem = f"the aliases and tags of {self.name} ({self.labels_key}) {state}"
        return self._with_remedies(problem, f"rm --labels {shlex.quote(self.name)}")

    def dangling(self, alias: str, number: int) -> IngestError:
        """The error for an alias of a removed version, as after older labels were restored."""
        problem = f"the alias {self.name}@{alias} points at the removed {self.name}@{number}"
        return IngestError(Code.DAMAGED, f"{problem}: move or delete it")

    def removed(self, number: int) -> IngestError:
        return Removed(Code.UNKNOWN_MODEL, f"{self.name}@{number} has been removed")

    def labels(self) -> Labels:
        return self._current_labels(self.journaled, self.storage.get(self.labels_key))

    def labels_if_sound(self) -> Labels:
        with tolerating(Code.DAMAGED):
            return self.labels()
        return Labels()

    def _current_labels(self, journaled: Extent, text: bytes | None) -> Labels:
        """The labels in `text`, unless the journal has seen newer ones."""
        if text is None and journaled.has_labels:
            raise self._broken_labels("are missing")
        if (labels := self.decode_labels(text)).revision < journaled.revision:
            raise self._broken_labels("are an old copy, which lacks later changes")
        return labels

    def decode_labels(self, text: bytes | None) -> Labels:
        try:
            return Labels() if text is None else format1.decode_labels(text) or unsealed(text, Labels)
        except ValueError as error:
            raise self._broken_labels(f"are damaged ({error})") from None

    def _with_remedies(self, problem: str, accepting: str) -> IngestError:
        """To accept a loss in a mirror would make it diverge from its source."""
        if lineage.read(self.storage).is_mirror:
            first = "this is a mirror, so run `restore --from SOURCE` once that is sound. If it is gone,"
        else:
            first = "run `restore --from BACKUP`, or"
        return IngestError(Code.DAMAGED, f"{problem}: {first} accept the loss with `{accepting}`")
