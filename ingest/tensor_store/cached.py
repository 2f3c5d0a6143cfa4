"""The store of a bucket or a service, whose arrays are read through the local cache."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Self

from ingest.cancellation import Cancellation, Cancelled, is_cancelled
from ingest.errors import Code, IngestError, tolerating
from ingest.storage.base import ObjectReader
from ingest.tensor_store.arrays import Store, damaged, key_of, stored_layout
from ingest.tensor_store.cache import Cache, Download
from ingest.tensor_store.deltas import Delta, Vanished, plain_or_delta
from ingest.tensor_store.layout import Layout

_STOP_SECONDS = 0.5


class _NoRoom(Exception):
    pass


class CachedStore(Store):
    """Reads the arrays of a bucket or a service through the local `cache`."""

    reads_in_place = False
    threads, transfers = 8, 16

    def __init__(self, storage: ObjectReader, cache: Cache) -> None:
        self.storage = storage
        self.cache = cache
        self.path = cache.store.path
        self._ahead: dict[str, int] = {}
        """The sizes of the arrays that were fetched for a reader that has not got to them."""
        self._moved = threading.Condition()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.storage, self.cache)

    def layout(self, digest: str) -> Layout:
        try:
            return self.cache.store.layout(digest)
        except IngestError:
            return stored_layout(self.storage, digest)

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
        """A delta is decoded on its way, so that the cache has only plain arrays. `admit` may refuse."""
        from ingest.tensor_store.stored_data import read_range

        found = plain_or_delta(self.storage, digest, partial(self._download_plain, digest, admit))
        if not isinstance(found, Delta):
            return found
        admit(layout := found.layout)
        windows = found.windows(self.storage, partial(read_range, self), 0, found.nbytes)
        return layout, chain(windows, [layout.ending()])

    def _download_plain(self, digest: str, admit: Callable[[Layout], None]) -> Download:
        admit(layout := stored_layout(self.storage, digest))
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
        queue, ended = deque(wanted), Cancellation()
        threads = [
            threading.Thread(target=ended.context().run, args=(self._fetch_ahead, queue), daemon=True)
            for _ in range(min(self.transfers, len(wanted) - 1))
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            with self._moved:
                ended.cancel()
                for digest in wanted:
                    self._ahead.pop(digest, None)
                self._moved.notify_all()
            for thread in set(threads) - {threading.current_thread()}:
                thread.join(_STOP_SECONDS)  # or the program might end in the middle of a download

    def _fetch_ahead(self, queue: deque[str]) -> None:
        """Download these arrays into a part of the cache: more would push out what is yet to be read."""

        def admit(digest: str, layout: Layout) -> None:
            with self._moved:
                if digest not in self._ahead or sum(self._ahead.values()) + layout.file_bytes > room:
                    raise _NoRoom
                self._ahead[digest] = layout.file_bytes

        room = self.cache.limit // 2
        while True:
            with self._moved:
                self._moved.wait_for(lambda: is_cancelled() or sum(self._ahead.values()) <= room // 2)
                if is_cancelled() or not queue:
                    return
                self._ahead[digest := queue.popleft()] = 0
            with suppress(IngestError, _NoRoom, Cancelled):  # it is left to the reader
                self.cache.get(digest, partial(self._download, digest, partial(admit, digest)))

    @contextmanager
    def uncached(self) -> Iterator[Self]:
        with self.cache.temporary() as cache:
            yield type(self)(self.storage, cache)

    def holds(self, digest: str) -> bool:
        with tolerating(Code.DAMAGED):
            layout = stored_layout(self.storage, digest)
            size = dict(self.storage.walk(key_of(digest))).get(f"{key_of(digest)}/{layout.chunk_name}", 0)
            return size > 0 if layout.compressed_bytes else size == layout.file_bytes
        return False
