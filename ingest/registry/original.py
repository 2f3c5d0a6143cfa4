"""A version's source files, read back through its recipe."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import msgspec
from blake3 import blake3

from ingest.buffers import Buffer
from ingest.errors import Code, IngestError
from ingest.ir import DType
from ingest.options import Limits
from ingest.registry.contents import Contents
from ingest.registry.format import format1
from ingest.registry.format.names import escaped
from ingest.registry.format.recipe import OWN_LOCATION, FileRecipe, Recipe, Segment
from ingest.storage.outputs import OutputFiles
from ingest.tensor_store.stored_data import checked
from ingest.wire.files import PiecedFile, StoredRange

if TYPE_CHECKING:
    from ingest.wire.proto import ModelProto


class OriginalFile(PiecedFile):
    """One source file. `location` is a lone model's name for it, and empty for the model's own file."""

    def __init__(self, contents: Contents, recipe: FileRecipe, path: str, digest: str | None) -> None:
        super().__init__(segment.length for segment in recipe.segments)
        self.path = path
        self.location = recipe.location
        self.recipe = recipe
        self._contents = contents
        self._digest = digest
        if digest:  # else it is computed when it is asked for
            self.digest = digest
        self._segments = recipe.segments
        self._arrays = [segment.array for segment in recipe.segments if segment.array]

    def stored_ranges(self) -> Iterator[StoredRange]:
        for start, segment in zip(self._starts, self._segments, strict=False):
            if segment.array:
                yield StoredRange(start, segment.array, segment.offset, segment.length)

    def check_intact(self) -> None:
        with self._contents.fetching(self._arrays):
            for array in self._arrays:
                self._contents.tensor(array).check_once()

    def _read_piece(self, number: int, start: int, count: int) -> Iterable[bytes]:
        segment = self._segments[number]
        if segment.array:
            return [self._contents.tensor(segment.array).read(segment.offset + start, count)]
        return [segment.literal[start : start + count] if segment.literal else bytes(count)]

    def skeleton(self, limits: Limits) -> ModelProto:
        """An ONNX file without its large tensors. Of those, only ones of uint8 may have to be read."""
        from ingest.wire.model import scan
        from ingest.wire.proto import ModelProto

        contents = self._contents
        weights = {weight.digest for weight in contents.record.manifest.weights}
        others = [*{*self._arrays} - weights]
        dtypes = contents.store.storage.map(lambda digest: contents.tensor(digest).dtype, others)
        # The scanner reads past the start of a tensor, and a long run of the graph is stored as uint8.
        weights.update(
            digest for digest, dtype in zip(others, dtypes, strict=True) if dtype is not DType.UINT8
        )
        segments = [Segment(each.length) if each.array in weights else each for each in self._segments]
        zeroed = OriginalFile(contents, FileRecipe(self.location, self.size, segments), self.path, None)
        return ModelProto.FromString(scan(zeroed, limits).skeleton)

    def _unchecked(self) -> Iterator[bytes]:
        for number, segment in enumerate(self._segments):
            if segment.array:
                yield from self._contents.tensor(segment.array).windows(segment.offset, segment.length)
            else:
                yield from self._read_piece(number, 0, segment.length)

    def read_bytes(self) -> bytes:
        return b"".join(self.chunks())

    def chunks(self) -> Iterator[Buffer]:
        """The whole file. The last of it comes only if all is as it was stored."""
        if not self._digest:
            yield from self.checked_by_tensor()
            return
        with self._contents.fetching(self._arrays):
            mismatch = IngestError(Code.DAMAGED, f"{self.path} does not match its digest")
            try:
                yield from checked(self._unchecked(), blake3(), self._digest, mismatch)
            except IngestError as error:
                if error is not mismatch:
                    raise
                deque(self.checked_by_tensor(), 0)  # a tensor's error says more
                number = self._contents.record.manifest.version
                raise self._contents.history.damaged(number, error.message) from None

    def checked_by_tensor(self) -> Iterator[Buffer]:
        """The whole file, which ends early at the first damaged tensor."""
        with self._contents.fetching(self._arrays):
            for number, segment in enumerate(self._segments):
                if segment.array:
                    start, end = segment.offset, segment.offset + segment.length
                    for chunk in self._contents.tensor(segment.array).chunks():
                        yield memoryview(chunk)[max(start, 0) : max(end, 0)]
                        start, end = start - len(chunk), end - len(chunk)
                else:
                    yield from self._read_piece(number, 0, segment.length)

    def matches(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        with open(path, "rb") as file:
            return all(file.read(len(chunk)) == bytes(chunk) for chunk in self.chunks())


def files_of(contents: Contents) -> dict[str, OriginalFile]:
    manifest = contents.record.manifest
    recipes = {
        digest: msgspec.json.decode(contents.document(digest), type=Recipe)
        for digest in contents.record.recipes()
    }
    by_location = {(digest, file.location): file for digest, each in recipes.items() for file in each.files}
    files: dict[str, OriginalFile] = {}
    for file in format1.listed_files(manifest, recipes):
        location = file.path if files or manifest.is_bundle else OWN_LOCATION
        files[file.path] = OriginalFile(contents, by_location[file.recipe, location], file.path, file.digest)
    return files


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
    with OutputFiles.beside(path) as outputs:
        outputs.write(path, model.chunks())
        for file, target in targets.items():
            if _is_needed(file, target, path.parent, outputs.paths.get(target, target)):
                outputs.write(target, file.chunks())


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
