"""A folder as a storage."""

import errno
import fcntl
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from stat import S_ISDIR

from ingest.cancellation import pause
from ingest.errors import Code, IngestError, unreadable
from ingest.storage.base import Chunks, Put, Storage, StoredObject, TaggedObject
from ingest.storage.files import NO_ROOM, Owner, entries, read_file, sync, unique_name, writing
from ingest.storage.folder_leases import FolderLeases, locked
from ingest.storage.stamps import Stamp

_BLOCK = 4096
_STREAM_BYTES = 4 << 20
_LOCK_SECONDS = 10.0
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
_MADE_BY_THE_SYSTEM = {"lost+found"}


class Folder(Storage):
    """A local folder as a storage, in which each key is the path of a file."""

    is_remote = False

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.url = str(self.path)
        self.owner = Owner(self.path)
        self._leases = FolderLeases(self.path)

    @property
    def leases(self) -> FolderLeases:
        return self._leases

    @property
    def identity(self) -> str:
        return os.path.realpath(self.path)

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        return read_file(f"{self.url}/{key}", start, length)

    def stream(self, key: str) -> Iterator[bytes] | None:
        def chunks() -> Iterator[bytes]:
            try:
                with open(self.path / key, "rb") as file:
                    yield from iter(partial(file.read, _STREAM_BYTES), b"")
            except OSError as error:
                raise unreadable(self.path / key, error) from error

        return None if self.get(key, 0, 0) is None else chunks()

    def get_tagged(self, key: str) -> tuple[bytes, object] | None:
        return None if (content := self.get(key)) is None else (content, content)

    def names(self, folder: str) -> list[str]:
        return [name for name in entries(f"{self.url}/{folder}") if name[0] != "."]

    def walk(self, folder: str) -> Iterator[StoredObject]:
        found = self._leaves(folder, self.names(folder))
        return (StoredObject(key, status.st_size) for key, status in found if status)

    def tagged(self, folder: str) -> list[TaggedObject]:
        return [
            _tagged(key, Stamp.of(status)) if status else TaggedObject(key, 0, "")
            for key, status in self._leaves(folder, self.names(folder))
        ]

    def _leaves(self, folder: str, names: list[str]) -> Iterator[tuple[str, os.stat_result | None]]:
        """Each file at or below these `names`, with its status. An empty folder or a dead link has None."""
        for name in names:
            key = f"{folder}/{name}" if folder else name
            try:
                status = os.stat(f"{self.url}/{key}")
            except FileNotFoundError:
                if os.path.islink(f"{self.url}/{key}"):  # else it has just been deleted
                    yield key, None
                continue
            except OSError as error:
                raise unreadable(self.path / key, error) from error
            if not S_ISDIR(status.st_mode):
                yield key, status
            elif inner := self.names(key):
                yield from self._leaves(key, inner)
            else:
                yield key, None

    def is_folder(self, key: str) -> bool:
        return os.path.isdir(self.path / key)

    def is_unused(self) -> bool:
        return set(self.names("")) <= _MADE_BY_THE_SYSTEM and not os.path.isfile(self.path)

    def put(self, key: str, content: bytes, *, durable: bool = True) -> None:
        with writing(self.path):
            self._replace(self.path / key, content, durable)

    def put_stream(self, key: str, chunks: Chunks, size: int) -> str:
        path = self.path / key
        with writing(self.path):
            changed = self.owner.make_folder(path.parent)
            with self._temporary(path, chunks()) as file:
                os.replace(file, path)
            sync([path.parent, *changed])
            return _tag_of(Stamp.of(os.stat(path)))

    def _replace(self, path: Path, content: bytes, durable: bool = True) -> None:
        try:
            changed = self.owner.make_folder(path.parent)
            with self._temporary(path, [content], durable) as file:
                os.replace(file, path)
        except OSError as error:
            if error.errno not in NO_ROOM or not _overwrite(path, content):
                raise
        else:
            if durable:
                sync([path.parent, *changed])

    @contextmanager
    def _temporary(
        self, path: Path, chunks: Iterable[bytes | memoryview], durable: bool = True
    ) -> Iterator[Path]:
        """A new file to move to `path`. If possible it lies in a lease's folder, which a sweep deletes."""
        with ExitStack() as stack:
            file = path.with_name(f".{unique_name()}")
            if path.parent != self.path:
                with suppress(IngestError):
                    file = stack.enter_context(self.leases.take()).folder / unique_name()
            stack.callback(file.unlink, missing_ok=True)
            self.owner.write(file, chunks)
            if durable:
                sync([file])
            yield file

    def put_if_unchanged(self, key: str, content: bytes, tag: object) -> bool:
        path = self.path / key
        with writing(self.path):
            if tag is None:
                changed = self.owner.make_folder(path.parent)
                with self._temporary(path, [content]) as file:
                    is_placed = _link(file, path)
                sync([path.parent, *changed])
                return is_placed
            try:
                with _exclusively(path) as descriptor:
                    if not os.path.samestat(os.fstat(descriptor), os.stat(path)) or read_file(path) != tag:
                        return False
                    self._replace(path, content)
                    return True
            except FileNotFoundError:
                if path.exists():
                    raise
                return False

    def put_all_if_absent(self, puts: Sequence[Put]) -> list[bool | IngestError]:
        results: dict[int, bool | IngestError] = {}
        written: dict[int, Path] = {}
        changed: set[Path] = set()

        @contextmanager
        def failing_alone(index: int) -> Iterator[None]:
            try:
                with writing(self.path):
                    yield
            except IngestError as error:
                results[index] = error

        with writing(self.path), ExitStack() as cleanup:
            for index, each in enumerate(puts):
                with failing_alone(index):
                    file = self.leases.folder(each.lease) / unique_name()
                    cleanup.callback(file.unlink, missing_ok=True)
                    self.owner.write(file, [each.content])
                    written[index] = file
            sync(written.values())
            for index, file in written.items():
                with failing_alone(index):
                    path = self.path / puts[index].key
                    changed.update(self.owner.make_folder(path.parent))
                    results[index] = _link(file, path)
                    changed.update((path.parent, path.parent.parent))
            sync(changed)
        return [results[index] for index in range(len(puts))]

    def make_durable(self, key: str) -> None:
        with writing(self.path):
            sync([folder := (self.path / key).parent, folder.parent])

    def delete(self, key: str) -> None:
        with writing(self.path), suppress(FileNotFoundError):
            os.unlink(path := self.path / key)
            sync([path.parent])


