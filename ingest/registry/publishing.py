"""Gives finished versions their numbers, and makes each visible with one rename."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from ingest.errors import Code, IngestError
from ingest.registry.history import MANIFEST, History
from ingest.registry.manifest import Manifest, decode_manifest, encode_manifest
from ingest.storage.files import read_file, rename_if_absent, replace_file, sync, unique_name, writing


class Pending(msgspec.Struct, frozen=True):
    """A version that is written out in its job's folder, and is neither durable nor visible yet."""

    history: History
    version: int
    folder: Path
    documents: tuple[str, ...]

    def paths(self) -> list[str]:
        return [*(f"{self.folder}/{name}" for name in (*self.documents, MANIFEST)), str(self.folder)]


class Placed(msgspec.Struct, frozen=True):
    version: int
    is_new: bool
    """False if another publisher came first with the same digest."""


def write_version(
    history: History, draft: Manifest, documents: dict[str, bytes], scratch: Path
) -> tuple[Manifest, Pending | None]:
    """The next version, to be published; or the latest one, if that has the draft's digest."""
    # One listing serves both questions: if it is out of date, the rename fails and they are asked again.
    numbers = history.numbers()
    if (latest := _latest_if_sound(history, numbers)) and latest.digest == draft.digest:
        _heal(history.folder(latest.version), documents, scratch)
        sync([history.path, history.path.parent])  # its publisher may not have got this far
        return latest, None
    manifest = msgspec.structs.replace(draft, version=max(numbers, default=0) + 1)
    (folder := scratch / unique_name()).mkdir()
    for name, content in {**documents, MANIFEST: encode_manifest(manifest)}.items():
        with open(f"{folder}/{name}", "wb") as file:
            file.write(content)
    return manifest, Pending(history, manifest.version, folder, tuple(documents))


def publish(root: Path, versions: Sequence[Pending]) -> list[Placed | IngestError]:
    """Make versions durable and then visible. Syncing many at once costs each a fraction of the time."""
    results: list[Placed | IngestError] = []
    changed = []
    with writing(root):
        sync(path for pending in versions for path in pending.paths())
        for pending in versions:
            try:
                with writing(root):
                    results.append(_place(pending))
                changed.append(pending.history.path)
            except IngestError as error:
                results.append(error)
        sync([*changed, *(path.parent for path in changed[:1])])
    return results


def _place(pending: Pending) -> Placed:
    history = pending.history
    history.path.mkdir(parents=True, exist_ok=True)
    while not rename_if_absent(pending.folder, history.folder(pending.version)):
        draft = decode_manifest((pending.folder / MANIFEST).read_bytes())
        documents = {name: (pending.folder / name).read_bytes() for name in pending.documents}
        manifest, renumbered = write_version(history, draft, documents, pending.folder.parent)
        if renumbered is None:
            return Placed(manifest.version, is_new=False)
        pending = renumbered
        sync(pending.paths())
    return Placed(pending.version, is_new=True)


def _latest_if_sound(history: History, numbers: list[int]) -> Manifest | None:
    """A damaged version counts as none, so that a sound one follows it."""
    try:
        return history.latest_of(numbers)
    except IngestError as error:
        if error.code is not Code.DAMAGED:
            raise
        return None


def _heal(folder: Path, documents: dict[str, bytes], scratch: Path) -> None:
    for name, content in documents.items():
        if read_file(folder / name) != content:
            replace_file(folder / name, content, scratch / unique_name())
