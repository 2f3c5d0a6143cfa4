"""The bytes of a model or of a data file, read by range. Importing this loads no NumPy."""

from __future__ import annotations

import bisect
import io
import itertools
import mmap
import os
import shutil
import stat
import tempfile
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Annotated, NamedTuple

import msgspec
from blake3 import blake3

from ingest.buffers import WINDOW_BYTES, Buffer
from ingest.errors import Code, IngestError, unreadable
from ingest.storage.stamps import Stamp
from ingest.storage.writers import make_stamp_reliable

_WORTH_MAPPING = 1 << 18
_CHUNK_BYTES = 4 << 20
_TICK_POLL_SECONDS = 0.002

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 50)]  # a service gets ranges from its clients


class StoredRange(NamedTuple):
    """At `position`, a file has `length` bytes of the stored tensor `array`, from its `offset` on."""

    position: _Count
    array: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    offset: _Count
    length: _Count


class SourceFile(ABC):
    """A file of a known size that can be read at any offset."""

    size: int
    folders: tuple[Path, ...] = ()
    """Where a model's external data may lie: beside it, or beside the file that its link names."""
    mapped = False

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """These bytes, or as many of them as lie before the end."""

    def windows(self, offset: int, length: int) -> Iterator[Buffer]:
        """A range in parts of at most WINDOW_BYTES, each valid until the next is asked for."""
        for start in range(offset, offset + length, WINDOW_BYTES):
            yield self.read(start, min(WINDOW_BYTES, offset + length - start))

    def chunks(self) -> Iterator[Buffer]:
        """The whole file. It raises before it ends if the file has changed or is damaged."""
        self.check_intact()
        for start in range(0, self.size, _CHUNK_BYTES):
            yield self.read(start, _CHUNK_BYTES)
        self.check_unchanged()

    @cached_property
    def digest(self) -> str:
        """The BLAKE3 hash of its bytes."""
        hasher = blake3()
        for chunk in self.chunks():
            hasher.update(chunk)
        return hasher.hexdigest()

    def stored_ranges(self) -> Iterable[StoredRange]:
        """The parts of the file that are read out of a registry."""
        return ()

    def check_intact(self) -> None:  # noqa: B027  (most files have no stored parts)
        """Raise if a part that comes out of a registry is damaged, which `read` does not notice."""

    def check_unchanged(self) -> None:  # noqa: B027  (only local files can change)
        """Raise if what has been read so far may not all come from one state of the file."""


class PiecedFile(SourceFile):
    """A file that is put together from pieces of these `lengths`."""

    def __init__(self, lengths: Iterable[int]) -> None:
        self._starts = list(itertools.accumulate(lengths, initial=0))
        self.size = self._starts[-1]

    @abstractmethod
    def _read_piece(self, number: int, start: int, count: int) -> Iterable[bytes]: ...

    def _piece_at(self, offset: int) -> int:
        return bisect.bisect_right(self._starts, offset) - 1

    def read(self, offset: int, length: int) -> bytes:
        end, number, parts = min(offset + length, self.size), self._piece_at(offset), list[bytes]()
        while offset < end:
            count = min(end, self._starts[number + 1]) - offset
            parts += self._read_piece(number, offset - self._starts[number], count)
            offset, number = offset + count, number + 1
        return b"".join(parts)


