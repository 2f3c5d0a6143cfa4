"""Durable writes, and what their failures mean to a user."""

import errno
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ingest.errors import Code, IngestError, unreadable

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SYNC_THREADS = 16


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Report the system's errors as a failure to write in `folder`."""
    try:
        yield
    except OSError as error:
        code = Code.DISK_FULL if error.errno in _NO_ROOM else Code.UNWRITABLE
        raise IngestError(code, f"cannot write to {folder}: {error.strerror}") from error


def read_file(path: Path) -> bytes | None:
    """None if there is no such file."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(path, error) from error


def entries(folder: Path) -> list[str]:
    """The names in a folder. Folders are made on first use, so a missing one is empty."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise unreadable(folder, error) from error


def unique_name() -> str:
    return os.urandom(12).hex()


def _sync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@cache
def _sync_threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since a fork has none of its parent's threads."""
    return ThreadPoolExecutor(_SYNC_THREADS, "sync")


def sync(paths: Iterable[str | Path]) -> None:
    """Make files and folders durable, all at once: a disk serves many such requests in the time of one."""
    paths = list(paths)
    first, *others = [paths[start::_SYNC_THREADS] for start in range(min(len(paths), _SYNC_THREADS) or 1)]
    waiting = _sync_threads(os.getpid()).map(_sync_each, others)
    _sync_each(first)
    list(waiting)


def _sync_each(paths: list[str | Path]) -> None:
    for path in paths:
        _sync(path)


def replace_file(path: Path, content: bytes, draft: Path) -> None:
    """Give `path` this content, whole and durably, by way of the file `draft`."""
    try:
        draft.write_bytes(content)
        _sync(draft)
        os.replace(draft, path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    _sync(path.parent)


def rename_if_absent(folder: Path, target: Path) -> bool:
    """Move a folder into place, unless something other than an empty folder is there."""
    try:
        os.rename(folder, target)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            return False
        raise
    return True


def size_of(path: str | Path) -> int:
    """The bytes in a file, or in all files under a folder. What cannot be seen counts as nothing."""
    try:
        if not os.path.isdir(path):
            return os.lstat(path).st_size
        with os.scandir(path) as found:
            return sum(size_of(entry.path) if entry.is_dir() else entry.stat().st_size for entry in found)
    except OSError:
        return 0
