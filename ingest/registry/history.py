"""The folder of one model: its versions, and their aliases and tags."""

import random
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

import msgspec

from ingest.errors import Code, IngestError, tolerating
from ingest.registry import journal
from ingest.registry.documents import sealed
from ingest.registry.first_format import VersionFolder
from ingest.registry.labels import Labels
from ingest.registry.manifest import Manifest, local_user
from ingest.registry.names import escaped
from ingest.registry.records import (
    Act,
    CutShort,
    Record,
    Tombstone,
    VersionDraft,
    decode_head,
    encode_tombstone,
)
from ingest.storage.base import Storage

MODELS = "models"
_LABELS = "labels.json"
_HEAD_BYTES = 1 << 16


class Listing(NamedTuple):
    """What a model's folder has."""

    numbers: list[int]
    """The numbers of all versions, removed ones too, in order."""
    has_labels: bool


@lru_cache(4)  # a client tends to ask for one tensor of a version after the other
def _long_head(storage: Storage, key: str, start: bytes) -> Record | Tombstone:
    return decode_head(storage.get(key) or b"")


class History:
    """Reads and changes the versions and the labels of one model. Making one touches nothing."""

    def __init__(self, storage: Storage, name: str, folder: str | None = None) -> None:
        self.storage = storage
        self.name = name
        self._folder = folder or escaped(name)
        self.labels_key = self.key(_LABELS)

    @property
    def is_named(self) -> bool:
        """False for a folder whose name is not that of any model that is known."""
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
            elif (head := (old := VersionFolder(self.storage, key)).record()) is None:
                return old.tombstone(self.name, number)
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

    def latest(self, numbers: list[int] | None = None) -> Record | None:
        return next(
            filter(None, map(self.record, reversed(self.numbers() if numbers is None else numbers))), None
        )

    def draft(self, number: int) -> VersionDraft:
        """A version with its small documents, which are not checked against their digests."""
        try:
            if (content := self.storage.get(self.key(number))) is not None:
                return VersionDraft.decode(content)
            if record := self.record(number):
                return VersionFolder(self.storage, self.key(number)).draft(record)
        except ValueError as error:
            if self.is_live(number):
                raise self.damaged(number, str(error)) from None
        raise self.removed(number)

    def heal(self, number: int, draft: VersionDraft) -> None:
        """Put a sound draft of a version in its place, unless the version has been removed."""
        content, found = draft.encode(), self.storage.get_tagged(key := self.key(number))
        if found and found[0] != content and self.is_live(number):
            self.storage.put_if_unchanged(key, content, found[1])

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
            return Labels() if text is None else Labels.decode(text)
        except ValueError as error:
            message = f"{self.labels_key} is damaged ({error}): restore it, or delete it and set them again"
            raise IngestError(Code.DAMAGED, f"the aliases and tags of {self.name}: {message}") from None

    def relabel(self, change: Callable[[Labels], None]) -> Labels:
        """`change` is called again whenever another writer came first."""
        pause, tried = 0.005, list[msgspec.Raw]()
        while True:
            text, tag = self.storage.get_tagged(self.labels_key) or (None, None)
            known = len((labels := self.decode_labels(text)).history)
            if tried and tried[-1] in labels.history:  # its answer was lost, and others have written since
                return labels
            change(labels)
            tried = labels.history[known:]
            if sealed(labels) == text or self.replace_labels(labels, tag):
                return labels
            time.sleep(random.uniform(0, pause := min(2 * pause, 0.5)))

    def replace_labels(self, labels: Labels, tag: object) -> bool:
        """False if the labels are no longer those with this tag."""
        if is_replaced := self.storage.put_if_unchanged(self.labels_key, sealed(labels), tag):
            journal.note(self.storage, {self.name: journal.Extent(has_labels=True)})
        return is_replaced

    def check_labelled(self, number: int, labels: Labels) -> None:
        """Raise unless a label may be put on this version. A removal changes the labels first."""
        if not self.is_live(number):
            raise self.removed(number)
        if number in labels.removing:
            problem = f"{self.name}@{number} is being removed: if that was interrupted, remove it again"
            raise IngestError(Code.UNKNOWN_MODEL, problem)

    def remove(self, numbers: Iterable[int], *, force: bool, actor: str | None) -> None:
        gone = set(numbers)
        aliases: list[str] = []

        def change(labels: Labels) -> None:
            aliases[:] = [alias for alias, number in labels.aliases.items() if number in gone]
            if aliases and not force:
                holder = f"{self.name}@{labels.aliases[aliases[0]]} has the alias {aliases[0]}"
                raise IngestError(Code.ALIASED, f"{holder}: move or delete the alias, or force the removal")
            for alias in aliases:
                labels.delete_alias(alias, actor)
            labels.tags = {number: tags for number, tags in labels.tags.items() if number not in gone}
            labels.removing = sorted({*filter(self.is_live, labels.removing), *gone})

        try:
            self.relabel(change)
        except IngestError as error:  # a removal is what makes room
            if error.code is not Code.DISK_FULL or aliases:
                raise
        removed = Act(datetime.now(UTC), actor or local_user())
        for number in sorted(gone):
            self.bury(number, self._tombstone_of(number, removed))
        journal.note(self.storage, {self.name: journal.Extent(max(gone, default=0))})

    def _tombstone_of(self, number: int, removed: Act) -> Tombstone:
        try:
            head = self.head(number)
        except IngestError:
            head = None
        if not isinstance(head, Record):
            return head or Tombstone(self.name, number, removed=removed)
        origin = head.manifest.provenance
        return Tombstone(self.name, number, head.manifest.digest, Act(origin.time, origin.actor), removed)

    def bury(self, number: int, tombstone: Tombstone) -> None:
        """Put a tombstone in a version's place, whatever is there."""
        key = self.key(number)
        if self.storage.names(key) or (self.storage.path and (self.storage.path / key).is_dir()):
            VersionFolder(self.storage, key).bury(tombstone)
        else:
            self.storage.put(key, encode_tombstone(tombstone))