class MemoryFile(SourceFile):
    """A file that is in memory."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self.size = len(content)

    def read(self, offset: int, length: int) -> bytes:
        return self._content[offset : offset + length]


class LocalFile(SourceFile):
    """A file that is open only while it is read, since a model may have thousands.

    Only a worker process may ask for `mapped`: a file that is cut short under a mapping kills the process.
    """

    def __init__(self, path: Path, *, mapped: bool = False) -> None:
        self.path = path.absolute()
        self.mapped = mapped
        try:
            self.real_path = Path(os.path.realpath(path))
            status = self._status()
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise IngestError(Code.NOT_FOUND, f"there is no file {path}") from None
        except OSError as error:
            raise unreadable(path, error) from None
        if not stat.S_ISREG(status.st_mode):
            raise IngestError(Code.UNREADABLE, f"{path} is not a regular file")
        self.stamp = Stamp.of(status)
        self.lasting_stamp: Stamp | None = None
        """The stamp, once `guard` has made sure that any later change of the file alters it."""
        self._guarded_digest: str | None = None
        self.size = status.st_size
        self.folders = self.path.parent, self.real_path.parent

    def _status(self) -> os.stat_result:
        return os.stat(self.real_path)

    def _open(self) -> int:
        return os.open(self.real_path, os.O_RDONLY | os.O_NONBLOCK)

    def _differs(self, status: os.stat_result) -> bool:
        return Stamp.of(status) != self.stamp

    def _changed(self) -> IngestError:
        return IngestError(Code.SOURCE_CHANGED, f"{self.path} changed while it was being read")

    @contextmanager
    def descriptor(self) -> Iterator[int]:
        """The open file, checked to be the one that was first seen."""
        try:
            descriptor = self._open()
        except FileNotFoundError:
            raise self._changed() from None
        except OSError as error:
            raise unreadable(self.path, error) from None
        try:
            if self._differs(os.fstat(descriptor)):
                raise self._changed()
            yield descriptor
        except OSError as error:
            raise unreadable(self.path, error) from None
        finally:
            os.close(descriptor)

    def guard(self) -> None:
        """Have `check_unchanged` notice any write from now on: by the stamp if it can, else by a digest."""
        while self.stamp.is_too_fresh():
            time.sleep(_TICK_POLL_SECONDS)
        with self.descriptor() as descriptor:
            is_reliable = make_stamp_reliable(descriptor)
        if is_reliable:
            self.lasting_stamp = self.stamp
        else:
            self._guarded_digest = self.digest_now()

    def digest_now(self) -> str:
        """Reads the file anew, where `digest` is kept from its first use."""
        hasher = blake3()
        for window in self.windows(0, self.size):
            hasher.update(window)
        return hasher.hexdigest()

    def check_unchanged(self) -> None:
        if self._guarded_digest and self.digest_now() != self._guarded_digest:
            raise self._changed()
        with self.descriptor():
            pass

    def read(self, offset: int, length: int) -> bytes:
        length = max(0, min(length, self.size - offset))
        with self.descriptor() as descriptor:
            content = os.pread(descriptor, length, offset) if length else b""
        if len(content) < length:
            raise self._changed()
        return content

    def windows(self, offset: int, length: int) -> Iterator[Buffer]:
        if not self.mapped or length < _WORTH_MAPPING:
            yield from super().windows(offset, length)
            return
        for start in range(offset, offset + length, WINDOW_BYTES):
            slack = start % mmap.ALLOCATIONGRANULARITY
            size = slack + min(WINDOW_BYTES, offset + length - start)
            with self.descriptor() as descriptor:
                mapping = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ, offset=start - slack)
            window = memoryview(mapping)[slack:]
            yield window
            # Mapped pages count as resident. If the reader still holds a view, they go when it lets go.
            with suppress(BufferError):
                window.release()
                mapping.close()


class OpenFile(LocalFile):
    """A caller's binary file, which stays readable after they close or delete it."""

    def __init__(self, file: IO[bytes]) -> None:
        name = getattr(file, "name", None)
        if isinstance(getattr(file, "raw", file), io.FileIO) and file.seekable() and file.tell() == 0:
            file.flush()
            self._held = os.dup(file.fileno())
        else:
            with tempfile.TemporaryFile() as spool:
                shutil.copyfileobj(file, spool)
                self._held = os.dup(spool.fileno())
        weakref.finalize(self, os.close, self._held)
        super().__init__(Path(name if isinstance(name, str | Path) else "the file"))
        if not self.path.is_file():
            self.folders = ()

    def _status(self) -> os.stat_result:
        return os.fstat(self._held)

    def _open(self) -> int:
        return os.dup(self._held)

    def _differs(self, status: os.stat_result) -> bool:
        return (status.st_size, status.st_mtime_ns) != (self.stamp.size, self.stamp.mtime_ns)


def lasting_stamps(files: Iterable[SourceFile]) -> dict[str, Stamp | None]:
    """The `lasting_stamp` of each that is a local file, by its absolute path."""
    return {str(file.path): file.lasting_stamp for file in files if isinstance(file, LocalFile)}
