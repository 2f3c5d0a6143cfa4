"""Remembers which files gave a model's latest version, so that a later run need not read them again.

A receipt is only a hint: it is not made durable, and one that is lost or stale costs a read. Receipts are
lines in a few local files, since a file for each would take more room than a small model. All of it blocks.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from ingest.errors import IngestError, ModelWarning
from ingest.events import Result
from ingest.registry.format.documents import digest_of, sealed, unsealed
from ingest.registry.format.records import Record, decode_head
from ingest.registry.outcome import Footprint, Outcome
from ingest.registry.registry import Registry
from ingest.sources.entries import Entry
from ingest.storage.files import Owner, read_file, replace_file, unique_name
from ingest.storage.stamps import Stamp, opened
from ingest.tensor_store.arrays import listed_etags

_FILES = 128
_DIGITS = 24
_WORTH_TIDYING = 1 << 16


class _Receipt(msgspec.Struct, omit_defaults=True):
    settings: str
    place: bytes
    """The source's path or URL. Paths are bytes, since they need not be UTF-8."""
    state: str
    """A digest of the version as it was stored."""
    files: list[tuple[bytes, Stamp]] = []
    versions: dict[str, str] = {}
    """For a remote source, the version of each file by its location."""
    warnings: list[ModelWarning] | None = None
    """The warnings of the run, or None if they equal those in the version's manifest."""


class Recalled(NamedTuple):
    """What adding a source again would give."""

    result: Result
    versions: dict[str, str]
    """The result for a remote source holds only if its files still have these versions."""


def keep(registry: Registry, entry: Entry, settings: str, outcome: Outcome, versions: dict[str, str]) -> None:
    """Note that the entry's local files, or its remote ones with these `versions`, gave this outcome."""
    stamps = {} if versions else outcome.files
    files = [(os.fsencode(path), stamp) for path, stamp in stamps.items() if stamp]
    if not (versions or (entry.lasting_path and len(files) == len(stamps))):
        return
    warnings = None if outcome.warnings == outcome.manifest.warnings else outcome.warnings
    with suppress(OSError, ValueError, IngestError):
        footprint = outcome.footprint or _read(registry, entry.name, outcome.manifest.version)[1]
        state = _state_of(registry, footprint)
        _append(registry, entry.name, _Receipt(settings, _place_of(entry), state, files, versions, warnings))


def recall(registry: Registry, entry: Entry, settings: str) -> Recalled | None:
    """None unless the entry's files, the latest version and its tensors are all as they were."""
    path, start = _file_and_prefix(registry, entry.name)
    with suppress(OSError, ValueError, IngestError):
        _, found, rest = (read_file(path) or b"").rpartition(start)
        receipt = unsealed(rest.partition(b"\n")[0], _Receipt) if found else None
        if not receipt or (receipt.settings, receipt.place) != (settings, _place_of(entry)):
            return None
        for file, stamp in receipt.files:
            with opened(file) as descriptor:
                if Stamp.of(os.fstat(descriptor)) != stamp:
                    return None
        record, footprint = _read(registry, entry.name, None)
        if _state_of(registry, footprint) != receipt.state:
            return None
        if record.holds and registry.repository.store.suspects() & {*record.holds}:
            return None
        result = Result(
            source=entry.source,
            name=entry.name,
            status="unchanged",
            version=record.manifest.version,
            digest=record.manifest.digest,
            warnings=record.manifest.warnings if receipt.warnings is None else receipt.warnings,
            skipped=True,
            files=tuple(os.fsdecode(file) for file, _ in receipt.files),
        )
        return Recalled(result, receipt.versions)
    return None


def _place_of(entry: Entry) -> bytes:
    return os.fsencode(entry.lasting_path or entry.origin)


def _read(registry: Registry, name: str, number: int | None) -> tuple[Record, Footprint]:
    """A version, by default the latest. Its object is only hashed, which is cheaper than checking it."""
    history = registry.repository.history(name)
    for candidate in [number] if number else reversed(history.numbers()):
        if isinstance(record := decode_head(content := history.read_bytes(candidate)), Record):
            if record.manifest.version != candidate:
                break
            return record, Footprint(digest_of(content), record.holds, {})
    raise history.removed(number or 0)


def _state_of(registry: Registry, footprint: Footprint) -> str:
    """A digest of a version's object and of the tags of its arrays' objects."""
    storage, known = registry.repository.storage, footprint.array_etags
    tags = [*storage.map(lambda digest: known.get(digest) or listed_etags(storage, digest), footprint.holds)]
    return digest_of(msgspec.json.encode([footprint.object_digest, tags], order="sorted"))[:_DIGITS]


def _file_and_prefix(registry: Registry, name: str) -> tuple[str, bytes]:
    """The file of a model's receipts, and how their lines start."""
    key = digest_of(name.encode())[:_DIGITS]
    return f"{registry.backend.scratch}/receipts/{int(key, 16) % _FILES:02x}", f"\n{key} ".encode()


def _append(registry: Registry, name: str, receipt: _Receipt) -> None:
    """Each time that a file has doubled in size, only the last receipt of each model is kept."""
    file, start = _file_and_prefix(registry, name)
    line, owner = start + sealed(receipt), Owner(registry.backend.scratch)
    try:
        size = _append_line(file, line)
    except FileNotFoundError:
        owner.make_folder(Path(file).parent)
        size = _append_line(file, line)
    if size.bit_length() > (size - len(line)).bit_length():  # the file is new, or has doubled
        if size > _WORTH_TIDYING:
            lines = (path := Path(file)).read_bytes().split(b"\n")
            latest = {each[: len(start) - 1]: each for each in lines if each}
            replace_file(path, b"\n".join([b"", *latest.values()]), path.with_name(f".{unique_name()}"))
        owner.adopt(file)


def _append_line(path: str, line: bytes) -> int:
    """Returns the file's new size."""
    with open(path, "ab", buffering=0) as file:
        file.write(line)
        return file.tell()
