"""Spools a stream to a file while the scanner follows behind it."""

from collections.abc import AsyncIterable, Callable
from pathlib import Path

import aiofiles
import anyio

from ingest.options import Limits
from ingest.wire.scanner import UNKNOWN_SIZE, Outline, Payload, Scanner

_WRITE_BYTES = 1 << 20


async def spool(
    chunks: AsyncIterable[bytes],
    path: Path,
    limits: Limits,
    on_progress: Callable[[int, list[Payload]], None] = lambda written, payloads: None,
) -> Outline:
    """Write `chunks` to the new file `path`, and stop as soon as they turn out to be no model.

    `on_progress` gets the number of bytes in the file and the payloads found so far. The last payload's
    data may still be on its way, and a stream that ends inside it is refused by the scan of the whole file.
    """
    scanner = Scanner(UNKNOWN_SIZE, limits)
    walk = scanner.scan()
    offset, length = next(walk)
    stream = aiter(chunks)
    written, ended = 0, False
    file = await aiofiles.open(path, "x+b")
    try:
        while True:
            while not ended and written < offset + length:
                batch = bytearray()
                while not ended and len(batch) < min(_WRITE_BYTES, offset + length - written):
                    chunk = await anext(stream, None)
                    ended = chunk is None
                    batch += chunk or b""
                await file.seek(written)
                written += await file.write(batch)
                await file.flush()
                on_progress(written, scanner.payloads)
            await file.seek(min(offset, written))
            offset, length = walk.send(await file.read(length))
    except StopIteration as done:
        outline: Outline = done.value
        return outline
    finally:
        with anyio.CancelScope(shield=True):  # else a cancelled upload would leave the file open
            await file.close()
