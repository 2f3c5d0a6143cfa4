"""The folder into which an upload is unpacked. All of it blocks."""

import posixpath
import shutil
from errno import EEXIST, EISDIR, ENAMETOOLONG, ENOTDIR
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import msgspec

from ingest import Code, IngestError
from ingest.client.file_list import SentFile
from ingest.derivation import Variant
from ingest.registry.format.manifest import is_plain_path
from ingest.sources.selection import Selection, is_onnx_or_data
from ingest.storage.files import sync
from workers.service.messages import invalid

_MOST_MEMBERS = 20_000
_DEEPEST = 32
_LIST_BYTES = 16 << 20
_ANY = Selection()


class UploadFolder:
    """An upload's folder. It holds no links, so a member's name cannot lead out of it."""

    def __init__(self, path: Path, file_list: str | None) -> None:
        self._path = path
        self._file_list = None if file_list is None else PurePosixPath(file_list)
        self._members_left = _MOST_MEMBERS + (file_list is not None)
        self._names_its_root = False
        self._files: dict[PurePosixPath, None] = {}
        self.variant: Variant | None = None
        """How the sender says that the files were derived."""

    def admit(self, name: str) -> PurePosixPath:
        """Count a member of any kind, and check its name."""
        self._members_left -= 1
        if self._members_left < 0:
            raise IngestError(Code.LIMIT_EXCEEDED, f"an upload may have {_MOST_MEMBERS} members")
        member = PurePosixPath(name)
        self._names_its_root |= not member.parts
        if member.is_absolute() or ".." in member.parts:
            raise invalid(f"the member {name!r} lies outside the upload")
        if not is_plain_path(str(member)):
            raise invalid(f"the member {name!r} has no plain UTF-8 path: rename it or leave it out")
        if len(member.parts) > _DEEPEST:
            raise invalid(f"the member {name!r} may have a path of at most {_DEEPEST} parts")
        return member

    def create(self, name: str) -> BinaryIO:
        self._files[member := self.admit(name)] = None
        try:
            (self._path / member).parent.mkdir(parents=True, exist_ok=True)
            return open(self._path / member, "xb")
        except OSError as error:
            if error.errno in (EEXIST, EISDIR, ENOTDIR, ENAMETOOLONG):
                raise invalid(f"the member {name!r} cannot be unpacked: {error.strerror}") from None
            raise

    def size_of(self, name: str) -> int | None:
        """None unless a file of this name has been unpacked."""
        return (self._path / name).stat().st_size if PurePosixPath(name) in self._files else None

    def copy(self, earlier: str, name: str) -> None:
        """Give the member `name` the content of a file that has been unpacked."""
        with open(self._path / earlier, "rb") as content, self.create(name) as file:
            shutil.copyfileobj(content, file)

    def check_list(self) -> dict[str, str | None]:
        """Raise unless the files have the paths and sizes in the sender's list, which is then deleted.

        Returns the listed digests by path, for the job that reads the files. With no list there are none.
        """
        if self._file_list is None:
            return {}
        listed = self._take_list(self._file_list)
        for path in sorted(listed.keys() | self._files.keys()):
            if (size := self.size_of(str(path))) is None:
                problem = "is in the list of files, but did not arrive"
            elif path not in listed:
                problem = "arrived, but is not in the list of files"
            elif size != listed[path].size:
                problem = f"arrived with {size} bytes, but is listed with {listed[path].size}"
            else:
                continue
            raise invalid(f"{str(path)!r} {problem}: send the upload again")
        return {str(path): file.digest for path, file in listed.items()}

    def _take_list(self, member: PurePosixPath) -> dict[PurePosixPath, SentFile]:
        if (size := self.size_of(str(member))) is None:
            raise invalid(f"the list of files, {str(member)!r}, did not arrive: send the upload again")
        if size > _LIST_BYTES:
            raise IngestError(Code.LIMIT_EXCEEDED, f"the list of files may have {_LIST_BYTES} bytes")
        try:
            files = msgspec.json.decode((self._path / member).read_bytes(), type=list[SentFile])
        except ValueError as error:
            raise invalid(f"the list of files is not valid: {error}") from None
        if len(listed := {PurePosixPath(file.path): file for file in files}) < len(files):
            raise invalid("the list of files has a path twice")
        (self._path / member).unlink()
        del self._files[member]
        return listed

    def model(self, wanted: str | None) -> PurePosixPath:
        """The ONNX file of a lone model: the one that is `wanted`, or else the only one."""
        if wanted is not None:
            found = [file for file in self._files if file == PurePosixPath(wanted)]
        elif len(found := [*self._files]) > 1:
            found = [file for file in found if file.suffix.lower() == ".onnx" and file.name[0] != "."]
        if len(found) != 1:
            what = f"{len(found)} .onnx files" if wanted is None else f"no file {wanted!r}"
            remedy = "send one model at a time, or all as a bundle" if found else "send the model's own file"
            raise invalid(f"the upload has {what}: {remedy} (in the API: ?file=PATH or ?bundle=true)")
        return found[0]

    def bundle(self) -> PurePosixPath:
        """The folder that wraps all the files, as `tar c folder` gives. `tar c .` and `onnx/` have none."""
        if self._names_its_root or not self._files:
            return PurePosixPath()
        shown = [file for file in self._files if _ANY.takes(file.name)] or [*self._files]
        wrapper = PurePosixPath(posixpath.commonpath([file.parent for file in shown]))
        is_graphs_only = wrapper.name == "onnx" and all(is_onnx_or_data(file.name) for file in shown)
        return wrapper.parent if is_graphs_only else wrapper

    def make_durable(self) -> None:
        sync({self._path / path for file in self._files for path in (file, *file.parents)})
