"""The backend of a registry behind a service, which makes each change itself when it is asked to."""

from pathlib import Path
from urllib.parse import quote

import msgspec

from ingest.client.connection import Connection, model_route
from ingest.client.objects import ServiceObjects
from ingest.client.upload import Upload
from ingest.errors import Code, IngestError, ModelWarning, tolerating
from ingest.options import Policy
from ingest.registry.backend import Backend
from ingest.registry.contents import Contents
from ingest.registry.format.labels import Force, NewLabels, TagValues, after_publishing
from ingest.registry.format.records import Record
from ingest.registry.model import Model
from ingest.registry.outcome import Outcome
from ingest.registry.policy import admit_aliases
from ingest.registry.repository import Repository, WritableRepository
from ingest.storage.folder_leases import FolderLeases
from ingest.tensor_store.cache import Cache
from ingest.tensor_store.cached import CachedStore


class _Removal(msgspec.Struct):
    removed: list[str]


class ServiceBackend(Backend):
    """Changes a registry through the routes of its service, which knows the actor by the token.

    Each request names a version by its number, so that a retry cannot meet another version. A delete that
    finds nothing has succeeded: an earlier try whose answer was lost has done it, or another caller has.
    """

    runs_jobs = True
    removes_several = False

    def __init__(self, url: str, token: str | None, cache: Cache, scratch: Path, timeout: float) -> None:
        self.service = Connection(url, token, timeout)
        self.repository = Repository(CachedStore(ServiceObjects(self.service), cache))
        self.scratch = scratch

    def create(self) -> None:
        self.repository.check()

    def sweep(self) -> None:
        FolderLeases(self.scratch).sweep()

    def writable_repository(self, purpose: str) -> WritableRepository:
        problem = f"{purpose} needs a folder or a bucket, and {self.service.url} is a service"
        raise IngestError(Code.INVALID_OPTION, f"{problem}: give it the registry that the service uses")

    def receive(
        self, version: Contents, name: str, labels: NewLabels, policy: Policy, actor: str | None
    ) -> Outcome:
        """A service trusts no IR from a client, so it gets the source's files and makes its own."""
        model, latest = Model(version), self.repository.history(name).latest_if_sound()
        original = model.manifest
        if latest and (same := latest.manifest).digest == original.digest:
            outcome = Outcome("unchanged", same, same.logical_bytes, 0, warnings=same.warnings)
        else:
            files = (
                model.files if original.is_bundle else {file.path: file for file in model.original_files()}
            )
            upload = Upload(
                self.service,
                self.repository,
                name,
                files,
                labels,
                is_bundle=original.is_bundle,
                variant=original.provenance.variant,
            )
            outcome, labels = upload.run()
        copy = outcome.manifest
        self.add_labels(name, copy.version, labels, policy)
        if copy.digest == original.digest:
            return outcome
        cause = f"the service made its own IR of {original.ref}, with other options or another release"
        warnings = [ModelWarning(Code.OTHER_DIGEST, cause), *outcome.warnings]
        return msgspec.structs.replace(outcome, warnings=warnings)

    def add_labels(self, name: str, number: int, labels: NewLabels, policy: Policy) -> None:
        """The tags come first, so that whoever follows an alias finds them. The policy is the service's."""
        with after_publishing(ref := f"{name}@{number}"):
            if labels.tags:
                self.set_tags(name, number, labels.tags, {}, labels.actor)
            for alias in labels.aliases:
                self._call_alias("PUT", ref, alias, None)

    def set_alias(
        self, record: Record, alias: str, expect: int | None, actor: str | None, policy: Policy
    ) -> None:
        """The service applies its own policy too."""
        if policy.keep_signature:
            history = self.repository.history(record.manifest.name)
            admit_aliases(policy, history, record.manifest.version, [alias], history.labels())
        self._call_alias("PUT", record.manifest.ref, alias, expect)

    def delete_alias(self, name: str, alias: str, expect: int | None, actor: str | None) -> None:
        with tolerating(Code.UNKNOWN_MODEL):
            self._call_alias("DELETE", f"{name}@{alias}", alias, expect)

    def _call_alias(self, method: str, ref: str, alias: str, expect: int | None) -> None:
        route = f"{model_route(ref)}/-/aliases/{quote(alias, safe='')}"
        self.service.call(
            method, route, dict[str, int], params=None if expect is None else {"expect": expect}
        )

    def set_tags(
        self, name: str, number: int, tags: TagValues, expect: TagValues, actor: str | None
    ) -> dict[str, str]:
        route = f"{model_route(f'{name}@{number}')}/-/tags"
        conditional = {key: {"value": tags[key], "expect": value} for key, value in expect.items()}
        return self.service.call("PATCH", route, dict[str, str], json={**tags, **conditional})

    def remove(
        self, name: str, numbers: list[int], *, is_whole_model: bool, force: Force, actor: str | None
    ) -> list[str]:
        refs = [f"{name}@{number}" for number in numbers]
        query = {"all_versions": is_whole_model, "force" if isinstance(force, bool) else "alias": force}
        with tolerating(Code.UNKNOWN_MODEL):
            route = model_route(name if is_whole_model else refs[0])
            return self.service.call("DELETE", route, _Removal, params=query).removed
        return refs
