"""The store of a bucket or a service, whose arrays are read through the local cache."""

import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, takewhile
from pathlib import Path

import msgspec

from ingest.errors import Code, IngestError, tolerating
from ingest.storage.base import Chunks, Storage
from ingest.storage.files import unique_name, writing
from ingest.storage.folder import Folder
from ingest.storage.leases import COLLECTOR, STAGING
from ingest.store.arrays import Store, Written, damaged, key_of, parse_layout
from ingest.store.cache import Cache, Download
from ingest.store.layout import METADATA, Layout
from ingest.store.residues import Residue, Vanished, plain_or_residue

_EPOCH = "collected"
_STOP_SECONDS = 0.5


class _NoRoom(Exception):
    pass


class CachedStore(Store):
    """The store of a storage that is no folder. Arrays are written straight to it, and read from `cache`."""

    checks_reuse = False
    small_bytes = 1 << 18  # an array costs three requests, which take longer than sending this much
    threads = 8

    def __init__(self, storage: Storage, cache: Cache) -> None:
        self.storage = storage
        self.cache = cache
        self.path = cache.store.path
        self._ahead: dict[str, int] = {}
        """The sizes of the arrays that were fetched for a reader that has not got to them."""
        self._moved = threading.Condition()

    def __reduce__(self) -> tuple[object, ...]:
        return CachedStore, (self.storage, self.cache)

    def layout(self, digest: str) -> Layout:
        try:
            return self.cache.store.layout(digest)
        except IngestError:
            return self._stored_layout(digest)

    def _stored_layout(self, digest: str) -> Layout:
        return parse_layout(digest, self.storage.get(f"{key_of(digest)}/{METADATA}"))

    def local(self, digest: str) -> Layout:
        try:
            layout = self.cache.get(digest, partial(self._download, digest))
        except Vanished:
            layout = self.cache.get(digest, partial(self._download, digest))
        with self._moved:
            if self._ahead.pop(digest, 0):
                self._moved.notify_all()
        return layout

    def _download(self, digest: str, admit: Callable[[Layout], None] = lambda layout: None) -> Download:
        """A residue is decoded on its way, so that the cache has only plain arrays. `admit` may refuse."""
        from ingest.store.reading import read_range

        found = plain_or_residue(self.storage, digest, partial(self._download_plain, digest, admit))
        if not isinstance(found, Residue):
            return found
        admit(layout := found.layout)
        windows = found.windows(self.storage, partial(read_range, self), 0, found.nbytes)
        return layout, chain(windows, [layout.ending()])

    def _download_plain(self, digest: str, admit: Callable[[Layout], None]) -> Download:
        admit(layout := self._stored_layout(digest))
        if (chunks := self.storage.stream(f"{key_of(digest)}/{layout.chunk_name}")) is None:
            raise damaged(digest, "has lost its data")
        return layout, chunks

    @contextmanager
    def fetching(self, digests: Iterable[str], *, pinned: bool = False) -> Iterator[None]:
        wanted = list(dict.fromkeys(digests))
        if pinned:
            with self.cache.pinning(wanted):
                list(self.storage.map(self.local, wanted))
                yield
            return
        queue, ended = deque(wanted), threading.Event()
        threads = [
            threading.Thread(target=self._fetch_ahead, args=(queue, ended), daemon=True)
            for _ in range(min(self.threads, len(wanted) - 1))
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            with self._moved:
                ended.set()
                for digest in wanted:
                    self._ahead.pop(digest, None)
                self._moved.notify_all()
            for thread in set(threads) - {threading.current_thread()}:
                thread.join(_STOP_SECONDS)  # or the program might end in the middle of a download

    def _fetch_ahead(self, queue: deque[str], ended: threading.Event) -> None:
        """Download these arrays into a part of the cache: more would push out what is yet to be read."""

        def admit(digest: str, layout: Layout) -> None:
            with self._moved:
                if digest not in self._ahead or sum(self._ahead.values()) + layout.file_bytes > room:
                    raise _NoRoom
                self._ahead[digest] = layout.file_bytes

        def download(digest: str) -> Download:
            layout, chunks = self._download(digest, partial(admit, digest))
            return layout, takewhile(lambda _: not ended.is_set(), chunks)

        room = self.cache.limit // 2
        while True:
            with self._moved:
                self._moved.wait_for(lambda: ended.is_set() or sum(self._ahead.values()) <= room // 2)
                if ended.is_set() or not queue:
                    return
                self._ahead[digest := queue.popleft()] = 0
            with suppress(IngestError, _NoRoom):  # it is left to the reader
                self.cache.get(digest, partial(download, digest))

    @contextmanager
    def uncached(self) -> Iterator[Store]:
        with self.cache.temporary() as cache:
            yield CachedStore(self.storage, cache)

    def holds(self, digest: str) -> bool:
        with tolerating(Code.DAMAGED):
            layout = self._stored_layout(digest)
            size = dict(self.storage.walk(key_of(digest))).get(f"{key_of(digest)}/{layout.chunk_name}", 0)
            return size > 0 if layout.compressed_bytes else size == layout.file_bytes
        return False

    def write(self, digest: str, layout: Layout, chunks: Chunks, scratch: Path, *, compress: bool) -> Written:
        """The metadata goes last. Whichever racing writer's stays, the chunk file that it names is there."""
        from ingest.store.writing import write_array

        def content() -> Iterable[bytes | memoryview]:
            if compress:
                return Folder(folder).stream(layout.chunk_name) or ()
            return chain(chunks(), [layout.ending()])

        folder = scratch / unique_name()
        try:
            if compress:  # only a trial tells how it will be encoded
                with writing(scratch):
                    layout = write_array(folder, layout, chunks, compress=True)
            self.storage.put_stream(f"{key_of(digest)}/{layout.chunk_name}", content, layout.file_bytes)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        self.storage.put(f"{key_of(digest)}/{METADATA}", msgspec.json.encode(layout.metadata()))
        return Written(layout)

    def enter(self, written: Mapping[str, Written], reused: Iterable[str]) -> int:
        return sum(each.layout.file_bytes for each in written.values())

    def epoch(self) -> object:
        """In this order: a collector changes the token while it holds its lease, and before it deletes."""
        token = self.storage.get(_EPOCH)
        return object() if any(job.startswith(COLLECTOR) for job in self.storage.names(STAGING)) else token

    def begin_epoch(self) -> None:
        self.storage.put(_EPOCH, unique_name().encode())
