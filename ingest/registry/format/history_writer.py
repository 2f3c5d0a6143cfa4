"""Changes what a model has already: its labels, and its versions by healing or removing them."""

import random
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

import msgspec

from ingest.cancellation import all_or_nothing, pause
from ingest.errors import Code, IngestError, tolerating
from ingest.registry.format import format1, journal
from ingest.registry.format.documents import sealed
from ingest.registry.format.history import History
from ingest.registry.format.labels import Force, Labels, NewLabels, after_publishing
from ingest.registry.format.manifest import local_user
from ingest.registry.format.records import Act, Record, Tombstone, VersionObject, encode_tombstone
from ingest.storage.base import Storage


class WritableHistory(History):
    """A history that can be changed. New versions come only from `commit`."""

    storage: Storage

    def heal(self, sound: VersionObject) -> bool:
        """Put a sound copy of a version in its place. False if that is empty, or holds anything else."""
        manifest, content = sound.record.manifest, sound.encode()
        key = self.key(manifest.version)

        def is_its_place() -> bool:
            with tolerating(Code.DAMAGED):
                return (own := self.manifest(manifest.version)) is not None and own.digest == manifest.digest
            return True

        while (found := self.storage.get_tagged(key)) and is_its_place():
            if found[0] == content or self.storage.put_if_unchanged(key, content, found[1]):
                return True
        if is_old := format1.is_folder_of(self.storage, key, manifest) and is_its_place():
            format1.heal(self.storage, key, sound)
        return is_old

    def relabel(self, change: Callable[[Labels], None]) -> Labels:
        """Apply `change` to the labels by compare-and-swap. After a conflict it is applied again."""
        longest, tried = 0.005, list[msgspec.Raw]()
        while True:
            journaled, (text, tag) = self.journaled, self.storage.get_tagged(self.labels_key) or (None, None)
            known = len((labels := self._current_labels(journaled, text)).history)
            if tried and tried[-1] in labels.history:  # its answer was lost, and others have written since
                return labels
            change(labels)
            tried = labels.history[known:]
            if sealed(labels) == text or self.replace_labels(labels, tag):
                return labels
            pause(random.uniform(0, longest := min(2 * longest, 0.5)))

    def replace_labels(self, labels: Labels, tag: object) -> bool:
        """False if the labels are no longer those with this tag."""
        with all_or_nothing():
            if is_replaced := self.storage.put_if_unchanged(self.labels_key, sealed(labels), tag):
                journal.note(self.storage, {self.name: journal.Extent(0, True, labels.revision)})
        return is_replaced

    def mend_labels(self, mended: Callable[[Labels], Labels]) -> bool:
        """Replace damaged, lost or old labels. `mended` gets what is left. False if they are sound."""
        while True:
            journaled, (text, tag) = self.journaled, self.storage.get_tagged(self.labels_key) or (None, None)
            left = Labels()
            with tolerating(Code.DAMAGED):
                left = self.decode_labels(text)
                self._current_labels(journaled, text)
                return False
            if self.replace_labels(mended(left), tag):
                return True

    def accept_loss_of_labels(self) -> bool:
        """Make what is left of the labels the current ones. False if nothing is lost."""
        return self.mend_labels(
            lambda left: msgspec.structs.replace(left, offset=self.journaled.revision + 1)
        )

    def label(self, number: int, change: Callable[[Labels], None]) -> Labels:
        """`relabel`, for a change that puts labels on a version. A removal changes the labels first."""

        def checked_change(labels: Labels) -> None:
            if not self.is_live(number):
                raise self.removed(number)
            if number in labels.removing:
                problem = f"{self.name}@{number} is being removed: if that was interrupted, remove it again"
                raise IngestError(Code.UNKNOWN_MODEL, problem)
            change(labels)

        return self.relabel(checked_change)

    def add_labels(self, number: int, new: NewLabels, admit: Callable[[Labels], None]) -> None:
        """Label a version that was just added, unless `admit` raises for the labels as they are.

        It is one write, so whoever sees an alias finds the tags.
        """

        def change(labels: Labels) -> None:
            admit(labels)
            labels.set_tags(number, {**new.tags}, new.actor)
            for alias in new.aliases:
                labels.set_alias(alias, number, new.actor)

        if new:
            with after_publishing(f"{self.name}@{number}"):
                self.label(number, change)

    @all_or_nothing()  # or the versions could be left without their labels
    def remove(self, numbers: Iterable[int], *, force: Force, actor: str | None) -> None:
        gone = set(numbers)
        aliases: list[str] = []

        def change(labels: Labels) -> None:
            aliases[:] = [alias for alias, number in labels.aliases.items() if number in gone]
            if force is not True and (kept := [alias for alias in aliases if alias not in (force or ())]):
                holder = f"{self.name}@{labels.aliases[kept[0]]} has the alias {kept[0]}"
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
        if not format1.bury(self.storage, self.key(number), tombstone):
            self.storage.put(self.key(number), encode_tombstone(tombstone))
