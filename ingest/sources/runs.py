"""Takes the models of a run from its sources, a bounded number at a time."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

from ingest.errors import Code, IngestError
from ingest.registry.format.names import check_name
from ingest.sources.entries import Entry, Given
from ingest.sources.naming import prefixed

_T = TypeVar("_T")

_MOST_ENTRIES = 4096
_MOST_SECONDS = 0.5


def entries_of(
    sources: Iterable[Given], expand: Callable[[Given], Iterator[Entry]], name: str | None, prefix: str = ""
) -> Iterator[Entry]:
    """Each model under its final name. The first to claim a name gets it, and a repeated file counts once."""
    claims: dict[str, str] = {}
    for entry in chain.from_iterable(_named(expand(source), name) for source in sources):
        entry.name = entry.name and prefixed(prefix, entry.name)
        if isinstance(entry.content, IngestError):
            pass
        elif (rival := claims.get(entry.name)) is None:
            try:
                _check_name(entry)
                claims[entry.name] = entry.source
            except IngestError as error:
                entry.content = error
        elif entry.local_path and _same_place(entry.source, rival):
            continue
        else:
            problem = f"it claims the name {entry.name!r}, as {rival} does"
            entry.content = IngestError(
                Code.NAME_CONFLICT, f"{problem}: add them in separate runs, named apart"
            )
        yield entry


def _named(entries: Iterator[Entry], name: str | None) -> Iterable[Entry]:
    """A given name fits only a source that holds one model."""
    if name is None:
        return entries
    entry = only_entry(entries, "give a prefix instead of a name")
    entry.name = name
    return [entry]


def only_entry(entries: Iterator[Entry], remedy: str) -> Entry:
    """The first entry, which fails with this remedy if there is a second."""
    first, *others = islice(entries, 2)
    if others:
        problem = f"what was given holds other models too, such as {others[0].source}: {remedy}"
        first.content = IngestError(Code.INVALID_OPTION, problem)
    return first


def _check_name(entry: Entry) -> None:
    if not entry.name:
        raise IngestError(Code.INVALID_NAME, "the model needs a name")
    check_name(entry.name)


def _same_place(first: str, second: str) -> bool:
    """A link in another folder is another model, since other data files may lie beside it."""
    (folder, file), (other_folder, other_file) = (os.path.split(each.rstrip("/")) for each in (first, second))
    return file == other_file and os.path.realpath(folder) == os.path.realpath(other_folder)


def next_entries(found: Iterator[tuple[Entry, _T]]) -> list[tuple[Entry, _T]]:
    """The next entries, the largest first, so that no long job starts when the others are done."""
    taken = []
    deadline = time.monotonic() + _MOST_SECONDS
    for item in found:
        taken.append(item)
        if item[0].in_memory or len(taken) >= _MOST_ENTRIES or time.monotonic() > deadline:
            break
    return sorted(taken, key=lambda item: -(item[0].size or 0))
