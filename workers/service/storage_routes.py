"""The routes by which a client reads the registry's objects, as it would in a bucket."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from ingest.registry.format import format1
from ingest.storage.base import ObjectReader, StoredObject, TaggedObject
from workers.service.context import Running
from workers.service.description import gives, streams
from workers.service.downloads import BYTES
from workers.service.messages import invalid, reply
from workers.service.roles import needs

router = APIRouter(tags=["storage"])

# Not jobs, leases or receipts, which hold other people's uploads, secrets in URLs and the server's paths.
_SHARED = re.compile(
    r"registry\.json|lineage|(models|values|deltas|journal|damaged)(/(?!\.)[!-.0-~]{1,255}){0,4}"
)
_PIECE_BYTES = 8 << 20
_UNCACHED = {"Cache-Control": "no-store"}

_Count = Annotated[int, Query(ge=0, lt=1 << 50)]


def _storage(shared: Running, key: str) -> ObjectReader:
    if not _SHARED.fullmatch(key) or format1.is_private(key):
        raise invalid(f"{key!r} is none of the keys that a client can read")
    return shared.registry.repository.storage


def _pieces(storage: ObjectReader, key: str, start: int, stop: int) -> Iterator[bytes]:
    """None at all if there is no such object."""
    while (piece := storage.get(key, start, min(_PIECE_BYTES, stop - start))) is not None:
        yield piece
        if len(piece) < _PIECE_BYTES or (start := start + len(piece)) == stop:
            return


@router.get("/v1/storage/object", **streams(BYTES))
@needs("read")
async def get_object(
    shared: Running, key: str, start: _Count = 0, length: _Count = (1 << 50) - 1
) -> Response:
    """An object of the registry's format, or a range of it, unchecked. 204 if there is none."""
    pieces = _pieces(_storage(shared, key), key, start, start + length)
    if (first := await shared.registry.run(lambda: next(pieces, None))) is None:
        return Response(None, 204, _UNCACHED)
    if len(first) < _PIECE_BYTES:
        return Response(first, 200, _UNCACHED, BYTES)
    return StreamingResponse(shared.registry.stream(chain([first], pieces)), 200, _UNCACHED, BYTES)


@router.get("/v1/storage/names", **gives(list[str]))
@needs("read")
async def list_names(shared: Running, folder: str) -> Response:
    """The objects and folders right under `folder`."""
    return reply(await shared.registry.run(_storage(shared, folder).names, folder), 200, _UNCACHED)


@router.get("/v1/storage/entries", **gives(list[StoredObject]))
@needs("read")
async def list_entries(shared: Running, folder: str) -> Response:
    """The key and the size of every object under `folder`."""
    storage = _storage(shared, folder)
    return reply(await shared.registry.run(lambda: [*storage.walk(folder)]), 200, _UNCACHED)


@router.get("/v1/storage/tags", **gives(list[TaggedObject]))
@needs("read")
async def list_tags(shared: Running, folder: str) -> Response:
    """As `entries`, with a tag that an overwrite changes, and whether the tag is old enough to rely on."""
    return reply(await shared.registry.run(_storage(shared, folder).tagged, folder), 200, _UNCACHED)
