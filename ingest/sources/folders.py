"""Finds the models in a folder."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

import msgspec

_SUFFIX = ".onnx"
_HIDDEN = (".", "~")
_TEMPORARY = tuple(mark + _SUFFIX for mark in (".tmp", ".temp", ".part", ".partial"))


class Selection(msgspec.Struct, frozen=True):
    """Which models of a folder are wanted, as shell patterns."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def of(cls, include: Iterable[str], exclude: Iterable[str]) -> Self:
        return cls(strings(include), strings(exclude))

    def wants(self, relative: str) -> bool:
        """Whether the file with this path below the folder is a model to ingest."""
        lowered = relative.lower()
        return (
            lowered.endswith(_SUFFIX)
            and not lowered.endswith(_TEMPORARY)
            and self.enters(relative)
            and (not self.include or _matches(relative, self.include))
        )

    def enters(self, relative: str) -> bool:
        hidden = any(part.startswith(_HIDDEN) for part in relative.split("/"))
        return not hidden and not (self.exclude and _matches(relative, self.exclude))


def strings(given: Iterable[str]) -> tuple[str, ...]:
    """A lone string counts as one, not as its characters."""
    return (given,) if isinstance(given, str) else tuple(given)


def _matches(relative: str, patterns: tuple[str, ...]) -> bool:
    """Whether a pattern fits any run of the path's parts, or with `/` in front, a run from its start."""
    path = f"/{relative}/"
    for pattern in patterns:
        lead = "/" if pattern.startswith("/") else "*/"
        core = pattern.removeprefix("./").strip("/")
        if any(fnmatchcase(path, f"{lead}{form}/*") for form in (core, core.replace("**/", ""))):
            return True
    return False


def walk(root: Path, selection: Selection, avoid: Path | None = None) -> Iterator[tuple[str, OSError | None]]:
    """The path below `root` of each wanted model, and of each folder that cannot be listed with the reason.

    The order is always the same. A folder is entered once, under its own name if it has one below `root`.
    """
    seen = set()
    for folder in (*Path(os.path.realpath(root)).parents, *([avoid] if avoid else [])):
        with suppress(OSError):
            seen.add(_identity(folder))
    pending = deque([""])
    while pending:
        prefix = pending.popleft()
        try:
            if (identity := _identity(root / prefix)) in seen:
                continue
            seen.add(identity)
            files, folders, links = _listing(root / prefix, prefix, selection)
        except OSError as error:
            yield prefix.rstrip("/"), error
            continue
        yield from ((relative, None) for relative in files)
        pending.extendleft(reversed(folders))
        pending.extend(links)


def _identity(folder: Path) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def _listing(folder: Path, prefix: str, selection: Selection) -> tuple[list[str], list[str], list[str]]:
    """Models, folders, and links to folders."""
    files: list[str] = []
    folders: list[str] = []
    links: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            relative = prefix + entry.name
            linked = entry.is_symlink()
            if os.path.isdir(entry) if linked else entry.is_dir():  # a link may be a loop of its own
                if selection.enters(relative):
                    (links if linked else folders).append(relative + "/")
            elif selection.wants(relative):
                files.append(relative)
    return sorted(files), sorted(folders), sorted(links)
