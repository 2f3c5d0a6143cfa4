"""The folders of running jobs, and how an ingestion and a collection keep out of each other's way.

A job changes the registry only by renames out of or into its own folder. So moving that folder away ends
the job's power at once, and taking a live job for dead can make it fail, but cannot lose data.
"""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ingest.storage.files import entries, read_file, unique_name, writing

if TYPE_CHECKING:
    from ingest.registry.registry import Registry

_STAGING, _LEASE, _CLAIMS, _COLLECTOR = "staging", "lease", "claims.", "gc-"


class Staging:
    """One job's folder in the registry, held for as long as the context lasts and its process lives."""

    job: str
    path: Path

    def __init__(self, registry: Registry, *, collector: bool = False) -> None:
        self._registry = registry
        self._prefix = _COLLECTOR if collector else ""

    def __enter__(self) -> Self:
        self._registry.create()
        area = self._registry.path / _STAGING
        with writing(self._registry.path):
            area.mkdir(exist_ok=True)
            while True:  # until its lease is locked, a new folder looks dead and may be swept
                self.job = self._prefix + unique_name()
                self.path = area / self.job
                self.path.mkdir()
                if (lease := _lock(self.path)) is not None:
                    self._lease = lease
                    return self

    def __exit__(self, *error: object) -> None:
        _discard(self.path, self._lease)


def _lock(folder: Path, flags: int = os.O_CREAT) -> int | None:
    """The descriptor that now holds the folder's lease; None if another does, or the folder is gone."""
    try:
        lease = os.open(folder / _LEASE, os.O_RDWR | flags, 0o666)
    except (FileNotFoundError, NotADirectoryError):
        return None
    is_held = False
    try:
        with suppress(BlockingIOError):
            fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_held = (folder / _LEASE).exists()
    finally:
        if not is_held:
            os.close(lease)
    return lease if is_held else None


def _discard(folder: Path, lease: int) -> None:
    with suppress(OSError):  # on a full disk, even a rename can fail
        folder = folder.rename(folder.with_name(unique_name()))
    os.close(lease)
    shutil.rmtree(folder, ignore_errors=True)


def _jobs(root: Path) -> list[Path]:
    return [root / _STAGING / name for name in entries(root / _STAGING)]


def sweep(root: Path, *, dry_run: bool = False) -> Iterator[Path]:
    """Yields the folder of each job whose process has died, and then deletes it."""
    for folder in _jobs(root):
        if dry_run and not (folder / _LEASE).exists():
            yield folder
            continue
        try:
            lease = _lock(folder, 0 if dry_run else os.O_CREAT)
        except OSError:  # another user's job, or a registry that cannot be written
            continue
        if lease is not None:
            try:
                yield folder
            finally:
                os.close(lease) if dry_run else _discard(folder, lease)


def job_folder(root: Path, job: str) -> Path:
    return root.joinpath(_STAGING, job)


def clear(folder: Path) -> None:
    """Delete what an earlier job left in a folder that is used again. Its claims would hold `gc` back."""
    for name in entries(folder):
        if name.startswith(_CLAIMS):
            with suppress(OSError):
                os.unlink(f"{folder}/{name}")
        elif name != _LEASE:
            shutil.rmtree(folder / name, ignore_errors=True)


def claim(root: Path, folder: Path, digests: list[str]) -> None:
    """From now on, and for as long as the job's `folder` lasts, no collection takes these arrays.

    One that starts later reads the list. One that runs already takes an array by renaming it into its own
    folder, which fails once a file of that name is there.
    """
    if not digests:
        return
    (folder / (_CLAIMS + unique_name())).write_text("\n".join(digests))
    for job in entries(root / _STAGING):
        if job.startswith(_COLLECTOR):
            for digest in digests:
                with suppress(FileExistsError, FileNotFoundError):
                    root.joinpath(_STAGING, job, digest).touch(exist_ok=False)


def claimed(root: Path) -> set[str]:
    """The arrays that running ingestions are about to publish."""
    jobs = [job for job in _jobs(root) if not job.name.startswith(_COLLECTOR)]
    lists = (read_file(job / name) for job in jobs for name in entries(job) if name.startswith(_CLAIMS))
    return {digest for text in lists if text for digest in text.decode(errors="replace").split()}
