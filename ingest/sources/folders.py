"""Walks local folders. All of it blocks."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from ingest.sources.selection import Selection, homes_of

Found: TypeAlias = tuple[str, OSError | None]
"""The path of a file below the root, or that of a folder which cannot be listed, with the reason."""
_Wanted: TypeAlias = Callable[[str], bool]

_COMPANIONS = (
    "config.json",
    "genai_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
)


def walk(root: Path, selection: Selection, avoid: Path | None = None) -> Iterator[Found]:
    """The wanted ONNX files below `root`.

    The order is always the same. A folder is entered once, under its own name if it has one below `root`.
    """
    seen = _barred(root, avoid)
    pending = deque([""])
    while pending:
        prefix = pending.popleft()
        try:
            if (identity := _identity(root / prefix)) in seen:
                continue
            seen.add(identity)
            files, folders, links = _listing(root / prefix, prefix, selection.wants, selection.enters)
        except OSError as error:
            yield prefix.rstrip("/"), error
            continue
        yield from ((relative, None) for relative in files)
        pending.extendleft(reversed(folders))
        pending.extend(links)


def files_in(root: Path, home: str, takes: _Wanted, enters: _Wanted, avoid: Path | None) -> Iterator[Found]:
    """The files of any kind in the folder `home` of `root`. A folder with two names is listed under both."""
    pending = [(home and f"{home}/", _barred(root / home, avoid))]
    while pending:
        prefix, above = pending.pop()
        try:
            if (identity := _identity(root / prefix)) in above:
                continue
            files, folders, links = _listing(root / prefix, prefix, takes, enters)
        except OSError as error:
            yield prefix.rstrip("/"), error
            continue
        yield from ((relative, None) for relative in files)
        pending += [(folder, above | {identity}) for folder in reversed(folders + links)]


def note_beside_models(root: Path, models: Iterable[str], selection: Selection, avoid: Path | None) -> None:
    """Count as left out what bundles of these ONNX files below `root` would have."""
    for home in homes_of(models):
        beside = files_in(root, home, selection.takes, selection.enters, avoid)
        selection.left_out.found(f"{root}/{relative}" for relative, error in beside if not error)


def note_companions(model: str, selection: Selection) -> None:
    """A file that is given alone may lie anywhere, so only the usual names beside it count as left out."""
    [home] = homes_of([model])
    selection.left_out.found(filter(os.path.isfile, (f"{home}/{name}" for name in _COMPANIONS)))


def _barred(root: Path, avoid: Path | None) -> set[tuple[int, int]]:
    """The folders that a link must not lead into."""
    barred = set()
    for folder in (*Path(os.path.realpath(root)).parents, *([avoid] if avoid else [])):
        with suppress(OSError):
            barred.add(_identity(folder))
    return barred


def _identity(folder: Path) -> tuple[int, int]:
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
