"""Changes the registry behind a service, through the service's routes. It knows the actor by the token."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import cast
from urllib.parse import quote

import msgspec

from ingest.errors import Code, IngestError, ModelWarning
from ingest.registry.catalog import Catalog
from ingest.registry.copying import outcome_of
from ingest.registry.manifest import Manifest, Outcome
from ingest.registry.model import Model
from ingest.registry.publishing import latest_if_sound
from ingest.registry.uploading import Sent, Upload, model_route
from ingest.storage.service import Service


class _Removal(msgspec.Struct):
    removed: list[str]


class Served:
    """Each `ref` has a number, so that a repeated request cannot meet another version."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.service = cast(Service, catalog.storage)

    def alias(self, ref: str, alias: str) -> None:
        self.service.call("PUT", _alias_route(ref, alias), dict[str, int])

    def unalias(self, name: str, alias: str) -> None:
        with _unless_gone():
            self.service.call("DELETE", _alias_route(f"{name}@{alias}", alias), dict[str, int])

    def tag(self, ref: str, tags: Mapping[str, str | None]) -> dict[str, str]:
        return self.service.call("PATCH", f"{model_route(ref)}/-/tags", dict[str, str], json=dict(tags))

    def remove(self, refs: list[str], *, all_versions: bool, force: bool) -> list[str]:
        route = model_route(refs[0].partition("@")[0] if all_versions else refs[0])
        query = {"all_versions": all_versions, "force": force}
        with _unless_gone():
            return self.service.call("DELETE", route, _Removal, params=query).removed
        return refs

    def receive(self, model: Model, name: str) -> Outcome:
        """A service takes nobody's word for an IR, so it gets the source's files, and makes its own."""
        original, history = model.manifest, self._catalog.history(name)
        if (latest := latest_if_sound(history)) and latest.manifest.digest == original.digest:
            return outcome_of(latest.manifest, is_new=False, added=0)
        files = [Sent(file.path, file.size, file.chunks) for file in model.original_files()]
        job = Upload(
            self.service, name, files, is_bundle=original.is_bundle, on_progress=lambda _: None
        ).run()
        copy = history.draft(job.version or 0).record.manifest
        if original.files and copy.files and _contents(copy) != _contents(original):
            problem = f"{copy.ref} at {self.service.url} does not have the files of {original.ref}: remove it"
            raise IngestError(Code.DAMAGED, problem)
        outcome = outcome_of(copy, is_new=job.status == "published", added=job.new_bytes)
        if copy.digest == original.digest:
            return outcome
        cause = f"the service made its own IR of {original.ref}, with other options or another release"
        return msgspec.structs.replace(
            outcome, warnings=[ModelWarning(Code.OTHER_DIGEST, cause), *copy.warnings]
        )


def _contents(manifest: Manifest) -> dict[str, str]:
    return {file.path: file.digest for file in manifest.files}


def _alias_route(ref: str, alias: str) -> str:
    return f"{model_route(ref)}/-/aliases/{quote(alias, safe='')}"


@contextmanager
def _unless_gone() -> Iterator[None]:
    """It was there just now, so a try whose answer was lost has deleted it, or another caller has."""
    try:
        yield
    except IngestError as error:
        if error.code is not Code.UNKNOWN_MODEL:
            raise
