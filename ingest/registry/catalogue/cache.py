"""What has been read from a registry's objects, in a SQLite file on this machine."""

import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from blake3 import blake3

from ingest.version import VERSION

_SETUP = """
PRAGMA synchronous = OFF;
PRAGMA journal_mode = MEMORY;
CREATE TABLE IF NOT EXISTS known (kind TEXT, key TEXT, value BLOB, PRIMARY KEY (kind, key));
"""
_KEYS_AT_ONCE = 500
_CHECKSUM_BYTES = 16
_WAIT_SECONDS = 5
_TRANSIENT = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL)


class Slot(NamedTuple):
    """The place of a value. Each key has one value of a kind, which holds only for one tag."""

    key: str
    tag: str | None
    """With None, nothing is kept."""


class CatalogueCache:
    """Keeps values by kind, key and tag. It may forget any, but never gives a wrong one or raises.

    A value has a checksum that covers its slot and this release, so damage reads as a miss. No value depends
    on another, so processes may write in any order.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.locks = defaultdict[str, threading.Lock](threading.Lock)
        """By kind, so that threads do not work out the same values side by side."""

    def recall(self, kind: str, form: Any, slots: Sequence[Slot]) -> dict[int, Any]:
        """The values that it has, as the type `form`, by the index of their slot."""
        stored: dict[str, object] = {}
        with suppress(_Unusable), self._opened() as database:
            for start in range(0, len(slots), _KEYS_AT_ONCE):
                keys = [slot.key for slot in slots[start : start + _KEYS_AT_ONCE]]
                places = ",".join("?" * len(keys))
                query = f"SELECT key, value FROM known WHERE kind = ? AND key IN ({places})"
                stored.update(database.execute(query, [kind, *keys]))
        texts = {
            index: text
            for index, slot in enumerate(slots)
            if (text := _checked(kind, slot, stored.get(slot.key)))
        }
        try:
            return dict(zip(texts, map(msgspec.json.Decoder(form).decode, texts.values()), strict=True))
        except msgspec.DecodeError:  # another build of this release has written them
            return {}

    def keep(self, values: Iterable[tuple[str, Slot, object]]) -> None:
        """Store each (kind, slot, value)."""
        texts = ((kind, slot, msgspec.json.encode(value)) for kind, slot, value in values if slot.tag)
        if rows := [(kind, slot.key, _checksum(kind, slot, text) + text) for kind, slot, text in texts]:
            with suppress(_Unusable), self._opened() as database, database:
                database.executemany("INSERT OR REPLACE INTO known VALUES (?, ?, ?)", rows)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """Each use connects anew, since anyone may delete the file. A damaged file is deleted here."""
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, _WAIT_SECONDS)) as database:
                database.executescript(_SETUP)
                yield database
        except (OSError, sqlite3.Error, UnicodeError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _TRANSIENT:
                with suppress(OSError):
                    self._path.unlink()
            raise _Unusable from error


class _Unusable(Exception):
    """The file cannot be read or written now."""


def _checksum(kind: str, slot: Slot, value: bytes) -> bytes:
    return blake3(f"{VERSION}\n{kind}\n{slot.key}\n{slot.tag}\n".encode() + value).digest(_CHECKSUM_BYTES)


def _checked(kind: str, slot: Slot, stored: object) -> bytes | None:
    if not isinstance(stored, bytes):
        return None
    value = stored[_CHECKSUM_BYTES:]
    return value if stored.startswith(_checksum(kind, slot, value)) else None
