"""Which paths and URLs a job may name."""

import os
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from ingest.errors import Code, IngestError
from ingest.pipeline.naming import name_of_file
from ingest.pipeline.sources import Source
from workers.config import ServiceSettings
from workers.service.messages import invalid


class Allowed(NamedTuple):
    source: Source
    shown: str
    """The source without its secrets."""
    name: str
    """Empty if it takes a request to learn it."""


class Allowance:
    def __init__(self, settings: ServiceSettings) -> None:
        self._roots = settings.roots
        self._hosts = [host.lower().replace("[", "[[]") for host in settings.url_hosts]  # as in [::1]

    def check(self, source: str) -> Allowed:
        """This blocks."""
        return self._url(source) if "://" in source and source[0] != "/" else self._file(Path(source))

    def allows_url(self, url: str) -> bool:
        """The pipeline asks before each request, with the URL as its client has read it."""
        parts = urlsplit(url)
        place = parts.netloc if parts.scheme in ("http", "https") else f"{parts.scheme}://{parts.netloc}"
        alike = (host for host in self._hosts if ("://" in host) == ("://" in place))  # `*` is no scheme
        return any(fnmatchcase(place.lower(), host) for host in alike)

    def _url(self, url: str) -> Allowed:
        try:
            parts = urlsplit(url)
            host = parts.netloc.rpartition("@")[2]
            if parts.port == {"http": 80, "https": 443}.get(parts.scheme, -1):
                host = host.rpartition(":")[0]
        except ValueError:
            raise IngestError(Code.INVALID_URL, "the URL's host or port is not valid") from None
        shown = f"{parts.scheme}://{host}{parts.path}"
        # The hub's hosts are vetted when they are asked.
        if not (self._hosts if parts.scheme == "hf" else self.allows_url(shown)):
            raise IngestError(Code.URL_REFUSED, f"{parts.scheme}://{host} is not among service.url_hosts")
        is_file = parts.scheme in ("http", "https")
        return Allowed(url, shown, name_of_file(PurePosixPath(unquote(parts.path))) if is_file else "")

    def _file(self, path: Path) -> Allowed:
        # The folder too, since data files are looked for there. Nothing is told of what lies outside.
        if "\0" in str(path) or not (path.is_absolute() and self._holds(path) and self._holds(path.parent)):
            raise IngestError(Code.FORBIDDEN, f"{path} is no absolute path under one of service.roots")
        if os.path.isdir(path):
            raise invalid(f"{path} is a folder, and a job takes one model")
        if not os.path.exists(path):
            raise IngestError(Code.NOT_FOUND, f"there is no file {path}")
        return Allowed(path, str(path), name_of_file(path))

    def _holds(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(os.path.realpath(root)) for root in self._roots)
