"""A version's source files, read back through its recipe."""

import bisect
import itertools
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ingest.errors import Code, IngestError
from ingest.ir.data import Buffer
from ingest.registry.names import escaped
from ingest.registry.recipe import FileRecipe, Segment
from ingest.storage.drafts import Drafts
from ingest.store.arrays import Store
from ingest.store.reading import StoredData
from ingest.wire.sources import Source


class OriginalFile(Source):
    """One source file. `location` is the model's name for it, and empty for the model's own file."""

    def __init__(self, store: Store, recipe: FileRecipe) -> None:
        self.location = recipe.location
        self.size = recipe.size
        self._store = store
        self._segments = recipe.segments
        self._starts = list(itertools.accumulate((part.length for part in recipe.segments), initial=0))

    def read(self, offset: int, length: int) -> bytes:
        """Any range, unchecked."""
        end, parts = min(offset + length, self.size), []
        number = bisect.bisect_right(self._starts, offset) - 1
        while offset < end:
            count = min(end, self._starts[number + 1]) - offset
            parts.append(self._part(self._segments[number], offset - self._starts[number], count))
            offset, number = offset + count, number + 1
        return b"".join(parts)

    def _part(self, segment: Segment, start: int, count: int) -> bytes:
        if segment.array:
            return StoredData.open(self._store, segment.array).read(segment.offset + start, count)
        return segment.literal[start : start + count] if segment.literal else bytes(count)

    def chunks(self) -> Iterator[Buffer]:
        """The whole file, with every stored array checked against its digest."""
        for segment in self._segments:
            if not segment.array:
                yield self._part(segment, 0, segment.length)
                continue
            start, end = segment.offset, segment.offset + segment.length
            for chunk in StoredData.open(self._store, segment.array).chunks():
                yield memoryview(chunk)[max(start, 0) : max(end, 0)]
                start, end = start - len(chunk), end - len(chunk)

    def matches(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        with open(path, "rb") as file:
            return all(file.read(len(chunk)) == bytes(chunk) for chunk in self.chunks())


def relative_path(location: str, model_name: str) -> PurePosixPath:
    """Where a source file goes within the folder of a model file named `model_name`.

    A data file that lay outside the model's folder cannot go back there, so it goes into a folder of its own.
    """
    path = PurePosixPath(location or model_name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        return PurePosixPath(f"{model_name}.outside", escaped(location))
    return path


def write_original(files: list[OriginalFile], path: Path) -> None:
    """Write the model's file to `path` and its data files beside it. None appears until all are complete."""
    model, *data_files = files
    targets = {file: path.parent / relative_path(file.location, path.name) for file in data_files}
    with Drafts.beside(path) as drafts:
        drafts.write(path, model.chunks())
        for file, target in targets.items():
            if _is_needed(file, target, path.parent, drafts.paths.get(target, target)):
                drafts.write(target, file.chunks())


def _is_needed(file: OriginalFile, target: Path, folder: Path, present: Path) -> bool:
    """The model chose this name, not the user, so it may neither replace a file nor follow a link outside."""
    if not target.parent.resolve().is_relative_to(folder.resolve()):
        raise IngestError(Code.DATA_OUTSIDE, f"a link leads the data file {file.location!r} out of {folder}")
    if not os.path.lexists(present):
        return True
    if not present.is_symlink() and file.matches(present):
        return False
    raise IngestError(
        Code.NAME_CONFLICT, f"the data file {file.location!r} would replace {target}: export somewhere else"
    )
