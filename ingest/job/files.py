"""Opens the files of a source, and only those that it may have."""

import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import msgspec

from ingest.errors import Code, IngestError, naming
from ingest.job.source import Source
from ingest.options import Limits, Options
from ingest.registry.format.manifest import path_in_bundle
from ingest.registry.format.recipe import OWN_LOCATION
from ingest.wire.external import DataFiles, roots_of
from ingest.wire.files import LocalFile, SourceFile
from ingest.wire.locations import data_locations
from ingest.wire.model import scan


class SourceOpener:
    """Opens each file of a source once. Only a worker may ask for `mapped` ones, as `LocalFile` explains."""

    def __init__(self, source: Source, data_roots: Iterable[str] = (), *, mapped: bool = False) -> None:
        self.source = source
        self._mapped = mapped
        self._opened: dict[str, SourceFile] = {}
        self._data_files: dict[object, SourceFile] = {}
        self.roots = [*data_roots]
        """The folders, beside a part's own, in which data files may lie and into which links may lead."""
        if source.local_path and source.within:
            self.roots += [*map(str, roots_of(Path(source.local_path))), source.within]

    def open(self, path: str) -> SourceFile:
        if path not in self._opened:
            if isinstance(file := self.source.files[path], Path):
                file = LocalFile(file, mapped=self._mapped)
                self.admit(file)
                if self.source.local_path is None:
                    file.folders = ()
                elif path not in self.source.parts:
                    self._check_link(path, file.real_path)
            self._opened[path] = file
        return self._opened[path]

    def data_files(self, part: str) -> DataFiles:
        return _DataFiles(self, part)

    def admit(self, file: SourceFile) -> None:
        """Refuse a file that has changed since the caller saw it, and guard it against later changes."""
        if not isinstance(file, LocalFile) or self.source.is_private:
            return
        if self.source.stamps is not None and file.stamp not in self.source.stamps:
            raise IngestError(Code.SOURCE_CHANGED, f"{file.path} changed before it was read")
        file.guard()

    def shared(self, data_file: SourceFile) -> SourceFile:
        """One admitted file for all parts that name it, since guarding it may take a whole read."""
        key = data_file.path if isinstance(data_file, LocalFile) else data_file
        if key not in self._data_files:
            self.admit(data_file)
        return self._data_files.setdefault(key, data_file)

    def _check_link(self, path: str, target: Path) -> None:
        """Refuse a link that leads out of the bundle, or a folder from elsewhere could publish any secret."""
        beside_parts = (os.path.realpath(f"{self.source.local_path}/{part}") for part in self.source.parts)
        allowed = chain(map(os.path.realpath, self.roots), map(os.path.dirname, beside_parts))
        if not any(map(target.is_relative_to, allowed)):
            remedy = "exclude it, or allow its folder as a data root"
            raise IngestError(Code.DATA_OUTSIDE, f"{path} is a link that leads out of the folder: {remedy}")


class _DataFiles(DataFiles):
    """Finds a part's data files: on the disk if the source has a local path, or else among its files."""

    def __init__(self, opener: SourceOpener, part: str) -> None:
        super().__init__(opener.open(part), opener.roots)
        self._opener, self._part = opener, part

    def find(self, location: str) -> SourceFile:
        source = self._opener.source
        if source.local_path is None and (path := path_of_data(self._part, location)) in source.files:
            return self._opener.open(path)
        return self._opener.shared(super().find(location))


def path_of_data(part: str, location: str) -> str:
    """The path in its source of a data file that `part` names."""
    if part == OWN_LOCATION:
        return location
    if (path := path_in_bundle(part, location)) is None:
        raise IngestError(Code.DATA_OUTSIDE, f"the data file {location!r} lies outside the bundle")
    return path


def locations_in(part: SourceFile, limits: Limits) -> list[str]:
    """The data files that an ONNX file names, which takes a scan of it."""
    return data_locations(scan(part, limits).payloads)


def with_all_files(source: Source, options: Options) -> Source:
    """The same source with every file open and listed, data files too, and with no local path."""
    opener = SourceOpener(source, options.data_roots)
    files = {path: opener.open(path) for path in source.files}
    for part in source.parts:
        with naming(part):
            data_files = opener.data_files(part)
            for location in locations_in(files[part], options.limits):
                files.setdefault(path_of_data(part, location), data_files.open(location))
    return msgspec.structs.replace(source, files=files, local_path=None)
