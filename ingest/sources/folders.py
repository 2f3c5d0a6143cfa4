"""Walks local folders. All of it blocks."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from ingest.sources.naming import is_cached
from ingest.sources.selection import COMPANIONS, Selection, home_of, is_skipped

Found: TypeAlias = tuple[str, OSError | None]
"""The path of a file below the root, or that of a folder which cannot be listed, with the reason."""
_Wanted: TypeAlias = Callable[[str], bool]
_Identity: TypeAlias = tuple[int, int]


def walk(root: Path, selection: Selection, avoid: Path | None = None) -> Iterator[Found]:
    """The wanted ONNX files below `root`.

    The order is always the same. A folder is entered once, under its own name if it has one below `root`.
    """
    return _walk(root, "", selection.wants, selection.enters, _barred(root, avoid))


def _walk(
    root: Path,
    home: str,
    takes: _Wanted,
    enters: _Wanted,
    seen: set[_Identity],
    as_file: _Wanted | None = None,
) -> Iterator[Found]:
    """`files_in`, except that it enters no folder twice, and none that is `seen` already."""
    pending = deque([home and f"{home}/"])
    while pending:
        prefix = pending.popleft()
        try:
            if (identity := _identity(root / prefix)) in seen:
                continue
            seen.add(identity)
            if as_file and as_file(prefix):
                yield prefix, None
                continue
            files, folders, links = _listing(root / prefix, prefix, takes, enters)
        except OSError as error:
            yield prefix.rstrip("/"), error
            continue
        yield from ((relative, None) for relative in files)
        pending.extendleft(reversed(folders))
        pending.extend(links)


def files_in(
    root: Path, home: str, takes: _Wanted, enters: _Wanted, avoid: Path | None, as_file: _Wanted | None = None
) -> Iterator[Found]:
    """The files of any kind in the folder `home` of `root`. A folder with two names is listed under both.

    A folder that `as_file` picks is listed itself, with a `/` at its end, in place of its files.
    """
    pending = [(home and f"{home}/", _barred(root / home, avoid))]
    while pending:
        prefix, above = pending.pop()
        try:
            if (identity := _identity(root / prefix)) in above:
                continue
            if as_file and as_file(prefix):
                yield prefix, None
                continue
            files, folders, links = _listing(root / prefix, prefix, takes, enters)
        except OSError as error:
            yield prefix.rstrip("/"), error
            continue
        yield from ((relative, None) for relative in files)
        pending += [(folder, above | {identity}) for folder in reversed(folders + links)]


def offered_in(root: Path, home: str, selection: Selection, avoid: Path | None) -> Iterator[Found]:
    """The files in `home` that the patterns choose.

    Hidden and temporary files are among them. A hidden folder stands for all in it.
    """
    return files_in(root, home, selection.matches, selection.allows, avoid, is_skipped)


def files_around(
    root: Path, homes: Iterable[str], selection: Selection, avoid: Path | None, without: Iterable[str] = ()
) -> Iterator[str]:
    """The absolute paths of what `root` offers, with models in `homes`, outside the folders `without`.

    In a hub's cache only the models' folders count, since the files outside them are the cache's own.
    """
    folders = set(homes)
    if is_cached(root) or not any(is_cached(root / home) for home in folders):
        folders = {""}
    seen = _barred(root, avoid) | _identities(root / folder for folder in without)
    for folder in folders:
        found = _walk(root, folder, selection.matches, selection.allows, seen, is_skipped)
        yield from (f"{root}/{relative}" for relative, error in found if not error)


def companions_of(model: str) -> tuple[str, ...]:
    """A file that is given alone may lie anywhere, so only the usual names beside it count as left out."""
    return tuple(filter(os.path.isfile, (f"{home_of(model)}/{name}" for name in COMPANIONS)))


def _barred(root: Path, avoid: Path | None) -> set[_Identity]:
    """The folders that a link must not lead into."""
    return _identities([*Path(os.path.realpath(root)).parents, *([avoid] if avoid else [])])


def _identities(folders: Iterable[Path]) -> set[_Identity]:
    found = set()
    for folder in folders:
        with suppress(OSError):
            found.add(_identity(folder))
    return found


def _identity(folder: Path) -> _Identity:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def _listing(
    folder: Path, prefix: str, takes: _Wanted, enters: _Wanted
) -> tuple[list[str], list[str], list[str]]:
    """Files, folders, and links to folders."""
    files: list[str] = []
    folders: list[str] = []
    links: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            relative = prefix + entry.name
            linked = entry.is_symlink()
            if os.path.isdir(entry) if linked else entry.is_dir():  # a link may be a loop of its own
                if enters(relative):
                    (links if linked else folders).append(relative + "/")
            elif takes(relative):
                files.append(relative)
    return sorted(files), sorted(folders), sorted(links)
