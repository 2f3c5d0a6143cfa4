"""Finds the version that a ref stands for: `name`, `name@3` or `name@alias`."""

from ingest.errors import Code, IngestError
from ingest.registry.catalog import Catalog
from ingest.registry.contents import Contents
from ingest.registry.format.history import History
from ingest.registry.format.labels import Labels
from ingest.registry.format.names import parse_ref


def candidates_of(catalog: Catalog, ref: str) -> tuple[History, list[int]]:
    """The model's history and the numbers that `ref` may mean. It means the highest that is not removed."""
    name, which = parse_ref(ref)
    catalog.check()
    history = catalog.history(name)
    if isinstance(which, str):
        return history, [*filter(None, [history.labels().aliases.get(which)])]
    return history, history.numbers() if which is None else [which]


def contents_of(catalog: Catalog, ref: str) -> Contents:
    """The version that `ref` stands for, which must have a sound manifest."""
    history, numbers = candidates_of(catalog, ref)
    if (record := history.latest(numbers)) is None:
        raise unknown(catalog, ref)
    return Contents(catalog.store, history, record)


def resolve(catalog: Catalog, ref: str) -> tuple[History, int]:
    """The model and the number of a version that exists, though it may be damaged."""
    history, numbers = candidates_of(catalog, ref)
    if (number := next(filter(history.is_live, reversed(numbers)), None)) is None:
        raise unknown(catalog, ref)
    return history, number


def check_alias_is_at(catalog: Catalog, labels: Labels, name: str, alias: str, expect: int | None) -> None:
    """Raise unless the alias exists, and points at the version `expect` if that is given."""
    if alias not in labels.aliases:
        raise unknown(catalog, f"{name}@{alias}")
    labels.check_at(name, alias, expect)


def unknown(catalog: Catalog, ref: str) -> IngestError:
    """The error for a ref that stands for no version."""
    name, which = parse_ref(ref)
    history, problem = catalog.history(name), f"there is no model {ref} in {catalog.storage.url}"
    if isinstance(which, str) and (number := history.labels().aliases.get(which)):
        return history.damaged(number, f"{ref} points at it, but it is missing")
    if which is not None and (latest := next(filter(history.is_live, reversed(history.numbers())), 0)):
        kind = "alias" if isinstance(which, str) else "version"
        problem = f"there is no {kind} {ref}: the latest version is {name}@{latest}"
    return IngestError(Code.UNKNOWN_MODEL, problem)
