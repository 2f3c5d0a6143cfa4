"""A symbolic link, and the folders that it switches between. All of it blocks.

Beside LINK lies `.LINK.versions`, with an entry for each export. An entry holds the folder, which has LINK's
own name since Triton's layout depends on it, and a record. The record is written last, so an entry without
one is what a killed process left. Beside the entries are a lock, and a link to the previous entry.
"""

import fcntl
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
from blake3 import blake3

from ingest import Code, IngestError
from ingest.buffers import STREAM_BYTES
from ingest.cancellation import checkpoint, holding, with_checkpoints
from ingest.net.urls import check_local
from ingest.storage.files import replace_file, sync, unique_name, writing
from ingest.storage.folder_leases import locked

_LOCK, _PREVIOUS = "lock", "previous"


class _Record(msgspec.Struct):
    key: str
    """Equal for two exports of one version with the same flags."""
    files: dict[str, str]
    """The BLAKE3 hash of each, by its path in the folder."""


class Link:
    """The link at `path`. Only one process at a time can hold it."""

    def __init__(self, path: str) -> None:
        check_local(path, "a link")
        self.path = Path(path).absolute()
        if not path or self.path.name == ".." or (os.path.lexists(self.path) and not self.path.is_symlink()):
            problem = f"{path!r} cannot be made a symbolic link: name a path that is free, or that is a link"
            raise IngestError(Code.INVALID_OPTION, problem)
        self._store = self.path.with_name(f".{self.path.name}.versions")
        self._lock = ExitStack()
        self._turn = threading.Lock()  # a cancelled switch may not have ended when the next one starts

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            self._take_lock()
            yield

    def _take_lock(self) -> None:
        with writing(self._store):
            self._store.mkdir(parents=True, exist_ok=True)
            try:
                operation, flags = fcntl.LOCK_EX | fcntl.LOCK_NB, os.O_RDWR | os.O_CREAT
                self._lock.enter_context(locked(self._store / _LOCK, operation, flags))
            except BlockingIOError:
                raise IngestError(Code.NAME_CONFLICT, f"another process is keeping {self.path}") from None

    def switch(self, label: str, key: str, export: Callable[[Path], None]) -> bool:
        """Have the link on the folder with this `key`. False if it was there already.

        Unless such a folder is there and unchanged, `export` makes it, in an entry named after `label`.
        """
        with holding(self._turn), writing(self._store):
            if not (self._store / _LOCK).exists():  # somebody has cleaned up
                self._take_lock()
            records = {entry: record for entry in self._entries() if (record := self._record_of(entry))}
            self._delete_all_but({*records})
            current = self._current()
            same = [entry for entry, record in records.items() if record.key == key]
            same.sort(key=lambda entry: entry != current)
            intact = (entry for entry in same if self._is_intact(entry, records[entry]))
            entry = next(intact, None) or self._new_entry(label, key, export)
            checkpoint()
            if entry != current:
                if current and current not in same:  # else it was changed, and stays only for its readers
                    self._point(self._store / _PREVIOUS, Path(current.name))
                os.utime(self._folder(entry))  # a server may reload only what is newer
                self._point(self.path, self._folder(entry).relative_to(self.path.parent))
            self._delete_all_but({self._store / (self._store / _PREVIOUS).resolve().name, current})
            return entry != current

    def _entries(self) -> list[Path]:
        return [path for path in self._store.iterdir() if path.name not in (_LOCK, _PREVIOUS)]

    def _folder(self, entry: Path) -> Path:
        return entry / self.path.name

    def _record_file(self, entry: Path) -> Path:
        return entry / f"{self.path.name}.json"

    def _current(self) -> Path | None:
        """None too if the link leads to somebody else's folder, which is never touched."""
        entry = Path(os.path.realpath(self.path)).parent
        return self._store / entry.name if entry.parent == self._store.resolve() else None

    def _record_of(self, entry: Path) -> _Record | None:
        with suppress(OSError, ValueError):
            return msgspec.json.decode(self._record_file(entry).read_bytes(), type=_Record)
        return None

    def _is_intact(self, entry: Path, record: _Record) -> bool:
        """Whether the recorded files are unchanged. One that a reader has added does not count."""
        with suppress(OSError):
            return all(_digest(self._folder(entry) / path) == known for path, known in record.files.items())
        return False

    def _new_entry(self, label: str, key: str, export: Callable[[Path], None]) -> Path:
        entry = self._store / f"{label}-{unique_name()}"
        try:
            (folder := self._folder(entry)).mkdir(parents=True)
            export(folder)
            files = {
                str(path.relative_to(folder)): _digest(path) for path in folder.rglob("*") if path.is_file()
            }
            replace_file(
                self._record_file(entry), msgspec.json.encode(_Record(key, files)), entry / unique_name()
            )
            sync([self._store])
        except BaseException:
            shutil.rmtree(entry, ignore_errors=True)
            raise
        return entry

    def _point(self, link: Path, target: Path) -> None:
        """The target is relative, so that it holds wherever a container mounts the volume."""
        (temporary := self._store / unique_name()).symlink_to(target)
        os.replace(temporary, link)
        sync([link.parent])

    def _delete_all_but(self, kept: set[Path | None]) -> None:
        """The entry that the link is on stays too. What cannot be deleted waits for the next switch."""
        for entry in set(self._entries()) - kept - {self._current()}:
            with suppress(OSError):
                if entry.is_symlink():
                    entry.unlink()
                else:
                    self._record_file(entry).unlink(missing_ok=True)
                    shutil.rmtree(entry)


def _digest(path: Path) -> str:
    hasher = blake3()
    with open(path, "rb", buffering=0) as file:
        for chunk in with_checkpoints(iter(partial(file.read, STREAM_BYTES), b"")):
            hasher.update(chunk)
    return hasher.hexdigest()
