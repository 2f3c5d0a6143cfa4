"""Durable writes, and what their failures mean to a user."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ingest.errors import Code, IngestError, unreadable
from ingest.storage.parallel import shared_pool

MARKER = "registry.json"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SYNC_THREADS = 16


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Report the system's errors as a failure to write in `folder`, with the path at fault."""
    try:
        yield
    except OSError as error:
        code = Code.DISK_FULL if error.errno in NO_ROOM else Code.UNWRITABLE
        path = error.filename2 or error.filename
        where = f" ({path})" if code is Code.UNWRITABLE and path and str(path) != str(folder) else ""
        raise IngestError(code, f"cannot write to {folder}: {error.strerror}{where}") from error


def read_file(path: str | Path, start: int = 0, length: int | None = None) -> bytes | None:
    """None if there is no such file."""
    try:
        with open(path, "rb", buffering=0) as file:
            if start:
                file.seek(start)
            return file.read() if length is None else file.read(length)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except OSError as error:
        raise unreadable(path, error) from error


def entries(folder: str | Path) -> list[str]:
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
    except OSError as error:  # some file systems cannot sync a folder, and need not
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not os.path.isdir(path):
            raise
    finally:
        os.close(descriptor)


def sync(paths: Iterable[str | Path]) -> None:
    """Make files and folders durable, all at once: a disk serves many such requests in the time of one."""
    paths = list(paths)
    first, *others = [paths[start::_SYNC_THREADS] for start in range(min(len(paths), _SYNC_THREADS) or 1)]
    waiting = shared_pool("sync", _SYNC_THREADS, os.getpid()).map(_sync_each, others)
    _sync_each(first)
    list(waiting)


def _sync_each(paths: list[str | Path]) -> None:
    for path in paths:
        _sync(path)


def replace_file(path: Path, content: bytes, temporary: Path) -> None:
    """Give `path` this content, whole and durably, by way of the file `temporary`."""
    try:
        temporary.write_bytes(content)
        _sync(temporary)
        os.replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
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


class Owner:
    """Gives what root makes in a registry to its owner, who could otherwise not change it again."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def adopt(self, *paths: str | Path) -> None:
        """As root, chown `paths` to the registry folder's owner, or if that is root, to its marker's."""
        for sign in (self._root, f"{self._root}/{MARKER}") if os.geteuid() == 0 else ():
            with suppress(PermissionError, FileNotFoundError):  # NFS may squash root
                if (status := os.stat(sign)).st_uid != 0:
                    for path in paths:
                        os.lchown(path, status.st_uid, status.st_gid)
                    return

    def make_folder(self, path: Path) -> list[Path]:
        """Make a folder and its parents if need be. Returns the folders whose entries this changed."""
        try:
            os.mkdir(path)
        except FileExistsError:
            return []
        except FileNotFoundError:
            return [*self.make_folder(path.parent), *self.make_folder(path)]
        if path.is_relative_to(self._root):
            self.adopt(path)
        return [path.parent]

    def write(self, path: str | Path, chunks: Iterable[bytes | memoryview]) -> None:
        with open(path, "xb") as file:
            self.adopt(path)
            file.writelines(chunks)
