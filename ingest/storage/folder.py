"""A folder as a storage."""

import errno
import fcntl
import os
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from ingest.errors import Code, IngestError, unreadable
from ingest.storage.base import Commit, Storage, StoredObject
from ingest.storage.files import NO_ROOM, Owner, entries, read_file, sync, unique_name, writing
from ingest.storage.folder_leases import FolderLeases, locked

_BLOCK = 4096
_STREAM_BYTES = 4 << 20
_LOCK_SECONDS = 10.0
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
_SECOND_NS = 10**9
_FINE_TICK_NS = 10**7


def is_too_fresh(changed_ns: int, now_ns: int) -> bool:
    """Whether a second change could fall within the same tick of the file system's clock."""
    return 0 <= now_ns - changed_ns < (_FINE_TICK_NS if changed_ns % _SECOND_NS else 2 * _SECOND_NS)


class Folder(Storage):
    """A local folder as a storage, in which each key is the path of a file."""

    path: Path

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.url = str(self.path)
        self.owner = Owner(self.path)
        self._leases = FolderLeases(self.path)

    @property
    def leases(self) -> FolderLeases:
        return self._leases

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
        for name in self.names(folder):
            key = f"{folder}/{name}" if folder else name
            if os.path.isdir(path := f"{self.url}/{key}"):
                yield from self.walk(key)
            else:
                with suppress(FileNotFoundError):
                    yield StoredObject(key, os.stat(path).st_size)

    def stamp(self, folder: str) -> Hashable | None:
        try:
            status = os.stat(self.path / folder)
        except OSError:
            return None
        return (
            None if is_too_fresh(status.st_ctime_ns, time.time_ns()) else (status.st_ino, status.st_ctime_ns)
        )

    def put(self, key: str, content: bytes, *, durable: bool = True) -> None:
        with writing(self.path):
            self._replace(self.path / key, content, durable)

    def _replace(self, path: Path, content: bytes, durable: bool = True) -> None:
        try:
            changed = self.owner.make_folder(path.parent)
            with self._draft(path, content, durable) as draft:
                os.replace(draft, path)
        except OSError as error:
            if error.errno not in NO_ROOM or not _overwrite(path, content):
                raise
        else:
            if durable:
                sync([path.parent, *changed])

    @contextmanager
    def _draft(self, path: Path, content: bytes, durable: bool = True) -> Iterator[Path]:
        """In a job's folder, where a kill leaves no litter, unless there is no registry or no room yet."""
        with ExitStack() as stack:
            draft = path.with_name(f".{unique_name()}")
            if path.parent != self.path:
                with suppress(IngestError):
                    draft = stack.enter_context(self.leases.take()).path / unique_name()
            stack.callback(draft.unlink, missing_ok=True)
            self.owner.write(draft, content)
            if durable:
                sync([draft])
            yield draft

    def put_if_unchanged(self, key: str, content: bytes, tag: object) -> bool:
        path = self.path / key
        with writing(self.path):
            if tag is None:
                changed = self.owner.make_folder(path.parent)
                with self._draft(path, content) as draft:
                    is_placed = _link(draft, path)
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

    def commit(self, commits: Sequence[Commit]) -> list[bool | IngestError]:
        results: dict[int, bool | IngestError] = {}
        drafts: dict[int, Path] = {}
        changed: set[Path] = set()

        @contextmanager
        def failing_alone(index: int) -> Iterator[None]:
            try:
                with writing(self.path):
                    yield
            except IngestError as error:
                results[index] = error

        with writing(self.path), ExitStack() as cleanup:
            for index, commit in enumerate(commits):
                with failing_alone(index):
                    draft = self.leases.scratch(commit.job) / unique_name()
                    cleanup.callback(draft.unlink, missing_ok=True)
                    self.owner.write(draft, commit.content)
                    drafts[index] = draft
            sync(drafts.values())
            for index, draft in drafts.items():
                with failing_alone(index):
                    path = self.path / commits[index].key
                    changed.update(self.owner.make_folder(path.parent))
                    results[index] = _link(draft, path)
                    changed.update((path.parent, path.parent.parent))
            sync(changed)
        return [results[index] for index in range(len(commits))]

    def settle(self, key: str) -> None:
        with writing(self.path):
            sync([folder := (self.path / key).parent, folder.parent])

    def delete(self, key: str) -> None:
        with writing(self.path), suppress(FileNotFoundError):
            os.unlink(path := self.path / key)
            sync([path.parent])


def _link(draft: Path, path: Path) -> bool:
    """Give a file a name, unless that is taken."""
    try:
        os.link(draft, path)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        with locked(path.parent, fcntl.LOCK_EX):
            if os.path.lexists(path):
                return False
            os.rename(draft, path)
    return True


@contextmanager
def _exclusively(path: Path) -> Iterator[int]:
    """The holder needs it for one write, so one that keeps it is stuck, and is not waited for."""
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
                time.sleep(0.005)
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
