"""The folder of one model: its versions, and their aliases and tags."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from ingest.errors import Code, IngestError
from ingest.registry.manifest import Manifest, decode_manifest, digest_of
from ingest.registry.names import escaped, unescaped
from ingest.storage.files import entries, read_file, replace_file, sync

MANIFEST, GRAPH, RECIPE = "manifest.json", "graph.json", "recipe.json"
_TOMBSTONE, _LABELS, _LOCK = "removed", "labels.json", "lock"


class Labels(msgspec.Struct):
    """All that can change about a model."""

    aliases: dict[str, int] = {}
    tags: dict[int, dict[str, str]] = {}

    def aliases_of(self, version: int) -> list[str]:
        return sorted(alias for alias, target in self.aliases.items() if target == version)


class History:
    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name

    @classmethod
    def of(cls, root: Path, name: str) -> "History":
        return cls(root.joinpath("models", escaped(name)), name)

    @classmethod
    def all(cls, root: Path) -> Iterator["History"]:
        """Every model's, by name. Only a very long name costs a read."""
        models = root / "models"
        named = [(unescaped(folder) or cls._long_name(models / folder), folder) for folder in entries(models)]
        return (cls(models / folder, name) for name, folder in sorted(named))

    @classmethod
    def _long_name(cls, path: Path) -> str:
        for number in cls(path, path.name).numbers():
            with suppress(ValueError):
                return decode_manifest(read_file(path / str(number) / MANIFEST) or b"").name
        return path.name

    def numbers(self) -> list[int]:
        """Every number that was ever given out, in order."""
        return sorted(int(entry) for entry in entries(self.path) if entry.isascii() and entry.isdigit())

    def folder(self, number: int) -> Path:
        return self.path / str(number)

    def is_live(self, number: int) -> bool:
        """Whether the version exists and is not removed. It may be damaged."""
        names = entries(self.folder(number))
        return MANIFEST in names or (_TOMBSTONE not in names and self.folder(number).is_dir())

    def manifest(self, number: int) -> Manifest | None:
        """None if there is no such version, or no longer."""
        path = self.folder(number) / MANIFEST
        if (text := read_file(path)) is None:
            if not self.is_live(number):
                return None
            if (text := read_file(path)) is None:  # unless it was published just now
                raise self._damaged(number, MANIFEST, "it is missing")
        try:
            manifest = decode_manifest(text)
        except ValueError as error:
            raise self._damaged(number, MANIFEST, str(error)) from None
        if (escaped(manifest.name), manifest.version) != (self.path.name, number):
            raise self._damaged(number, MANIFEST, f"it belongs to {manifest.ref}")
        return manifest

    def latest(self) -> Manifest | None:
        return self.latest_of(self.numbers())

    def latest_of(self, numbers: list[int]) -> Manifest | None:
        return next(filter(None, map(self.manifest, reversed(numbers))), None)

    def read(self, number: int, file: str, digest: str) -> bytes:
        """The graph or the recipe of a version, checked."""
        content = read_file(self.folder(number) / file)
        if content is None and not self.is_live(number):
            raise IngestError(Code.UNKNOWN_MODEL, f"{self.name}@{number} has been removed")
        if content is None or digest_of(content) != digest:
            raise self._damaged(number, file, "it does not match its digest" if content else "it is missing")
        return content

    def _damaged(self, number: int, file: str, problem: str) -> IngestError:
        return IngestError(Code.DAMAGED, f"{file} of {self.name}@{number} is damaged: {problem}")

    def labels(self) -> Labels:
        try:
            return msgspec.json.decode(read_file(self.path / _LABELS) or b"{}", type=Labels)
        except ValueError as error:
            message = f"{self.path / _LABELS} is damaged ({error}): mend it, or delete it and set them again"
            raise IngestError(Code.DAMAGED, f"the aliases and tags of {self.name}: {message}") from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps changes of labels and removals apart. Publishing and reading need no lock."""
        with open(self.path / _LOCK, "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def write_labels(self, labels: Labels) -> None:
        """The caller holds the lock."""
        replace_file(self.path / _LABELS, msgspec.json.encode(labels), self.path / f".{_LABELS}")

    def remove(self, numbers: list[int], *, force: bool) -> None:
        """The caller holds the lock."""
        labels, gone = self.labels(), set(numbers)
        if aliases := [alias for alias, number in labels.aliases.items() if number in gone]:
            if not force:
                holder = f"{self.name}@{labels.aliases[aliases[0]]} has the alias {aliases[0]}"
                raise IngestError(Code.ALIASED, f"{holder}: move or delete the alias, or force the removal")
            labels.aliases = {alias: number for alias, number in labels.aliases.items() if number not in gone}
            self.write_labels(labels)
        for number in numbers:
            self._bury(number)
        if gone & labels.tags.keys():  # last, since it needs room that a full disk has only now
            labels.tags = {number: tags for number, tags in labels.tags.items() if number not in gone}
            self.write_labels(labels)

    def _bury(self, number: int) -> None:
        """The tombstone keeps the folder from being empty, and so the number from being given out again."""
        folder = self.folder(number)
        (folder / _TOMBSTONE).touch()
        sync([folder / _TOMBSTONE, folder])
        (folder / MANIFEST).unlink(missing_ok=True)
        sync([folder])
        for path in self.remains(number):
            path.unlink(missing_ok=True)

    def remains(self, number: int) -> list[Path]:
        """The files that a removed version still has."""
        return [
            self.folder(number) / name for name in entries(self.folder(number)) if name in (GRAPH, RECIPE)
        ]
