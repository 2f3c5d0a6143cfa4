"""Keeps jobs and their uploads on disk, so that they outlast the process. All of it blocks.

Each running service has a locked folder in REGISTRY/jobs, with `ID.json` for a job and `ID/` for its upload.
A service that starts takes over the folders that are not locked.
"""

import fcntl
import os
import shutil
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import msgspec

from ingest.derivation import DeriveRequest, Variant
from ingest.storage.files import replace_file, sync, unique_name, writing
from ingest.storage.folder_leases import locked
from workers.logs import log
from workers.service.schema import Job

_LOCK = "lock"
_CREATE = os.O_WRONLY | os.O_CREAT


class SpooledJob(msgspec.Struct):
    """A job as it is kept on disk."""

    job: Job
    upload: str | None = None
    """The model's file or folder within the job's folder."""
    digests: dict[str, str | None] = {}
    """The sender's list of the upload's files, by their paths within the job's folder."""
    variant: Variant | None = None
    """The record that came with the upload."""
    derive: DeriveRequest | None = None
    """What to make of the version that the job's `source` names."""
    source: str | None = None
    """The path or URL of a job that is no upload. It may hold a secret."""
    saved_ns: int = msgspec.field(default_factory=time.time_ns)


class Spool:
    """The folder in which one running service keeps its jobs."""

    def __init__(self, registry: Path) -> None:
        self._area = registry / "jobs"
        self._path = self._area / unique_name()

    def __enter__(self) -> Self:
        with writing(self._area), ExitStack() as held:
            self._area.mkdir(parents=True, exist_ok=True)
            # Without the area's lock, another service could take over this folder before it is locked.
            with locked(self._area / _LOCK, fcntl.LOCK_EX, _CREATE):
                others = [folder for folder in self._area.iterdir() if folder.is_dir()]
                self._path.mkdir(0o700)
                held.enter_context(locked(self._path / _LOCK, fcntl.LOCK_EX, _CREATE))
                sync([self._area, self._area.parent])
                for folder in others:
                    self._take_over(folder)
            self._lock = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def _take_over(self, folder: Path) -> None:
        try:
            with locked(folder / _LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB, _CREATE):
                pass
        except (BlockingIOError, PermissionError):  # a running service's, or another user's
            return
        for entry in folder.iterdir():
            if entry.name != _LOCK:
                entry.rename(self._path / entry.name)
        sync([self._path])
        shutil.rmtree(folder)

    def recover(self) -> list[SpooledJob]:
        """The jobs as they were accepted, or ended. Uploads that no job waits for are deleted."""
        records = []
        for file in self._path.glob("*.json"):
            try:
                records.append(msgspec.json.decode(file.read_bytes(), type=SpooledJob))
            except (OSError, ValueError) as error:
                log.error("a job's record is damaged", file=str(file), cause=str(error))
        needed = {record.job.id for record in records if record.upload}
        for entry in self._path.iterdir():
            if entry.suffix == ".draft":
                entry.unlink()
            elif entry.is_dir() and entry.name not in needed:
                self.drop_upload(entry.name)
        return sorted(records, key=lambda record: record.saved_ns)

    def folder(self, job: str) -> Path:
        return self._path / job

    def save(self, record: SpooledJob) -> None:
        file = self._path / f"{record.job.id}.json"
        with writing(self._area):
            replace_file(file, msgspec.json.encode(record), file.with_suffix(".draft"))

    def drop_upload(self, job: str) -> None:
        shutil.rmtree(self.folder(job), ignore_errors=True)

    def forget(self, job: str) -> None:
        with suppress(OSError):  # at worst, the job shows up again after a restart
            (self._path / f"{job}.json").unlink()
        self.drop_upload(job)