def _tagged(key: str, stamp: Stamp) -> TaggedObject:
    return TaggedObject(key, stamp.size, _tag_of(stamp), not stamp.is_too_fresh())


def _tag_of(stamp: Stamp) -> str:
    return f"{stamp.inode}-{stamp.size}-{stamp.mtime_ns}-{stamp.ctime_ns}"


def _link(file: Path, path: Path) -> bool:
    """Give a file a name, unless that is taken."""
    try:
        os.link(file, path)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        with locked(path.parent, fcntl.LOCK_EX):
            if os.path.lexists(path):
                return False
            os.rename(file, path)
    return True


@contextmanager
def _exclusively(path: Path) -> Iterator[int]:
    """Lock `path` for one write. Fails after `_LOCK_SECONDS`, since the holder must then be stuck."""
    flags = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY  # NFS wants the first
    deadline = time.monotonic() + _LOCK_SECONDS
    with ExitStack() as held:
        while True:
            try:
                descriptor = held.enter_context(locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB, flags))
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    problem = f"another process has held {path} for {_LOCK_SECONDS:g} s: is it stopped?"
                    raise IngestError(Code.UNAVAILABLE, problem) from None
                pause(0.005)
        yield descriptor


def _overwrite(path: Path, content: bytes) -> bool:
    """For a full disk: one write within the blocks that the file has. Readers ignore blanks at the end."""
    if not path.is_file() or len(content) > -(-(size := path.stat().st_size) // _BLOCK) * _BLOCK:
        return False
    with open(path, "r+b", buffering=0) as file:
        file.write(content.ljust(size))
        file.truncate(len(content))
        os.fsync(file.fileno())
    return True
