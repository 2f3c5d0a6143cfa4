"""Deletes what no version needs, while others go on ingesting."""

from __future__ import annotations

import shutil
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ingest.errors import Code, IngestError
from ingest.registry.history import History
from ingest.registry.staging import Staging, claimed, sweep
from ingest.storage.files import entries, rename_if_absent, size_of, writing

if TYPE_CHECKING:
    from ingest.registry.registry import Registry


class Collection(msgspec.Struct):
    """What `gc` deleted, or would delete."""

    dry_run: bool
    arrays: int = 0
    dead_jobs: int = 0
    freed_bytes: int = 0


def collect(registry: Registry, *, dry_run: bool) -> Collection:
    report, store = Collection(dry_run), registry.store
    for folder in sweep(registry.path, dry_run=dry_run):
        report.dead_jobs += 1
        report.freed_bytes += size_of(folder)
    with writing(registry.path), nullcontext() if dry_run else Staging(registry, collector=True) as staging:

        def delete(path: Path) -> bool:
            size = size_of(path)
            if staging and not _take(path, staging.path):
                return False
            report.freed_bytes += size
            return True

        # In this order: a claim is given up only after its version has been published.
        needed = claimed(registry.path)
        for history in History.all(registry.path):
            for number in history.numbers():
                if (arrays := _arrays(history, number)) is not None:
                    needed.update(arrays)
                    continue
                for path in history.remains(number):
                    delete(path)
        for digest in store.digests():
            if digest not in needed:
                report.arrays += delete(store.folder(digest))
        for name in entries(store.quarantine):
            digest = name.partition(".")[0]
            if digest not in needed or store.holds(digest):
                delete(store.quarantine / name)
    return report


def _arrays(history: History, number: int) -> list[str] | None:
    try:
        manifest = history.manifest(number)
    except IngestError as error:
        if error.code is not Code.DAMAGED:
            raise
        remedy = "Its tensors are not known, so none can be deleted until it is restored or removed"
        raise IngestError(Code.DAMAGED, f"{error.message}. {remedy}") from None
    return None if manifest is None else manifest.arrays


def _take(path: Path, trash: Path) -> bool:
    """Delete `path`, unless it is gone or an ingestion has put a file of its name in `trash`."""
    target = trash / path.name
    with suppress(FileNotFoundError):
        if rename_if_absent(path, target):
            shutil.rmtree(target) if target.is_dir() else target.unlink()
            return True
    return False
