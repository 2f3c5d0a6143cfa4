"""Finds every version, and what should be there and is not: `verify` reports that, and it stops `gc`."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from ingest.errors import Code, IngestError
from ingest.plain import Plain
from ingest.registry.catalog import Catalog
from ingest.registry.format.history import History
from ingest.registry.format.journal import Extent
from ingest.registry.format.labels import Labels
from ingest.registry.format.records import Record

MOST_MISSING = 1000  # of one model: a stray file's number could be any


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
    missing: list[int]
    problems: list[Problem]
    dangling: list[Problem]
    """Aliases of removed versions. They hide nothing that `gc` must keep."""


def accounts(catalog: Catalog, journaled: Mapping[str, Extent]) -> Iterator[Account]:
    """Check every model for lost versions. Read `journaled` first, or a new version would seem lost."""
    histories = {history.key(""): history for history in catalog.histories()}
    histories |= {history.key(""): history for history in map(catalog.history, journaled)}
    return catalog.storage.map(
        lambda history: account_of(history, journaled.get(history.name, Extent())), histories.values()
    )


def account_of(history: History, journaled: Extent) -> Account:
    name, problems, labels = history.name, [], Labels()
    numbers, has_labels = history.listing()
    try:
        if has_labels:
            labels = history.labels()
        elif journaled.has_labels:
            raise history.lost_labels()
    except IngestError as error:
        problems.append(Problem(error.code, error.message, []))
    highest = max(journaled.highest, *numbers[-1:], *labels.versions(), 0)
    expected = sorted(
        {*numbers, *labels.versions(), *range(1, min(highest, len(numbers) + MOST_MISSING) + 1)}
    )
    account = Account(history, Extent(highest, has_labels), [], [], [], problems, [])
    for number in expected:
        ref, aliases = f"{name}@{number}", labels.aliases_of(number)
        try:
            head = history.head(number)
        except IngestError as error:
            if error.code not in (Code.DAMAGED, Code.UNREADABLE):
                raise
            account.damaged.append(number)
            problems.append(Problem(error.code, f"{error.message}: restore it, or remove the version", [ref]))
            continue
        if isinstance(head, Record):
            account.records.append(head)
        elif head is None:
            account.missing.append(number)
            problems.append(Problem(Code.DAMAGED, history.lost(number, aliases).message, [ref]))
        elif aliases and (aliases := history.labels().aliases_of(number)):  # unless it was removed just now
            problem = f"the alias {name}@{aliases[0]} points at the removed {ref}: move or delete it"
            account.dangling.append(Problem(Code.DAMAGED, problem, [ref]))
    return account
