"""Changes the registry behind a service, through the service's routes. It knows the actor by the token."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, cast
from urllib.parse import quote

import msgspec

from ingest.errors import Code, IngestError, ModelWarning, tolerating
from ingest.registry.catalog import Catalog
from ingest.registry.copying import outcome_of
from ingest.registry.manifest import Outcome
from ingest.registry.model import Model
from ingest.registry.publishing import latest_if_sound
from ingest.registry.splicing import LEAST_BYTES, Splicing
from ingest.registry.uploading import RemoteJob, Sent, Upload, model_route
from ingest.storage.service import ServiceStorage

if TYPE_CHECKING:
    from ingest.registry.original import OriginalFile


class _Removal(msgspec.Struct):
    removed: list[str]


class Served:
    """The changes that a client can ask of a service.

    Each `ref` has a number, so that a repeated request cannot meet another version. What is to be deleted was
    there just now: if it is unknown, a try whose answer was lost has deleted it, or another caller has.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.service = cast(ServiceStorage, catalog.storage)

    def alias(self, ref: str, alias: str, expect: int | None) -> None:
        self.service.call("PUT", _alias_route(ref, alias, expect), dict[str, int])

    def unalias(self, name: str, alias: str, expect: int | None) -> None:
        with tolerating(Code.UNKNOWN_MODEL):
            self.service.call("DELETE", _alias_route(f"{name}@{alias}", alias, expect), dict[str, int])

    def tag(self, ref: str, tags: Mapping[str, str | None]) -> dict[str, str]:
        return self.service.call("PATCH", f"{model_route(ref)}/-/tags", dict[str, str], json=dict(tags))

    def remove(self, refs: list[str], *, all_versions: bool, force: bool) -> list[str]:
        route = model_route(refs[0].partition("@")[0] if all_versions else refs[0])
        query = {"all_versions": all_versions, "force": force}
        with tolerating(Code.UNKNOWN_MODEL):
            return self.service.call("DELETE", route, _Removal, params=query).removed
        return refs

    def receive(self, model: Model, name: str) -> Outcome:
        """A service takes nobody's word for an IR, so it gets the source's files, and makes its own."""
        original, history = model.manifest, self._catalog.history(name)
        if (latest := latest_if_sound(history)) and latest.manifest.digest == original.digest:
            return outcome_of(latest.manifest, is_new=False, added=0)
        files = [*model.files.values()] if original.is_bundle else model.original_files()
        job = self._upload(files, name, is_bundle=original.is_bundle)
        copy = history.draft(job.version or 0).record.manifest
        if original.is_bundle and (lost := model.files.keys() - {file.path for file in copy.files}):
            problem = f"{copy.ref} at {self.service.url} lacks {min(lost)}, as the service left it out"
            raise IngestError(Code.UNSUPPORTED, problem)
        outcome = outcome_of(copy, is_new=job.status == "published", added=job.new_bytes)
        if copy.digest == original.digest:
            return outcome
        cause = f"the service made its own IR of {original.ref}, with other options or another release"
        return msgspec.structs.replace(
            outcome, warnings=[ModelWarning(Code.OTHER_DIGEST, cause), *copy.warnings]
        )

    def _upload(self, files: list[OriginalFile], name: str, *, is_bundle: bool) -> RemoteJob:
        """At first without the large tensors that the service has. If that fails, it gets all, and heals."""

        def upload_without(known: set[str]) -> Upload:
            sent = [_sent(file, known) for file in files]
            return Upload(self.service, name, sent, is_bundle=is_bundle, on_progress=lambda _: None)

        segments = (segment for file in files for segment in file.recipe.segments)
        large = [*{each.array for each in segments if each.array and each.length >= LEAST_BYTES}]
        if known := set(compress(large, self.service.map(self._catalog.store.holds, large))):
            upload = upload_without(known)
            try:
                return upload.run()
            except IngestError as error:
                if upload.job or error.code not in (Code.INVALID_REQUEST, Code.UNAVAILABLE):
                    raise
        return upload_without(set()).run()


def _sent(file: OriginalFile, known: set[str]) -> Sent:
    splicing = Splicing.of(file, known)
    chunks = partial(splicing.rest, file) if splicing.splices else file.chunks
    return Sent(file.path, file.size - splicing.nbytes, chunks, splicing)


def _alias_route(ref: str, alias: str, expect: int | None) -> str:
    route = f"{model_route(ref)}/-/aliases/{quote(alias, safe='')}"
    return route if expect is None else f"{route}?expect={expect}"
