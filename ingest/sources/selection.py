"""Which files of a folder are wanted, and which folders are models."""

import posixpath
from collections.abc import Collection, Container, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import islice

from ingest.errors import Code, IngestError
from ingest.options import strings

_SUFFIX = ".onnx"
_HIDDEN = (".", "~")
_MARKS = (".tmp", ".temp", ".part", ".partial")
_TEMPORARY = (*_MARKS, *(mark + _SUFFIX for mark in _MARKS), ".crdownload", ".incomplete", "~")
_GRAPHS_FOLDER = "onnx"
USUAL_DATA_SUFFIXES = (".data", "_data")
_USUAL_DATA = tuple(_SUFFIX + suffix for suffix in USUAL_DATA_SUFFIXES)
COMPANIONS = (
    "config.json",
    "genai_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
)
"""The usual names of the files that describe a model, or that it needs beside its graphs."""
_MOST_LEFT_OUT = 100_000


class LeftOut:
    """The files that were found with a run's models, and that no model took. Hidden folders end in `/`.

    An ONNX file has a result of its own, so it counts only if it is skipped.
    """

    def __init__(self) -> None:
        self._found: set[str] = set()
        self._taken: set[str] = set()

    def found(self, files: Iterable[str]) -> None:
        self._found.update(islice(filter(self._is_left, files), _MOST_LEFT_OUT - len(self._found)))

    def taken(self, files: Iterable[str]) -> None:
        self._taken.update(map(posixpath.normpath, filter(_may_be_left_out, files)))

    def files(self) -> list[str]:
        return sorted(filter(self._is_left, self._found))

    def _is_left(self, file: str) -> bool:
        return _may_be_left_out(file) and posixpath.normpath(file) not in self._taken


def _may_be_left_out(file: str) -> bool:
    return not is_onnx(file) or is_skipped(file)


def last_name(path: str) -> str:
    """The name of a file, or that of a folder with its `/`."""
    return path[path.rfind("/", 0, -1) + 1 :]


def is_skipped(path: str) -> bool:
    """Whether a file or folder is hidden or temporary by its own name."""
    return last_name(path).startswith(_HIDDEN) or is_temporary(path)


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
        return self.matches(relative) and not is_temporary(relative) and not _is_hidden(relative)

    def matches(self, relative: str) -> bool:
        """Whether the patterns choose the file. If it is hidden or temporary, it is still not taken."""
        return (not self._include or _matches(relative, self._include)) and not self.excludes(relative)

    def enters(self, relative: str) -> bool:
        return not _is_hidden(relative) and not self.excludes(relative)

    def allows(self, relative: str) -> bool:
        return not self.excludes(relative)

    def excludes(self, relative: str) -> bool:
        return bool(self._exclude) and _matches(relative, self._exclude)

    def offered(self, files: Iterable[str]) -> list[str]:
        """Those of a listing's files that the patterns choose. A hidden folder stands for all in it."""
        return list(dict.fromkeys(map(_up_to_hidden_folder, filter(self.matches, files))))

    def note_beside_models(self, url: str, files: list[str]) -> None:
        """Count all `files` below a remote folder as left out, unless a model takes them."""
        self.left_out.found(f"{url}/{file}" for file in self.offered(files))


def _is_hidden(relative: str) -> bool:
    return any(part.startswith(_HIDDEN) for part in relative.split("/"))


def _up_to_hidden_folder(relative: str) -> str:
    hidden = [f"{folder}/" for folder in _folders_above(relative) if is_skipped(f"{folder}/")]
    return hidden[-1] if hidden else relative


def is_onnx(path: str) -> bool:
    return path.lower().endswith(_SUFFIX)


def is_temporary(path: str) -> bool:
    return path.lower().endswith(_TEMPORARY)


def homes_of(onnx_files: Iterable[str]) -> dict[str, None]:
    """The topmost folders that hold one of these, directly or in `onnx/`, in order. The root is ""."""
    folders = dict.fromkeys(map(home_of, onnx_files))
    return {folder: None for folder in folders if home_above(folder, folders) is None}


def home_of(onnx_file: str) -> str:
    """The folder that holds this file, directly or in `onnx/`."""
    above, name = posixpath.split(folder := posixpath.dirname(onnx_file))
    return above if name == _GRAPHS_FOLDER else folder


def is_one_model(files: Collection[str]) -> bool:
    """False if a folder with these files may as well be several models, perhaps with one lying loose.

    Its subfolders plainly belong to it only if it has the config, and they have nothing but graphs. If there
    are several, those must be variants, which are named after its own.
    """
    homes = {home_of(file) for file in files if is_onnx(file)}
    if len(homes) <= 1:
        return True
    inner = homes - {""}
    has_own_files = any(home_above(file, inner) and not is_onnx_or_data(file) for file in files)
    graphs = [(home_of(file), last_name(file)[: -len(_SUFFIX)]) for file in files if is_onnx(file)]
    own = tuple(stem for home, stem in graphs if not home)
    do_belong = not has_own_files and (len(inner) == 1 or all(stem.startswith(own) for _, stem in graphs))
    return do_belong and any(name in files for name in COMPANIONS)


def check_one_model(files: Collection[str]) -> None:
    """Refuse a folder that has an ONNX file of its own, unless it `is_one_model`."""
    if not is_one_model(files):
        loose, *_, nested = sorted(sorted(filter(is_onnx, files)), key=home_of)
        raise IngestError(
            Code.INVALID_OPTION,
            f"it may be one model or several, since it has both {loose} and {nested}: for several, move "
            f"{loose} into a folder of its own or exclude it; for one, add this folder with a name (--name)",
        )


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
