"""Leases in a folder: each is a `flock`, which ends with its process.

A holder changes the registry only by links and renames out of or into the lease's folder. So moving that
folder away stops the holder at once. Taking a live holder for dead can make it fail, but cannot lose data.
"""

import errno
import fcntl
import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from ingest.cancellation import pause
from ingest.errors import Code, IngestError
from ingest.storage.files import NO_ROOM, Owner, entries, read_file, size_of, unique_name, writing
from ingest.storage.leases import (
    COLLECTOR,
    CONDEMNED,
    LEASE,
    STAGING,
    Collector,
    Lease,
    Leases,
    lease_seconds,
)

_POLL_SECONDS = 0.02


@contextmanager
def locked(path: Path, operation: int, flags: int = os.O_RDONLY) -> Iterator[int]:
    """The descriptor of `path`, under a `flock`."""
    descriptor = os.open(path, flags, 0o666)
    try:
        fcntl.flock(descriptor, operation)
        yield descriptor
    finally:
        os.close(descriptor)


class FolderLeases(Leases):
    """The leases of a folder. Each has a subfolder, with a file that its holder keeps locked."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._area = root / STAGING
        self._owner = Owner(root)

    def folder(self, lease: str) -> Path:
        return self._area / lease

    @contextmanager
    def take(self, prefix: str = "") -> Iterator[Lease]:
        with ExitStack() as held:
            with writing(self._root):
                while (folder := self._try_new(prefix, held)) is None:
                    pass
            try:
                yield Lease(folder.name, folder)
            finally:
                folder = _moved_away(folder)
                held.close()  # first, since NFS cannot delete an open file
                shutil.rmtree(folder, ignore_errors=True)

    def take_private(self, prefix: str = "") -> AbstractContextManager[Lease]:
        """Like `take`, and makes the root if it is missing, so that only this user can read it."""
        with writing(self._root):
            self._root.mkdir(0o700, parents=True, exist_ok=True)
        return self.take(prefix)

    def _try_new(self, prefix: str, held: ExitStack) -> Path | None:
        """Until its file is locked, a new folder looks dead and may be swept."""
        folder = self.folder(prefix + unique_name())
        try:
            self._owner.make_folder(folder)
            with suppress(BlockingIOError, FileNotFoundError):
                held.enter_context(
                    locked(folder / LEASE, fcntl.LOCK_EX | fcntl.LOCK_NB, os.O_RDWR | os.O_CREAT)
                )
                os.stat(folder / LEASE)
                self._owner.adopt(folder / LEASE)
                return folder
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return None

    def is_lost(self, lease: str) -> bool:
        return not os.path.exists(f"{self._area}/{lease}/{LEASE}")

    def sweep(self, *, dry_run: bool = False) -> list[int]:
        sizes = []
        for lease in entries(self._area):
            folder = self.folder(lease)
            # Skip a lease that is held, that another process sweeps, or that this user may not touch.
            with suppress(OSError):
                if not (names := os.listdir(folder)):
                    if not dry_run:
                        os.rmdir(folder)
                    sizes.append(0)
                    continue
                with ExitStack() as held:
                    if LEASE in names:
                        held.enter_context(locked(folder / LEASE, fcntl.LOCK_SH | fcntl.LOCK_NB))
                    sizes.append(size_of(folder))
                    if dry_run:
                        continue
                    folder = _moved_away(folder)
                shutil.rmtree(folder, ignore_errors=True)
        return sizes

    def _post(self, lease: str, kind: str, text: bytes) -> None:
        with writing(self._root):
            self._owner.write(self.folder(lease) / (kind + unique_name()), [text])

    def _posted(self, kind: str) -> Iterator[tuple[str, bytes]]:
        for lease in entries(self._area):
            if lease.startswith(COLLECTOR) == (kind == CONDEMNED):
                for name in entries(folder := self.folder(lease)):
                    if name.startswith(kind) and (text := read_file(folder / name)):
                        yield lease, text

    def renew(self, lease: str) -> None:
        with writing(self._root):
            os.utime(self.folder(lease) / LEASE)

    def _wait_for_end(self, lease: str) -> None:
        lock, renewed, since = self.folder(lease) / LEASE, None, 0.0
        while True:
            try:
                with locked(lock, fcntl.LOCK_SH | fcntl.LOCK_NB):
                    return
            except FileNotFoundError:
                return
            except BlockingIOError:
                pause(_POLL_SECONDS)
            with suppress(FileNotFoundError):
                if (now := os.stat(lock).st_mtime_ns) != renewed:
                    renewed, since = now, time.monotonic()
                elif time.monotonic() - since > lease_seconds():
                    _moved_away(lock.parent)

    def _delete(self, lease: str, folders: list[str]) -> None:
        for folder in folders:
            self.renew(lease)
            doomed = self._root / folder
            with writing(self._root), suppress(FileNotFoundError):
                try:
                    doomed = doomed.rename(self.folder(lease) / unique_name())
                except OSError as error:  # overlayfs cannot move a folder of its lower layer
                    if error.errno not in (errno.EXDEV, *NO_ROOM):
                        raise
                shutil.rmtree(doomed)

    def claim(self, lease: str, digests: Collection[str]) -> None:
        super().claim(lease, digests)
        if digests:
            with suppress(OSError), locked(self._root, fcntl.LOCK_SH):
                pass

    @contextmanager
    def condemning(self, digests: Collection[str]) -> Iterator[Collector]:
        """With no room even for the list, it locks the root instead, which holds off all claims."""
        with ExitStack() as stack:
            try:
                collector = stack.enter_context(super().condemning(digests))
            except IngestError as error:
                if error.code is not Code.DISK_FULL:
                    raise
                with writing(self._root):
                    stack.enter_context(locked(self._root, fcntl.LOCK_EX))
                collector = Collector(lambda: None, self._delete_in_place)
            yield collector

    def _delete_in_place(self, folders: list[str]) -> None:
        for folder in folders:
            with writing(self._root), suppress(FileNotFoundError):
                shutil.rmtree(self._root / folder)


def _moved_away(folder: Path) -> Path:
    with suppress(OSError):  # on a full disk, even a rename can fail
        return folder.rename(folder.with_name(unique_name()))
    return folder
