"""Finds a registry's models, and with few requests the objects that each one has."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial

import msgspec

from ingest.errors import Code, IngestError, tolerating
from ingest.registry.format import journal
from ingest.registry.format.history import History, Listing
from ingest.registry.format.names import MODELS, check_name, escaped, unescaped
from ingest.registry.format.records import Record
from ingest.storage.base import ObjectReader, TaggedObject

_WILDCARD = re.compile(r"[*?\[]")
_NOTHING = journal.Extent()


class Surveyed(msgspec.Struct, eq=False, gc=False):
    """A model, with what its folder had when it was listed."""

    history: History
    objects: dict[str, TaggedObject] | None
    """By their names in the folder. None if it could not be listed."""

    def listing(self) -> Listing:
        """What the model should have. It raises if the folder cannot be listed."""
        return self.history.listing(None if self.objects is None else Listing.of(self.objects))


def histories(storage: ObjectReader, reader: journal.Reader, pattern: str | None) -> list[History]:
    """The models whose names match the shell-style `pattern`, by name, lost ones too."""
    if pattern is not None and _is_name(pattern):
        with suppress(IngestError):
            check_name(pattern)
            return [History(storage, pattern, reader.extent)]
        return []
    extents = reader.snapshot().extents()
    return _matching(storage, extents, storage.names(MODELS), pattern)


def survey(
    storage: ObjectReader, reader: journal.Reader, pattern: str | None, after: str = ""
) -> list[Surveyed]:
    """The `histories` whose names sort `after` that one, each with its objects."""
    if storage.is_remote and (pattern is None or not _is_name(pattern)):
        with tolerating(Code.UNREADABLE):  # a service cannot read one model's folder, so each is listed alone
            return [
                model for model in _listed_together(storage, reader, pattern) if model.history.name > after
            ]
    later = (history for history in histories(storage, reader, pattern) if history.name > after)
    return [*storage.map(_listed_alone, later)]


def _long_name(storage: ObjectReader, folder: str) -> str:
    """The name behind a hashed folder that the journal lacks, read from a version. Empty if none has it."""
    history = History(storage, folder, lambda name: _NOTHING, folder)
    for number in history.in_folder().numbers:
        with tolerating(Code.DAMAGED, Code.UNREADABLE):
            head = history.head(number)
            if head and (name := head.manifest.name if isinstance(head, Record) else head.name) != folder:
                return name
    return ""


def _is_name(pattern: str) -> bool:
    return not _WILDCARD.search(pattern)


def _matching(
    storage: ObjectReader,
    extents: Mapping[str, journal.Extent],
    folders: Iterable[str],
    pattern: str | None,
) -> list[History]:
    """`extents` must be older than `folders`, or a new model would seem lost."""

    def extent(name: str) -> journal.Extent:
        return extents.get(name, _NOTHING)

    names = {folder: unescaped(folder) for folder in folders}
    names |= {escaped(name): name for name in extents.keys() - set(names.values())}
    hashed = [folder for folder, name in names.items() if name is None]
    names.update(zip(hashed, storage.map(partial(_long_name, storage), hashed), strict=True))
    named = ((name or folder, folder) for folder, name in names.items())
    found = named if pattern is None else (pair for pair in named if fnmatchcase(pair[0], pattern))
    return [History(storage, name, extent, folder) for name, folder in sorted(found)]


def _listed_together(storage: ObjectReader, reader: journal.Reader, pattern: str | None) -> list[Surveyed]:
    """From one flat listing."""
    extents, by_folder = reader.snapshot().extents(), defaultdict[str, list[TaggedObject]](list)
    for found in storage.tagged(MODELS):
        by_folder[f"{found.key}/".split("/", 2)[1]].append(found)
    matching = _matching(storage, extents, by_folder, pattern)
    return [Surveyed(history, _by_name(by_folder[history.folder])) for history in matching]


def _listed_alone(history: History) -> Surveyed:
    _ = history.journaled  # first, so that it is not ahead of the listing
    try:
        return Surveyed(history, _by_name(history.storage.tagged(f"{MODELS}/{history.folder}")))
    except IngestError as error:
        if error.code is not Code.UNREADABLE:
            raise
        return Surveyed(history, None)


def _by_name(objects: Iterable[TaggedObject]) -> dict[str, TaggedObject]:
    """The files of a version of format 1, which is a folder, count as one object."""
    named: dict[str, TaggedObject] = {}
    for found in sorted(objects):
        name = f"{found.key}//".split("/", 3)[2]
        if other := named.get(name):
            size, tag = other.size + found.size, f"{other.tag} {found.tag}"
            found = TaggedObject(other.key, size, tag, other.is_settled and found.is_settled)
        named[name] = found
    return named
