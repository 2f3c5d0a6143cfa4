"""The backend of a registry in a folder or a bucket, whose objects this process writes itself."""

from pathlib import Path

from ingest.options import Policy
from ingest.registry.backend import Backend
from ingest.registry.commit import add_labels
from ingest.registry.contents import Contents
from ingest.registry.format.history_writer import WritableHistory
from ingest.registry.format.labels import Force, Labels, NewLabels, TagValues
from ingest.registry.format.records import Record
from ingest.registry.outcome import Outcome
from ingest.registry.policy import admit_aliases
from ingest.registry.refs import check_alias_is_at
from ingest.registry.repository import WritableRepository
from ingest.registry.transfer import warm
from ingest.registry.upkeep.copy import copy_version


class DirectBackend(Backend):
    """Changes a registry through its storage."""

    repository: WritableRepository

    def __init__(self, repository: WritableRepository, scratch: Path) -> None:
        self.repository = repository
        self.scratch = scratch

    def create(self) -> None:
        self.repository.prepare()

    def sweep(self) -> None:
        self.repository.storage.leases.sweep()

    def writable_repository(self, purpose: str) -> WritableRepository:
        return self.repository

    def _history(self, name: str) -> WritableHistory:
        self.repository.prepare()
        return self.repository.history(name)

    def receive(
        self, version: Contents, name: str, labels: NewLabels, policy: Policy, actor: str | None
    ) -> Outcome:
        return copy_version(version, self.repository, name, labels, policy, actor)

    def add_labels(self, name: str, number: int, labels: NewLabels, policy: Policy) -> None:
        add_labels(self._history(name), number, labels, policy)

    def set_alias(
        self, record: Record, alias: str, expect: int | None, actor: str | None, policy: Policy
    ) -> None:
        history, number = self._history(record.manifest.name), record.manifest.version

        def change(labels: Labels) -> None:
            if labels.aliases.get(alias) != number:
                labels.check_at(history.name, alias, expect)
                admit_aliases(policy, history, number, [alias], labels)
            labels.set_alias(alias, number, actor)

        history.label(number, change)
        warm(self.repository, record.holds)

    def delete_alias(self, name: str, alias: str, expect: int | None, actor: str | None) -> None:
        def change(labels: Labels) -> None:
            check_alias_is_at(self.repository, labels, name, alias, expect)
            labels.delete_alias(alias, actor)

        self._history(name).relabel(change)

    def set_tags(
        self, name: str, number: int, tags: TagValues, expect: TagValues, actor: str | None
    ) -> dict[str, str]:
        def change(labels: Labels) -> None:
            labels.check_tags(name, number, tags, expect)
            labels.set_tags(number, dict(tags), actor)

        return self._history(name).label(number, change).tags.get(number, {})

    def remove(
        self, name: str, numbers: list[int], *, is_whole_model: bool, force: Force, actor: str | None
    ) -> list[str]:
        self._history(name).remove(numbers, force=force, actor=actor)
        return [f"{name}@{number}" for number in numbers]
