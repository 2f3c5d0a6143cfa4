"""Turns a URL into the models that it stands for, with clients that last as long as the pipeline."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from functools import lru_cache
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from ingest.errors import Code, IngestError
from ingest.sources.entries import Entry
from ingest.sources.folders import Selection
from ingest.sources.naming import name_of_file
from ingest.sources.remote.files import AllowUrl

if TYPE_CHECKING:
    import httpx2
    from obstore.store import S3Store

_BUCKETS_KEPT = 32


class Clients:
    def __init__(self) -> None:
        self._web: httpx2.AsyncClient | None = None
        self._lock = threading.Lock()
        self._store_of = lru_cache(_BUCKETS_KEPT)(_make_store)

    async def aclose(self) -> None:
        client, self._web = self._web, None
        if client is not None:
            await client.aclose()

    def expand(self, url: str, selection: Selection, allow: AllowUrl | None) -> Iterator[Entry]:
        """At least one entry, lazily. This blocks, on a worker thread of the pipeline's event loop."""
        scheme = url.partition(":")[0].lower()
        unparsed = f"{scheme}://…"  # there is no telling which part of it is secret
        try:
            yield from self._entries(scheme, url, selection, allow)
        except IngestError as error:
            yield Entry(unparsed, "", error)
        except ModuleNotFoundError as error:
            problem = f"{scheme} URLs need {error.name}: pip install 'onnx-ingest[remote]'"
            yield Entry(unparsed, "", IngestError(Code.UNSUPPORTED, problem))
        except Exception as error:  # a client's own message could quote a proxy's password or a token
            problem = f"cannot set up the {scheme} client ({type(error).__name__}): check its variables"
            yield Entry(unparsed, "", IngestError(Code.DOWNLOAD_FAILED, problem))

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
        elif scheme == "s3":
            from ingest.sources.remote.s3 import s3_entries

            yield from s3_entries(self._store_of, url, selection, allow)
        else:
            raise IngestError(Code.INVALID_URL, f"{scheme} URLs are not supported: use https, http, hf or s3")

    def _web_client(self) -> httpx2.AsyncClient:
        from ingest.sources.remote.web import make_client

        with self._lock:
            self._web = self._web or make_client()
            return self._web


def _make_store(bucket: str) -> S3Store:
    from ingest.sources.remote.s3 import make_store

    return make_store(bucket)
