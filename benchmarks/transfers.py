"""Plain transfers with obstore: `python -m benchmarks.transfers upload|download URL PATH...`.

They check no digest, and a download is left for the caller to sync.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from obstore.store import S3Store

_RANGE_BYTES = 16 << 20


def upload(store: S3Store, folder: Path) -> None:
    """All files at once, each in parallel parts."""
    list(ThreadPoolExecutor(16).map(lambda file: store.put(file.name, file), folder.glob("*.onnx")))


def download(store: S3Store, *paths: Path) -> None:
    """The object with the name of the first path, in parallel ranges, into each of the paths."""

    def fetch(start: int) -> None:
        content = store.get_range(key, start=start, end=min(start + _RANGE_BYTES, size))
        for file in files:
            os.pwrite(file, content, start)

    paths[0].parent.mkdir()
    size = store.head(key := paths[0].name)["size"]
    files = [os.open(path, os.O_WRONLY | os.O_CREAT) for path in paths]
    list(ThreadPoolExecutor(4).map(fetch, range(0, size, _RANGE_BYTES)))


if __name__ == "__main__":
    way, url, *places = sys.argv[1:]
    transfer = {"upload": upload, "download": download}[way]
    transfer(S3Store.from_url(url, client_options={"allow_http": True}), *map(Path, places))
