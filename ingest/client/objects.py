"""Reads the objects of a service's registry, through its routes under /v1/storage."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import httpx2

from ingest.client.connection import Connection
from ingest.net.resume import Body, read_resumably
from ingest.storage.base import ObjectReader, StoredObject, TaggedObject
from ingest.storage.parallel import in_parallel

_T = TypeVar("_T")
_R = TypeVar("_R")

_NO_SUCH_OBJECT = 204


class ServiceObjects(ObjectReader):
    """The objects that a service lets its clients read."""

    def __init__(self, service: Connection) -> None:
        self._service = service
        self.url = service.url

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        def attempt() -> bytes | None:
            with self._object(key, start, length) as response:
                return None if response is None else backoff.deadline.read(response.iter_bytes())

        return (backoff := self._service.backoff()).retry(attempt)

    def stream(self, key: str) -> Iterator[bytes] | None:
        @contextmanager
        def open_at(offset: int) -> Iterator[Body[Iterable[bytes]] | None]:
            with self._object(key, offset, None) as response:
                # The version is a constant, since whoever reads an object checks it against its digest.
                yield None if response is None else Body(response.iter_bytes(), offset, None, key)

        return read_resumably(open_at, self._service.backoff())

    @contextmanager
    def _object(self, key: str, start: int, length: int | None) -> Iterator[httpx2.Response | None]:
        query = {"key": key, "start": start} | ({} if length is None else {"length": length})
        with self._service.request("GET", "/v1/storage/object", params=query) as response:
            if response.status_code == _NO_SUCH_OBJECT:
                yield None
            elif response.headers.get("Content-Type") == "application/octet-stream":
                yield response
            else:
                raise self._service.not_a_service()

    def names(self, folder: str) -> list[str]:
        return self._service.call("GET", "/v1/storage/names", list[str], params={"folder": folder})

    def walk(self, folder: str) -> Iterator[StoredObject]:
        found = self._service.call(
            "GET", "/v1/storage/entries", list[StoredObject], params={"folder": folder}
        )
        return iter(found)

    def tagged(self, folder: str) -> list[TaggedObject]:
        return self._service.call("GET", "/v1/storage/tags", list[TaggedObject], params={"folder": folder})

    def map(self, function: Callable[[_T], _R], items: Iterable[_T]) -> Iterator[_R]:
        return in_parallel(function, items)
