"""The changes that can be made to a registry: here in a folder or a bucket, or by asking a service."""

from abc import ABC, abstractmethod
from pathlib import Path

from ingest.options import Policy
from ingest.registry.contents import Contents
from ingest.registry.format.labels import Force, NewLabels, TagValues
from ingest.registry.format.records import Record
from ingest.registry.outcome import Outcome
from ingest.registry.repository import Repository, WritableRepository


class Backend(ABC):
    """What `Registry` calls once it has checked its arguments and resolved its refs. Every call blocks."""

    repository: Repository
    """All reading goes through it."""
    scratch: Path
    """A local folder for receipts and for files on their way in: the registry itself, or one in the cache."""
    runs_jobs = False
    """Whether it ingests sources itself, and so takes no drafts."""
    removes_several = True
    """Whether `remove` takes any choice of versions. Otherwise it takes one, or the whole model."""

    @abstractmethod
    def create(self) -> None:
        """Make the registry if that is possible and needed, and raise if it cannot be used."""

    @abstractmethod
    def sweep(self) -> None:
        """Delete the temporary files of dead jobs. Behind a service, only the local ones."""

    @abstractmethod
    def writable_repository(self, purpose: str) -> WritableRepository:
        """The repository for work that writes objects itself. If there is none, the error names `purpose`."""

    @abstractmethod
    def receive(
        self, version: Contents, name: str, labels: NewLabels, policy: Policy, actor: str | None
    ) -> Outcome:
        """Publish and label a copy of another registry's version, which `policy` has admitted."""

    @abstractmethod
    def add_labels(self, name: str, number: int, labels: NewLabels, policy: Policy) -> None:
        """Label a model's latest version, which the caller has just added or found unchanged."""

    @abstractmethod
    def set_alias(
        self, record: Record, alias: str, expect: int | None, actor: str | None, policy: Policy
    ) -> None: ...

    @abstractmethod
    def delete_alias(self, name: str, alias: str, expect: int | None, actor: str | None) -> None: ...

    @abstractmethod
    def set_tags(
        self, name: str, number: int, tags: TagValues, expect: TagValues, actor: str | None
    ) -> dict[str, str]:
        """Returns all the tags that the version now has."""

    @abstractmethod
    def remove(
        self, name: str, numbers: list[int], *, is_whole_model: bool, force: Force, actor: str | None
    ) -> list[str]:
        """Remove all of these versions or none, and return their refs."""
