"""A prefix in S3, Google Cloud Storage or Azure as a storage."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from obstore import exceptions

from ingest.errors import Code, IngestError
from ingest.storage.base import Chunks, Commit, Storage, StoredObject
from ingest.storage.bucket_leases import BucketLeases, Dated
from ingest.storage.clouds import BucketClient, explained, obstore_for
from ingest.storage.faults import Backoff, PassingFault
from ingest.storage.files import unique_name
from ingest.storage.parallel import in_parallel
from ingest.storage.places import BucketUrl

if TYPE_CHECKING:
    from obstore import GetOptions, GetResult

_T = TypeVar("_T")
_R = TypeVar("_R")

_QUICK_RETRIES = 3  # obstore's own, before each of ours: only they can repeat one part of an upload
_STREAM_BYTES = 1 << 20
_PART_BYTES, _MOST_PARTS, _PARTS_AT_ONCE = 8 << 20, 9000, 2
_LOST_RACE = (exceptions.AlreadyExistsError, exceptions.PreconditionError)
_ABSENT = (FileNotFoundError, exceptions.NotFoundError)


def _content(found: GetResult) -> bytes:
    """obstore resumes a broken answer, and then fails if the object has gone. A new request will tell."""
    try:
        return bytes(found.bytes())
    except (FileNotFoundError, exceptions.BaseError):
        raise PassingFault("the answer was cut short") from None


class Bucket(Storage):
    """A prefix in a bucket as a storage. `scratch` is the local folder for its jobs' files."""

    def __init__(self, url: str, scratch: Path) -> None:
        self._place = BucketUrl.parse(url)
        self._scratch = scratch
        self.url = str(self._place).rstrip("/")
        if {"", ".", ".."} & {*self.url.split("/")[3:]} or not self.url.isprintable():
            problem = "a registry's prefix cannot have an empty part, a dot as a part, or a control character"
            raise IngestError(Code.INVALID_URL, problem)
        self._leases = BucketLeases(self, scratch)
        self._multipart = threading.Semaphore(2)  # each holds several parts in memory

    def __reduce__(self) -> tuple[object, ...]:
        return Bucket, (self.url, self._scratch)

    @property
    def leases(self) -> BucketLeases:
        return self._leases

    @cached_property
    def _client(self) -> BucketClient:
        return obstore_for(self._place, retries=_QUICK_RETRIES)

    def _request(self, key: str, attempt: Callable[[], _R], code: Code = Code.UNAVAILABLE) -> _R:
        @explained(url := f"{self.url}/{key}")
        def explained_attempt() -> _R:
            return attempt()

        return Backoff(url, code).retry(explained_attempt)

    def _open(self, key: str, options: GetOptions | None = None) -> GetResult | None:
        try:
            return self._client.get(key, options=options)
        except _ABSENT as error:
            if "NoSuchBucket" in str(error) or "ContainerNotFound" in str(error):
                raise
            return None

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        def attempt() -> bytes | None:
            wanted: Any = {"offset": start} if length is None else (start, start + max(length, 1))
            try:
                found = self._open(key, {"range": wanted} if start or length is not None else None)
            except exceptions.GenericError:  # stores differ in how they refuse a range past the end
                if (found := self._open(key, {"head": True})) is None or found.meta["size"] > start:
                    raise
                return b""
            return None if found is None else _content(found)[:length]

        return self._request(key, attempt)

    def get_dated(self, key: str) -> Dated | None:
        def attempt() -> Dated | None:
            if (found := self._open(key)) is None:
                return None
            meta = found.meta
            tag = {name: value for name in ("e_tag", "version") if (value := meta.get(name))}
            return Dated(_content(found), tag, meta["last_modified"].timestamp())

        return self._request(key, attempt)

    def get_tagged(self, key: str) -> tuple[bytes, object] | None:
        return (found := self.get_dated(key)) and (found.content, found.tag)

    def stream(self, key: str) -> Iterator[memoryview] | None:
        found = self._request(key, lambda: self._open(key))
        return None if found is None else self._resuming(key, found)

    def _resuming(self, key: str, found: GetResult) -> Iterator[memoryview]:
        """An object's bytes, over as many requests as it takes. If it is replaced, its digest will tell."""
        size, position = found.meta["size"], 0
        chunks: Iterator[Any] | None = iter(found.stream(_STREAM_BYTES))

        def attempt() -> memoryview:
            nonlocal chunks
            current, chunks = chunks, None
            if current is None:
                rest = self._client.get(key, options={"range": {"offset": position}})
                current = iter(rest.stream(_STREAM_BYTES))
            if (chunk := next(current, None)) is None:
                raise PassingFault("the answer was cut short")
            chunks = current
            return memoryview(chunk)

        while position < size:
            position += len(chunk := self._request(key, attempt))
            yield chunk

    def names(self, folder: str) -> list[str]:
        found = self._request(folder, lambda: self._client.list_with_delimiter(folder or None))
        paths = [*found["common_prefixes"], *(meta["path"] for meta in found["objects"])]
        names = (path.rpartition("/")[2] for path in paths if path != folder)
        return [name for name in dict.fromkeys(names) if name and name[0] != "."]

    def walk(self, folder: str) -> Iterator[StoredObject]:
        def attempt() -> list[StoredObject]:
            pages = self._client.list(folder or None, chunk_size=1000)
            return [StoredObject(meta["path"], meta["size"]) for page in pages for meta in page]

        return (entry for entry in self._request(folder, attempt) if "/." not in f"/{entry.key}")

    def put(self, key: str, content: bytes, *, durable: bool = True) -> None:
        self._request(key, lambda: self._client.put(key, content, use_multipart=False), Code.UNWRITABLE)

    def put_stream(self, key: str, chunks: Chunks, size: int) -> None:
        if size <= 2 * _PART_BYTES + (1 << 20):
            return self.put(key, b"".join(chunks()))
        part_bytes = max(_PART_BYTES, size // _MOST_PARTS)
        with self._multipart:
            self._request(
                key,
                lambda: self._client.put(
                    key, iter(chunks()), chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE
                ),
                Code.UNWRITABLE,
            )
        return None

    def put_if_unchanged(self, key: str, content: bytes, tag: object) -> bool:
        def attempt() -> bool:
            mode: Any = "create" if tag is None else tag
            try:
                self._client.put(key, content, mode=mode, use_multipart=False)
            except (*_LOST_RACE, *_ABSENT):
                # A put whose answer was lost is tried again, and then loses to itself.
                if (found := self._open(key)) is None and tag is None:
                    raise PassingFault("another write to it is under way") from None
                return found is not None and _content(found) == content
            except (NotImplementedError, exceptions.NotSupportedError):
                raise self._unconditional() from None
            except exceptions.GenericError as error:
                if "status code: 501" in str(error):
                    raise self._unconditional() from None
                if "status code: 409" in str(error):
                    raise PassingFault("another write to it is under way") from None
                raise
            return True

        return self._request(key, attempt, Code.UNWRITABLE)

    def _unconditional(self) -> IngestError:
        problem = f"the store at {self.url} lacks conditional puts, so its writers could overwrite each other"
        return IngestError(Code.UNSUPPORTED, f"{problem}: use one that honours If-None-Match and If-Match")

    def check_conditions(self) -> None:
        """Some stores take the conditions and ignore them."""
        key = f".{unique_name()}"
        self.put_if_absent(key, b"first")
        try:
            _, tag = self.get_tagged(key) or (None, None)
            puts = (b"rival", None), (b"second", tag), (b"stale", tag)
            if [self.put_if_unchanged(key, *put) for put in puts] != [False, True, False]:
                raise self._unconditional()
        finally:
            with suppress(IngestError):
                self.delete(key)

    def commit(self, commits: Sequence[Commit]) -> list[bool | IngestError]:
        def put(commit: Commit) -> bool | IngestError:
            try:
                if self.leases.is_lost(commit.job):
                    raise self.leases.lost()
                return self.put_if_absent(commit.key, commit.content)
            except IngestError as error:
                return error

        return list(self.map(put, commits))

    def delete(self, key: str, guard: Callable[[], None] = lambda: None) -> None:
        """`guard` is called right before each try."""

        def attempt() -> None:
            guard()
            with suppress(*_ABSENT):
                self._client.delete(key)

        self._request(key, attempt, Code.UNWRITABLE)

    def map(self, function: Callable[[_T], _R], items: Iterable[_T]) -> Iterator[_R]:
        return in_parallel(function, items)
