"""The registry's folder, and all that can be asked of it."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ingest.errors import Code, IngestError
from ingest.options import Options
from ingest.registry.collection import Collection, collect
from ingest.registry.history import History, Labels
from ingest.registry.manifest import Manifest, Outcome
from ingest.registry.model import Model
from ingest.registry.names import check_alias, check_tag, parse_ref
from ingest.registry.staging import sweep
from ingest.registry.usage import Usage
from ingest.registry.verification import Verification, verify
from ingest.storage.files import entries, read_file, replace_file, sync, unique_name, writing
from ingest.storage.places import check_local
from ingest.store.arrays import Store

if TYPE_CHECKING:
    from ingest.registry.difference import Change

FORMAT = 1
_MARKER = "registry.json"


class Marker(msgspec.Struct):
    format: int


class Registry:
    """A folder of versioned models, which any number of processes may use at once.

    A `ref` is `name` for the latest version, `name@3` or `name@alias`. Reading never creates anything.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        check_local(path, "the registry")
        self.path = Path(path).absolute()
        self.store = Store(self.path)
        self._is_swept = False

    def create(self) -> None:
        """Make a missing or empty folder a registry. The first call also deletes what dead jobs left."""
        with writing(self.path):
            if not self._is_marked():
                self.path.mkdir(parents=True, exist_ok=True)
                marker = msgspec.json.encode(Marker(FORMAT))
                replace_file(self.path / _MARKER, marker, self.path / f".{unique_name()}")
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
        name, which = parse_ref(ref)
        history, problem = History.of(self.path, name), f"there is no model {ref} in {self.path}"
        if which is not None and (latest := max(filter(history.is_live, history.numbers()), default=0)):
            kind = "alias" if isinstance(which, str) else "version"
            problem = f"there is no {kind} {ref}: the latest version is {name}@{latest}"
        return IngestError(Code.UNKNOWN_MODEL, problem)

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
        wanted = {operators} if isinstance(operators, str) else set(operators)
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

    def usage(self) -> Usage:
        """What sharing and compression save. It reads every manifest, and passes over damaged ones."""
        return Usage(self.path, self.store, self.list(all_versions=True, on_error=lambda error: None))

    def aliases(self, name: str) -> dict[str, int]:
        """The version that each alias of a model stands for."""
        return dict(sorted(self._resolve(name)[0].labels().aliases.items()))

    def alias(self, ref: str, alias: str) -> Manifest:
        """Make `name@alias` stand for this version, wherever it pointed before."""
        check_alias(alias)
        model = self.open(ref)
        with self._relabelling(model.manifest.ref) as (labels, number):
            labels.aliases[alias] = number
        return model.manifest

    def unalias(self, name: str, alias: str) -> None:
        check_alias(alias)
        with self._relabelling(f"{name}@{alias}") as (labels, _):
            del labels.aliases[alias]

    def tag(self, ref: str, tags: Mapping[str, str | None]) -> dict[str, str]:
        """Set tags of a version, and delete those given as None. Returns all that it now has."""
        for key, value in tags.items():
            check_tag(key, "" if value is None else value)
        with self._relabelling(ref) as (labels, number):
            merged = {**labels.tags.get(number, {}), **tags}
            labels.tags[number] = {key: value for key, value in merged.items() if value is not None}
        return labels.tags[number]

    @contextmanager
    def _relabelling(self, ref: str) -> Iterator[tuple[Labels, int]]:
        history, _ = self._resolve(ref)
        with writing(self.path), history.locked():
            labels = history.labels()
            yield labels, self._resolve(ref)[1]  # again, now that it cannot be removed
            history.write_labels(labels)

    def remove(self, ref: str, *, all_versions: bool = False, force: bool = False) -> builtins.list[str]:
        """Remove a version, or all of its model's, for good, and return their refs. `gc` frees the tensors.

        If any has an alias, none is removed, unless `force` has the aliases go too.
        """
        if all_versions and "@" in ref:
            raise IngestError(Code.INVALID_OPTION, f"{ref} is one version: to remove all, give only the name")
        history, _ = self._resolve(ref)
        with writing(self.path), history.locked():
            numbers = (
                [*filter(history.is_live, history.numbers())] if all_versions else [self._resolve(ref)[1]]
            )
            history.remove(numbers, force=force)
        return [f"{history.name}@{number}" for number in numbers]

    def gc(self, *, dry_run: bool = False) -> Collection:
        """Delete the tensors that no version needs, and what dead jobs left. Safe while others ingest."""
        self.check()
        return collect(self, dry_run=dry_run)

    def verify(self) -> Verification:
        """Hash everything again. A damaged tensor is set aside, so that adding its source again heals it."""
        self.check()
        return verify(self.path, self.store)

    def diff(self, first: str, second: str) -> builtins.list[Change]:
        """What differs between two versions. It is empty if they have the same content and options."""
        from ingest.registry.difference import changes

        return [*changes(self.open(first), self.open(second))]

    def rebuild(self, ref: str, options: Options | None = None, *, compress: bool = False) -> Outcome:
        """Ingest a version's source again from the registry alone, by default with the same options."""
        from ingest.ingestion.rebuilding import rebuild

        model = self.open(ref)
        return rebuild(self, model, options or model.options, compress=compress)

    def __repr__(self) -> str:
        return f"Registry({str(self.path)!r})"


def _has_tags(history: History, version: int, wanted: Mapping[str, str | None] | None) -> bool:
    if not wanted:
        return True
    tags = history.labels().tags.get(version, {})
    return all(key in tags and value in (None, tags[key]) for key, value in wanted.items())
