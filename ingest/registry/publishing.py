"""Gives a finished version its number, and makes it visible with one rename."""

from pathlib import Path

import msgspec

from ingest.errors import Code, IngestError
from ingest.registry.history import MANIFEST, History
from ingest.registry.manifest import Manifest, encode_manifest
from ingest.store.files import read_file, rename_if_absent, replace_file, sync, unique_name


def publish(
    history: History, draft: Manifest, documents: dict[str, bytes], scratch: Path
) -> tuple[Manifest, bool]:
    """The latest version, which now has the draft's digest, and whether it is new."""
    folder = scratch / unique_name()
    while True:
        # One listing serves both questions: if it is out of date, the rename fails and they are asked again.
        numbers = history.numbers()
        if (latest := _latest(history, numbers)) and latest.digest == draft.digest:
            _heal(history.folder(latest.version), documents, scratch)
            sync([history.path, history.path.parent])  # its publisher may not have got this far
            return latest, False
        manifest = msgspec.structs.replace(draft, version=max(numbers, default=0) + 1)
        files = {**documents, MANIFEST: encode_manifest(manifest)}
        folder.mkdir(exist_ok=True)
        history.path.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        sync([*(folder / name for name in files), folder])
        if rename_if_absent(folder, history.folder(manifest.version)):
            sync([history.path, history.path.parent])
            return manifest, True


def _latest(history: History, numbers: list[int]) -> Manifest | None:
    """None also if its manifest is damaged, so that a sound version follows it."""
    try:
        return next(filter(None, map(history.manifest, reversed(numbers))), None)
    except IngestError as error:
        if error.code is not Code.DAMAGED:
            raise
        return None


def _heal(folder: Path, documents: dict[str, bytes], scratch: Path) -> None:
    for name, content in documents.items():
        if read_file(folder / name) != content:
            replace_file(folder / name, content, scratch / unique_name())
