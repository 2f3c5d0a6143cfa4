"""What has been read from a registry's objects, in a SQLite file on this machine."""

import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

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
_PASSING = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL)


class Slot(NamedTuple):
    """The place of a value. Each key has one value of a kind, which holds only for one tag."""

    key: str
    tag: str | None
    """With None, nothing is kept."""


class Cache:
    """Keeps values by kind, key and tag. It may forget any, but never gives a wrong one or raises.

    A value has a checksum that covers its slot and this release, so damage reads as a miss. No value depends
    on another, so processes may write in any order.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.turns = defaultdict[str, threading.Lock](threading.Lock)
        """By kind, so that threads do not work out the same values side by side."""

    def recall(self, kind: str, slots: Sequence[Slot]) -> list[bytes | None]:
        stored: dict[str, object] = {}
        with suppress(_Unusable), self._opened() as database:
            for start in range(0, len(slots), _KEYS_AT_ONCE):
                keys = [slot.key for slot in slots[start : start + _KEYS_AT_ONCE]]
                query = (
                    f"SELECT key, value FROM known WHERE kind = ? AND key IN ({','.join('?' * len(keys))})"
                )
                stored.update(database.execute(query, [kind, *keys]))
        return [_checked(kind, slot, stored.get(slot.key)) for slot in slots]

    def keep(self, values: Sequence[tuple[str, Slot, bytes]]) -> None:
        """Each comes after its kind and its slot."""
        rows = [
            (kind, slot.key, _checksum(kind, slot, value) + value) for kind, slot, value in values if slot.tag
        ]
        if rows:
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
            if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _PASSING:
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
