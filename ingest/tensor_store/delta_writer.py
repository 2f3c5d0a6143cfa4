"""Makes the delta of one tensor, and proves it before anyone else can see it."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import msgspec

from ingest.buffers import regrouped
from ingest.errors import Code, IngestError
from ingest.ir import DType
from ingest.storage.base import ObjectReader
from ingest.storage.direct import write_new
from ingest.storage.files import writing
from ingest.storage.parallel import on_all_cores
from ingest.tensor_store.arrays import DELTA_CHUNK, Store, WritableStore
from ingest.tensor_store.deltas import ABSENT, ALONE, Delta
from ingest.tensor_store.layout import INDEX_ENTRY
from ingest.tensor_store.planes import encode
from ingest.tensor_store.stored_data import StoredData, read_range


def add_delta(
    store: WritableStore, planned: Delta, scratch: Path, most_bytes: float, checkpoint: Callable[[], None]
) -> int | None:
    """Write a delta for `enter_deltas`, and return its size. None if that is over `most_bytes`."""
    folder = scratch / planned.digest
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        with writing(scratch):
            folder.mkdir()
            file_bytes = write_new(folder / DELTA_CHUNK, _shard(store, planned, checkpoint))
        delta = msgspec.structs.replace(planned, file_bytes=file_bytes)
        metadata = msgspec.json.encode(delta.metadata())
        if (size := delta.file_bytes + len(metadata)) > most_bytes:
            return None
        store.write_delta(delta.key, folder, metadata, partial(_prove, store, delta, checkpoint))
        cleanup.pop_all()
        return size


def enter_deltas(store: WritableStore, deltas: Iterable[Delta], scratch: Path) -> None:
    store.enter_deltas({delta.key: scratch / delta.digest for delta in deltas})


def _shard(store: Store, delta: Delta, checkpoint: Callable[[], None]) -> Iterator[bytes]:
    """Both tensors are checked: a delta against a damaged base would break once that is healed."""
    base = () if delta.base == ALONE else StoredData.open(store, delta.base).chunks()
    blocks = regrouped(StoredData.open(store, delta.digest).chunks(), delta.block_bytes)
    pairs = (
        (block, other[: len(block)]) for block, other in zip(blocks, delta.base_blocks(base), strict=False)
    )
    index, position = bytearray(), 0
    for chunks in on_all_cores(lambda pair: encode(*pair, delta.element, delta.count), pairs):
        checkpoint()
        for chunk in chunks:
            index += INDEX_ENTRY.pack(position, len(chunk)) if chunk else INDEX_ENTRY.pack(ABSENT, ABSENT)
            position += len(chunk)
            yield chunk
    for _ in base:  # a longer one is checked at its end
        pass
    yield bytes(index)


def _prove(
    store: Store, delta: Delta, checkpoint: Callable[[], None], holder: ObjectReader, key: str
) -> None:
    hasher = StoredData(store, delta.digest, DType[delta.dtype.upper()], delta.shape).hasher()
    for block in delta.windows(holder, partial(read_range, store), 0, delta.nbytes, key):
        checkpoint()
        hasher.update(block)
    if hasher.hexdigest() != delta.digest:
        problem = f"the delta of the tensor {delta.digest} did not read back as it was written"
        raise IngestError(Code.DAMAGED, f"{problem}, so the tensor stays as it was: check the disk")
