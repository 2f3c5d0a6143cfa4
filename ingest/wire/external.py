"""Finds a model's external data files, and only where it is allowed to."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from ingest.errors import Code, IngestError
from ingest.wire.files import LocalFile, SourceFile
from ingest.wire.sniff import SIGNATURE_BYTES, refuse_stand_ins


class DataFiles:
    """The data files of one model. Each is looked up when a tensor first names it."""

    def __init__(self, model: SourceFile, roots: Sequence[str] = ()) -> None:
        self._model = model
        self._extra_roots = [Path(os.path.realpath(root)) for root in roots]
        self.found: dict[str, SourceFile] = {}
        """By location, in its plainest spelling."""

    def open(self, location: str) -> SourceFile:
        plain = str(PurePosixPath(location))
        if plain not in self.found:
            file = self.found[plain] = self.find(plain)
            refuse_stand_ins(plain, file.read(0, SIGNATURE_BYTES))
        return self.found[plain]

    def find(self, location: str) -> SourceFile:
        folders = self._model.folders
        if "\0" in location:
            raise IngestError(Code.INVALID_TENSOR, f"the data file's name {location!r} is not a path")
        leaves = os.path.isabs(location) or ".." in PurePosixPath(location).parts
        roots = self._extra_roots + (
            [] if leaves else [root for folder in folders for root in roots_of(folder)]
        )
        outside = IngestError(
            Code.DATA_OUTSIDE,
            f"the data file {location!r} lies outside the model's folder: allow its folder as a data root",
        )
        for folder in folders:
            target = Path(os.path.realpath(folder / location))
            if not any(target.is_relative_to(root) for root in roots):
                raise outside
            if os.path.lexists(target):
                found = LocalFile(folder / location, mapped=self._model.mapped)
                if found.real_path != target:  # a link was swapped meanwhile
                    raise outside
                return found
        if leaves and not folders:
            raise outside
        hint = (
            "it must come with the model" if folders else "a model with external data must be given as a path"
        )
        raise IngestError(Code.DATA_MISSING, f"the data file {location!r} is missing: {hint}")


def roots_of(folder: Path) -> list[Path]:
    """Where the files of `folder` may really lie: in it, or in the blobs of a Hugging Face cache around it.

    Such a cache keeps small files with their repository, and large ones in a folder for all repositories.
    """
    real = Path(os.path.realpath(folder))
    for snapshots in real.parents:
        if snapshots.name == "snapshots" and snapshots.parent.name.startswith("models--"):
            return [real, snapshots.parent / "blobs", snapshots.parent.parent / "blobs"]
    return [real]
