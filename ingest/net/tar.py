"""Writes a tar stream whose size is known before any of its files is read."""

import tarfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

_Content = TypeVar("_Content")

MEDIA_TYPE = "application/x-tar"


class Member(NamedTuple, Generic[_Content]):
    """A file in a tar stream. `content` is whatever the caller reads its bytes from."""

    path: str
    size: int
    content: _Content
    extended_header: Mapping[str, str] = {}


def tar_pieces(members: Iterable[Member[_Content]], *, with_root: bool = False) -> Iterator[bytes | _Content]:
    """The stream in order: headers and padding as bytes, and between them each member's `content`.

    `with_root` puts the folder `.` first, which tells a receiver that no folder wraps the files.
    """
    if with_root:
        root = tarfile.TarInfo(".")
        root.type = tarfile.DIRTYPE
        yield root.tobuf()
    for member in members:
        header = tarfile.TarInfo(member.path)
        header.size, header.pax_headers = member.size, member.extended_header
        yield header.tobuf()
        yield member.content
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
