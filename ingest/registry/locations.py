"""Opens the folder or the bucket that a registry's path or URL stands for, and finds the local cache."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ingest.errors import Code, IngestError
from ingest.net.deadlines import DEFAULT_TIMEOUT
from ingest.net.urls import check_local
from ingest.options import checked_seconds
from ingest.registry.direct import DirectBackend
from ingest.registry.format.documents import digest_of
from ingest.registry.repository import WritableRepository
from ingest.storage.folder import Folder
from ingest.tensor_store.folder_store import FolderStore

if TYPE_CHECKING:
    from ingest.tensor_store.cache import Cache

DEFAULT_CACHE_BYTES = 20 << 30


def open_folder(path: Path, *, verify: bool) -> DirectBackend:
    folder = Folder(path)
    return DirectBackend(WritableRepository(FolderStore(folder, checks_on_use=verify)), folder.path)


def open_bucket(url: str, cache: Cache, scratch: Path, timeout: float) -> DirectBackend:
    from ingest.storage.bucket import Bucket
    from ingest.tensor_store.bucket_store import BucketStore

    return DirectBackend(WritableRepository(BucketStore(Bucket(url, scratch, timeout), cache)), scratch)


def cache_and_scratch(url: str, cache_dir: Path | None, cache_bytes: int | None) -> tuple[Cache, Path]:
    """The cache of tensors, and the scratch folder of the remote registry at `url`."""
    from ingest.tensor_store.cache import Cache

    home = _cache_home(cache_dir)
    return Cache(home / "tensors", _cache_limit(cache_bytes)), home / "registries" / _short_name(url)


def catalogue_file(identity: str, cache_dir: Path | None) -> Path:
    return _cache_home(cache_dir) / "catalogues" / f"{_short_name(identity)}.sqlite"


def _cache_home(cache_dir: Path | None) -> Path:
    import platformdirs

    home = cache_dir or cache_path(os.environ.get("ONNX_INGEST_CACHE_DIR"))
    return home or platformdirs.user_cache_path("onnx-ingest").absolute()


def _short_name(url: str) -> str:
    return digest_of(ascii(url).encode())[:32]


def cache_path(given: str | os.PathLike[str] | None) -> Path | None:
    """A given folder for the cache, in a form that holds in another process too."""
    if not given:
        return None
    check_local(given, "the cache")
    return Path(given).expanduser().absolute()


def _cache_limit(given: int | None) -> int:
    text = str(os.environ.get("ONNX_INGEST_CACHE_BYTES") or DEFAULT_CACHE_BYTES if given is None else given)
    if not text.strip().isdecimal() or int(text) == 0:
        raise IngestError(Code.INVALID_OPTION, f"cache_bytes must be a number of bytes above 0, not {text!r}")
    return int(text)


def checked_timeout(given: float | None) -> float:
    """The seconds for which a bucket or a service may make no progress."""
    if given is None:
        return checked_seconds(
            os.environ.get("ONNX_INGEST_TIMEOUT") or DEFAULT_TIMEOUT, "ONNX_INGEST_TIMEOUT"
        )
    return checked_seconds(given, "timeout")
