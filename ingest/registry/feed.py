"""The changes of a registry, by any writer, that one reader has yet to get. All of it blocks.

The reader's cursor is kept in the registry. The journal tells at once which models have changed, but may lack
an entry, so now and then a listing of all models is held against the cursor.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from ingest.errors import Code, IngestError
from ingest.logs import log
from ingest.registry.format import journal
from ingest.registry.format.documents import digest_of, sealed, unsealed
from ingest.registry.format.history import History
from ingest.registry.format.labels import Labels
from ingest.registry.format.names import MODELS, escaped
from ingest.registry.log import LogEntry, log_of
from ingest.registry.repository import WritableRepository

_FEEDS = "feeds"
_SWEEP_SECONDS = 300
_WORTH_A_SWEEP = 64


class Cursor(msgspec.Struct, omit_defaults=True):
    """How far the reader has got with one model."""

    sizes: dict[int, int] = {}
    """The bytes of each version's object. A tombstone is smaller, so a listing shows a removal."""
    labels_size: int = 0
    last_event: str = ""
    """The digest of the last change of the labels."""


class _Cursors(msgspec.Struct):
    models: dict[str, Cursor] = {}


class Feed:
    """The changes of a registry that one reader has yet to get.

    All processes that name the same `reader` share its cursor, and take turns.
    """

    def __init__(self, repository: WritableRepository, reader: str) -> None:
        self._repository, self._storage = repository, repository.storage
        self._key = f"{_FEEDS}/{digest_of(reader.encode())[:32]}"
        self._cursors = _Cursors()
        self._is_saved = True
        self._lease = ""
        self._journal: set[str] = set()
        self._swept = -float("inf")

    def subscribe(self) -> None:
        """A new reader starts from now."""
        if self._storage.get(self._key, 0, 1) is None:
            listed = self._listing(MODELS)

            def now(history: History) -> tuple[str, Cursor]:
                cursor = listed[escaped(history.name)]
                if cursor.labels_size:
                    cursor.last_event = _last_event(self._labels(history)[0])
                return history.name, cursor

            cursors = _Cursors(dict(self._storage.map(now, self._repository.histories())))
            self._storage.put_if_absent(self._key, sealed(cursors))

    @contextmanager
    def turn(self) -> Iterator[bool]:
        """Gives False while another process has the turn, which ends with its lease."""
        with self._storage.leases.turn(self._key) as lease:
            if lease is None:
                yield False
                return
            self._lease, self._journal, self._swept = lease.id, set(), -float("inf")
            self._load()
            try:
                yield True
            finally:
                with suppress(IngestError):  # then some changes are given again
                    self.save()

    def check_turn(self) -> None:
        """Raise if the turn was lost, since another process may then have given later changes already."""
        self._storage.leases.check(self._lease)

    def _load(self) -> None:
        self.subscribe()
        try:
            self._cursors = unsealed(self._storage.get(self._key) or b"", _Cursors)
        except ValueError:
            log.warning(f"{self._key} is damaged, so all changes of the registry are given again")
            self._cursors = _Cursors()

    def changed(self) -> list[str]:
        """The models that may have news which no earlier call in this turn has told of."""
        keys = {entry.key for entry in self._storage.walk(journal.JOURNAL)}
        is_due = time.monotonic() - self._swept > _SWEEP_SECONDS
        names = None if is_due else journal.read_entries(self._storage, sorted(keys - self._journal))
        self._journal = keys
        if names is not None and len(names) < _WORTH_A_SWEEP:
            return list(names)
        self._swept, listed = time.monotonic(), self._listing(MODELS)

        def differs(name: str) -> bool:
            now, then = listed[escaped(name)], self._cursors.models.get(name, Cursor())
            return now.labels_size != then.labels_size or not now.sizes.items() <= then.sizes.items()

        return [history.name for history in self._repository.histories() if differs(history.name)]

    def news(self, name: str) -> tuple[list[LogEntry], Cursor]:
        """What is new of a model, and the cursor to `advance` to once the reader has it."""
        history, then = self._repository.history(name), self._cursors.models.get(name, Cursor())
        labels, labels_size = self._labels(history)  # first, so that each version that they name is listed
        sizes = self._listing(f"{MODELS}/{escaped(name)}")[escaped(name)].sizes
        digests = [digest_of(bytes(event)) for event in labels.history]
        start = digests.index(then.last_event) + 1 if then.last_event in digests else 0

        def pass_over(number: int, error: IngestError) -> None:
            log.warning(error.message)
            del sizes[number]

        numbers = sorted(number for number, size in sizes.items() if then.sizes.get(number) != size)
        entries = log_of(history, numbers, labels.events()[start:], pass_over)
        return (
            [entry for entry in entries if entry.action != "publish" or entry.version not in then.sizes],
            Cursor(then.sizes | sizes, labels_size, _last_event(labels) or then.last_event),
        )

    def advance(self, name: str, cursor: Cursor) -> None:
        if self._cursors.models.get(name) != cursor:
            self._cursors.models[name], self._is_saved = cursor, False

    def save(self) -> None:
        if not self._is_saved:
            self._storage.put(self._key, sealed(self._cursors))
            self._is_saved = True

    def _labels(self, history: History) -> tuple[Labels, int]:
        text = self._storage.get(history.labels_key)
        try:
            return history.decode_labels(text), len(text or b"")
        except IngestError as error:
            if error.code is not Code.DAMAGED:
                raise
            log.warning(error.message)
            return Labels(), 0

    def _listing(self, folder: str) -> dict[str, Cursor]:
        """The bytes of the labels and of each version, by the model's folder."""
        cursors: dict[str, Cursor] = defaultdict(Cursor)
        for key, size in self._storage.walk(folder):
            _, model, child, *_ = *key.split("/"), ""
            if child == "labels.json":
                cursors[model].labels_size = size
            elif child.isascii() and child.isdigit():
                cursors[model].sizes[int(child)] = cursors[model].sizes.get(int(child), 0) + size
        return cursors


def _last_event(labels: Labels) -> str:
    return digest_of(bytes(labels.history[-1])) if labels.history else ""
