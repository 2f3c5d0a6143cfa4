"""A prefix in S3, Google Cloud Storage or Azure as a storage."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from blake3 import blake3
from obstore import exceptions

from ingest.cancellation import all_or_nothing, holding
from ingest.errors import Code, IngestError
from ingest.net.clouds import BucketClient, Failure, explained, obstore_for
from ingest.net.deadlines import DEFAULT_TIMEOUT, Deadline, Timeout, cleaning_up
from ingest.net.resume import Body, read_resumably
from ingest.net.retry import Backoff, TransientError
from ingest.net.urls import BucketUrl
from ingest.storage.base import Chunks, Put, Storage, StoredObject, TaggedObject
from ingest.storage.bucket_leases import BucketLeases, Dated
from ingest.storage.files import unique_name
from ingest.storage.parallel import in_parallel

if TYPE_CHECKING:
    from obstore import Attributes, GetOptions, GetResult, ObjectMeta, PutResult

_T = TypeVar("_T")
_R = TypeVar("_R")

_TRIES = 10  # more than for a source: one job makes thousands of requests, and fails if any of them does
_LEAST_CHUNK_BYTES = 1 << 16  # the least of a download that counts as progress
_PART_BYTES, _MOST_PARTS, _PARTS_AT_ONCE = 8 << 20, 9000, 2
# Any object can be replaced or deleted, and GCS serves a public one from its caches for an hour by default.
_UNCACHED: Attributes = {"Cache-Control": "no-cache"}


class Bucket(Storage):
    """A prefix in a bucket as a storage. `scratch` is the local folder for its jobs' files."""

    def __init__(self, url: str, scratch: Path, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._timeout = Timeout(timeout)
        self._place = BucketUrl.parse(url)
        self._scratch = scratch
        self.url = str(self._place).rstrip("/")
        if {"", ".", ".."} & {*self.url.split("/")[3:]} or not self.url.isprintable():
            problem = "a registry's prefix cannot have an empty part, a dot as a part, or a control character"
            raise IngestError(Code.INVALID_URL, problem)
        self._leases = BucketLeases(self, scratch)
        self._multipart = threading.Semaphore(2)  # each holds several parts in memory

    def __reduce__(self) -> tuple[object, ...]:
        return Bucket, (self.url, self._scratch, self._timeout.seconds)

    @property
    def leases(self) -> BucketLeases:
        return self._leases

    @cached_property
    def _client(self) -> BucketClient:
        return obstore_for(self._place, _TRIES, self._timeout.seconds)

    def _backoff(self, key: str, code: Code = Code.UNAVAILABLE) -> Backoff:
        return Backoff(f"{self.url}/{key}", code, _TRIES, self._timeout)

    def _request(self, key: str, attempt: Callable[[Deadline], _R], code: Code = Code.UNAVAILABLE) -> _R:
        """`attempt` tells the deadline of its progress, if it may take long."""
        backoff = self._backoff(key, code)
        return backoff.retry(partial(explained(backoff.url)(attempt), backoff.deadline))

    def _open(self, key: str, options: GetOptions | None = None) -> GetResult | None:
        try:
            return self._client.single.get(key, options=options)
        except FileNotFoundError as error:
            if Failure.of(error).cause:  # the bucket itself is missing
                raise
            return None

    def _open_after_failed_put(self, key: str) -> GetResult | None:
        """Open the object that a put has just failed to write, and retry this read alone.

        MinIO drops the connection after a put that it refuses, so repeating the put would break the read too.
        """
        return self._request(key, lambda _: self._open(key), Code.UNWRITABLE)

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        def attempt(deadline: Deadline) -> bytes | None:
            is_range = start > 0 or length is not None
            wanted: Any = {"offset": start} if length is None else (start, start + max(length, 1))
            try:
                found = self._open(key, {"range": wanted} if is_range else None)
            except exceptions.GenericError:  # stores differ in how they refuse a range past the end
                if not is_range or (
                    (found := self._open(key, {"head": True})) and found.meta["size"] > start
                ):
                    raise
                return None if found is None else b""
            return None if found is None else deadline.read(_chunks_of(found))[:length]

        return self._request(key, attempt)

    def get_dated(self, key: str) -> Dated | None:
        def attempt(deadline: Deadline) -> Dated | None:
            if (found := self._open(key)) is None:
                return None
            meta = found.meta
            tag = {name: value for name in ("e_tag", "version") if (value := meta.get(name))}
            return Dated(deadline.read(_chunks_of(found)), tag, meta["last_modified"].timestamp())

        return self._request(key, attempt)

    def get_tagged(self, key: str) -> tuple[bytes, object] | None:
        return (found := self.get_dated(key)) and (found.content, found.tag)

    def stream(self, key: str) -> Iterator[memoryview] | None:
        @contextmanager
        def open_at(offset: int) -> Iterator[Body[Iterable[memoryview]] | None]:
            with explained(backoff.url):
                if (found := self._open(key, {"range": {"offset": offset}} if offset else None)) is None:
                    yield None
                    return
                size = found.meta["size"]
                # The version is a constant: callers check the digest, and a racing writer changes the tag.
                yield Body(_chunks_of(found), offset, size, key)

        return read_resumably(open_at, backoff := self._backoff(key))

    def names(self, folder: str) -> list[str]:
        found = self._request(folder, lambda _: self._client.retrying.list_with_delimiter(folder or None))
        paths = [*found["common_prefixes"], *(meta["path"] for meta in found["objects"])]
        names = (path.rpartition("/")[2] for path in paths if path != folder)
        return [name for name in dict.fromkeys(names) if name and name[0] != "."]

    def walk(self, folder: str) -> Iterator[StoredObject]:
        return iter(self._listed(folder, lambda meta: StoredObject(meta["path"], meta["size"])))

    def tagged(self, folder: str) -> list[TaggedObject]:
        return self._listed(folder, lambda meta: TaggedObject(meta["path"], meta["size"], _tag_of(meta)))

    def _listed(self, folder: str, entry: Callable[[ObjectMeta], _R]) -> list[_R]:
        def attempt(deadline: Deadline) -> list[_R]:
            pages = deadline.receiving(self._client.retrying.list(folder or None, chunk_size=1000))
            return [entry(meta) for page in pages for meta in page if "/." not in f"/{meta['path']}"]

        return self._request(folder, attempt)

    def put(self, key: str, content: bytes, *, durable: bool = True) -> None:
        self._put_whole(key, content)

    def _put_whole(self, key: str, content: bytes) -> str:
        def send(deadline: Deadline) -> PutResult:
            return self._client.single.put(key, content, attributes=_UNCACHED, use_multipart=False)

        return self._overwrite(key, lambda: [content], send)

    def put_stream(self, key: str, chunks: Chunks, size: int) -> str:
        def send(deadline: Deadline) -> PutResult:
            part_bytes = max(_PART_BYTES, size // _MOST_PARTS)
            return self._client.retrying.put(
                key,
                deadline.sending(chunks()),
                attributes=_UNCACHED,
                chunk_size=part_bytes,
                max_concurrency=_PARTS_AT_ONCE,
            )

        if size <= 2 * _PART_BYTES + (1 << 20):
            return self._put_whole(key, b"".join(chunks()))
        with holding(self._multipart):
            return self._overwrite(key, chunks, send)

    def _overwrite(self, key: str, chunks: Chunks, send: Callable[[Deadline], PutResult]) -> str:
        """Retry `send` until the object has the bytes of `chunks`, whoever wrote them. Returns its tag.

        Writers of one tensor get in each other's way: Azure discards the blocks of all but the first to
        finish, and GCS takes one write a second to a name. By retries alone, one would succeed in each round.
        """

        def attempt(deadline: Deadline) -> str:
            try:
                return _tag_of(send(deadline))
            except (FileNotFoundError, exceptions.BaseError) as error:
                failure = Failure.of(error)
                may_have_rival = failure.broken_upload or failure.status == 429
                if may_have_rival and (found := self._open_after_failed_put(key)):
                    tag = _tag_of(found.meta)
                    if _digest(deadline.receiving(_chunks_of(found))) == _digest(deadline.sending(chunks())):
                        return tag
                raise

        return self._request(key, attempt, Code.UNWRITABLE)

    def put_if_unchanged(self, key: str, content: bytes, tag: object) -> bool:
        def attempt(deadline: Deadline) -> bool:
            mode: Any = "create" if tag is None else tag
            try:
                self._client.single.put(key, content, mode=mode, attributes=_UNCACHED, use_multipart=False)
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError, FileNotFoundError) as error:
                # A put whose answer was lost is tried again, and then loses to itself.
                found = self._open_after_failed_put(key)
                if found is not None and deadline.read(_chunks_of(found)) == content:
                    return True
                # S3 answers 409 while a rival's put is under way, and that one may yet fail.
                is_race = found is None if tag is None else isinstance(error, exceptions.AlreadyExistsError)
                if is_race:
                    raise TransientError("another write to it is under way") from None
                return False
            except (NotImplementedError, exceptions.NotSupportedError):
                raise self._unconditional() from None
            except exceptions.GenericError as error:
                if Failure.of(error).status == 501:
                    raise self._unconditional() from None
                raise
            return True

        return self._request(key, attempt, Code.UNWRITABLE)

    def _unconditional(self) -> IngestError:
        problem = f"the store at {self.url} lacks conditional puts, so its writers could overwrite each other"
        return IngestError(Code.UNSUPPORTED, f"{problem}: use one that honours If-None-Match and If-Match")

    def check_conditions(self) -> None:
        """Test the conditional puts, since some stores accept their headers and ignore them."""
        key = f".{unique_name()}"
        try:
            with all_or_nothing():
                self.put_if_absent(key, b"first")
            _, tag = self.get_tagged(key) or (None, None)
            puts = (b"rival", None), (b"second", tag), (b"stale", tag)
            if [self.put_if_unchanged(key, *put) for put in puts] != [False, True, False]:
                raise self._unconditional()
        finally:
            with cleaning_up():
                self.delete(key)

    def put_all_if_absent(self, puts: Sequence[Put]) -> list[bool | IngestError]:
        def put(each: Put) -> bool | IngestError:
            try:
                self.leases.check(each.lease)
                return self.put_if_absent(each.key, each.content)
            except IngestError as error:
                return error

        return list(self.map(put, puts))

    def delete(self, key: str, guard: Callable[[], None] = lambda: None) -> None:
        """Delete an object, if there is one. `guard` is called right before each try, and may raise."""

        def attempt(deadline: Deadline) -> None:
            guard()
            with suppress(FileNotFoundError):
                self._client.single.delete(key)

        self._request(key, attempt, Code.UNWRITABLE)

    def map(self, function: Callable[[_T], _R], items: Iterable[_T]) -> Iterator[_R]:
        return in_parallel(function, items)


def _chunks_of(found: GetResult) -> Iterator[memoryview]:
    return map(memoryview, found.stream(_LEAST_CHUNK_BYTES))


def _tag_of(found: ObjectMeta | PutResult) -> str:
    """The ETag without its quotes, which Azure leaves out of a listing."""
    return (found["e_tag"] or "").strip('"')


def _digest(chunks: Iterable[bytes | memoryview]) -> bytes:
    hasher = blake3()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.digest()
