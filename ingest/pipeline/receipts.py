"""Remembers which files gave a model's latest version, so that a later run need not read them again.

A receipt is only a hint: it is not made durable, and one that is lost or stale costs a read. They are lines
in a few local files, since a file for each would take more room than a small model does.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from ingest.errors import IngestError, ModelWarning
from ingest.options import NO_POLICY, Options, Policy
from ingest.pipeline.events import Result
from ingest.pipeline.orders import Order, Receipt
from ingest.processes.messages import Operators
from ingest.registry.contents import Contents
from ingest.registry.documents import digest_of, sealed, unsealed
from ingest.registry.history import History
from ingest.registry.manifest import Outcome
from ingest.registry.publishing import Pending
from ingest.registry.records import Record, decode_head
from ingest.registry.registry import Registry
from ingest.storage.files import Owner, entries, read_file, replace_file, unique_name
from ingest.storage.folder import is_too_fresh
from ingest.store.arrays import Store
from ingest.version import VERSION
from ingest.wire.stamp import Stamp

_FILES = 128
_DIGITS = 24
_WORTH_TIDYING = 1 << 16


def settings_key(options: Options, operators: Operators, policy: Policy = NO_POLICY) -> str:
    """Covers all, other than its files, that decides what becomes of a model."""
    return digest_of(ascii((VERSION, options, operators.fingerprint, policy)).encode())


def receipt_for(order: Order, outcome: Outcome, started_ns: int) -> Receipt | None:
    warnings = None if outcome.warnings == outcome.manifest.warnings else outcome.warnings
    return receipt_of(order, outcome.manifest.digest, outcome.files, warnings, started_ns)


def receipt_of(
    order: Order, digest: str, read: dict[str, Stamp], warnings: list[ModelWarning] | None, started_ns: int
) -> Receipt | None:
    """No file was read before `started_ns`."""
    versions = order.input.versions
    model, stamps = (order.origin, {}) if versions else (order.input.path, read)
    if order.receipt is None or any(is_too_fresh(stamp.ctime_ns, started_ns) for stamp in stamps.values()):
        return None
    files = [(os.fsencode(path), stamp) for path, stamp in stamps.items()]
    return Receipt(order.receipt, digest, os.fsencode(model), files, versions, warnings)


def _place(registry: Registry, name: str) -> tuple[str, bytes]:
    """The file of a model's receipts, and how their lines start."""
    key = digest_of(name.encode())[:_DIGITS]
    return f"{registry.scratch}/receipts/{int(key, 16) % _FILES:02x}", f"\n{key} ".encode()


def _state(registry: Registry, holds: list[str]) -> str:
    """Changes when an array of a folder is written to, or lost. Elsewhere, only `verify` tells."""
    store = registry.catalog.store
    folders = map(store.folder, holds if store.checks_reuse else ())
    stamps = [Stamp.of(os.stat(f"{folder}/{name}")) for folder in folders for name in sorted(entries(folder))]
    return digest_of(msgspec.json.encode(stamps))[:_DIGITS]


def keep(
    registry: Registry, receipt: Receipt | None, name: str, number: int, written: Pending | None = None
) -> None:
    """Note a receipt, once its version is published. `written` is that version, if the caller has it."""
    if receipt is None:
        return
    place, start = _place(registry, name)
    path, owner = Path(place), Owner(registry.scratch)
    with suppress(OSError, IngestError):
        if written:
            receipt.content = digest_of(written.content)[:_DIGITS]
        if registry.catalog.store.checks_reuse:
            version = written or registry.catalog.history(name).record(number)
            receipt.state = _state(registry, version.holds if version else [])
        owner.make_folder(path.parent)
        with open(path, "ab", buffering=0) as file:
            added, size = file.write(start + sealed(receipt)), file.tell()
        if size > _WORTH_TIDYING and size.bit_length() > (size - added).bit_length():
            latest = {line[: len(start) - 1]: line for line in path.read_bytes().split(b"\n") if line}
            replace_file(path, b"\n".join([b"", *latest.values()]), path.with_name(f".{unique_name()}"))
        owner.adopt(path)


def _sound_latest(store: Store, history: History, receipt: Receipt) -> Record | None:
    """The latest version, unless it is damaged. One that is just as it was written need not be unpacked."""
    numbers = history.numbers()
    content = history.storage.get(history.key(numbers[-1])) if numbers and receipt.content else None
    if content and digest_of(content).startswith(receipt.content):
        head = decode_head(content)
        return head if isinstance(head, Record) and head.manifest.version == numbers[-1] else None
    record = history.latest(numbers)
    return None if record is None or Contents(store, history, record).problem() else record


def recall(registry: Registry, source: str, path: str, name: str, settings: str) -> Result | None:
    """The result of adding `path` again, if its files, its version and its tensors are as they were."""
    return recall_with_versions(registry, source, path, name, settings)[0]


def recall_with_versions(
    registry: Registry, source: str, path: str, name: str, settings: str
) -> tuple[Result | None, dict[str, str]]:
    """`path` may be a URL. The result then holds only if its files still have these versions."""
    file, start = _place(registry, name)
    history, store = registry.catalog.history(name), registry.catalog.store
    try:
        _, found, rest = (read_file(file) or b"").rpartition(start)
        if not found:
            return None, {}
        receipt = unsealed(rest.partition(b"\n")[0], Receipt)
        if not (
            (receipt.settings, receipt.model) == (settings, os.fsencode(path))
            and all(Stamp.of(os.stat(file)) == stamp for file, stamp in receipt.files)
            and (record := _sound_latest(store, history, receipt)) is not None
            and record.manifest.digest == receipt.digest
            and (not store.checks_reuse or _state(registry, record.holds) == receipt.state)
            and not (record.holds and store.suspects().intersection(record.holds))
        ):
            return None, {}
    except (OSError, ValueError, IngestError):
        return None, {}
    warnings = record.manifest.warnings if receipt.warnings is None else receipt.warnings
    result = Result(
        source=source,
        name=name,
        status="unchanged",
        version=record.manifest.version,
        digest=record.manifest.digest,
        warnings=warnings,
        skipped=True,
        files=tuple(os.fsdecode(file) for file, _ in receipt.files),
    )
    return result, receipt.versions or {}
