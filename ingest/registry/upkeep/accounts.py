"""Finds every version, and what should be there and is not: `verify` reports that, and it stops `gc`."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from ingest.errors import Code, IngestError
from ingest.plain import Plain
from ingest.registry.format.history import History, Listing
from ingest.registry.format.journal import Extent
from ingest.registry.format.labels import Labels
from ingest.registry.format.records import Record
from ingest.registry.format.survey import Surveyed, survey
from ingest.registry.repository import Repository


class Problem(Plain, msgspec.Struct, frozen=True):
    """Something in a registry that is damaged or missing."""

    code: str
    message: str
    versions: list[str]
    """The versions that it affects, as `name@3`."""
    array: str | None = None


class Account(NamedTuple):
    """What one model has, held against what it should have."""

    history: History
    extent: Extent
    records: list[Record]
    damaged: list[int]
    """The versions that are damaged or lost."""
    problems: list[Problem]
    dangling: list[Problem]
    """Aliases of removed versions. They hide nothing that `gc` must keep."""


def accounts(repository: Repository) -> Iterator[Account]:
    def account(model: Surveyed) -> Account:
        return account_of(model.history, model.listing())

    return repository.storage.map(account, survey(repository.storage, repository.journal, None))


def account_of(history: History, listing: Listing | None = None) -> Account:
    def read(number: int) -> Record | IngestError | None:
        try:
            return history.record(number)
        except IngestError as error:
            if error.code not in (Code.DAMAGED, Code.UNREADABLE):
                raise
            return error

    problems, labels = [], Labels()
    numbers, has_labels = listing or history.listing()
    try:
        labels = history.labels() if has_labels else labels
    except IngestError as error:
        problems.append(Problem(error.code, error.message, []))
    expected = sorted({*numbers, *labels.versions()})
    account = Account(
        history, Extent(max(expected, default=0), has_labels, labels.revision), [], [], problems, []
    )
    for number, found in zip(expected, history.storage.map(read, expected), strict=True):
        ref = f"{history.name}@{number}"
        if isinstance(found, IngestError):
            account.damaged.append(number)
            problems.append(Problem(found.code, found.message, [ref]))
        elif found:
            account.records.append(found)
        # The labels are read again, since the alias and then the version may have gone just now.
        elif labels.aliases_of(number) and (aliases := history.labels().aliases_of(number)):
            problem = history.dangling(aliases[0], number).message
            account.dangling.append(Problem(Code.DAMAGED, problem, [ref]))
    return account
