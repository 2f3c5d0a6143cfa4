"""What counts as one model in a watched folder: an ONNX file, or a bundle. All of it blocks."""

import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ingest.errors import IngestError
from ingest.job.source import Source
from ingest.sources.bundles import bundle_at, find_bundles
from ingest.sources.folders import Found, files_around, files_in, walk
from ingest.sources.naming import name_in_folder, name_of_bundle, prefixed
from ingest.sources.selection import LeftOut, Selection, check_one_model, home_of, is_temporary
from ingest.storage.stamps import Stamp, opened
from ingest.storage.writers import has_writer, is_in_memory
from ingest.wire.files import LocalFile

_HASHING_REST = 50  # times as long as the hashing took
_SWAP_FILE = re.compile(r"\..+\.sw[a-p]")  # an editor holds it open, and no copy is under way


class FileState(NamedTuple):
    """What the watcher compares to tell that a file has changed."""

    stamp: Stamp
    digest: str | None
    """Only of a file in memory, which can change while its stamp stays."""


Stamps: TypeAlias = dict[str, FileState | None]
"""By path. None stands for a file that is not there."""


class WatchedModels:
    """The ONNX files of a watched folder, each a model that goes by its path below `root`."""

    are_bundles = False

    def __init__(self, root: Path, selection: Selection, prefix: str, avoid: Path) -> None:
        self._root, self._selection, self._prefix, self._avoid = root, selection, prefix, avoid
        self._in_memory: dict[int, bool] = {}
        """By device."""
        self._hashed: dict[str, tuple[FileState, float]] = {}
        """The last state of each file in memory, and the time until which it is not hashed again."""
        self.hashing_seconds = 0.0
        """The processor time that those have taken so far."""

    def find(self) -> Iterable[Found]:
        return walk(self._root, self._selection, self._avoid)

    def name(self, model: str) -> str:
        return prefixed(self._prefix, name_in_folder(self._root, model))

    def path(self, model: str) -> str:
        return str(self._root / model)

    def relative(self, path: str) -> str:
        return path.removeprefix(f"{self._root}/")

    def home(self, model: str) -> str:
        """The folder below `root` that holds the model's files."""
        return home_of(model)

    def stamps(self, model: str, known: Iterable[str]) -> Stamps:
        """The states of the files that can be seen to be the model's, and of the `known` ones."""
        return {
            path: self._state(path) for path in dict.fromkeys([*map(self.path, self._files(model)), *known])
        }

    def graphs(self, model: str) -> list[str]:
        """The model's ONNX files."""
        return [self.path(file) for file in self._files(model) if self._selection.wants(file)]

    def source(self, model: str, stamps: Stamps) -> Source:
        """What the pipeline takes only if each file still has its stamp."""
        return Source.local_model(self._root / model, _bare(stamps))

    def left_out(self, models: Iterable[str], taken: Iterable[str]) -> list[str]:
        """The files that the folder has now, other than the `taken` ones of these models."""
        left_out = LeftOut()
        left_out.taken(taken)
        left_out.found(files_around(self._root, map(self.home, models), self._selection, self._avoid))
        return left_out.files()

    def _files(self, model: str) -> Iterable[str]:
        return [model]

    def _state(self, path: str) -> FileState | None:
        with suppress(OSError, ValueError):
            stamp = Stamp.of(status := os.stat(path))
            with suppress(OSError, IngestError):  # ingesting the model reports why it cannot be read
                if stat.S_ISREG(status.st_mode) and self._lies_in_memory(path, status.st_dev):
                    return self._with_digest(path, stamp)
            return FileState(stamp, None)
        self._hashed.pop(path, None)
        return None

    def _with_digest(self, path: str, stamp: Stamp) -> FileState:
        """A file that keeps its stamp is hashed again only after a rest, so that it takes no whole core."""
        state, until = self._hashed.get(path, (None, 0.0))
        if state is None or state.stamp != stamp or time.monotonic() > until:
            start, state = time.thread_time(), FileState(stamp, LocalFile(Path(path)).digest)
            self.hashing_seconds += (seconds := time.thread_time() - start)
            self._hashed[path] = state, time.monotonic() + _HASHING_REST * seconds
        return state

    def _lies_in_memory(self, path: str, device: int) -> bool:
        if device not in self._in_memory:
            with opened(path) as descriptor:
                self._in_memory[device] = is_in_memory(descriptor)
        return self._in_memory[device]


class WatchedBundles(WatchedModels):
    """The folders in a watched folder that are models, each by its path below `root`."""

    are_bundles = True

    def find(self) -> Iterable[Found]:
        return find_bundles(self._root, self._selection, self._avoid)

    def name(self, model: str) -> str:
        return prefixed(self._prefix, name_of_bundle(self._root, model))

    def home(self, model: str) -> str:
        return model

    def source(self, model: str, stamps: Stamps) -> Source:
        bundle = bundle_at(self._root, model, self._selection, self._avoid, _bare(stamps))
        check_one_model(bundle.files.keys())
        return bundle

    def _files(self, model: str) -> Iterator[str]:
        """Hidden and temporary files count too, since a copy under way writes to those."""
        allows = self._selection.allows
        return (relative for relative, _ in files_in(self._root, model, allows, allows, self._avoid))


def _bare(stamps: Stamps) -> frozenset[Stamp]:
    return frozenset(state.stamp for state in stamps.values() if state)


def stamp_at(path: str) -> Stamp | None:
    with suppress(OSError):
        return Stamp.of(os.stat(path))
    return None


class Signs(NamedTuple):
    """What suggests that a model's files are not complete yet."""

    being_written: str | None = None
    """A file that a process has open for writing."""
    seems_unfinished: bool = False
    """A file is temporary, or has a hole, as a preallocated one has until it is full."""


def signs_of_copying(stamps: Stamps) -> Signs:
    """Opens each file, so that on NFS too the stamps that are taken next are current."""
    being_written, seems_unfinished = None, False
    for path, state in stamps.items():
        if state is None:
            continue
        seems_unfinished |= is_temporary(path)
        with suppress(OSError), opened(path) as descriptor:
            if has_writer(descriptor) and not _SWAP_FILE.fullmatch(os.path.basename(path)):
                being_written = path
            if size := state.stamp.size:
                seems_unfinished |= os.lseek(descriptor, 0, os.SEEK_HOLE) < size
    return Signs(being_written, seems_unfinished)
