"""Remembers which files gave a model's latest version, so that a later run need not read them again.

A receipt is only a hint: it is not made durable, and one that is lost or stale costs a read.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from ingest.errors import IngestError
from ingest.options import Options
from ingest.pipeline.events import Result
from ingest.pipeline.job import Job
from ingest.processes.messages import Operators
from ingest.registry.history import GRAPH, RECIPE, History
from ingest.registry.manifest import Outcome, digest_of
from ingest.registry.registry import Registry
from ingest.storage.files import read_file, unique_name
from ingest.version import VERSION
from ingest.wire.stamp import Stamp

_FILE = "receipt.json"
_SECOND_NS = 10**9
_FINE_TICK_NS = 10**7


class _Receipt(msgspec.Struct):
    settings: str
    digest: str
    model: bytes
    """Paths are bytes, since they need not be UTF-8."""
    files: list[tuple[bytes, Stamp]]
    documents: list[Stamp]
    versions: dict[str, str] | None = None


def settings_key(options: Options, operators: Operators) -> str:
    """Covers all, other than its files, that decides what becomes of a model."""
    return digest_of(ascii((VERSION, options, operators.fingerprint)).encode())


def _documents(folder: Path) -> list[Stamp]:
    return [Stamp.of(os.stat(f"{folder}/{name}")) for name in (GRAPH, RECIPE)]


def write(job: Job, outcome: Outcome, folder: Path, started_ns: int, scratch: str) -> str | None:
    """The path of a receipt for the version in `folder`. No file was read before `started_ns`."""
    if job.receipt is None:
        return None
    versions = job.input.versions
    model, stamps = (job.origin, {}) if versions else (job.input.path, outcome.files)
    for *_, changed_ns in stamps.values():
        # A second write within one tick of the file system's clock would leave the stamp as it is.
        if 0 <= started_ns - changed_ns < (_FINE_TICK_NS if changed_ns % _SECOND_NS else 2 * _SECOND_NS):
            return None
    files = [(os.fsencode(path), stamp) for path, stamp in stamps.items()]
    try:
        digest, documents = outcome.manifest.digest, _documents(folder)
        receipt = _Receipt(job.receipt, digest, os.fsencode(model), files, documents, versions)
        with open(draft := f"{scratch}/{unique_name()}", "wb") as file:
            file.write(msgspec.json.encode(receipt))
    except OSError:
        return None
    return draft


def keep(receipt: str | None, history: History) -> None:
    """Move a written receipt into place, once its version is published."""
    if receipt:
        with suppress(OSError):
            os.replace(receipt, f"{history.path}/{_FILE}")


def recall(registry: Registry, source: str, path: Path, name: str, settings: str) -> Result | None:
    """The result of adding `path` again, if its files, its version and its tensors are as they were."""
    return recall_with_versions(registry, source, str(path), name, settings)[0]


def recall_with_versions(
    registry: Registry, source: str, path: str, name: str, settings: str
) -> tuple[Result | None, dict[str, str]]:
    """`path` may be a URL. The result then holds only if its files still have these versions."""
    history = History.of(registry.path, name)
    try:
        if (text := read_file(history.path / _FILE)) is None:
            return None, {}
        receipt = msgspec.json.decode(text, type=_Receipt)
        if not (
            (receipt.settings, receipt.model) == (settings, os.fsencode(path))
            and all(Stamp.of(os.stat(file)) == stamp for file, stamp in receipt.files)
            and (manifest := history.latest()) is not None
            and manifest.digest == receipt.digest
            and _documents(history.folder(manifest.version)) == receipt.documents
            and all(map(registry.store.holds, manifest.arrays))
        ):
            return None, {}
    except (OSError, ValueError, IngestError):
        return None, {}
    result = Result(
        source=source,
        name=name,
        status="unchanged",
        version=manifest.version,
        digest=manifest.digest,
        warnings=manifest.warnings,
        skipped=True,
        files=tuple(os.fsdecode(file) for file, _ in receipt.files),
    )
    return result, receipt.versions or {}
