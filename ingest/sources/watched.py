"""What counts as one model in a watched folder: an ONNX file, or a bundle. All of it blocks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from ingest.job.source import Source
from ingest.sources.bundles import bundle_at, find_bundles, note_loose_files
from ingest.sources.folders import Found, files_in, note_beside_models, walk
from ingest.sources.naming import name_in_folder, name_of_bundle, prefixed
from ingest.sources.selection import Selection, is_temporary
from ingest.storage.stamps import Stamp

Stamps: TypeAlias = dict[str, Stamp | None]
"""By path. None stands for a file that is not there."""


class WatchedModels:
    """The ONNX files of a watched folder, each a model that goes by its path below `root`."""

    def __init__(self, root: Path, selection: Selection, prefix: str, avoid: Path) -> None:
        self._root, self._selection, self._prefix, self._avoid = root, selection, prefix, avoid

    def find(self) -> Iterable[Found]:
        return walk(self._root, self._selection, self._avoid)

    def name(self, model: str) -> str:
        return prefixed(self._prefix, name_in_folder(self._root, model))

    def path(self, model: str) -> str:
        return str(self._root / model)

    def stamps(self, model: str, known: Iterable[str]) -> Stamps:
        """The stamps of the files that can be seen to be the model's, and of the `known` ones."""
        return _stamps_of([self.path(model), *known])

    def graphs(self, model: str) -> list[str]:
        """The model's ONNX files."""
        return [self.path(model)]

    def source(self, model: str, stamps: Stamps) -> Source:
        """What the pipeline takes only if each file still has its stamp."""
        return Source.local_model(self._root / model, frozenset(filter(None, stamps.values())))

    def left_out(self, models: Iterable[str], taken: Iterable[str]) -> list[str]:
        note_beside_models(self._root, models, self._selection, self._avoid)
        self._selection.left_out.taken(taken)
        return self._selection.left_out.files()


class WatchedBundles(WatchedModels):
    """The folders in a watched folder that are models, each by its path below `root`."""

    def find(self) -> Iterable[Found]:
        return find_bundles(self._root, self._selection, self._avoid)

    def name(self, model: str) -> str:
        return prefixed(self._prefix, name_of_bundle(self._root, model))

    def stamps(self, model: str, known: Iterable[str]) -> Stamps:
        """Hidden and temporary files count too, since a copy under way writes to those."""
        return _stamps_of([*map(self.path, self._files(model)), *known])

    def graphs(self, model: str) -> list[str]:
        return [self.path(file) for file in self._files(model) if self._selection.wants(file)]

    def source(self, model: str, stamps: Stamps) -> Source:
        seen = frozenset(filter(None, stamps.values()))
        return bundle_at(self._root, model, self._selection, self._avoid, seen)

    def left_out(self, models: Iterable[str], taken: Iterable[str]) -> list[str]:
        note_loose_files(self._root, models, self._selection, self._avoid)
        return self._selection.left_out.files()

    def _files(self, model: str) -> Iterator[str]:
        def counts(relative: str) -> bool:
            return not self._selection.excludes(relative)

        return (relative for relative, _ in files_in(self._root, model, counts, counts, self._avoid))


def _stamps_of(paths: Iterable[str]) -> Stamps:
    stamps: Stamps = dict.fromkeys(paths)
    for path in stamps:
        with suppress(OSError, ValueError):
            stamps[path] = Stamp.of(os.stat(path))
    return stamps


def seems_unfinished(stamps: Stamps) -> bool:
    """Whether a file is temporary, or has a hole, as a preallocated one has until it is full."""
    for path, stamp in stamps.items():
        if stamp and is_temporary(path):
            return True
        if stamp and stamp.size:
            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    if os.lseek(descriptor, 0, os.SEEK_HOLE) < stamp.size:
                        return True
                finally:
                    os.close(descriptor)
    return False
