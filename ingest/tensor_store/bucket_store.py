"""The store of a bucket, whose arrays are written straight to their places."""

import shutil
from collections.abc import Container, Iterable, Mapping
from itertools import chain
from pathlib import Path

import msgspec
from blake3 import blake3

from ingest.errors import Code, tolerating
from ingest.storage.base import Chunks, Storage
from ingest.storage.files import unique_name, writing
from ingest.storage.folder import Folder
from ingest.storage.leases import COLLECTOR, STAGING
from ingest.tensor_store.arrays import (
    DELTA_CHUNK,
    DeltaCheck,
    Found,
    WritableStore,
    Written,
    key_of,
    listed_etags,
    stored_layout,
)
from ingest.tensor_store.cached import CachedStore
from ingest.tensor_store.layout import METADATA, Layout

_EPOCH = "collected"


class BucketStore(CachedStore, WritableStore):
    """Writes arrays to a bucket, and reads them through the local cache."""

    storage: Storage
    small_bytes = 1 << 18  # an array costs three requests, which take longer than sending this much

    def examine(self, digest: str, suspects: Container[str]) -> Found | None:
        """Downloads no tensor: an array is sound if its chunk file still has the tag that its writer saw."""
        with tolerating(Code.DAMAGED):
            layout = stored_layout(self.storage, digest)
            tags = listed_etags(self.storage, digest)
            tag = tags.get(f"{key_of(digest)}/{layout.chunk_name}")
            if digest in suspects or tag is None:
                return Found(layout, "damaged")
            return Found(layout, "sound" if layout == _sealed(digest, layout, tag) else "unproven", tags)
        return None

    def write(self, digest: str, layout: Layout, chunks: Chunks, scratch: Path, *, compress: bool) -> Written:
        """The metadata goes last. Whichever racing writer's stays, the chunk file that it names is there."""
        from ingest.tensor_store.array_writer import write_array

        def content() -> Iterable[bytes | memoryview]:
            if compress:
                return Folder(folder).stream(layout.chunk_name) or ()
            return chain(chunks(), [layout.ending()])

        folder = scratch / unique_name()
        try:
            if compress:  # only a trial tells how it will be encoded
                with writing(scratch):
                    layout = write_array(folder, layout, chunks, compress=True)
            chunk, metadata = (f"{key_of(digest)}/{name}" for name in (layout.chunk_name, METADATA))
            tags = {chunk: self.storage.put_stream(chunk, content, layout.file_bytes)}
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        layout = _sealed(digest, layout, tags[chunk])
        text = msgspec.json.encode(layout.metadata())
        tags[metadata] = self.storage.put_stream(metadata, lambda: [text], len(text))
        return Written(layout, etags=tags)

    def enter(self, written: Mapping[str, Written], reused: Iterable[str]) -> int:
        return sum(each.layout.file_bytes for each in written.values())

    def write_delta(self, key: str, folder: Path, metadata: bytes, check: DeltaCheck) -> None:
        chunk, size = f"{key}/{DELTA_CHUNK}", (folder / DELTA_CHUNK).stat().st_size
        self.storage.put_stream(chunk, lambda: Folder(folder).stream(DELTA_CHUNK) or (), size)
        shutil.rmtree(folder, ignore_errors=True)
        check(self.storage, chunk)
        self.storage.put(f"{key}/{METADATA}", metadata)

    def enter_deltas(self, folders: Mapping[str, Path]) -> None:
        """They are in place once they are written."""

    def epoch(self) -> object:
        """The token that each `gc` changes, or a unique value while one runs. Read the token first."""
        token = self.storage.get(_EPOCH)
        return (
            object() if any(lease.startswith(COLLECTOR) for lease in self.storage.names(STAGING)) else token
        )

    def begin_epoch(self) -> None:
        self.storage.put(_EPOCH, unique_name().encode())


def _sealed(digest: str, layout: Layout, tag: str) -> Layout:
    """The seal covers the attributes too, since a wrong dtype or shape damages a tensor just as much."""
    covered = [digest, tag, layout.dtype, layout.shape, layout.nbytes, layout.split, layout.compressed_bytes]
    return msgspec.structs.replace(layout, seal=blake3(msgspec.json.encode(covered)).hexdigest())
