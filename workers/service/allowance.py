"""Which paths and URLs a job may name."""

import os
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from ingest import Code, IngestError
from ingest.sources.bundles import bundle_at
from ingest.sources.naming import name_of_bundle, name_of_file
from ingest.sources.selection import Selection, is_one_model
from workers.config import ServiceSettings
from workers.service.messages import invalid

_USUAL_PORTS = {"http": ":80", "https": ":443"}


class Allowed(NamedTuple):
    """A source that a job may name."""

    source: str | Path
    shown: str
    """The source without its secrets."""
    name: str
    """Empty if it takes a request to learn it, or if the source is a folder that may be several models."""


def _site(scheme: str, host: str) -> str:
    return f"{scheme}://{host.removesuffix(_USUAL_PORTS.get(scheme, ''))}"


def _patterns(entry: str) -> list[str]:
    """The sites that an entry of `url_hosts` stands for."""
    scheme, _, host = entry.lower().rstrip("/").replace("[", "[[]").rpartition("://")  # as in [::1]
    return [_site(each, host) for each in ([scheme] if scheme else _USUAL_PORTS)]


class Allowance:
    """Holds the paths and URLs of jobs against `service.roots` and `service.url_hosts`."""

    def __init__(self, settings: ServiceSettings) -> None:
        self._roots = settings.roots
        self._hosts = [pattern for host in settings.url_hosts for pattern in _patterns(host)]

    def check(self, source: str, bundle: bool = False) -> Allowed:
        """This blocks."""
        if "://" in source and source[0] != "/":
            return self._url(source)
        return self._folder(Path(source)) if bundle else self._file(Path(source))

    def allows_url(self, url: str) -> bool:
        """The pipeline asks before each request, with the URL as its client has read it."""
        parts = urlsplit(url.lower())
        return any(fnmatchcase(_site(parts.scheme, parts.netloc), host) for host in self._hosts)

    def _url(self, url: str) -> Allowed:
        try:
            parts = urlsplit(url)
            _ = parts.port  # parsed only when it is read
        except ValueError:
            raise IngestError(Code.INVALID_URL, "the URL's host or port is not valid") from None
        site = _site(parts.scheme, parts.netloc.rpartition("@")[2])
        # The hub's hosts are vetted when they are asked.
        if not (self._hosts if parts.scheme == "hf" else self.allows_url(site)):
            raise IngestError(Code.URL_REFUSED, f"{site} is not among service.url_hosts")
        is_file = parts.scheme in _USUAL_PORTS
        name = name_of_file(PurePosixPath(unquote(parts.path))) if is_file else ""
        return Allowed(url, site + parts.path, name)

    def _file(self, path: Path) -> Allowed:
        # The folder too, since data files are looked for there. Nothing is told of what lies outside.
        self._admit(path, path.parent)
        if os.path.isdir(path):
            raise invalid(f"{path} is a folder: to take it as one model, set `bundle`")
        if not os.path.exists(path):
            raise IngestError(Code.NOT_FOUND, f"there is no file {path}")
        return Allowed(path, str(path), name_of_file(path))

    def _folder(self, path: Path) -> Allowed:
        self._admit(path)
        if not os.path.isdir(path):
            raise IngestError(Code.NOT_FOUND, f"there is no folder {path}")
        for file in (files := bundle_at(path, "", Selection(), None).files):
            self._admit(path / file)
        return Allowed(path, str(path), name_of_bundle(path, "") if is_one_model(files.keys()) else "")

    def _admit(self, path: Path, *others: Path) -> None:
        if "\0" in str(path) or not (path.is_absolute() and all(map(self._holds, (path, *others)))):
            raise IngestError(Code.FORBIDDEN, f"{path} is no absolute path under one of service.roots")

    def _holds(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(os.path.realpath(root)) for root in self._roots)
