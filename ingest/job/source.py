"""The files of one version, wherever they come from. Importing this loads no NumPy."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from ingest.derivation import Derivation, Variant
from ingest.registry.format.recipe import OWN_LOCATION
from ingest.storage.stamps import Stamp
from ingest.wire.files import LocalFile, SourceFile


class Source(msgspec.Struct, frozen=True):
    """A set of files by relative path, of which the `parts` are ONNX files.

    A lone model is a source with one part, whose path is empty: the file's name is no part of its content.
    """

    files: Mapping[str, SourceFile | Path]
    """An absolute `Path` is opened only when the job starts, so the job reads the file as it is then."""
    parts: tuple[str, ...]
    local_path: str | None = None
    """The local file or folder that the source is. The data files that its parts name are then looked for on
    the disk. A source with no local path has all of them in `files`."""
    within: str | None = None
    """The folder that the caller gave for a bundle, into which the bundle's links may lead."""
    stamps: frozenset[Stamp] | None = None
    """If given, a file whose stamp is none of these has changed since the caller saw it complete."""
    digests: Mapping[str, str | None] = {}
    """The files as their sender listed them, each with its digest unless the sender cannot compute one.
    The job fails if its version would have other files or other bytes."""
    skipped: tuple[str, ...] = ()
    """The hidden and temporary files and folders of a bundle's folder, which are not among `files`."""
    is_private: bool = False
    """The files are the pipeline's own copies, to which nobody else writes."""
    derivation: Derivation | None = None
    """If given, there are no files yet: the job's worker makes them from a version in the registry."""
    variant: Variant | None = None
    """How the files were derived, if they were."""

    @classmethod
    def lone_model(cls, file: SourceFile | Path, data_files: Mapping[str, SourceFile] = {}) -> Source:
        """A model that has no data files but these, by the locations that it names."""
        return cls({OWN_LOCATION: file, **data_files}, (OWN_LOCATION,))

    @classmethod
    def local_model(cls, path: Path, stamps: frozenset[Stamp] | None = None) -> Source:
        """The model at an absolute path, with the data files that lie beside it."""
        return cls({OWN_LOCATION: path}, (OWN_LOCATION,), str(path), stamps=stamps)

    @property
    def is_bundle(self) -> bool:
        return OWN_LOCATION not in self.files

    def open_files(self) -> dict[str, SourceFile]:
        return {
            path: LocalFile(file) if isinstance(file, Path) else file for path, file in self.files.items()
        }

    def size_of(self, paths: Iterable[str]) -> int:
        """The bytes of these files. One that is missing counts as empty, since reading it reports why."""
        size = 0
        for path in paths:
            with suppress(OSError, ValueError):
                file = self.files.get(path) or Path(self.local_path or "", path)
                size += os.stat(file).st_size if isinstance(file, Path) else file.size
        return size
