"""Writes one array a window at a time. Going through zarr would cost 20 times as much for a small one."""

import os
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import msgspec

from ingest.buffers import WINDOW_BYTES, Buffer, regrouped
from ingest.storage.direct import write_direct
from ingest.tensor_store.layout import CHUNK_BYTES, METADATA, Layout

_WORTH_COMPRESSING = 0.95
"""A compressed array cannot be mapped, so it must be smaller than this part of the raw one."""
_TRIAL_BYTES = 2 * WINDOW_BYTES


def write_array(
    folder: Path, layout: Layout, chunks: Callable[[], Iterable[Buffer]], *, compress: bool
) -> Layout:
    """Write the bytes of `chunks()` as a new folder, which is durable once it and its files are synced."""
    folder.mkdir()
    compress &= layout.dtype != "string" and layout.chunk_bytes <= WINDOW_BYTES
    with open(path := folder / layout.chunk_name, "wb") as file:
        if compress and _write_compressed(file, layout, chunks()):
            layout = msgspec.structs.replace(layout, compressed_bytes=file.tell(), bare_keys=True)
            path.rename(folder / layout.chunk_name)
        else:
            _write_raw(file, layout, chunks())
    (folder / METADATA).write_bytes(msgspec.json.encode(layout.metadata()))
    return layout


def _start_writeback(file: BinaryIO) -> None:
    """Have the disk work while the next bytes are read, and not only at the final sync."""
    if file.tell() >= CHUNK_BYTES and hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _write_raw(file: BinaryIO, layout: Layout, chunks: Iterable[Buffer]) -> None:
    if layout.nbytes > CHUNK_BYTES:
        write_direct(file.fileno(), chain(chunks, [layout.ending()]))
    else:
        file.writelines(chain(chunks, [layout.ending()]))


def _write_compressed(file: BinaryIO, layout: Layout, chunks: Iterable[Buffer]) -> bool:
    """Leaves the file empty, and says so, as soon as compression turns out to save little."""
    from ingest.tensor_store.compression import compress

    sizes = []
    for chunk in regrouped(chunks, layout.chunk_bytes):
        sizes.append(file.write(compress(chunk.ljust(layout.chunk_bytes, b"\0"), layout.width)))
        _start_writeback(file)
        taken = min(len(sizes) * layout.chunk_bytes, layout.nbytes)
        if taken >= min(_TRIAL_BYTES, layout.nbytes) and file.tell() > taken * _WORTH_COMPRESSING:
            file.seek(0)
            file.truncate()
            return False
    file.write(layout.index(sizes))
    return True
