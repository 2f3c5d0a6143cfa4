"""Finds the version that a ref stands for: `name`, `name@3` or `name@alias`."""

from collections.abc import Callable
from typing import TypeVar

from ingest.errors import Code, IngestError
from ingest.registry.contents import Contents
from ingest.registry.format.history import History, Removed
from ingest.registry.format.labels import Labels
from ingest.registry.format.names import parse_ref
from ingest.registry.repository import Repository

_T = TypeVar("_T")


def resolve(repository: Repository, ref: str) -> tuple[History, int]:
    """The model and the number of the version that `ref` stands for, which may be damaged or lost."""
    return _find(
        repository, ref, lambda history, number: (history, number) if history.is_live(number) else None
    )


def contents_of(repository: Repository, ref: str) -> Contents:
    """The version that `ref` stands for, which must have a sound manifest."""

    def read(history: History, number: int) -> Contents | None:
        return Contents(repository.store, history, record) if (record := history.record(number)) else None

    return _find(repository, ref, read)


def _find(repository: Repository, ref: str, read: Callable[[History, int], _T | None]) -> _T:
    """What `read` gives for the version. It gives None for one that does not exist or has been removed."""
    name, which = parse_ref(ref)
    repository.check()
    history, tried = repository.history(name), None
    # Others may publish or move the alias, and then remove what was found, so it looks until nothing changes.
    while (numbers := _candidates(history, which)) != tried:
        for number in reversed(numbers):
            if (found := read(history, number)) is not None:
                return found
        tried = numbers
    if isinstance(which, str) and numbers:
        raise history.dangling(which, numbers[0])
    raise unknown(repository, ref)


def _candidates(history: History, which: int | str | None) -> list[int]:
    if isinstance(which, str):
        return [*filter(None, [history.labels().aliases.get(which)])]
    return history.numbers() if which is None else [which]


def outlasting_removal(repository: Repository, ref: str, use: Callable[[Contents], _T]) -> _T:
    """Call `use` on the version. If that is removed meanwhile, call it on the one that `ref` names then."""
    while True:
        version = contents_of(repository, ref)
        try:
            return use(version)
        except Removed:
            is_of_another = version.history.is_live(version.record.manifest.version)
            if is_of_another or isinstance(parse_ref(ref)[1], int):
                raise


def check_alias_is_at(
    repository: Repository, labels: Labels, name: str, alias: str, expect: int | None
) -> None:
    """Raise unless the alias exists, and points at the version `expect` if that is given."""
    if alias not in labels.aliases:
        raise unknown(repository, f"{name}@{alias}")
    labels.check_at(name, alias, expect)


def unknown(repository: Repository, ref: str) -> IngestError:
    """The error for a ref that stands for no version."""
    name, which = parse_ref(ref)
    history, problem = repository.history(name), f"there is no model {ref} in {repository.storage.url}"
    if which is not None and (latest := next(filter(history.is_live, reversed(history.numbers())), 0)):
        kind = "alias" if isinstance(which, str) else "version"
        problem = f"there is no {kind} {ref}: the latest version is {name}@{latest}"
    return IngestError(Code.UNKNOWN_MODEL, problem)
