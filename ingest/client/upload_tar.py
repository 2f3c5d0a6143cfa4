"""The tar that a client uploads: a model's files, and after them their list. All of it blocks."""

from collections.abc import Container, Iterator, Mapping
from pathlib import PurePosixPath

import msgspec
from blake3 import blake3

from ingest.client.file_list import VARIANT_HEADER, SentFile
from ingest.client.splices import HEADER, Splicing
from ingest.derivation import Variant
from ingest.errors import Code, IngestError
from ingest.net.tar import Member, tar_pieces
from ingest.progress import BytesDone, OnProgress
from ingest.wire.files import SourceFile

_NO_DIGEST_YET = "0" * 64


class UploadTar:
    """The body of an upload. The list comes last, so that a file is hashed in the one read that sends it."""

    def __init__(self, files: Mapping[str, SourceFile], variant: Variant | None = None) -> None:
        for path in files:
            if path.startswith("/") or ".." in PurePosixPath(path).parts:
                problem = f"the data file {path!r} lies outside the model's folder, so no service takes it"
                raise IngestError(Code.DATA_OUTSIDE, problem)
        self._files = files
        self._list_header = {VARIANT_HEADER: msgspec.json.encode(variant).decode()} if variant else {}
        self._splicings: dict[str, Splicing] = {}
        self.digests = dict.fromkeys(files, _NO_DIGEST_YET)
        """By path. They are known once `chunks` has ended."""
        self.list_path = ".files.json"
        """It is hidden, so that a service which knows no lists does not store it."""
        while any(path.partition("/")[0] == self.list_path for path in files):
            self.list_path += "_"

    def leave_out(self, known: Container[str]) -> None:
        """From now on, send no large range that lies in one of the `known` arrays."""
        found = {path: Splicing.of(file, known) for path, file in self._files.items()}
        self._splicings = {path: splicing for path, splicing in found.items() if splicing}

    @property
    def spliced_bytes(self) -> int:
        return sum(splicing.nbytes for splicing in self._splicings.values())

    @property
    def size(self) -> int:
        members = self._members()
        framing = (piece for piece in tar_pieces(members, with_root=True) if isinstance(piece, bytes))
        return sum(map(len, framing)) + sum(member.size for member in members)

    def chunks(self, report: OnProgress) -> Iterator[bytes]:
        """The whole tar. It raises before the list if a file has changed, so the service takes nothing."""
        done, total = 0, sum(file.size for file in self._files.values()) - self.spliced_bytes
        for piece in tar_pieces(self._members(), with_root=True):
            if isinstance(piece, bytes):
                yield piece
            elif piece == self.list_path:
                for file in self._files.values():  # or the version could mix old files with new ones
                    file.check_unchanged()
                yield self._list()
            else:
                for chunk in self._content(piece):
                    yield chunk
                    report(BytesDone(done := done + len(chunk), total))

    def _members(self) -> list[Member[str]]:
        """Each has its path in place of its content."""
        members = []
        for path, file in self._files.items():
            if splicing := self._splicings.get(path):
                header = {HEADER: msgspec.json.encode(splicing).decode()}
                members.append(Member(path, file.size - splicing.nbytes, path, header))
            else:
                members.append(Member(path, file.size, path))
        return [*members, Member(self.list_path, len(self._list()), self.list_path, self._list_header)]

    def _content(self, path: str) -> Iterator[bytes]:
        if splicing := self._splicings.get(path):
            yield from splicing.rest(self._files[path])
            self.digests[path] = splicing.digest
            return
        hasher = blake3()
        for chunk in map(bytes, self._files[path].chunks()):
            hasher.update(chunk)
            yield chunk
        self.digests[path] = hasher.hexdigest()

    def _list(self) -> bytes:
        """Its length is known in advance, since all digests are equally long."""
        return msgspec.json.encode(
            [SentFile(path, file.size, self.digests[path]) for path, file in self._files.items()]
        )
