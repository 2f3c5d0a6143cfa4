"""The registry's folder, and all that can be asked of it."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from ingest.errors import Code, IngestError
from ingest.registry.history import History
from ingest.registry.manifest import Manifest
from ingest.registry.model import Model
from ingest.registry.names import parse_ref
from ingest.registry.staging import sweep
from ingest.store.arrays import Store
from ingest.store.files import entries, read_file, replace_file, sync, writing

FORMAT = 1
_MARKER = "registry.json"


class Marker(msgspec.Struct):
    format: int


class Registry:
    """A folder of versioned models, which any number of processes may use at once.

    A `ref` is `name` for the latest version, `name@3` or `name@alias`. Reading never creates anything.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.store = Store(self.path)
        self._is_swept = False

    def create(self) -> None:
        """Make a missing or empty folder a registry. The first call also deletes what dead jobs left."""
        with writing(self.path):
            if not self._is_marked():
                self.path.mkdir(parents=True, exist_ok=True)
                replace_file(self.path / _MARKER, msgspec.json.encode(Marker(FORMAT)), self.path)
            if not self._is_swept:
                for folder in (self.store.path, self.path / "models"):
                    folder.mkdir(exist_ok=True)
                sync([self.path])
                list(sweep(self.path))
                self._is_swept = True

    def check(self) -> None:
        """Raise unless this release can read the folder. An empty one is a registry with no models."""
        if not self._is_marked() and not self.path.is_dir():
            raise IngestError(Code.NOT_A_REGISTRY, f"there is no registry at {self.path}")

    def _is_marked(self) -> bool:
        """False for a missing or empty folder. Raises for all else that is no registry of a known format."""
        if (text := read_file(self.path / _MARKER)) is None:
            found = [name for name in entries(self.path) if name[0] != "." and name != "lost+found"]
            if not found and not self.path.is_file():
                return False
            if (text := read_file(self.path / _MARKER)) is None:  # unless it was made just now
                raise IngestError(
                    Code.NOT_A_REGISTRY, f"{self.path} is neither a registry nor an empty folder"
                )
        try:
            version = msgspec.json.decode(text, type=Marker).format
        except ValueError as error:
            raise IngestError(Code.NOT_A_REGISTRY, f"{self.path / _MARKER} is invalid: {error}") from None
        if version > FORMAT:
            message = f"{self.path} has format {version}, and this release reads up to {FORMAT}"
            raise IngestError(Code.NEWER_FORMAT, f"the registry {message}: upgrade onnx-ingest")
        return True

    def open(self, ref: str) -> Model:
        history, number = self._resolve(ref)
        if (manifest := history.manifest(number)) is None:
            raise self._unknown(ref)
        return Model(self.store, history, manifest)

    def _resolve(self, ref: str) -> tuple[History, int]:
        """A version that exists, though it may be damaged."""
        name, which = parse_ref(ref)
        self.check()
        history = History.of(self.path, name)
        if isinstance(which, str):
            numbers = [history.labels().aliases.get(which, 0)]
        else:
            numbers = history.numbers() if which is None else [which]
        if (number := next(filter(history.is_live, reversed(numbers)), None)) is None:
            raise self._unknown(ref)
        return history, number

    def _unknown(self, ref: str) -> IngestError:
        return IngestError(Code.UNKNOWN_MODEL, f"there is no model {ref} in {self.path}")

    def versions(self, name: str) -> builtins.list[Manifest]:
        """Every version of a model, oldest first."""
        history, _ = self._resolve(name)
        return [manifest for manifest in map(history.manifest, history.numbers()) if manifest]

    def list(
        self,
        pattern: str | None = None,
        *,
        tags: Mapping[str, str | None] | None = None,
        operators: Iterable[str] = (),
        all_versions: bool = False,
        after: str = "",
        on_error: Callable[[IngestError], None] | None = None,
    ) -> Iterator[Manifest]:
        """The latest version of each model, by name, read only as the caller goes on.

        It must match the shell-style `pattern`, have all `tags` (None stands for any value), use all
        `operators`, and have a name that sorts `after` that one. With `on_error`, a model that cannot be
        read is reported there and passed over.
        """
        self.check()
        wanted = set(operators)
        for history in History.all(self.path):
            if history.name <= after or (pattern is not None and not fnmatchcase(history.name, pattern)):
                continue
            try:
                found = map(history.manifest, history.numbers()) if all_versions else [history.latest()]
                for manifest in filter(None, found):
                    if wanted <= manifest.operators.keys() and _has_tags(history, manifest.version, tags):
                        yield manifest
            except IngestError as error:
                if on_error is None:
                    raise
                on_error(error)

    def __repr__(self) -> str:
        return f"Registry({str(self.path)!r})"


def _has_tags(history: History, version: int, wanted: Mapping[str, str | None] | None) -> bool:
    if not wanted:
        return True
    tags = history.labels().tags.get(version, {})
    return all(key in tags and value in (None, tags[key]) for key, value in wanted.items())
