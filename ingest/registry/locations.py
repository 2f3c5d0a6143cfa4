"""Opens the storage that a registry's path or URL stands for."""

import os
from pathlib import Path
from typing import NamedTuple

from ingest.errors import Code, IngestError
from ingest.registry.catalog import Catalog
from ingest.registry.documents import digest_of
from ingest.storage.base import Storage
from ingest.storage.folder import Folder
from ingest.storage.places import SERVICE_SCHEMES, check_local, needs_extra, registry_scheme
from ingest.store.arrays import FolderStore

DEFAULT_CACHE_BYTES = 20 << 30


class Opened(NamedTuple):
    """What a registry's path or URL stands for."""

    catalog: Catalog
    scratch: Path
    cache_dir: Path | None = None
    """With `cache_bytes`, what was given for the cache, in a form that holds in another process too."""
    cache_bytes: int | None = None


def open_catalog(
    location: str | os.PathLike[str],
    cache_dir: str | os.PathLike[str] | None,
    cache_bytes: int | None,
    token: str | None,
) -> Opened:
    """Nothing is touched, and no request is made."""
    if not (scheme := registry_scheme(location)):
        folder = Folder(Path(location))
        return Opened(Catalog(folder, FolderStore(folder)), folder.path)
    from ingest.store.cache import Cache
    from ingest.store.cached import CachedStore

    home, limit = _cache_folder(cache_dir), _cache_limit(cache_bytes)
    url = os.fspath(location).strip().rstrip("/")
    scratch = home / "registries" / digest_of(ascii(url).encode())[:32]
    try:
        storage = _remote_storage(scheme, url, scratch, token)
    except ModuleNotFoundError as error:
        raise needs_extra(scheme, error) from None
    catalog = Catalog(storage, CachedStore(storage, Cache(home / "tensors", limit)))
    return Opened(catalog, scratch, home if cache_dir else None, cache_bytes)


def _remote_storage(scheme: str, url: str, scratch: Path, token: str | None) -> Storage:
    if scheme in SERVICE_SCHEMES:
        from ingest.storage.service import ServiceStorage

        return ServiceStorage(url, scratch, token)
    from ingest.storage.bucket import Bucket

    return Bucket(url, scratch)


def _cache_folder(given: str | os.PathLike[str] | None) -> Path:
    if chosen := given or os.environ.get("ONNX_INGEST_CACHE_DIR"):
        check_local(chosen, "the cache")
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "onnx-ingest").absolute()


def _cache_limit(given: int | None) -> int:
    text = str(os.environ.get("ONNX_INGEST_CACHE_BYTES") or DEFAULT_CACHE_BYTES if given is None else given)
    if not text.strip().isdecimal() or int(text) == 0:
        raise IngestError(Code.INVALID_OPTION, f"cache_bytes must be a number of bytes above 0, not {text!r}")
    return int(text)
