"""The tensors of one job, on their way into the store."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import cache, partial
from typing import Self, TypeVar

from ingest.buffers import WINDOW_BYTES, Buffer
from ingest.errors import Code, IngestError
from ingest.ir.data import MemoryData, TensorData
from ingest.ir.dtypes import DType
from ingest.storage.parallel import Threads, read_ahead
from ingest.tensor_store.arrays import VALUES, ETags, Found, Store, WritableStore, Written
from ingest.tensor_store.layout import Layout
from ingest.tensor_store.packs import FEWEST_MEMBERS, OpenPack, Pack
from ingest.tensor_store.stored_data import StoredData, checked

_T = TypeVar("_T")

_HELD_BYTES = 2 * WINDOW_BYTES  # of content that waits for a thread
_LEAST_HELD_BYTES = 1 << 20

PendingDigest = Callable[[], str]
"""A function that returns a tensor's digest, and blocks until it is computed."""
_Loader = Callable[[], tuple[TensorData, int, bool]]
"""Gives an array's tensor, the number of its bytes, and whether to compress it."""


class TensorWriter:
    """Hashes tensors, and in the background writes those that the store lacks or has damaged.

    What is written is what was hashed: bytes are either kept from the one to the other, or hashed again.
    Packs follow the order of the calls, which one thread at a time must make. `never_packed` gives the
    digests that get an array of their own however small they are. `on_read` is told, on any thread, of each
    byte twice: when hashed, and when stored.
    """

    def __init__(
        self,
        store: WritableStore,
        lease: str,
        *,
        compress: bool = False,
        never_packed: Callable[[], Collection[str]] = tuple,
        on_read: Callable[[int], None] = lambda count: None,
    ) -> None:
        self._store = store
        self._lease = lease
        self._compress = compress
        self._on_read = on_read
        self._for_streamed = Threads(store.threads, "store")
        self._for_held = Threads(store.transfers, "store")
        self._never_packed = self._read_once(never_packed)
        self._suspects = self._read_once(store.suspects)
        self._first_epoch = self._read_once(store.epoch)
        self._abandoned = False
        self._failure: Exception | None = None
        self._tasks: list[Future[None]] = []
        self._digests: list[PendingDigest] = []
        """The digests of all arrays that the job needs. They are known before the arrays are written."""
        self._room, self._held = threading.Condition(), 0
        self._arrays: dict[str, _Loader] = {}
        self._written: dict[str, Written] = {}
        self._found: dict[str, Found] = {}
        self._small: set[str] = set()
        self._pack = OpenPack()
        self.packs: list[Pack] = []

    def _read_once(self, read: Callable[[], _T]) -> Callable[[], _T]:
        """A function that gives the result of `read`. A request begins now, a local read on first use."""
        return self._for_streamed.submit(read).result if self._store.storage.is_remote else cache(read)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.abandon()
        self._for_streamed.shutdown()
        self._for_held.shutdown()

    def abandon(self) -> None:
        """Have all that reads for the writer raise CancelledError."""
        self._abandoned = True

    def checkpoint(self) -> None:
        """Raise if a write has failed, or the writer has been abandoned."""
        if self._failure:
            raise self._failure
        if self._abandoned:
            raise CancelledError

    def add(self, data: TensorData) -> PendingDigest:
        """Take a tensor. A large one is hashed on a thread, and its digest is known before it is stored."""
        if data.size < self._store.small_bytes and (nbytes := data.nbytes) < self._store.small_bytes:
            digest = self.add_read(data, nbytes, data.chunks())
            return lambda: digest

        def hash_and_keep() -> None:
            digest, nbytes = self._hash(data, data.chunks())
            hashed.set_result(digest)
            self._keep(digest, data, nbytes, None, self._compress)

        def pass_on_failure(task: Future[None]) -> None:
            if not hashed.done():
                hashed.set_exception(task.exception())

        hashed: Future[str] = Future()
        self._submit(hashed.result, hash_and_keep).add_done_callback(pass_on_failure)
        return hashed.result

    def add_read(self, data: TensorData, nbytes: int, chunks: Iterable[Buffer]) -> str:
        """Take a tensor whose bytes the caller is reading anyway, and return its digest.

        Nobody may change these `chunks`.
        """
        if nbytes > WINDOW_BYTES:
            self._start_keeping(digest := self._hash(data, chunks)[0], data, nbytes, None)
            return digest
        # A view would keep all of its block in memory.
        held: list[Buffer] = [b"".join(chunks)] if nbytes < _LEAST_HELD_BYTES else [*chunks]
        digest, _ = self._hash(data, held)
        if nbytes < self._store.small_bytes:
            self._add_small(digest, data, bytes(held[0]))
        else:
            self._start_keeping(digest, data, nbytes, held)
        return digest

    def add_array(self, digest: str, origin: Store) -> None:
        """Take an array of another store, in the encoding that it has there. It is read only if need be."""

        def source() -> tuple[TensorData, int, bool]:
            data = StoredData.open(origin, digest)
            return data, data.layout.nbytes, bool(data.layout.compressed_bytes)

        self._submit(lambda: digest, partial(self._ensure, digest, source))

    def _start_keeping(
        self, digest: str, data: TensorData, nbytes: int, held: list[Buffer] | None, *, raw: bool = False
    ) -> None:
        task = partial(self._keep, digest, data, nbytes, held, self._compress and not raw)
        self._submit(lambda: digest, task, holding=max(nbytes, _LEAST_HELD_BYTES) if held else 0)

    def _submit(self, digest: PendingDigest, task: Callable[[], None], holding: int = 0) -> Future[None]:
        """Start the task that stores an array, once there is room for the bytes that it is `holding`.

        That room bounds the memory of tasks that hold their bytes, so those may have more threads.
        """
        with self._room:
            self._room.wait_for(lambda: self._held + holding <= _HELD_BYTES)
            self._held += holding

        def run() -> None:
            try:
                self.checkpoint()
                task()
            except Exception as error:
                self._failure = self._failure or error
                raise
            finally:
                with self._room:
                    self._held -= holding
                    self._room.notify()

        self._digests.append(digest)
        self._tasks.append(future := (self._for_held if holding else self._for_streamed).submit(run))
        return future

    def _hash(self, data: TensorData, chunks: Iterable[Buffer]) -> tuple[str, int]:
        hasher, nbytes = data.hasher(), 0
        for chunk in self._counted(chunks):
            hasher.update(chunk)
            nbytes += len(chunk)
        return hasher.hexdigest(), nbytes

    def _counted(self, chunks: Iterable[Buffer]) -> Iterator[Buffer]:
        for chunk in chunks:
            self.checkpoint()
            yield chunk
            self._on_read(len(chunk))

    def _add_small(self, digest: str, data: TensorData, content: bytes) -> None:
        if digest in self._small:
            self._on_read(len(content))
            return
        self._small.add(digest)
        is_apart = digest in self._never_packed() or digest in self._suspects()
        if is_apart or (self._store.reads_in_place and self._store.folder(digest).exists()):
            self._start_keeping(digest, data, len(content), [content])
        elif self._pack.add(digest, data, content):
            self.close_pack()

    def close_pack(self) -> None:
        """Put the small tensors taken so far in `packs`, or if they are few, in arrays of their own."""
        pack, self._pack = self._pack, OpenPack()
        content, pack.content = bytes(pack.content), bytearray()
        if len(pack.members) >= FEWEST_MEMBERS:
            digest = MemoryData(pack.dtype, pack.shape, content).digest
            self.packs.append(Pack(digest, len(content), pack.members))
            # Compressed, a whole chunk would be decoded for each member.
            self._start_keeping(digest, pack, pack.size, [content], raw=True)
            return
        for member, data in zip(pack.members, pack.sources, strict=True):
            self._start_keeping(
                member.digest, data, member.nbytes, [content[member.offset :][: member.nbytes]]
            )

    def _keep(
        self, digest: str, data: TensorData, nbytes: int, held: list[Buffer] | None, compress: bool
    ) -> None:
        self._ensure(digest, lambda: (data, nbytes, compress), held)
        self._on_read(0 if digest in self._written else nbytes)

    def _ensure(self, digest: str, source: _Loader, held: list[Buffer] | None = None) -> None:
        if self._arrays.setdefault(digest, source) is not source:  # an equal tensor came first
            return
        self._first_epoch()  # wait for it, or a `gc` after the look at this array could go unnoticed
        if found := self._store.examine(digest, self._suspects()):
            self._found[digest] = found
        if not found or found.state != "sound":
            self._write(digest, held)

    def _write(self, digest: str, held: list[Buffer] | None = None) -> None:
        data, nbytes, compress = self._arrays[digest]()
        layout = Layout.plan(str(data.dtype), data.shape, nbytes)
        if found := self._found.get(digest):  # another encoding could leave the old chunk file behind
            compress = bool(found.layout.compressed_bytes)

        def chunks() -> Iterable[Buffer]:
            changed = IngestError(Code.SOURCE_CHANGED, "the source changed while it was being read")
            return self._counted(held or read_ahead(checked(data.chunks(), data.hasher(), digest, changed)))

        scratch = self._store.storage.leases.folder(self._lease)
        self._written[digest] = self._store.write(digest, layout, chunks, scratch, compress=compress)

    def claim(self) -> list[str]:
        """Claim the arrays, wait for all writes, and rewrite any that `gc` took. Returns their digests."""
        self.close_pack()
        if not (digests := sorted({digest() for digest in self._digests})):
            return []
        first_epoch = self._first_epoch()
        self._store.storage.leases.claim(self._lease, digests)
        may_have_collected = self._store.epoch() != first_epoch
        for task in self._tasks:
            task.result()
        if may_have_collected:
            exposed = [d for d in digests if d not in self._written or not self._written[d].folder]
            held = self._store.storage.map(self._store.holds, exposed)
            gone = [digest for digest, is_held in zip(exposed, held, strict=True) if not is_held]
            list(self._for_streamed.map(self._write, gone))
        return digests

    def etags(self) -> dict[str, ETags]:
        """The tags of the claimed arrays, by digest, as far as writing or examining them has shown any."""
        arrays: dict[str, Found | Written] = {**self._found, **self._written}
        return {digest: array.etags for digest, array in arrays.items() if array.etags}

    def enter(self) -> int:
        """Make the claimed arrays a durable part of the store. Returns the bytes that this added."""
        added = self._store.enter(self._written, self._arrays.keys() - self._written.keys())
        added -= sum(
            self._written[digest].layout.file_bytes
            for digest, found in self._found.items()
            if found.state == "unproven"
        )
        for digest in self._arrays.keys() & self._suspects() if self._arrays else ():
            with suppress(IngestError):  # a stale mark costs only another look
                self._store.clear_suspicion(digest)
        return added


class _Bytes(TensorData):
    """The bytes of another tensor, as `uint8` of this shape."""

    __slots__ = ("_data",)

    def __init__(self, data: TensorData, shape: tuple[int, ...]) -> None:
        super().__init__(DType.UINT8, shape)
        self._data = data

    def chunks(self) -> Iterator[Buffer]:
        return self._data.chunks()


def write_substitute(store: WritableStore, digest: str, lease: str) -> str:
    """Store and claim the bytes of a fenced array under a digest that is not fenced, and return that."""
    data = StoredData.open(store, digest)
    shape: tuple[int, ...] = (data.nbytes,)
    while True:
        with TensorWriter(store, lease) as writer:
            substitute = writer.add(_Bytes(data, shape := (1, *shape)))()
            writer.claim()
            writer.enter()
        if substitute not in store.storage.leases.fenced(VALUES):
            return substitute
