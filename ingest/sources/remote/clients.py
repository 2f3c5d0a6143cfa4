"""Turns a URL into the models that it stands for, with clients that last as long as the pipeline."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from ingest.errors import Code, IngestError
from ingest.net.urls import BUCKET_SCHEMES, BucketUrl, needs_extra, scheme_of
from ingest.sources.entries import Entry
from ingest.sources.naming import name_of_file
from ingest.sources.remote_files import AllowUrl, RemoteFolder
from ingest.sources.selection import Selection

if TYPE_CHECKING:
    import httpx2

    from ingest.net.clouds import BucketClient

_BUCKETS_KEPT = 32


class Clients:
    """The connections with which one pipeline reaches remote sources."""

    def __init__(self) -> None:
        self._web: httpx2.AsyncClient | None = None
        self._lock = threading.Lock()
        self._connect = lru_cache(_BUCKETS_KEPT)(_connect)

    async def aclose(self) -> None:
        client, self._web = self._web, None
        if client is not None:
            await client.aclose()

    def expand(self, url: str, selection: Selection, allow: AllowUrl | None) -> Iterator[Entry]:
        """At least one entry, lazily. This blocks, on a worker thread of the pipeline's event loop."""
        scheme = scheme_of(url)
        try:
            with _setup_errors(scheme):
                yield from self._entries(scheme, url, selection, allow)
        except IngestError as error:
            yield Entry(f"{scheme}://…", "", error)  # any part of the URL may be secret

    def listing(self, url: str, allow: AllowUrl | None) -> RemoteFolder:
        """All files at a hub's or a bucket's URL: none if it names a file. This blocks, as `expand` does."""
        with _setup_errors(scheme := scheme_of(url)):
            if scheme == "hf":
                from ingest.sources.remote.hub import hub_folder

                return hub_folder(self._web_client(), url, allow)
            if scheme in BUCKET_SCHEMES:
                from ingest.sources.remote.buckets import bucket_folder

                return bucket_folder(self._connect, BucketUrl.parse(url), allow)
        raise IngestError(Code.INVALID_URL, f"{scheme} URLs cannot be listed: use hf, s3, gs or az")

    def _entries(
        self, scheme: str, url: str, selection: Selection, allow: AllowUrl | None
    ) -> Iterator[Entry]:
        if scheme in ("http", "https"):
            from ingest.sources.remote.web import web_file

            file = web_file(self._web_client(), url, allow)
            yield Entry(file.url, name_of_file(PurePosixPath(file.address.path)), file)
        elif scheme == "hf":
            from ingest.sources.remote.hub import hub_entries

            yield from hub_entries(self._web_client(), url, selection, allow)
        elif scheme in BUCKET_SCHEMES:
            from ingest.sources.remote.buckets import bucket_entries

            yield from bucket_entries(self._connect, url, selection, allow)
        else:
            known = "https, http, hf, s3, gs or az"
            raise IngestError(Code.INVALID_URL, f"{scheme} URLs are not supported: use {known}")

    def _web_client(self) -> httpx2.AsyncClient:
        from ingest.sources.remote.web import make_client

        with self._lock:
            self._web = self._web or make_client()
            return self._web


@contextmanager
def _setup_errors(scheme: str) -> Iterator[None]:
    """Turns a failure to import or make a client into an IngestError."""
    try:
        yield
    except IngestError:
        raise
    except ModuleNotFoundError as error:
        raise needs_extra(scheme, error) from None
    except Exception as error:  # a client's own message could quote a proxy's password or a token
        problem = f"cannot set up the {scheme} client ({type(error).__name__}): check its variables"
        raise IngestError(Code.DOWNLOAD_FAILED, problem) from None


def _connect(bucket: BucketUrl) -> BucketClient:
    from ingest.net.clouds import obstore_for

    return obstore_for(bucket)
