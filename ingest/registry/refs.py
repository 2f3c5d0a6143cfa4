"""Finds the version that a ref stands for: `name`, `name@3`, `name@alias` or `name@blake3:HEX`."""

from collections.abc import Callable
from typing import TypeVar

from ingest.errors import Code, IngestError
from ingest.registry.contents import Contents
from ingest.registry.format.history import History, Removed
from ingest.registry.format.labels import Labels
from ingest.registry.format.names import DigestPrefix, digest_hint, parse_ref
from ingest.registry.format.records import Record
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


def _candidates(history: History, which: int | str | DigestPrefix | None) -> list[int]:
    if isinstance(which, str):
        return [*filter(None, [history.labels().aliases.get(which)])]
    if isinstance(which, DigestPrefix):
        return _with_digest(history, which, only_newest=True)
    return history.numbers() if which is None else [which]


def _with_digest(history: History, digest: DigestPrefix, *, only_newest: bool = False) -> list[int]:
    """The versions that have this digest, in order. There are several if a model has returned to a content.

    A removed version counts toward an ambiguity, or a pin on it would come to name other bytes.
    """
    numbers = history.numbers()[::-1]
    live, matches, damage = list[int](), dict[str, int](), None
    for number, found in zip(numbers, history.storage.map(history.head_or_damage, numbers), strict=True):
        if isinstance(found, IngestError):
            damage = damage or found
        elif found:
            whole = found.manifest.digest if isinstance(found, Record) else found.digest or ""
            if whole.startswith(digest.digits):
                matches.setdefault(whole, number)
                if isinstance(found, Record):
                    live.append(number)
        if live and only_newest and digest.is_whole:
            break
    if len(matches) > 1:
        refs = " and ".join(f"{history.name}@{number} ({whole})" for whole, number in matches.items())
        raise IngestError(Code.INVALID_NAME, f"{digest.digits} is ambiguous, since it fits {refs}")
    if damage and not live:  # that version may be the one
        raise damage
    if matches and not live:
        raise history.removed(*matches.values())
    return live[::-1]


def check_one_version(history: History, ref: str) -> None:
    """Raise if `ref` has a digest that several versions share."""
    if isinstance(which := parse_ref(ref)[1], DigestPrefix) and len(same := _with_digest(history, which)) > 1:
        problem = f"{ref} stands for the versions {', '.join(map(str, same))}: remove each by its number"
        raise IngestError(Code.INVALID_NAME, problem)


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


def alias_before(repository: Repository, labels: Labels, name: str, alias: str) -> int:
    """The version that an alias was at before its last change, which may have deleted it."""
    events = [event for event in labels.events() if event.alias == alias]
    if alias in labels.aliases:
        before = events[-1].previous if events else None
    elif events:
        before = events[-1].version
    else:
        raise unknown(repository, f"{name}@{alias}")
    if before is None:
        problem = f"{name}@{alias} is at {name}@{labels.aliases[alias]}, and was at no version before"
        raise IngestError(Code.UNKNOWN_MODEL, problem)
    if not repository.history(name).is_live(before):
        problem = f"{name}@{alias} was at {name}@{before} before, which has been removed"
        raise IngestError(Code.UNKNOWN_MODEL, problem)
    return before


def unknown(repository: Repository, ref: str) -> IngestError:
    """The error for a ref that stands for no version."""
    name, which = parse_ref(ref)
    history, problem = repository.history(name), f"there is no model {ref} in {repository.storage.url}"
    if which is not None and (latest := next(filter(history.is_live, reversed(history.numbers())), 0)):
        kind = "alias" if isinstance(which, str) else "version"
        problem = f"there is no {kind} {ref}: the latest version is {name}@{latest}"
    return IngestError(Code.UNKNOWN_MODEL, problem + digest_hint(ref))
