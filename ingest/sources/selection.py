"""Which files of a folder are wanted, and which folders are models."""

import posixpath
from collections.abc import Container, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import filterfalse, islice

from ingest.options import strings

_SUFFIX = ".onnx"
_HIDDEN = (".", "~")
_MARKS = (".tmp", ".temp", ".part", ".partial")
_TEMPORARY = (*_MARKS, *(mark + _SUFFIX for mark in _MARKS), ".crdownload", ".incomplete", "~")
_GRAPHS_FOLDER = "onnx"
USUAL_DATA_SUFFIXES = (".data", "_data")
_USUAL_DATA = tuple(_SUFFIX + suffix for suffix in USUAL_DATA_SUFFIXES)
_MOST_LEFT_OUT = 100_000


class LeftOut:
    """The files that were found with a run's models, and that no model took.

    An ONNX file has a result of its own, and its usual data file goes with it, so those never count.
    """

    def __init__(self) -> None:
        self._found: set[str] = set()
        self._taken: set[str] = set()

    def found(self, files: Iterable[str]) -> None:
        self._found.update(islice(filterfalse(is_onnx_or_data, files), _MOST_LEFT_OUT - len(self._found)))

    def taken(self, files: Iterable[str]) -> None:
        self._taken.update(map(posixpath.normpath, filterfalse(is_onnx_or_data, files)))

    def files(self) -> list[str]:
        return sorted(file for file in self._found if posixpath.normpath(file) not in self._taken)


def is_onnx_or_data(file: str) -> bool:
    """Whether this is named as an ONNX file, or as its data file usually is."""
    return file.lower().endswith((_SUFFIX, *_USUAL_DATA))


class Selection:
    """A choice among a folder's files by shell patterns. Paths are relative to that folder."""

    def __init__(self, include: Iterable[str] = (), exclude: Iterable[str] = ()) -> None:
        self._include, self._exclude = strings(include), strings(exclude)
        self.has_patterns = bool(self._include or self._exclude)
        self.left_out = LeftOut()

    def wants(self, relative: str) -> bool:
        """Whether the file is an ONNX file to ingest."""
        return is_onnx(relative) and self.takes(relative)

    def takes(self, relative: str) -> bool:
        """Whether the file, of any kind, is chosen."""
        is_included = not self._include or _matches(relative, self._include)
        return is_included and not is_temporary(relative) and self.enters(relative)

    def enters(self, relative: str) -> bool:
        hidden = any(part.startswith(_HIDDEN) for part in relative.split("/"))
        return not hidden and not self.excludes(relative)

    def excludes(self, relative: str) -> bool:
        return bool(self._exclude) and _matches(relative, self._exclude)

    def note_beside_models(self, url: str, files: list[str]) -> None:
        """Of all `files` below a remote folder, count as left out those in a folder that is a model."""
        homes = homes_of(filter(self.wants, files))
        beside = (file for file in files if home_above(file, homes) is not None and self.takes(file))
        self.left_out.found(f"{url}/{file}" for file in beside)


def is_onnx(path: str) -> bool:
    return path.lower().endswith(_SUFFIX)


def is_temporary(path: str) -> bool:
    return path.lower().endswith(_TEMPORARY)


def homes_of(onnx_files: Iterable[str]) -> dict[str, None]:
    """The topmost folders that hold one of these, directly or in `onnx/`, in order. The root is ""."""
    folders: dict[str, None] = {}
    for folder in map(posixpath.dirname, onnx_files):
        above, name = posixpath.split(folder)
        folders[above if name == _GRAPHS_FOLDER else folder] = None
    return {folder: None for folder in folders if home_above(folder, folders) is None}


def home_above(relative: str, homes: Container[str]) -> str | None:
    """The one of `homes` that holds this file or folder, at any depth."""
    return next((folder for folder in _folders_above(relative) if folder in homes), None)


def _folders_above(relative: str) -> Iterator[str]:
    while relative:
        yield (relative := relative.rpartition("/")[0])


def _matches(relative: str, patterns: tuple[str, ...]) -> bool:
    """Whether a pattern fits any run of the path's parts, or with `/` in front, a run from its start."""
    path = f"/{relative}/"
    for pattern in patterns:
        lead = "/" if pattern.startswith("/") else "*/"
        core = pattern.removeprefix("./").strip("/")
        if any(fnmatchcase(path, f"{lead}{form}/*") for form in (core, core.replace("**/", ""))):
            return True
    return False
