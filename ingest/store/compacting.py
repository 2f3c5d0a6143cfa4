"""Makes the residue of one tensor, and proves it before anyone else can see it."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import msgspec

from ingest.errors import Code, IngestError
from ingest.ir import DType
from ingest.storage.base import Storage
from ingest.storage.direct import write_new
from ingest.storage.files import sync, writing
from ingest.storage.folder import Folder
from ingest.storage.parallel import on_all_cores
from ingest.store.arrays import Store
from ingest.store.layout import INDEX_ENTRY, METADATA, regrouped
from ingest.store.planes import encode
from ingest.store.reading import StoredData, read_range
from ingest.store.residues import ABSENT, ALONE, CHUNK_NAME, Residue


def add_residue(
    store: Store, planned: Residue, scratch: Path, most_bytes: float, checkpoint: Callable[[], None]
) -> int | None:
    """Returns the bytes that it takes. None if they would be too many, and then it is not added.

    In a folder, it waits in `scratch` for `move_in`.
    """
    storage, folder = store.storage, scratch / planned.digest
    draft = Folder(folder)
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        with writing(scratch):
            folder.mkdir()
            file_bytes = write_new(folder / CHUNK_NAME, _shard(store, planned, checkpoint))
        residue = msgspec.structs.replace(planned, file_bytes=file_bytes)
        metadata = msgspec.json.encode(residue.metadata())
        if (size := residue.file_bytes + len(metadata)) > most_bytes:
            return None
        if isinstance(storage, Folder):
            _prove(store, residue, draft, CHUNK_NAME, checkpoint)
            with writing(storage.path):
                storage.owner.write(folder / METADATA, metadata)
                storage.owner.adopt(folder, folder / CHUNK_NAME)
            cleanup.pop_all()
        else:
            key = f"{residue.key}/{CHUNK_NAME}"
            storage.put_stream(key, lambda: draft.stream(CHUNK_NAME) or (), residue.file_bytes)
            _prove(store, residue, storage, key, checkpoint)
            storage.put(f"{residue.key}/{METADATA}", metadata)
        return size


def _shard(store: Store, residue: Residue, checkpoint: Callable[[], None]) -> Iterator[bytes]:
    """Both tensors are checked: a delta against a damaged base would break once that is healed."""
    base = () if residue.base == ALONE else StoredData.open(store, residue.base).chunks()
    blocks = regrouped(StoredData.open(store, residue.digest).chunks(), residue.block_bytes)
    pairs = (
        (block, other[: len(block)]) for block, other in zip(blocks, residue.base_blocks(base), strict=False)
    )
    index, position = bytearray(), 0
    for chunks in on_all_cores(lambda pair: encode(*pair, residue.element, residue.count), pairs):
        checkpoint()
        for chunk in chunks:
            index += INDEX_ENTRY.pack(position, len(chunk)) if chunk else INDEX_ENTRY.pack(ABSENT, ABSENT)
            position += len(chunk)
            yield chunk
    for _ in base:  # a longer one is checked at its end
        pass
    yield bytes(index)


def _prove(store: Store, residue: Residue, holder: Storage, key: str, checkpoint: Callable[[], None]) -> None:
    hasher = StoredData(store, residue.digest, DType[residue.dtype.upper()], residue.shape).hasher()
    for block in residue.windows(holder, partial(read_range, store), 0, residue.nbytes, key):
        checkpoint()
        hasher.update(block)
    if hasher.hexdigest() != residue.digest:
        problem = f"the delta of the tensor {residue.digest} did not read back as it was written"
        raise IngestError(Code.DAMAGED, f"{problem}, so the tensor stays as it was: check the disk")


def make_durable(storage: Storage, residues: Iterable[Residue]) -> None:
    """In a folder, a residue is whole once it has moved in, but a power cut could take its name."""

    def sync_unless_collected(folder: Path) -> None:
        with writing(root), suppress(FileNotFoundError):
            sync([root / folder])

    if path := storage.path:
        root, folders = path, {folder for residue in residues for folder in Path(residue.key).parents}
        list(on_all_cores(sync_unless_collected, folders))


def move_in(storage: Storage, residues: Sequence[Residue], scratch: Path) -> None:
    """All at once, since a disk serves many syncs in the time of one."""
    if isinstance(storage, Folder):
        with writing(storage.path):
            sync(scratch / each.digest / name for each in residues for name in (CHUNK_NAME, METADATA, ""))
            for residue in residues:
                storage.owner.make_folder((target := storage.path / residue.key).parent)
                (scratch / residue.digest).rename(target)
