"""A version's source files, read back through its recipe."""

import bisect
import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

import msgspec
from blake3 import blake3

from ingest.errors import Code, IngestError
from ingest.ir.data import Buffer
from ingest.registry.contents import Contents
from ingest.registry.manifest import own_path
from ingest.registry.names import escaped
from ingest.registry.recipe import OWN_LOCATION, FileRecipe, Recipe, Segment
from ingest.storage.drafts import Drafts
from ingest.store.reading import checked
from ingest.wire.sources import Source


class OriginalFile(Source):
    """One source file. `location` is a lone model's name for it, and empty for the model's own file."""

    def __init__(self, contents: Contents, recipe: FileRecipe, path: str, digest: str | None) -> None:
        self.path = path
        self.location = recipe.location
        self.size = recipe.size
        self.recipe = recipe
        self._contents = contents
        self._digest = digest
        self._segments = recipe.segments
        self._starts = list(itertools.accumulate((part.length for part in recipe.segments), initial=0))

    @cached_property
    def digest(self) -> str:
        """The BLAKE3 hash of its bytes. Format 1 kept none, so there it costs a read."""
        if self._digest is not None:
            return self._digest
        hasher = blake3()
        for chunk in self.chunks():
            hasher.update(chunk)
        return hasher.hexdigest()

    def read(self, offset: int, length: int) -> bytes:
        """Any range, unchecked."""
        end, parts = min(offset + length, self.size), list[bytes]()
        number = bisect.bisect_right(self._starts, offset) - 1
        while offset < end:
            count = min(end, self._starts[number + 1]) - offset
            parts += self._part(self._segments[number], offset - self._starts[number], count)
            offset, number = offset + count, number + 1
        return b"".join(parts)

    def _part(self, segment: Segment, start: int, count: int) -> Iterable[bytes]:
        if segment.array:
            return self._contents.tensor(segment.array).windows(segment.offset + start, count)
        return [segment.literal[start : start + count] if segment.literal else bytes(count)]

    def read_bytes(self) -> bytes:
        return b"".join(self.chunks())

    def chunks(self) -> Iterator[Buffer]:
        """The whole file. The last of it comes only if all is as it was stored."""
        if self._digest is None:
            yield from self.chunks_from(0)
            return
        with self._contents.fetching(segment.array for segment in self._segments if segment.array):
            number = self._contents.record.manifest.version
            mismatch = self._contents.history.damaged(number, f"{self.path} does not match its digest")
            parts = (part for segment in self._segments for part in self._part(segment, 0, segment.length))
            try:
                yield from checked(parts, blake3(), self._digest, mismatch)
            except IngestError as error:
                if error is mismatch:  # a tensor's error says more
                    deque(self.chunks_from(0), 0)
                raise

    def chunks_from(self, position: int) -> Iterator[Buffer]:
        """The end of the file. Each tensor in it is checked, and no other is read."""
        first = bisect.bisect_right(self._starts, position) - 1
        skipped, segments = position - self._starts[first], self._segments[first:]
        with self._contents.fetching(segment.array for segment in segments if segment.array):
            for segment in segments:
                if segment.array:
                    start, end = segment.offset + skipped, segment.offset + segment.length
                    for chunk in self._contents.tensor(segment.array).chunks():
                        yield memoryview(chunk)[max(start, 0) : max(end, 0)]
                        start, end = start - len(chunk), end - len(chunk)
                else:
                    yield from self._part(segment, skipped, segment.length - skipped)
                skipped = 0

    def matches(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        with open(path, "rb") as file:
            return all(file.read(len(chunk)) == bytes(chunk) for chunk in self.chunks())


def files_of(contents: Contents) -> dict[str, OriginalFile]:
    manifest = contents.record.manifest
    recipes = {
        (digest, file.location): file
        for digest in contents.record.recipes()
        for file in msgspec.json.decode(contents.document(digest), type=Recipe).files
    }
    if not manifest.files:
        paths = {location: location or own_path({at for _, at in recipes}) for _, location in recipes}
        return {
            paths[at]: OriginalFile(contents, recipe, paths[at], None) for (_, at), recipe in recipes.items()
        }
    locations = [file.path for file in manifest.files]
    if not manifest.is_bundle:
        locations[0] = OWN_LOCATION
    return {
        file.path: OriginalFile(contents, recipes[file.recipe, location], file.path, file.digest)
        for file, location in zip(manifest.files, locations, strict=True)
    }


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
