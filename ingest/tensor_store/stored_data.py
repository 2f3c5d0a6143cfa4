"""Stored tensors as `TensorData`: the one way to read a tensor of a registry, which checks its digest."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from mmap import mmap
from pathlib import Path
from weakref import WeakValueDictionary

from blake3 import blake3

from ingest.buffers import Buffer
from ingest.cancellation import checkpoint, with_checkpoints
from ingest.errors import Code, IngestError, tolerating, unreadable
from ingest.ir.data import TensorData, decode_array
from ingest.ir.dtypes import Array, DType
from ingest.storage.direct import read_buffered, read_direct
from ingest.storage.mapping import map_file
from ingest.storage.stamps import Stamp
from ingest.tensor_store.arrays import Store, damaged, key_of, stored_layout
from ingest.tensor_store.deltas import ALONE, Delta, Vanished, plain_or_delta
from ingest.tensor_store.layout import INDEX_ENTRY, Layout

_WINDOW_BYTES = 4 << 20
_TRIES = 5
_MOST_REMEMBERED = 1 << 17

_sound: set[Hashable] = set()
"""The arrays that this process has checked, each by the state of its files."""
_checking: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()
"""A lock for each array that is being checked, so that other threads wait instead of hashing it too."""
_mappings: WeakValueDictionary[Hashable, mmap] = WeakValueDictionary()
"""The chunk files that are mapped. The members of a pack so share one mapping."""

OnDamage = Callable[[], None] | None
"""Called before damage is reported. It may raise a better error, as when the version has been removed."""
_ReadFile = Callable[[int, int], bytes]
"""Gives so many bytes of a chunk file, from an offset."""


def checked(chunks: Iterable[Buffer], hasher: blake3, digest: str, mismatch: IngestError) -> Iterator[bytes]:
    """Copies of `chunks`, which nobody else can change. The last comes only if all have this digest."""
    held = None
    for chunk in chunks:
        for start in range(0, len(chunk), _WINDOW_BYTES):
            if held is not None:
                yield held
            hasher.update(held := bytes(chunk[start : start + _WINDOW_BYTES]))
    if hasher.hexdigest() != digest:
        raise mismatch
    if held is not None:
        yield held


def read_range(store: Store, digest: str, offset: int, length: int) -> Iterator[bytes]:
    """As much of a range as an array has, unchecked."""
    data = StoredData.open(store, digest)
    return data.windows(offset, min(length, data.layout.nbytes - offset))


class StoredData(TensorData):
    """The array `address` of a store, seen with `shape`. Nothing is read until it is needed.

    `chunks` hashes what it streams. `numpy`, `buffer`, `read` and `mapped_at` check the whole array on its
    first use in this process. Only `windows`, `peek` and `glimpse` check nothing.
    """

    __slots__ = ("_form", "_layout", "_on_damage", "_store", "address")

    def __init__(
        self, store: Store, address: str, dtype: DType, shape: tuple[int, ...], on_damage: OnDamage = None
    ) -> None:
        super().__init__(dtype, shape)
        self._store = store
        self.address = address
        self._on_damage = on_damage
        self._layout: Layout | None = None
        self._form: Layout | Delta | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return StoredData, (self._store, self.address, self.dtype, self.shape)

    @classmethod
    def open(cls, store: Store, digest: str, on_damage: OnDamage = None) -> StoredData:
        """The array with the dtype and shape under which it was stored."""
        layout = (data := cls(store, digest, DType.UNDEFINED, (), on_damage)).layout
        if (dtype := DType.__members__.get(layout.dtype.upper())) is None:
            raise damaged(digest, "has invalid metadata")
        data.dtype, data.shape = dtype, layout.shape
        return data

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            store = self._store
            with self._reporting():
                found = plain_or_delta(store.storage, self.address, partial(store.layout, self.address))
            self._layout = found.layout if isinstance(found, Delta) else found
            self._form = found if store.reads_in_place else None  # else it has yet to reach the cache
        return self._layout

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Records the damage that the block finds, so that the next writer heals it."""
        try:
            yield
        except IngestError as error:
            if error.code is Code.DAMAGED:
                if self._on_damage:
                    self._on_damage()
                self._store.note_damage(self.array)
            raise

    def _located(self) -> Layout | Delta:
        """The form in which the bytes were last found."""
        if (form := self._form) is None:
            form = plain_or_delta(self._store.storage, self.address, partial(self._store.local, self.address))
            self._layout, self._form = form.layout if isinstance(form, Delta) else form, form
        return form

    @property
    def step(self) -> int | None:
        """How many bytes must be decoded to get at one. None if they lie as they are."""
        if isinstance(form := self._located(), Delta):
            return form.block_bytes
        return form.chunk_bytes if form.compressed_bytes else None

    @property
    def path(self) -> Path:
        """The chunk file. Unless it is compressed, it starts with the tensor's bytes."""
        self._located()
        return Path(self._chunk_file(self.layout))

    def _chunk_file(self, layout: Layout) -> str:
        return f"{self._store.location(self.address)}/{layout.chunk_name}"

    @property
    def array(self) -> str:
        """The digest of the array that holds the bytes."""
        return self.address

    def mapped_at(self) -> tuple[str, int] | None:
        """The file and the offset at which the bytes lie as they are, unless they are encoded."""
        with self._reporting(), self._opened() as (form, descriptor):
            if isinstance(form, Delta) or form.compressed_bytes:
                return None
            if self._store.checks_on_use:
                self._check_opened_once(form, descriptor)
            return self._chunk_file(form), 0

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes if self.dtype is DType.STRING else super().nbytes

    @property
    def base(self) -> TensorData:
        return self if self.shape == self.layout.shape else self._as_stored()

    def _as_stored(self) -> StoredData:
        return self.open(self._store, self.address, self._on_damage)

    @property
    def digest(self) -> str:
        return self.address if self.shape == self.layout.shape else super().digest

    @property
    def known_identity(self) -> str:
        return self.address  # finding the base would open the array

    def chunks(self) -> Iterator[Buffer]:
        """The bytes, checked against the digest before the last of them are given out."""
        mismatch = self._mismatch()
        with self._reporting():
            try:
                yield from checked(
                    self.windows(0, self.layout.nbytes), self.base.hasher(), self.address, mismatch
                )
            except IngestError as error:
                if error is mismatch:
                    self._check_base()
                raise

    def _mismatch(self) -> IngestError:
        return damaged(self.array, "does not match its digest")

    def _check_base(self) -> None:
        """If a delta gives wrong bytes because of its base, the base's error says more."""
        if isinstance(self._form, Delta) and self._form.base != ALONE:
            self.open(self._store, self._form.base).check()

    def windows(self, offset: int, length: int) -> Iterator[bytes]:
        """A range of any length, unchecked."""
        end, tries = offset + length, _TRIES
        while True:
            with self._opened() as (form, descriptor):
                if isinstance(form, Layout):
                    yield from self._plain_windows(form, partial(os.pread, descriptor), offset, end)
                    return
            try:
                for window in form.windows(
                    self._store.storage, partial(read_range, self._store), offset, end - offset
                ):
                    offset, tries = offset + len(window), _TRIES
                    yield window
                return
            except Vanished:
                self._form = None
                if not (tries := tries - 1):
                    raise

    def _plain_windows(self, layout: Layout, read: _ReadFile, offset: int, end: int) -> Iterator[bytes]:
        step = layout.chunk_bytes if layout.compressed_bytes else _WINDOW_BYTES
        while offset < end:
            checkpoint()
            count = min(end - offset, step - offset % step)
            if layout.compressed_bytes:
                yield self._decompressed(read, layout, offset // step)[offset % step :][:count]
            else:
                yield read(count, offset)
            offset += count

    def check(self) -> None:
        """Raise unless this reader and zarr both get the bytes that the digest stands for."""
        with self._opened() as (form, descriptor):
            if isinstance(form, Delta) or form.compressed_bytes:
                return self._check_digest(self.windows(0, form.nbytes))
            index = os.pread(descriptor, form.index_bytes, form.file_bytes - form.index_bytes)
            is_large = form.split and self._store.reads_in_place
            self._check_digest(
                read_direct(descriptor, form.nbytes) if is_large else self.windows(0, form.nbytes)
            )
            if index != form.index():
                raise damaged(self.address, "has a wrong index, which only zarr needs")
            return None

    def _check_digest(self, windows: Iterable[Buffer]) -> None:
        hasher = self.base.hasher()
        for window in with_checkpoints(windows):
            hasher.update(window)
        if hasher.hexdigest() != self.address:
            self._check_base()
            raise self._mismatch()

    def check_once(self) -> None:
        """Check the bytes against the digest, unless this process has, and the files are unchanged."""
        with self._opened() as (form, descriptor):
            self._check_opened_once(form, descriptor)

    def _check_opened_once(self, form: Layout | Delta, descriptor: int) -> None:
        if (files := self._state_of_files(form, descriptor)) in _sound:
            return
        with _checking.setdefault((self._store, self.address), threading.Lock()):
            if files not in _sound:
                is_raw = isinstance(form, Layout) and not form.compressed_bytes
                self._check_digest(
                    read_buffered(descriptor, form.nbytes) if is_raw else self.windows(0, form.nbytes)
                )
                if len(_sound) >= _MOST_REMEMBERED:
                    _sound.clear()
                _sound.add(files)

    def _state_of_files(self, form: Layout | Delta, descriptor: int) -> Hashable:
        """Changes when a file that the bytes come from does."""
        if isinstance(form, Layout):
            status = os.fstat(descriptor)
            return self.address, status.st_dev, Stamp.of(status)
        if not (tags := frozenset((file.key, file.tag) for file in self._store.storage.tagged(form.key))):
            return object()  # the delta has gone, and the bytes come from wherever they are now
        own = self._store.storage.url, tags
        if form.base == ALONE:
            return own
        with (base := self.open(self._store, form.base))._opened() as opened:
            return own, base._state_of_files(*opened)

    def read(self, offset: int, length: int) -> bytes:
        """A range of the tensor's bytes."""
        with self._reporting():
            if self._store.checks_on_use:
                self.check_once()
            return self.peek(offset, length)

    def peek(self, offset: int, length: int) -> bytes:
        """A range of the tensor's bytes, unchecked."""
        return b"".join(self.windows(offset, min(length, self.layout.nbytes - offset)))

    def glimpse(self, offset: int, length: int) -> bytes:
        """Like `peek`, but straight from the storage, so that a remote array is not downloaded for it."""
        with tolerating(Code.DAMAGED):  # a compaction may have changed its form meanwhile
            return self._glimpse(offset, length)
        with self._reporting():
            return self._glimpse(offset, length)

    def _glimpse(self, offset: int, length: int) -> bytes:
        def read_base(digest: str, offset: int, length: int) -> list[bytes]:
            return [StoredData(self._store, digest, DType.UNDEFINED, ())._glimpse(offset, length)]

        def read_file(name: str, count: int, start: int) -> bytes:
            if len(content := storage.get(f"{key_of(self.address)}/{name}", start, count) or b"") < count:
                raise damaged(self.address, "has lost its data")
            return content

        storage = self._store.storage
        form = plain_or_delta(storage, self.address, partial(stored_layout, storage, self.address))
        length = min(length, form.nbytes - offset)
        if isinstance(form, Delta):
            return b"".join(form.windows(storage, read_base, offset, length))
        return b"".join(
            self._plain_windows(form, partial(read_file, form.chunk_name), offset, offset + length)
        )

    def numpy(self) -> Array:
        """Mapped, unless the array is compressed or compacted."""
        return decode_array(self.buffer(), self.dtype, self.shape)

    def buffer(self) -> memoryview:
        with self._reporting(), self._opened() as (form, descriptor):
            if isinstance(form, Layout) and not form.compressed_bytes:
                if self._store.checks_on_use:
                    self._check_opened_once(form, descriptor)
                status = os.fstat(descriptor)
                if (mapping := _mappings.get(file := (status.st_dev, status.st_ino, form.nbytes))) is None:
                    mapping = _mappings[file] = map_file(descriptor, form.nbytes)
                return memoryview(mapping)
        whole = bytearray()
        for chunk in self.chunks():
            whole += chunk
        return memoryview(whole).toreadonly()

    @contextmanager
    def _opened(self) -> Iterator[tuple[Layout | Delta, int]]:
        """The form, and a plain array's descriptor.

        Its file may have been cut, healed into another encoding, compacted or dropped from a cache meanwhile.
        """
        for _ in range(_TRIES):
            if isinstance(form := self._located(), Delta):
                yield form, -1
                return
            path = self._chunk_file(form)
            try:
                with open(path, "rb", buffering=0) as file:
                    if os.fstat(file.fileno()).st_size == form.file_bytes:
                        yield form, file.fileno()
                        return
            except FileNotFoundError:
                pass
            except OSError as error:
                raise unreadable(path, error) from error
            self._form = None
        raise damaged(self.address, "is missing")

    def _decompressed(self, read: _ReadFile, layout: Layout, number: int) -> bytes:
        from ingest.tensor_store.compression import decompress

        start, size = 0, layout.file_bytes
        if layout.split:
            entry = layout.file_bytes - layout.index_bytes + number * INDEX_ENTRY.size
            start, size = INDEX_ENTRY.unpack(read(INDEX_ENTRY.size, entry))
        if start + size > layout.file_bytes:
            raise damaged(self.address, "has a wrong index")
        try:
            return decompress(read(size, start), layout.chunk_bytes)
        except ValueError:
            raise damaged(self.address, "cannot be decompressed") from None
